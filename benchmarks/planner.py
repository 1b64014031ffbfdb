"""Time the planner on a large job, and print each schedule's simulated bubble and memory. One process."""

import random
import statistics
import sys
import time

from stagewise.data.balancing import Balancer
from stagewise.data.collation import Collator
from stagewise.model.rows import RowFormat
from stagewise.plan.actions import Method
from stagewise.plan.costs import Link, UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.plan import Prediction, unmeasured_plan
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile, RecomputeCost
from stagewise.plan.schedules import SCHEDULES

MIB, GIB = 2**20, 2**30
MOST_SECONDS, MOST_SHARE = 10, 0.02


def layer(milliseconds, saved, weights):
    """Figures like a large transformer's, whose hidden state is 32 MiB."""
    unit, hidden = milliseconds / 1000, 32 * MIB
    times = LayerTimes(unit, 2 * unit, unit, 1.1 * unit, 0.9 * unit)
    full, selective = (
        RecomputeCost(unit, 0.9 * unit, hidden),
        [
            RecomputeCost(unit, time * unit, int(share * saved), hidden, 0, saved, saved + 2 * hidden, (str(share),))
            for time, share in ((0.7, 0.12), (0.4, 0.4), (0.1, 0.6), (0.03, 0.85))
        ],
    )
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
    return LayerCost(times, sizes, ((Method.FULL, full), *((Method.CHEAP, cost) for cost in selective)))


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


def share_of_a_step():
    """Return the time to group and pack 512 chats for 16 stages, over an 8B model's step at half of 400 TFLOP/s."""
    draw, stages = random.Random(0), 16
    lengths = [min(max(int(600 * draw.lognormvariate(0, 0.8)), 16), 4096) for _ in range(512)]
    rows = [{"input_ids": list(range(length)), "labels": list(range(length))} for length in lengths]
    collator = Collator(RowFormat(is_pair=False, packs=True, shifts=True), None)
    balancer, seconds = Balancer(True, 8 * 4096.0, 108, 8192), []
    for _ in range(5):
        start = time.perf_counter()
        lengths = list(map(collator.length, rows))
        for group in balancer.divide(lengths, 1, balancer.count_for(lengths, 1))[0]:
            collator([rows[at] for at in group])
        seconds.append(time.perf_counter() - start)
    step = 6 * 8e9 * sum(lengths) / (stages * 200e12)
    print(f"\nForming a step's micro-batches: {1000 * statistics.median(seconds):.0f} ms of a step of {step:.1f} s")
    return statistics.median(seconds) / step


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
    slowest = max(planning_seconds(stages, budget * GIB) for stages, budget in jobs)
    sys.exit(share_of_a_step() > MOST_SHARE or slowest > MOST_SECONDS)


if __name__ == "__main__":
    main()
