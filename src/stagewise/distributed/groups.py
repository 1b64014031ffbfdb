"""The process groups that one model owns. They can be aborted without affecting the script's own groups."""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

# In effect no timeout: unlike the watchdog, a timeout cannot tell a slow rank from a dead one.
_TIMEOUT = timedelta(days=20)
_UNUSED_TAG = 0x5A6E


class Groups:
    def __init__(self) -> None:
        # This rank's group, keyed by the partition of the ranks, the backend and the purpose.
        self._groups: dict[tuple[tuple[tuple[int, ...], ...], str, str], dist.ProcessGroup | None] = {}

    def get_or_create(
        self, members: Sequence[Sequence[int]], backend: str, purpose: str = ""
    ) -> dist.ProcessGroup | None:
        """Create a group for each list of ranks, once, and return this rank's. All ranks must call this in order."""
        partition = tuple(tuple(sorted(ranks)) for ranks in members)
        key = partition, backend, purpose
        if key not in self._groups:
            groups = [self._create(ranks, backend) for ranks in partition]
            self._groups[key] = next((group for group in groups if group is not None), None)
            # If the default group is bound to a device, torch splits its communicator on each rank that a new gloo
            # group leaves out. Those splits are matched by count, so every rank must be left out equally often.
            if backend == "gloo" and (rest := set(range(dist.get_world_size())).difference(*partition)):
                self._groups[partition, backend, f"the ranks outside {purpose}"] = self._create(sorted(rest), backend)
        return self._groups[key]

    @staticmethod
    def _create(ranks: Sequence[int], backend: str) -> dist.ProcessGroup | None:
        # Gloo connects here, before the watchdog can help, so it starts with its usual timeout.
        group = dist.new_group(list(ranks), backend=backend, timeout=None if backend == "gloo" else _TIMEOUT)
        if dist.get_rank() not in ranks:
            return None
        if backend == "gloo":
            group.set_timeout(_TIMEOUT)
        return group

    def abort(self) -> None:
        """End every wait on these groups, on this rank and its peers. Any thread may call this."""
        for (_, backend, _), group in list(self._groups.items()):
            if group is None:
                continue
            if backend != "gloo":
                # An abort can block on another communicator's abort, so each runs in its own thread.
                threading.Thread(target=group.abort, daemon=True).start()
                continue
            # abort() does not end a blocked gloo wait, but a receive that times out closes the connections.
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=10))

    def destroy(self, *, gloo_only: bool) -> None:
        """Destroy the groups. Destroying an NCCL group is collective, so use `gloo_only` if this rank may be alone."""
        for key, group in list(self._groups.items()):
            if group is not None and (key[1] == "gloo" or not gloo_only):
                del self._groups[key]
                with contextlib.suppress(ValueError, RuntimeError, AssertionError):  # already destroyed
                    dist.destroy_process_group(group)
