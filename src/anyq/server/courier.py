"""Carries tasks' files to and from one depot, and learns which folders it shares with this host."""

import asyncio
import base64
import contextlib
import hashlib
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from anyq.agent import parcel
from anyq.agent.launcher import explain
from anyq.agent.recipe import Task
from anyq.core.model import Attempt, End, Outcome, host_name, public_name
from anyq.errors import UnavailableError
from anyq.pools.adapter import PoolUnreachable
from anyq.server.channel import Channel, DepotError
from anyq.server.engine import Engine
from anyq.server.places import Afar
from anyq.server.shipments import Shipment, make_durable

FETCH_AT_ONCE = 500
MAX_REMEMBERED = 100_000
RECHECK_SHARING_S = {True: 3600, False: 60}


class Courier:
    """A coroutine raises PoolUnreachable if the depot cannot be reached. Nothing is lost, and it can be repeated."""

    def __init__(self, engine: Engine, place: Afar, own_software: bool, on_news: Callable[[], None]) -> None:
        self.engine, self.place, self.own_software, self.on_news = engine, place, own_software, on_news
        self._digests: dict[bytes, str] = {}  # By the names, sizes and times of a parcel's files.
        self._sharing: dict[str, tuple[bool, float]] = {}
        self._probes: dict[str, asyncio.Task[None]] = {}
        self._sending, self._fetching, self._clearing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._left_behind: set[int] = set()
        self._fetched: dict[int, tuple[End, Shipment]] = {}  # Home already, but not yet committed.
        self._has_swept = False

    def shipment(self, attempt: Attempt) -> Shipment:
        recipe, task = self.engine.recipe_and_task(attempt)
        return Shipment(recipe, task, public_name(attempt.pool), host_name(attempt.node or ""))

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
                await self.place.converse(lambda channel: self._send(channel, paths, names, problems))
        tasks = []
        for each in shipments:
            problem = next((problems[path] for path in each.inputs.values() if path in problems), None)
            folder = self.place.folder
            tasks.append(
                each.refused(folder, f"cannot send its input: {problem}") if problem else each.abroad(folder, names)
            )
        return tasks

    def _send(self, channel: Channel, paths: list[str], names: dict[str, str], problems: dict[str, str]) -> None:
        listings: dict[str, tuple[list[parcel.Entry], int]] = {}
        for path in paths:
            try:
                found = list(parcel.entries("", path))
            except OSError as error:
                problems[path] = explain(error)
                continue
            sizes = (
                len(parcel.header(name, each)) + each.st_size * stat.S_ISREG(each.st_mode) for name, _, each in found
            )
            listings[path] = (found, sum(sizes))
        cached = set(channel.call("cached", [size for _, size in listings.values()]))
        cached_sizes = {int(name.partition("-")[0]) for name in cached}
        if len(self._digests) > MAX_REMEMBERED:
            self._digests.clear()
        for path, (found, size) in listings.items():
            stamps = [(each, status.st_ino, status.st_size, status.st_ctime_ns) for _, each, status in found]
            stamp = hashlib.sha256(ascii(stamps).encode()).digest()
            try:
                if stamp not in self._digests and size in cached_sizes:  # Otherwise it is new, and is read only once.
                    self._digests[stamp] = _digest(found)
                if f"{size}-{self._digests.get(stamp)}" not in cached:
                    self._digests[stamp] = _put(channel, found)
                    cached.add(f"{size}-{self._digests[stamp]}")
                    cached_sizes.add(size)
                names[path] = f"{size}-{self._digests[stamp]}"
            except (parcel.SenderFailed, DepotError) as error:
                problems[path] = str(error)

    async def bring_home(self, ends: list[End]) -> list[End]:
        """Fetch what these attempts wrote, and return their ends as they then stand. `clear` follows their commit."""
        async with self._fetching:
            attempts = self.engine.state.attempts
            wanted = {end.attempt: end for end in ends if end.attempt in attempts and end.attempt not in self._fetched}
            due = [(end, each) for end in wanted.values() if (each := self.shipment(attempts[end.attempt]))]
            for first in range(0, len(due), FETCH_AT_ONCE):
                some = due[first : first + FETCH_AT_ONCE]
                problems = await self.place.converse(partial(_fetch, [each for _, each in some]))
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
                for attempt in self._fetched.keys() & over:
                    self._fetched.pop(attempt)[1].forget()
                async with self._clearing:
                    if over := list(self._left_behind.intersection(over)):
                        await self.place.call("clear", over)
                        self._left_behind.difference_update(over)

    async def tail(self, attempt: Attempt, stream: str, offset: int) -> bytes:
        return base64.b64decode(await self.place.call("tail", attempt.id, stream, offset))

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
                await asyncio.to_thread(os.mknod, token, 0o600 | stat.S_IFREG)
                verdict = await self.place.call("sees", token)
            except OSError:
                verdict = False
            finally:
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(os.unlink, token)
            is_news = self._sharing.get(folder, (None,))[0] != verdict
            self._sharing[folder] = (verdict, time.monotonic())
            if is_news:
                self.on_news()
        except PoolUnreachable:
            pass
        finally:
            del self._probes[folder]


def _digest(found: list[parcel.Entry]) -> str:
    digest = hashlib.sha256()
    try:
        parcel.pack(found, digest.update)
    except OSError as error:
        raise parcel.SenderFailed(explain(error)) from error
    return digest.hexdigest()


def _put(channel: Channel, found: list[parcel.Entry]) -> str:
    channel.ask("put")
    try:
        digest = parcel.send(channel.sink, found)
    except parcel.SenderFailed:
        with contextlib.suppress(DepotError):
            channel.answer()
        raise
    channel.answer()
    return digest


def _fetch(shipments: list[Shipment], channel: Channel) -> list[str | None]:
    channel.ask("fetch", [each.task.attempt for each in shipments])
    channel.sink.flush()
    written: list[str] = []
    problems = [each.receive(channel.source, written) for each in shipments]
    channel.answer()
    make_durable(written)
    return problems
