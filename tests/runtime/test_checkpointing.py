"""Which blocks are recomputed, by what, and how much memory that frees."""

import functools
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.cases import VOCAB, WIDTH, Dense, tokens, vectors
from support.ranks import on_ranks
from support.training import MODES, build, check_case, make_engine
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stagewise


class LiveBytes(TorchDispatchMode):
    """Follows every tensor that is made, so it also counts what is kept outside the graph."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.storages[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
        return result

    def count(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())


class Saved:
    def __init__(self, tensor, everything):
        self.tensor = tensor.detach()
        everything.add(self)


def bytes_held(pipeline):
    """The most that stage 0 holds at the end of a forward pass: saved for the backward pass, and in all."""

    def block():
        return nn.Sequential(nn.Linear(WIDTH, 16 * WIDTH), nn.GELU(), nn.Linear(16 * WIDTH, WIDTH))

    def measure(value):
        counts.append((sum(each.tensor.nbytes for each in saved), live.count()))
        return value

    live, saved, counts = LiveBytes(), weakref.WeakSet(), []
    layers = [nn.Sequential(nn.Embedding(VOCAB, WIDTH), block()), block(), measure, block()]
    engine = make_engine(layers, 2, F.mse_loss, pipeline, {"partition_method": [3]})
    data = iter([tokens(index, 64) for index in range(4)])
    with live, torch.autograd.graph.saved_tensors_hooks(lambda x: Saved(x, saved), lambda each: each.tensor):
        engine.train_batch(data)
    return [max(column) for column in zip(*counts, strict=True)]


def test_stage_0_holds_fewer_bytes_without_reentrance():
    off, reentrant, non_reentrant = (on_ranks(2, bytes_held, pipeline)[0] for pipeline in MODES.values())
    hidden = 4 * 64 * 16 * WIDTH * 4
    block = 2 * 2 * hidden  # the GELU's input and output, for the two micro-batches that 1F1B has in flight
    for way in (0, 1):
        assert off[way] > reentrant[way] >= non_reentrant[way] + block
    assert 0 < non_reentrant[1] < block / 2  # inputs, labels and gradients


def watch_layers(name, stages, pipeline, module=None):
    """For each layer, whether its input needed a gradient in each call; and the warnings."""
    case, batches = build(name, 8)
    calls = [[] for _ in case.layers]
    for layer, own in zip(case.layers, calls, strict=True):
        layer.register_forward_pre_hook(lambda _, args, own=own: own.append(args[0].requires_grad))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine, data = make_engine(case.layers, stages, case.loss_fn, pipeline, module), iter(batches)
        for _ in range(2):
            engine.train_batch(data)
    return calls, [str(warning.message) for warning in caught]


def recomputed(*arguments):
    calls, _ = on_ranks(1, watch_layers, arguments[0], 1, *arguments[1:])[0]
    assert {len(own) for own in calls} <= {8, 16}
    return [index for index, own in enumerate(calls) if len(own) == 16]


@pytest.mark.parametrize(
    ("case", "mode", "layers"),
    [
        ("plain", "off", []),
        ("plain", "reentrant", [0, 1, 2, 3, 4, 5]),
        ("token_ids", "reentrant", [1, 2, 3, 4, 5]),
        ("token_ids", "non-reentrant", [0, 1, 2, 3, 4, 5]),
        ("adapters_on_frozen_embedding", "reentrant", [1, 2, 3, 4, 5]),
        ("adapters_on_frozen_embedding", "non-reentrant", [1, 2, 3, 4, 5]),
    ],
)
def test_which_layers_are_recomputed(case, mode, layers):
    assert recomputed(case, MODES[mode]) == layers


@pytest.mark.parametrize(("interval", "first"), [(0, 3), (2, 2)])
def test_the_configs_interval_beats_the_modules_unless_it_is_zero(interval, first):
    got = recomputed("token_ids", {"activation_checkpoint_interval": interval}, {"activation_checkpoint_interval": 3})
    assert got == list(range(first, 6))


@pytest.mark.parametrize(
    ("listed", "interval", "layers"),
    [(["Linear"], 1, [0, 1]), (["Sequential"], 1, [2, 3, 4, 5]), (["Sequential"], 3, [3, 4, 5]), ([], 1, [])],
)
def test_every_layer_of_a_block_must_be_checkpointable(listed, interval, layers):
    pipeline = {"activation_checkpoint_interval": interval}
    assert recomputed("in_place_relu", pipeline, {"checkpointable_layers": listed}) == layers


@pytest.mark.parametrize("mode", MODES)
def test_no_input_is_made_to_need_a_gradient(mode):
    calls, _ = on_ranks(1, watch_layers, "adapters_on_frozen_embedding", 1, MODES[mode])[0]
    assert [set(own) for own in calls] == [{False}] * 2 + [{True}] * 4


def test_one_warning_names_the_unchecked_layer():
    (warning,) = [text for _, texts in on_ranks(4, watch_layers, "token_ids", 2, MODES["reentrant"]) for text in texts]
    assert "layer 0 (Sequential)" in warning
    assert "use_reentrant: false" in warning


@pytest.mark.parametrize(
    ("case", "mode"), [("token_ids", "non-reentrant"), ("token_ids", "off"), ("frozen_first_stage", "reentrant")]
)
def test_no_warning_where_nothing_is_lost(case, mode):
    assert [texts for _, texts in on_ranks(2, watch_layers, case, 2, MODES[mode])] == [[], []]


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "token_ids",
        "adapters_on_frozen_embedding",
        "float_mask",
        "dict_changed_in_place",
        "unused_output",
        "in_place_relu",
        "batch_norm",
        "statistic_rebound",
        "gradient_cut_off_midway",
    ],
)
def test_torchs_checkpoint_as_the_function(case, use_reentrant):
    function = functools.partial(checkpoint, use_reentrant=use_reentrant)
    check_case(case, 2, MODES["reentrant"], {"activation_checkpoint_func": function})


def count_calls(pipeline):
    calls = []

    def function(block, *inputs):
        calls.append(block)
        return checkpoint(block, *inputs, use_reentrant=False)

    engine = make_engine(
        [Dense(), Dense(), torch.sin], 1, F.mse_loss, pipeline, {"activation_checkpoint_func": function}
    )
    engine.train_batch(map(vectors, range(4)))
    return len(calls)


@pytest.mark.parametrize(("mode", "calls"), [("off", 0), ("reentrant", 2 * 4), ("non-reentrant", 0)])
def test_the_function_is_called_unless_use_reentrant_is_false(mode, calls):
    assert on_ranks(1, count_calls, MODES[mode]) == [calls]


def test_the_function_for_layers_learns_and_leaves_no_trace():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rest = nn.Embedding(5, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))

        def forward(self, carried):
            carried["x"] = self.rest(self.table(carried["x"].add_(1))).sin()
            return carried["x"]

    found = []
    for call in (stagewise.checkpointing.checkpoint, nn.Module.__call__):
        torch.manual_seed(0)
        call(block := Block(), {"x": torch.arange(4)}).sum().backward()
        found.append([*(parameter.grad for parameter in block.parameters()), *block.buffers()])
    assert all(map(torch.equal, *found))
