"""The exceptions that users catch."""

import torch


class PipelineError(RuntimeError):
    """The pipeline cannot go on. The message names the rank and the cause."""


class CheckpointError(PipelineError):
    """A save or a load was refused or failed. Raised on every rank; the run and the earlier saves are as they were."""


class OutOfMemory(PipelineError, torch.OutOfMemoryError):
    """The device ran out of memory. Scripts can catch it as either of its bases."""


class ConfigError(ValueError):
    """A setting or an argument is wrong. The message names it and the mend."""


class EndOfData(StopIteration):
    """Some replica's data ended. Raised on every rank; the unfinished step changes nothing."""
