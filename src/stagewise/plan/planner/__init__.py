"""Choose split points, placement, schedule and recomputation together, by simulation."""

from stagewise.plan.planner.search import NothingFits, Request, choose_plan

__all__ = ["NothingFits", "Request", "choose_plan"]
