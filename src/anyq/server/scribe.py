"""Delivers the chronicle's letters to their owners' files, with each owner's rights and at each owner's pace.

A letter is deleted only after it has been written. If that may have been cut short, the next try looks into the file.
"""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from anyq.core.model import Job, TaskState
from anyq.core.state import Outbox
from anyq.errors import AnyqError, NotFoundError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import event_log
from anyq.server.chronicle import Entry
from anyq.server.engine import Engine, log
from anyq.server.homes import Homes
from anyq.server.recipes import Cookbook

LETTERS_PER_ROUND = 100
PATIENCE_S = 5  # How long an answer waits for its job's files.
LONGEST_PAUSE_S = 60

_decode = msgspec.json.Decoder(list[Entry]).decode


class Scribe:
    def __init__(self, engine: Engine, homes: Homes) -> None:
        self._engine, self._homes = engine, homes
        self._waiting: dict[str, list[asyncio.Event]] = {}  # By each owner who is being served.
        engine.outlets.append(self)
        self.restart()

    def restart(self) -> None:
        for owner in self._engine.store.addressees():
            self._begin(owner, may_have_some=True)

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        owners, self._engine.chronicle.owners = self._engine.chronicle.owners, set()

        def begin() -> None:
            for owner in owners:
                self._begin(owner, may_have_some=False)

        return begin

    async def caught_up(self, job: Job) -> None:
        """Return when the job's files tell all that has been committed, or when that takes too long."""
        if job.has_letters and job.owner in self._waiting:
            self._waiting[job.owner].append(event := asyncio.Event())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(event.wait(), PATIENCE_S)

    def _begin(self, owner: str, may_have_some: bool) -> None:
        if owner not in self._waiting:
            self._waiting[owner] = []
            self._engine.in_background(self._serve(owner, may_have_some))

    async def _serve(self, owner: str, may_have_some: bool) -> None:
        engine, waiting, pause_s = self._engine, self._waiting[owner], 0.5
        while letters := engine.store.letters(owner, LETTERS_PER_ROUND):
            served = len(waiting) if len(letters) < LETTERS_PER_ROUND else 0
            try:
                await self._deliver(owner, letters, may_have_some)
                for _ in range(served):
                    waiting.pop(0).set()
                engine.batch.delivered += [(number,) for number, _, _ in letters]
                await engine.durable()
            except Exception as error:
                is_expected = isinstance(error, PoolUnreachable | OSError | AnyqError)
                log.warning("the event logs of %s must wait: %s", owner, error, exc_info=not is_expected)
                may_have_some, pause_s = True, min(2 * pause_s, LONGEST_PAUSE_S)
                await asyncio.sleep(pause_s)
            else:
                may_have_some, pause_s = False, 0.5
        for event in self._waiting.pop(owner):
            event.set()

    async def _deliver(self, owner: str, letters: list[tuple[int, int, str]], may_have_some: bool) -> None:
        home, entries = self._homes.of(owner), list[tuple[Job, Cookbook, Entry]]()
        for _, number, body in letters:
            with contextlib.suppress(NotFoundError):
                job = self._engine.job(number)
                entries += [(job, self._engine.cookbook(job), entry) for entry in _decode(body)]
        problems = []
        for job, book, entry in entries:  # Before the log, for whose last event a workflow may be waiting.
            if entry.kind == "ended" and (dag := book.spec["graph"].get("file")):
                text = None if entry.text == TaskState.DONE else event_log.rescue_text(book, job, entry.at)
                problems.append(await home.call("keep_rescue", dag, text, _umask(book)))
        for path, (events, umask) in (await asyncio.to_thread(_by_file, entries)).items():
            problems.append(await home.call("append_events", path, events, umask, may_have_some))
        if problem := next(filter(None, problems), None):
            log.warning("cannot write an event log or a rescue file of %s: %s", owner, problem)


def _by_file(entries: list[tuple[Job, Cookbook, Entry]]) -> dict[str, tuple[list[str], int]]:
    files: dict[str, tuple[list[str], int]] = {}
    for _, book, entry in entries:
        for path, event in event_log.events(book, entry):
            files.setdefault(path, ([], _umask(book)))[0].append(event)
    return files


def _umask(book: Cookbook) -> int:
    return book.spec.get("umask", 0o077)
