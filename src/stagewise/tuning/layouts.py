"""Which placements a model and a schedule allow."""

from stagewise.errors import ConfigError
from stagewise.model.module import PipelineModule
from stagewise.plan.layout import PLACEMENTS, Layout
from stagewise.plan.schedules import SCHEDULES


def layouts_for(module: PipelineModule, schedule: str) -> list[Layout]:
    placement, chunks = module._wanted_layout
    if module._is_placed:
        layouts = [module._layout]
    else:
        needed = placement or (SCHEDULES[schedule].placement if schedule != "auto" else None)
        # One stage waits for nothing, so further chunks would gain it nothing.
        placements = [needed] if needed else PLACEMENTS if module.num_stages > 1 or (chunks or 1) > 1 else ["line"]
        layouts = [
            Layout(module.num_stages, each, chunks or (1 if each == "line" else 2))
            for each in placements
            if (each == "line") == (chunks == 1) or chunks is None or needed
        ]
    if schedule != "auto" and layouts[0].placement != SCHEDULES[schedule].placement:
        fitting = ", ".join(repr(name) for name, known in SCHEDULES.items() if known.placement == layouts[0].placement)
        raise ConfigError(
            f"'pipeline.schedule' is {schedule!r}, but the model lies on a {layouts[0].placement}. Pass "
            f'PipelineModule placement="{SCHEDULES[schedule].placement}", or choose one of {fitting}.'
        )
    if layouts[0].placement == "line" and layouts[0].chunks_per_stage > 1:
        raise ConfigError(f"The schedule {schedule!r} runs one chunk on each stage. Leave chunks_per_stage out.")
    if layouts[0].chunks > len(module._layer_names):
        raise ConfigError(f"{len(module._layer_names)} layers cannot fill {layouts[0].chunks} chunks. Use fewer.")
    return layouts
