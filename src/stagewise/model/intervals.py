"""DeepSpeed's rule for which layers to checkpoint: a stage's layers in blocks of a fixed size."""

from collections.abc import Callable, Collection

from stagewise.config import Pipeline
from stagewise.config.section import Section
from stagewise.errors import ConfigError
from stagewise.model.module import PipelineModule
from stagewise.plan.actions import Block, Method


def interval_of(module: PipelineModule, settings: Pipeline) -> int:
    """Return the config's interval, or the module's if that is 0."""
    name = "activation_checkpoint_interval"
    return settings.activation_checkpoint_interval or Section({name: getattr(module, name)}).integer(name, 0)


def method_of(module: PipelineModule, settings: Pipeline) -> Method:
    if not settings.use_reentrant:
        return Method.FULL
    return Method.REENTRANT if module.activation_checkpoint_func is None else Method.CUSTOM


def blocks_by_interval(
    module: PipelineModule, settings: Pipeline, with_parameters: Collection[int]
) -> Callable[[int, int], tuple[Block, ...]]:
    """Return a function that gives the checkpointed blocks of the chunk from `start` to `stop`."""
    interval, method = interval_of(module, settings), method_of(module, settings)
    listed = module.checkpointable_layers
    if listed is not None and (
        isinstance(listed, str) or not isinstance(listed, Collection) or not all(isinstance(x, str) for x in listed)
    ):
        raise ConfigError(f"checkpointable_layers is {listed!r}, but must be a list of class names, such as ['Block'].")

    def qualifies(block: Block) -> bool:
        indices = range(block.start, block.stop)
        if listed is None:
            return any(index in with_parameters for index in indices)
        return all(module.pipeline_definition.layer_names[index] in listed for index in indices)

    def blocks(start: int, stop: int) -> tuple[Block, ...]:
        starts = range(start, stop, interval) if interval else ()
        return tuple(filter(qualifies, (Block(first, min(first + interval, stop), method) for first in starts)))

    return blocks
