"""Whatever the profile, the planner's plan is valid and within the budget, or the error names a budget that fits."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.plan.actions import Method
from stagewise.plan.checks import check
from stagewise.plan.costs import Link
from stagewise.plan.files import load_plan
from stagewise.plan.layout import Layout
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile, RecomputeCost


def layer(seconds, saved, weights=100):
    times = LayerTimes(seconds, 2 * seconds, seconds, seconds, seconds)
    full, selective = RecomputeCost(seconds, seconds, 10), RecomputeCost(seconds, seconds / 4, saved // 2)
    peaks = saved + 10, saved + 20, saved + 30
    sizes = LayerBytes(10, 10, 10, 10, saved, 10, 0, *peaks, 20, 30, *[weights] * 3)
    return LayerCost(times, sizes, ((Method.FULL, full), (Method.CHEAP, selective)))


def plan_for(layers, stages, count=8, link=Link(), budget=math.inf, **request):  # noqa: B008
    request = {"budgets": (budget,) * stages} | request
    links = {(low, high): link for low in range(stages) for high in range(low + 1, stages)}
    layouts = [Layout(stages), Layout(stages, "loop", 2), Layout(stages, "v", 2)]
    return choose_plan(Profile(tuple(layers), links=links), Request(layouts=layouts, micro_batches=count, **request))


@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(
    st.lists(st.builds(layer, st.floats(0.1, 5), st.integers(10, 2000), st.integers(0, 300)), min_size=3, max_size=7),
    st.integers(1, 3),
    st.integers(1, 6),
    st.floats(1, 3),
)
def test_the_least_that_would_fit_does(layers, stages, count, share):
    with pytest.raises(NothingFits) as error:
        plan_for(layers, stages, count, budget=1)
    budget = int(share * error.value.least)
    measured_again = [
        layer(other.times.forward, own.bytes.saved, own.bytes.weights)
        for own, other in zip(layers, reversed(layers), strict=True)
    ]
    with pytest.raises(NothingFits, match=f"^{error.value.least}$"):
        plan_for(measured_again, stages, count, budget=1)
    plan = plan_for(measured_again, stages, count, budget=budget)
    check(plan.programs, plan.layout, plan.bounds, count, plan.bundle)
    assert max(plan.prediction.peak_bytes) <= budget


def test_split_points_follow_time_not_parameters():
    plan = plan_for([layer(3, 100, 1), *[layer(1, 100, 1000)] * 3], 2, schedule="1f1b", count=32, link=Link(5.0))
    assert plan.bounds == (0, 1, 4)


def test_a_slow_link_is_not_used_twice():
    layers = [layer(1, 100)] * 8
    assert plan_for(layers, 2).layout.placement != "line"
    assert plan_for(layers, 2, link=Link(0.0, 0.5)).layout.placement == "line"


def test_the_last_stage_recomputes_less_than_the_first():
    plan = plan_for([layer(1, 1000, 0)] * 12, 3, budget=5000, schedule="1f1b")
    first, _, last = (sum(b.stop - b.start for action in program for b in action.blocks) for program in plan.programs)
    assert first > last


def test_a_faster_stage_gets_more_layers():
    layers = [layer(1, 100)] * 8
    assert plan_for(layers, 2, count=32, schedule="1f1b").bounds == (0, 4, 8)
    plan = plan_for(layers, 2, count=32, schedule="1f1b", speeds=(3.0, 1.0))
    assert plan.bounds == (0, 6, 8)
    assert plan.prediction.busy_seconds == pytest.approx((32 * 6, 32 * 6))


def test_each_stage_keeps_its_own_budget():
    layers, fixed = [layer(1, 1000, 0)] * 8, {"schedule": "1f1b", "bounds": (0, 4, 8)}
    plan = plan_for(layers, 2, budgets=(math.inf, 3000), **fixed)
    assert [any(action.blocks for action in program) for program in plan.programs] == [False, True]
    assert plan.prediction.peak_bytes[1] <= 3000 < plan.prediction.peak_bytes[0]
    with pytest.raises(NothingFits) as error:
        plan_for(layers, 2, budgets=(math.inf, 1), **fixed)
    assert error.value.stage == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_comes_back_from_its_file(tmp_path, encoding):
    plan, path = plan_for([layer(1, 1000)] * 6, 2, budget=4500), tmp_path / "plan.json"
    plan.save(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert load_plan(path) == plan
