"""Every plan does all its work, and ends even if each send blocks."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagewise.plan.actions import RECEIVES, SENDS, Block, Kind, message_of
from stagewise.plan.checks import check
from stagewise.plan.costs import PassCost, UnitCosts
from stagewise.plan.layout import Layout
from stagewise.plan.memory import memory_levels
from stagewise.plan.plan import evaluation, unmeasured_plan
from stagewise.plan.schedules import SCHEDULES, computations
from stagewise.plan.simulator import UnsoundPlan, simulate
from stagewise.plan.traffic import add_traffic

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
schedules, stage_counts, counts = st.sampled_from(["1f1b", "gpipe"]), st.integers(1, 8), st.integers(1, 16)
seconds = st.lists(st.tuples(st.floats(0, 10), st.floats(0, 10)), min_size=8, max_size=8)


class UnevenCosts(UnitCosts):
    def __init__(self, seconds):
        self.seconds = seconds

    def of_pass(self, chunk, micro_batch, blocks, *, early, deferring):
        return PassCost(*self.seconds[chunk])


def programs_of(schedule, stages, count):
    return unmeasured_plan(Layout(stages), range(stages + 1), schedule, count, [()] * stages).programs


def assert_ends_agree(programs, layout):
    def traffic(stage, peer):
        messages = (message_of(action) for action in programs[stage] if action.kind in SENDS | RECEIVES)
        return [each for each in messages if peer in (layout.stage_of[each.source], layout.stage_of[each.target])]

    for one, other in itertools.combinations(range(layout.stages), 2):
        assert traffic(one, other) == traffic(other, one)


@seeded
@given(schedules, stage_counts, counts)
def test_each_micro_batch_goes_forward_and_back_once_and_in_order(schedule, stages, count):
    for program in programs_of(schedule, stages, count):
        for kind in (Kind.FORWARD, Kind.BACKWARD):
            assert [action.micro_batch for action in program if action.kind is kind] == list(range(count))


@settings(seeded, max_examples=15)
@pytest.mark.parametrize("schedule", SCHEDULES)
@given(st.integers(1, 16), st.integers(1, 4), st.integers(1, 64), st.booleans())
def test_every_schedule_keeps_the_rules(schedule, stages, chunks, count, recomputes):
    placement = SCHEDULES[schedule].placement
    layout = Layout(stages, placement, 1 if placement == "line" else chunks)
    blocks = [(Block(chunk, chunk + 1),) * recomputes for chunk in range(layout.chunks)]
    plan = unmeasured_plan(layout, range(layout.chunks + 1), schedule, count, blocks)
    simulate(plan.programs, layout, UnitCosts(), blocking=True)
    assert_ends_agree(plan.programs, layout)
    for chunk, stage in enumerate(layout.stage_of):
        own = [action for action in plan.programs[stage] if action.chunk == chunk]
        done = {kind: [action.micro_batch for action in own if action.kind is kind] for kind in Kind}
        assert done[Kind.FORWARD] == done[Kind.BACKWARD] == list(range(count))
        deferred = set(done[Kind.WEIGHTS])
        summed = [n for kind, _, n, _ in own if kind is (Kind.WEIGHTS if n in deferred else Kind.BACKWARD)]
        assert summed == list(range(count))
    check(plan.programs, layout, plan.bounds, count)


@seeded
@given(schedules, stage_counts, counts, seconds, seconds)
def test_a_plan_ends_on_blocking_links_whatever_the_real_times(schedule, stages, count, expected, real):
    layout = Layout(stages)
    programs = add_traffic(computations(SCHEDULES[schedule].order, layout, count), layout, UnevenCosts(expected))
    timeline = simulate(programs, layout, UnevenCosts(real), blocking=True)
    assert timeline.seconds >= count * max(map(sum, real[:stages])) - 1e-6
    assert_ends_agree(programs, layout)


@seeded
@given(stage_counts, st.sampled_from([("line", 1), ("loop", 2), ("loop", 3), ("v", 2)]), counts)
def test_an_evaluation_ends_on_blocking_links(stages, placement, count):
    layout = Layout(stages, *placement)
    programs = evaluation(layout, count)
    assert simulate(programs, layout, UnitCosts(), blocking=True).seconds >= count * layout.chunks_per_stage
    forwards = [action[1:3] for program in programs for action in program if action.kind is Kind.FORWARD]
    assert sorted(forwards) == list(itertools.product(range(layout.chunks), range(count)))
    assert_ends_agree(programs, layout)


@seeded
@given(schedules, stage_counts, counts)
def test_time_and_memory_are_the_textbooks(schedule, stages, count):
    layout, programs = Layout(stages), programs_of(schedule, stages, count)
    assert simulate(programs, layout, UnitCosts()).seconds == pytest.approx(3 * (count + stages - 1))
    for stage, program in enumerate(programs):
        in_flight = count if schedule == "gpipe" else min(count, stages - stage)
        assert max(memory_levels(program, stage, layout, UnitCosts())) == in_flight


def test_the_simulator_rejects_receives_out_of_order():
    first, second = programs_of("gpipe", 2, 2)
    swapped = tuple(
        action._replace(micro_batch=1 - action.micro_batch) if action.kind is Kind.RECEIVE_INPUT else action
        for action in second
    )
    with pytest.raises(UnsoundPlan, match="stage 1 at receive input of micro-batch 1"):
        simulate([first, swapped], Layout(2), UnitCosts())


def test_the_simulator_rejects_a_plan_that_counts_on_buffering():
    first, second = programs_of("gpipe", 2, 2)
    # Stage 0 never takes the last gradient.
    last = max(index for index, action in enumerate(first) if action.kind is Kind.RECEIVE_GRADIENT)
    programs = [first[:last], second]
    simulate(programs, Layout(2), UnitCosts())
    with pytest.raises(UnsoundPlan, match="stage 1 at send gradient"):
        simulate(programs, Layout(2), UnitCosts(), blocking=True)
