"""Bounds what each user of a shared server has in its store."""

import asyncio
import time
from collections.abc import Callable, Iterable

from msgspec import Struct

from anyq.config import Config
from anyq.core import control, ranges
from anyq.core.model import Job
from anyq.core.state import Shape
from anyq.errors import ForbiddenError
from anyq.server.engine import Engine, log
from anyq.spec import JobSpec
from anyq.store import json_text, sizes
from anyq.units import show_mib

MEASURE_EVERY_S = 600
REMEASURE_AFTER_S = 60  # Before a refusal, which should rest on a recent figure.
PATIENCE_S = 1.0  # Of a request, for a measurement.


def bytes_of(spec: JobSpec, shapes: Iterable[Shape], commands: list[list[str]] | None = None) -> int:
    """What a submission will add at most, if no task is retried. With `commands`, it is a job for each."""
    own_bytes = sizes.JOB_BYTES + len(json_text.encode({**spec, "environment": {}}))
    own_bytes += sum(part["count"] for part in spec["parts"]) * sizes.ATTEMPT_BYTES
    shared_bytes = len(json_text.encode([spec.get("environment"), commands])) + bytes_of_shapes(shapes)
    return own_bytes * (len(commands) if commands else 1) + shared_bytes


def bytes_of_shapes(shapes: Iterable[Shape]) -> int:
    return sum(len(shape.demand.text()) for shape in shapes)


def _tasks_to_come(job: Job) -> int:
    return job.size - job.active - job.done - job.failed - ranges.size(job.cancelled)


class _Use(Struct):
    measured_bytes: int = 0
    measured_at: float | None = None
    added_bytes: int = 0  # Since the measurement began. It is too high, since jobs share their environments.
    edited_bytes: int = 0  # An edit leaves the earlier requests in the store, where no measurement finds their owner.
    measuring: asyncio.Task[None] | None = None

    @property
    def total_bytes(self) -> int:
        return self.measured_bytes + self.added_bytes + self.edited_bytes


class StorageLimit:
    def __init__(self, engine: Engine, config: Callable[[], Config]) -> None:
        self.engine = engine
        self._config = config
        self._uses: dict[str, _Use] = {}

    @property
    def _limit_bytes(self) -> int:
        return self._config().server.storage_per_user * 2**20

    async def charge(self, user: str, new_bytes: int) -> None:
        """Raises ForbiddenError unless the user has room for so much more."""
        if not self.engine.is_shared:
            return
        use = self._uses.setdefault(user, _Use())
        is_over = use.total_bytes + new_bytes > self._limit_bytes
        is_old = use.measured_at is None or time.monotonic() > use.measured_at + REMEASURE_AFTER_S
        if (use.measured_at is None and not use.measuring) or (is_over and (is_old or use.added_bytes)):
            await asyncio.wait([self._measurement(user)], timeout=PATIENCE_S)
        if use.total_bytes + new_bytes > self._limit_bytes:
            raise ForbiddenError(self._refusal(user, new_bytes))
        use.added_bytes += new_bytes

    async def charge_edit(self, user: str, new_bytes: int) -> None:
        await self.charge(user, new_bytes)
        if use := self._uses.get(user):
            use.edited_bytes += new_bytes

    def forget_edits(self) -> None:
        """For when pruning has removed the requests that no job refers to."""
        for use in self._uses.values():
            use.edited_bytes = 0

    async def hold_repeating_jobs(self) -> None:
        """Each retry stores an attempt that no request was charged for."""
        for user in {job.owner for job in self.engine.state.jobs.values() if job.failures}:
            await self._measurement(user)
            if self._uses[user].measured_bytes <= self._limit_bytes:
                continue
            for job in [job for job in self.engine.state.jobs.values() if job.owner == user and job.failures]:
                if not job.on_hold:
                    with self.engine.changing() as state:
                        control.hold(state, job, (0, job.size), time.time(), self._refusal(user, 0))
        await asyncio.sleep(MEASURE_EVERY_S)

    def _measurement(self, user: str) -> asyncio.Task[None]:
        use = self._uses.setdefault(user, _Use())
        use.measuring = use.measuring or asyncio.create_task(self._measure(user, use))
        return use.measuring

    async def _measure(self, user: str, use: _Use) -> None:
        counted_bytes = use.added_bytes
        try:
            await self.engine.durable()
            waiting = sum(_tasks_to_come(job) for job in self.engine.state.jobs.values() if job.owner == user)
            stored_bytes = await asyncio.to_thread(self.engine.store.stored_bytes, user)
            stored_bytes += await asyncio.to_thread(self.engine.secret_sets.stored_bytes, user)
            use.measured_bytes = stored_bytes + waiting * sizes.ATTEMPT_BYTES
        except Exception as error:
            log.warning("cannot measure what %s has in the store: %s", user, error)
        else:
            use.added_bytes -= counted_bytes
            use.measured_at = time.monotonic()
        finally:
            use.measuring = None

    def _refusal(self, user: str, new_bytes: int) -> str:
        used = show_mib(self._uses[user].total_bytes / 2**20)
        more = f", and this needs {show_mib(new_bytes / 2**20)} more" if new_bytes >= 2**20 else ""
        return (
            f"the records of {user}'s jobs take {used}{more}; the limit is {show_mib(self._limit_bytes / 2**20)} "
            "(server.storage_per_user), and a finished job counts until upkeep.keep_history has passed"
        )
