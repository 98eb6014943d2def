"""Reads of the store that must neither hold up the event loop nor miss a change that is committed meanwhile."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from functools import partial
from typing import Any, TypeVar

from anyq.core.model import Job
from anyq.core.outbox import Outbox
from anyq.server.thread_pool import ThreadPool
from anyq.store.database import Store
from anyq.store.finding import JobFilter

Result = TypeVar("Result")

MAX_JOBS_KEPT = 2000


class Reader:
    def __init__(self, store: Store, commits: ThreadPool) -> None:
        self._store = store
        self._commits = commits
        self.jobs: dict[int, Job] = {}  # Finished ones that were fetched lately.
        self._watches: dict[object, Outbox] = {}
        self._snapshot_thread = ThreadPool(1, "snapshot")
        self._snapshot_turn = asyncio.Lock()
        self._version = 0

    async def look_up(self, read: Callable[..., Result], *arguments: Any) -> Result:
        """For a read by key. SQLite answers that sooner than a thread could take it up."""
        if self._store.backend.is_remote:
            return await asyncio.to_thread(read, *arguments)
        return read(*arguments)

    async def fetch_jobs(self, numbers: Collection[int]) -> None:
        """Put finished jobs in `jobs`."""
        if missing := [number for number in numbers if number not in self.jobs]:
            version = self._version
            with self.watching() as changes:
                found = await asyncio.to_thread(self._store.jobs, JobFilter(ids=missing))
            if len(self.jobs) > MAX_JOBS_KEPT:
                self.jobs.clear()
            if version == self._version:
                self.jobs |= {job.id: job for job in found if job.is_finished and job.id not in changes.jobs}

    @contextlib.contextmanager
    def watching(self) -> Iterator[Outbox]:
        """What it yields gathers the jobs and attempts of the commits that begin or end meanwhile."""
        key = object()
        self._watches[key] = Outbox()
        try:
            yield self._watches[key]
        finally:
            del self._watches[key]

    def note_commit(self, outbox: Outbox) -> None:
        """As it begins, and as it ends."""
        if self.jobs:
            for number in outbox.jobs:
                self.jobs.pop(number, None)
        for changes in self._watches.values():
            changes.jobs |= outbox.jobs
            changes.attempts |= outbox.attempts

    def forget(self) -> None:
        self.jobs.clear()
        self._version += 1

    @contextlib.asynccontextmanager
    async def snapshots(self) -> AsyncIterator[Callable[[Callable[[], Any]], Awaitable[Any]]]:
        """Yield what starts a long read that sees no commit begun after it. Commits wait only until it has begun."""

        def read_in_snapshot(read: Callable[[], Any], has_begun: threading.Event) -> Any:
            try:
                with self._store.snapshot():
                    self._store.counters()  # The first read fixes what a transaction sees.
                    has_begun.set()
                    return read()
            finally:
                has_begun.set()

        def start(read: Callable[[], Any]) -> Awaitable[Any]:
            has_begun = threading.Event()
            reading = self._snapshot_thread.submit(partial(read_in_snapshot, read, has_begun))
            self._commits.submit(has_begun.wait)
            return asyncio.shield(asyncio.wrap_future(reading))  # If it never ran, commits would wait for ever.

        async with self._snapshot_turn:
            yield start
