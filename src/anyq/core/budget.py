"""Core-hours in a batch pool. A native job is charged its whole time limit until it is over, so none can overspend."""

from anyq.core.model import Attempt
from anyq.core.state import Pool, Shape, State


def cores(pool: Pool, shape: Shape) -> int:
    request = shape.demand.request
    if shape.whole_node and pool.classes:
        return request.get("nodes", 1) * max(kind.capacity["cpus"] for kind in pool.classes)
    return shape.need["cpus"]


def limit_core_s(pool: Pool, shape: Shape) -> float:
    return cores(pool, shape) * shape.demand.request.get("time_s", float("inf"))


def left_core_s(state: State, pool: Pool) -> float:
    if pool.terms.budget_core_s is None:
        return float("inf")
    promised = sum(limit_core_s(pool, state.shapes[each.attempt.shape]) for each in pool.forwards.values())
    return pool.terms.budget_core_s - state.ledger(pool).core_s - promised


def allows(state: State, pool: Pool, shape: Shape) -> bool:
    return limit_core_s(pool, shape) <= left_core_s(state, pool)


def used_core_s(state: State, pool: Pool, attempt: Attempt, now: float) -> float:
    if attempt.started_at is None:
        return 0
    return cores(pool, state.shapes[attempt.shape]) * max(0, (attempt.ended_at or now) - attempt.started_at)


def spend(state: State, pool: Pool, attempt: Attempt) -> None:
    ledger, used = state.ledger(pool), used_core_s(state, pool, attempt, 0)
    ledger.core_s += used
    ledger.pilot_core_s += used if attempt.job < 0 else 0
