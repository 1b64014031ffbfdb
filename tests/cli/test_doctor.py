"""`stagewise doctor` passes a sound machine, and names the fault in a broken one without hanging itself."""

import itertools
import os
import re

import pytest
import torch
from support.commands import stagewise
from support.gpus import gpu_environment
from support.ranks import on_ranks

from stagewise.cli import main
from stagewise.cli.doctor import advice, links, training
from stagewise.cli.doctor.devices import Device, choose_backend
from stagewise.plan.schedules import SCHEDULES

# Python runs this at start-up, in place of the simulator's file of the same name.
SITE = """
import ctypes, importlib.machinery, os, runpy, signal, sys

here = os.path.dirname(__file__)
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here]):
    runpy.run_path(hidden.origin)

if "LOCAL_RANK" in os.environ:
    import torch.distributed as dist

    open(os.path.join(here, f"{{os.getpid()}}.pid"), "w").close()
    original = dist.recv

    def recv(tensor, source, *rest):
        original(tensor, source, *rest)
        if (source, dist.get_rank()) == {link}:
            {fault}

    dist.recv = recv
"""


def doctor_with_fault(folder, gpus, link, fault, *options, **variables):
    """Run `fault` on the link's second rank after each receive from its first."""
    (folder / "sitecustomize.py").write_text(SITE.format(link=link, fault=fault))
    variables |= gpu_environment(gpus)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), variables.get("PYTHONPATH")]))
    code, out, err = stagewise(folder, "doctor", *options, **variables)

    assert code == 1 and "PASSED" not in out, out + err
    pids = [int(path.stem) for path in folder.glob("*.pid")]
    assert len(pids) == gpus and not any(map(is_running, pids))
    return out


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        return False


@pytest.mark.parametrize(
    ("gpus", "verdict"),
    [(0, "gloo. NCCL was not tested, because torch sees no GPU."), (2, "nccl.")],
    ids=["cpu", "gpus"],
)
def test_a_sound_machine_passes(tmp_path, gpus, verdict):
    code, out, err = stagewise(tmp_path, "doctor", NCCL_IB_DISABLE="1", **(gpu_environment(gpus) if gpus else {}))

    assert code == 0, out + err
    assert out.endswith(f"PASSED: 2 ranks train correctly over {verdict}\n")
    assert "NCCL_IB_DISABLE=1" in out
    assert re.search(r"1 +cuda:1 .* GiB / .* GiB" if gpus else r"1 +cpu", out)
    assert re.search(r"0 - 1 +\d+ us +[\d.]+ GB/s +intact", out)
    assert sorted(re.findall(r"^  (\S+) +\S+ +ok$", out, re.MULTILINE)) == sorted(SCHEDULES)


def test_a_link_that_hangs_is_named_and_its_ranks_are_ended(tmp_path):
    # Blocked in C with the GIL held, and deaf to SIGTERM: nothing inside that process can end it.
    hang = "signal.signal(signal.SIGTERM, signal.SIG_IGN); ctypes.PyDLL(None).pause()"
    out = doctor_with_fault(tmp_path, 3, (0, 2), hang, "--timeout", 5)

    assert re.search(r"0 - 1 .* intact", out)
    assert "FAILED: the link between rank 0 (cuda:0) and rank 2 (cuda:2) hung for 5 s.\n" in out
    assert "NCCL_P2P_DISABLE=1" in out or "NCCL_SHM_DISABLE=1" in out  # real GPUs may have no peer access


def test_one_flipped_bit_fails_the_link(tmp_path):
    out = doctor_with_fault(tmp_path, 2, (0, 1), "tensor[1 << 24 :][:1].bitwise_xor_(4)", NCCL_P2P_DISABLE="1")

    report, verdict = out.split("FAILED: ")
    assert "1 byte wrong" in report
    assert verdict.startswith("the link between rank 0 (cuda:0) and rank 1 (cuda:1) corrupted data.")
    assert "NCCL_SHM_DISABLE=1" in verdict and "NCCL_P2P_DISABLE" not in verdict


def test_a_crash_is_blamed_on_its_rank_and_not_on_the_peer_that_raises(tmp_path):
    out = doctor_with_fault(tmp_path, 2, (0, 1), "os.kill(os.getpid(), signal.SIGKILL)")

    assert re.search(r"FAILED: rank 1 died of signal 9 .* the link between rank 0 \(cuda:0\) and rank 1", out)


def difference_after_losing_a_gradient():
    comparison = training.Comparison("line")
    sound = comparison.train("1f1b")
    if torch.distributed.get_rank() == 1:
        next(comparison._module.parameters()).register_hook(torch.zeros_like)
    broken = comparison.train("gpipe")
    comparison.close()
    return sound, broken


def test_the_comparison_sees_one_lost_gradient():
    sound, broken = on_ranks(2, difference_after_losing_a_gradient)[0]
    assert sound < training.TOLERANCE < broken


@pytest.mark.parametrize("ranks", range(2, 10))
def test_each_link_is_measured_once_in_the_fewest_rounds(ranks):
    rounds = links.rounds(ranks)
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(ranks), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)
    assert len(rounds) == ranks - 1 + ranks % 2


def two_gpus(hosts="aa", variables="", are_peers=True):
    return [
        Device(rank, host, "", variables.split(), "", gpu=rank, uuid=str(rank), peers=[1 - rank] * are_peers)
        for rank, host in enumerate(hosts)
    ]


@pytest.mark.parametrize(
    ("ends", "backend", "settings"),
    [
        (two_gpus(), "nccl", "NCCL_P2P_DISABLE"),
        (two_gpus(variables="NCCL_P2P_DISABLE=0"), "nccl", "NCCL_P2P_DISABLE"),
        (two_gpus(are_peers=False), "nccl", "NCCL_SHM_DISABLE NCCL_SOCKET_IFNAME"),
        (two_gpus(variables="NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1"), "nccl", "NCCL_IB_DISABLE NCCL_SOCKET_IFNAME"),
        (two_gpus("ab"), "nccl", "NCCL_SOCKET_IFNAME NCCL_IB_DISABLE"),
        (two_gpus("ab", "NCCL_IB_DISABLE=1"), "nccl", "NCCL_SOCKET_IFNAME"),
        (two_gpus("ab"), "gloo", "GLOO_SOCKET_IFNAME"),
    ],
)
def test_the_advice_fits_the_link_and_what_is_set(ends, backend, settings):
    assert re.findall(r"\w+_(?:DISABLE|IFNAME)", " ".join(advice.for_link(ends, backend))) == settings.split()


def test_ranks_that_share_a_gpu_use_gloo():
    assert choose_backend([end._replace(uuid="0") for end in two_gpus()]) == ("gloo", "ranks share a GPU")


def test_one_rank_is_refused(capsys):
    assert main(["doctor", "--ranks", "1"]) == 2
    assert "--ranks must be 2 or more" in capsys.readouterr().err
