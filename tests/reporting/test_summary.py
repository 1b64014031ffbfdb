"""Rank 0 logs a summary of the job once, at start-up."""

import contextlib
import io
import re

import pytest
import torch.nn.functional as F
from support.cases import dense, vectors
from support.plain import sgd
from support.ranks import on_ranks

import stagewise


def printed(config):
    layers = dense(5)
    layers[0].requires_grad_(False)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = stagewise.PipelineModule(layers, num_stages=2, loss_fn=F.mse_loss, partition_method=[3])
        config = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4} | config
        engine, *_ = stagewise.initialize(model=model, optimizer=sgd, config=config)
        for _ in range(3):
            engine.train_batch(map(vectors, range(6)))
    return output.getvalue()


def test_only_rank_0_prints_the_summary_once():
    summary, *others = on_ranks(4, printed, {})
    assert others == [""] * 3
    assert summary.count("2 stages × 2 replicas") == 1
    for pattern in (
        r"^\s*0\s+0\D2\s+216\s+144\s",
        r"^\s*1\s+3\D4\s+144\s+144\s",
        r"24 = 4 per micro-batch × 3 micro-batches × 2 replicas",
        r"schedule\s+1f1b",
        r"checkpointing\s+off",
        r"clipping\s.*1\.0.*default",
        r"labels\s+sent from the first stage",
    ):
        assert re.search(pattern, summary, re.MULTILINE), f"no {pattern} in\n{summary}"


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        ({"gradient_clipping": 0}, r"clipping\s+off"),
        ({"gradient_clipping": 0.25}, r"clipping\s.*0\.25$"),
        ({"pipeline": {"schedule": "gpipe"}}, r"schedule\s+gpipe"),
        ({"pipeline": {"labels": "last_stage"}}, r"labels\s+read by the last stage"),
        ({"pipeline": {"activation_checkpoint_interval": 2}}, r"checkpointing\s+reentrant.*2 layers"),
        ({"pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": False}}, r"checkpointing\s+non-reentrant"),
    ],
)
def test_summary_follows_the_config(config, pattern):
    assert re.search(pattern, on_ranks(2, printed, config)[0], re.MULTILINE)


def test_progress_follows_steps_per_print():
    assert re.findall(r"step (\d+): loss", on_ranks(2, printed, {"steps_per_print": 2})[0]) == ["2"]
