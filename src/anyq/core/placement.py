"""Finding room for one shape among the rows that fit it."""

from collections.abc import Iterator

import numpy as np

from anyq.core import fit
from anyq.core.capacity import Numbers, Scores
from anyq.core.state import Forward, Pool, Shape, State
from anyq.nodes import Amounts

Holding = list[tuple[int, Amounts]]

MANY_ROWS = 500
MAX_STANDINGS = 1000


def scores(values: Scores | None, rows: Numbers) -> Scores:
    """`rows` must fit the shape that the values belong to, so that its verdict covers them."""
    return np.zeros(len(rows)) if values is None else values[rows]


def rank_of(shape: Shape, rows: Numbers) -> Scores:
    return scores(shape.verdict.rank if shape.verdict else None, rows)


def room_in(state: State, shape: Shape, rows: Numbers, need: Amounts) -> Numbers:
    table = state.nodes
    room = table.room(rows, need, shape.whole_node)
    if shape.demand.request.get("whole_memory"):
        room = np.minimum(room, table.free["memory_mib"][rows] >= table.total["memory_mib"][rows])
    return room


def best_first(state: State, shape: Shape, rows: Numbers, delay_s: Scores | None) -> Numbers:
    """By the job's Rank, the site's, the soonest start, and the tightest fit, which keeps large nodes free."""
    if len(rows) < 2:
        return rows
    ranks = (
        [each for each in (shape.verdict.site_rank, shape.verdict.rank) if each is not None] if shape.verdict else []
    )
    free, delays = state.nodes.free["cpus"][rows], [] if delay_s is None else [delay_s[rows]]
    if len(rows) < MANY_ROWS:
        return rows[np.lexsort([free, *delays, *(-each[rows] for each in ranks)])]
    return rows[np.lexsort([_narrow(free - free.min()), *delays, *(_standings(state, each)[rows] for each in ranks)])]


def roomiest_first(state: State, rows: Numbers) -> Numbers:
    free = state.nodes.free["cpus"][rows]
    return rows[_narrow(free.max() - free).argsort(kind="stable")]


def _narrow(numbers: Numbers) -> Numbers:
    """NumPy sorts numbers of one or two bytes in linear time."""
    return numbers.astype(np.min_scalar_type(numbers.max()))


def _standings(state: State, ranks: Scores) -> Numbers:
    """For each row, how many different ranks are higher."""
    known = fit.overview(state).standings
    if id(ranks) not in known:
        if len(known) >= MAX_STANDINGS:
            known.clear()
        known[id(ranks)] = (ranks, _narrow(np.unique(-ranks, return_inverse=True)[1]))
    return known[id(ranks)][1]


def hold(state: State, holding: Holding, times: int = 1) -> None:
    for row, need in holding:
        if node := state.nodes.nodes[row]:
            state.nodes.charge(node.twins, need, times)


def release_move(state: State, forward: Forward) -> None:
    hold(state, forward.moving_to, -1)
    forward.moving_to = []


def release_moves(state: State) -> None:
    """Let go of all that is kept for jobs on the move, before rows change their meaning."""
    for pool in state.pools.values():
        for forward in pool.forwards.values():
            release_move(state, forward)


def holdings(state: State, shape: Shape, pool: Pool, rows: Numbers) -> Iterator[Holding]:
    """Places for one task after another on `rows` of a batch pool, best first. The caller holds each that it takes."""
    plan = fit.layout(shape.demand, pool)
    queues: dict[str | None, list[int]] = {}
    for row in rows[room_in(state, shape, rows, plan.piece) > 0].tolist():
        queues.setdefault(state.nodes[row].kind.queue, []).append(row)
    for candidates in queues.values():
        left = np.array(candidates)
        while len(left):
            room = room_in(state, shape, left, plan.piece)
            left, room = left[room > 0], room[room > 0]
            holding: Holding = []
            for row, times in zip(left[: plan.pieces].tolist(), room.tolist(), strict=False):
                kind = state.nodes[row].kind
                if plan.one_per_node or not shape.whole_node:
                    times = min(1 if plan.one_per_node else times, plan.pieces - len(holding))
                    holding += [(row, shape.need_on(kind, plan.piece))] * times
                elif len(holding) < plan.pieces:
                    holding += [(row, shape.need_on(kind, plan.piece))]
                    holding += [(row, {})] * (fit.pieces_per_node(plan, kind) - 1)
            if len(holding) < plan.pieces:
                break
            yield holding
