"""Puts an Executor's workers through to it. Both call the server, which carries their bytes and reads none of them.

An executor keeps one line open. On it, it lists its jobs, and the server rings with a ticket for each worker that
calls; the executor then calls again with that ticket. Every caller first gets one line of JSON in answer.
"""

import asyncio
import contextlib
import json
import re
import secrets
import socket
from collections import Counter
from typing import TypedDict

import msgspec
from litestar import put
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

from anyq.agent.relay import Stream
from anyq.core.model import Demand
from anyq.errors import AnyqError, InputError
from anyq.server import rights
from anyq.server.desk import Desk
from anyq.server.door import Caller, join
from anyq.server.signin.person import Person
from anyq.server.web import AnyRequest, Reply, reply

GRACE_S = 10  # For an executor to call again, before its workers are ended.
RING_S = 60
LOOK_EVERY_S = 0.25
MAX_LINES_EACH = 5000  # Of one user.


class Pass(TypedDict):
    who: str
    secret: str
    pin: str


class Passes(TypedDict):
    executor: Pass
    worker: Pass


class Subscriber:
    """One executor."""

    def __init__(self, user: str) -> None:
        self.person = Person(user=user, how="executor")
        self.line: asyncio.StreamWriter | None = None
        self.jobs: list[int] = []
        self.rings: dict[str, asyncio.Future[tuple[Stream, asyncio.Event]]] = {}


class Switchboard:
    def __init__(self, desk: Desk) -> None:
        self.desk, self.engine, self.site = desk, desk.engine, desk.site
        self._subscribers: dict[str, Subscriber] = {}  # By "USER:NAME".
        self._lines = Counter[str]()
        self.site.door.roles |= {"executor": self._answer, "worker": self._answer}

    def passes(self, name: str, person: Person) -> Passes:
        if not re.fullmatch("[0-9a-f]{32}", name):
            raise InputError("an executor's name is 32 hexadecimal digits, chosen at random")
        self.desk.whose(Demand(), person)
        found = {role: self.site.door.credentials(f"{role}:{person.user}:{name}") for role in ("executor", "worker")}
        return msgspec.convert(found, Passes)

    async def _answer(self, caller: Caller, stream: Stream) -> None:
        role, _, key = caller.who.partition(":")
        user = key.rpartition(":")[0]
        self._lines[user] += 1
        try:
            if line := stream[1].get_extra_info("socket"):  # Behind a relay, that does it.
                line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if self._lines[user] > MAX_LINES_EACH:
                _say(stream[1], refused=f"you have over {MAX_LINES_EACH:,} connections of executors and workers")
            elif role == "worker":
                await self._put_through(key, stream)
            elif caller.ticket is None:
                await self._attend(key, self._subscribers.setdefault(key, Subscriber(user)), stream)
            elif (known := self._subscribers.get(key)) and (ring := known.rings.get(caller.ticket)) and not ring.done():
                ring.set_result((stream, is_over := asyncio.Event()))
                await is_over.wait()
        finally:
            self._lines[user] -= 1

    async def _attend(self, key: str, subscriber: Subscriber, stream: Stream) -> None:
        reader, writer = stream
        if subscriber.line is not None:
            subscriber.line.close()
        subscriber.line = writer
        _say(writer, connected=True)
        for ticket in subscriber.rings:
            _say(writer, ring=ticket)
        opener = asyncio.create_task(self._open_ways(subscriber))
        try:
            with contextlib.suppress(OSError, ValueError):
                while line := await reader.readline():
                    subscriber.jobs = msgspec.json.decode(line, type=dict[str, list[int]]).get("jobs", [])
        finally:
            opener.cancel()
        writer.close()
        await asyncio.sleep(GRACE_S)
        if subscriber.line is writer:
            del self._subscribers[key]
            for job in self._live_jobs(subscriber):
                with contextlib.suppress(AnyqError):
                    await self.desk.act("cancel", job, None, False, subscriber.person)

    def _live_jobs(self, subscriber: Subscriber) -> list[int]:
        jobs = (self.engine.state.jobs.get(number) for number in subscriber.jobs[:MAX_LINES_EACH] if number > 0)
        return [job.id for job in jobs if job and rights.owns(self.site.config, subscriber.person, job)]

    async def _open_ways(self, subscriber: Subscriber) -> None:
        """A forwarded worker comes in as a pilot would, and there may never have been one."""
        while True:
            attempts = self.engine.state.attempts_of
            pools = {each.pool for job in self._live_jobs(subscriber) for each in attempts.get(job, {}).values()}
            for pool in pools & self.site.drivers.keys():
                self.site.drivers[pool].tenancy(subscriber.person.user).way_in.is_wanted.set()
            await asyncio.sleep(LOOK_EVERY_S)

    async def _put_through(self, key: str, worker: Stream) -> None:
        for _ in range(int(GRACE_S / LOOK_EVERY_S)):  # After a restart, it may be here before its executor.
            if key in self._subscribers:
                break
            await asyncio.sleep(LOOK_EVERY_S)
        if (subscriber := self._subscribers.get(key)) is None or subscriber.line is None:
            _say(worker[1], refused="its executor is gone")
            return
        ticket = secrets.token_hex(16)
        ring = subscriber.rings[ticket] = asyncio.get_running_loop().create_future()
        _say(subscriber.line, ring=ticket)
        try:
            executor, is_over = await asyncio.wait_for(ring, RING_S)
        finally:
            del subscriber.rings[ticket]
        try:
            for _, writer in (worker, executor):
                _say(writer, connected=True)
            await join(worker, executor)
        finally:
            is_over.set()


def _say(writer: asyncio.StreamWriter, **message: object) -> None:
    if not writer.is_closing():
        writer.write(json.dumps(message).encode() + b"\n")


def routes(desk: Desk) -> list[HTTPRouteHandler]:
    switchboard = Switchboard(desk)

    @put("/switchboards/{name:str}", opt={"scope": "create", "gives": Passes})
    async def passes(request: AnyRequest, name: FromPath[str]) -> Reply:
        """The secrets with which a Python executor and its workers are put through to each other."""
        return reply(switchboard.passes(name, request.user))

    return [passes]
