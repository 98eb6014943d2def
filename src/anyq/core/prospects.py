"""What each node will have free as running work ends, if nothing else starts."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from anyq.core import fit, forecast
from anyq.core.accounts import RESOURCES
from anyq.core.capacity import Mask, Node, Numbers, Scores
from anyq.core.model import Attempt
from anyq.core.placement import Holding
from anyq.core.state import Pool, State
from anyq.nodes import Amounts

SHOWN = RESOURCES[:3]


def _occupants(state: State, pool: Pool, nodes: list[Node]) -> Iterator[tuple[int, Attempt | None, Amounts]]:
    """By their places among the nodes. In a batch pool, only anyq's own jobs are known."""
    for place, node in enumerate(nodes):
        if agent := state.agents.get((pool.name, node.name)):
            yield from ((place, attempt, need) for attempt, need in forecast.occupants(agent))
    places = {row: place for place, node in enumerate(nodes) for row in node.twins} if pool.forwards else {}
    for forward in pool.forwards.values():
        holding = forward.holding or _whereabouts(state, pool, forward.attempt)
        yield from ((places[row], forward.attempt, need) for row, need in holding if row in places)


def _whereabouts(state: State, pool: Pool, attempt: Attempt) -> Holding:
    """Of a task that began before the server did, or before the pool's nodes last changed."""
    shape, rows = state.shapes[attempt.shape], pool.rows_by_name.get(attempt.node or "")
    if not rows or fit.layout(shape.demand, pool).pieces > 1:
        return []
    return [(rows[0], shape.need_on(state.nodes[rows[0]].kind))]


def are_open(state: State, pool: Pool, rows: Numbers, moments: Scores) -> Mask:
    """By moment and place: whether a task could start there, if there is room. Of a silent pool that is not known."""
    table = state.nodes
    is_open = table.up[rows] & ~table.barred[rows] & ~table.leaving[rows] & (pool.problem is None)
    return is_open & (table.closes_at[rows] > moments[:, None])


def free_after(state: State, pool: Pool, nodes: list[Node], offsets_s: Sequence[float], now: float) -> Numbers:
    """What these nodes of one class have free: as run times lead one to expect, and as time limits make sure.

    Each is by offset, resource and place. The first offset is 0.
    """
    table, steps, rows = state.nodes, len(offsets_s), np.array([each.row for each in nodes], np.int64)
    loans = fit.overview(state).loans
    gained = np.zeros((2, steps + 1, len(SHOWN), len(rows)), np.int64)
    leaving = []
    for place, attempt, need in _occupants(state, pool, nodes):
        sure_at = expected_at = forecast.limit_at(state, attempt, now) if attempt else now
        if attempt and sure_at > now and forecast.past(state, state.shapes[attempt.shape]):
            expected_at = min(sure_at, forecast.end_at(state, attempt, now))
        if expected_at < math.inf:
            when = [bisect_left(offsets_s, at - now, 1) for at in (expected_at, sure_at)]
            leaving.append((place, *when, *(need.get(name, 0) for name in SHOWN)))
    if leaving:
        columns = np.array(leaving, np.int64).T
        for kind in range(2):
            for resource in range(len(SHOWN)):
                np.add.at(gained[kind, :, resource], (columns[1 + kind], columns[0]), columns[3 + resource])
    free, total = (
        np.array([each[name][rows] if name in each else 0 * rows for name in SHOWN])
        for each in (table.free, table.total)
    )
    moments = now + np.array(offsets_s, float)
    returns_at = np.array([loans[each.row].ends_at if each.row in loans else 0 for each in nodes])
    is_open = are_open(state, pool, rows, moments) & (moments[:, None] >= returns_at)
    found: Numbers = (free + gained[:, :steps].cumsum(axis=1)).clip(0, total) * is_open[:, None]
    return found
