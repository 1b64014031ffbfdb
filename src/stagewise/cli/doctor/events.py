"""The JSON Lines file through which a host's ranks report to the supervisor.

A rank logs each check before it starts, since a rank that hangs or crashes cannot report afterwards.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Failure(NamedTuple):
    text: str
    advice: Sequence[str] = ()


class Check(NamedTuple):
    title: str
    advice: Sequence[str] = ()  # for when it fails
    is_waiting: bool = False  # for other ranks, which are then the likelier cause of a hang


class EventLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def write(self, kind: str, **fields: Any) -> None:
        # One unbuffered append, so that the ranks' lines do not mix.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, "pid": os.getpid(), **fields}).encode() + b"\n")

    def read(self) -> list[dict[str, Any]]:
        """Return the events written since the last call."""
        *lines, _unfinished = self.path.read_bytes()[self._offset :].split(b"\n")
        self._offset += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]
