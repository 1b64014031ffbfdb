"""Read the `zero_optimization` section. Only ZeRO stages 0 and 1 are compatible with a pipeline."""

from stagewise.config.section import Section, nearest
from stagewise.errors import ConfigError

_WHY_NOT = {
    2: "shards the gradients, which a pipeline would have to reduce again after every micro-batch",
    3: "shards the weights, which a pipeline would have to gather again for every micro-batch",
}


def read_zero_stage(top: Section) -> int:
    if isinstance(flag := top.values.get("zero_optimization"), bool):  # The old spelling of stages 0 and 1.
        return int(flag)
    zero = top.section("zero_optimization")
    for key in zero.values:  # DeepSpeed has dozens of tuning keys here, so only this one's spelling is checked
        if key != "stage" and nearest(key, ["stage"], cutoff=0.8):
            raise ConfigError(f"'{zero.path(key)}' is not a known key. Did you mean 'stage'?")
    stage = zero.integer("stage", 0)
    if stage in _WHY_NOT:
        raise ConfigError(f"'{zero.path('stage')}' asks for ZeRO stage {stage}, which {_WHY_NOT[stage]}. Set it to 1.")
    if stage > 1:
        raise zero.wrong("stage", "0 or 1")
    return stage
