"""How long tasks are expected to take, from what like ones took, and so when a node will have room."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import itemgetter

from anyq.core.model import Attempt, Stop
from anyq.core.state import Agent, History, Shape, State
from anyq.nodes import Amounts

LONG_RUN_S = 2 * 3600
MIN_TIME_SCALE = 1e-3
KEPT_PER_RUN = 0.999

Departures = list[tuple[float, Amounts]]


def histories(state: State, shape: Shape) -> tuple[History, ...]:
    """Of the same shape, of its owner's tasks with the same time limit, and of all its owner's."""
    if not shape.histories:
        demand, known = shape.demand, state.histories
        keys = (shape.key, (demand.owner, demand.request.get("time_s")), (demand.owner,))
        shape.histories = tuple(known.get(key) or known.setdefault(key, History()) for key in keys)
    return shape.histories


def learn(state: State, shape: Shape, run_s: float) -> None:
    total_s, squares = state.run_sums
    total_s, squares = state.run_sums = (KEPT_PER_RUN * total_s + run_s, KEPT_PER_RUN * squares + run_s * run_s)
    if total_s:  # Their ratio is the length of the task that a busy core is likely to be running.
        scale = (squares / total_s / LONG_RUN_S) ** 1.5
        state.time_scale = MIN_TIME_SCALE if scale < MIN_TIME_SCALE else min(1, scale)
    for history in shape.histories or histories(state, shape):
        history.runs.append(run_s)
        history.count += 1
        while history.peaks and history.peaks[-1] <= run_s:
            history.peaks.pop()
        history.peaks.append(run_s)


def past(state: State, shape: Shape) -> Sequence[float]:
    own, alike, _ = shape.histories or histories(state, shape)
    return own.runs or alike.runs


def longest(state: State, shape: Shape) -> Sequence[float]:
    """The longest run that is remembered, if there is any."""
    own, alike, _ = histories(state, shape)
    return list(islice(own.peaks or alike.peaks, 1))


def loose_past(state: State, shape: Shape) -> Sequence[float]:
    """Good enough for a place in line, where a wrong guess delays nobody by much."""
    return past(state, shape) or shape.histories[-1].runs


def limit_at(state: State, attempt: Attempt, now: float) -> float:
    """When it must have ended."""
    if attempt.stop in (Stop.EVICT, Stop.CANCEL):
        return now
    if attempt.suspended_at is not None:
        return math.inf
    limit_s = state.shapes[attempt.shape].demand.request.get("time_s", math.inf)
    return (now if attempt.started_at is None else attempt.started_at) + attempt.suspended_s + limit_s


def end_at(state: State, attempt: Attempt, now: float) -> float:
    """When it is expected to."""
    if attempt.stop in (Stop.EVICT, Stop.CANCEL):
        return now
    shape, ran_s = state.shapes[attempt.shape], attempt.ran_s(now)
    own, alike, _ = histories(state, shape)
    runs = own.runs or alike.runs
    if runs and max(runs) <= ran_s:  # Long tasks are few among those that end, and many among those that run.
        runs = own.peaks or alike.peaks
    return now + max(0, state.books.terms.rules.run_s(shape.demand, runs, ran_s) - ran_s)


def occupants(agent: Agent) -> Iterator[tuple[Attempt | None, Amounts]]:
    """What holds the node's capacity. A slot with no attempt is about to close."""
    for lane in agent.lanes.values():
        for attempt in lane.preempted.values():
            yield attempt, lane.need if attempt.suspended_at is None else lane.need | {"cpus": 0}
        left = lane.slots - len(lane.preempted)
        for attempt in islice((each for each in lane.attempts.values() if each.id not in lane.preempted), max(0, left)):
            left -= 1
            yield attempt, lane.need
        for _ in range(left):
            yield None, lane.need
    yield from agent.guests.values()


def departures(agent: Agent, when: Callable[[Attempt], float], now: float) -> Departures:
    return sorted([(when(attempt) if attempt else now, need) for attempt, need in occupants(agent)], key=itemgetter(0))


def ready_at(free: Amounts, need: Amounts, leaving: Departures, now: float) -> float:
    missing = {name: amount - free[name] for name, amount in need.items() if amount > free[name]}
    at = now
    for ends_at, held in leaving:
        if not missing:
            break
        at, missing = ends_at, {name: n - held.get(name, 0) for name, n in missing.items() if n > held.get(name, 0)}
    return math.inf if missing else at


def free_at(free: Amounts, leaving: Departures, at: float) -> Amounts:
    gone = [held for ends_at, held in leaving if ends_at <= at]
    return {name: amount + sum(held.get(name, 0) for held in gone) for name, amount in free.items()}
