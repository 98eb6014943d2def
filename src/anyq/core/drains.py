"""Nodes that a person has ordered empty, and what all draining costs."""

import math

import numpy as np

from anyq.core import fit, forecast, health, lanes
from anyq.core.capacity import EVERY_ROW
from anyq.core.model import Drain, Stop
from anyq.core.state import Purpose, State


def order(state: State, drains: list[Drain], lifted: list[tuple[str, str]], now: float) -> None:
    """A node can have many windows. An order replaces one that begins when it does, or that also has no end."""
    replaced = {(each.pool, each.node, each.ends_at and each.begins_at) for each in drains}
    freed = set(lifted)
    kept = [each for each in state.counters.drains if (each.pool, each.node) not in freed]
    kept = [each for each in kept if (each.pool, each.node, each.ends_at and each.begins_at) not in replaced]
    state.counters.drains, state.drains_due_at, state.outbox.has_counters = kept + drains, 0, True
    review(state, now)


def _rows_by_host(state: State) -> dict[tuple[str, str], list[int]]:
    """With those of the pilots on each."""
    found: dict[tuple[str, str], list[int]] = {}
    for node in filter(None, state.nodes.nodes):
        found.setdefault(health.key_of(node.pool, node.name), []).append(node.row)
    return found


def review(state: State, now: float) -> None:
    table = state.nodes
    if now < state.drains_due_at and state.drains_version == table.version:
        return
    lasting = [each for each in state.counters.drains if each.ends_at is None or now < each.ends_at]
    state.outbox.has_counters |= len(lasting) < len(state.counters.drains)
    state.counters.drains, state.drains_due_at, state.drains_version = lasting, math.inf, table.version
    table.closes_at[:], table.stirred = np.inf, EVERY_ROW
    state.closed = {(each.pool, each.node) for each in lasting if each.begins_at <= now}
    health.mark(state)
    rows = _rows_by_host(state) if lasting else {}
    for drain in lasting:
        notice_at = drain.begins_at - state.books.terms.preemption.grace_s
        moments = (notice_at, drain.begins_at, drain.ends_at or math.inf)
        state.drains_due_at = min(state.drains_due_at, *(each for each in moments if each > now))
        for row in rows.get((drain.pool, drain.node), ()):
            table.closes_at[row] = min(table.closes_at[row], drain.begins_at)
            if now >= notice_at and fit.overview(state).on_agent[row]:
                _clear(state, drain, row, now)


def _clear(state: State, drain: Drain, row: int, now: float) -> None:
    """Evict what was let in on the guess that it would end in time, or everything if that was the order."""
    for attempt, _ in list(forecast.occupants(state.agent_at(row))):
        if attempt is not None and attempt.stop not in (Stop.EVICT, Stop.CANCEL):
            is_late = forecast.limit_at(state, attempt, now) > drain.begins_at + 1
            is_fair_game = attempt.assigned_at > drain.ordered_at or state.shapes[attempt.shape].demand.preemptible
            if is_late and (drain.evicts or is_fair_game):
                lanes.preempt(state, attempt, Stop.EVICT, "its node was drained", now)


def count_idle(state: State, now: float) -> None:
    """After a pass. A core counts while it is held for a task, or a drain, and other work that waits could use it."""
    for name, cpus in state.idling.items():
        if name in state.pools:
            state.ledger(state.pools[name]).drained_core_s += cpus * max(0, now - state.idling_since)
    table, state.idling, state.idling_since = state.nodes, {}, now
    is_kept = table.reserved | (np.isfinite(table.closes_at) & table.up) if state.counters.drains else table.reserved
    free = table.free["cpus"]
    for arena in [each for each in state.arenas if each.widths and len(each.mask) == len(table)]:
        for row in np.flatnonzero(is_kept & arena.mask & (free >= min(arena.widths))).tolist():
            node, held = table[row], state.reserved.get(row)
            counts = held[0].purpose is not Purpose.PLEDGE if held else state.pools[node.pool].keeps_guarantees
            if counts and node.twins[0] == row:
                state.idling[node.pool] = state.idling.get(node.pool, 0) + free.item(row)
