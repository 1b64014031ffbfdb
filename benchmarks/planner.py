"""Time the planner on a large job, and print each schedule's simulated bubble and memory. One process."""

import sys
import time

from stagewise.plan.actions import Method
from stagewise.plan.costs import Link, UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.plan import Prediction, unmeasured_plan
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile, RecomputeCost
from stagewise.plan.schedules import SCHEDULES

MIB, GIB = 2**20, 2**30
MOST_SECONDS = 10


def layer(milliseconds, saved, weights):
    """Figures like a large transformer's, whose hidden state is 32 MiB."""
    unit, hidden = milliseconds / 1000, 32 * MIB
    times = LayerTimes(unit, 2 * unit, unit, 1.1 * unit, 0.9 * unit)
    full, selective = RecomputeCost(unit, 0.9 * unit, hidden), RecomputeCost(unit, 0.2 * unit, saved // 2)
    sizes = LayerBytes(
        *(hidden,) * 4,
        saved=saved,
        saved_input=hidden,
        forward_peak=saved + hidden,
        backward_peak=saved + 3 * hidden,
        deferring_peak=saved + 5 * hidden,
        deferred=saved // 2,
        weights_peak=saved // 2 + weights // 4,
        weights=weights,
        trainable=weights,
        largest_trainable=weights // 4,
    )
    return LayerCost(times, sizes, ((Method.FULL, full), (Method.CHEAP, selective)))


def planning_seconds(stages, budget):
    layers = layer(1, 32 * MIB, 500 * MIB), *[layer(10, 544 * MIB, 400 * MIB)] * 126, layer(14, 900 * MIB, 500 * MIB)
    links = {(low, high): Link(2e-5, 1e-10, 2e-5) for low in range(stages) for high in range(low + 1, stages)}
    layouts = [Layout(stages), Layout(stages, "loop", 2), Layout(stages, "v", 2)]
    start = time.perf_counter()
    try:
        request = Request(layouts=layouts, micro_batches=256, budgets=(budget,) * stages)
        outcome = choose_plan(Profile(layers, links=links), request).headline()
    except NothingFits as error:
        outcome = f"nothing fits: the minimum is {error.least / GIB:.1f} GiB"
    seconds = time.perf_counter() - start
    print(f"  {stages:2} stages, {budget / GIB:4.0f} GiB: {seconds:4.1f} s  {outcome}", flush=True)
    return seconds


def simulated(name, stages):
    """Return the bubble fraction, and the most micro-batches of activations on any stage, in units of a whole stage."""
    layout = Layout(stages, SCHEDULES[name].placement, 1 if SCHEDULES[name].placement == "line" else 2)
    plan = unmeasured_plan(layout, range(layout.chunks + 1), name, 4 * stages, [()] * layout.chunks)
    found = Prediction.of(plan.programs, layout, UnitCosts())
    return f"{1 - max(found.busy_seconds) / found.seconds:.1%} | {max(found.peak_bytes) / layout.chunks_per_stage:g}"


def main():
    print("| Schedule | Bubble, 8 stages | Memory | Bubble, 32 stages | Memory |")
    for name in SCHEDULES:
        print(f"| `{name}` | {simulated(name, 8)} | {simulated(name, 32)} |")
    print("\nPlanning 128 layers for 256 micro-batches:")
    jobs = [(32, 100), (32, 40), (32, 16), (32, 5), (8, 40), (2, 130)]
    sys.exit(max(planning_seconds(stages, budget * GIB) for stages, budget in jobs) > MOST_SECONDS)


if __name__ == "__main__":
    main()
