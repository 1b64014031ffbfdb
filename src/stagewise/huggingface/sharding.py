"""Convert a model's `tp_plan` to the `tensor_parallel` argument."""

import fnmatch
from typing import Any

from torch import nn

from stagewise.errors import ConfigError

_STYLES = {
    "colwise": "colwise",
    "rowwise": "rowwise",
    "colwise_gather_output": "colwise_gather",
    "rowwise_split_input": "rowwise_split",
    "replicated_with_grad_allreduce": "partial",
}


def styles_of(model: Any, blocks: str, shards: int) -> dict[str, str]:
    """Return the sharding style of each module.

    A part of a block, such as its experts, stays replicated unless all of its entries in the plan are supported.
    """
    config, groups = model.config.get_text_config(), dict[str, dict[str, str | None]]()
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (heads := getattr(config, key, None)) and heads % shards:
            raise ConfigError(f"The model's {key} is {heads}, which is not divisible by {shards} shards.")
    for block in model.get_submodule(blocks):
        parts = dict(block.named_modules()) | dict(block.named_parameters())
        for pattern, style in (model.tp_plan or {}).items():
            if (inner := pattern.removeprefix(f"{blocks}.*.")) != pattern:
                for name in fnmatch.filter(parts, inner):
                    groups.setdefault(name.partition(".")[0], {}).update(_for_part(name, parts[name], style))
    styles = {name: style for group in groups.values() if all(group.values()) for name, style in group.items() if style}
    if not styles:
        raise ConfigError(f"{type(model).__name__} has no plan for tensor parallelism. Pass tensor_parallel=.")
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if type(table) is nn.Embedding and type(head) is nn.Linear and table.weight is not head.weight:
        return styles | {name: "colwise_gather" for name, part in model.named_modules() if part is head}
    return styles


def _for_part(name: str, part: Any, theirs: str) -> dict[str, str | None]:
    style = _STYLES.get(theirs)
    if isinstance(part, nn.Linear) or (style == "partial" and isinstance(part, nn.Module)):
        return {name: style}
    is_lora = isinstance(getattr(part, "base_layer", None), nn.Linear) and hasattr(part, "lora_A")
    if not (style and is_lora) or part.lora_variant:
        return {name: None}
    # Only one of an adapter's two matrices touches the sharded dimension. The other sees replicated values.
    return {f"{name}.base_layer": style, f"{name}.lora_{'B' if style.startswith('colwise') else 'A'}.*": style}
