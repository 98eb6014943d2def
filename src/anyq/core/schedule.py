"""What the core decides whenever something has happened: passes over the waiting work, and then pilots and VMs."""

import math
from collections.abc import Generator
from heapq import heappop

from anyq.core import (
    broad_havens,
    bursting,
    contact,
    control,
    crews,
    drains,
    health,
    holds,
    leases,
    lines,
    money,
    pilots,
    preemption,
    provision,
    reservations,
    sightings,
    tasks,
    yielding,
)
from anyq.core.capacity import EVERY_ROW
from anyq.core.passes import Pass
from anyq.core.state import State

PROVISION_EVERY_S = 0.25
MAX_ASSIGNED, MAX_ASSIGNED_PER_NODE = 20_000, 8  # In one pass, so that agents' reports are heard in between.

Steps = Generator[None, None, None]


def most_assigned(state: State) -> int:
    return max(MAX_ASSIGNED, MAX_ASSIGNED_PER_NODE * len(state.nodes))


def run(state: State, now: float) -> None:
    for _ in steps(state, now):
        pass


def steps(state: State, now: float) -> Steps:
    """Between two steps, the outbox may be taken, jobs submitted, and verdicts given. Close it before anything else."""
    while state.sleepers and state.sleepers[0][0] <= now:
        job = state.jobs.get(heappop(state.sleepers)[1])
        if job and job.begin_at is not None and job.begin_at <= now:  # It may have been postponed since.
            job.begin_at = None
            tasks.changed(state, job, now)
    if state.aborted:
        control.abort(state, now)
    if state.suspects:
        health.review(state, now)
    drains.review(state, now)
    state.wake_at = math.inf
    if state.silences:
        contact.review(state, now)
    if state.counters.holds:
        holds.review(state, now)
    yield from _passes(state, now)
    if state.clouds:
        yield from _tend_clouds(state, now)
    if state.books.depth and now >= state.noting_at:
        state.noting_at = now + len(state.waiting) // 200 / 5
        state.books.note_waiting(
            (line.payer for each in state.arenas for line in each.lines.values() if line.turns), now
        )
    if state.idling or state.reserved or state.counters.drains:
        drains.count_idle(state, now)
    if now >= state.provision_at and any(pool.terms.mode != "forward" or pool.pilots for pool in state.batch_pools):
        pilots.choose_ways(state, now)
        is_at_work = any(pool.pilots or pool.piloted for pool in state.batch_pools)
        state.provision_at = now + PROVISION_EVERY_S * is_at_work + len(state.waiting) / 1000
        pilots.tend(state, now)
        if is_at_work:
            yielding.run(state, now)
        provision.run(state, now)


def _tend_clouds(state: State, now: float) -> Steps:
    if now < state.clouds_at:
        state.wake_at = min(state.wake_at, state.clouds_at)
        return
    for pool in state.clouds:
        pool.pilots = {number: job for number, job in pool.pilots.items() if not job.is_finished}
        sightings.end_pause(state, pool, now)
    pilots.dismiss_idle(state, now)
    moments = [crews.tend(state, pool, now) for pool in state.clouds]
    moments += [leases.review(state, state.clouds, now), bursting.run(state, now)]
    moments += [pool.paused_until for pool in state.clouds if pool.paused_until > now]
    moments += [money.period_start(pool.cloud, now, 1) for pool in state.clouds if pool.cloud.budget and state.waiting]
    if state.arrivals or state.nodes.stirred:
        moments.append(now + PROVISION_EVERY_S)  # To review what these passes bring.
        yield from _passes(state, now)
    state.clouds_at = now + PROVISION_EVERY_S + len(state.waiting) / 1000
    state.wake_at = min(state.wake_at, *moments)


def is_restless(state: State) -> bool:
    """Whether time alone may bring a decision."""
    if state.berths or (state.silences and contact.is_watching(state)):
        return True
    has_pending = any(pool.pending or pool.pilots for pool in (*state.batch_pools, *state.clouds))
    return bool(has_pending or state.waiting or state.fed or state.sleepers or state.suspects or state.counters.drains)


def next_moment(state: State) -> float:
    """When it next does on agents."""
    return min(state.wake_at, state.drains_due_at, state.sleepers[0][0] if state.sleepers else math.inf)


def _passes(state: State, now: float) -> Steps:
    try:
        while (yield from _pass(state, now)):
            pass
    except GeneratorExit:
        state.nodes.stirred = EVERY_ROW
        raise


def _pass(state: State, now: float) -> Generator[None, None, bool]:
    """Say whether another could do more."""
    table = state.nodes
    if state.arrivals or state.arenas_version != table.version:
        yield from lines.admit(state, now)
    is_watchful = state.books.terms.restrains or preemption.is_possible(state) or state.counters.drains
    stirred, table.stirred = EVERY_ROW if is_watchful else table.stirred, 0
    arenas = [each for each in state.arenas if each.bits & stirred or each.batch_pools or each.is_restless]
    if state.reserved:
        yield from reservations.review(state, sum(each.bits for each in arenas), now)
    if state.books.horizons and len(table) > broad_havens.LARGE:
        yield from broad_havens.catch_up(state)
    if state.vacated:
        reservations.keep_vacated(state, now)
    if not (arenas or state.fed or state.dozing or any(pool.pending for pool in state.batch_pools)):
        return False
    return (yield from Pass(state, now, most_assigned(state)).run(arenas))
