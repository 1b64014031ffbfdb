"""`split` with `compute_loss`, on GPUs."""

import pytest
import torch
from support.gpus import counters, needs_simulator, on_gpus
from support.splitting import build, compare, engine_of
from support.training import MODES
from torch.utils._pytree import tree_map_only

UNIFORM = {"partition_method": "uniform"}


@pytest.mark.parametrize(
    "name", ["gpt", "u_net", "late_branch", "caches_and_buffers", "writes_in_place", "t5", "llava", "preference_loss"]
)
def test_equals_the_plain_loop(name):
    on_gpus(2, compare, name, 2, MODES["non-reentrant"], UNIFORM)


def test_the_planner_places_the_layers():
    on_gpus(2, compare, "t5", 2, {"memory_budget": "64MiB"}, {"partition_method": "auto"})


def _synchronizations(name):
    """Return how many more the pipeline's step has with 6 micro-batches than with 3, and the plain model's number."""
    model, compute_loss, batches = build(name)
    engine = engine_of(model, compute_loss, batches[0], 2, None, UNIFORM)
    counts = []
    for size in (6, 6, 3, 3, 6, 3):
        engine.set_train_batch_size(size)
        before = counters()
        engine.train_batch(iter(batches))
        counts.append((counters() - before)["synchronisations"])
    reference = build(name)[0].to(engine.device)
    extra = tree_map_only(torch.Tensor, lambda tensor: tensor.to(engine.device), batches[3:])
    before = counters()
    for batch in extra:
        loss = compute_loss(reference, batch)
        getattr(loss, "total", loss).backward()
    return counts[-2] - counts[-1], (counters() - before)["synchronisations"]


@needs_simulator
@pytest.mark.parametrize("name", ["plain", "gpt", "llama", "t5"])
def test_no_synchronization_but_the_models_own(name):
    (first, own), (second, _) = on_gpus(2, _synchronizations, name)
    assert first + second <= own
    assert (own == 0) == (name == "plain")
