"""Point-to-point messages follow NCCL's rules, and carry any value unchanged."""

import inspect
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import Pair, Record
from support.ranks import on_ranks
from support.training import build, make_engine

from stagewise.distributed.p2p import HEADER_BYTES
from stagewise.distributed.serialization import Serializer
from stagewise.utils.tree import Flat, flatten


def record_traffic(stages, schedule, count):
    """Every isend and irecv of a step and an evaluation, as (source, target, bytes, tag), in the order posted."""
    case, batches = build("large_activations", 2 * count)
    engine = make_engine(case.layers, stages, case.loss_fn, {"schedule": schedule}, micro_batches=count)
    calls = []

    def recorded(function):
        def call(*args, **kwargs):
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            ends = (dist.get_rank(), given["dst"]) if "dst" in given else (given["src"], dist.get_rank())
            calls.append((*ends, given["tensor"].nbytes, given.get("tag", 0), given["group"]))
            return function(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, isend=recorded(dist.isend), irecv=recorded(dist.irecv)):
        engine.train_batch(iter(batches[count:]))
        engine.eval_batch(iter(batches), num_micro_batches=count + 1)
    header_group = calls[0][-1]
    headers = [call[:-1] for call in calls if call[-1] is header_group]
    return headers, [call[:-1] for call in calls if call[-1] is not header_group]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize(("stages", "count"), [(2, 5), (3, 2), (4, 1), (4, 7)])
def test_both_ends_post_payloads_in_one_order_without_tags(stages, count, schedule):
    ranks = on_ranks(stages, record_traffic, stages, schedule, count)
    assert {tag for rank in ranks for calls in rank for *_, tag in calls} == {0}
    assert {size for headers, _ in ranks for _, _, size, _ in headers} == {HEADER_BYTES}
    for pair in itertools.pairwise(range(stages)):
        here, there = ([call for call in ranks[end][1] if set(call[:2]) == set(pair)] for end in pair)
        assert {call[0] for call in here} == set(pair), "payloads must go both ways"
        assert here == there


@st.composite
def tensors(draw):
    """Any strides at all: dense, with gaps, repeating or overlapping."""
    dtype = draw(st.sampled_from([torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.cdouble]))
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    strides = [draw(st.integers(0, 9)) for _ in shape]
    memory = torch.rand(128, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))) * 100
    memory = memory > 50 if dtype is torch.bool else memory.to(dtype)
    tensor = memory.as_strided(shape, strides, draw(st.integers(0, 20)))
    return tensor.requires_grad_(dtype.is_floating_point and draw(st.booleans()))


plain_values = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(max_size=4)
values = st.recursive(
    tensors() | plain_values,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.integers() | st.text(max_size=2), inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.builds(Record, inner, inner)
    ),
    max_leaves=6,
)


def assert_alike(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
        assert torch.equal(got, want)
        assert not want.numel() or got.data_ptr() % 64 == want.data_ptr() % 64
    elif isinstance(want, Record):
        assert_alike(vars(got), vars(want))
    elif isinstance(want, dict):
        assert_alike(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    else:
        assert repr(got) == repr(want)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.tuples(tensors(), values, tensors()))
def test_serialization_round_trips_any_value(value):
    flat = flatten(value)
    metadata, others = Serializer().describe(flat)
    buffer = torch.empty(metadata.host_bytes, dtype=torch.uint8)
    metadata.write(flat.tensors, buffer, 0, None)

    receiver = Serializer()
    read = receiver.metadata_from(metadata.text)
    assert_alike(Flat(read.structure, read.read(buffer.clone(), 0, None), receiver.others_from(others)).build(), value)
    assert read.requires_grad == [tensor.requires_grad for tensor in flat.tensors]
