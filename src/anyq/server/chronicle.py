"""Turns changes to jobs into letters: what must yet be written to their owners' event logs and rescue files.

A letter is stored by the same commit as the change that it tells of, so none is lost and none is made twice.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from anyq.core import ranges
from anyq.core.health import QUARANTINED
from anyq.core.model import Attempt, Job, TaskState, host_name, public_name
from anyq.core.outbox import Outbox
from anyq.core.ranges import Ranges
from anyq.core.state import State

EVENTS_PER_LETTER = 1000

TaskEvent = Literal[
    "submitted", "executing", "evicted", "terminated", "aborted", "held", "released", "suspended", "unsuspended"
]
DagEvent = Literal["began", "ended"]


class Entry(msgspec.Struct, omit_defaults=True):
    """One event for each of some tasks, or one for a DAG as a whole."""

    kind: TaskEvent | DagEvent
    at: float
    positions: Ranges = []
    text: str = ""  # A host, a reason, or the state in which a DAG ended.
    exit_code: int | None = None
    signal: int | None = None
    cpu_s: float | None = None
    is_repeat: bool = False  # Its time is written to the millisecond, to tell it from a twin in the same second.


class _Told:
    """What has been said of one job."""

    def __init__(self) -> None:
        self.live: Ranges = []  # Submitted, and neither terminated nor aborted.
        self.held: Ranges = []
        self.running: dict[int, bool] = {}  # By attempt: whether it is suspended.


class Chronicle:
    def __init__(self, state: State) -> None:
        """All that `state` holds has been told, since it is fresh from the store."""
        self.owners: set[str] = set()  # Those who have new letters.
        self._newest = state.counters.job
        self._told: dict[int, _Told] = {}
        self._recent: dict[int, dict[tuple[int, str], Ranges]] = {}  # By second, then by job and kind.
        for job in state.jobs.values():
            if job.has_letters:
                told = self._told[job.id] = _Told()
                told.live, told.held = _live(state, job), list(job.held)
                attempts = state.attempts_of.get(job.id, {}).values()
                told.running = {each.id: each.suspended_at is not None for each in attempts if each.started_at}

    def letters(self, state: State, outbox: Outbox, now: float) -> list[tuple[str, int, str]]:
        """As the store's rows."""
        newest, self._newest = self._newest, state.counters.job
        attempts: dict[int, list[Attempt]] = {job.id: [] for job in outbox.jobs.values() if job.has_letters}
        for attempt in outbox.attempts.values() if attempts else ():
            if attempt.job in attempts and attempt.started_at is not None:
                attempts[attempt.job].append(attempt)
        rows = []
        for number, own in attempts.items():
            job = outbox.jobs[number]
            for letter in _in_letters(self._marked(number, self._entries(state, job, own, number > newest, now))):
                rows.append((job.owner, number, msgspec.json.encode(letter).decode()))
                self.owners.add(job.owner)
        if self._recent:
            self._recent = {second: each for second, each in self._recent.items() if second > now - 3}
        return rows

    def _marked(self, job: int, entries: Iterable[Entry]) -> Iterator[Entry]:
        """After a crash, an event is known to have been written by its text, so no two may have the same."""
        for entry in entries:
            earlier = self._recent.setdefault(int(entry.at), {}).setdefault((job, entry.kind), [])
            for span in ranges.spans([0, 1] if entry.kind in ("began", "ended") else entry.positions):
                entry.is_repeat |= bool(ranges.within(earlier, *span))
                ranges.add(earlier, *span)
            yield entry

    def _entries(self, state: State, job: Job, attempts: list[Attempt], is_new: bool, now: float) -> Iterator[Entry]:
        if job.id not in self._told and job.is_finished and not is_new:
            return
        if job.id not in self._told and job.flow:
            yield Entry("began", now)
        told = self._told.setdefault(job.id, _Told())
        if job.has_log:
            if is_new and not job.flow:  # It may be over already.
                told.live, told.held = [0, job.size], list(job.held)  # HTCondor logs no hold at submission.
                yield Entry("submitted", now, [0, job.size])
            for attempt in attempts:
                yield from _of_attempt(told, attempt, now)
            live = _live(state, job)
            yield Entry("submitted", now, ranges.without(live, told.live))
            yield Entry("aborted", now, aborted := ranges.without(told.live, live), job.note)
            yield Entry("held", now, ranges.without(job.held, told.held), job.note)
            yield Entry("released", now, ranges.without(told.held, ranges.union([job.held, aborted])))
            told.live, told.held = live, list(job.held)
        if job.is_finished:
            del self._told[job.id]
            if job.flow:
                yield Entry("ended", now, text=job.state)


def _live(state: State, job: Job) -> Ranges:
    assigned = ranges.of(each.position for each in state.attempts_of.get(job.id, {}).values())
    return ranges.union([*job.queued.values(), job.held, assigned])


def _of_attempt(told: _Told, attempt: Attempt, now: float) -> Iterator[Entry]:
    own = [attempt.position, attempt.position + 1]
    if attempt.id not in told.running:
        is_revised = (attempt.detail or "").startswith(QUARANTINED)
        if attempt.ended_at is not None and is_revised:  # Its end was told, and is only revised.
            return
        told.running[attempt.id] = False
        yield Entry("executing", attempt.started_at or now, own, host_name(attempt.node or public_name(attempt.pool)))
    if attempt.outcome is None:
        if told.running[attempt.id] != (attempt.suspended_at is not None):
            told.running[attempt.id] ^= True
            yield Entry("suspended" if told.running[attempt.id] else "unsuspended", now, own)
        return
    del told.running[attempt.id]
    is_over = attempt.result in (TaskState.DONE, TaskState.FAILED)
    if is_over:
        ranges.remove(told.live, *own)
    at, text = attempt.ended_at or now, attempt.detail or ""
    yield Entry("terminated" if is_over else "evicted", at, own, text, attempt.exit_code, attempt.signal, attempt.cpu_s)


def _in_letters(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    letter: list[Entry] = []
    room = EVENTS_PER_LETTER
    for entry in entries:
        if entry.kind in ("began", "ended"):
            letter.append(entry)
        left = list(entry.positions)
        while left:
            taken = ranges.take(left, room)
            letter.append(msgspec.structs.replace(entry, positions=ranges.of(taken)))
            if not (room := room - len(taken)):
                yield letter
                letter, room = [], EVENTS_PER_LETTER
    if letter:
        yield letter
