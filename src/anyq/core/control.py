"""What users, and recovery, do to jobs. A span is the positions from its first number up to its second."""

from collections.abc import Iterable, Mapping
from heapq import heappush

from anyq.core import attempts, forwarding, health, inventory, lanes, ranges, tasks, usage
from anyq.core.capacity import EVERY_ROW
from anyq.core.graph import Graph
from anyq.core.model import CREW, Attempt, End, Job, Outcome, Stop, TaskState
from anyq.core.ranges import Ranges
from anyq.core.state import UNKNOWN_RUN_S, State

Span = tuple[int, int]


def restore(state: State, jobs: Iterable[Job], unfinished: Iterable[Attempt], now: float) -> None:
    """Take up unfinished work. The shapes, pools and graphs must be there already."""
    for job in jobs:
        state.jobs[job.id] = job
        for parent, _ in job.after:
            state.dependents.setdefault(parent, set()).add(job.id)
        if job.begin_at is not None:
            heappush(state.sleepers, (job.begin_at, job.id))
        if job.pilot and job.pilot.pool in state.pools:
            state.pools[job.pilot.pool].pilots[job.id] = job
        tasks.offer(state, job)
    for attempt in unfinished:
        if attempts.read_stored_hold(attempt):
            tasks.mark_held(state.jobs[attempt.job], attempt.position, attempt.position + 1)
            state.outbox.jobs[attempt.job] = state.jobs[attempt.job]
        state.attempts[attempt.id] = state.attempts_of.setdefault(attempt.job, {})[attempt.id] = attempt
        if _is_forwarded(state, attempt):
            forwarding.restore(state, state.pools[attempt.pool], attempt, now)
        else:
            lanes.set_adrift(state, attempt, now)
        if not attempt.pool.endswith(CREW):
            usage.recall_running(state, attempt, now)


def submit(state: State, job: Job, parents: Mapping[int, Job], now: float, graph: Graph | None = None) -> None:
    """Number a new job and queue its tasks. `parents` has every job that it depends on."""
    counters = state.counters
    counters.job += 1
    job.id, job.serial = counters.job, counters.serial
    counters.serial += job.size
    for _, key in job.parts:
        if key not in state.waiting:
            state.shapes[key].run_s, state.shapes[key].longest_s = UNKNOWN_RUN_S, None
    if graph:
        state.graphs[job.id] = graph
    _enter(state, job, [] if graph else [0, job.size], parents, now)


def retry(state: State, job: Job, span: Span, failed: Ranges, parents: Mapping[int, Job], now: float) -> int:
    """Queue failed and cancelled tasks again, with their retries renewed."""
    again = failed + ranges.remove(job.cancelled, *span)
    if again:
        job.failed -= ranges.size(failed)
        job.note, job.touched_after = "", state.counters.attempt
        tasks.unmark_held(job, again)
        _enter(state, job, again, parents, now)
    return ranges.size(again)


def resume(state: State, graph: Graph, span: Span, parents: Mapping[int, Job], now: float) -> int:
    """What `retry` is to other jobs: a DAG's failed and cancelled nodes start afresh, and the rest follow."""
    job, count = graph.job, graph.resume(span)
    if count:
        state.graphs[job.id] = graph
        job.note, job.touched_after = "", state.counters.attempt
        tasks.unmark_held(job, graph.flow.blocked)
        _enter(state, job, [], parents, now)
    return count


def _enter(state: State, job: Job, positions: Ranges, parents: Mapping[int, Job], now: float) -> None:
    state.jobs[job.id] = job
    tasks.put(job, TaskState.HELD if job.on_hold else TaskState.QUEUED, positions)
    if job.flow:
        tasks.advance(state, job)
    for key in job.queued:
        inventory.forget_refusals(state, state.shapes[key])
    if job.begin_at is not None:
        heappush(state.sleepers, (job.begin_at, job.id))
    for parent in dict(job.after):
        tasks.follow(state, job, parents[parent])
    tasks.changed(state, job, now)


def cancel(state: State, job: Job, span: Span, now: float) -> int:
    idle = tasks.take_idle(job, *span)
    tasks.put(job, TaskState.CANCELLED, idle)
    chosen = _attempts_in(state, job, span)
    for attempt in chosen:
        job.requeued.discard(attempt.id)
        _stop(state, attempt, Stop.CANCEL)
    state.nodes.stirred = EVERY_ROW  # Room may have been held for them.
    if idle or chosen:
        job.note, job.touched_after = "", state.counters.attempt
        tasks.changed(state, job, now)
    return ranges.size(idle) + len(chosen)


def requeue(state: State, job: Job, span: Span, now: float) -> int:
    """End running tasks, and queue them again however they end."""
    running = [each for each in _attempts_in(state, job, span) if each.started_at is not None]
    chosen = [each for each in running if each.stop is not Stop.CANCEL or each.id in job.requeued]
    for attempt in chosen:
        job.requeued = job.requeued or set()
        job.requeued.add(attempt.id)
        _stop(state, attempt, Stop.CANCEL)
    if chosen:
        tasks.changed(state, job, now)
    return len(chosen)


def abort(state: State, now: float) -> None:
    """Stop the tasks of the DAGs that one of their nodes has aborted."""
    for job in list(state.aborted.values()):
        for span in state.graphs[job.id].all_but_final():
            cancel(state, job, span, now)
    state.aborted.clear()


def hold(state: State, job: Job, span: Span, now: float, note: str = "") -> int:
    """Keep tasks from starting. Those that are running go on, and are held if they are to run again.

    Return how many of those that wait were not held before.
    """
    if job.is_finished:
        return 0
    held_before = _held_count(state, job, span)
    if span == (0, job.size):
        job.on_hold = True
    else:
        tasks.mark_held(job, *span)
    tasks.put(job, TaskState.HELD, tasks.unqueue(job, *span))
    for attempt in _attempts_in(state, job, span):
        if attempt.started_at is None:
            _stop(state, attempt, Stop.RECALL)
    job.note, state.nodes.stirred = note or job.note, EVERY_ROW
    tasks.changed(state, job, now)
    return _held_count(state, job, span) - held_before


def postpone(state: State, job: Job, until: float, now: float, note: str) -> None:
    """Start none of its tasks before `until`, and take back those that are assigned, so that other jobs go first."""
    job.begin_at = until
    heappush(state.sleepers, (until, job.id))
    for attempt in _attempts_in(state, job, (0, job.size)):
        if attempt.started_at is None and attempt.stop is None:
            _stop(state, attempt, Stop.RECALL)
    if not job.held:
        job.note = note
    state.nodes.stirred = EVERY_ROW  # Room may have been held for them.
    tasks.changed(state, job, now)


def release(state: State, job: Job, span: Span, now: float) -> int:
    if job.is_finished:
        return 0
    count = _held_count(state, job, span)
    tasks.unmark_held(job, [*span])
    held = ranges.remove(job.held, *span)
    if job.flow:
        ranges.remove(job.flow.kept, *span)
    if not job.held:
        job.note = ""
    _enter(state, job, held, {parent: state.jobs[parent] for parent, _ in job.after}, now)
    return count


def held_tasks(state: State, job: Job, span: Span) -> Ranges:
    """With those that are being taken back for a hold, and a DAG's whose turn has not come."""
    returning = [
        attempt.position
        for attempt in _attempts_in(state, job, span)
        if attempt.started_at is None
        and attempt.stop is not Stop.CANCEL
        and job.waiting_state(attempt.position) is TaskState.HELD
    ]
    return ranges.within(ranges.union([job.held, job.held_blocked(), ranges.of(returning)]), *span)


def _held_count(state: State, job: Job, span: Span) -> int:
    return ranges.size(held_tasks(state, job, span))


def edit(state: State, job: Job, parts: list[tuple[int, str]], now: float) -> None:
    """Give tasks that have not started their new shapes, which must have verdicts. Other fields are already set."""
    state.jobs[job.id] = job
    job.revision += 1
    state.nodes.stirred = EVERY_ROW
    queued = tasks.unqueue(job, 0, job.size)
    job.parts, job.grown = parts, {}
    tasks.put(job, TaskState.QUEUED, queued)
    for attempt in _attempts_in(state, job, (0, job.size)):
        if attempt.started_at is None and attempt.stop is None:
            shape = state.shapes[parts[job.part_at(attempt.position)][1]]
            if not _is_forwarded(state, attempt) or job.active > (job.throttle or job.size):
                _stop(state, attempt, Stop.RECALL)
            elif shape.key != attempt.shape:
                forwarding.reshape(state, attempt, shape, now)
    tasks.changed(state, job, now)


def is_in_contact(state: State, attempt: Attempt) -> bool:
    if _is_forwarded(state, attempt):
        pool = state.pools[attempt.pool]  # The gate of one on this host is within reach, whatever the pool does.
        forward = pool.forwards.get(attempt.id)  # Views also ask about attempts that have just ended.
        if forward is not None and (forward.is_silent or state.jobs[attempt.job].owner in pool.silent_users):
            return False
        return pool.problem is None or (attempt.started_at is None and not pool.terms.is_away)
    return lanes.is_in_contact(state, attempt)


def give_up(state: State, job: Job, span: Span, now: float) -> int:
    """On a person's word, count attempts that are out of contact as lost. What they report later is ignored."""
    chosen = [each for each in _attempts_in(state, job, span) if not is_in_contact(state, each)]
    for attempt in chosen:
        if _is_forwarded(state, attempt):
            forwarding.give_up(state, state.pools[attempt.pool], attempt, now)
        else:
            lanes.abandon(state, attempt, now)
        if attempt.started_at is None:
            tasks.give_back(state, attempt, now)
        else:
            tasks.finish(state, attempt, End(attempt.id, Outcome.LOST, detail="given up by its owner"), now)
    if chosen:
        tasks.changed(state, job, now)
    return len(chosen)


def committed(state: State, jobs: Iterable[Job]) -> None:
    """Let go of finished jobs, now that the store has them."""
    finished = {job.id for job in jobs if job.is_finished and job.id not in state.outbox.jobs}
    for number in finished:
        state.jobs.pop(number, None)
        state.graphs.pop(number, None)
    if finished:
        health.forget(state, finished)


def _attempts_in(state: State, job: Job, span: Span) -> list[Attempt]:
    return [each for each in state.attempts_of.get(job.id, {}).values() if span[0] <= each.position < span[1]]


def _is_forwarded(state: State, attempt: Attempt) -> bool:
    return attempt.pool in state.pools and state.pools[attempt.pool].terms.forwards


def _stop(state: State, attempt: Attempt, why: Stop) -> None:
    (forwarding.stop if _is_forwarded(state, attempt) else lanes.stop)(state, attempt, why)
