"""The process groups that one model owns, so that it may break them without harm to anyone else's."""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

# The watchdog tells a slow rank from a dead one. A group's own timeout cannot.
_PATIENCE = timedelta(days=20)
_UNUSED_TAG = 0x5A6E


class Groups:
    def __init__(self) -> None:
        self._made: dict[tuple[tuple[int, ...], str, str], dist.ProcessGroup | None] = {}

    def among(self, teams: Sequence[Sequence[int]], backend: str, purpose: str = "") -> dist.ProcessGroup | None:
        """Make a group of each team, once, and return this rank's. Every rank must ask, in the same order."""
        mine = None
        # If the default group is bound to a device, each rank must be left out of new gloo groups equally often.
        rest = set(range(dist.get_world_size())).difference(*teams) if backend == "gloo" else ()
        for team in [*teams, rest] if rest else teams:
            key = tuple(sorted(team)), backend, purpose
            if key not in self._made:
                self._made[key] = self._make(key[0], backend)
            mine = mine if team is rest else self._made[key] or mine
        return mine

    @staticmethod
    def _make(ranks: tuple[int, ...], backend: str) -> dist.ProcessGroup | None:
        # Gloo connects here, before the watchdog can help, so it starts with its usual timeout.
        group = dist.new_group(list(ranks), backend=backend, timeout=None if backend == "gloo" else _PATIENCE)
        if dist.get_rank() not in ranks:
            return None
        if backend == "gloo":
            group.set_timeout(_PATIENCE)
        return group

    def sever(self) -> None:
        """End every wait on these groups, here and at the other ends. Any thread may call this."""
        for (ranks, backend, _), group in list(self._made.items()):
            if group is None:
                continue
            if backend != "gloo":
                # An abort can wait for another communicator's, so each has a thread.
                threading.Thread(target=group.abort, daemon=True).start()
                continue
            # A blocked gloo wait outlives abort(), but a receive that times out closes all the group's links.
            for peer in set(range(len(ranks))) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=10))

    def destroy(self, *, gloo_only: bool) -> None:
        """NCCL's groups may only go when all their members let go together."""
        for key, group in list(self._made.items()):
            if group is not None and (key[1] == "gloo" or not gloo_only):
                del self._made[key]
                with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # gone with the default group
                    dist.destroy_process_group(group)
