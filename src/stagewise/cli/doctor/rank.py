"""The checks in their order, as each rank runs them: `python -m stagewise.cli.doctor.rank EVENTS LIFETIME`."""

import faulthandler
import json
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

import stagewise
from stagewise.cli.doctor import advice, links
from stagewise.cli.doctor.devices import Device, choose_backend, format_devices, open_device
from stagewise.cli.doctor.events import Check, EventLog, Failure
from stagewise.cli.doctor.training import TOLERANCE, Comparison
from stagewise.plan.schedules import SCHEDULES
from stagewise.utils.text import counted

_DEVICE_ERROR = re.compile(r"CUDA error|CUBLAS_STATUS|out of memory")
_LONGEST_LIFETIME = 1e6  # faulthandler rejects a time that overflows


class Checks:
    def __init__(self, log: EventLog, lifetime: float) -> None:
        self._log, self._lifetime = log, min(lifetime, _LONGEST_LIFETIME)
        self._rank, self._local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        self._is_one_host = os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]
        self._check = Check("starting")
        self._devices: list[Device] = []
        self._backend = "gloo"

    def run(self) -> None:
        try:
            self._run()
        except Exception as error:
            text = f"{type(error).__name__}: {str(error).strip()}"
            lines = advice.DEVICE if _DEVICE_ERROR.search(text) else self._check.advice
            self._fail(f"{self._check.title} raised an error on rank {self._rank}: {text}", lines)

    def _run(self) -> None:
        self._begin(f"opening the device of rank {self._rank}", advice.DEVICE)
        device = open_device(self._rank, self._local_rank)
        self._begin("forming the gloo process group", advice.for_gloo(self._is_one_host), is_waiting=True)
        stagewise.init_distributed()
        self._devices = [Device(*fields) for fields in self._gather(device)]
        self._backend, reason = choose_backend(self._devices)
        self._show(format_devices(self._devices))
        self._check_links()
        self._check_all_reduce()
        self._check_schedules()
        self._begin("shutting down", advice.DEVICE)
        dist.destroy_process_group()
        text = f"{len(self._devices)} ranks train correctly over {self._backend}."
        self._log.write("passed", text=f"{text} NCCL was not tested, because {reason}." if reason else text)

    def _check_links(self) -> None:
        self._show(f"\nLinks over {self._backend}\n  {'ranks':9}{'latency':>10}{'bandwidth':>14}  data")
        corrupt = []
        for pairs in links.rounds(len(self._devices)):
            group = self._new_group()
            own = None
            if pair := next((pair for pair in pairs if self._rank in pair), None):
                self._begin(self._name_link(pair), self._advice(pair))
                own = links.measure(sum(pair) - self._rank, group, self._message_device())
            self._destroy(group)
            results = self._gather(own)
            for low, high in pairs:
                one, other = links.Measurement(*results[low]), links.Measurement(*results[high])
                wrong = one.wrong_bytes + other.wrong_bytes
                speed = f"{one.latency * 1e6:7.0f} us{one.bandwidth / 1e9:9.2f} GB/s"
                data = f"{counted(wrong, 'byte')} wrong" if wrong else "intact"
                self._show(f"  {f'{low} - {high}':9}{speed}  {data}")
                corrupt += [(low, high)] if wrong else []
        if corrupt:
            lines = dict.fromkeys(line for pair in corrupt for line in self._advice(pair))
            self._fail(f"{'; '.join(map(self._name_link, corrupt))} corrupted data.", list(lines))

    def _check_all_reduce(self) -> None:
        title, lines = "an all-reduce among all ranks", self._advice(range(len(self._devices)))
        group = self._new_group()
        self._begin(title, lines)
        wrong = links.count_wrong_sums(group, self._message_device())
        self._destroy(group)
        if any(self._gather(wrong)):
            self._fail(f"{title} gave wrong sums.", lines)
        self._show("  An all-reduce among all ranks gives the right sums.")

    def _check_schedules(self) -> None:
        self._show("\nSchedules with recomputation, and their largest difference from a plain loop")
        lines = [advice.SCHEDULE]
        if self._backend == "nccl":
            lines += self._advice(range(len(self._devices)))
        for placement in dict.fromkeys(schedule.placement for schedule in SCHEDULES.values()):
            self._begin(f"building a pipeline with the placement '{placement}'", lines)
            comparison = Comparison(placement)
            for name in (name for name, schedule in SCHEDULES.items() if schedule.placement == placement):
                title = f"training with the schedule '{name}'"
                self._begin(title, lines)
                difference = self._gather(comparison.train(name))[0]
                is_close = difference <= TOLERANCE
                self._show(f"  {name:13}{difference:.0e}  {'ok' if is_close else 'wrong'}")
                if not is_close:
                    self._fail(f"{title} differs from a plain loop by {difference:.1e}.", [*lines, *advice.DEVICE])
            self._begin(f"destroying the pipeline with the placement '{placement}'", lines)
            comparison.close()

    def _new_group(self) -> dist.ProcessGroup | None:
        """Each NCCL communicator holds device memory, so each round has its own group to destroy."""
        self._wait_for_others()
        return dist.new_group(backend="nccl") if self._backend == "nccl" else None

    @staticmethod
    def _destroy(group: dist.ProcessGroup | None) -> None:
        if group is not None:
            dist.destroy_process_group(group)

    def _message_device(self) -> torch.device:
        return self._devices[self._rank].torch_device if self._backend == "nccl" else torch.device("cpu")

    def _name_link(self, pair: tuple[int, int]) -> str:
        low, high = (
            f"rank {end.rank} ({end.torch_device}{'' if self._is_one_host else f' on {end.host}'})"
            for end in (self._devices[rank] for rank in pair)
        )
        return f"the link between {low} and {high}"

    def _advice(self, ranks: Sequence[int]) -> list[str]:
        return advice.for_link([self._devices[rank] for rank in ranks], self._backend)

    def _gather(self, value: Any) -> list[Any]:
        """All-gather a value as JSON over gloo, which must work even when NCCL does not."""
        self._wait_for_others()
        text = json.dumps(value).encode()
        longest = torch.tensor([len(text)])
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
        rows = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(rows, own)
        return [json.loads(bytes(row.tolist())) for row in rows]

    def _wait_for_others(self) -> None:
        self._begin("waiting for the other ranks", advice.for_gloo(self._is_one_host), is_waiting=True)

    def _begin(self, title: str, lines: Sequence[str], *, is_waiting: bool = False) -> None:
        self._check = Check(title, lines, is_waiting)
        self._log.write("check", rank=self._rank, check=self._check)
        faulthandler.dump_traceback_later(self._lifetime, exit=True)  # its thread needs no GIL

    def _show(self, text: str) -> None:
        if self._local_rank == 0:
            self._log.write("output", text=text)

    def _fail(self, text: str, lines: Sequence[str]) -> NoReturn:
        self._log.write("error", failure=Failure(text, lines))
        # The supervisor ends the job. An exit would look like a crash, and could hang in NCCL's shutdown.
        while True:
            time.sleep(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler cannot run during a hang
    Checks(EventLog(Path(sys.argv[1])), float(sys.argv[2])).run()
