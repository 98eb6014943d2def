"""Brings home the files of one user's forwarded attempts that have ended, and has the core record their ends."""

import asyncio
import time
from functools import partial

import msgspec

from anyq.core import forwarding, lanes, pilots
from anyq.core.forward_states import Stage
from anyq.core.model import End, Outcome
from anyq.core.state import Forward, Pool
from anyq.server import doubt
from anyq.server.courier import Courier
from anyq.server.handover import Handover
from anyq.server.loops import until_done
from anyq.server.way_in import WayIn


class Leftovers(msgspec.Struct):
    ended: list[End]
    begun: list[int]
    printed: str


class Collector:
    """Each job has a task of its own, since its files may be slow, or impossible, to fetch."""

    def __init__(self, handover: Handover, way_in: WayIn, courier: Courier | None) -> None:
        self.way_in, self.courier = way_in, courier
        self.engine, self.name, self.place = handover.engine, handover.name, handover.place
        self._tasks: dict[int, asyncio.Task[None]] = {}

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def collect(self, forwards: dict[int, Forward]) -> None:
        """Call again and again: a job whose task is at work is left for a later call."""
        by_job: dict[int, list[End]] = {}
        for forward in forwards.values():
            if forward.stage is Stage.CONCLUDED and forward.end and forward.attempt.job not in self._tasks:
                by_job.setdefault(forward.attempt.job, []).append(forward.end)
        for job, ends in by_job.items():
            self._tasks[job] = asyncio.create_task(self._collect_job(job, ends))

    async def _collect_job(self, job: int, ends: list[End]) -> None:
        try:
            await until_done(f"pool {self.name}, job {job}", partial(self._record, job, ends))
        finally:
            del self._tasks[job]

    async def _record(self, job: int, ends: list[End]) -> None:
        if job < 0:
            for end in ends:
                await self._record_pilot(end)
        else:
            for end in await self.courier.bring_home(ends) if self.courier else ends:
                if end.attempt in self.pool.forwards:
                    with self.engine.changing() as state:
                        forwarding.ended(state, self.pool, end, time.time())
        await self.engine.durable()  # Until then, the spool is the only record of these attempts.
        await self.place.call("discard", [end.attempt for end in ends])
        if self.courier:
            await self.courier.clear()

    async def _record_pilot(self, end: End) -> None:
        """First the results that its agents could not deliver."""
        engine = self.engine
        attempts = engine.state.attempts.values()
        inside = {attempt.id: attempt for attempt in attempts if pilots.has_task(self.pool, end.attempt, attempt)}
        left = msgspec.convert(await self.place.call("leftovers", end.attempt, list(inside)), Leftovers)
        results = doubt.believable(left.ended, inside, time.time()) if engine.is_shared else left.ended
        begun = [number for number in left.begun if number in inside]
        if self.courier:
            known = {result.attempt for result in results}
            await self.courier.bring_home([End(number, Outcome.LOST) for number in begun if number not in known])
            results = await self.courier.bring_home(results)
        if end.attempt in self.pool.forwards:
            printed, now = left.printed[: doubt.MAX_TEXT_CHARS], time.time()
            with engine.changing() as state:
                lanes.deliver(state, results, now)
                pilots.ended(state, self.pool, end, begun, printed, now, self.way_in.tried_since, engine.is_shared)
        if self.courier:
            await self.courier.clear(list(inside))
