"""Delivers the chronicle's letters to their owners' files, with each owner's rights.

A letter is deleted only after it has been written. If that may have been cut short, the next try looks into the file.
Each job has one delivery at a time, and no other waits for it, so a file that hangs delays only the jobs that use its
folder.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from weakref import WeakValueDictionary

import msgspec

from anyq.core.model import Job, TaskState
from anyq.core.outbox import Outbox
from anyq.errors import AnyqError, NotFoundError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import event_log
from anyq.server.chronicle import Entry
from anyq.server.engine import Engine, log
from anyq.server.homes import Homes
from anyq.server.recipes import Cookbook

LETTERS_PER_ROUND = 100
PATIENCE_S = 5  # How long an answer waits for its job's files.
ROUND_S = 1  # How long the next round waits for the deliveries of this one.
FIRST_PAUSE_S = 1
LONGEST_PAUSE_S = 60

Letter = tuple[int, int, str]  # Its id, its job and its body.

_decode = msgspec.json.Decoder(list[Entry]).decode


class Delivery(msgspec.Struct):
    """What some letters put in the same files."""

    jobs: set[int] = set()
    letters: list[int] = []
    rescues: list[tuple[str, str | None, int]] = []  # A DAG's file, the text of its rescue file, and the umask.
    logs: dict[str, tuple[list[str], int]] = {}  # By path: the events, and the umask.

    def paths(self) -> tuple[str, ...]:
        return (*(dag for dag, _, _ in self.rescues), *self.logs)

    def absorb(self, other: "Delivery") -> None:
        self.jobs |= other.jobs
        self.letters += other.letters
        self.rescues += other.rescues
        for path, (events, _) in other.logs.items():
            self.logs[path][0].extend(events)


class Scribe:
    def __init__(self, engine: Engine, homes: Homes) -> None:
        self._engine, self._homes = engine, homes
        self._writers: dict[str, _Writer] = {}  # By owner.
        engine.outlets.append(self)
        self.restart()

    def restart(self) -> None:
        for owner in self._engine.store.addressees():
            writer = self._writer(owner)
            writer.may_have_some = True
            writer.wake()

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        owners, self._engine.chronicle.owners = self._engine.chronicle.owners, set()

        def begin() -> None:
            for owner in owners:
                self._writer(owner).wake()

        return begin

    async def caught_up(self, job: Job) -> None:
        """Return when the job's files tell all that has been committed, or when that takes too long."""
        if job.has_letters and job.owner in self._writers:
            await self._writers[job.owner].caught_up(job.id)

    def _writer(self, owner: str) -> "_Writer":
        if owner not in self._writers:
            self._writers[owner] = _Writer(self._engine, self._homes, owner)
        return self._writers[owner]


class _Writer:
    """For one owner."""

    def __init__(self, engine: Engine, homes: Homes, owner: str) -> None:
        self._engine = engine
        self._homes = homes
        self._owner = owner
        self.may_have_some = False  # Stored letters may have been written already.
        self._is_due = False
        self._is_running = False
        self._under_way: set[int] = set()  # Jobs.
        self._waiting: dict[asyncio.Event, int] = {}  # With the job that each waits for.
        self._folders = WeakValueDictionary[str, asyncio.Lock]()  # So that a folder that hangs takes one thread.
        self._retrying = asyncio.Lock()  # A deputy has few channels, and repeated tries must not take them all.

    def wake(self) -> None:
        self._is_due = True
        if not self._is_running:
            self._is_running = True
            self._engine.in_background(self._run())

    async def caught_up(self, job: int) -> None:
        if not self._is_running and job not in self._under_way:
            return
        written = asyncio.Event()
        self._waiting[written] = job
        self.wake()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(written.wait(), PATIENCE_S)
        finally:
            del self._waiting[written]

    async def _run(self) -> None:
        pause_s = FIRST_PAUSE_S
        while self._is_due:
            self._is_due = False
            try:
                await self._round()
            except Exception as error:
                pause_s = await self._pause(error, pause_s)
                self._is_due = True
        self._is_running = False

    async def _round(self) -> None:
        engine, busy = self._engine, set(self._under_way)
        waiting = {event: job for event, job in self._waiting.items() if job not in busy}
        may_have_some, self.may_have_some = self.may_have_some, False
        try:
            letters = await engine.reader.look_up(engine.store.letters, self._owner, LETTERS_PER_ROUND, busy)
            deliveries = await self._deliveries(letters)
        except Exception:
            self.may_have_some |= may_have_some
            raise
        if len(letters) == LETTERS_PER_ROUND:
            self._is_due = True
            self.may_have_some |= may_have_some
            waiting = {}
        self._under_way.update(job for _, job, _ in letters)
        for event, job in waiting.items():
            if job not in self._under_way:
                event.set()
        awaited = []
        for delivery in deliveries:
            events = [event for event, job in waiting.items() if job in delivery.jobs]
            task = engine.in_background(self._deliver(delivery, may_have_some, events))
            if not any(os.path.dirname(path) in self._folders for path in delivery.paths()):  # It would wait there.
                awaited.append(task)
        if awaited:
            await asyncio.wait(awaited, timeout=ROUND_S)

    async def _deliveries(self, letters: list[Letter]) -> list[Delivery]:
        numbers = {number for _, number, _ in letters}
        await self._engine.fetch(numbers)
        books = {}
        for number in numbers:
            with contextlib.suppress(NotFoundError):
                job = self._engine.job(number)
                books[number] = (job, self._engine.cookbook(job))
        return await asyncio.to_thread(_sorted_out, letters, books) if letters else []

    async def _deliver(self, delivery: Delivery, may_have_some: bool, waiting: list[asyncio.Event]) -> None:
        for dag, text, umask in delivery.rescues:  # Before the log, for whose last event a workflow may be waiting.
            await self._write(dag, "keep_rescue", (text, umask), (text, umask))
        for path, (events, umask) in delivery.logs.items():
            await self._write(path, "append_events", (events, umask, may_have_some), (events, umask, True))
        for event in waiting:
            event.set()
        self._engine.batch.delivered += [(number,) for number in delivery.letters]
        try:
            await self._engine.durable()
        except AnyqError as error:
            await self._pause(error, FIRST_PAUSE_S)
            self.may_have_some = True
        self._under_way -= delivery.jobs
        self.wake()

    async def _write(self, path: str, method: str, first: tuple[object, ...], again: tuple[object, ...]) -> None:
        """Until it succeeds or is known to be hopeless. `again` has the arguments for the later tries."""
        arguments, pause_s = first, FIRST_PAUSE_S
        while True:
            try:
                async with (
                    self._folders.setdefault(os.path.dirname(path), asyncio.Lock()),
                    self._retrying if pause_s > FIRST_PAUSE_S else contextlib.nullcontext(),
                ):
                    problem = await self._homes.of(self._owner).call(method, path, *arguments)
                break
            except Exception as error:
                arguments = again
                pause_s = await self._pause(error, pause_s)
        if problem:
            log.warning("cannot write an event log or a rescue file of %s: %s", self._owner, problem)

    async def _pause(self, error: Exception, pause_s: int) -> int:
        """Return the length of the next pause."""
        is_expected = isinstance(error, PoolUnreachable | OSError | AnyqError)
        log.warning("an event log of %s must wait: %s", self._owner, error, exc_info=not is_expected)
        await asyncio.sleep(pause_s)
        return min(2 * pause_s, LONGEST_PAUSE_S)


def _sorted_out(letters: list[Letter], books: dict[int, tuple[Job, Cookbook]]) -> list[Delivery]:
    """Jobs that write to the very same files share a delivery."""
    by_job: dict[int, Delivery] = {}
    for letter, number, body in letters:
        delivery = by_job.setdefault(number, Delivery(jobs={number}))
        delivery.letters.append(letter)
        if number in books:
            try:
                _add_entries(delivery, *books[number], _decode(body))
            except Exception:
                log.exception("some events of job %d cannot be written", number)
    by_paths: dict[tuple[str, ...], Delivery] = {}
    for delivery in by_job.values():
        if (first := by_paths.setdefault(delivery.paths(), delivery)) is not delivery:
            first.absorb(delivery)
    return list(by_paths.values())


def _add_entries(delivery: Delivery, job: Job, book: Cookbook, entries: list[Entry]) -> None:
    umask = book.spec.get("umask", 0o077)
    for entry in entries:
        if entry.kind == "ended" and (dag := book.spec["graph"].get("file")):
            text = None if entry.text == TaskState.DONE else event_log.rescue_text(book, job, entry.at)
            delivery.rescues.append((dag, text, umask))
        for path, event in event_log.events(book, entry):
            delivery.logs.setdefault(path, ([], umask))[0].append(event)
