"""The layer classes, where DeepSpeed scripts look for them."""

from stagewise.distributed.topology import ProcessTopology
from stagewise.model.module import PipelineModule
from stagewise.model.specs import LayerSpec, TiedLayerSpec

__all__ = ["LayerSpec", "PipelineModule", "ProcessTopology", "TiedLayerSpec"]
