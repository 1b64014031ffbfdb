"""The layer classes, where DeepSpeed scripts look for them."""

from stagewise.model.module import PipelineModule
from stagewise.model.specs import LayerSpec, TiedLayerSpec
from stagewise.topology import ProcessTopology

__all__ = ["LayerSpec", "PipelineModule", "ProcessTopology", "TiedLayerSpec"]
