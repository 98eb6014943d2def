"""One agent's connection: the orders that go out over it, and the results that wait for their files."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import groupby
from operator import attrgetter
from time import monotonic, time
from typing import Any

from anyq.agent.recipe import Json
from anyq.core import lanes
from anyq.core.model import Attempt, End
from anyq.core.outbox import AgentOrders
from anyq.errors import UnavailableError
from anyq.server.courier import Courier, patiently
from anyq.server.engine import Engine, log
from anyq.server.outbound import Assignment, Outbound
from anyq.server.recipes import Cookbook

MAX_RECIPES = 2000  # That an agent is asked to remember.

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
        self._chores: set[asyncio.Task[None]] = set()
        self._outbound = None if courier is None else Outbound(courier, key, self.write, self._spawn)
        # By job, the ends that wait for their files. With each, the last report that may be confirmed meanwhile.
        self._incoming: dict[int, list[tuple[int, End]]] = {}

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
        previous, self.received = self.received, sequence
        if self.courier is None:
            self.confirmable = sequence
            return
        attempts, ends = self.engine.state.attempts, report.ended
        report.ended, report.finishing = [], []
        for end in ends:
            attempt = attempts.get(end.attempt)
            if attempt is None or (attempt.pool, attempt.node) != self.key or not self.courier.shipment(attempt):
                report.ended.append(end)
                continue
            report.finishing.append(end)
            if attempt.job not in self._incoming:
                self._spawn(self._bring_results(self.courier, attempt.job))
            self._incoming.setdefault(attempt.job, []).append((previous, end))
        self._find_confirmable()

    def _find_confirmable(self) -> None:
        self.confirmable = min((waiting[0][0] for waiting in self._incoming.values()), default=self.received)

    def prepare(self, orders: AgentOrders | None) -> Callable[[], None]:
        message: Json = {"received": self.received, "confirmed": self.confirmable, **(self._welcome or {})}
        self._welcome, assignments = None, []
        if orders is not None:
            if len(self._recipes) > MAX_RECIPES and (self._outbound is None or self._outbound.is_empty):
                self._recipes.clear()
                message["forget"] = True
            message["recipes"], message["assign"], message["open"] = [], [], orders.open
            if orders.recall or orders.kill or orders.leave:
                message |= {"recall": orders.recall, "kill": orders.kill, "leave": orders.leave}
            if orders.evict or orders.suspend or orders.resume:
                message |= {"evict": orders.evict, "suspend": orders.suspend, "resume": orders.resume}
            if orders.signal:
                message["signal"] = orders.signal
            assignments = self._assign(message, orders.assign)
        if self._outbound is None:
            return lambda: self.write(message)
        return partial(self._outbound.send, message, assignments)

    def _assign(self, message: Json, assigned: list[Attempt]) -> list[Assignment]:
        """Put the tasks in the message, or return them if they may have files to wait for."""
        assignments = []
        for (number, shape, nodes), attempts in groupby(assigned, attrgetter("job", "shape", "nodes")):
            job = self.engine.state.jobs[number]
            book = self.engine.cookbook(job)
            for part, alike in book.by_part(attempts):
                key = f"{number}.{book.revision}.{job.has_failed_attempt:d}.{part}.{shape}{nodes or ''}"
                own = list(alike)
                if key not in self._recipes:
                    self._recipes.add(key)
                    message["recipes"].append(self._recipe(key, book, own[0]))
                tasks = book.tasks(part, own)
                if self._outbound is None:
                    message["assign"].append((shape, key, tasks))
                else:
                    assignments.append(Assignment(shape, key, {task[0]: task for task in tasks}, number))
        return assignments

    def _recipe(self, key: str, book: Cookbook, attempt: Attempt) -> str:
        purpose = (key, self.engine.state.pools[attempt.pool].terms)
        if self.courier is None and book.last_recipe[0] == purpose:
            return book.last_recipe[1]
        recipe = self.engine.recipe_and_task(attempt)[0]
        if self.courier:
            self.courier.adapt(recipe)
        book.last_recipe = (None if self.courier else purpose, f"{_encode(key)}:{_encode(recipe)}")
        return book.last_recipe[1]

    async def _bring_results(self, courier: Courier, job: int) -> None:
        waiting = self._incoming[job]
        while waiting:
            ends = await patiently(partial(courier.bring_home, [end for _, end in waiting]))
            with self.engine.changing() as state:
                lanes.deliver(state, ends, time())
            self.engine.in_background(courier.clear())
            del waiting[: len(ends)]
            if not waiting:
                del self._incoming[job]
            self._find_confirmable()
            self.on_confirmable()

    def _spawn(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chore_ended)
        return task

    def _chore_ended(self, chore: asyncio.Task[None]) -> None:
        self._chores.discard(chore)
        if not chore.cancelled() and (error := chore.exception()):
            if not isinstance(error, UnavailableError):
                log.error("an agent's files could not be carried", exc_info=error)
            self.writer.close()
