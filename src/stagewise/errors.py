"""The exceptions that stagewise raises."""

import torch


class PipelineError(RuntimeError):
    """The pipeline cannot continue. The message names the failed rank and the cause.

    Args:
        *args: The message, as for `RuntimeError`.
    """


class CheckpointError(PipelineError):
    """Saving or loading a checkpoint failed.

    It is raised on every rank. The training state and the earlier checkpoints are unchanged.

    Args:
        *args: The message, as for `RuntimeError`.
    """


class OutOfMemory(PipelineError, torch.OutOfMemoryError):
    """The device ran out of memory. It can be caught as `PipelineError` or as `torch.OutOfMemoryError`.

    Args:
        *args: The message, as for `RuntimeError`.
    """


class ConfigError(ValueError):
    """A setting or an argument is invalid. The message names it and suggests a fix.

    Args:
        *args: The message, as for `ValueError`.
    """


class EndOfData(StopIteration):
    """A replica's data iterator is exhausted.

    It is raised on every rank before any layer runs, so the unfinished step has no effect. It can be caught as
    `StopIteration`.

    Args:
        *args: The message.
    """
