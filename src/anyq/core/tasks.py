"""The life of a task: queued, assigned, running, and then done, failed, cancelled, held or queued again."""

import math
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Any

from msgspec.structs import replace

from anyq.core import attempts, forecast, ranges, usage
from anyq.core.accounts import IN_A_PILOT, Claim, Load
from anyq.core.model import CREW, Attempt, End, Job, Outcome, Stop, TaskState
from anyq.core.ranges import Ranges
from anyq.core.state import Pool, Shape, State, Verdict
from anyq.limits import MAX_AMOUNT
from anyq.spec import Condition

MIN_TELLING_S = 60  # A task that was cut off sooner says nothing about how long its kind takes.
RAN_ITS_COURSE = (Outcome.EXITED, Outcome.TIMED_OUT)
MAX_LOSSES = 20  # A task that takes its node down with it must not do so for ever.


def put(job: Job, where: TaskState, positions: Ranges) -> None:
    """Give tasks that are in no set, and in no attempt, their place."""
    for start, stop in ranges.spans(positions):
        if where is not TaskState.QUEUED:
            ranges.add(job.held if where is TaskState.HELD else job.cancelled, start, stop)
            continue
        part = job.part_at(start)
        while start < stop:
            part_stop, shape = job.parts[part]
            ranges.add(job.queued.setdefault(shape, []), start, min(stop, part_stop))
            start, part = part_stop, part + 1
    if job.grown and where is TaskState.QUEUED:
        for position, shape in job.grown.items():
            if unqueue(job, position, position + 1):
                ranges.add(job.queued.setdefault(shape, []), position, position + 1)


def unqueue(job: Job, start: int, stop: int) -> Ranges:
    removed = sorted(span for each in job.queued.values() for span in ranges.spans(ranges.remove(each, start, stop)))
    job.queued = {shape: left for shape, left in job.queued.items() if left}
    return [edge for span in removed for edge in span]


def startable(job: Job, shape: Shape, at_most: int) -> int:
    """How many of the job's tasks of this shape may be assigned now."""
    queued = job.queued.get(shape.key)
    if not queued or job.after or job.begin_at is not None:
        return 0
    if job.throttle is not None:
        at_most = max(0, min(at_most, job.throttle - job.active))
    if queued[1] - queued[0] >= at_most:
        return at_most
    return min(at_most, ranges.size(queued[: 2 * at_most]))


def waiting_count(state: State, shape: Shape, at_most: int, like: Job | None = None) -> int:
    """How many tasks of this shape could start now: of all jobs, or of those with as much right as `like`."""
    count = 0
    for number in shape.ready:
        if count >= at_most:
            break
        job = state.jobs.get(number)
        if job and (like is None or (job.priority >= like.priority and (like.displaced or not job.displaced))):
            count += startable(job, shape, at_most - count)
    return count


def offer(state: State, job: Job) -> None:
    """Put the job in line for each shape that it has tasks of."""
    order = job.order
    for key in job.queued:
        shape = state.shapes[key]
        if shape.ready.get(job.id) != order and startable(job, shape, 1):
            shape.ready[job.id] = order
            heappush(shape.line, order)
            if key not in state.waiting and shape.verdict and shape.verdict.amendment != state.nodes.amendment:
                _doubt_verdict(state, shape, shape.verdict)
            state.waiting[key] = state.arrivals[key] = shape
            if not shape.verdict or shape.verdict.expires_at or shape.verdict.version != state.nodes.version:
                state.rematch_at = 0


def _doubt_verdict(state: State, shape: Shape, verdict: Verdict) -> None:
    """Only waiting shapes follow the nodes' attributes, so this one's may be days old. It fits nowhere for now."""
    shape.verdict, shape.reach_version = replace(verdict, version=-1), -1


def first_in_line(state: State, shape: Shape) -> Job | None:
    while shape.line:
        order = shape.line[0]
        job = state.jobs.get(order[-1])
        if job is not None and job.order == order and startable(job, shape, 1):
            return job
        heappop(shape.line)
        if shape.ready.get(order[-1]) == order:
            del shape.ready[order[-1]]
    state.waiting.pop(shape.key, None)
    leave_arena(shape)
    return None


def leave_arena(shape: Shape) -> None:
    if shape.arena is not None:
        widths, width = shape.arena.widths, shape.least_need["cpus"]
        widths[width] -= 1
        if not widths[width]:
            del widths[width]
        shape.arena = shape.turn = None


def claim_in(pool: Pool, shape: Shape, load: Load) -> Claim:
    return Claim(shape.demand, IN_A_PILOT if pool.is_crew else load, pool.keeps_guarantees, not pool.terms.forwards)


def assign(state: State, job: Job, shape: Shape, count: int, pool: str, node: str | None, now: float) -> list[Attempt]:
    """Give the first `count` queued tasks of the shape an attempt each."""
    return _open(state, job, shape.key, ranges.take(job.queued[shape.key], count), pool, node, now)


def assign_again(state: State, earlier: Attempt, now: float) -> Attempt | None:
    """Give a task that has just been queued again its next attempt, in the same pool. None if it has changed."""
    job, position = state.jobs[earlier.job], earlier.position
    if not ranges.remove(job.queued.get(earlier.shape, []), position, position + 1):
        return None
    return _open(state, job, earlier.shape, [position], earlier.pool, None, now)[0]


def _open(
    state: State, job: Job, key: str, positions: Iterable[int], pool: str, node: str | None, now: float
) -> list[Attempt]:
    number, outbox = state.counters.attempt, state.outbox
    opened, of_job = {}, state.attempts_of.get(job.id) or state.attempts_of.setdefault(job.id, {})
    for position in positions:
        number += 1
        opened[number] = Attempt(number, job.id, position, key, pool, node, now)
    if not job.queued[key]:
        del job.queued[key]
    state.counters.attempt = number
    job.active += len(opened)
    if job.displaced:
        job.displaced = max(0, job.displaced - len(opened))
    state.attempts |= opened
    of_job |= opened
    if node is not None:
        state.attempts_on.setdefault((pool, node), {}).update(opened)
    outbox.attempts |= opened
    outbox.jobs[job.id] = job
    return list(opened.values())


def start(state: State, attempt: Attempt, at: float) -> None:
    job = state.jobs[attempt.job]
    attempts.start(attempt, at)
    job.running += 1
    state.outbox.attempts[attempt.id] = attempt
    state.outbox.jobs[job.id] = job
    if job.started_at is None:
        job.started_at = at
        if job.id in state.dependents:
            changed(state, job, at)


def finish(state: State, attempt: Attempt, end: End, now: float) -> Job:
    """Record how an attempt ended, and decide what becomes of its task. The caller tells `changed`."""
    ended_at = end.ended_at or state.uncharged.get(attempt.id, now)
    if attempt.started_at is None:
        start(state, attempt, end.started_at or ended_at)
    if attempt.suspended_at is not None:
        resume(state, attempt, ended_at)
    if end.outcome is Outcome.LOST and attempt.job > 0:  # Its loss may have been noticed days later.
        limit_s = state.shapes[attempt.shape].demand.request.get("time_s", math.inf)
        ended_at = min(ended_at, (attempt.started_at or ended_at) + attempt.suspended_s + limit_s)
    attempts.end(attempt, end, ended_at)
    job = _close(state, attempt, now)
    job.running -= 1
    if end.file_notes:
        attempt.file_notes = end.file_notes
        job.with_file_notes += 1
    attempt.detail = attempt.detail or end.detail if end.outcome is Outcome.EVICTED else end.detail
    state.outbox.attempts[attempt.id] = attempt
    shape, run_s = state.shapes[attempt.shape], attempt.ran_s(now)
    if not attempt.pool.endswith(CREW):
        usage.record_attempt(state, state.outbox.used, attempt, now)
    if end.outcome in RAN_ITS_COURSE and job.id > 0:
        forecast.learn(state, shape, run_s)
    elif end.outcome is Outcome.EVICTED and attempt.pool in state.pools:
        ledger = state.ledger(state.pools[attempt.pool])
        ledger.preemptions += 1
        ledger.preempted_core_s += run_s * usage.load_of_attempt(state, attempt)[0]
    is_done = end.exit_code == 0 and end.outcome is Outcome.EXITED
    if run_s > (shape.longest_s or (-1 if is_done else MIN_TELLING_S)):
        shape.longest_s = run_s
    graph = state.graphs[job.id] if job.flow else None
    if attempt.id in job.requeued:
        job.requeued.remove(attempt.id)
        attempt.detail, result = "it was requeued", job.waiting_state(attempt.position)
        put(job, result, [attempt.position, attempt.position + 1])
    elif is_done:
        result = TaskState.DONE
        job.done += 1
    else:
        result = _after_mishap(job, attempt, graph.retries_at(attempt.position) if graph else job.retries)
        if result is TaskState.FAILED:
            job.failed += 1
        else:
            _grow(state, job, attempt)
            put(job, result, [attempt.position, attempt.position + 1])
    attempt.result = result
    if result is not TaskState.DONE:
        job.has_failed_attempt = True
    if graph and result in (TaskState.DONE, TaskState.FAILED):
        graph.ended(attempt)
    if (job.failures or job.losses) and result not in (TaskState.QUEUED, TaskState.HELD):
        job.failures.pop(attempt.position, None)
        job.losses.pop(attempt.position, None)
        job.grown.pop(attempt.position, None)
    return job


def suspend(state: State, attempt: Attempt, at: float) -> None:
    attempts.suspend(attempt, at)
    _count_suspended(state, attempt, 1)


def resume(state: State, attempt: Attempt, at: float) -> None:
    attempts.resume(attempt, at)
    _count_suspended(state, attempt, -1)


def _count_suspended(state: State, attempt: Attempt, more: int) -> None:
    job = state.outbox.jobs[attempt.job] = state.jobs[attempt.job]
    job.suspended += more
    state.outbox.attempts[attempt.id] = attempt


def _grow(state: State, job: Job, attempt: Attempt) -> None:
    """Give the next attempt more of what this one ran out of, if the job asks for that."""
    demand = state.shapes[attempt.shape].demand
    request: dict[str, Any] = dict(demand.request)
    lacked = {Outcome.OUT_OF_MEMORY: ["memory_mib"], Outcome.TIMED_OUT: ["time_s", "cpu_time_s"]}
    if demand.growth and (names := request.keys() & lacked.get(attempt.outcome or Outcome.LOST, [])):
        request |= {name: min(MAX_AMOUNT, math.ceil(request[name] * demand.growth)) for name in names}
        job.grown = job.grown or {}
        job.grown[attempt.position] = state.derived_shape(replace(demand, request=request)).key


def _after_mishap(job: Job, attempt: Attempt, retries: int) -> TaskState:
    position = attempt.position
    if attempt.stop is Stop.CANCEL or attempt.outcome is Outcome.CANCELLED:
        return TaskState.CANCELLED
    if job.pilot:
        return TaskState.FAILED
    if attempt.outcome is Outcome.HELD:
        job.note = attempt.detail or ""
        return TaskState.HELD
    if attempt.outcome is Outcome.REQUEUED:
        if not job.rerunnable:
            job.note = "a task was requeued in its pool, and the job forbids reruns"
            return TaskState.HELD
    elif attempt.outcome is Outcome.EVICTED:
        job.displaced += 1
        if not job.rerunnable:
            job.note = f"a task was evicted ({attempt.detail}), and the job forbids reruns"
            return TaskState.HELD
    elif attempt.outcome is Outcome.LOST:
        job.losses = job.losses or {}
        job.losses[position] = job.losses.get(position, 0) + 1
        if not job.rerunnable:
            job.note = f"a task was lost ({attempt.detail}), and the job forbids reruns"
            return TaskState.HELD
        if job.losses[position] >= MAX_LOSSES:
            job.note = f"a task was lost {job.losses.pop(position)} times (last: {attempt.detail})"
            return TaskState.HELD
    else:
        job.failures = job.failures or {}
        job.failures[position] = job.failures.get(position, 0) + 1
        if job.failures[position] > retries:
            return TaskState.FAILED
    return job.waiting_state(position)


def give_back(state: State, attempt: Attempt, now: float) -> Job:
    """Undo an attempt that is known never to have started, and never to start. The caller tells `changed`."""
    attempts.require(attempt, attempts.Event.RETURNED)
    job = _close(state, attempt, now)
    if attempt.started_at is not None:
        job.running -= 1
    state.outbox.attempts.pop(attempt.id, None)
    state.outbox.dropped.append(attempt.id)
    where = job.waiting_state(attempt.position)
    if attempt.id in job.requeued:
        job.requeued.remove(attempt.id)
    elif attempt.stop is Stop.CANCEL:
        where = TaskState.CANCELLED
    put(job, where, [attempt.position, attempt.position + 1])
    return job


def mark_held(job: Job, start: int, stop: int) -> None:
    """From now on these tasks are held whenever they would be queued, however their attempts end."""
    job.to_hold = job.to_hold or []
    ranges.add(job.to_hold, start, stop)


def unmark_held(job: Job, positions: Ranges) -> None:
    marked = [0, job.size] if job.on_hold else job.to_hold or []
    job.on_hold = False
    job.to_hold = ranges.without(marked, ranges.union([positions])) or None


def hosts_of(attempt: Attempt) -> Iterable[str]:
    return attempt.holding() if attempt.nodes else (attempt.node or "",)


def _close(state: State, attempt: Attempt, now: float) -> Job:
    if state.uncharged:
        state.uncharged.pop(attempt.id, None)
    if attempt.id in state.adrift:
        state.books.set(state.adrift.pop(attempt.id), 0, 0, now)
    for name in hosts_of(attempt):
        key = (attempt.pool, name)
        if (hosted := state.attempts_on.get(key)) and hosted.pop(attempt.id, None) and not hosted:
            del state.attempts_on[key]
        if attempt.nodes and (peer := state.agents.get(key)) and attempt.id in peer.guests:
            state.nodes.charge([peer.node.row], peer.guests.pop(attempt.id)[1], -1)
    job = state.jobs[attempt.job]
    job.active -= 1
    del state.attempts[attempt.id]
    if job.active:
        del state.attempts_of[job.id][attempt.id]
    else:
        del state.attempts_of[job.id]
    return job


def hold_shape(state: State, shape: Shape, jobs: Iterable[int], note: str, now: float) -> None:
    """Hold these jobs' queued tasks of one shape."""
    for job in [state.jobs[number] for number in sorted(set(jobs)) if number in state.jobs]:
        if not job.is_finished:
            job.note = note
            put(job, TaskState.HELD, job.queued.pop(shape.key, []))
            changed(state, job, now)


def advance(state: State, job: Job) -> None:
    """Queue the tasks of a DAG whose turn has come."""
    graph = state.graphs[job.id]
    graph.advance()
    for span in graph.due:
        kept = ranges.remove(graph.flow.kept, *span)
        if job.on_hold:
            kept = [*span]
        elif job.to_hold:
            kept = ranges.union([kept, ranges.within(job.to_hold, *span)])
        put(job, TaskState.HELD, kept)
        put(job, TaskState.QUEUED, ranges.without([*span], kept))
    graph.due.clear()
    if graph.flow.aborted_by is not None and not graph.is_stopped:
        graph.is_stopped, state.aborted[job.id] = True, job


def take_idle(job: Job, start: int, stop: int) -> Ranges:
    """Take out the tasks that wait, for whatever reason."""
    blocked = ranges.remove(job.flow.blocked, start, stop) if job.flow and not job.is_finished else []
    return blocked + unqueue(job, start, stop) + ranges.remove(job.held, start, stop)


def changed(state: State, job: Job, now: float) -> None:
    """Draw the consequences of a change to a job, for it and for all that depend on it."""
    todo = [job]
    while todo:
        job = todo.pop()
        state.outbox.jobs[job.id] = job
        if job.flow:
            advance(state, job)
        job.ended_at = (job.ended_at or now) if job.is_finished else None
        offer(state, job)
        if job.id in state.dependents and (job.ended_at is not None or job.started_at is not None):
            for dependent in [state.jobs.get(each) for each in sorted(state.dependents.pop(job.id))]:
                if dependent is not None and follow(state, dependent, job):
                    todo.append(dependent)


def follow(state: State, job: Job, parent: Job) -> bool:
    """Bring the job's dependencies on `parent` up to date, and say whether the job has changed."""
    if job.is_finished:
        return False
    verdicts = {until: _is_met(until, parent) for each, until in job.after if each == parent.id}
    if False in verdicts.values():
        job.note = f"it depends on job {parent.id}, which ended as {parent.state}"
        put(job, TaskState.CANCELLED, take_idle(job, 0, job.size))
        return True
    if None in verdicts.values():
        state.dependents.setdefault(parent.id, set()).add(job.id)
    if True not in verdicts.values():
        return False
    job.after = [(each, until) for each, until in job.after if each != parent.id or not verdicts[until]]
    return True


def _is_met(until: Condition, parent: Job) -> bool | None:
    """None while it is too early to say."""
    if until == "started" and parent.started_at is not None:
        return True
    if not parent.is_finished:
        return None
    return until in ("ended", "started") or (parent.state is TaskState.DONE) == (until == "done")
