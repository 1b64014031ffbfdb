"""Shard submodules along the model axis with DTensor, as specified by `tensor_parallel=`."""

import copy
import fnmatch
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stagewise.config.section import suggest
from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.shards import is_distributed
from stagewise.errors import ConfigError
from stagewise.model.chunk import Layer, Segment
from stagewise.model.hook_relay import HookRelay, connect
from stagewise.utils import torch_private
from stagewise.utils.tree import map_tensors

STYLES = ("colwise", "rowwise", "colwise_gather", "rowwise_split", "partial")
TIE_ADVICE = 'Shard neither, or both the same way: "rowwise" for an embedding and "colwise_gather" for a head.'
_REPLACEMENT = "_stagewise_shard"


def replacement(parameter: Any) -> Any:
    """Return the DTensor that replaced a parameter, or else the parameter. An optimizer may still hold the old one."""
    return vars(parameter).get(_REPLACEMENT, parameter)


def forget_replacement(parameter: Any) -> None:
    vars(parameter).pop(_REPLACEMENT, None)


class Sharder:
    def __init__(self, styles: Mapping[str, Any] | None, grid: PipelineParallelGrid) -> None:
        if styles is not None and not (isinstance(styles, Mapping) and all(isinstance(key, str) for key in styles)):
            raise ConfigError('tensor_parallel must map patterns to styles, as in {"up": "colwise"}.')
        self.styles, self._grid = dict(styles or {}), grid
        self.matches_suffixes = False  # for layers whose submodules are named from the root of the model
        for pattern, style in self.styles.items():
            if not (style in STYLES if isinstance(style, str) else _is_parallel_style(style)):
                raise ConfigError(f"tensor_parallel[{pattern!r}] has unknown style {style!r}. {suggest(style, STYLES)}")

    def apply(self, layers: Sequence[Layer]) -> None:
        """Shard the layers. All ranks along the model axis call this, and get shards of the first rank's weights."""
        done: set[nn.Module] = set()
        for layer in layers:
            for pattern, name, part in self._matches(layer):
                if part in done or self._grid.slice_parallel_size == 1:
                    continue
                done.add(part)
                try:
                    self._shard(part, self.styles[pattern])
                except (ValueError, NotImplementedError) as error:
                    raise ConfigError(f"tensor_parallel cannot shard {name!r} of {layer.title}: {error}") from error
        for part in (part for layer in layers if layer.module is not None for part in layer.module.modules()):
            for name, weight in part.named_parameters(recurse=False):
                if replacement(weight) is not weight:
                    what = f"A {type(part).__name__}'s {name!r}"
                    raise ConfigError(f"{what} is tied to a weight that is sharded differently. {TIE_ADVICE}")

    def sharded_copy(self, layer: Layer) -> Layer:
        """Return a sharded copy, to profile a layer that may be placed on another stage."""
        if self._grid.slice_parallel_size > 1 and any(self._matches(layer)):
            layer = layer if isinstance(layer, Segment) else copy.deepcopy(layer)  # its list undoes the sharding
            self.apply([layer])
        return layer

    def sharded_modules(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules of a whole model whose weights will be DTensors."""
        found = self._matches(Layer(0, "", model, model)) if self._grid.slice_parallel_size > 1 else ()
        styles = {part: self.styles[pattern] for pattern, _, part in reversed(list(found))}
        return [part for part, style in styles.items() if style != "partial"]

    def require_matches(self, layers: Sequence[Layer]) -> None:
        """Check that every pattern matches a submodule on some stage. All ranks must call this."""
        if not self.styles:
            return
        comm = self._grid.comm
        own = [sorted({pattern for layer in layers for pattern, _, _ in self._matches(layer)}), _shardable(layers)]
        columns = zip(*comm.all_gather_json(own), strict=True)
        matched, names = ({item for each in column for item in each} for column in columns)
        for pattern in self.styles.keys() - matched:
            hint = suggest(pattern, sorted(names)[:20]) if names else "The layers have no Linear or Embedding inside."
            text = f"tensor_parallel's pattern {pattern!r} matches no submodule that its style can shard. {hint}"
            raise comm.mark_collective(ConfigError(text))

    def _matches(self, layer: Layer) -> Iterator[tuple[str, str, nn.Module]]:
        """Yield each matching `(pattern, name, submodule)`. `apply` uses the first pattern that matches."""
        for name, part in layer.module.named_modules() if layer.module is not None and self.styles else ():
            for pattern, style in self.styles.items():
                applies = style == "partial" or not isinstance(style, str) or isinstance(part, nn.Linear | nn.Embedding)
                is_absent = getattr(part, "weight", ()) is None and isinstance(part, nn.Linear | nn.Embedding)
                forms = (pattern, f"*.{pattern}") if self.matches_suffixes else (pattern,)
                if applies and not is_absent and any(fnmatch.fnmatchcase(name, form) for form in forms):
                    yield pattern, name, part

    @functools.cached_property
    def _mesh(self) -> DeviceMesh:
        group = self._grid.get_slice_parallel_group()
        # DTensor's caches treat meshes with equal ranks and names as one, even if the older one's group is destroyed.
        mesh = DeviceMesh.from_group(group, self._grid.comm.device.type, mesh_dim_names=(f"model_{group.group_name}",))
        torch_private.keep_sharded_draws_local(mesh)
        return mesh

    def _shard(self, part: nn.Module, style: Any) -> None:
        from torch.distributed.tensor.parallel import parallelize_module  # slow to import

        if style == "partial":
            for parameter in part.parameters():
                parameter.sequence_parallel = True  # type: ignore[attr-defined]
            return
        comm = self._grid.comm
        if style in ("colwise_gather", "rowwise_split") and (comm.device.type, comm.backend) == ("cuda", "gloo"):
            raise ValueError(f"{style!r} gathers, which gloo cannot do on a GPU. Give each rank its own GPU.")
        slots = [(owner, *pair) for owner in part.modules() for pair in owner.named_parameters(recurse=False)]
        hooks = torch_private.forward_hooks(part)
        earlier_hooks, relays = list(hooks), []
        parallelize_module(part, self._mesh, _named_style(style, part, self._mesh.size()))
        for owner, name, old in slots:
            new = getattr(owner, name).requires_grad_(old.requires_grad)
            if replacement(old) is not old and replacement(old).placements != new.placements:
                raise ValueError("it is tied to a weight that is sharded differently.")
            setattr(owner, name, vars(old).setdefault(_REPLACEMENT, new))  # one for all uses of a tied weight
            relays.append(HookRelay(old, new) if replacement(old) is new else None)
        part.register_forward_pre_hook(functools.partial(connect, [each for each in relays if each is not None]))
        part.register_forward_hook(_plain_outputs)
        if isinstance(style, str) and style != "colwise":  # the output is not sharded, so user hooks can see all of it
            for number in earlier_hooks:
                hooks.move_to_end(number)


def _is_parallel_style(style: Any) -> bool:
    from torch.distributed.tensor.parallel import ParallelStyle

    return isinstance(style, ParallelStyle)


def _named_style(style: Any, part: nn.Module, shards: int) -> Any:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if style == "colwise_gather":
        return ColwiseParallel(output_layouts=Replicate())
    if style == "rowwise_split" or (style == "rowwise" and isinstance(part, nn.Embedding)):
        return RowwiseParallel(input_layouts=Replicate())
    if not isinstance(style, str):
        return style
    # Values between a colwise and a rowwise layer are plain tensors, so DTensor cannot detect uneven shards.
    width = part.weight.shape[style == "rowwise" or isinstance(part, nn.Embedding)]  # type: ignore[index]
    if width % shards:
        raise ValueError(f"its {width} features cannot be split evenly {shards} ways. Pad them, or use fewer shards.")
    return ColwiseParallel() if style == "colwise" else RowwiseParallel()


def _shardable(layers: Sequence[Layer]) -> list[str]:
    parts = (pair for layer in layers if layer.module is not None for pair in layer.module.named_modules())
    return sorted({name for name, part in parts if name and isinstance(part, nn.Linear | nn.Embedding)})


def _plain_outputs(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    if torch.compiler.is_compiling():
        return output
    return map_tensors(lambda tensor: tensor if is_distributed(tensor) else _Materialize.apply(tensor), output)


class _Materialize(torch.autograd.Function):
    """Turn DTensor's output into a plain tensor. An async result cannot be sent, and a view cannot be modified."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch_private.awaited(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient
