"""Suspends, resumes and evicts a task, in the process that supervises it.

Orders come as queued signals with a value: these reach a spawner that has no pipe, and need no room on a disk.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from typing import Callable

from anyq.agent import processes
from anyq.agent.child import Child
from anyq.agent.journal import Standing

EVICT = signal.SIGRTMIN + 2  # Its value is from `pack_eviction`.
PAUSE = signal.SIGRTMIN + 3  # A ticket to answer with, or 0 to resume. One signal for both keeps them in order.
ORDERS = {EVICT, PAUSE}

_SIGNAL_VALUES, _MAX_GRACE_TENTHS = 2**7, 2**24 - 1
_FIRST_SCAN_S, _LAST_SCAN_S = 0.001, 30.0
_SLEEPERS_PATIENCE_S = 0.5
_MAX_CHASES = 50
_AT_REST = frozenset("TtZX")
_UNINTERRUPTIBLE = frozenset("DI")
_DISCARDED_BY_SIGCONT = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_UNTOUCHED = Standing()


def pack_eviction(notice: int, grace_s: float) -> int:
    tenths = math.ceil(min(max(grace_s * 10, 0), _MAX_GRACE_TENTHS))
    return tenths * _SIGNAL_VALUES + (notice if 0 <= notice <= signal.SIGRTMAX else signal.SIGTERM)


class Preemption:
    """Serves one task at most, since a spawner that has been sent an order gets no other."""

    def __init__(self, announce: Callable[[Standing], None] = lambda _: None, standing: Standing = _UNTOUCHED) -> None:
        self.announce, self.standing = announce, standing
        self.is_involved = standing != _UNTOUCHED
        self.is_evicted = standing.kill_at is not None
        self._ticket = standing.ticket  # Of the suspension that is wanted, which may not be complete yet.
        self._asked_at = self._scan_at = time.monotonic()
        self._found_at_rest: set[int] | None = None

    @property
    def is_stopped(self) -> bool:
        return self.standing.stopped_at is not None

    def grace_left_s(self) -> float:
        return math.inf if self.standing.kill_at is None else self.standing.kill_at - time.monotonic()

    def obey(self, child: Child, number: int, value: int) -> None:
        self.is_involved = True
        if self.is_evicted:
            return
        if number == EVICT:
            tenths, notice = divmod(value, _SIGNAL_VALUES)
            self._evict(child, notice, tenths / 10)
        elif value:
            self._want(value)
        elif self._ticket:
            self._record(self._running_again())
            _wake(child.members())

    def pursue(self, child: Child) -> float:
        """Do what is due, without waiting for anything, and say how long nothing more is."""
        if not self._ticket:
            return self.grace_left_s()
        if time.monotonic() >= self._scan_at:
            if self._stop_all(child) and self.standing.ticket != self._ticket:
                stopped_at = self.standing.stopped_at or time.monotonic()
                self._record(self.standing._replace(ticket=self._ticket, stopped_at=stopped_at))
            # Scans go on, ever more seldom: something outside the task may wake a part of it.
            now = time.monotonic()
            self._scan_at = now + min(max((now - self._asked_at) / 2, _FIRST_SCAN_S), _LAST_SCAN_S)
        return max(0, self._scan_at - time.monotonic())

    def _want(self, ticket: int) -> None:
        self._ticket, self._found_at_rest = ticket, None
        self._asked_at = self._scan_at = time.monotonic()

    def _stop_all(self, child: Child) -> bool:
        """True once two scans in a row find the same processes at rest: a single one can miss a fork."""
        listed = set(processes.ids())
        members, earlier = child.members(), self._found_at_rest
        states = {each.pid: processes.thread_states(each.pid) for each in members}
        if not child.container and any(each.group == child.pid for each in members):
            with contextlib.suppress(OSError):  # Unlike a scan, this also reaches a child that is being forked.
                os.killpg(child.pid, signal.SIGSTOP)
        processes.send([each for each in members if not states[each.pid] <= _AT_REST], signal.SIGSTOP)
        has_grown = _stop_newborns(child, listed, set(states))
        # A sleeper will stop before it runs its own code again, and may never wake: vfork waits for a stopped child.
        is_patient = time.monotonic() - self._asked_at < _SLEEPERS_PATIENCE_S
        harmless = _AT_REST if is_patient else _AT_REST | _UNINTERRUPTIBLE
        is_at_rest = not has_grown and all(each <= harmless for each in states.values())
        self._found_at_rest = set(states) if is_at_rest else None
        return bool(earlier) and earlier == self._found_at_rest

    def _evict(self, child: Child, notice: int, grace_s: float) -> None:
        members, was_suspended, self.is_evicted = child.members(), bool(self._ticket), True
        self._record(self._running_again()._replace(kill_at=time.monotonic() + grace_s))
        wakes_first = notice in _DISCARDED_BY_SIGCONT
        if was_suspended and wakes_first:
            _wake(members)
        processes.send(child.addressees(members), notice)
        if was_suspended and not wakes_first:
            _wake(members)

    def _running_again(self) -> Standing:
        self._want(0)
        now = time.monotonic()
        return Standing(paused_s=self.standing.paused_s + now - (self.standing.stopped_at or now))

    def _record(self, standing: Standing) -> None:
        self.standing = standing
        self.announce(standing)


def _stop_newborns(child: Child, listed: set[int], members: set[int]) -> bool:
    """Say whether there were any. A chain of short-lived processes outruns a scan, but not a look at new ids alone."""
    count = len(members)
    for _ in range(_MAX_CHASES):
        if not (new := sorted(set(processes.ids()) - listed)):
            break
        listed.update(new)
        for process in map(processes.look_up, new):
            if process and (process.parent in members or child.is_root(process)):
                processes.send([process], signal.SIGSTOP)
                members.add(process.pid)
    return len(members) > count


def _wake(members: list[processes.Process]) -> None:
    """Children first, or a shell with job control would see that they had stopped."""
    processes.send(reversed(members), signal.SIGCONT)
