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
        # This rank's group in each partition of the ranks, by the partition, the backend and the purpose.
        self._made: dict[tuple[tuple[tuple[int, ...], ...], str, str], dist.ProcessGroup | None] = {}

    def among(self, teams: Sequence[Sequence[int]], backend: str, purpose: str = "") -> dist.ProcessGroup | None:
        """Make a group of each team, once, and return this rank's. Every rank must ask, in the same order."""
        partition = tuple(tuple(sorted(team)) for team in teams)
        key = partition, backend, purpose
        if key not in self._made:
            made = [self._make(ranks, backend) for ranks in partition]
            self._made[key] = next((group for group in made if group is not None), None)
            # If the default group is bound to a device, torch splits its communicator on each rank that a new gloo
            # group leaves out. Those splits are matched by count, so every rank must be left out equally often.
            if backend == "gloo" and (rest := set(range(dist.get_world_size())).difference(*partition)):
                self._made[partition, backend, f"the ranks outside {purpose}"] = self._make(sorted(rest), backend)
        return self._made[key]

    @staticmethod
    def _make(ranks: Sequence[int], backend: str) -> dist.ProcessGroup | None:
        # Gloo connects here, before the watchdog can help, so it starts with its usual timeout.
        group = dist.new_group(list(ranks), backend=backend, timeout=None if backend == "gloo" else _PATIENCE)
        if dist.get_rank() not in ranks:
            return None
        if backend == "gloo":
            group.set_timeout(_PATIENCE)
        return group

    def sever(self) -> None:
        """End every wait on these groups, here and at the other ends. Any thread may call this."""
        for (_, backend, _), group in list(self._made.items()):
            if group is None:
                continue
            if backend != "gloo":
                # An abort can wait for another communicator's, so each has a thread.
                threading.Thread(target=group.abort, daemon=True).start()
                continue
            # A blocked gloo wait outlives abort(), but a receive that times out closes all the group's links.
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=10))

    def destroy(self, *, gloo_only: bool) -> None:
        """NCCL's groups may only go when all their members let go together."""
        for key, group in list(self._made.items()):
            if group is not None and (key[1] == "gloo" or not gloo_only):
                del self._made[key]
                with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # gone with the default group
                    dist.destroy_process_group(group)
