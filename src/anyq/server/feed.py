"""The latest committed changes, for any number of readers. Each has only a place in them, so none can delay another."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec.json import encode

from anyq.core.model import Attempt, Job, host_name, public_name
from anyq.core.outbox import Outbox
from anyq.server.engine import Engine
from anyq.server.job_answers import JobEvent, TaskEvent
from anyq.server.lease_views import Lease
from anyq.server.loops import wait_for
from anyq.server.summaries import state_after, summary

Kind = Literal["job", "task", "lease"]

KEPT_EVENTS = 100_000
KEPT_S = 60  # After the last reading. From then on, a commit costs the feed nothing.
LONGEST_WAIT_S = 15


class Event(NamedTuple):
    kind: Kind
    job: int | None
    owner: str
    group: str
    data: bytes


class Feed:
    """An outlet of the engine. A place is the number of events before it."""

    def __init__(self, engine: Engine, lease_events: Callable[[Outbox], Iterable[Lease]]) -> None:
        self.engine, self._lease_events = engine, lease_events
        self._run = os.urandom(4).hex()  # So that no id of another start is taken for one of ours.
        self._events: list[Event] = []
        self._first = 0
        self._told_of_jobs: dict[int, bytes] = {}  # Those that are not over, so that nothing is said twice.
        self._told_of_attempts: dict[int, str] = {}
        self._wanted_until = -math.inf
        self._readers: set[asyncio.Event] = set()
        engine.outlets.append(self)
        engine.in_background(self._wake_at_the_end())

    @property
    def _end(self) -> int:
        return self._first + len(self._events)

    def id_of(self, place: int) -> str:
        return f"{self._run}-{place}"

    def place_of(self, event_id: str) -> int:
        """An id that is not ours is before every place."""
        run, _, number = event_id.partition("-")
        return int(number) if run == self._run and number.isascii() and number.isdigit() and len(number) < 19 else -1

    def has(self, place: int) -> bool:
        return self._first <= place <= self._end

    async def join(self) -> int:
        """A place from which nothing is missed, and before which all is in the store."""
        self._wanted_until = time.monotonic() + KEPT_S
        await self.engine.durable()  # A commit that is under way may not have been noted.
        return self._end

    async def read(self, place: int, limit: int, timeout_s: float) -> list[Event] | None:
        """What follows the place, as soon as there is any. None if that is no longer known."""
        timeout_s = min(timeout_s, LONGEST_WAIT_S)
        self._wanted_until = max(self._wanted_until, time.monotonic() + timeout_s + KEPT_S)
        if place == self._end and timeout_s > 0 and not self.engine.stopping.is_set():
            self._readers.add(news := asyncio.Event())
            try:
                await wait_for(news, timeout_s)
            finally:
                self._readers.remove(news)
        return self._events[place - self._first : place - self._first + limit] if self.has(place) else None

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        if time.monotonic() > self._wanted_until:
            if outbox.jobs:
                self.restart()
            return lambda: None
        events = [self._of_attempt(each) for each in outbox.attempts.values() if each.job > 0 and each.started_at]
        events += [self._of_job(each) for each in outbox.jobs.values() if each.id > 0]
        events += [
            Event("lease", None, each["owner"], each["group"] or "", encode({"event": "lease", **each}))
            for each in self._lease_events(outbox)
        ]
        for number in outbox.dropped:
            self._told_of_attempts.pop(number, None)
        return lambda: self._publish([each for each in events if each])

    def restart(self) -> None:
        """Every place that a reader may have becomes a gap."""
        self._first, self._events = self._end + 1, []
        self._told_of_jobs.clear()
        self._told_of_attempts.clear()
        self._wake()

    def _of_attempt(self, attempt: Attempt) -> Event | None:
        state = state_after(attempt)
        told = self._told_of_attempts.pop(attempt.id, None)
        if attempt.outcome is None:
            self._told_of_attempts[attempt.id] = state
        if state == told:
            return None
        job = self.engine.job(attempt.job)
        view: TaskEvent = {
            "event": "task",
            "job": job.id,
            "task": self.engine.cookbook(job).index_at(attempt.position),
            "attempt": attempt.id,
            "state": state,
            "outcome": attempt.outcome,
            "pool": public_name(attempt.pool),
            "node": attempt.node and host_name(attempt.node),
            "native_id": attempt.native_id,
            "exit_code": attempt.exit_code,
            "signal": attempt.signal,
            "started_at": attempt.started_at,
            "ended_at": attempt.ended_at,
        }
        return Event("task", job.id, job.owner, job.group, encode(view))

    def _of_job(self, job: Job) -> Event | None:
        view: JobEvent = {"event": "job", **summary(job)}
        data, told = encode(view), self._told_of_jobs.pop(job.id, None)
        if not job.is_finished:
            self._told_of_jobs[job.id] = data
        return None if data == told else Event("job", job.id, job.owner, job.group, data)

    def _publish(self, events: list[Event]) -> None:
        if not events:
            return
        if (surplus := len(self._events) - KEPT_EVENTS) > KEPT_EVENTS // 4:
            del self._events[:surplus]
            self._first += surplus
        self._events += events
        self._wake()

    def _wake(self) -> None:
        for news in self._readers:
            news.set()

    async def _wake_at_the_end(self) -> None:
        await self.engine.stopping.wait()
        self._wake()
