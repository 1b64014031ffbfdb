"""A plan's three charts: the timeline, each stage's memory, and step time against budget."""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagewise.cli.plan import svg
from stagewise.cli.plan.preview import Preview, describe_point
from stagewise.cli.plan.svg import Scale, element
from stagewise.plan.actions import TRANSFERS, Kind, with_kind
from stagewise.plan.memory import memory_levels
from stagewise.plan.simulator import simulate
from stagewise.utils.text import format_bytes

_WIDTH, _LEFT, _RIGHT = 1100, 72, 28
_BLUE, _ORANGE, _SKY = "#0b4f8a", "#e69f00", "#a9d3f0"
# Each kind differs from the others in lightness and in its place in the row, so hue is never needed.
_STYLES = {
    "forward": (_SKY, 0.0, 1.0),
    "recompute": (_ORANGE, 0.0, 0.55),
    "backward": (_BLUE, 0.0, 1.0),
    "weight gradient": ("#009e73", 0.45, 1.0),
    "optimizer step": ("#777777", 0.3, 0.7),
    "fetch": ("#cc79a7", 0.0, 0.16),
    "offload": ("#000000", 0.84, 1.0),
}
_LEGIBLE = 14  # pixels that a bar needs for its micro-batch's number


class _Bar(NamedTuple):
    kind: str
    start: float
    end: float
    label: str = ""


class Charts:
    def __init__(self, shown: Preview) -> None:
        plan, self._shown, self._costs = shown.plan, shown, shown.costs()
        timeline = simulate(plan.programs, plan.layout, self._costs)
        self._spans, self._copies = timeline.spans, timeline.copies
        self._seconds, self._stages = shown.prediction.seconds, range(plan.layout.stages)
        self._bars = [list(self._bars_of(stage)) for stage in self._stages]

    def _bars_of(self, stage: int) -> Iterator[_Bar]:
        program, costs = self._shown.plan.programs[stage], self._costs
        early, deferring = with_kind(program, Kind.RECOMPUTE), with_kind(program, Kind.WEIGHTS)
        left = {action[1:3]: action.blocks for action in program if action.kind is Kind.FORWARD}
        for (kind, chunk, number, _), (start, end) in zip(program, self._spans[stage], strict=True):
            if kind is Kind.BACKWARD and left[chunk, number]:  # recomputation is spread over it, and drawn first
                plain = costs.of_pass(chunk, number, (), early=False, deferring=(chunk, number) in deferring).backward
                if end - plain > start + 1e-9 or (chunk, number) not in early:
                    yield _Bar(Kind.RECOMPUTE, start, start := max(end - plain, start))
            if kind in _STYLES:
                yield _Bar(kind, start, end, str(number))
        yield from (_Bar(TRANSFERS[action.kind][0], start, end) for action, start, end in self._copies[stage])
        last = max(spans[-1][1] for spans in self._spans)
        yield _Bar("optimizer step", last, last + costs.update_seconds(stage))

    def magnified_share(self) -> float | None:
        """Return the fraction of the step to magnify, or None if the bars are legible at full scale."""
        widths = sorted(bar.end - bar.start for bars in self._bars for bar in bars if bar.kind == Kind.FORWARD)
        pixels = widths[len(widths) // 2] / self._seconds * (_WIDTH - _LEFT - _RIGHT)
        return pixels / 8 if pixels < 4 else None

    def timeline(self, start: float = 0.0, end: float = 1.0) -> str:
        """Draw the timeline between two fractions of the step."""
        row, top = max(min(420 // len(self._stages), 36), 16), 34
        time = Scale(start * self._seconds, end * self._seconds, _LEFT, _WIDTH - _RIGHT)
        parts = list(self._legend())
        for stage, bars in enumerate(self._bars):
            y = top + stage * row
            parts.append(svg.text(f"stage {stage}", _LEFT - 8, y + row / 2 + 3, "end"))
            parts.append(element("rect", x=_LEFT, y=y, width=time.end - time.start, height=row - 3, fill="#f4f4f4"))
            parts += _row([bar for bar in bars if bar.end > time.low and bar.start < time.high], time, y, row - 3)
        bottom = top + len(self._stages) * row
        parts += svg.axis_below(svg.in_seconds(time, 10), bottom)
        return svg.picture("Each stage's work over one step", _WIDTH, bottom + 26, parts)

    def _legend(self) -> Iterator[str]:
        x, used = float(_LEFT), {bar.kind for bars in self._bars for bar in bars}
        for kind, (colour, upper, lower) in {**_STYLES, "idle": ("#f4f4f4", 0, 1)}.items():
            if kind in used or kind == "idle":
                yield element("rect", x=x, y=6, width=16, height=18, fill="#f4f4f4", stroke=svg.FAINT)
                yield element("rect", x=x, y=6 + 18.0 * upper, width=16, height=18.0 * (lower - upper), fill=colour)
                yield svg.text(kind, x + 22, 19)
                x += 46 + 6.4 * len(kind)

    def memory(self) -> str:
        budgets, peaks = self._shown.request.budgets, self._shown.prediction.peak_bytes
        columns = min(len(peaks), 4)
        width, height = (_WIDTH - _LEFT) / columns, 190 if len(peaks) <= 4 else 130
        limits = [budget * (budget <= 3 * max(peaks)) for budget in budgets]  # a far one would flatten the curves
        parts: list[str] = []
        for stage in self._stages:
            left, top = _LEFT + stage % columns * width, stage // columns * height
            time = Scale(0, self._seconds, left, left + width - _RIGHT)
            size = Scale(0, 1.08 * max(*peaks, *limits, 0), top + height - 30, top + 22)
            ticks = [(y, label * (stage % columns == 0)) for y, label in svg.in_bytes(size, 4)]
            outline = [(time(seconds), size(level)) for seconds, level in self._levels(stage)]
            parts += svg.axis_beside(ticks, time)
            parts.append(svg.line([(time.start, size.start), *outline, (time.end, size.start)], _BLUE, _SKY))
            parts.append(svg.text(f"stage {stage}: peak {format_bytes(peaks[stage])}", left, top + 15, font_weight=600))
            moments = svg.in_seconds(time, 12 // columns + 1)
            parts += svg.axis_below([tick for tick in moments if tick[0] < time.end - 12], size.start)
            for limit in filter(None, limits[stage : stage + 1]):
                parts.append(svg.line([(time.start, size(limit)), (time.end, size(limit))], stroke_dasharray="6 4"))
        return svg.picture("Each stage's memory over one step", _WIDTH, -(-len(peaks) // columns) * height, parts)

    def _levels(self, stage: int) -> Iterator[tuple[float, int]]:
        """Yield the peak memory in each of 250 intervals of the step, so that no peak is lost."""
        plan, parts = self._shown.plan, 250
        levels = memory_levels(plan.programs[stage], stage, plan.layout, self._costs)
        starts = [0.0, *(start for start, _ in self._spans[stage][1:]), self._spans[stage][-1][1], self._seconds]
        highest = [0] * parts
        for level, edges in zip(levels, itertools.pairwise(starts), strict=True):
            first, last = (min(int(parts * edge / self._seconds), parts - 1) for edge in edges)
            highest[first : last + 1] = [max(level, other) for other in highest[first : last + 1]]
        for part, level in enumerate(highest):
            yield from ((self._seconds * edge / parts, level) for edge in (part, part + 1))

    def trade_off(self, points: Sequence[tuple[int, float]]) -> str:
        own = max(self._shown.prediction.peak_bytes), self._seconds
        least, most = points[0][0], points[-1][0]
        margin = 0.06 * (most - least) or 0.1 * least
        size = Scale(least - margin, most + margin, _LEFT, _WIDTH - _RIGHT)
        time = Scale(0, 1.15 * max(points[0][1], own[1]), 250, 12)
        parts = [*svg.axis_beside(svg.in_seconds(time, 5), size), *svg.axis_below(svg.in_bytes(size, 8), time.start)]
        parts.append(svg.line([(size(x), time(y)) for x, y in points], _BLUE, stroke_width=2))
        for point in points:
            tip = element("title", html.escape(describe_point(point)))
            parts.append(element("circle", tip, cx=size(point[0]), cy=time(point[1]), r=4, fill=_BLUE))
        x, y = size(own[0]), time(own[1])
        parts.append(element("circle", cx=x, cy=y, r=9, fill="none", stroke=svg.INK, stroke_width=2))
        below, anchor = (28, "end") if x > _WIDTH / 2 else (-16, "start")  # clear of a curve that only falls
        parts.append(svg.text(f"this plan, {describe_point(own)}", x, y + below, anchor))
        return svg.picture("Step time against the memory budget", _WIDTH, 276, parts)


def _row(bars: Sequence[_Bar], time: Scale, y: float, height: float) -> Iterator[str]:
    """Draw one path per kind of bar, since a step can have tens of thousands of bars."""
    paths, labels = {kind: list[str]() for kind in _STYLES}, []
    for bar in bars:
        left, right = time(max(bar.start, time.low)), time(min(bar.end, time.high))
        width, (colour, upper, lower) = right - left - 0.8 * (right - left > 3), _STYLES[bar.kind]
        top, extent = y + upper * height, (lower - upper) * height
        paths[bar.kind].append(f"M{left:.2f} {top:.1f}h{width:.2f}v{extent:.1f}H{left:.2f}z")
        if width >= _LEGIBLE * max(len(bar.label), 1.4) / 2 and lower - upper == 1:
            ink = "white" if colour == _BLUE else svg.INK
            labels.append(svg.text(bar.label, left + width / 2, y + height / 2 + 3.5, "middle", font_size=10, fill=ink))
    yield from (element("path", d="".join(d), fill=_STYLES[kind][0], data_kind=kind) for kind, d in paths.items() if d)
    yield from labels
