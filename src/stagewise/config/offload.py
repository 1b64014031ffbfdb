"""Read `pipeline.offload`, and DeepSpeed's keys for offloading."""

from collections.abc import Mapping

from stagewise.config.section import Section
from stagewise.errors import ConfigError
from stagewise.plan.actions import OFFLOADABLE


def read_offload(pipeline: Section) -> tuple[str, ...]:
    value = pipeline.values.get("offload")
    if value is None:
        return ()
    if isinstance(value, str):
        name = pipeline.one_of("offload", "", ("auto", *OFFLOADABLE))
        return OFFLOADABLE if name == "auto" else (name,)
    if not isinstance(value, list | tuple | set | frozenset):
        raise pipeline.wrong("offload", f'"auto", or a list of any of {", ".join(map(repr, OFFLOADABLE))}')
    each = Section({f"offload[{position}]": name for position, name in enumerate(value)}, pipeline.name)
    each.require(*each.values)
    return tuple(sorted({each.one_of(key, "", OFFLOADABLE) for key in each.values}))


def read_required_offload(top: Section) -> tuple[str, ...]:
    is_flag = isinstance(top.values.get("zero_optimization"), bool)
    zero = Section({}) if is_flag else top.section("zero_optimization")
    keys = [key for key in ("cpu_offload_param", "cpu_offload_params") if zero.flag(key, False)]
    if keys := keys + ["offload_param"] * (zero.section("offload_param").text("device", "none").lower() != "none"):
        raise ConfigError(
            f"'{zero.path(keys[0])}' is for ZeRO stage 3. To keep weights in host memory, remove it, and set "
            """'pipeline.offload' to "auto"."""
        )
    on_host = zero.section("offload_optimizer").one_of("device", "none", ("none", "cpu")) == "cpu"
    is_section = isinstance(top.values.get("activation_checkpointing"), Mapping)
    activations = is_section and top.section("activation_checkpointing").flag("cpu_checkpointing", False)
    return ("activations",) * activations + ("optimizer",) * (zero.flag("cpu_offload", False) or on_host)
