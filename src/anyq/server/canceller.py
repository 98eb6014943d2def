"""Removes one user's native jobs that are no longer wanted, and sees that they go."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from anyq.core.native import UNENDED, WITH_PROCESSES, NativeJob, NativeState
from anyq.core.reconcile import Marks
from anyq.pools.adapter import Adapter, PoolUnreachable
from anyq.server.engine import Engine
from anyq.server.loops import wait_for
from anyq.server.pace import Pace

CANCELS_PER_CALL = 500


class Canceller:
    def __init__(
        self, engine: Engine, adapter: Callable[[], Adapter], pace: Pace, want_survey: Callable[[], None]
    ) -> None:
        self.engine, self.adapter, self.pace, self.want_survey = engine, adapter, pace, want_survey
        self.unwanted: dict[str, int] = {}  # By native id, its attempt. Surveys look for these until they have ended.
        self._due: dict[str, None] = {}
        self._has_work = asyncio.Event()
        self._lost: set[str] = set()

    def remove(self, native_id: str, attempt: int, is_id_current: bool) -> None:
        """An id that may have been reused waits for a survey to show whose it is."""
        self.unwanted[native_id] = attempt
        self._cancel_soon([native_id] if is_id_current else [])
        self.want_survey()

    def review(self, sought: Iterable[str], spare: list[NativeJob], marks: Marks) -> None:
        """`spare` are the listed jobs that no attempt has, and `sought` the ids that the survey asked for."""
        unwanted = [
            native for native in spare if native.id in self.unwanted and marks.is_same(native, self.unwanted[native.id])
        ]
        # A running one with our tag has left its result and is on its way out, or will not pass the gate.
        tagged = [job for job in spare if marks.attempt_of(job) is not None and job.state not in WITH_PROCESSES]
        unended = {native.id for native in unwanted + tagged if native.state in UNENDED}
        ending = {native.id for native in unwanted if native.state is NativeState.ENDING}
        lost = {native.id for native in unwanted + tagged if native.state is NativeState.LOST}
        self._cancel_soon(sorted((unended - ending) | (lost - self._lost)))  # An evicted one may stay in the queue.
        self._lost = lost
        for native_id in set(sought) - unended:
            self.unwanted.pop(native_id, None)

    def _cancel_soon(self, ids: list[str]) -> None:
        if ids:
            self._due.update(dict.fromkeys(ids))
            self._has_work.set()
            self.want_survey()

    async def cancel_next(self) -> None:
        if not self._due:
            await wait_for(self._has_work, None)
        await self.cancel_due()

    async def cancel_due(self) -> None:
        """A failure needs no retry here: the next survey finds what is still there."""
        while self._due:
            await self.pace.turn()
            ids = list(self._due)[:CANCELS_PER_CALL]
            # A restart must not take our own cancellation for somebody's. And a successor's jobs would look spare.
            await self.engine.durable()
            with contextlib.suppress(PoolUnreachable):
                await self.adapter().cancel(ids)
            for native_id in ids:
                self._due.pop(native_id, None)
