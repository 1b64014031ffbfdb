"""A run on GPUs resumes on another split, as if it had never stopped."""

import pytest
import torch
from gpu_cases import PER_STEP, STEPS, ZERO, gpu_engine, plainly
from support.cases import CASES
from support.gpus import on_gpus
from support.ranks import on_ranks
from support.sharded import STYLES, language_model
from support.training import assert_same, build, make_engine, own_share
from torch import nn


def train(case, stages, folder, module=None, config=None, background=False, **arguments):
    """Resume from the checkpoint, or save one after the first step. Either way, train to the end."""
    made, batches = build(case, STEPS * PER_STEP)
    engine = gpu_engine(made, stages, None, module, config, **arguments)
    path, _ = engine.load_checkpoint(folder)
    data = own_share(engine, batches[engine.global_steps * PER_STEP :])
    while engine.global_steps < STEPS:
        engine.train_batch(data)
        if engine.global_steps == 1:
            engine.save_checkpoint(folder, background=background)
    engine.wait_for_checkpoint()
    return engine.full_state_dict(), path is not None


def resume(count, *arguments, function=train):
    state, has_resumed = on_gpus(count, function, *arguments)[0]
    assert has_resumed
    return state


@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_run_equals_the_plain_loop(tmp_path, background):
    """The first run keeps training, which must not change the checkpoint that is being written."""
    want = plainly("batch_norm")[0]
    assert_same(on_gpus(2, train, "batch_norm", 2, tmp_path, None, None, background)[0][0], want)
    assert_same(resume(3, "batch_norm", 3, tmp_path), want)


@pytest.mark.parametrize("background", [False, True])
def test_from_replicas_with_zero_to_shards_and_back(tmp_path, background):
    replicated, sharded = (None, ZERO), ({"shards": 2, "tensor_parallel": STYLES}, None)
    for folder, first, second in [(tmp_path / "there", replicated, sharded), (tmp_path / "back", sharded, replicated)]:
        on_gpus(4, train, language_model, 2, folder, *first, background)
        assert_same(resume(4, language_model, 2, folder, *second), plainly(language_model)[0], rounding=True)


def dropping():
    made = CASES["token_ids"]()
    made.layers = [nn.Sequential(layer, nn.Dropout(0.3)) for layer in made.layers]
    made.loss_fn = lambda outputs, labels: (outputs.float() - labels).square().mean()
    return made


def train_with_adamw(stages, folder, config, background):
    config = config | {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
    return train(dropping, stages, folder, None, config, background, optimizer=None)


@pytest.mark.parametrize(
    ("config", "background"),
    [({}, False), ({"bf16": {"enabled": True}}, True), ({"fp16": {"enabled": True, "initial_scale_power": 8}}, False)],
    ids=["fp32", "bf16", "fp16"],
)
def test_dropout_adam_and_master_weights_resume_bit_for_bit(tmp_path, config, background):
    unbroken = on_gpus(2, train_with_adamw, 2, tmp_path, config, background)[0][0]
    assert_same(resume(3, 3, tmp_path, config, background, function=train_with_adamw), unbroken)


def finish_on_cpu(folder):
    made, batches = build("token_ids", STEPS * PER_STEP)
    engine = make_engine(made.layers, 1, made.loss_fn, micro_batches=PER_STEP)
    engine.load_checkpoint(folder)
    engine.train_batch(iter(batches[PER_STEP:]))
    assert not torch.cuda.is_available()
    return engine.full_state_dict()


def test_a_checkpoint_from_gpus_loads_without_one(tmp_path):
    on_gpus(2, train, "token_ids", 2, tmp_path)
    assert_same(on_ranks(1, finish_on_cpu, tmp_path)[0], plainly("token_ids")[0], rounding=True)
