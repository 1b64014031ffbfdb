"""Render a plan as a self-contained HTML file with no scripts."""

import html

from stagewise.cli.plan.charts import Charts
from stagewise.cli.plan.preview import Preview, curve
from stagewise.cli.plan.svg import element

_HEAD = """<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 1100px; margin: 2em auto;
       padding: 0 1em }
h1 { font-size: 1.5em; margin-bottom: .2em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin: 1.6em 0 .2em }
p { margin: .3em 0 .6em }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .15em 1.2em .15em 0; border-bottom: 1px solid #d9d9d9; vertical-align: top }
td:nth-child(2), td:nth-child(4), td:nth-child(5) { white-space: nowrap }
</style>"""


def _words(tag: str, text: str) -> str:
    return element(tag, html.escape(text))


def _section(title: str, note: str, markup: str) -> str:
    return _words("h2", title) + _words("p", note) + element("div", markup)


def _table(header: list[str], *rows: list[str]) -> str:
    first = element("tr", *(_words("th", cell) for cell in header))
    return element("table", first, *(element("tr", *(_words("td", cell) for cell in row)) for row in rows))


def render_page(shown: Preview) -> str:
    charts, budget = Charts(shown), " The budget is dashed, where it is in range." * bool(shown.request.budgets)
    body = [_words("h1", shown.title), _words("p", f"{shown.headline()}. {shown.totals()}"), _words("p", shown.method)]
    body.append(_section("Timeline", "One simulated step. Numbers are micro-batches.", charts.timeline()))
    if share := charts.magnified_share():
        note = f"The middle {share:.0%} of the step."
        body.append(_section("Timeline, magnified", note, charts.timeline(0.5 - share / 2, 0.5 + share / 2)))
    note = f"Weights, gradients, optimizer state, activations and messages.{budget}"
    body.append(_section("Memory", note, charts.memory()))
    note = "The fastest plan that a quick search finds within each budget. The first point is the least that fits."
    body.append(_section("Step time against budget", note, charts.trade_off(curve(shown))))
    note = "The bubble is the share of a step in which a stage waits. (3 of 8) counts micro-batches."
    body.append(_section("Stages", note, _table(*shown.rows())))
    body.append(_section("Memory by kind", "At each stage's peak.", _table(*shown.memory_rows())))
    head = element("head", _HEAD, _words("title", shown.title))
    return f"<!doctype html>\n{element('html', head, element('body', *body), lang='en')}\n"
