"""Choose split points, placement, schedule, recomputation and offloading together, by simulation."""

from stagewise.plan.planner.choosing import choose_plan
from stagewise.plan.planner.request import NothingFits, Request

__all__ = ["NothingFits", "Request", "choose_plan"]
