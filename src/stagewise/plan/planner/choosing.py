"""Search once for each combination of things to offload, and take the fastest plan."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from stagewise.plan.estimates import Estimator
from stagewise.plan.layout import Layout
from stagewise.plan.plan import Plan
from stagewise.plan.planner.partitioning import Partitioner, repeated_splits
from stagewise.plan.planner.request import NothingFits, Request
from stagewise.plan.planner.search import Search
from stagewise.plan.planner.variants import Variant
from stagewise.plan.profile import Profile
from stagewise.utils.garbage import collection_paused

_PENALTY = 0.03  # for each kind of offloading. Copies compete for memory bandwidth, which the simulator leaves out.
_FILLED = 0.98  # of a budget, with offloaded weights. Hundreds of passes are in flight, so small errors add up.


def choose_plan(profile: Profile, request: Request) -> Plan:
    """Return the fastest plan found within the budgets, or raise `NothingFits`."""
    searches = _searches(profile, request)
    with collection_paused():  # the search makes millions of tuples, and each collection traverses all objects
        try:
            plan = next(searches)()
        except NothingFits as refusal:
            return _fastest(request, searches, refusals=[refusal])
        # Offloading only ever saves recomputation, or makes room for a schedule with a smaller bubble.
        recomputes = any(action.blocks for program in plan.programs for action in program)
        return _fastest(request, searches, [plan]) if recomputes and request.blocks is None else plan


def _fastest(
    request: Request,
    searches: Iterator[Callable[[], Plan]],
    plans: list[Plan] | None = None,
    refusals: list[NothingFits] | None = None,
) -> Plan:
    plans, refusals = plans or [], refusals or []
    for search in searches:
        try:
            plans.append(search())
        except NothingFits as refusal:
            refusals.append(refusal)
    if not plans:
        raise min(refusals, key=functools.partial(_shortfall, request))
    return min(plans, key=lambda plan: (plan.prediction or (0.0,))[0] * (1 + _PENALTY * len(plan.offload)))


def _shortfall(request: Request, refusal: NothingFits) -> tuple[bool, float]:
    return not refusal.is_host, refusal.least - (
        request.host_budget if refusal.is_host else request.budgets[refusal.stage]
    )


def _searches(profile: Profile, request: Request) -> Iterator[Callable[[], Plan]]:
    """Yield the searches that offload least first. The last of each kind always runs, to find the least budget."""
    may, must = set(request.may_offload), set(request.must_offload)
    trains = any(layer.bytes.trainable for layer in (*profile.layers, *filter(None, [profile.loss])))
    optimizers = [must & {"optimizer"}] + [{"optimizer"}] * (trains and "optimizer" in may - must)
    kinds = [set(), *[{"activations"}] * ("activations" in may)] * ("weights" not in must)
    kinds += [{"weights"}] * ("weights" in may | must and bool(_layouts_for_weights(profile, request)))
    for kind, optimizer in itertools.product(kinds, optimizers):
        own = replace(profile, offload=tuple(sorted(kind | optimizer)))
        is_last = optimizer is optimizers[-1] and (kind is kinds[-1] or "activations" in kind)
        if is_last or not may or _might_fit(own, request):
            yield functools.partial(_offloading_weights if "weights" in kind else _search, own, request)


def _might_fit(profile: Profile, request: Request) -> bool:
    own = Estimator(profile, request.micro_batches).static_memory([(0, len(profile.layers))])
    return own.weights + own.gradients + own.optimizer <= sum(request.budgets or [math.inf])


def _search(profile: Profile, request: Request) -> Plan:
    if request.rounds == 1 or request.bounds:
        return Search(profile, request).run()
    splits = repeated_splits(profile, request.rounds, request.layouts[0].stages)
    return _fastest(request, (Search(profile, replace(request, bounds=bounds)).run for bounds in splits))


def _layouts_for_weights(profile: Profile, request: Request) -> list[Layout]:
    """Return layouts with several chunks on a stage, since a stage holds the weights of one or two at a time."""
    if request.rounds > 1 or request.schedule != "auto":  # with rounds, every chunk uses all of its stage's weights
        return []
    if not request.may_add_chunks:
        return [layout for layout in request.layouts if layout.chunks_per_stage > 1][:1]
    stages = request.layouts[0].stages
    most = Partitioner([layer.can_split_after for layer in profile.layers]).max_chunks() // stages
    return [Layout(stages, "loop", count) for count in (most, most // 2) if count > 1]


def _offloading_weights(profile: Profile, request: Request) -> Plan:
    partitioner = Partitioner([layer.can_split_after for layer in profile.layers])
    sizes = [1.0 + layer.bytes.weights + layer.bytes.trainable for layer in profile.layers]
    requests = [
        replace(request, layouts=[layout], bounds=request.bounds or partitioner.balanced(sizes, layout.chunks))
        for layout in _layouts_for_weights(profile, request)
    ]
    return _fastest(request, (functools.partial(_in_largest_groups, profile, each) for each in requests))


def _in_largest_groups(profile: Profile, request: Request) -> Plan:
    """Fetch the weights as rarely as the memory allows, since all stages of a host share its bandwidth."""
    layout, count = request.layouts[0], request.micro_batches
    profiles = [profile]
    if "activations" in request.may_offload:
        profiles.append(replace(profile, offload=("activations", *profile.offload)))
    roomy = replace(request, budgets=tuple(_FILLED * budget for budget in request.budgets))
    searches = [Search(each, roomy, []) for each in profiles]
    groups = sorted({math.ceil(count / 2**power) for power in range(count.bit_length() + 1)}, reverse=True)
    for group, overlaps, search in itertools.product(groups, (True, False), searches):
        if plan := search.only(Variant(layout, "breadth-first", group=group, overlaps=overlaps)):
            return plan
    leanest = [Variant(layout, "breadth-first", group=1, overlaps=False)]
    return _fastest(request, (Search(each, request, leanest).run for each in profiles))
