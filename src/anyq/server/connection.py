"""One agent's connection: the orders that go out over it, and the results that wait for their files."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from itertools import groupby
from operator import attrgetter
from time import monotonic, time
from typing import Any, TypeVar

from anyq.agent.recipe import Json
from anyq.core import lanes
from anyq.core.model import Attempt, End
from anyq.core.state import AgentOrders
from anyq.errors import UnavailableError
from anyq.pools.adapter import PoolUnreachable
from anyq.server.channel import DepotError
from anyq.server.courier import Courier
from anyq.server.engine import Engine, log
from anyq.server.recipes import Cookbook

Result = TypeVar("Result")

MAX_RECIPES = 2000  # That an agent is asked to remember.
RETRY_S = 2.0

# The standard encoder keeps bytes that are not UTF-8.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Connection:
    def __init__(
        self,
        engine: Engine,
        key: tuple[str, str],
        pid: int,
        writer: asyncio.StreamWriter,
        welcome: Json,
        courier: Courier | None,
    ) -> None:
        self.engine, self.key, self.pid, self.writer, self.courier = engine, key, pid, writer, courier
        self.received = self.confirmable = self._confirmed = 0
        self.heard_at = monotonic()
        self._watchdog: asyncio.TimerHandle | None = None
        self.owns_courier = True
        self.on_confirmable: Callable[[], None] = lambda: None
        self._welcome: Json | None = welcome
        self._recipes: set[str] = set()
        self._outgoing: asyncio.Queue[tuple[Json, list[tuple[list[Any], list[Attempt]]]]] = asyncio.Queue()
        self._incoming: list[End] = []
        self._has_news = asyncio.Event()
        self._chores: set[asyncio.Task[None]] = set()
        if courier is not None:
            self._spawn(self._send_with_files(courier))
            self._spawn(self._bring_results(courier))

    def watch(self, silence_s: float) -> None:
        """Hang up once it has been silent for so long."""
        left_s = self.heard_at + silence_s - monotonic()
        if left_s > 0:
            self._watchdog = asyncio.get_running_loop().call_later(left_s + 0.1, self.watch, silence_s)
        else:
            self.writer.transport.abort()

    def answer_at_once(self, sequence: int) -> bool:
        """A heartbeat needs no commit, unless an earlier report still waits for one."""
        if self._confirmed != self.received or self.writer.is_closing() or not self.engine.is_owner():
            return False
        self.received = self.confirmable = self._confirmed = sequence
        self.writer.write(
            b'{"epoch":%d,"received":%d,"confirmed":%d}\n' % (self.engine.store.epoch, sequence, sequence)
        )
        return True

    def close(self) -> None:
        self.writer.close()
        if self._watchdog:
            self._watchdog.cancel()
        for chore in self._chores:
            chore.cancel()
        if self.courier is not None and self.owns_courier:
            self.courier.place.close()

    def write(self, message: Json) -> None:
        """Its `recipes` are the members of that object, as JSON already."""
        self._confirmed = max(self._confirmed, message.get("confirmed", 0))
        if not self.writer.is_closing():
            header = {"epoch": self.engine.store.epoch, "received": 0, "confirmed": 0}
            recipes = message.pop("recipes", None)
            text = _encode(header | message)
            self.writer.write(
                (f'{{"recipes":{{{",".join(recipes)}}},{text[1:]}\n' if recipes else text + "\n").encode()
            )

    def sort_out(self, sequence: int, report: lanes.Report | lanes.Holdings) -> None:
        """Hold back the ends of attempts that have files to bring home."""
        self.received = sequence
        if self.courier is None:
            self.confirmable = sequence
            return
        attempts, ends = self.engine.state.attempts, report.ended
        report.ended, report.finishing = [], []
        for end in ends:
            attempt = attempts.get(end.attempt)
            has_files = attempt and (attempt.pool, attempt.node) == self.key and self.courier.shipment(attempt)
            (report.finishing if has_files else report.ended).append(end)
        self._incoming += report.finishing
        self._has_news.set()

    def prepare(self, orders: AgentOrders | None) -> Callable[[], None]:
        message: Json = {"received": self.received, "confirmed": self.confirmable, **(self._welcome or {})}
        self._welcome, groups = None, []
        if orders is not None:
            if len(self._recipes) > MAX_RECIPES:
                self._recipes.clear()
                message["forget"] = True
            message["recipes"], message["assign"], message["open"] = [], [], orders.open
            if orders.recall or orders.kill or orders.leave:
                message |= {"recall": orders.recall, "kill": orders.kill, "leave": orders.leave}
            if orders.evict or orders.suspend or orders.resume:
                message |= {"evict": orders.evict, "suspend": orders.suspend, "resume": orders.resume}
            if orders.signal:
                message["signal"] = orders.signal
            groups = self._assign(message, orders.assign)
        if self.courier is None:
            return lambda: self.write(message)

        def send() -> None:
            self.write(
                {
                    name: value
                    for name, value in message.items()
                    if name in ("received", "confirmed", "gpus", "grace_s", "terms")
                }
            )
            if orders is not None:
                self._outgoing.put_nowait((message, groups))

        return send

    def _assign(self, message: Json, assigned: list[Attempt]) -> list[tuple[list[Any], list[Attempt]]]:
        """Put the tasks in the message, and return each list of them with its attempts."""
        groups = []
        for (number, shape, nodes), attempts in groupby(assigned, attrgetter("job", "shape", "nodes")):
            book = self.engine.cookbook(self.engine.state.jobs[number])
            for part, alike in book.by_part(attempts):
                key, own = f"{number}.{book.revision}.{part}.{shape}{nodes or ''}", list(alike)
                if key not in self._recipes:
                    self._recipes.add(key)
                    message["recipes"].append(self._recipe(key, book, own[0]))
                tasks = book.tasks(part, own)
                message["assign"].append((shape, key, tasks))
                groups.append((tasks, own))
        return groups

    def _recipe(self, key: str, book: Cookbook, attempt: Attempt) -> str:
        purpose = (key, self.engine.state.pools[attempt.pool].terms)
        if self.courier is None and book.last_recipe[0] == purpose:
            return book.last_recipe[1]
        recipe = self.engine.recipe_and_task(attempt)[0]
        if self.courier:
            self.courier.adapt(recipe)
        book.last_recipe = (None if self.courier else purpose, f"{_encode(key)}:{_encode(recipe)}")
        return book.last_recipe[1]

    async def _send_with_files(self, courier: Courier) -> None:
        """Orders keep their order, so each waits until the inputs of those before it are there."""
        while True:
            message, groups = await self._outgoing.get()
            await _patiently(partial(courier.send_credentials, {attempts[0].job for _, attempts in groups}))
            places = [
                (tasks, index, shipment)
                for tasks, attempts in groups
                for index, attempt in enumerate(attempts)
                if attempt.id in self.engine.state.attempts and (shipment := courier.shipment(attempt))
            ]
            if places:
                shipped = await _patiently(lambda places=places: courier.send_out([each for _, _, each in places]))  # type: ignore[misc]
                for (tasks, index, _), task in zip(places, shipped, strict=True):
                    tasks[index] = task
            self.write(message)

    async def _bring_results(self, courier: Courier) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            sequence, ends, self._incoming = self.received, self._incoming, []
            if ends:
                ends = await _patiently(lambda ends=ends: courier.bring_home(ends))  # type: ignore[misc]
                with self.engine.changing() as state:
                    lanes.deliver(state, ends, time())
                self.engine.in_background(courier.clear())
            self.confirmable = sequence
            self.on_confirmable()

    def _spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await chore
            except UnavailableError:
                pass
            except Exception:
                log.exception("an agent's files could not be carried")
            self.writer.close()

        self._chores.add(asyncio.create_task(guarded()))


async def _patiently(call: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        try:
            return await call()
        except (PoolUnreachable, DepotError) as error:
            log.warning("files wait: %s", error)
            await asyncio.sleep(RETRY_S)
