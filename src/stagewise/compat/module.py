"""DeepSpeed's `PipelineModule`: the private methods that projects override, and its handling of batches."""

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import stagewise
from stagewise.compat import patches
from stagewise.errors import ConfigError
from stagewise.model.definition import ModelDefinition
from stagewise.model.layer_list import LayerList
from stagewise.model.partition import choose_bounds
from stagewise.model.stage import PipelineStage
from stagewise.plan.balance import Bounds, balanced, uniform


@patches.guarded(patches.MODULE_HOOKS, "_find_layer_type")
class PipelineModule(stagewise.PipelineModule):
    def _check_overrides(self) -> None:
        patches.check(self)
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))

    def _list_layers(self, layers: Iterable[Any], *arguments: Any) -> LayerList:
        layer_list = super()._list_layers(layers, *arguments)
        self._layer_specs, self._num_layers, self._topo = layer_list.entries, len(layer_list.names), self.topology()
        self._local_start: int | None = None
        self._local_stop: int | None = None
        return layer_list

    def _define(self, **fields: Any) -> ModelDefinition:
        return _Definition(module=self, **fields)

    def _choose_bounds(self, method: Any, layer_list: LayerList, chunks: int) -> Bounds:
        comm, self._chunks = self._grid.comm, chunks
        with comm.propagate_errors("PipelineModule"):
            self._partition_layers(method=method)
            own = (
                None
                if self._local_start is None or self._local_stop is None
                else [int(self._local_start), int(self._local_stop)]
            )
        ranges = comm.all_gather_json(own)
        with comm.propagate_errors("PipelineModule"):
            # DeepSpeed builds the layers within the bounds, whatever `parts` says.
            if chunks == self.num_stages and None not in (ranges := [ranges[rank] for rank in self._grid.pp_group]):
                self.parts = [start for start, _ in ranges] + [ranges[-1][1]]
                if list(map(list, itertools.pairwise(self.parts))) != ranges:
                    raise ConfigError(f"_partition_layers gives the stages the layers {ranges}, which do not adjoin.")
            parts = list(getattr(self, "parts", ()))
            if parts[:1] + parts[-1:] != [0, self._num_layers]:
                raise ConfigError(f"_partition_layers must set parts from 0 to {self._num_layers}, but set {parts}.")
            return choose_bounds(parts[1:-1], layer_list.names, chunks, list)

    def _partition_layers(self, method: Any = "uniform") -> None:
        names = self._unplaced().names
        self.parts = list(choose_bounds(method, names, self._chunks, self._count_layer_params))
        self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])

    def _set_bounds(self, start: int | None = None, stop: int | None = None) -> None:
        self._local_start, self._local_stop = start, stop

    def _count_layer_params(self) -> list[int]:
        return self._unplaced().count_parameters()

    def _find_layer_type(self, layername: str) -> list[int]:
        return [at for at, name in enumerate(self._unplaced().names) if re.search(layername, name, re.IGNORECASE)]

    def _unplaced(self) -> LayerList:
        if (layer_list := self.pipeline_definition.layer_list) is None:
            raise ConfigError("The layers cannot be partitioned or counted after deepspeed.initialize.")
        return layer_list

    def finalize_stage(self, plan: Any) -> PipelineStage:
        if self.pipeline_stage is None:
            for name in ("_partition_layers", "_count_layer_params"):
                if getattr(type(self), name) is not _PARTITIONING[name]:
                    text = f'With partition_method="auto", stagewise would never call {name}. Remove one of them.'
                    raise self._grid.comm.mark_collective(ConfigError(text))
        vars(self).pop("_layer_specs", None)  # so that the other stages' layers can be freed
        return super().finalize_stage(plan)

    def get_additional_losses(self) -> Any:
        """Return values, by name, to average over a step. The engine calls this after each micro-batch's loss."""


_PARTITIONING = dict(vars(PipelineModule))


@dataclass(eq=False, kw_only=True)
class _Definition(ModelDefinition):
    module: PipelineModule

    def parse_batch(self, item: Any) -> tuple[Any, Any]:
        inputs, labels = (tuple(each) if type(each) is list else each for each in super().parse_batch(item))
        return inputs, labels

    def after_loss(self) -> None:
        for name, value in (self.module.get_additional_losses() or {}).items():
            stagewise.report(name, value)


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    if num_items <= num_parts:
        return [min(part, num_items) for part in range(num_parts + 1)]
    return list(uniform(num_items, num_parts))


def partition_balanced(weights: Sequence[int], num_parts: int) -> list[int]:
    return (
        partition_uniform(len(weights), num_parts) if len(weights) <= num_parts else list(balanced(weights, num_parts))
    )
