"""What each node will have free as running work ends, if nothing else starts."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from anyq.core import fit, forecast
from anyq.core.accounts import RESOURCES
from anyq.core.capacity import Numbers
from anyq.core.model import Attempt
from anyq.core.state import State
from anyq.nodes import Amounts

SHOWN = RESOURCES[:3]


def _occupants(state: State) -> Iterator[tuple[list[int], Attempt | None, Amounts]]:
    """In a batch pool, only anyq's own jobs are known."""
    for agent in state.agents.values():
        for attempt, need in forecast.occupants(agent):
            yield agent.node.twins, attempt, need
    for pool in state.batch_pools:
        for forward in pool.forwards.values():
            for row, need in forward.holding:
                if node := state.nodes.nodes[row]:
                    yield node.twins, forward.attempt, need


def free_after(state: State, offsets_s: Sequence[float], now: float) -> tuple[Numbers, Numbers]:
    """By offset, resource and row: as run times lead one to expect, and as time limits make sure. The first is 0."""
    table, steps = state.nodes, len(offsets_s)
    fit.overview(state)
    gained = np.zeros((2, steps + 1, len(SHOWN), len(table)), np.int64)
    leaving = []
    for rows, attempt, need in _occupants(state):
        sure_at = expected_at = forecast.limit_at(state, attempt, now) if attempt else now
        if attempt and sure_at > now and forecast.past(state, state.shapes[attempt.shape]):
            expected_at = min(sure_at, forecast.end_at(state, attempt, now))
        if expected_at < math.inf:
            when = [bisect_left(offsets_s, at - now, 1) for at in (expected_at, sure_at)]
            leaving += [(row, *when, *(need.get(name, 0) for name in SHOWN)) for row in rows]
    if leaving:
        columns = np.array(leaving, np.int64).T
        for kind in range(2):
            for resource in range(len(SHOWN)):
                np.add.at(gained[kind, :, resource], (columns[1 + kind], columns[0]), columns[3 + resource])
    nothing = np.zeros(len(table), np.int64)
    free, total = (np.array([each.get(name, nothing) for name in SHOWN]) for each in (table.free, table.total))
    is_open = table.up & ~table.barred & ~table.leaving & (table.closes_at > now + np.array(offsets_s)[:, None])
    expected, sure = (free + gained[:, :steps].cumsum(axis=1)).clip(0, total) * is_open[:, None]
    return expected, sure
