"""Orders for an agent that needs its tasks' files sent ahead. Each job's tasks wait for that job's files alone."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from anyq.agent.recipe import Json, Task
from anyq.core import lanes
from anyq.core.model import Attempt
from anyq.server.courier import Courier, patiently

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Assignment(NamedTuple):
    """Like tasks of one job."""

    shape: str
    recipe: str  # Its key.
    tasks: dict[int, Task]  # By attempt.
    job: int


class Outbound:
    def __init__(self, courier: Courier, agent: tuple[str, str], write: Callable[[Json], None], spawn: Spawn) -> None:
        self._courier = courier
        self._agent = agent
        self._write = write
        self._spawn = spawn
        self._waiting: dict[int, tuple[Assignment, asyncio.Task[None]]] = {}  # By attempt.
        self._last_attempt = 0
        self._slots: dict[str, tuple[int, int, bool]] = {}  # Those that are yet to be opened, as in the order.
        self._must_leave = False

    @property
    def is_empty(self) -> bool:
        return not self._waiting

    def send(self, message: Json, assignments: list[Assignment]) -> None:
        for assignment in assignments:
            upload = self._spawn(self._send_with_files(assignment))
            self._waiting |= dict.fromkeys(assignment.tasks, (assignment, upload))
            self._last_attempt = max(self._last_attempt, *assignment.tasks)
        for shape, (count, gpus, is_exclusive) in message.pop("open", {}).items():
            earlier = self._slots[shape][0] if shape in self._slots else 0
            self._slots[shape] = (earlier + count, gpus, is_exclusive)
        self._must_leave |= message.pop("leave", False)
        stopped = [number for verb in ("recall", "kill", "suspend") for number in message.get(verb, ())]
        stopped += [order[0] for order in message.get("evict", ())]
        # An agent gives back, unstarted, a task that comes in the same message as the order to stop it.
        message["assign"] = [self._give_up(number) for number in stopped if number in self._waiting]
        self._release(message)

    def _give_up(self, number: int) -> tuple[str, str, list[Task]]:
        assignment, upload = self._waiting.pop(number)
        task = assignment.tasks.pop(number)
        if not assignment.tasks:
            upload.cancel()
        return assignment.shape, assignment.recipe, [task]

    async def _send_with_files(self, assignment: Assignment) -> None:
        courier = self._courier
        await patiently(partial(courier.send_credentials, [assignment.job]))
        shipments = [shipment for attempt in self._unfinished(assignment) if (shipment := courier.shipment(attempt))]
        shipped = {task.attempt: task for task in await patiently(partial(courier.send_out, shipments))}
        tasks = [shipped.get(attempt.id, assignment.tasks[attempt.id]) for attempt in self._unfinished(assignment)]
        for number in assignment.tasks:
            del self._waiting[number]
        self._release({"assign": [(assignment.shape, assignment.recipe, tasks)] if tasks else []})

    def _unfinished(self, assignment: Assignment) -> list[Attempt]:
        attempts = self._courier.engine.state.attempts
        return [attempts[number] for number in assignment.tasks if number in attempts]

    def _release(self, message: Json) -> None:
        """Send it, with the orders that need wait no longer."""
        if self._slots:
            message["open"] = self._take_slots()
        if self._must_leave and not self._waiting:
            message["leave"] = True
            self._must_leave = False
        self._write(message)

    def _take_slots(self) -> dict[str, tuple[int, int, bool]]:
        """A slot that found no task would close at once, so one is kept back for each task that waits for files."""
        waiting = Counter(assignment.shape for assignment, _ in self._waiting.values())
        ready = Counter(
            attempt.shape
            for attempt in lanes.own_attempts(self._courier.engine.state, self._agent)
            if attempt.started_at is None and attempt.id <= self._last_attempt and attempt.id not in self._waiting
        )
        taken = {}
        for shape, (count, gpus, is_exclusive) in list(self._slots.items()):
            kept = max(0, min(waiting[shape], count - ready[shape]))
            if kept < count:
                taken[shape] = (count - kept, gpus, is_exclusive)
            if kept:
                self._slots[shape] = (kept, gpus, is_exclusive)
            else:
                del self._slots[shape]
        return taken
