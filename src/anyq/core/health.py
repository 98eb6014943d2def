"""Hosts that fail every task quickly.

A run of quick failures proves nothing, since the job may be broken. It only makes the host a suspect, which gets no
more work while other hosts show how the same jobs do there. If they succeed, the host is quarantined and its failures
are undone; if they fail too, or there is no other host to ask, it goes on.
"""

from functools import lru_cache

from anyq.core import attempts, tasks
from anyq.core.capacity import EVERY_ROW, Node
from anyq.core.model import Attempt, Outcome, TaskState, host_name, public_name
from anyq.core.state import Record, State
from anyq.units import counted

QUICK_S = 30
STREAK = 8
MAX_STREAK = 10_000
WITNESSES = 3
QUARANTINED = "its node was quarantined"
QUARANTINE_S = 3600
UNDECIDED = float("inf")


@lru_cache(maxsize=100_000)
def key_of(pool: str, node: str) -> tuple[str, str]:
    return public_name(pool), host_name(node).rpartition("@")[2]


def record_of(state: State, pool: str, node: str) -> Record:
    key = key_of(pool, node)
    return state.hosts.get(key) or state.hosts.setdefault(key, Record())


def note(state: State, record: Record, attempt: Attempt) -> None:
    if attempt.job not in record.done and attempt.job not in record.failed:
        state.records_of.setdefault(attempt.job, {})[id(record)] = record
    if attempt.result is TaskState.DONE:
        record.done[attempt.job] = record.done.get(attempt.job, 0) + 1
        if record.streak:
            record.streak, record.judged = [], 0
    elif attempt.outcome in (Outcome.EXITED, Outcome.BROKEN) and attempt.result is not TaskState.CANCELLED:
        record.failed[attempt.job] = record.failed.get(attempt.job, 0) + 1
        if (attempt.ended_at or 0) - (attempt.started_at or 0) > QUICK_S:
            record.streak, record.judged = [], 0
        elif len(record.streak) < MAX_STREAK:
            record.streak.append(attempt)


def judge(state: State, node: tuple[str, str], now: float) -> None:
    """After results from `node`, which may accuse it or bear witness on others."""
    key, record = key_of(*node), record_of(state, *node)
    if len(record.streak) >= record.judged + STREAK and key not in state.suspects and len(state.hosts) > 1:
        # If it has done a job's tasks before, it may just have reached the broken ones: only later results count.
        jobs = {attempt.job for attempt in record.streak}
        record.baseline = {job: _elsewhere(state, record, job) if job in record.done else (0, 0) for job in jobs}
        record.barred_until, record.reason = UNDECIDED, "its tasks keep failing; other nodes are being watched"
        state.suspects[key] = record
        mark(state)
    review(state, now)


def review(state: State, now: float) -> None:
    for key, record in list(state.suspects.items()):
        if record.barred_until == UNDECIDED:
            _weigh(state, key, record, now)
        elif record.streak:
            _undo_failures(state, record, now)
        if record.barred_until <= now:
            record.judged = len(record.streak)
            del state.suspects[key]
            mark(state)


def _weigh(state: State, key: tuple[str, str], record: Record, now: float) -> None:
    done = failed = 0
    for job, (done_before, failed_before) in record.baseline.items():
        done_now, failed_now = _elsewhere(state, record, job)
        done, failed = done + done_now - done_before, failed + failed_now - failed_before
    running = (attempt for job in record.baseline for attempt in state.attempts_of.get(job, {}).values())
    if not record.streak or 4 * failed > done:
        record.barred_until, record.streak = now, []
    elif done >= WITNESSES:
        record.barred_until = now + QUARANTINE_S
        record.reason = _public_reason(record.streak)
        _undo_failures(state, record, now)
    elif not any(each.node and key_of(each.pool, each.node) != key for each in running):
        record.barred_until = now


def _public_reason(streak: list[Attempt]) -> str:
    """Every user sees it, so it quotes no attempt's `detail`, which may have its owner's paths."""
    last = streak[-1]
    ending = f"had status {last.exit_code}" if last.outcome is Outcome.EXITED else "could not be run"
    tasks_failed = counted(len(streak), "task")
    return f"it failed {tasks_failed} in a row, of jobs that work elsewhere (the last, of job {last.job}, {ending})"


def _elsewhere(state: State, suspect: Record, job: int) -> tuple[int, int]:
    others = [record for record in state.hosts.values() if record is not suspect]
    return sum(each.done.get(job, 0) for each in others), sum(each.failed.get(job, 0) for each in others)


def _undo_failures(state: State, record: Record, now: float) -> None:
    streak, record.streak = record.streak, []
    for attempt in streak:
        job = state.jobs.get(attempt.job)
        if job is None or not job.rerunnable:
            continue
        has_failed = attempt.result is TaskState.FAILED and attempt.id > job.touched_after
        if has_failed and (not job.flow or state.graphs[job.id].pardon(attempt.position)):
            attempt.result = job.waiting_state(attempt.position)
            job.failed -= 1
            tasks.put(job, attempt.result, [attempt.position, attempt.position + 1])
        elif job.failures.get(attempt.position):
            job.failures[attempt.position] -= 1
        attempts.revise_as_lost(attempt, f"{QUARANTINED}: {attempt.detail}" if attempt.detail else QUARANTINED)
        state.outbox.attempts[attempt.id] = attempt
        tasks.changed(state, job, now)


def mark(state: State) -> None:
    """Bar the rows of the suspects and of the hosts that are drained by hand, and no others."""
    table, hosts = state.nodes, state.closed.union(state.suspects)
    if hosts or table.barred.any():
        table.barred[:] = [node is not None and key_of(node.pool, node.name) in hosts for node in table.nodes]
        table.stirred = EVERY_ROW


def mark_row(state: State, node: Node) -> None:
    """For a node that has just come."""
    key = key_of(node.pool, node.name)
    state.nodes.barred[node.row] = key in state.closed or key in state.suspects


def forget(state: State, jobs: set[int]) -> None:
    for job in jobs:
        for record in state.records_of.pop(job, {}).values():
            record.done.pop(job, None)
            if record.failed.pop(job, None) and record.streak:
                record.streak = [attempt for attempt in record.streak if attempt.job != job]
                record.judged = min(record.judged, len(record.streak))
