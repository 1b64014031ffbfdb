"""The other GPU tests prove nothing unless their ranks have the devices that they ask for."""

import pytest
import torch
import torch.distributed as dist
from support.gpus import join_eagerly, on_fresh_gpus, on_gpus
from support.ranks import on_ranks


def gpu_uuid():
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


@pytest.mark.parametrize(("shared", "gpus"), [(False, 2), (True, 1)])
def test_ranks_have_their_own_gpus_unless_they_share(shared, gpus):
    assert len(set(on_gpus(2, gpu_uuid, shared=shared))) == gpus


def bound_device():
    return dist.get_backend(), str(dist.group.WORLD.bound_device_id)


def test_ranks_join_as_they_are_told():
    assert on_gpus(3, bound_device, join=join_eagerly) == [("nccl", f"cuda:{rank}") for rank in range(3)]


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda").nbytes


def test_the_capacity_is_the_one_asked_for():
    assert on_gpus(1, allocate, 2**21) == [2**21]
    assert on_fresh_gpus(1, allocate, 2**21, memory=2**20)[0].error.startswith("OutOfMemoryError")


def test_the_other_ranks_still_have_no_gpu():
    assert (on_gpus(1, torch.cuda.is_available), on_ranks(1, torch.cuda.is_available)) == ([True], [False])
