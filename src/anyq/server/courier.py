"""Carries tasks' files to and from one depot, and learns which folders it shares with this host."""

import asyncio
import base64
import contextlib
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from msgspec.structs import replace

from anyq.agent.placing import Ending
from anyq.agent.recipe import Json, Task
from anyq.core import control
from anyq.core.model import Attempt, End, Outcome, Stop, host_name, public_name
from anyq.errors import UnavailableError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import wallet
from anyq.server.channel import DepotError
from anyq.server.engine import Engine, log
from anyq.server.homes import Home
from anyq.server.places import Afar
from anyq.server.shipments import Shipment
from anyq.server.transfers import LOOK_EVERY_S, Transfers

Result = TypeVar("Result")

FETCH_AT_ONCE = 500
LARGE_BYTES = 2**24  # Jobs that share a larger input wait for each other, so that it is sent once.
CANCEL_GRACE_S = 10  # For the output of cancelled tasks to come home.
SWEEP_EVERY_S = 3600
RETRY_S = 2.0
RENEW_POSTPONEMENT_S = 5  # It lapses by itself if the server stops.
MAX_TEXT_CHARS = 4000
RECHECK_SHARING_S = {True: 3600, False: 60}


class Courier:
    """A coroutine raises PoolUnreachable if the depot cannot be reached. Nothing is lost, and it can be repeated.

    It may take any time for one job, whose files may be on a mount that hangs. Other jobs' calls go on meanwhile.
    """

    def __init__(
        self, engine: Engine, place: Afar, home: Home, own_software: bool, on_news: Callable[[], None]
    ) -> None:
        self.engine, self.place, self.home, self.own_software, self.on_news = engine, place, home, own_software, on_news
        self._sharing: dict[str, tuple[bool, float]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._transfers = Transfers(place, home)
        self._locks: WeakValueDictionary[tuple[str, int | str], asyncio.Lock] = WeakValueDictionary()
        self._postponed: set[int] = set()  # Jobs.
        self._clearing = asyncio.Lock()
        self._left_behind: set[int] = set()
        self._fetched: dict[int, tuple[End, Shipment]] = {}  # Home already, but not yet committed.
        self._sweep_at = 0.0

    def shipment(self, attempt: Attempt) -> Shipment:
        recipe, task = self.engine.recipe_and_task(attempt)
        return Shipment(recipe, task, public_name(attempt.pool), host_name(attempt.node or ""))

    def adapt(self, recipe: Json) -> None:
        recipe["own_software"] = self.own_software
        recipe.pop("keep_since", None)  # Earlier output is here, where `send_out` keeps it.
        recipe["variables"] = wallet.variables(self.engine.job(recipe["job"]).credentials, self.place.folder)

    async def send_credentials(self, jobs: Iterable[int]) -> None:
        if any(job.credentials for job in map(self.engine.state.jobs.get, jobs) if job):
            await self.home.wallet.deliver(self.place)

    async def send_out(self, shipments: list[Shipment]) -> list[Task]:
        """Make sure that the depot has every input of these tasks of one job, and return them as they are to run."""
        await self._sweep()
        numbers = [shipment.task.attempt for shipment in shipments]
        tasks = await _unless(lambda: not self._unfinished(numbers), self._send_out(shipments))
        return tasks or [shipment.refused(self.place.folder, "it was withdrawn") for shipment in shipments]

    async def _send_out(self, shipments: list[Shipment]) -> list[Task]:
        refusals: dict[int, str] = {}
        if again := [shipment for shipment in shipments if shipment.has_earlier_output]:
            unkept = await self.home.call("keep_earlier_output", [shipment.waybill for shipment in again])
            for shipment, problem in zip(again, unkept, strict=True):
                if problem:
                    refusals[shipment.task.attempt] = f"cannot keep its earlier output: {problem}"
        paths = list(dict.fromkeys(path for shipment in shipments for _, path in shipment.inputs))
        names, problems = await self._send(shipments[0].author.job, paths) if paths else ({}, {})
        tasks = []
        for shipment in shipments:
            if problem := next((problems[path] for _, path in shipment.inputs if path in problems), None):
                tasks.append(shipment.refused(self.place.folder, f"cannot send its input: {problem}"))
            elif refusal := refusals.get(shipment.task.attempt):
                tasks.append(shipment.refused(self.place.folder, refusal))
            else:
                tasks.append(shipment.abroad(self.place.folder, names))
        return tasks

    async def _send(self, job: int, paths: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        on_hang = partial(self._note_hang, job, paths)
        async with self._lock("send", job):  # Or its tasks might take every channel, and each send what they share.
            names, problems = await self._transfers.run("send", paths, LARGE_BYTES, on_hang=on_hang)
            for path in [path for path in paths if path not in names and path not in problems]:
                async with self._lock("input", path):
                    name, problem = await self._transfers.run("send", [path], None, on_hang=on_hang)
                names |= name
                problems |= problem
        return names, problems

    def _note_hang(self, job: int, paths: list[str]) -> None:
        if job not in self._postponed:
            self._postponed.add(job)
            self.engine.in_background(self._postpone_until_sent(job, paths))

    async def _postpone_until_sent(self, number: int, paths: list[str]) -> None:
        """Or its tasks would keep their cores, and their places in the queue, for as long as the mount hangs."""
        more = f" or one of {len(paths) - 1:,} more" if len(paths) > 1 else ""
        note = _storable(f"the file system of its input {paths[0]!r}{more} does not answer; it goes on when that does")
        sending = asyncio.create_task(self._send(number, paths))
        try:
            with contextlib.suppress(UnavailableError):
                while (job := self.engine.state.jobs.get(number)) and not job.is_finished:
                    now = time.time()
                    with self.engine.changing() as state:
                        if sending.done():
                            sending.exception()  # Its tasks will meet any problem themselves.
                            control.postpone(state, job, now, now, "")
                            return
                        control.postpone(state, job, now + 2 * RENEW_POSTPONEMENT_S, now, note)
                    await asyncio.wait([sending], timeout=RENEW_POSTPONEMENT_S)
        finally:
            sending.cancel()
            self._postponed.discard(number)

    async def _sweep(self) -> None:
        """Remove what attempts have left that ended without word to us, as before a restart."""
        async with self._lock("sweep", 0):
            if time.monotonic() >= self._sweep_at:
                found = await self.place.call("sweep")
                self._sweep_at = time.monotonic() + SWEEP_EVERY_S
                self.engine.in_background(self.clear(set(found).difference(self.engine.state.attempts)))

    async def bring_home(self, ends: list[End]) -> list[End]:
        """Fetch what these attempts wrote, and return their ends as they then stand. `clear` follows their commit."""
        by_job = defaultdict(list)
        for end in ends:
            if attempt := self.engine.state.attempts.get(end.attempt):
                by_job[attempt.job].append(end)
        for job, own in by_job.items():
            await self._bring_job_home(job, own)
        return [self._fetched[end.attempt][0] if end.attempt in self._fetched else end for end in ends]

    async def _bring_job_home(self, job: int, ends: list[End]) -> None:
        wanted_at = time.monotonic()

        def is_given_up() -> bool:
            nonlocal wanted_at
            attempts = self._unfinished(end.attempt for end in ends)
            if any(attempt.stop is not Stop.CANCEL for attempt in attempts):
                wanted_at = time.monotonic()
            return not attempts or time.monotonic() > wanted_at + CANCEL_GRACE_S

        await _unless(is_given_up, self._fetch(job, ends))
        for end, shipment in self._unfetched(ends):
            await self._keep(replace(end, outcome=Outcome.CANCELLED), shipment, "it was cancelled before that was done")

    async def _fetch(self, job: int, ends: list[End]) -> None:
        async with self._lock("fetch", job):
            for first in range(0, len(ends), FETCH_AT_ONCE):
                if not (due := self._unfetched(ends[first : first + FETCH_AT_ONCE])):
                    continue
                waybills = [shipment.waybill for _, shipment in due]
                endings = [Ending.of(end.outcome, end.exit_code) for end, _ in due]
                results = await self._transfers.run("fetch", waybills, endings)
                for (end, shipment), (problem, notes, logged) in zip(due, results, strict=True):
                    all_notes = "\n".join(filter(None, (end.file_notes, notes)))
                    noted = replace(end, file_notes=_storable(all_notes) or None, logged=logged and _storable(logged))
                    if problem:
                        await self._keep(replace(noted, outcome=Outcome.BROKEN), shipment, problem)
                    else:
                        self._fetched[end.attempt] = (noted, shipment)

    async def _keep(self, end: End, shipment: Shipment, problem: str) -> None:
        await self.place.call("keep", end.attempt)
        detail = f"cannot bring its output home ({problem}); it is kept there in {self.place.folder}/kept/{end.attempt}"
        self._fetched[end.attempt] = (replace(end, detail=_storable(detail)), shipment)

    def _unfetched(self, ends: list[End]) -> list[tuple[End, Shipment]]:
        attempts = self.engine.state.attempts
        due = [end for end in ends if end.attempt in attempts and end.attempt not in self._fetched]
        return [(end, shipment) for end in due if (shipment := self.shipment(attempts[end.attempt]))]

    def _unfinished(self, numbers: Iterable[int]) -> list[Attempt]:
        attempts = self.engine.state.attempts
        return [attempts[number] for number in numbers if number in attempts]

    def _lock(self, purpose: str, subject: int | str) -> asyncio.Lock:
        return self._locks.setdefault((purpose, subject), asyncio.Lock())

    async def clear(self, attempts: Iterable[int] = ()) -> None:
        """Remove what these attempts, and all whose files are home, have left, once their ends are committed."""
        self._left_behind.update(attempts)
        over = [each for each in self._left_behind.union(self._fetched) if each not in self.engine.state.attempts]
        with contextlib.suppress(PoolUnreachable, DepotError, UnavailableError):  # The next call will see to them.
            if over:
                await self.engine.durable()
                self._left_behind.update(over)
                if notes := [
                    path for each in self._fetched.keys() & over for path in self._fetched.pop(each)[1].kept_notes()
                ]:
                    await self.home.call("remove", notes)
                async with self._clearing:
                    if over := list(self._left_behind.intersection(over)):
                        await self.place.call("clear", over)
                        self._left_behind.difference_update(over)

    async def tail(self, attempt: Attempt, stream: str, offset: int) -> bytes:
        return base64.b64decode(await self.place.call("tail", attempt.id, stream, offset))

    async def tail_size(self, attempt: Attempt, stream: str) -> int:
        return int(await self.place.call("tail_size", attempt.id, stream))

    def shares(self, folder: str) -> bool | None:
        """None until it has been seen either way; `on_news` says when it has."""
        verdict, at = self._sharing.get(folder, (None, 0.0))
        if (verdict is None or time.monotonic() > at + RECHECK_SHARING_S[verdict]) and folder not in self._probes:
            self._probes[folder] = asyncio.create_task(self._probe(folder))
        return verdict

    async def probed(self, timeout_s: float) -> None:
        if self._probes:
            await asyncio.wait(list(self._probes.values()), timeout=timeout_s)

    async def _probe(self, folder: str) -> None:
        """The same path proves nothing. A file that we make here must show there."""
        token = os.path.join(folder, f".anyq-probe-{secrets.token_hex(8)}")
        try:
            await self.place.call("facts")
            try:
                await self.home.call("make", token)
                verdict = await self.place.call("sees", token)
            except OSError:
                verdict = False
            finally:
                with contextlib.suppress(OSError):
                    await self.home.call("remove", [token])
            is_news = self._sharing.get(folder, (None,))[0] != verdict
            self._sharing[folder] = (verdict, time.monotonic())
            if is_news:
                self.on_news()
        except PoolUnreachable:
            pass
        finally:
            del self._probes[folder]


async def patiently(call: Callable[[], Awaitable[Result]]) -> Result:
    """Repeat a courier's call until the depot answers."""
    while True:
        try:
            return await call()
        except (PoolUnreachable, DepotError) as error:
            log.warning("files wait: %s", error)
            await asyncio.sleep(RETRY_S)


async def _unless(is_given_up: Callable[[], bool], work: Coroutine[Any, Any, Result]) -> Result | None:
    task = asyncio.create_task(work)
    try:
        while True:
            await asyncio.wait([task], timeout=LOOK_EVERY_S)
            if task.done():
                return task.result()
            if is_given_up():
                return None
    finally:
        task.cancel()


def _storable(text: str) -> str:
    return text[:MAX_TEXT_CHARS].encode(errors="backslashreplace").decode()
