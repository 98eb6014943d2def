"""The server's end of agents' connections."""

import asyncio
import os
import secrets
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

import msgspec

from anyq.agent.relay import Stream
from anyq.agent.service import PROTOCOL, SILENCE_S
from anyq.agent.supervisor import GRACE_S
from anyq.config import AgentsConfig, BatchConfig, Config, LocalConfig
from anyq.config.clouds import CloudConfig
from anyq.core import lanes, pilots
from anyq.core.model import CREW, QUOTA, Attempt, host_name, public_name
from anyq.core.outbox import Outbox
from anyq.errors import UnavailableError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import admission, doubt
from anyq.server.admission import Hello
from anyq.server.amendments import Amendments
from anyq.server.channel import Channel
from anyq.server.connection import Connection
from anyq.server.courier import Courier
from anyq.server.door import Caller, join
from anyq.server.engine import Engine, log
from anyq.server.homes import Homes
from anyq.server.places import Afar
from anyq.server.trunk import Branch

Key = tuple[str, str]

DEPOT_TIMEOUT_S = 60
ADMITTED_AT_ONCE = 8
CALLS_REMEMBERED_S = 300
GRACE_MARGIN_S = GRACE_S + 5  # For a cut-off agent to have ended its tasks.


class Update(msgspec.Struct):
    """With only a number, it is a heartbeat. One without a number gets no answer."""

    sequence: int = 0
    report: lanes.Report | None = None
    changed: admission.Attributes | None = None


class Refused(Exception):
    pass


class Surroundings(Protocol):
    @property
    def config(self) -> Config: ...

    homes: Homes
    bundle: str

    def courier_of(self, pool: str, user: str) -> Courier | None: ...

    def agents_changed(self) -> None: ...

    def sharing_changed(self) -> None: ...


_decode_hello = msgspec.json.Decoder(Hello).decode
_decode_update = msgspec.json.Decoder(Update).decode


class Agents:
    def __init__(self, engine: Engine, site: Surroundings) -> None:
        self.engine, self.site = engine, site
        self.connections: dict[Key, Connection] = {}
        self.departed: set[Key] = set()
        self._with_couriers: set[Key] = set()
        self._unconfirmed: set[Key] = set()
        self._tickets: dict[str, asyncio.Future[socket.socket]] = {}
        self._silent_since: dict[Key, float] = {}
        self._called_at: OrderedDict[Key, float] = OrderedDict()
        self.amendments = Amendments(engine, lambda: site.config)
        self._admitting = asyncio.Semaphore(ADMITTED_AT_ONCE)

    def has_couriers(self) -> bool:
        """Whether any agent may be on a host that does not share this one's folders."""
        return any(self.connections.get(key) for key in self._with_couriers)

    def restart(self) -> None:
        self.hang_up(lambda _: True)

    def hang_up(self, is_meant: Callable[[str], bool]) -> None:
        """The agents of these pools will call again, and be taken in afresh."""
        for key in [key for key in self.connections if is_meant(public_name(key[0]))]:
            self.connections.pop(key).close()
            lanes.disconnected(self.engine.state, key, time.time())

    async def serve(self, caller: Caller | None, stream: Stream) -> None:
        if caller is not None and caller.ticket is not None:
            await self._take_depot(caller.ticket, stream)
            return
        (reader, writer), key, connection = stream, ("", ""), None
        try:
            line = await asyncio.wait_for(reader.readuntil(), SILENCE_S if caller else None)
            async with self._admitting:  # Thousands call at once after a restart, and requests must get in between.
                await self.engine.passes.give_way()
                await self.engine.passes.between()
                hello = _decode_hello(line)
                if writer.is_closing() or (caller and self._is_overtaken(caller, hello)):
                    return
                key, connection = self._admit(caller, hello, writer)
            if caller:
                self._called_at[hello.pool, hello.node] = caller.called_at
                self._called_at.move_to_end((hello.pool, hello.node))
                connection.watch(SILENCE_S)
            del line, hello
            await self._hear(key, connection, reader)
        except Refused as refusal:  # It ends the agent's tasks, which our successor may have given it.
            if self.engine.is_owner() and not writer.is_closing():
                writer.write(msgspec.json.encode({"refused": str(refusal)}) + b"\n")
        except (asyncio.IncompleteReadError, OSError, UnavailableError, asyncio.CancelledError):
            pass
        except (msgspec.DecodeError, asyncio.LimitOverrunError) as error:
            log.error("an agent sent something malformed: %s", error)
        finally:
            writer.close()
            if connection is not None:
                connection.close()
                if self.connections.get(key) is connection:
                    self._lose(key)

    async def _hear(self, key: Key, connection: Connection, reader: asyncio.StreamReader) -> None:
        transport, shortcut = connection.writer.transport, partial(self._take_news, key, connection)
        for lines_read in count(2):  # The greeting and the hello have been.
            if isinstance(transport, Branch):
                transport.offer_to(shortcut, lines_read)
            update = _decode_update(await reader.readuntil())
            connection.heard_at = time.monotonic()
            if update.report and self.engine.passes.is_under_way:
                await self.engine.passes.between()
            if not self._take_update(key, connection, update):
                return

    def _take_news(self, key: Key, connection: Connection, text: bytes) -> bool:
        """Anything but one update without a report is left for `_hear`."""
        try:
            update = None if b'"report"' in text else _decode_update(text)
        except msgspec.DecodeError:
            return False
        return update is not None and not update.report and self._take_update(key, connection, update)

    def _take_update(self, key: Key, connection: Connection, update: Update) -> bool:
        """Say whether the connection still counts."""
        if self.connections.get(key) is not connection or key not in self.engine.state.agents:
            return False
        connection.heard_at = time.monotonic()
        if update.changed:
            self.amendments.note(key, update.changed)
        if update.sequence and (update.report or not connection.answer_at_once(update.sequence)):
            self._take(key, connection, update.sequence, update.report)
        return True

    def _is_overtaken(self, caller: Caller, hello: Hello) -> bool:
        """A relay can hold a greeting back until the agent has called again. It would then disown running tasks."""
        too_old = time.monotonic() - CALLS_REMEMBERED_S
        while self._called_at and next(iter(self._called_at.values())) < too_old:
            self._called_at.popitem(last=False)
        return caller.called_at < self._called_at.get((hello.pool, hello.node), too_old)

    def _take(self, key: Key, connection: Connection, sequence: int, report: lanes.Report | None) -> None:
        if report and self.engine.is_shared and key[0].endswith(CREW):
            doubt.temper(report, self.engine.state.attempts, time.time())
        if report:
            with self.engine.changing() as state:
                connection.sort_out(sequence, report)
                lanes.reported(state, key, report, time.time())
        else:
            connection.sort_out(sequence, lanes.Report())
        self._confirm(key)

    def _lose(self, key: Key) -> None:
        del self.connections[key]
        self._with_couriers.discard(key)
        with self.engine.changing() as state:
            lanes.disconnected(state, key, time.time())
        if isinstance(self.site.config.pools.get(key[0]), AgentsConfig):
            self.departed.add(key)
            self._forget_if_idle(key)
        self.site.agents_changed()

    def forget_departed(self) -> None:
        """An agent that was started by hand need not come back. Its node goes once no task has any part of it."""
        self.departed = {
            key for key in self.departed if key[0] in self.engine.state.pools and key not in self.connections
        }
        for key in list(self.departed):
            self._forget_if_idle(key)

    def _forget_if_idle(self, key: Key) -> None:
        if key not in self.engine.state.attempts_on:
            self.departed.remove(key)
            with self.engine.changing() as state:
                lanes.remove(state, key, (), "", time.time())

    def _admit(self, caller: Caller | None, hello: Hello, writer: asyncio.StreamWriter) -> tuple[Key, Connection]:
        engine, config, now = self.engine, self.site.config.pools.get(hello.pool), time.time()
        role, pool, number = (
            caller.who.split(":") if caller and caller.who.count(":") == 2 else ("local", hello.pool, "")
        )
        if (hello.protocol, hello.instance, hello.pool) != (PROTOCOL, engine.store.instance, pool):
            raise Refused("it belongs to another pool, store or release")
        if caller is None and hello.bundle != os.path.basename(self.site.bundle):
            raise Refused("it is of another release; a new agent will take up its tasks")
        pilot: Attempt | None = None
        if role == "pilot" and isinstance(config, BatchConfig | CloudConfig):
            pilot, in_cloud = engine.state.attempts.get(int(number)), isinstance(config, CloudConfig)
            if pilot is None or pilot.pool != pool + QUOTA * in_cloud or not hello.node.endswith(f"#{number}"):
                raise Refused("its pilot is over")
            job, demand = engine.state.jobs[pilot.job], engine.state.shapes[pilot.shape].demand
            origin = engine.state.pools[pool]
            kind, gpus = (
                admission.in_vm(hello, origin, config, job, demand, engine.is_shared)
                if isinstance(config, CloudConfig)
                else admission.in_pilot(engine.state, hello, origin, config, job, demand, engine.is_shared)
            )
        elif (role == "agent" and isinstance(config, AgentsConfig)) or (
            caller is None and isinstance(config, LocalConfig)
        ):
            kind, gpus = admission.machine(hello, config, engine.is_shared)
        else:
            raise Refused(f"pool {pool} takes no such agent")
        key = (pool + CREW if pilot else pool, hello.node)
        owner = engine.state.jobs[pilot.job].owner if pilot else ""
        courier = self.site.courier_of(pool, owner) if pilot else None
        if pilot and engine.is_shared:
            self._doubt(hello, pilot, key)
        # A shared server's agents serve everybody, and so have no depot. A VM serves one user.
        if hello.facts.depot and (
            isinstance(config, CloudConfig) or (isinstance(config, AgentsConfig) and not engine.is_shared)
        ):
            place = Afar(lambda: self._open_depot(key), DEPOT_TIMEOUT_S, folder=hello.facts.depot)
            courier = Courier(
                engine, place, self.site.homes.of(owner), not config.shares_software, self.site.sharing_changed
            )
        welcome = {
            "gpus": gpus,
            "grace_s": config.disconnect_grace if caller else None,
            "terms": admission.terms(config, hello, kind.capacity, engine.is_shared)
            | {"has_standby": bool(caller and self.site.config.server.store)},
        }
        connection = Connection(engine, key, hello.pid, writer, welcome, courier)
        connection.owns_courier = not isinstance(config, BatchConfig)  # A batch pool's pilots share their pool's.
        connection.on_confirmable = lambda: self._confirm(key)
        with engine.changing() as state:
            if pilot:
                pilots.connected(state, pilot, host_name(hello.node), now)
            connection.sort_out(hello.sequence, hello.holdings)
            lanes.connected(state, key[0], kind, hello.holdings, now, pilot)
        if key in self.connections:
            self.connections[key].close()
        self.connections[key] = connection
        if courier is not None and key[0] in self.site.config.pools:
            self._with_couriers.add(key)
        self._silent_since.pop(key, None)
        self.amendments.forget(key)
        self._unconfirmed.add(key)
        if caller is None:
            self.site.agents_changed()
        return key, connection

    def _doubt(self, hello: Hello, pilot: Attempt, key: Key) -> None:
        state = self.engine.state
        crew = {each.key for each in state.agents.values() if each.pilot is pilot} | {key}
        if (
            len(crew) > state.shapes[pilot.shape].demand.request.get("nodes", 1)
            or len(hello.node) > doubt.MAX_TEXT_CHARS
        ):
            raise Refused("its pilot has all its nodes already")
        doubt.temper(hello.holdings, state.attempts, time.time())

    def _confirm(self, key: Key) -> None:
        self._unconfirmed.add(key)
        self.engine.wake()

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        """Orders go only over the connection that they were made for: a new one has settled them already."""
        keys, self._unconfirmed = self._unconfirmed | outbox.agents.keys(), set()
        sends = [self.connections[key].prepare(outbox.agents.get(key)) for key in keys if key in self.connections]

        def send() -> None:
            for each in sends:
                each()

        return send

    def expire(self) -> None:
        """Give up on agents that have been cut off for longer than their pool's grace, if it has one."""
        graces = {name: pool.disconnect_grace for name, pool in self.site.config.pools.items() if pool.disconnect_grace}
        state, now = self.engine.state, time.monotonic()
        away = [key for key in state.attempts_on if key not in self.connections] if graces else []
        silent = [
            key
            for key in away
            if public_name(key[0]) in graces
            and (pool := state.pools.get(key[0]))
            and not (pool.terms.forwards or pool.is_quota)
            and lanes.own_attempts(state, key)
        ]
        self._silent_since = {key: self._silent_since.get(key, now) for key in silent}
        for key, since in self._silent_since.items():
            if now - since > graces[public_name(key[0])] + GRACE_MARGIN_S:
                with self.engine.changing() as state:
                    lanes.remove(state, key, (), "its agent was cut off for longer than the pool's grace", time.time())

    async def _open_depot(self, key: Key) -> Channel:
        """An agent can only dial out, so we ask it to."""
        if key not in self.connections:
            raise PoolUnreachable("its agent is out of contact")
        ticket = secrets.token_hex(16)
        self._tickets[ticket] = asyncio.get_running_loop().create_future()
        self.connections[key].write({"dial": ticket})
        try:
            return Channel(await asyncio.wait_for(self._tickets[ticket], DEPOT_TIMEOUT_S))
        finally:
            del self._tickets[ticket]

    async def _take_depot(self, ticket: str, stream: Stream) -> None:
        if ticket in self._tickets and not self._tickets[ticket].done():
            ours, theirs = socket.socketpair()
            self._tickets[ticket].set_result(theirs)
            await join(stream, await asyncio.open_connection(sock=ours))
