"""Work on batch pools: how much each is given, and what is learnt from how it goes.

A pool's free capacity is an estimate. Each survey resets it, and in between our own starts and ends adjust it.
"""

from collections.abc import Mapping

import msgspec
import numpy as np

from anyq.core import attempts, budget, fit, health, inventory, placement, tasks, usage
from anyq.core.accounts import RESOURCES
from anyq.core.forward_states import AT_GATE, WITHOUT_GATE, Event, Stage, advance
from anyq.core.model import Attempt, End, Job, Outcome, Stop
from anyq.core.native import UNENDED, NativeState
from anyq.core.outbox import Removal
from anyq.core.placement import Holding
from anyq.core.state import Forward, Pool, Shape, State
from anyq.nodes import Amounts, NodeClass

MAX_UNSENT = 32  # What a pool has not been sent yet is better kept where any pool can have it.
MIN_BACKLOG = 4
STARTS_HALF_LIFE_S = 600
MIN_PATIENCE_S, MAX_PATIENCE_S = 15, 180
MAX_PAUSE_S = 600
MAX_FALSE_STARTS = 3
TURNED_AWAY = 213  # The exit status of a native job that did not pass the gate.
SLOW_S = 3
_MAY_STAY_QUEUED = (NativeState.PENDING, NativeState.HELD, NativeState.ERROR, NativeState.LOST)
MOVE_S = 5  # That room is kept for a job while it is withdrawn, which may be impossible for now.


def max_jobs(pool: Pool) -> int:
    return min(pool.terms.max_jobs, pool.native_max_jobs or pool.terms.max_jobs)


def vacancies(pool: Pool, now: float) -> int:
    """How many more jobs the pool may be given now."""
    if pool.problem is not None or now < pool.paused_until or _is_slow(pool, now):
        return 0
    return max(0, min(max_jobs(pool) - len(pool.forwards), MAX_UNSENT - len(pool.unsent)))


def _is_slow(pool: Pool, now: float) -> bool:
    """Whether it has taken nothing for a while, although it has been offered something. It may be hanging."""
    if not pool.unsent:
        return False
    return now - max(pool.last_taken_at, pool.forwards[min(pool.unsent)].attempt.assigned_at) > SLOW_S


def may_take_more(pool: Pool, now: float) -> bool:
    backlog = sum(not each.holding for pending in pool.pending.values() for each in pending.values())
    return backlog < pool.terms.backlog and vacancies(pool, now) > 0


def overtake(state: State, pool: Pool, job: Job, shape: Shape) -> None:
    """Take lesser jobs out of the backlog. They go in again behind this one."""
    fits, ours = fit.fitting(state, shape)[pool.rows], state.books.payer(shape.demand)
    for key, pending in pool.pending.items() if job.id > 0 else ():
        other = state.shapes[key]
        theirs = state.books.payer(other.demand)
        if not (fits & fit.fitting(state, other)[pool.rows]).any():
            continue
        for attempt in [each.attempt for each in reversed(pending.values()) if _is_in_backlog(each)]:
            rival = state.jobs[attempt.job]
            is_lesser = outranks(state, job, shape, rival, other, theirs.group.is_borrowing(other.load))
            if is_lesser and not attempt.stop and (rival.id > 0 or ours.group is not theirs.group):
                stop(state, attempt, Stop.RECALL)


def _is_in_backlog(forward: Forward) -> bool:
    """One that was requeued is not taken out: its task may know its checkpoint by the native job's id."""
    return not forward.holding and not forward.was_requeued


def outranks(state: State, job: Job, shape: Shape, rival: Job, other: Shape, rival_borrows: bool) -> bool:
    """By priority or by allocation, which no share or age makes up for."""
    ours, theirs = state.books.payer(shape.demand), state.books.payer(other.demand)
    if rival.nice != job.nice or ours.priority != theirs.priority:
        return (not rival.nice, theirs.priority) < (not job.nice, ours.priority)
    if ours.member is theirs.member:
        return rival.priority < job.priority
    is_entitled = state.books.terms.rules.keeps_shares and not job.nice and ours.group.entitled(shape.load) > 0
    return rival_borrows and is_entitled and ours.group is not theirs.group


def betters(state: State, pool: Pool, job: Job, shape: Shape) -> list[Shape]:
    """Those that wait for the pool's backlog, and keep this job out of it."""
    borrows = not state.books.payer(shape.demand).group.entitled(shape.load)
    rivals = (each for each in pool.suitors.values() if each[1].reach.bits & shape.reach.bits)
    return [each[1] for each in rivals if outranks(state, *each, job, shape, borrows)]


def backlog_vacancies(pool: Pool, shape: Shape, now: float) -> int:
    """A pool earns a longer backlog by starting jobs."""
    earned = MIN_BACKLOG + int(_recent_starts(pool, now))
    waiting = {key: sum(not each.holding for each in pending.values()) for key, pending in pool.pending.items()}
    left = min(earned - waiting.get(shape.key, 0), pool.terms.backlog - sum(waiting.values()))
    return max(0, min(left, vacancies(pool, now)))


def patience_s(pool: Pool) -> float:
    """How long a job may stay pending, although there seems to be room, before we stop believing in that room."""
    return min(MAX_PATIENCE_S, max(MIN_PATIENCE_S, 3 * pool.prompt_wait_s))


def _recent_starts(pool: Pool, now: float) -> float:
    half_life_s = max(STARTS_HALF_LIFE_S, pool.backlog_wait_s or 0)
    return float(pool.recent_starts * 0.5 ** (max(0.0, now - pool.last_start_at) / half_life_s))


def landing_rows(state: State, shape: Shape, pool: Pool, holding: Holding) -> list[int]:
    """Where the pool may put a job: if it has room now, only in that queue and on nodes that rank as high."""
    rows = pool.rows[fit.fitting(state, shape)[pool.rows]]
    if not state.nodes.barred[rows].all():
        rows = rows[~state.nodes.barred[rows]]
    if not holding:
        return rows.tolist()  # type: ignore[no-any-return]
    worst = placement.rank_of(shape, np.array([row for row, _ in holding])).min()
    queue = state.nodes[holding[0][0]].kind.queue
    return [
        row for row in rows[placement.rank_of(shape, rows) >= worst].tolist() if state.nodes[row].kind.queue == queue
    ]


def send(state: State, pool: Pool, job: Job, shape: Shape, holding: Holding, now: float) -> None:
    (attempt,) = tasks.assign(state, job, shape, 1, pool.name, None, now)
    if shape.whole_node:  # Which nodes it gets is the pool's affair.
        attempt.nodes = msgspec.json.encode({"": dict(zip(RESOURCES[:3], shape.load, strict=False))}).decode()
    _expect(state, adopt(state, pool, attempt, now, Stage.UNSENT), holding, now)
    state.outbox.for_pool(pool.name).submit.append((attempt, landing_rows(state, shape, pool, holding)))


def restore(state: State, pool: Pool, attempt: Attempt, now: float) -> None:
    """The store does not say how far a submission came, so the pool may have it."""
    adopt(state, pool, attempt, now, Stage.SUBMITTED if attempt.started_at is None else Stage.RUNNING)


def adopt(state: State, pool: Pool, attempt: Attempt, now: float, stage: Stage) -> Forward:
    claim = tasks.claim_in(pool, state.shapes[attempt.shape], usage.load_of_attempt(state, attempt))
    forward = Forward(attempt, claim, stage)
    _enter(state, pool, forward, now)
    return forward


def _enter(state: State, pool: Pool, forward: Forward, now: float) -> None:
    attempt = forward.attempt
    pool.forwards[attempt.id] = forward
    state.books.set(forward.claim, 1, attempt.started_at is not None, now)
    if attempt.started_at is None:
        pool.pending.setdefault(attempt.shape, {})[attempt.id] = forward
        if attempt.native_id is None:
            pool.unsent.add(attempt.id)


def stop(state: State, attempt: Attempt, why: Stop) -> None:
    if not attempts.order_stop(attempt, why):
        return
    state.outbox.attempts[attempt.id] = attempt
    forward = state.pools[attempt.pool].forwards[attempt.id]
    if forward.stage is Stage.RUNNING:
        remove_native(state, forward)
    else:
        state.outbox.for_pool(attempt.pool).stop.append(attempt)


def remove_native(state: State, forward: Forward) -> None:
    attempt = forward.attempt
    if attempt.native_id is not None:
        state.outbox.for_pool(attempt.pool).remove.append(Removal(attempt, attempt.native_id, forward.is_id_current))


def is_to_be_withdrawn(forward: Forward) -> bool:
    if forward.stage is Stage.DROPPED:
        return True
    return forward.attempt.stop is not None and forward.stage in (*WITHOUT_GATE, *AT_GATE)


def reshape(state: State, attempt: Attempt, shape: Shape, now: float) -> None:
    """Let a pending job follow an edit: in place if the pool still fits it."""
    pool = state.pools[attempt.pool]
    rows, books = landing_rows(state, shape, pool, []), state.books
    forward = pool.forwards[attempt.id]
    payer, before = books.payer(shape.demand), forward.claim.demand
    is_charged_alike = payer is books.payer(before) and not payer.capped and not books.horizons
    if forward.stage is not Stage.SUBMITTED or not forward.is_id_current or not rows or not is_charged_alike:
        stop(state, attempt, Stop.RECALL)
        return
    _release(state, pool, forward, now)
    attempt.shape = shape.key
    forward.claim = tasks.claim_in(pool, shape, usage.load_of_attempt(state, attempt))
    _enter(state, pool, forward, now)
    state.outbox.attempts[attempt.id] = attempt
    state.outbox.for_pool(pool.name).update.append((attempt, rows))


def described(state: State, pool: Pool, classes: list[NodeClass], native_max_jobs: int | None) -> None:
    pool.native_max_jobs = native_max_jobs
    if classes != pool.classes:
        for forward in pool.forwards.values():
            _expect(state, forward, [], 0)
        placement.release_moves(state)
    inventory.set_classes(state, pool, classes)
    health.mark(state)


def surveyed(state: State, pool: Pool, free: Mapping[str, Amounts], now: float) -> None:
    """Start again from what the pool says is free, less what our pending jobs are about to take."""
    table = state.nodes
    pool.problem = None
    table.up[pool.rows] = False
    for name, amounts in free.items():
        for row in pool.rows_by_name.get(name, ()):
            table.up[row] = True
            for resource, column in table.free.items():
                column[row] = amounts.get(resource, table.total[resource][row])
    for other in state.pools.values():
        for forward in other.forwards.values():
            placement.hold(state, [each for each in forward.moving_to if table[each[0]].pool == pool.name])
    for key, pending in pool.pending.items():
        shape = state.shapes[key]
        rows = pool.rows[(fit.fitting(state, shape) & table.up)[pool.rows]]
        places = placement.holdings(state, shape, pool, rows[:0] if key in pool.stalled else rows)
        for forward in pending.values():
            forward.holding = []
            _expect(state, forward, [] if forward.was_requeued else next(places, []), now)


def slow_to_copy(pool: Pool, forward: Forward) -> None:
    """The delay is the job's own, and says nothing of the pool."""
    advance(forward, Event.SLOW_TO_COPY)
    pool.unsent.discard(forward.attempt.id)


def submission_begun(forward: Forward) -> None:
    advance(forward, Event.SUBMISSION_BEGUN)


def submitted(state: State, pool: Pool, forward: Forward, native_id: str, now: float) -> None:
    """The pool's answer. The job may have passed the gate already."""
    accepted(state, pool, forward.attempt, native_id, now)
    forward.is_id_current = True
    if forward.stage is Stage.SUBMITTING:
        advance(forward, Event.SUBMISSION_OVER)
        forward.expected_since = forward.expected_since and now
    elif forward.stage is Stage.RUNNING and forward.attempt.stop is Stop.CANCEL:
        remove_native(state, forward)


def submission_failed(state: State, pool: Pool, forward: Forward, user: str) -> None:
    """Or it was not tried. If the pool took the job all the same, the gate decides."""
    if forward.stage is Stage.SUBMITTING:
        advance(forward, Event.SUBMISSION_OVER)
    if user:  # If it cannot be withdrawn, it must not make the pool seem to hang for the others.
        pool.unsent.discard(forward.attempt.id)
    if forward.attempt.started_at is None:
        stop(state, forward.attempt, Stop.RECALL)


def accepted(state: State, pool: Pool, attempt: Attempt, native_id: str, now: float) -> None:
    if attempt.id in pool.unsent:
        pool.unsent.remove(attempt.id)
        pool.last_taken_at = now
    if attempt.native_id != native_id:
        attempt.native_id = native_id
        state.outbox.attempts[attempt.id] = attempt


def started(state: State, pool: Pool, attempt: Attempt, node: str, at: float, now: float) -> None:
    if attempt.started_at is not None:
        return
    forward, shape = pool.forwards[attempt.id], state.shapes[attempt.shape]
    advance(forward, Event.PASSED_GATE)
    for counts in (pool.false_starts, pool.user_setbacks):
        counts.pop(state.jobs[attempt.job].owner, None)
        counts.pop("", None)
    if forward.expected_since is not None:
        pool.prompt_wait_s += (now - forward.expected_since - pool.prompt_wait_s) / 4
    else:
        wait_s = now - attempt.assigned_at
        pool.backlog_wait_s = wait_s if pool.backlog_wait_s is None else (3 * pool.backlog_wait_s + wait_s) / 4
    pool.recent_starts, pool.last_start_at, pool.setbacks = _recent_starts(pool, now) + 1, now, 0
    pool.stalled.discard(shape.key)
    if pool.room_made_at:
        pool.room_made_at.pop(state.books.payer(shape.demand).member, None)
    _no_longer_pending(state, pool, forward)
    if node in pool.rows_by_name and fit.layout(shape.demand, pool).pieces == 1:
        row = pool.rows_by_name[node][0]
        _expect(state, forward, [(row, shape.need_on(state.nodes[row].kind))], now)
    attempt.node = node
    state.books.set(forward.claim, 1, 1, now)
    tasks.start(state, attempt, at)
    if attempt.stop is Stop.CANCEL:
        remove_native(state, forward)


def ended(state: State, pool: Pool, end: End, now: float) -> None:
    """`end` is what was concluded, as it stands now that the attempt's files are home."""
    forward = pool.forwards[end.attempt]
    attempt = _close(state, pool, forward, Event.RECORDED, now)
    job = tasks.finish(state, attempt, end, now)
    budget.spend(state, pool, attempt)
    native = forward.native
    if native is not None and native.state is NativeState.PENDING and attempt.outcome is Outcome.REQUEUED:
        _follow_requeue(state, pool, forward, now)
    elif native is not None and native.state in _MAY_STAY_QUEUED and end.outcome is not Outcome.EXITED:
        remove_native(state, forward)
    if attempt.node and not job.pilot:
        shape, is_quick = state.shapes[attempt.shape], (attempt.ended_at or now) - (attempt.started_at or now) < 60
        shape.quick_forwards = shape.quick_forwards + 1 if is_quick and not end.exit_code else 0
        health.note(state, health.record_of(state, pool.name, attempt.node), attempt)
        health.judge(state, (pool.name, attempt.node), now)
    tasks.changed(state, job, now)


def _follow_requeue(state: State, pool: Pool, earlier: Forward, now: float) -> None:
    """The native job runs the task's next attempt, under the same id, as it would without anyq."""
    may_run = budget.allows(state, pool, state.shapes[earlier.attempt.shape])
    attempt = tasks.assign_again(state, earlier.attempt, now) if may_run else None
    if attempt is None:
        remove_native(state, earlier)
        return
    attempt.native_id = earlier.attempt.native_id
    attempt.nodes = earlier.attempt.nodes
    forward = adopt(state, pool, attempt, now, Stage.UNSENT)
    forward.native = earlier.native
    forward.is_id_current = earlier.is_id_current
    forward.was_requeued = True
    state.outbox.for_pool(pool.name).submit.append((attempt, []))


def dropped(state: State, pool: Pool, forward: Forward, user: str, printed: str, folder: str, now: float) -> None:
    """The pool is done with a job that never passed the gate. `printed` is the end of its own output.

    Call `withdrawn` next. `user` is empty on a personal server.
    """
    attempt, native = forward.attempt, forward.native
    job = state.jobs[attempt.job]
    if native is None or attempt.stop is not None or (forward.was_requeued and native.exit_code == TURNED_AWAY):
        return
    has_vanished = native.state is NativeState.GONE and not printed
    if native.state is NativeState.CANCELLED or (has_vanished and job.pilot):
        attempts.order_stop(attempt, Stop.CANCEL)
        job.note = f"its job {native.id} was cancelled in pool {pool.name}"
        if job.pilot:  # Or another would take its place at once.
            set_back(pool, f"pilot {native.id} was cancelled in the pool", now, user)
    elif has_vanished:
        tasks.mark_held(job, attempt.position, attempt.position + 1)
        job.note = (
            f"its job {native.id} left pool {pool.name} before it started, and the pool keeps no record of why: "
            f"somebody deleted it, or its node does not share {folder}"
        )
    elif native.state is NativeState.ERROR and not job.pilot:
        tasks.mark_held(job, attempt.position, attempt.position + 1)
        job.note = f"pool {pool.name} will not start its job {native.id}: {native.reason or 'it gives no reason'}"
    else:
        cause = printed or native.reason or "no cause given"
        reason = f"a job ended before anyq's wrapper ran ({cause}); its nodes must share {folder}"
        pool.false_starts[user] = pool.false_starts.get(user, 0) + 1
        set_back(pool, reason, now, user)
        if pool.false_starts[user] >= MAX_FALSE_STARTS:
            refused(state, pool, state.shapes[attempt.shape], reason, now)


def withdrawn(state: State, pool: Pool, attempt: Attempt, now: float) -> None:
    """The attempt lost its gate to us, so it has not run and never will."""
    forward = pool.forwards[attempt.id]
    if forward.moving_to:
        state.moved.append((attempt.job, attempt.shape))
    if forward.native is None or forward.native.state in (*UNENDED, NativeState.LOST):
        remove_native(state, forward)
    _close(state, pool, forward, Event.WITHDRAWN, now)
    tasks.changed(state, tasks.give_back(state, attempt, now), now)


def refused(state: State, pool: Pool, shape: Shape, reason: str, now: float) -> None:
    """Keep the shape from this pool for a while. If that leaves it none, its jobs need a person."""
    shape.refused[pool.name] = (reason, now)
    fit.reconsider(state, shape)
    if fit.fitting(state, shape).any() or not all(each.is_described for each in state.pools.values()):
        return
    unsent = [each.attempt for each in pool.pending.get(shape.key, {}).values() if each.attempt.native_id is None]
    for attempt in unsent:
        tasks.mark_held(state.jobs[attempt.job], attempt.position, attempt.position + 1)
        stop(state, attempt, Stop.RECALL)
    jobs = [*shape.ready, *(attempt.job for attempt in unsent)]
    tasks.hold_shape(state, shape, jobs, f"pool {pool.name} refused it: {reason}", now)


def paused_until(pool: Pool, user: str) -> float:
    return max(pool.paused_until, pool.paused_users.get(user, (0, ""))[0])


def set_back(pool: Pool, reason: str, now: float, user: str = "") -> None:
    """Send nothing for a while, and for twice as long each time until a job starts.

    With `user`, only their jobs wait: one user's trouble must not pause the pool for the others.
    """
    if user:
        if now >= paused_until(pool, user):
            setbacks = pool.user_setbacks[user] = min(pool.user_setbacks.get(user, 0) + 1, 10)
            pool.paused_users[user] = (now + min(MAX_PAUSE_S, 2**setbacks), reason)
        return
    if now >= pool.paused_until:
        pool.paused_until = now + min(MAX_PAUSE_S, 2 * 2**pool.setbacks)
        pool.setbacks = min(pool.setbacks + 1, 10)
    pool.pause_reason = reason


def movable(state: State, pool: Pool, key: str, now: float) -> list[Forward]:
    """The shape's pending jobs that we do not expect the pool to start soon."""
    pending = pool.pending[key].values()
    for forward in pending:
        if forward.moving_to and now - forward.moving_since > MOVE_S:
            placement.release_move(state, forward)
    overdue_before = now - patience_s(pool)
    expected = (each.expected_since for each in pending if each.stage is not Stage.COPYING)
    if any(since is not None and since < overdue_before for since in expected):
        pool.stalled.add(key)
    is_slow = _is_slow(pool, now)
    for forward in pending:
        if key in pool.stalled or pool.problem is not None or (is_slow and forward.attempt.id in pool.unsent):
            _expect(state, forward, [], now)
    return [each for each in pending if _is_in_backlog(each) and each.attempt.stop is None]


def move(state: State, forward: Forward, holding: Holding, now: float) -> None:
    forward.moving_to, forward.moving_since = holding, now
    placement.hold(state, holding)
    stop(state, forward.attempt, Stop.RECALL)


def give_up(state: State, pool: Pool, attempt: Attempt, now: float) -> None:
    """Stop expecting anything of an attempt. If its native job turns up after all, it is cancelled."""
    forward = pool.forwards[attempt.id]
    remove_native(state, forward)
    _close(state, pool, forward, Event.GIVEN_UP, now)
    state.outbox.for_pool(pool.name).sweep = True


def _close(state: State, pool: Pool, forward: Forward, event: Event, now: float) -> Attempt:
    advance(forward, event)
    _release(state, pool, forward, now)
    return forward.attempt


def _release(state: State, pool: Pool, forward: Forward, now: float) -> None:
    del pool.forwards[forward.attempt.id]
    state.books.set(forward.claim, 0, 0, now)
    _no_longer_pending(state, pool, forward)
    _expect(state, forward, [], 0)


def _expect(state: State, forward: Forward, holding: Holding, now: float) -> None:
    placement.hold(state, forward.holding, -1)
    placement.hold(state, holding)
    forward.holding = holding
    forward.expected_since = (forward.expected_since or now) if holding else None


def _no_longer_pending(state: State, pool: Pool, forward: Forward) -> None:
    attempt = forward.attempt
    placement.release_move(state, forward)
    pool.unsent.discard(attempt.id)
    pending = pool.pending.get(attempt.shape, {})
    if pending.pop(attempt.id, None) and not pending:
        del pool.pending[attempt.shape]
