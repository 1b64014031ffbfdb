"""Run a function, or the `stagewise` command, on ranks that each have a GPU.

The GPUs are real if the machine has enough. Otherwise they come from `support/simulator`, which needs Linux, g++ and
a CPU-only build of torch. A test is skipped only if there are neither.
"""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import stagewise
from support.ranks import Host, Server, on_fresh_ranks, on_ranks

_SIMULATOR = Path(__file__).with_name("simulator")
_SIMULATED_COUNT, _SIMULATED_MEMORY = 16, 16 * 2**30
_DEADLOCK_SECONDS = 30  # less than a call's limit, so that the failure names the operation
_REPEATABLE = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
_OFFLINE = {"HF_HUB_OFFLINE": "1"}  # on a GPU, Transformers downloads kernels by default


def _why_no_simulator():
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if torch.version.cuda or torch.version.hip:
        return "the simulated GPU needs a CPU-only build of torch"
    if not shutil.which(compiler := os.environ.get("CXX", "g++")):
        return f"the simulated GPU needs {compiler}"
    return None


needs_simulator = pytest.mark.skipif(_why_no_simulator() is not None, reason=_why_no_simulator() or "")


def on_gpus(count, function, *args, memory=None, shared=False, join=stagewise.init_distributed, seconds=60):
    """Return each rank's result of `function(*args)`, as from `on_ranks`. Return tensors on the CPU.

    `memory` is each GPU's capacity in bytes, which only a simulated one can be given. With `shared`, all ranks are on
    one GPU. Each rank calls `join()` once, with its device set and a launcher's variables in its environment.
    """
    __tracebackhide__ = True
    return on_ranks(count, function, *args, seconds=seconds, host=_host(count, memory, shared, join))


def on_fresh_gpus(count, function, *args, memory=None, shared=False, join=stagewise.init_distributed, seconds=60):
    """Return each rank's `Ending`, as `on_fresh_ranks` does. With `join=None`, the function must join the job."""
    __tracebackhide__ = True
    return on_fresh_ranks(count, function, *args, seconds=seconds, host=_host(count, memory, shared, join))


def join_eagerly():
    """Initialize with `device_id`, as torch recommends. NCCL connects at once, and new groups split this one."""
    dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))


def gpu_environment(count, memory=None):
    """Return variables that give a command `count` GPUs: `stagewise(folder, "run", ..., **gpu_environment(2))`."""
    if torch.version.cuda and memory is None and torch.cuda.device_count() >= count:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        return _OFFLINE | _REPEATABLE | {"CUDA_VISIBLE_DEVICES": ",".join(gpus.split(",")[:count])}
    if reason := _why_no_simulator():
        pytest.skip(f"needs {count} GPU{'s' * (count > 1)}{' of a given size' * bool(memory)}, and {reason}")
    build_simulator()
    return _simulated(count, memory)


def counters():
    """Count this rank's synchronisations, launches and copies so far. The test must be marked `needs_simulator`."""
    import simulated_gpu

    return simulated_gpu.counters()


@functools.cache
def build_simulator():
    """Compile the simulator, unless it is cached. Call this before any rank's timeout starts."""
    if _why_no_simulator() is None:
        code = "import sys; from simulated_gpu import native; native.load(sys.argv[1])"
        subprocess.run([sys.executable, "-c", code, torch.__path__[0]], env=os.environ | _simulated(1), check=True)


def _simulated(count, memory=None):
    return _OFFLINE | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SIMULATOR), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        "SIMULATED_GPU_COUNT": str(max(count, _SIMULATED_COUNT)),
        "SIMULATED_GPU_MEMORY": str(memory or _SIMULATED_MEMORY),
        "SIMULATED_GPU_TIMEOUT": str(_DEADLOCK_SECONDS),
    }


def _host(count, memory, shared, join):
    variables = gpu_environment(1 if shared else count, memory)
    return Host(_server("SIMULATED_GPU_COUNT" in variables), _Join(tuple(variables.items()), join))


@functools.cache
def _server(is_simulated):
    """One fork server serves all GPU counts and sizes, since a rank reads those only when it initializes CUDA."""
    if is_simulated:
        return Server(_simulated(_SIMULATED_COUNT))
    # Otherwise an import that calls `torch.cuda.is_available()` would make CUDA unusable in every fork.
    return Server(gpu_environment(torch.cuda.device_count()) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})


@dataclass(frozen=True)
class _Join:
    variables: tuple[tuple[str, str], ...]
    join: Callable | None

    def __call__(self, rank, _count, port):
        os.environ.update(self.variables)
        # As under torchrun, whose store is not rank 0's.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if "SIMULATED_GPU_COUNT" not in os.environ:
            torch.use_deterministic_algorithms(True)
        if self.join is not None:
            self.join()
