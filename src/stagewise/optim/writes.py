"""Propagate writes that a script or an optimizer makes between steps to every copy of the weight.

A weight may have a master weight, and copies on other stages, replicas and shards. Any one of them may be written to:
a schedule-free optimizer's `eval()` changes only the tensors that it steps, and a script only those of its rank.

A write to a master weight is copied to the weight immediately. A write to a weight is copied to the master only at
the next step, so that temporarily swapping in other weights does not lose the master's low bits.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise.distributed.shards import local
from stagewise.model.parameter_index import Key, TensorInfo
from stagewise.model.stage import PipelineStage
from stagewise.optim.fingerprints import Fingerprints, read
from stagewise.optim.masters import Masters
from stagewise.optim.replica_group import ReplicaGroup
from stagewise.utils.strides import is_ordinary, unexpanded
from stagewise.utils.torch_private import version


class Copies(NamedTuple):
    """Weights that are replicated on every member of a group."""

    group: ReplicaGroup
    keys: Collection[Key]


class _Write(NamedTuple):
    """A write to one copy of a weight. Among several, the greatest by the first two fields wins."""

    is_new: bool  # false if it only restored the value of the last step
    is_by_owner: bool
    fingerprint: int


class Writes:
    def __init__(
        self,
        stage: PipelineStage,
        held: Sequence[TensorInfo],
        masters: Masters,
        copies: Sequence[Copies],
        steps: Callable[[Key], bool],
        bucket_bytes: int,
    ) -> None:
        grid = stage.grid
        self._stage, self._comm, self._masters, self._steps = stage, grid.comm, masters, steps
        self._held, self._bucket_bytes = held, bucket_bytes
        self._copies = [each for each in copies if each.group.size > 1 and each.keys]
        self._shared = {key for each in self._copies for key in each.keys}
        has_ties = any(len(entry.stages) > 1 for entry in stage.parameter_index.parameters)
        self._spans_ranks = has_ties or grid.data_parallel_size > 1 or grid.slice_parallel_size > 1
        # A frozen base model is too large to read at every step, so its version counters are checked instead.
        self._by_value = {entry.key for entry in held if len(entry.stages) > 1}
        self._versions: dict[Key, int] = {}
        self._unread: Fingerprints | None = None
        self._seen: dict[Hashable, int] = {}
        self._baseline: dict[Hashable, int] = {}  # each weight after its last update, or its master's last write

    def record(self) -> None:
        """Record the current values as those on which all copies agree."""
        self._unread = self._fingerprints(self._weights(), is_baseline=True)

    def propagate(self) -> None:
        """Find writes since the last call, and copy them to the other copies. All ranks must call this."""
        weights = self._weights()
        if not (weights or self._spans_ranks):
            return
        now = self._fingerprints(weights)
        if self._unread is None:
            (found,) = read(now)
        else:
            found, self._seen = read(now, self._unread)
            self._baseline, self._unread = dict(self._seen), None
        masters = self._masters.separate(weights)
        to_weights = {key for key in weights if key in found and found[key] != self._seen.get(key)}
        names = {key: _master(key) for key in masters if _master(key) in found}
        to_masters = {key for key, name in names.items() if found[name] != self._seen.get(name, found[name])}
        self._seen = found
        is_written = torch.tensor(int(bool(to_weights or to_masters)), device="cpu")
        if not (self._comm.all_reduce(is_written, op=dist.ReduceOp.MAX) if self._spans_ranks else is_written):
            return

        to_masters = self._copy(masters, {key: _Write(True, True, found[names[key]]) for key in to_masters})
        rounded = self._round(weights, to_masters, to_weights)
        if rounded:
            (found,) = read(self._fingerprints(weights))
        writes = {
            key: _Write(key in rounded or found[key] != self._baseline.get(key), self._steps(key), found[key])
            for key in to_weights | rounded
        }
        self._copy(weights, writes)
        (self._seen,) = read(self._fingerprints(weights, is_baseline=True))
        self._baseline = self._seen | {name: value for name, value in self._baseline.items() if name not in rounded}

    def _weights(self) -> dict[Key, Tensor]:
        """Return the weights that have a master weight or a copy on another rank."""
        keys = self._shared | self._masters.separate(self._masters.master_weights).keys()
        return {entry.key: self._stage.tensor(entry) for entry in self._held if entry.key in keys}

    def _fingerprints(self, weights: Mapping[Key, Tensor], is_baseline: bool = False) -> Fingerprints:
        masters, device = self._masters.separate(weights), self._comm.device
        self._by_value |= {key for key, weight in weights.items() if weight.requires_grad or key in masters}
        versions = {key: version(w) for key, w in weights.items() if not (key in self._by_value or w.is_inference())}
        if is_baseline:
            self._versions = versions
        keys = self._by_value | {key for key, count in versions.items() if count != self._versions.get(key)}
        tensors: dict[Hashable, Tensor] = {key: local(weight) for key, weight in weights.items() if key in keys}
        tensors |= {_master(key): master.detach() for key, master in masters.items()}
        places = device.type, "cpu"
        plain = {name: each for name, each in tensors.items() if is_ordinary(each) and each.device.type in places}
        return Fingerprints(plain, device, self._bucket_bytes)

    def _round(self, weights: Mapping[Key, Tensor], to_masters: set[Key], to_weights: set[Key]) -> set[Key]:
        """Copy written masters to their weights, and return their keys. If both were written, the later one wins."""
        both = {key: weights[key] for key in to_masters if self._seen[key] != self._baseline.get(key, self._seen[key])}
        clashes = set(self._masters.differing(both))
        if clashes:
            _warn(
                f"{min(clashes)} and its fp32 master in the optimizer were both written to, with different values. "
                f"The {'weight' if min(clashes) in to_weights else 'master'}'s is kept. Write to only one of them."
            )
        rounded = to_masters - (clashes & to_weights)
        self._masters.write_back({key: weights[key] for key in rounded})
        return rounded

    def _copy(self, tensors: Mapping[Key, Tensor], writes: dict[Key, _Write]) -> set[Key]:
        """Broadcast writes in each group in turn, which reaches every rank. Return the keys that any rank wrote to."""
        for group, keys in self._copies:
            own = {str(key): key for key in tensors if key in keys}
            views = group.all_gather_json({name: writes.get(key) for name, key in own.items()})
            sources: dict[int, list[Tensor]] = {}
            clashes = []
            for name, key in own.items():
                if not all(name in view for view in views):  # under ZeRO, a master is on one replica
                    continue
                made = {member: _Write(*view[name]) for member, view in enumerate(views) if view[name]}
                if not made:
                    continue
                source, writes[key] = max(made.items(), key=lambda item: item[1][:2])
                if len(made) < len(views) or len({write.fingerprint for write in made.values()}) > 1:
                    sources.setdefault(group.ranks[source], []).append(unexpanded(local(tensors[key])))
                if len({write.fingerprint for write in made.values() if write.is_new}) > 1:
                    clashes.append(f"The copies of {key} were given different values, and rank {group.ranks[source]}'s")
            for source in sorted(sources):
                group.copy_from(source, sources[source])
            if clashes and self._comm.rank == group.ranks[0]:
                _warn(f"{clashes[0]} is kept. Write the same value on all ranks that hold it, or on only one.")
        return set(writes)


def _master(key: Key) -> Hashable:
    return "master", key


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
