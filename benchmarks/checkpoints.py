"""Time saving and loading on two stages, against the same bytes handled with nothing else to do."""

import os
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from harness import MIB, on_ranks, rise_during

import stagewise
from stagewise.checkpointer.tensor_files import memory_of

ROUNDS, MOST_RATIO, BLOCK = 7, 1.5, 4 * MIB


def timed(function):
    dist.barrier()
    start = time.perf_counter()
    function()
    dist.barrier()
    return time.perf_counter() - start


def measure(mebibytes, folder):
    """Sixteen layers' weights, and Adam's two moments."""
    width = int((mebibytes * MIB / 16 / 12) ** 0.5)
    layers = [stagewise.LayerSpec(torch.nn.Linear, width, width, bias=False) for _ in range(16)]
    model = stagewise.PipelineModule(layers, num_stages=2, loss_fn=torch.nn.MSELoss())
    engine, optimizer, *_ = stagewise.initialize(
        model=model, config={"train_batch_size": 1, "optimizer": {"type": "Adam"}}
    )
    engine.train_batch(iter([torch.randn(2, 1, width).unbind()]))
    plain = Path(folder, f"plain-{dist.get_rank()}")

    def memories():
        moments = (value for state in optimizer.state.values() for value in state.values() if value.dim())
        return [memory_of(tensor.detach()) for tensor in (*model.parameters(), *moments)]

    def write():
        with open(plain, "wb") as file:
            for memory in memories():
                zlib.crc32(memory)
                file.write(memory)
            file.flush()
            os.fsync(file.fileno())

    def read():
        block = memoryview(bytearray(BLOCK))
        with open(plain, "rb", buffering=0) as file:
            while count := file.readinto(block):
                zlib.crc32(block[:count])
            file.seek(0)
            for memory in memories():
                file.readinto(memory)

    jobs = {"write": write, "save": lambda: engine.save_checkpoint(folder, "tag")}
    jobs |= {"read": read, "load": lambda: engine.load_checkpoint(folder)}
    rounds = [{name: timed(job) for name, job in jobs.items()} for _ in range(ROUNDS + 1)][1:]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in jobs}
    return seconds, [rise_during(jobs[name]) for name in ("save", "load")]


def main():
    ratios = []
    for mebibytes in (102, 1024):
        with tempfile.TemporaryDirectory() as folder:
            seconds, _ = on_ranks(2, "time", measure, mebibytes, folder)[0]
            rises = map(max, *(rank[1] for rank in on_ranks(2, "memory", measure, mebibytes, folder)))
        ratios = [seconds["save"] / seconds["write"], seconds["load"] / seconds["read"]]
        for name, ratio, rise in zip(("save", "load"), ratios, rises, strict=True):
            print(
                f"{mebibytes:5} MiB {name}: {seconds[name]:.2f} s, {ratio:.2f}× its floor, memory +{rise / MIB:.1f} MiB"
            )
    sys.exit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
