"""Which device a rank takes, by the accelerator that torch reports."""

import pytest
import torch

from stagewise.distributed.init import choose_device


@pytest.fixture
def pretend(monkeypatch):
    def with_accelerator(kind, has_cuda):
        chosen = []
        monkeypatch.setenv("LOCAL_RANK", "3")
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: kind != "cuda" or has_cuda)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
        monkeypatch.setattr(torch.accelerator, "set_device_index", chosen.append)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
        return chosen

    return with_accelerator


def test_a_rank_takes_the_gpu_of_its_local_rank(pretend):
    chosen = pretend("cuda", has_cuda=True)
    assert (choose_device(0), chosen) == (torch.device("cuda", 1), [1])


@pytest.mark.parametrize("kind", ["mps", "xpu", "cuda"])  # the last is a CUDA build on a host with no GPU
def test_without_a_usable_gpu_the_cpu_is_used(pretend, kind):
    chosen = pretend(kind, has_cuda=False)
    assert (choose_device(0), chosen) == (torch.device("cpu"), [])


def test_a_backend_that_hides_cuda_is_named(pretend):
    pretend("mtia", has_cuda=True)
    with pytest.warns(UserWarning, match="'mtia'"):
        assert choose_device(0) == torch.device("cpu")
