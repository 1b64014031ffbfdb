"""Just enough SVG for charts. All text is escaped here."""

import html
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

INK, FAINT = "#1a1a1a", "#d9d9d9"


def element(tag: str, *children: str, **attributes: object) -> str:
    """Return an element. `children` are markup and are not escaped."""
    values = {name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in attributes.items()}
    written = "".join(f' {name.replace("_", "-")}="{html.escape(value)}"' for name, value in values.items())
    return f"<{tag}{written}>{''.join(children)}</{tag}>"


def text(words: str, x: float, y: float, anchor: str = "start", **attributes: object) -> str:
    return element("text", html.escape(words), x=x, y=y, text_anchor=anchor, **attributes)


def line(points: Iterable[tuple[float, float]], colour: str = INK, fill: str = "none", **attributes: object) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return element("polyline", points=path, stroke=colour, fill=fill, **attributes)


def picture(label: str, width: float, height: float, parts: Iterable[str]) -> str:
    paper = element("rect", width=width, height=height, fill="white")
    style = {"font_family": "system-ui, sans-serif", "font_size": 12, "fill": INK, "role": "img", "aria_label": label}
    box = f"0 0 {width:.0f} {height:.0f}"
    return element("svg", paper, *parts, xmlns="http://www.w3.org/2000/svg", viewBox=box, width=width, **style)


class Scale(NamedTuple):
    low: float
    high: float
    start: float  # in pixels
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * (value - self.low) / ((self.high - self.low) or 1)

    def ticks(self, most: int, units: dict[str, float]) -> list[tuple[float, str]]:
        """Return (pixel, label) ticks at round values, in the largest suitable unit."""
        fitting = (name for name, size in units.items() if size <= self.high / 2)
        unit = units[name := max(fitting, key=units.__getitem__, default=next(iter(units)))]
        rough = (self.high - self.low) / unit / most or 1.0
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        counts = range(math.ceil(self.low / unit / step), math.floor(self.high / unit / step) + 1)
        return [(self(count * step * unit), f"{count * step:g} {name}" if count else "0") for count in counts]


def in_seconds(scale: Scale, most: int) -> list[tuple[float, str]]:
    return scale.ticks(most, {"µs": 1e-6, "ms": 1e-3, "s": 1.0})


def in_bytes(scale: Scale, most: int) -> list[tuple[float, str]]:
    return scale.ticks(most, {unit: 1024.0**power for power, unit in enumerate(("B", "KiB", "MiB", "GiB", "TiB"))})


def axis_below(ticks: Iterable[tuple[float, str]], y: float) -> list[str]:
    return [part for x, label in ticks for part in (line([(x, y), (x, y + 4)]), text(label, x, y + 17, "middle"))]


def axis_beside(ticks: Iterable[tuple[float, str]], across: Scale) -> Iterator[str]:
    for y, label in ticks:
        yield line([(across.start, y), (across.end, y)], FAINT)
        yield text(label, across.start - 6, y + 4, "end")
