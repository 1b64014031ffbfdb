"""Exact pipeline-parallel training for PyTorch."""

from stagewise import checkpointing
from stagewise.api import from_pretrained, split
from stagewise.data.loaders import RepeatingLoader
from stagewise.distributed.grid import PipelineParallelGrid
from stagewise.distributed.init import init_distributed
from stagewise.distributed.launch import launch
from stagewise.distributed.topology import PipeDataParallelTopology, PipeModelDataParallelTopology, ProcessTopology
from stagewise.engine.engine import PipelineEngine
from stagewise.engine.initialize import add_config_arguments, initialize
from stagewise.errors import CheckpointError, ConfigError, EndOfData, PipelineError
from stagewise.model.module import PipelineModule
from stagewise.model.specs import LayerSpec, TiedLayerSpec
from stagewise.trainers import pipelined
from stagewise.utils import logs
from stagewise.utils.averages import Mean, report

logs.show_by_default()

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
    "launch",
    "pipelined",
    "report",
    "split",
]
