"""Run a function of a benchmark on several ranks, and measure a rank's memory from outside the engine."""

import gc
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

MIB = 2**20
# glibc hands large blocks back at once when memory is measured, and never when time is.
ALLOCATOR = {
    "memory": {"MALLOC_MMAP_THRESHOLD_": "65536"},
    "time": {
        "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=33554432:"
        "glibc.malloc.trim_threshold=4000000000:glibc.malloc.top_pad=268435456"
    },
}


def on_ranks(count, measures, function, *args):
    """Each rank's result of `function(*args)`, on one thread. Both travel as JSON."""
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([function.__code__.co_filename, function.__name__, args, f"{folder}/result.json"])
        command = [sys.executable, "-m", "stagewise", "run", "--ranks", str(count), __file__, job]
        environment = os.environ | ALLOCATOR[measures] | {"OMP_NUM_THREADS": "1"}
        run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
        if not Path(folder, "result.json").exists():
            sys.exit(f"{run.stderr[-4000:]}\n{function.__name__}{args} failed")
        return json.loads(Path(folder, "result.json").read_text())


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident_bytes():
    return _status("VmRSS")


def rise_during(function):
    """By how many bytes the resident set rises, at its highest, while `function` runs."""
    Path("/proc/self/clear_refs").write_text("5")
    floor = resident_bytes()
    function()
    return _status("VmHWM") - floor


def resting_bytes(own_parameters):
    """Every live tensor, less the parameters of other ranks' layers, which only the benchmark keeps alive."""
    gc.collect()
    objects = gc.get_objects()
    optimizers = [each for each in objects if issubclass(type(each), torch.optim.Optimizer)]
    parameters = own_parameters + [p for each in optimizers for group in each.param_groups for p in group["params"]]
    tensors = [each for each in objects if type(each) is torch.Tensor]
    tensors += parameters + [p.grad for p in parameters if p.grad is not None]
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors if tensor.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _work_on_rank(file, name, args, out):
    dist.init_process_group("gloo")
    results = [None] * dist.get_world_size()
    dist.all_gather_object(results, runpy.run_path(file)[name](*args))
    if dist.get_rank() == 0:
        Path(out).write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    _work_on_rank(*json.loads(sys.argv[1]))
