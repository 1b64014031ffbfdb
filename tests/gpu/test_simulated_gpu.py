"""The simulated GPU is as strict as its README says."""

import copy
import ctypes
import functools
import io
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.gpus import counters, join_eagerly, needs_simulator, on_fresh_gpus, on_gpus
from torch import nn

pytestmark = needs_simulator


def raises(pattern):
    return pytest.raises(Exception, match=pattern)


def join_lazily():
    dist.init_process_group("nccl")


def on_one_rank(function, *args):
    """Return the first rank's result. Two ranks run, so that each sees two devices."""
    return on_gpus(2, _if_first, function, args, join=join_lazily)[0]


def _if_first(function, args):
    if dist.get_rank() == 0:
        result = function(*args)
        torch.cuda.synchronize()  # the next test gets this process
        return result
    return None


def counted(function):
    before = counters()
    function()
    return counters() - before


def ones(count=4):
    return torch.ones(count, device="cuda")


# The device


def _devices_do_not_mix():
    for other in (torch.ones(4), torch.ones(4, device="cuda:1")):
        for operation in (torch.add, torch.dot, torch.equal, lambda *both: torch.cat(both)):
            with raises("same device"):
                operation(ones(), other)
    with raises("same device"):
        torch.ones(4)[ones().long()]
    with raises("to numpy"):
        ones().numpy()
    with raises("device type for generator"):
        ones().normal_(generator=torch.Generator())
    with raises("invalid device ordinal"):
        torch.ones(1, device="cuda:63")
    assert (ones() + torch.tensor(1.0))[torch.tensor([0])].item() == 2


def test_devices_do_not_mix():
    on_one_rank(_devices_do_not_mix)


def _each_device_has_its_own_rng():
    torch.manual_seed(0)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = F.dropout(ones(64)), F.dropout(ones(64))
    assert not torch.equal(first, second) and torch.equal(host, torch.get_rng_state())
    assert torch.equal(F.dropout(ones(64).to(1)).to(0), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(ones(64)), first) and not torch.equal(F.dropout(torch.ones(64)), first.cpu())


def test_each_device_has_its_own_rng():
    on_one_rank(_each_device_has_its_own_rng)


def _autocast_follows_cudas_lists():
    for dtype in (torch.bfloat16, torch.float16):
        layer = nn.Linear(4, 4).cuda()
        with torch.autocast("cuda", dtype):
            hidden = layer(ones())
            result = hidden.softmax(0)
            assert (hidden.dtype, result.dtype) == (dtype, torch.float32)
        result[0].backward()


def test_autocast_follows_cudas_lists():
    on_one_rank(_autocast_follows_cudas_lists)


def _kernels_give_the_cpus_results():
    layers = nn.Conv2d(2, 2, 3, groups=2), nn.BatchNorm2d(2), nn.Flatten(2), nn.LayerNorm(16), nn.Linear(16, 2)
    on_host, inputs = nn.Sequential(*layers), torch.randn(3, 2, 6, 6)
    on_device = copy.deepcopy(copy.deepcopy(on_host).cuda())
    for model, given in ((on_host, inputs), (on_device, inputs.cuda())):
        model(given).square().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    torch.save(on_device.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert all(tensor.is_cuda for tensor in loaded.values())
    torch.testing.assert_close(loaded, on_host.state_dict(), rtol=0, atol=0, check_device=False)


def test_kernels_give_the_cpus_results():
    on_one_rank(_kernels_give_the_cpus_results)


def _counters_count():
    x, pinned = ones(), torch.ones(4).pin_memory()
    assert pinned[1:].is_pinned() and not pinned.clone().is_pinned()
    waits = x.sum().item, x.nonzero, x.cpu, x.tolist, pinned.cuda, lambda: x.equal(x), lambda: x[x > 0]
    for wait in (*waits, torch.cuda.synchronize, torch.cuda.current_stream().synchronize):
        assert counted(wait)["synchronisations"] == 1, wait
    assert counted(lambda: pinned.cuda(non_blocking=True)) == {"bytes_to_device": 16}
    assert counted(lambda: pinned.copy_(x, non_blocking=True)) == {"bytes_to_host": 16}
    assert counted(lambda: torch.ones(4).cuda(non_blocking=True)) == {"bytes_to_device": 16, "pageable_copies": 1}
    assert counted(lambda: x.view(2, 2).t() + 1) == {"launches": 1, "launches/add": 1}
    alike, unlike = [x, x.clone()], [x, x.double()]
    assert [counted(functools.partial(torch._foreach_mul_, each, 2))["launches"] for each in (alike, unlike)] == [1, 2]


def test_counters_count():
    on_one_rank(_counters_count)


def _memory_is_counted_and_finite():
    kept = ones(1000) * 2
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4096, 8192)
    assert torch.cuda.mem_get_info() == (2**20 - 4096, 2**20) and not torch.cuda.memory_allocated(
        1 - torch.cuda.current_device()
    )
    for too_much in (lambda: ones(2**18), lambda: kept[:, None] * kept):
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            too_much()
    assert torch.cuda.memory_allocated() == 4096


def test_memory_is_counted_and_finite():
    on_gpus(2, _memory_is_counted_and_finite, memory=2**20, join=None)


def _follow_a_device_pointer():
    kept = ones()
    ctypes.string_at(kept.data_ptr(), kept.nbytes)


def test_the_host_cannot_follow_a_device_pointer():
    (ending,) = on_fresh_gpus(1, _follow_a_device_pointer, join=None)
    assert ending.exit_code in (-signal.SIGSEGV, -signal.SIGBUS)


def _pinned_bytes_are_counted():
    import simulated_gpu

    simulated_gpu.reset_peak_pinned_bytes()
    before = simulated_gpu.pinned_bytes()
    kept, sent = pinned(0), torch.ones(100).pin_memory()
    copied = sent.cuda(non_blocking=True)
    del sent
    assert simulated_gpu.pinned_bytes() - before == kept.nbytes + 400
    assert copied.tolist() == [1] * 100
    assert simulated_gpu.pinned_bytes() - before == kept.nbytes
    assert simulated_gpu.peak_pinned_bytes() - before == kept.nbytes + 400
    simulated_gpu.reset_peak_pinned_bytes()
    assert simulated_gpu.peak_pinned_bytes() - before == kept.nbytes


def test_pinned_bytes_are_counted_until_their_copy_ends():
    on_one_rank(_pinned_bytes_are_counted)


# Streams. Each case returns ones if it waits, and poison if it does not.

RIGHT = [1.0] * 4


def is_poison(values):
    return bool(torch.tensor(values).isnan().all())


def pinned(value):
    return torch.full((4,), float(value)).pin_memory()


def settled(tensor):
    torch.cuda.synchronize()
    return tensor


def _poll(waitable):
    assert not waitable.query()
    while not waitable.query():
        pass


def _wait_through_another_stream(stream):
    torch.cuda.current_stream().wait_stream(stream)
    ones().sum().item()


def _item_on(stream):
    with stream:
        ones().sum().item()


def _blocking_copy_on(stream):
    with stream:
        torch.ones(1).cuda()


def _recorded(event, stream):
    event.record(stream)
    return event


HOST_WAITS = {
    "stream": lambda stream: stream.synchronize(),
    "cuda event": lambda stream: _recorded(torch.cuda.Event(), stream).synchronize(),
    "generic event": lambda stream: _recorded(torch.Event(), stream).synchronize(),
    "cuda device": lambda _: torch.cuda.synchronize(),
    "generic device": lambda _: torch.accelerator.synchronize(),
    "item": _item_on,
    "blocking copy": _blocking_copy_on,
    "another stream": _wait_through_another_stream,
    "stream query": _poll,
    "event query": lambda stream: _poll(stream.record_event()),
}
STREAM_WAITS = {
    "wait_stream": lambda stream: torch.cuda.current_stream().wait_stream(stream),
    "wait_event": lambda stream: torch.cuda.current_stream().wait_event(stream.record_event()),
    "generic wait_stream": lambda stream: torch.accelerator.current_stream().wait_stream(stream),
    "generic wait_event": lambda stream: torch.accelerator.current_stream().wait_event(stream.record_event()),
    "cuda event": lambda stream: _recorded(torch.cuda.Event(), stream).wait(),
    "generic event": lambda stream: _recorded(torch.Event(), stream).wait(),
    "host": lambda stream: stream.synchronize(),
}


def _copy_to_host(wait, is_generic):
    side = torch.Stream() if is_generic else torch.cuda.Stream()
    earlier = side.record_event()
    with side:
        source = ones()
        copies = [source.to("cpu", non_blocking=True), pinned(0).copy_(source, non_blocking=True)]
        source.zero_()
    earlier.synchronize()
    torch.cuda.current_stream().synchronize()
    early = torch.cat(copies).tolist()
    HOST_WAITS[wait](side)
    return early, torch.cat(copies).tolist()


@pytest.mark.parametrize("is_generic", [False, True])
@pytest.mark.parametrize("wait", HOST_WAITS)
def test_a_copy_reaches_the_host_when_the_host_waits(wait, is_generic):
    early, late = on_one_rank(_copy_to_host, wait, is_generic)
    assert is_poison(early) and late == RIGHT * 2


def _copy_to_device(wait, is_generic):
    side, sources = torch.Stream() if is_generic else torch.cuda.Stream(), [pinned(1), torch.ones(4), settled(ones())]
    with side:
        copies = [source.to("cuda", non_blocking=True, copy=True) for source in sources]
        same_stream = torch.cat(copies)
    early = torch.cat(copies).tolist()
    STREAM_WAITS[wait](side)
    return early, torch.cat([*copies, same_stream]).tolist()


@pytest.mark.parametrize("is_generic", [False, True])
@pytest.mark.parametrize("wait", STREAM_WAITS)
def test_a_copy_reaches_another_stream_when_that_waits(wait, is_generic):
    early, late = on_one_rank(_copy_to_device, wait, is_generic)
    assert is_poison(early) and late == RIGHT * 6


def copy_out_what_a_kernel_writes(main, side, waits):
    source = ones()
    if waits:
        side.wait_stream(main)
    with side:
        return settled(source.to("cpu", non_blocking=True))


def overwrite_the_source_on_another_stream(main, side, waits):
    source = settled(ones())
    with side:
        result = source.to("cpu", non_blocking=True)
    if waits:
        main.wait_stream(side)
    source.zero_()
    return settled(result)


def copy_into_what_a_kernel_reads(main, side, waits):
    target = settled(ones() * 2)
    target.sum()
    if waits:
        side.wait_stream(main)
    with side:
        return settled(target.copy_(pinned(1), non_blocking=True))


def copy_into_memory_that_another_stream_has_just_freed(main, side, waits):
    ones().sum()
    target = torch.empty(4, device="cuda")
    if waits:
        side.wait_stream(main)
    with side:
        return settled(target.copy_(pinned(1), non_blocking=True))


def overwrite_a_pinned_source(main, _side, waits):
    source = pinned(1)
    result = source.cuda(non_blocking=True)
    if waits:
        main.synchronize()
    source.zero_()
    return result + 0


def copy_back_what_is_on_its_way_out(main, side, waits):
    on_host = ones().to("cpu", non_blocking=True)
    if waits:
        side.wait_stream(main)
    with side:
        return settled(on_host.cuda(non_blocking=True))


def reuse_a_pinned_buffer_on_another_stream(main, side, waits):
    buffer, zeros = pinned(1), settled(ones() * 0)
    result = buffer.cuda(non_blocking=True)
    if waits:
        side.wait_stream(main)
    with side:
        buffer.copy_(zeros, non_blocking=True)
    return settled(result)


def free_the_source_without_a_wait(main, side, waits):
    source = settled(ones())
    with side:
        result = source.clone()
    if waits:
        main.wait_stream(side)
    del source
    return settled(result)


def free_the_source_without_record_stream(_main, side, waits):
    source = settled(ones())
    with side:
        result = source.to("cpu", non_blocking=True)
    if waits:
        source.record_stream(side)
    del source
    return settled(result)


def free_what_a_kernel_on_another_stream_reads(main, side, waits):
    with side:
        fetched = pinned(2).cuda(non_blocking=True)
    main.wait_stream(side)
    fetched.sum()
    if waits:
        fetched.record_stream(main)
    del fetched
    with side:
        return settled(pinned(1).cuda(non_blocking=True))


def _race(case, waits):
    return case(torch.cuda.current_stream(), torch.cuda.Stream(), waits).tolist()


@pytest.mark.parametrize(
    "case",
    [
        copy_out_what_a_kernel_writes,
        overwrite_the_source_on_another_stream,
        copy_into_what_a_kernel_reads,
        copy_into_memory_that_another_stream_has_just_freed,
        overwrite_a_pinned_source,
        copy_back_what_is_on_its_way_out,
        reuse_a_pinned_buffer_on_another_stream,
        free_the_source_without_a_wait,
        free_the_source_without_record_stream,
        free_what_a_kernel_on_another_stream_reads,
    ],
)
def test_a_race_gives_poison(case):
    assert is_poison(on_one_rank(_race, case, False))
    assert on_one_rank(_race, case, True) == RIGHT


def _overwrite_a_pinned_source_after_its_use():
    source = pinned(1)
    source.cuda(non_blocking=True).sum()
    source.zero_()
    with raises("pinned memory was overwritten"):
        torch.cuda.synchronize()


def test_a_race_that_is_too_late_for_poison_raises():
    on_one_rank(_overwrite_a_pinned_source_after_its_use)


def overwrite_a_pageable_source(_main, _side, _waits):
    source = torch.ones(4)
    result = source.cuda(non_blocking=True)
    source.zero_()
    return result


def pass_twice_through_one_pinned_buffer(_main, _side, _waits):
    buffer = pinned(0)
    first, second = (buffer.copy_(ones() * value, non_blocking=True).cuda(non_blocking=True) for value in (2, 3))
    return second - first


def write_other_columns_on_another_stream(_main, side, _waits):
    matrix = settled(ones().view(2, 2) * 0)
    with side:
        matrix[:, 0] += 1
    matrix[:, 1] += 1
    return settled(matrix.flatten())


def copy_between_devices(_main, side, _waits):
    with side:
        there = ones().to(1, non_blocking=True)
    return there + 0


def run_backward_across_streams(main, side, _waits):
    weight = ones().requires_grad_()
    hidden = weight * 2
    side.wait_stream(main)
    with side:
        result = hidden / 2
    main.wait_stream(side)
    result.sum().backward()
    return weight.grad


@pytest.mark.parametrize(
    "case",
    [
        overwrite_a_pageable_source,
        pass_twice_through_one_pinned_buffer,
        write_other_columns_on_another_stream,
        copy_between_devices,
        run_backward_across_streams,
    ],
)
def test_what_cuda_orders_needs_no_wait(case):
    assert on_one_rank(_race, case, False) == RIGHT


# NCCL


def _collectives_work():
    rank, gloo = dist.get_rank(), dist.new_group(backend="gloo")
    for group in (None, gloo):
        dist.all_reduce(total := ones() * rank, group=group)
        dist.broadcast(first := ones() * rank, 1, group)
        dist.all_gather(parts := [ones(1) for _ in range(3)], ones(1) * rank, group)
        assert (total[0], first[0], torch.cat(parts).tolist()) == (3, 1, [0, 1, 2])
    assert dist._functional_collectives.all_reduce(ones(), "avg", dist.group.WORLD).tolist() == [1] * 4
    ring = [dist.P2POp(dist.isend, ones() * rank, (rank + 1) % 3), dist.P2POp(dist.irecv, total, (rank - 1) % 3)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert total[0] == (rank - 1) % 3
    replicated = nn.parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False).cuda())
    replicated(ones() * rank).backward()
    assert replicated.module.weight.grad.tolist() == [[1] * 4]
    dist.barrier(device_ids=[rank])


def test_collectives_work():
    on_gpus(3, _collectives_work, join=join_lazily)


def _tags_are_ignored():
    if dist.get_rank():
        dist.recv(first := ones(), 0, tag=2)
        dist.recv(ones(), 0, tag=1)
        assert first[0] == 10
    else:
        dist.send(ones() * 10, 1, tag=1)
        dist.send(ones() * 20, 1, tag=2)


def test_tags_are_ignored():
    on_gpus(2, _tags_are_ignored, join=join_lazily)


def _start(operation):
    """Return a work handle, and a tensor that it fills with ones."""
    rank, tensor = dist.get_rank(), ones() / 2
    if operation == "all_reduce":
        return dist.all_reduce(tensor, async_op=True), tensor
    batch = [dist.P2POp(dist.isend, ones(), 1 - rank), dist.P2POp(dist.irecv, tensor, 1 - rank)]
    if operation == "batch":
        return dist.batch_isend_irecv(batch)[0], tensor
    works = {each.op: each.op(each.tensor, each.peer) for each in (batch if rank else batch[::-1])}
    return works[dist.irecv], tensor


def _read_around_a_wait(operation, wait):
    work, tensor = _start(operation)
    early = [tensor.tolist()]
    with torch.cuda.Stream():
        work.wait()
    early.append(tensor.tolist())
    if wait == "work":
        work.wait()
    elif wait == "device":
        torch.cuda.synchronize()
    else:
        while not work.is_completed():
            pass
    return early, tensor.tolist()


@pytest.mark.parametrize("wait", ["work", "device", "poll"])
@pytest.mark.parametrize("operation", ["irecv", "batch", "all_reduce"])
def test_nccls_data_reaches_only_a_stream_that_waits(operation, wait):
    for early, late in on_gpus(2, _read_around_a_wait, operation, wait, join=join_lazily):
        assert is_poison(early) and late == RIGHT


def _reduce_a_copy(waits):
    with (side := torch.cuda.Stream()):
        tensor = pinned(0.5).cuda(non_blocking=True)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    dist.all_reduce(tensor)
    return settled(tensor).tolist()


def _scale_a_sum(waits):
    work = dist.all_reduce(tensor := ones(), async_op=True)
    if waits:
        work.wait()
    return settled(tensor.div_(2)).tolist()


@pytest.mark.parametrize("case", [_reduce_a_copy, _scale_a_sum])
def test_a_race_with_nccl_gives_poison(case):
    assert is_poison(on_gpus(2, case, False, join=join_lazily))
    assert on_gpus(2, case, True, join=join_lazily) == [RIGHT] * 2


def _overwrite_what_is_being_sent():
    if dist.get_rank():
        dist.recv(ones(), 0)
        return
    dist.isend(tensor := ones(), 1)
    tensor.zero_()
    with raises("overwritten while NCCL was sending"):
        torch.cuda.synchronize()


def test_overwriting_what_is_being_sent_raises():
    on_gpus(2, _overwrite_what_is_being_sent, join=join_lazily)


def _errors(count, function, *args, **options):
    return [ending.error for ending in on_fresh_gpus(count, function, *args, **options)]


def _shorten_timeout():
    """Once all ranks are up, treat even a short wait as a deadlock."""
    nccl = sys.modules["simulated_gpu.nccl"]
    store, _, count = next(dist.rendezvous("env://"))
    store.set(f"up/{os.environ['RANK']}", "")
    store.wait([f"up/{rank}" for rank in range(count)])
    nccl.TIMEOUT, nccl.GRACE_SECONDS = timedelta(seconds=2), 0.5


def _nccl_rejects_unsupported_calls():
    with raises("No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with raises("recvAnysource"):
        dist.recv(ones())
    with raises("contiguous"):
        dist.all_reduce(ones()[::2])
    with raises("Gloo cannot send"):
        dist.send(ones(), 1 - dist.get_rank(), dist.new_group(backend="gloo"))
    with raises("the other side has"):
        dist.recv(ones(2), 0) if dist.get_rank() else dist.send(ones(3), 1)
    with raises("another rank is in"):
        dist.all_reduce(ones()) if dist.get_rank() else dist.broadcast(ones(), 0)


def test_nccl_rejects_unsupported_calls():
    assert _errors(2, _nccl_rejects_unsupported_calls, join=join_lazily) == [None] * 2


def test_nccl_rejects_two_ranks_on_one_gpu():
    assert all("Duplicate GPU" in error for error in _errors(2, join_eagerly, shared=True, join=None))


def _cross_sends():
    join_lazily()
    peer = 1 - dist.get_rank()
    dist.isend(ones(), peer)
    dist.irecv(ones(), peer).wait()


def test_crossed_sends_deadlock():
    errors = _errors(2, _cross_sends, join=_shorten_timeout)
    assert all("Queued behind it on the same stream: recv" in error for error in errors)


def _send_to_nobody():
    join_eagerly()
    dist.isend(ones(), 1 - dist.get_rank())
    time.sleep(600)


def test_a_deadlock_that_nobody_waits_for_ends_the_process():
    for ending in on_fresh_gpus(2, _send_to_nobody, join=_shorten_timeout):
        assert ending.exit_code == 1 and "send of 16 bytes" in ending.output


def _relay():
    """Rank 1 posts a receive from 2, then a send to 0. But 2 sends only once 0 has heard from 1."""
    rank = dist.get_rank()
    for pair in ((0, 1), (0, 2), (1, 2)):  # makes the lazy communicators
        if rank in pair:
            dist.send(ones(), pair[1]) if rank == pair[0] else dist.recv(ones(), pair[0])
    if rank == 1:
        works = dist.irecv(ones(), 2), dist.isend(ones(), 0)
        return [work.wait() for work in works]
    dist.recv(ones(), 0 if rank else 1)
    return dist.send(ones(), 1 if rank else 2)


def _join_and(join, function):
    join()
    function()


def test_pairs_share_a_stream_only_when_eager():
    on_gpus(3, _relay, join=join_lazily)
    assert "Simulated NCCL" in _errors(3, _join_and, join_eagerly, _relay, join=_shorten_timeout)[1]


def _make_group_without_rank_2():
    if dist.get_rank() < 2:
        dist.all_reduce(ones(), group=dist.new_group([0, 1]))


def test_new_group_needs_all_ranks_only_when_eager():
    assert _errors(3, _make_group_without_rank_2, join=join_lazily) == [None] * 3
    errors = _errors(3, _join_and, join_eagerly, _make_group_without_rank_2, join=_shorten_timeout)
    assert "for ranks [2] to make split 1" in errors[0]
