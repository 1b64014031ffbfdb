"""The model classes, under the import path that DeepSpeed scripts use."""

from stagewise.distributed.topology import ProcessTopology
from stagewise.model.module import PipelineModule
from stagewise.model.specs import LayerSpec, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineModule", "ProcessTopology", "TiedLayerSpec"]
