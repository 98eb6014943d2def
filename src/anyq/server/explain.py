"""Says in plain words what a job is waiting for."""

import math
import time

import numpy as np

from anyq.core import budget, control, fit, forecast, forwarding, health, outlook, pilots, placement, ranges
from anyq.core.forward_states import Stage
from anyq.core.holds import awaiting
from anyq.core.model import CREW, Attempt, Job, Outcome, Stop, public_name
from anyq.core.openings import Openings
from anyq.core.state import Pool, Shape, State
from anyq.server import cloud_views, standing
from anyq.server.misfits import MAX_LISTED, listed
from anyq.units import counted, show_amount, show_seconds

MIN_BUDGET_S = 35
_UNTIL = {"done": "succeed", "ended": "end", "failed": "fail", "started": "start"}


def mode(state: State, shape: Shape, pool: Pool, tasks: int) -> str | None:
    if not pool.terms.forwards:
        return "pilot" if pool.has_flavours else None
    return "pilot" if shape.demand.lease or pilots.suits(state, pool, shape, tasks, time.time()) else "forward"


def quarantined(state: State, pool: Pool) -> dict[str, str]:
    return {host: record.reason for (name, host), record in state.suspects.items() if name == pool.name}


def pilot_trouble(state: State, pool: Pool, user: str | None = None) -> str | None:
    ledger, now = state.ledger(pool), time.time()
    if pool.terms.budget_core_s is not None and budget.left_core_s(state, pool) < MIN_BUDGET_S and not pool.forwards:
        return f"its budget of {pool.terms.budget_core_s / 3600:g} core-hours is spent"
    if not ledger.failures:
        return None
    failures = counted(ledger.failures, "VM" if pool.has_flavours else "pilot")
    error = ledger.own_error[1] if ledger.own_error and ledger.own_error[0] == user else ledger.error
    trouble = f"{failures} in a row came to nothing; the last {error}"
    if pilots.falls_back(state, pool, now):
        return f"jobs are forwarded instead of run in pilots, since {trouble}"
    pause = f"; the next is tried in {show_seconds(ledger.paused_until - now)}, or at `anyq server reload`"
    return trouble + (pause if now < ledger.paused_until else "")


def _usable_rows(state: State, shape: Shape, pool: Pool) -> np.ndarray:
    return pool.rows[(fit.fitting(state, shape) & state.nodes.up & ~state.nodes.barred)[pool.rows]]


def _has_room(state: State, shape: Shape, pool: Pool) -> bool:
    rows = _usable_rows(state, shape, pool)
    rows = rows[state.nodes.ends_at[rows] >= time.time() + (shape.expected_s or 0)]
    return len(rows) > 0 and next(placement.holdings(state, shape, pool, rows), None) is not None


def _pilot_has_room(state: State, shape: Shape, pool: Pool) -> bool:
    return pool.name + CREW in state.pools and _has_room(state, shape, state.pools[pool.name + CREW])


def _may_start(state: State, job: Job, shape: Shape, pool: Pool) -> bool:
    openings = Openings(state, time.time())
    if job.nice:
        for other in [each for each in state.waiting.values() if not each.demand.nice]:
            openings.contested |= fit.reach(state, other).bits
    rows = openings.open_rows(job, shape)
    return next(openings.places(job, shape, rows[np.isin(rows, pool.rows)]), None) is not None


def _yields_to(state: State, job: Job, shape: Shape, pool: Pool) -> Job | None:
    """The job that would keep it from the room that it has: nothing is reserved until somebody would take it."""
    now, rules = time.time(), state.books.terms.rules
    for rival, other in standing.rivals(state, job, shape):
        if not len(_usable_rows(state, other, pool)):
            continue
        if job.nice or not rules.backfills:
            return rival
        if other.reservations:
            return None
        gap_s = (outlook.start_at(state, rival, other, pool, now) or now) - now
        limit_s = shape.demand.request.get("time_s", math.inf)
        return rival if min(limit_s, rules.gap_s(shape.demand, forecast.past(state, shape), False)) > gap_s else None
    return None


def _after_maintenance_s(state: State, shape: Shape, pool: Pool) -> float | None:
    rows = pool.rows[(fit.fitting(state, shape) & state.nodes.up)[pool.rows]].tolist()
    hosts = {health.key_of(pool.name, state.nodes[row].name) for row in rows}
    hosts -= {(each.pool, each.node) for each in state.counters.drains if each.ends_at is None}
    ends = [each.ends_at for each in state.counters.drains if each.ends_at and (each.pool, each.node) in hosts]
    return round(max(0, min(ends) - time.time()), 1) if ends else None


def start_in_s(state: State, job: Job, shape: Shape, pool: Pool) -> float | None:
    """None when there is nothing to judge by."""
    if _pilot_has_room(state, shape, pool) or pool.name in awaiting(state, job, shape, time.time()):
        return 0
    if pool.has_flavours or standing.restraint(state, shape, pool):
        return None
    if not pool.terms.forwards:
        if not len(Openings(state, time.time()).permitted(job, shape, _usable_rows(state, shape, pool))):
            return _after_maintenance_s(state, shape, pool)
        if _may_start(state, job, shape, pool) and not _yields_to(state, job, shape, pool):
            return 0
        at = outlook.start_at(state, job, shape, pool, time.time())
        is_held_back = at is not None and at <= time.time() and not _may_start(state, job, shape, pool)
        return None if at is None or is_held_back else round(max(0, at - time.time()), 1)
    is_too_dear = not budget.allows(state, pool, shape) and not pilots.suits(state, pool, shape, 1, time.time())
    if is_too_dear or pool.problem is not None or not len(_usable_rows(state, shape, pool)):
        return None
    if shape.key not in pool.stalled and _has_room(state, shape, pool):
        return round(pool.prompt_wait_s + max(0, pool.paused_until - time.time()), 1)
    return pool.backlog_wait_s and round(pool.backlog_wait_s, 1)


def starts_now(state: State, job: Job, shape: Shape, pool: Pool) -> bool:
    """On agents. Unlike an estimate, it costs little while they are full."""
    return _may_start(state, job, shape, pool) and start_in_s(state, job, shape, pool) == 0


def delay(state: State, job: Job, shape: Shape, pool: Pool) -> str:
    """What stands between the shape and a pool that fits it."""
    if pool.name in awaiting(state, job, shape, time.time()):
        return f"hold {job.redeems} has room for it"
    if _pilot_has_room(state, shape, pool):
        return f"a {'VM' if pool.has_flavours else 'pilot'} has room now"
    if restraint := standing.restraint(state, shape, pool):
        return restraint + _holds(state, shape, pool)
    if pool.has_flavours:
        is_paused = time.time() < state.ledger(pool).paused_until
        remarks = [None if is_paused else cloud_views.delay(state, job, shape, pool), pilot_trouble(state, pool)]
        return "; ".join(filter(None, remarks))
    if not pool.terms.forwards:
        if _has_room(state, shape, pool) and not _may_start(state, job, shape, pool):
            rows = _usable_rows(state, shape, pool)
            rows = rows[state.nodes.free["cpus"][rows] >= shape.least_need["cpus"]]
            return standing.held_for_others(state, shape, rows.tolist()) or "its room is wanted by other jobs"
        if _has_room(state, shape, pool) and (rival := _yields_to(state, job, shape, pool)):
            return f"the room that it has is held for job {rival.id}"
        return _delay(state, shape, pool) + _holds(state, shape, pool)
    if shape.demand.lease:
        return "the lease has no room, or too little time left"
    remarks = [pilot_trouble(state, pool, job.owner)]
    if shape.key in pool.piloted:
        own = [each for job in pool.pilots.values() for each in state.attempts_of.get(job.id, {}).values()]
        remarks += [line.replace(" task", " pilot", 1).rstrip(".") for line in whereabouts(state, own)]
    elif not budget.allows(state, pool, shape) and not pilots.suits(state, pool, shape, 1, time.time()):
        left_hours = max(0, budget.left_core_s(state, pool)) / 3600
        return f"what is left of its budget, {left_hours:.3g} core-hours, is too little"
    is_told_better = any(remarks) and shape.key in pool.piloted and pool.problem is None
    return "; ".join(filter(None, [None if is_told_better else _delay(state, shape, pool), *remarks]))


def _holds(state: State, shape: Shape, pool: Pool) -> str:
    fits = fit.fitting(state, shape)
    agents = [(state.agents.get(key), held) for key, held in state.held.items() if key[0] == pool.name]
    cpus = sum(need["cpus"] for agent, held in agents if agent and fits[agent.node.row] for _, need in held)
    return f"; holds keep {show_amount('cpus', cpus)} there for jobs that are yet to come" if cpus else ""


def _delay(state: State, shape: Shape, pool: Pool) -> str:
    now, rows = time.time(), _usable_rows(state, shape, pool)
    if pool.problem is not None:
        return pool.problem if pool.needs_a_person else f"it does not answer: {pool.problem}"
    if now < pool.paused_until:
        return f"it is paused for {show_seconds(pool.paused_until - now)}: {pool.pause_reason}"
    if now < (pause := pool.paused_users.get(shape.demand.runs_as, (0, "")))[0]:
        return f"it takes no more of your jobs for {show_seconds(pause[0] - now)}: {pause[1]}"
    if len(rows) and all(row in state.nodes.busy_hosts for row in rows.tolist()):
        return f"its hosts are busy: {state.nodes.busy_hosts[rows[0]]}"
    if not len(rows):
        return "the nodes that fit are down, drained, quarantined or out of contact"
    if pool.terms.forwards and len(pool.forwards) >= forwarding.max_jobs(pool):
        return f"it has {counted(len(pool.forwards), 'job')} of yours, which is its limit"
    if shape.key in pool.stalled:
        return "it seems to have room, but is not starting such jobs"
    if _has_room(state, shape, pool):
        return "it has room now"
    layout = fit.layout(shape.demand, pool)
    is_spread = layout.pieces > 1 and layout.one_per_node
    if is_spread and len(rows) < layout.pieces:
        return f"it needs {layout.pieces} nodes, and all but {len(rows)} are down, drained or out of contact"
    if shape.whole_node:
        wanted = f"{layout.pieces} whole nodes, and too few are" if layout.pieces > 1 else "a whole node, and none is"
        return f"it is busy: it needs {wanted} empty"
    for resource, needs in layout.piece.items():
        most = max(0, int(state.nodes.free[resource][rows].max()))
        if most < needs:
            free = f"the most that a node has free is {show_amount(resource, most)}" if most else "none is free"
            return f"it is busy: the job needs {show_amount(resource, needs)}, and {free}"
    return f"it is busy: fewer than {layout.pieces} nodes have room at once" if is_spread else "it is busy"


def ending(attempt: Attempt) -> str:
    if attempt.detail:
        return attempt.detail
    if attempt.outcome is Outcome.EXITED and attempt.signal:
        return f"it was ended by signal {attempt.signal}"
    return (
        f"it exited with status {attempt.exit_code}"
        if attempt.outcome is Outcome.EXITED
        else f"it was {attempt.outcome}"
    )


def holds(state: State, job: Job, span: tuple[int, int], shapes: list[Shape]) -> list[str]:
    """What keeps the job's tasks back, pools apart."""
    lines = []
    if held := ranges.size(control.held_tasks(state, job, span)):
        whose = "It is" if span[1] - span[0] == 1 else f"{counted(held, 'task')} {'is' if held == 1 else 'are'}"
        remedy = "" if job.held_by or job.note.endswith("go on") else f" `anyq release {job.id}` lets it go on."
        lines.append(f"{whose} held: {job.note or 'somebody asked for that'}.{remedy}")
    lines += [f"It waits for job {parent} to {_UNTIL[until]}." for parent, until in job.after[:MAX_LISTED]]
    if job.begin_at is not None and job.note and not job.held:
        lines.append(f"It is postponed: {job.note}.")
    elif job.begin_at is not None:
        lines.append(f"It may not begin before {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(job.begin_at))}.")
    if shapes and job.throttle is not None and job.active >= job.throttle:
        lines.append(f"Its throttle lets only {counted(job.throttle, 'task')} run at once.")
    if shapes and not lines:
        lines += standing.lines(state, job, shapes[0])
    return lines


def whereabouts(state: State, attempts: list[Attempt]) -> list[str]:
    places: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        places.setdefault(_place(state, attempt), []).append(attempt)
    lines = []
    for place, found in places.items():
        native = list(dict.fromkeys(each.native_id for each in found if each.native_id))
        ids = f" (native {'id' if len(native) == 1 else 'ids'} {listed(native)})" if native else ""
        lines.append(f"{counted(len(found), 'task')} {'is' if len(found) == 1 else 'are'} {place}{ids}.")
    return lines


def _place(state: State, attempt: Attempt) -> str:
    pool = f"{'a pilot of ' * attempt.pool.endswith(CREW)}pool {public_name(attempt.pool)}"
    if not control.is_in_contact(state, attempt) and attempt.job > 0:
        if (own := state.pools.get(public_name(attempt.pool))) and own.problem and own.needs_a_person:
            return f"out of contact in {pool}: {own.problem}"
        return f"out of contact in {pool}; if you are sure that it is over, use `anyq retry --force {attempt.job}`"
    if attempt.stop is Stop.CANCEL:
        return f"being cancelled in {pool}"
    if attempt.stop in (Stop.EVICT, Stop.SUSPEND):
        doing = (
            "being evicted from"
            if attempt.stop is Stop.EVICT
            else "suspended in"
            if attempt.suspended_at
            else "being suspended in"
        )
        return f"{doing} {pool}: {attempt.detail}"
    forward = state.pools[attempt.pool].forwards.get(attempt.id)
    if attempt.suspended_at is not None:
        return f"suspended by {pool}"
    if forward is not None and forward.stage is Stage.REPORTED:
        return f"ending in {pool}, which has yet to say why"
    if forward is not None and forward.stage is Stage.RUNNING and forward.absent_since is not None:
        return f"running in {pool}, which does not list it just now"
    if attempt.started_at is not None:
        return f"running in {pool}"
    if forward is not None and forward.stage is Stage.COPYING:
        return f"waiting for input to be copied to {pool}"
    if forward is None or attempt.native_id is None:
        return f"on the way to {pool}"
    if forward.absent_since is not None:
        return f"submitted to {pool}, which does not list it just now"
    place, native = f"pending in {pool}", forward.native
    if native and native.reason:
        place += f", which says: {native.reason}"
    if native and native.start_at:
        place += f", and expects a start at {time.strftime('%m-%d %H:%M', time.localtime(native.start_at))}"
    return place
