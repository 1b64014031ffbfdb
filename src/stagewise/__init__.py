"""Exact pipeline-parallel training for PyTorch."""

from stagewise import checkpointing
from stagewise.averages import Mean, report
from stagewise.cluster.grid import PipelineParallelGrid
from stagewise.cluster.joining import init_distributed
from stagewise.data.loaders import RepeatingLoader
from stagewise.engine import PipelineEngine
from stagewise.errors import CheckpointError, ConfigError, EndOfData, PipelineError
from stagewise.huggingface.entry import from_pretrained, split
from stagewise.model.module import PipelineModule
from stagewise.model.specs import LayerSpec, TiedLayerSpec
from stagewise.startup import add_config_arguments, initialize
from stagewise.topology import PipeDataParallelTopology, PipeModelDataParallelTopology, ProcessTopology

__all__ = [
    "CheckpointError",
    "ConfigError",
    "EndOfData",
    "LayerSpec",
    "Mean",
    "PipeDataParallelTopology",
    "PipeModelDataParallelTopology",
    "PipelineEngine",
    "PipelineError",
    "PipelineModule",
    "PipelineParallelGrid",
    "ProcessTopology",
    "RepeatingLoader",
    "TiedLayerSpec",
    "add_config_arguments",
    "checkpointing",
    "from_pretrained",
    "init_distributed",
    "initialize",
    "report",
    "split",
]
