"""The life of pilots: which work waits for them, when they leave, and what their ends say about their pool."""

import math
from collections.abc import Collection

from anyq.core import control, fit, forwarding, inventory, lanes, tasks
from anyq.core.model import CREW, Attempt, Demand, End, Fate, Job, Outcome, Pilot, Stop
from anyq.core.state import Agent, Pool, Shape, State

WORTH_A_PILOT = 16  # Tasks.
SHORT_S = 900
MAX_FAILURES = 5  # In a row. After that, one pilot is tried now and then.
LONG_PAUSE_S = 1800
BRIEF_LIFE_S = 60
WORTHWHILE_S = 30  # Of work for each further slot, once it is known how long tasks take.
MAX_COUNTED = 100_000


def life_needed_s(shape: Shape) -> float:
    """With time to start and connect."""
    return math.ceil(1.1 * (shape.expected_s or 0)) + 30


def falls_back(state: State, pool: Pool, now: float) -> bool:
    """Whether `auto` forwards everything just now, because pilots do not work."""
    ledger = state.ledger(pool)
    has_given_up = ledger.is_unreachable or ledger.is_held_by_site or ledger.failures >= MAX_FAILURES
    return pool.terms.mode == "auto" and has_given_up and now < ledger.paused_until


def suits(state: State, pool: Pool, shape: Shape, count: int, now: float) -> bool:
    """Whether `count` waiting tasks of this shape should wait for the pool's pilots, rather than be forwarded."""
    terms, demand = pool.terms, shape.demand
    if terms.mode == "forward" or not fit.may_use_pilots_of(demand, terms) or falls_back(state, pool, now):
        return False
    fits = fit.fitting(state, shape)
    sizes = [
        kind.capacity["cpus"]
        for kind, rows in zip(pool.classes, pool.class_rows, strict=True)
        if fits[rows].any()
        and life_needed_s(shape) <= (kind.max_time_s or float("inf"))
        and all(amount <= kind.capacity.get(name, amount) for name, amount in shape.need.items())
    ]
    if not sizes or demand.must_finish:
        return False
    if terms.mode == "pilot" or (terms.budget_core_s is not None and "time_s" not in demand.request):
        return True
    is_short = demand.request.get("time_s", 0) <= SHORT_S if shape.longest_s is None else shape.longest_s <= SHORT_S
    is_small = 2 * shape.need["cpus"] <= max(2, *sizes)
    is_many = count >= WORTH_A_PILOT or (shape.key in pool.piloted and bool(pool.pilots))
    return is_short and is_small and is_many


def choose_way(state: State, pool: Pool, shape: Shape, now: float) -> bool:
    """Whether the shape waits for the pool's pilots."""
    # Jobs that are submitted one by one seldom wait in numbers, so those that were forwarded count too.
    count = len(pool.pending.get(shape.key, ())) + shape.quick_forwards
    count += tasks.waiting_count(state, shape, WORTH_A_PILOT)
    if suits(state, pool, shape, count, now):
        pool.piloted.add(shape.key)
    else:
        pool.piloted.discard(shape.key)
    return shape.key in pool.piloted


def choose_ways(state: State, now: float) -> None:
    for pool in state.pools.values():
        if pool.terms.forwards:
            if not pool.pilots:
                pool.piloted.intersection_update(state.waiting)
            for shape in state.waiting.values():
                choose_way(state, pool, shape, now)


def slots_wanted(state: State, shape: Shape, at_most: int) -> tuple[int, int]:
    """How many tasks wait, and for how many of them a further slot is worthwhile. Both stop at `at_most`."""
    slots = sum(lane.slots for lane in shape.lanes)
    if shape.longest_s is None or not slots:
        waiting = tasks.waiting_count(state, shape, min(at_most, MAX_COUNTED))
        return waiting, waiting
    enough = math.ceil((at_most + slots) * max(1, WORTHWHILE_S / max(shape.longest_s, 1e-6)))
    waiting = tasks.waiting_count(state, shape, min(enough, MAX_COUNTED))
    worthwhile = math.ceil(waiting * shape.longest_s / WORTHWHILE_S) - slots
    return min(waiting, at_most), min(waiting, worthwhile, at_most)


def request(state: State, pool: Pool, demand: Demand, count: int, pilot: Pilot, now: float) -> Job:
    state.counters.pilot += 1
    number, shape = state.counters.pilot, state.derived_shape(demand)
    name = f"anyq-{'pilot' if pilot.origin else 'lease'}-{number}"
    job = Job(id=-number, serial=-1, name=name, parts=[(count, shape.key)], submitted_at=now, nice=demand.nice)
    job.priority = 2**32 - number  # Before any user's job, and oldest first.
    job.owner, job.group = demand.runs_as, demand.group
    job.pilot, job.queued = pilot, {shape.key: [0, count]}
    state.jobs[job.id] = pool.pilots[job.id] = job
    inventory.forget_refusals(state, shape)
    tasks.changed(state, job, now)
    return job


def agents_of(state: State, attempt: Attempt) -> list[Agent]:
    return [agent for agent in state.agents.values() if agent.pilot is attempt]


def has_task(pool: Pool, pilot: int, attempt: Attempt) -> bool:
    """`pilot` is the id of the pilot's own attempt."""
    return attempt.pool == pool.name + CREW and (attempt.node or "").endswith(f"#{pilot}")


def withdraw_idle(state: State, pool: Pool) -> list[Attempt]:
    """Stop the pool's pilots that have no task, started or not, and return them. Leases keep their place."""
    hosted = [next(iter(attempts.values())) for attempts in state.attempts_on.values() if attempts]
    idle = [
        forward.attempt
        for number, forward in pool.forwards.items()
        if forward.attempt.job < 0
        and not state.jobs[forward.attempt.job].is_lease
        and not any(has_task(pool, number, attempt) for attempt in hosted)
    ]
    for pilot in idle:
        forwarding.stop(state, pilot, Stop.RECALL if pilot.started_at is None else Stop.CANCEL)
    return idle


def connected(state: State, attempt: Attempt, node: str, now: float) -> None:
    job, pool = state.jobs[attempt.job], state.pools[attempt.pool]
    forwarding.started(state, pool, attempt, node, now, now)  # A VM counts as started already.
    if job.pilot:
        job.pilot.connected.add(attempt.id)
        state.outbox.jobs[job.id] = job
    state.ledger(pool).is_unreachable = False


def dismiss_idle(state: State, now: float) -> None:
    for agent in state.agents.values():
        pilot = agent.pilot and state.jobs[agent.pilot.job].pilot
        if not agent.pilot or not pilot or agent.is_draining:
            continue
        ledger, has_lasted = state.ledger(state.pools[pilot.pool]), now - (agent.pilot.started_at or now) > BRIEF_LIFE_S
        if has_lasted and agent.pilot.id in pilot.worked and agent.pilot.assigned_at >= ledger.failed_at:
            ledger.failures = 0
        agent.idle_since = None if agent.lanes else agent.idle_since or now
        if pilot.origin and agent.idle_since and now - agent.idle_since >= state.pools[pilot.pool].terms.pilot_idle_s:
            lanes.drain(state, agent)


def tend(state: State, now: float) -> None:
    """Send idle pilots away, and give up on those that their pool will not take."""
    dismiss_idle(state, now)
    for pool in state.batch_pools:
        pool.pilots = {number: job for number, job in pool.pilots.items() if not job.is_finished}
        for job in pool.pilots.values():
            shape = state.shapes[job.parts[0][1]]
            fits_nowhere = (
                pool.is_described and inventory.is_current(state, shape, 0) and not fit.fitting(state, shape).any()
            )
            if job.pilot and not job.active and (job.held or fits_nowhere):
                _give_up(state, pool, job, job.pilot, now)


def _give_up(state: State, pool: Pool, job: Job, pilot: Pilot, now: float) -> None:
    shape = state.shapes[job.parts[0][1]]
    obstacle = fit.pool_obstacle(shape, pool)
    reason = obstacle.text if obstacle else "no node meets its requirements, or it does not meet theirs"
    control.cancel(state, job, (0, job.size), now)
    job.note, pilot.fate = reason, Fate.FAILED
    if pilot.origin in state.shapes:
        forwarding.refused(state, pool, state.shapes[pilot.origin], f"a pilot for it: {reason}", now)


def ended(
    state: State,
    pool: Pool,
    end: End,
    begun: Collection[int],
    printed: str,
    now: float,
    open_since: float = 0,
    is_shared: bool = False,
) -> None:
    """Its tasks' results have been delivered. `printed` is the end of what it wrote.

    `open_since` is when the server last became ready for pilots: one that started before may have found nobody.
    """
    attempt = pool.forwards[end.attempt].attempt
    job = state.jobs[attempt.job]
    pilot = job.pilot or Pilot(pool=pool.name)
    fate = _fate(pilot, attempt, end, state.shapes[attempt.shape], now)
    remove_crew(state, pool, attempt, begun, f"its pilot ended ({fate})", now)
    forwarding.ended(state, pool, end, now)
    if pool.promised_rows:
        state.yielding_at = now

    was_brief = (attempt.ended_at or now) - (attempt.started_at or now) < BRIEF_LIFE_S
    is_failure = {
        Fate.NEVER_CONNECTED: (attempt.started_at or now) >= open_since,
        Fate.FAILED: was_brief or attempt.id not in pilot.worked or end.outcome is Outcome.HELD,
        Fate.PREEMPTED: was_brief,
        Fate.WARNED: was_brief,
        Fate.CANCELLED: attempt.stop is None,  # Somebody at the site does not want it.
        Fate.NO_WORK: pilot.origin in state.waiting,
        Fate.OUT_OF_TIME: attempt.id not in pilot.worked and pilot.origin in state.waiting,
    }.get(fate, False)
    cause = " ".join(printed.split()) or end.detail or (end.exit_code and f"status {end.exit_code}")
    if end.outcome in (Outcome.HELD, Outcome.OUT_OF_MEMORY):  # The pilot itself saw only a signal.
        cause = end.detail or cause
    pilot.fate, job.note = fate, f"{fate}: {cause}" if cause and fate not in (Fate.FINISHED, Fate.CANCELLED) else ""
    pilot.connected.discard(attempt.id)
    pilot.worked.discard(attempt.id)
    pilot.warned.discard(attempt.id)
    count_fate(state, pool, attempt, fate, is_failure, job.note or str(fate), now, job.owner if is_shared else None)


def remove_crew(state: State, pool: Pool, attempt: Attempt, begun: Collection[int], detail: str, now: float) -> None:
    names = {agent.key[1] for agent in agents_of(state, attempt)}
    names.update(each.node or "" for each in state.attempts.values() if each.pool == pool.name + CREW)
    for name in sorted(name for name in names if name.endswith(f"#{attempt.id}")):
        lanes.remove(state, (pool.name + CREW, name), begun, detail, now)


def count_fate(
    state: State,
    pool: Pool,
    attempt: Attempt,
    fate: Fate,
    is_failure: bool,
    error: str,
    now: float,
    user: str | None = None,
) -> None:
    """With `user`, the words of `error` are for them alone."""
    ledger = state.ledger(pool)
    ledger.fates[fate] = ledger.fates.get(fate, 0) + 1
    if fate is Fate.FINISHED:
        ledger.failures = 0
    elif is_failure and attempt.assigned_at >= ledger.failed_at:  # Those that were sent together count once.
        ledger.failures, ledger.failed_at = ledger.failures + 1, now
        ledger.error, ledger.own_error = (f"{fate} (it was {user}'s)", (user, error)) if user else (error, None)
        ledger.is_unreachable = fate is Fate.NEVER_CONNECTED and not state.pools[pool.name + CREW].classes
        ledger.is_held_by_site = attempt.outcome is Outcome.HELD  # The next would only lose its tasks in the same way.
        gives_up = ledger.failures >= MAX_FAILURES or (ledger.is_unreachable and pool.terms.mode == "auto")
        ledger.paused_until = now + (LONG_PAUSE_S if gives_up or ledger.is_held_by_site else 2**ledger.failures)


def _fate(pilot: Pilot, attempt: Attempt, end: End, shape: Shape, now: float) -> Fate:
    if attempt.stop is Stop.CANCEL or end.outcome is Outcome.CANCELLED:
        return Fate.CANCELLED
    if end.outcome in (Outcome.LOST, Outcome.REQUEUED):
        return Fate.PREEMPTED
    if end.outcome is Outcome.HELD:
        return Fate.FAILED
    if attempt.id not in pilot.connected:
        return Fate.NEVER_CONNECTED
    if end.outcome is Outcome.TIMED_OUT:
        return Fate.OUT_OF_TIME
    if not end.exit_code and attempt.id in pilot.warned:
        is_old = now - (attempt.started_at or now) > 0.9 * shape.demand.request.get("time_s", math.inf) - 2
        return Fate.OUT_OF_TIME if is_old else Fate.WARNED
    if end.outcome is not Outcome.EXITED or end.exit_code:
        return Fate.FAILED
    return Fate.FINISHED if attempt.id in pilot.worked else Fate.NO_WORK
