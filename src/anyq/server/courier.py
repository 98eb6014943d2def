"""Carries tasks' files to and from one depot, and learns which folders it shares with this host."""

import asyncio
import base64
import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from anyq.agent.recipe import Json, Task
from anyq.core.model import Attempt, End, Outcome, host_name, public_name
from anyq.errors import UnavailableError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import wallet
from anyq.server.channel import DepotError
from anyq.server.engine import Engine
from anyq.server.homes import Home
from anyq.server.places import Afar
from anyq.server.shipments import Shipment

FETCH_AT_ONCE = 500
RECHECK_SHARING_S = {True: 3600, False: 60}


class Courier:
    """A coroutine raises PoolUnreachable if the depot cannot be reached. Nothing is lost, and it can be repeated."""

    def __init__(
        self, engine: Engine, place: Afar, home: Home, own_software: bool, on_news: Callable[[], None]
    ) -> None:
        self.engine, self.place, self.home, self.own_software, self.on_news = engine, place, home, own_software, on_news
        self._sharing: dict[str, tuple[bool, float]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._sending, self._fetching, self._clearing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._left_behind: set[int] = set()
        self._fetched: dict[int, tuple[End, Shipment]] = {}  # Home already, but not yet committed.
        self._has_swept = False

    def shipment(self, attempt: Attempt) -> Shipment:
        recipe, task = self.engine.recipe_and_task(attempt)
        return Shipment(recipe, task, public_name(attempt.pool), host_name(attempt.node or ""))

    def adapt(self, recipe: Json) -> None:
        recipe["own_software"] = self.own_software
        recipe["variables"] = wallet.variables(self.engine.job(recipe["job"]).credentials, self.place.folder)

    async def send_credentials(self, jobs: Iterable[int]) -> None:
        if any(job.credentials for job in map(self.engine.state.jobs.get, jobs) if job):
            await self.home.wallet.deliver(self.place)

    async def send_out(self, shipments: list[Shipment]) -> list[Task]:
        """Make sure that the depot has every input, and return the tasks as they are to be run there."""
        paths = list(dict.fromkeys(path for each in shipments for path in each.inputs.values()))
        names: dict[str, str] = {}
        problems: dict[str, str] = {}
        if not self._has_swept:
            await self.clear(
                [each for each in await self.place.call("sweep") if each not in self.engine.state.attempts]
            )
            self._has_swept = True
        if paths:
            async with self._sending:  # Or two tasks might each send what they share.
                names, problems = await self.home.with_depot(self.place, "send", paths)
        tasks = []
        for each in shipments:
            problem = next((problems[path] for path in each.inputs.values() if path in problems), None)
            folder = self.place.folder
            tasks.append(
                each.refused(folder, f"cannot send its input: {problem}") if problem else each.abroad(folder, names)
            )
        return tasks

    async def bring_home(self, ends: list[End]) -> list[End]:
        """Fetch what these attempts wrote, and return their ends as they then stand. `clear` follows their commit."""
        async with self._fetching:
            attempts = self.engine.state.attempts
            wanted = {end.attempt: end for end in ends if end.attempt in attempts and end.attempt not in self._fetched}
            due = [(end, each) for end in wanted.values() if (each := self.shipment(attempts[end.attempt]))]
            for first in range(0, len(due), FETCH_AT_ONCE):
                some = due[first : first + FETCH_AT_ONCE]
                problems = await self.home.with_depot(self.place, "fetch", [each.waybill for _, each in some])
                for (end, shipment), problem in zip(some, problems, strict=True):
                    self._fetched[end.attempt] = (await self._kept(end, problem) if problem else end, shipment)
            return [self._fetched[end.attempt][0] if end.attempt in self._fetched else end for end in ends]

    async def _kept(self, end: End, problem: str) -> End:
        with contextlib.suppress(DepotError):
            await self.place.call("keep", end.attempt)
        where = f"{self.place.folder}/kept/{end.attempt}"
        detail = f"cannot bring its output home ({problem}); it is kept there in {where}"
        return replace(end, outcome=Outcome.BROKEN, detail=detail.encode(errors="backslashreplace").decode())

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
