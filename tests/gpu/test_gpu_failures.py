"""When a rank raises, dies or freezes, the other ranks stop waiting in NCCL and name it."""

import pytest
import torch.nn.functional as F
from support.cases import vectors
from support.faults import die, ending_a_frozen_rank, freeze
from support.gpus import join_eagerly, on_fresh_gpus
from support.training import make_engine
from torch import nn

import stagewise


def fail():
    raise ValueError("a bad value")


def train_with(victim, act, pipeline):
    """Inject the fault after a first step has connected all ranks."""
    with ending_a_frozen_rank(victim, act):
        layers = [nn.Linear(8, 8) for _ in range(3)]
        engine = make_engine(layers, 3, F.mse_loss, pipeline)
        engine.train_batch(map(vectors, range(4)))
        print(flush=True)  # or rank 0's summary would be lost with it
        layers[victim].register_forward_pre_hook(lambda *_: act())
        engine.train_batch(map(vectors, range(4)))


@pytest.mark.parametrize(("victim", "join"), [(0, stagewise.init_distributed), (1, join_eagerly)])
@pytest.mark.parametrize(
    ("act", "pipeline", "text"),
    [(fail, {}, "a bad value"), (die, {}, "died"), (freeze, {"timeout": 2}, "no sign of life")],
)
def test_the_survivors_name_the_rank(victim, join, act, pipeline, text):
    # Less time than the simulated NCCL waits for, so that only the watchdog can end the wait.
    endings = on_fresh_gpus(3, train_with, victim, act, pipeline, join=join, seconds=25)
    assert "on cuda with nccl" in endings[0].output
    assert all(ending.exit_code != 0 for ending in endings)
    del endings[victim]
    for ending in endings:
        assert ending.error.startswith(f"PipelineError: rank {victim} (stage {victim}, host ")
        assert text in ending.error
