"""Whatever the profile, the planner's plan is valid and within the budget, or the error names a budget that fits."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.plan.actions import OFFLOADABLE, TRANSFERS, Method
from stagewise.plan.checks import check
from stagewise.plan.costs import Link, UnitCosts
from stagewise.plan.files import load_plan, plan_from_data
from stagewise.plan.layout import Layout
from stagewise.plan.plan import evaluation
from stagewise.plan.planner import NothingFits, Request, choose_plan
from stagewise.plan.planner.variants import Variant
from stagewise.plan.profile import LayerBytes, LayerCost, LayerTimes, Profile, RecomputeCost, SharedWeight
from stagewise.plan.schedules import layouts_for
from stagewise.plan.simulator import UnsoundPlan, simulate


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


def offloadable(seconds, saved, weights, trains):
    cost = layer(seconds, saved, weights)
    own = (
        {"trained_weights": weights} if trains else {"frozen_weights": weights, "trainable": 0, "largest_trainable": 0}
    )
    return cost._replace(bytes=cost.bytes._replace(unmovable=2, **own))


OFFLOADABLE_LAYERS = st.builds(offloadable, st.floats(0.1, 5), st.integers(10, 500), st.integers(0, 900), st.booleans())


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    layers=st.lists(OFFLOADABLE_LAYERS, min_size=4, max_size=10),
    shares=st.lists(st.floats(1, 2.5), min_size=1, max_size=3),
    count=st.integers(1, 7),
    kinds=st.sets(st.sampled_from(OFFLOADABLE), min_size=1),
    host_budget=st.sampled_from([math.inf, 4000, 500]),
    is_tied=st.booleans(),
)
def test_a_plan_that_offloads_finishes_within_its_budgets(layers, shares, count, kinds, host_budget, is_tied):
    first, stages = layers[0].bytes, len(shares)
    shared = (SharedWeight((0, len(layers) - 1), first.weights, first.trainable, True),) * is_tied
    profile = Profile(tuple(layers), shared=shared, host_seconds_per_byte=0.004)
    request = Request(layouts=layouts_for(stages, None, None, "auto"), micro_batches=count, may_add_chunks=True)
    request = replace(request, may_offload=tuple(kinds), budgets=(1,) * stages)
    with pytest.raises(NothingFits) as refusal:
        choose_plan(profile, request)
    least = refusal.value.least
    choose_plan(profile, replace(request, budgets=(least,) * stages))
    request = replace(request, budgets=tuple(int(share * least) for share in shares), host_budget=host_budget)
    try:
        plan = choose_plan(profile, request)
    except NothingFits as other:
        assert host_budget < math.inf or len(set(request.budgets)) > 1, other
        return
    assert set(plan.offload) <= kinds
    assert plan_from_data(json.loads(json.dumps(plan.as_data()))) == plan
    check(plan.programs, plan.layout, plan.bounds, count, plan.bundle, plan.offload)  # also with blocking sends
    assert all(peak <= budget for peak, budget in zip(plan.prediction.peak_bytes, request.budgets, strict=True))
    assert max(plan.prediction.host_bytes, default=0) <= host_budget
    simulate(evaluation(plan.layout, count + 2, plan), plan.layout, UnitCosts(), blocking=True)


def test_the_host_link_decides_between_recomputing_and_offloading():
    def plan_with(seconds_per_byte):
        profile = Profile((offloadable(1, 1000, 0, True),) * 4, host_seconds_per_byte=seconds_per_byte)
        fixed = {"layouts": [Layout(2)], "micro_batches": 12, "schedule": "gpipe"}
        return choose_plan(profile, Request(budgets=(7000,) * 2, may_offload=("activations",), **fixed))

    fast, slow = plan_with(1e-5), plan_with(1.0)
    assert (fast.offload, slow.offload) == (("activations",), ())
    assert fast.prediction.seconds < slow.prediction.seconds


@pytest.mark.parametrize("kind", TRANSFERS)
def test_a_plan_without_one_of_its_transfers_is_refused(kind):
    variant, offload = Variant(Layout(1, "loop", 3), "", group=4), ("activations", "optimizer", "weights")
    (program,) = variant.computations(8, offload)
    check([program], variant.layout, range(4), 8, offload=offload)
    at = [action.kind for action in program].index(kind)
    with pytest.raises(UnsoundPlan):
        check([program[:at] + program[at + 1 :]], variant.layout, range(4), 8, offload=offload)
