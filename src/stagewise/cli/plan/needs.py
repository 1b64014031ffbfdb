"""Find the fewest GPUs on which a model fits, and what each further one buys."""

import bisect
import contextlib
import functools

from stagewise.cli.plan.preview import Previewer
from stagewise.errors import ConfigError
from stagewise.plan.plan import Plan
from stagewise.utils.text import counted, format_bytes, format_table

_FURTHER = 4  # GPUs


class Needs:
    def __init__(self, previewer: Previewer) -> None:
        self._previewer, self._most = previewer, previewer.profiler.most_stages
        self._plan = functools.cache(self._quick_plan)
        enough = 1
        while enough < self._most and self._plan(enough) is None:
            enough = min(2 * enough, self._most)
        counts = range(enough // 2 + 1, enough)
        # If even the most do not fit, the full search on that many gives the reason.
        self.fewest = counts.start + bisect.bisect(counts, False, key=lambda count: self._plan(count) is not None)

    def _quick_plan(self, stages: int) -> Plan | None:
        profiler = self._previewer.profiler
        weights = sum(layer.bytes.weights for layer in profiler.profile(1, stages).layers)
        if self._previewer.offload or weights <= sum(profiler.devices.budgets_of(stages)):
            with contextlib.suppress(ConfigError):
                return self._previewer.plan(stages, is_quick=True)
        return None

    def describe(self, first: Plan) -> str:
        """`first` is the plan for the fewest GPUs."""
        tokens = self._previewer.profiler.tokens
        rows = [["GPUs", "tokens/s" if tokens else "micro-batches/s", "gain", "peak", "host memory", "offloaded"]]
        further = map(self._plan, range(self.fewest + 1, min(self.fewest + _FURTHER, self._most) + 1))
        before = 0.0
        for plan in (first, *further):
            if plan is not None and (found := plan.prediction) is not None:
                rate = (tokens or 1) * plan.micro_batches / found.seconds
                gain, before = f"{rate / before - 1:+.0%}" if before else "", rate
                sizes = map(format_bytes, (max(found.peak_bytes), sum(found.host_bytes)))
                speed = f"{rate:,.0f}" if tokens else f"{rate:,.2f}"
                rows.append([str(plan.layout.stages), speed, gain, *sizes, ", ".join(plan.offload) or "nothing"])
        return (
            f"The model fits on {counted(self.fewest, 'GPU')}, and no fewer. Predicted for more:\n{format_table(rows)}"
        )
