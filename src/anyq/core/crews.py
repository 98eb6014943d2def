"""The life of the VMs that run agents. Each is a pilot."""

import math

from anyq.core import lanes, leases, openings, pilots, quota
from anyq.core.model import CREW, QUOTA, Attempt, Fate, Job, Stop
from anyq.core.state import Pool, Shape, State

LEAVING_S = 5  # After their grace, for evicted tasks' ends to be reported.
FAILURES = (Fate.FAILED, Fate.NEVER_CONNECTED)


def fate_of(state: State, job: Job, now: float) -> Fate:
    """Of one that is ending."""
    pilot, attempt = job.pilot, quota.attempt_of(state, job)
    if not pilot or not attempt:
        return Fate.CANCELLED
    if attempt.id not in pilot.connected:
        return Fate.CANCELLED if attempt.stop else Fate.NEVER_CONNECTED
    if now >= attempt.assigned_at + 0.9 * state.shapes[attempt.shape].demand.request["time_s"]:
        return Fate.OUT_OF_TIME
    if attempt.id in pilot.warned:
        return Fate.WARNED
    if attempt.stop or _has_tasks(state, attempt):
        return Fate.PREEMPTED
    return Fate.FINISHED if attempt.id in pilot.worked else Fate.NO_WORK


def _has_tasks(state: State, attempt: Attempt) -> bool:
    """Also those whose files are on their way home."""
    crew, suffix = attempt.pool.removesuffix(QUOTA) + CREW, f"#{attempt.id}"
    return any(each.pool == crew and (each.node or "").endswith(suffix) for each in state.attempts.values())


def ended(state: State, pool: Pool, job: Job, attempt: Attempt, now: float) -> None:
    if job.pilot and (fate := job.pilot.fate):
        pilots.remove_crew(state, pool, attempt, (), f"its VM ended ({fate})", now)
        is_failure = fate in FAILURES
        is_failure |= fate is Fate.NO_WORK and job.pilot.origin in state.waiting and not job.vm.due_at
        pilots.count_fate(state, pool, attempt, fate, is_failure, f"{fate}: {job.note}", now)


def tend(state: State, pool: Pool, now: float) -> float:
    """Send VMs away that are idle, silent, evicted, old or in others' way. Return when to look again."""
    agents = {agent.pilot.id: agent for agent in state.agents.values() if agent.pilot}
    waiting = [shape for shape in state.waiting.values() if shape.demand.flavour and shape.demand.pools == [pool.name]]
    next_at, is_giving_way = math.inf, any(agent.is_draining for agent in agents.values())
    for job in [each for each in reversed(pool.pilots.values()) if each.active and not each.is_lease]:
        if (attempt := quota.attempt_of(state, job)) is None or job.vm.is_doomed:
            continue
        agent, track, shape = agents.get(attempt.id), quota.track_of(pool, job.id, now), state.shapes[attempt.shape]
        is_up = agent is not None and bool(state.nodes.up[agent.node.row])
        track.heard_at = now if is_up else track.heard_at
        if attempt.stop and job.vm.due_at is None:
            job.vm.due_at = now + (state.books.terms.preemption.grace_s + LEAVING_S) * (agent is not None)
            quota.touch(state, job)
        if agent and is_up and not agent.is_draining:
            must_yield = not is_giving_way and _is_in_the_way(state, pool, attempt, waiting, now)
            is_giving_way |= must_yield
            if attempt.stop or must_yield or (not agent.lanes and _is_wanted(state, pool, shape, waiting, now)):
                lanes.drain(state, agent)
        for task in [each for lane in agent.lanes.values() for each in lane.attempts.values()] if agent else ():
            if attempt.stop and task.stop not in (Stop.EVICT, Stop.CANCEL):
                lanes.preempt(state, task, Stop.EVICT, "its VM's capacity was wanted back", now)
        ends_at = min(attempt.assigned_at + shape.demand.request["time_s"], job.vm.due_at or math.inf)
        silent_at = track.heard_at + pool.cloud.boot_s
        is_through = (agent is not None and agent.is_draining and not agent.lanes) or now >= silent_at
        if now >= ends_at or (is_through and not _has_tasks(state, attempt)):
            note = f"no agent called from it within {pool.cloud.boot_s:g} s" if now >= silent_at else "it was sent away"
            leases.doom(state, job, fate_of(state, job, now), note, now)
            continue
        idle_at = agent.idle_since + pool.terms.pilot_idle_s if agent and agent.idle_since else math.inf
        next_at = min([next_at, *(each for each in (ends_at, idle_at, math.inf if is_up else silent_at) if each > now)])
    return next_at


def _is_wanted(state: State, pool: Pool, shape: Shape, waiting: list[Shape], now: float) -> bool:
    """Whether a VM waits that the room of an idle one may let start."""
    own = state.pools[pool.name + QUOTA]
    return any(each is not shape and openings.allowance(state, each, own, each.load, now) for each in waiting)


def _is_in_the_way(state: State, pool: Pool, attempt: Attempt, waiting: list[Shape], now: float) -> bool:
    """It borrows what an owner waits for, or has had its turn while another user waits."""
    books, shape = state.books, state.shapes[attempt.shape]
    payer = books.payer(shape.demand)
    others = [each for each in waiting if books.payer(each.demand).member is not payer.member]
    if not others:
        return False
    if books.depth and not payer.group.is_borrowing(shape.load):
        return False
    has_had_turn = now - attempt.assigned_at >= pool.terms.pilot_time_s and _is_wanted(state, pool, shape, others, now)
    return has_had_turn or quota.owners_waiting(state, pool, shape.demand, now)[1] > 0
