"""The server's end of agents' connections."""

import asyncio
import json
import time
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct

from anyq.adtext import quote
from anyq.agent.recipe import Json
from anyq.agent.service import PROTOCOL
from anyq.config import LocalConfig, PoolConfig
from anyq.core import lanes
from anyq.core.state import AgentOrders, Outbox
from anyq.errors import UnavailableError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.nodes import NodeClass
from anyq.server.engine import Engine, log

MAX_RECIPES = 2000  # That an agent is asked to remember.


class Facts(Struct):
    arch: str
    release: dict[str, str]
    cpus: int
    memory_mib: int
    disk_mib: int
    gpus: list[str]
    gpu_models: list[str]


class Hello(Struct):
    protocol: int
    instance: str
    pool: str
    node: str
    pid: int
    facts: Facts
    sequence: int
    holdings: lanes.Holdings


class Update(Struct):
    sequence: int
    report: lanes.Report


_decode_update = msgspec.json.Decoder(Update).decode


class Connection:
    def __init__(self, hello: Hello, writer: asyncio.StreamWriter, gpus: list[str]) -> None:
        self.pid, self.writer = hello.pid, writer
        self.received, self.confirmed = hello.sequence, 0
        self.recipes: set[str] = set()
        self.welcome: Json | None = {"gpus": gpus}


class Agents:
    def __init__(self, engine: Engine, configured: Callable[[str], PoolConfig | None]) -> None:
        self.engine, self.configured = engine, configured
        self.connections: dict[tuple[str, str], Connection] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._unconfirmed: set[tuple[str, str]] = set()

    async def listen(self, path: str) -> asyncio.Server:
        return await asyncio.start_unix_server(self._serve, path, limit=MAX_REQUEST_BYTES)

    def restart(self) -> None:
        self.hang_up(lambda _: True)

    def hang_up(self, is_meant: Callable[[str], bool]) -> None:
        """The agents of these pools will call again, and be taken in afresh."""
        for key in [key for key in self.connections if is_meant(key[0])]:
            self.connections.pop(key).writer.close()
            lanes.disconnected(self.engine.state, key)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        key, connection = ("", ""), None
        try:
            hello = msgspec.json.decode(await reader.readuntil(), type=Hello)
            key, connection = (hello.pool, hello.node), self._admit(hello, writer)
            while connection is not None:
                update = _decode_update(await reader.readuntil())
                if self.connections.get(key) is not connection:
                    break
                with self.engine.changing() as state:
                    lanes.reported(state, key, update.report, time.time())
                connection.received = update.sequence
                self._unconfirmed.add(key)
        except (asyncio.IncompleteReadError, ConnectionError, UnavailableError, asyncio.CancelledError):
            pass
        except (msgspec.DecodeError, asyncio.LimitOverrunError) as error:
            log.error("an agent sent something malformed: %s", error)
        finally:
            writer.close()
            if connection is not None and self.connections.get(key) is connection:
                del self.connections[key]
                lanes.disconnected(self.engine.state, key)
                self.on_change()

    def _admit(self, hello: Hello, writer: asyncio.StreamWriter) -> Connection | None:
        config, key = self.configured(hello.pool), (hello.pool, hello.node)
        if not isinstance(config, LocalConfig) or (hello.protocol, hello.instance) != (
            PROTOCOL,
            self.engine.store.instance,
        ):
            writer.write(b'{"refused": "it belongs to another pool, store or release"}\n')
            return None
        kind, gpus = _node_class(hello, config)
        with self.engine.changing() as state:
            lanes.connected(state, hello.pool, kind, hello.holdings, time.time())
        if key in self.connections:
            self.connections[key].writer.close()
        connection = self.connections[key] = Connection(hello, writer, gpus)
        self._unconfirmed.add(key)
        self.on_change()
        return connection

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        """Orders go only over the connection that they were made for: a new one has settled them already."""
        keys, self._unconfirmed = self._unconfirmed | outbox.agents.keys(), set()
        messages = [
            (connection, self._message(connection, outbox.agents.get(key)))
            for key in keys
            if (connection := self.connections.get(key))
        ]

        def send() -> None:
            for connection, message in messages:
                if not connection.writer.is_closing():
                    connection.writer.write(message)

        return send

    def _message(self, connection: Connection, orders: AgentOrders | None) -> bytes:
        message: Json = {
            "epoch": self.engine.store.epoch,
            "confirmed": connection.received,
            **(connection.welcome or {}),
        }
        connection.welcome = None
        if orders is not None:
            if len(connection.recipes) > MAX_RECIPES:
                connection.recipes.clear()
                message["forget"] = True
            recipes, assigned = {}, list[Any]()
            for (number, shape), attempts in groupby(orders.assign, attrgetter("job", "shape")):
                book = self.engine.cookbook(self.engine.state.jobs[number])
                for part, alike in groupby(attempts, lambda attempt, book=book: book.part_at(attempt.position)):  # type: ignore[misc]
                    key = f"{number}.{book.revision}.{part}"
                    if key not in connection.recipes:
                        connection.recipes.add(key)
                        recipes[key] = book.recipe(part)
                    assigned.append((shape, key, [book.task(part, each.position, each.id) for each in alike]))
            message |= {"recipes": recipes, "assign": assigned, "open": orders.open}
            message |= {"recall": orders.recall, "kill": orders.kill}
        return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def _node_class(hello: Hello, config: LocalConfig) -> tuple[NodeClass, list[str]]:
    """The node as its configuration has it, and the names of its GPUs."""
    facts = hello.facts
    if isinstance(config.gpus, int):
        gpus = facts.gpus[: config.gpus] if config.gpus <= len(facts.gpus) else list(map(str, range(config.gpus)))
    else:
        gpus = facts.gpus if config.gpus is None else list(dict.fromkeys(map(str, config.gpus)))
    capacity = {
        **{name.lower(): count for name, count in config.resources.items()},
        "cpus": config.cpus or facts.cpus,
        "memory_mib": int(config.memory or facts.memory_mib),
        "disk_mib": int(config.disk or facts.disk_mib),
        "gpus": len(gpus),
    }
    model_words = [word for model in facts.gpu_models for word in model.lower().replace("-", " ").split()]
    ad = {
        "Arch": quote(facts.arch),
        "OpSys": '"LINUX"',
        "Features": quote(",".join(config.features)),
        "GPUTypes": quote(config.gpu_type or ",".join(model_words)),
        **_release_ad(facts.release),
        **({"Rank": config.rank} if config.rank else {}),
    }
    return NodeClass(name=hello.node, capacity=capacity, ad=ad, nodes={hello.node: {}}), gpus


def _release_ad(release: dict[str, str]) -> dict[str, str]:
    major = release.get("VERSION_ID", "").partition(".")[0]
    if not major.isdigit() or "ID" not in release:
        return {}
    spellings = {"rhel": "RedHat", "centos": "CentOS", "almalinux": "AlmaLinux", "opensuse-leap": "openSUSE"}
    name = spellings.get(release["ID"], release["ID"].capitalize())
    return {"OpSysName": quote(name), "OpSysMajorVer": str(int(major)), "OpSysAndVer": quote(name + major)}
