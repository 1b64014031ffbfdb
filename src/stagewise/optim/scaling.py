"""Loss scaling, which keeps small fp16 gradients from rounding to zero. The update rule is DeepSpeed's."""

from dataclasses import dataclass

from stagewise.config.precision import LossScaling
from stagewise.errors import PipelineError


@dataclass
class ScaleState:
    scale: float
    patience: int  # overflows left before the scale halves
    clean_steps: int = 0


class LossScaler:
    """Tracks the loss scale. All ranks see the same gradient norm, so they keep the same scale."""

    def __init__(self, settings: LossScaling | None) -> None:
        self.settings = settings or LossScaling(initial=1.0, is_dynamic=False)
        self.state = ScaleState(self.settings.initial, self.settings.hysteresis)

    def note_step(self, overflowed: bool) -> None:
        settings, state = self.settings, self.state
        if not settings.is_dynamic:
            return
        if not overflowed:
            doubles = state.clean_steps > 0 and state.clean_steps % settings.window == 0
            state.scale *= 1 + doubles
            state.patience = settings.hysteresis if doubles or settings.consecutive_hysteresis else state.patience
            state.clean_steps += 1
            return
        state.clean_steps = 0
        if state.patience > 1:
            state.patience -= 1
        elif state.scale > settings.minimum:
            state.scale = max(state.scale / 2, settings.minimum)
        else:
            raise PipelineError(
                f"The gradient overflows even at the minimum loss scale, {state.scale:g}. The run has diverged, or the "
                "model's values are too large for fp16. Use bf16, or a lower learning rate."
            )
