"""Sees one task to its end, and leaves none of its processes behind.

A supervising process runs one task at a time and adopts its orphans, so all its descendants are that task's.
"""

from __future__ import annotations

import math
import os
import signal
import time
from typing import Any, Callable

from anyq.agent import hostfile, processes, stepping, streams
from anyq.agent.child import CANCEL, ENDINGS, EXITS, Child, Interrupted
from anyq.agent.gauge import FIRST_SAMPLE_S, LONGEST_SLEEP_S, Gauge
from anyq.agent.launcher import CannotStart, Launcher
from anyq.agent.preemption import ORDERS, Preemption
from anyq.agent.recipe import Json, Task
from anyq.agent.shortage import Shortage

End = list[Any]  # The fields of anyq.core.model.End.

INTERRUPTED = "it was interrupted from outside"
GRACE_S = 10.0  # Between SIGTERM and SIGKILL.
LINGER_S = 1.0  # For helpers such as `tee` to finish after the first process has.
KILL_PATIENCE_S = 5.0  # With processes that outlast SIGKILL.
SHORTAGE_PATIENCE_S = 600  # Of a task that has its node already.
_PASSED_ON = {signal.SIGUSR1, signal.SIGUSR2}
_FROM_OUTSIDE = {*ENDINGS, signal.SIGCONT}  # Slurm sends SIGCONT to all of a job before it sends SIGTERM.
_LATE_SIGNAL_S = 0.5
_CONTAINER_POLL_S = 0.25
WATCHED = {signal.SIGCHLD, CANCEL, stepping.SIGNAL, *ORDERS, *ENDINGS, *_PASSED_ON}
EVICTED = ("evicted", "it was preempted")
OUT_OF_MEMORY = "out of memory"
_UNLIMITED = Gauge()
_heard: set[int] = set()  # The signals from outside that this process has taken.


def prepare() -> None:
    """Call once in a process that will supervise."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {*WATCHED, signal.SIGCONT, signal.SIGPIPE, signal.SIGXFSZ})
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    processes.adopt_orphans()
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    os.close(null)


def was_signalled(wait_s: float = 0) -> bool:
    """Whether a signal by which pools end, warn or resume a job has reached this process, or does within `wait_s`."""
    return bool(_heard) or signal.sigtimedwait(_FROM_OUTSIDE | _PASSED_ON, wait_s) is not None


def run(launcher: Launcher, task: Task, gpus: str | None, spawned: Callable[[Child], None]) -> End:
    """For a task that cannot be handed back, and so waits here while there is a shortage."""
    started_at = time.time()
    give_up_at = time.monotonic() + SHORTAGE_PATIENCE_S
    while True:
        try:
            return try_to_run(launcher, task, gpus, spawned, Preemption(), _UNLIMITED)
        except Shortage as shortage:
            if signal.sigtimedwait(ENDINGS, 1) or time.monotonic() > give_up_at:
                detail = _printable(f"it could not start: {shortage}")
                return [task.attempt, "lost", started_at, time.time(), None, None, detail, None, None]


def try_to_run(
    launcher: Launcher,
    task: Task,
    gpus: str | None,
    spawned: Callable[[Child], None],
    preemption: Preemption,
    gauge: Gauge,
) -> End:
    """Raises Shortage."""
    started_at = time.time()
    notes = None
    try:
        pid = launcher.start(task, gpus)
    except CannotStart as error:
        end: End = [task.attempt, "broken", started_at, time.time(), error.exit_code, None, str(error), None, None]
    except Interrupted as interruption:
        outcome, detail = ended_by(interruption.number)
        end = [task.attempt, outcome, started_at, time.time(), None, None, detail, None, None]
    except Shortage:
        _tidy(launcher, task)
        raise
    else:
        child = Child(pid, launcher.container)
        spawned(child)
        end = watch(child, task.attempt, started_at, launcher.recipe, preemption, gauge)
        if end[4] and end[1] == "exited" and (full := streams.first_full_disk(launcher.written)):
            end[6] = f"it ended with status {end[4]}, and {full}"
        if launcher.scratch:
            problem, notes = launcher.scratch.finish(end[1], end[4])
            if problem:
                end[1], end[6] = "broken", problem
    if end[6]:
        end[6] = _printable(end[6])
        streams.append_line(launcher.stderr, f"anyq: {end[6]}")
    logged = _tidy(launcher, task)
    if notes or logged:
        end += [notes, " ".join(logged) or None]
    return end


def _tidy(launcher: Launcher, task: Task) -> list[str]:
    if "hosts" in launcher.recipe:
        hostfile.remove(launcher.site, task.attempt)
    return launcher.tidy()


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def watch(child: Child, attempt: int, started_at: float, limits: Json, preemption: Preemption, gauge: Gauge) -> End:
    outcome, detail = (
        ("exited", None) if child.wait_status == 0 else _until_exit(child, started_at, limits, preemption, gauge)
    )
    if outcome == OUT_OF_MEMORY:
        _end_tree(child, 0, 0)
    elif child.any_left():
        linger_s = LINGER_S if child.has_exited and not preemption.is_evicted else 0
        _end_tree(child, linger_s, min(GRACE_S, preemption.grace_left_s()))
    ended_at, status = time.time(), child.wait_status
    if outcome == OUT_OF_MEMORY or (outcome == "exited" and gauge.has_lost(child)):
        outcome, detail = OUT_OF_MEMORY, gauge.verdict(child)
    used = round(child.cpu_s, 6) or None, round(child.peak_mib, 1) or None
    if status is None:
        if outcome == "exited":
            outcome, detail = "broken", "it ran to its end, but its exit status was lost with the agent"
        return [attempt, outcome, started_at, ended_at, None, None, detail, *used]
    if os.WIFSIGNALED(status):
        return [attempt, outcome, started_at, ended_at, 128 + os.WTERMSIG(status), os.WTERMSIG(status), detail, *used]
    return [attempt, outcome, started_at, ended_at, os.WEXITSTATUS(status), None, detail, *used]


def _until_exit(
    child: Child, started_at: float, limits: Json, preemption: Preemption, gauge: Gauge
) -> tuple[str, str | None]:
    time_s, cpu_time_s, notice = limits.get("time_s"), limits.get("cpu_time_s"), limits.get("notice")
    deadline = time.monotonic() - (processes.uptime_s() - child.born_by_s) + time_s if time_s else math.inf
    cpus = (os.cpu_count() or 1) if cpu_time_s else 1
    is_over = child.has_exited and not preemption.is_evicted
    sample_at = time.monotonic() + FIRST_SAMPLE_S
    cpu_check_at = time.monotonic() + (cpu_time_s / cpus if cpu_time_s else math.inf)
    while True:
        poll_s = child.poll_s
        if time_s and child.container and child.container.is_starting(child.members):
            deadline = time.monotonic() + time_s
            poll_s = _CONTAINER_POLL_S
        left_s = deadline - time.monotonic()
        if preemption.is_involved:
            if preemption.grace_left_s() <= 0:
                return EVICTED
            poll_s = max(0, min(poll_s, preemption.pursue(child)))
            left_s = math.inf if preemption.is_stopped else left_s + preemption.standing.paused_s
        if left_s <= 0:
            return "timed out", f"it reached its time limit of {time_s} s"
        if notice and left_s <= notice["before_s"]:
            stepping.send(child, notice["signal"], "steps" if notice.get("for_steps") else "batch")
            notice = None
        wait_s = min(left_s - (notice["before_s"] if notice else 0), poll_s)
        wait_s = max(0, min(wait_s, min(sample_at, cpu_check_at) - time.monotonic()))
        wait_s, slept_at = min(wait_s, max(1, time_s / 100) if time_s else wait_s), time.monotonic()
        received = signal.sigtimedwait(WATCHED, 0 if is_over else wait_s)
        if (frozen_s := time.monotonic() - slept_at - wait_s) > 1 and not preemption.is_stopped:
            deadline += frozen_s + wait_s  # The pool suspended the job, and us with it.
        is_any_left = child.any_left()
        is_over = not is_any_left if preemption.is_evicted else child.has_exited  # The grace is for all of them.
        number = received.si_signo if received else signal.SIGCHLD
        if number in _PASSED_ON:
            _heard.add(number)
            if not child.has_exited:
                os.kill(child.pid, number)
        elif number == CANCEL and not is_over:
            return ended_by(number)
        elif number in ENDINGS:  # Even after status 0: the task may have trapped the same signal.
            _heard.add(number)
            return ended_by(number)
        if is_over:
            return EVICTED if preemption.is_evicted else _after_exit(child)
        if received and number in ORDERS:
            preemption.obey(child, number, received.si_status)
        elif received and number == stepping.SIGNAL:
            stepping.obey(child, received.si_status)
        if time.monotonic() >= sample_at:
            if gauge.sample(child):
                return OUT_OF_MEMORY, None
            sample_at = time.monotonic() + gauge.interval_s(time.time() - started_at)
        if cpu_time_s and time.monotonic() >= cpu_check_at:
            used_s = child.cpu_s + sum(each.cpu_s for each in child.members())
            if used_s >= cpu_time_s:
                return "timed out", f"it reached its CPU time limit of {cpu_time_s} s"
            cpu_check_at = time.monotonic() + max(0.5, (cpu_time_s - used_s) / cpus)


def _after_exit(child: Child) -> tuple[str, str | None]:
    """When a batch system signals all of a job's processes, the task may be gone before our own signal comes."""
    exit_code = os.waitstatus_to_exitcode(child.wait_status or 0)
    was_terminated = exit_code in (-signal.SIGTERM, 128 + signal.SIGTERM)
    received = signal.sigtimedwait(_FROM_OUTSIDE, _LATE_SIGNAL_S if was_terminated else 0)
    if received:
        _heard.add(received.si_signo)
    if received and received.si_signo == signal.SIGCONT:
        received = signal.sigtimedwait(ENDINGS, _LATE_SIGNAL_S)
    return ended_by(received.si_signo) if received else ("exited", None)


def ended_by(number: int) -> tuple[str, str]:
    """The outcome and detail for a task whose supervisor has had this signal."""
    if number == CANCEL:
        return "cancelled", "it was cancelled"
    return "lost", f"{INTERRUPTED} by {signal.Signals(number).name}"


def _end_tree(child: Child, linger_s: float, grace_s: float) -> None:
    """A process that waits for a hung mount may outlast this. It has SIGKILL pending, so it does nothing more."""
    if not _outlasts(child, linger_s):
        return
    if grace_s > 0:
        members = child.members()
        processes.send(child.addressees(members), signal.SIGTERM)
        processes.send(members, signal.SIGCONT)
    wait_s = grace_s
    give_up_at = time.monotonic() + grace_s + KILL_PATIENCE_S
    while _outlasts(child, wait_s):
        members = child.members()
        processes.send(members, signal.SIGKILL)
        if time.monotonic() > give_up_at and _are_stuck(members):
            return
        wait_s = 0.1


def _are_stuck(members: list[processes.Process]) -> bool:
    states = {state for member in members for state in processes.thread_states(member.pid)}
    return "D" in states and "R" not in states


def _outlasts(child: Child, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while child.any_left():
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return True
        signal.sigtimedwait(EXITS, min(left_s, child.poll_s, LONGEST_SLEEP_S))
    return False
