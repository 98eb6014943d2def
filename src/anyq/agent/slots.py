"""The agent's work: a queue for each shape, and slots that run a queue's tasks until it is empty."""

from __future__ import annotations

import os
import select
import shutil
import time
from collections import deque

from anyq.agent import journal
from anyq.agent.journal import Begun
from anyq.agent.launcher import explain
from anyq.agent.recipe import Json, Site, Task
from anyq.agent.spawner import Spawner
from anyq.agent.supervisor import End


class Slots:
    def __init__(self, site: Site, journals: str, poller: select.epoll) -> None:
        self.site, self.journals, self.poller = site, journals, poller
        self.gpus: list[str] = []
        self.recipes: dict[str, Json] = {}
        self.queues: dict[str, deque[tuple[Json, Task]]] = {}
        self.running: dict[int, Spawner] = {}  # By attempt.
        self.by_pipe: dict[int, Spawner] = {}
        self.idle: list[Spawner] = []
        self.adopted: list[Spawner] = []
        # For the next report.
        self.started: dict[int, float] = {}
        self.ended: list[End] = []
        self.returned: list[int] = []
        self.closed: dict[str, int] = {}
        self.spent_journals: list[str] = []

    def recover(self) -> None:
        """Take up what earlier agents left."""
        for name in os.listdir(self.journals):
            if not name.startswith("."):
                spawner = Spawner(os.path.join(self.journals, name))
                history = journal.read(spawner.path)
                if history.begun and spawner.is_alive():
                    self.ended += history.ended
                    spawner.begun = history.begun
                    self.running[history.begun.attempt] = spawner
                    self.adopted.append(spawner)
                else:
                    self._bury(spawner)

    def obey(self, orders: Json) -> None:
        if orders.get("forget"):
            self.recipes.clear()
        self.recipes.update(orders.get("recipes", {}))
        for shape, key, tasks in orders.get("assign", ()):
            recipe = self.recipes[key]
            self.queues.setdefault(shape, deque()).extend([(recipe, Task(*task)) for task in tasks])
        if unwanted := {*orders.get("recall", ()), *orders.get("kill", ())}:
            for shape, queue in self.queues.items():
                self.returned += [task.attempt for _, task in queue if task.attempt in unwanted]
                self.queues[shape] = deque(entry for entry in queue if entry[1].attempt not in unwanted)
            self.queues = {shape: queue for shape, queue in self.queues.items() if queue}
        for attempt in orders.get("kill", ()):
            if attempt in self.running:
                self.running[attempt].cancel()
        for shape, (count, gpus_each) in orders.get("open", {}).items():
            for _ in range(count):
                gpus = self._free_gpus()[:gpus_each] if gpus_each else []
                if len(gpus) == gpus_each:
                    self._continue(shape, gpus)
                else:
                    self._close(shape)

    def collect(self, spawner: Spawner) -> None:
        """Its pipe is readable."""
        end = spawner.result()
        if end is None or spawner.begun is None:
            if spawner in self.idle:
                self.idle.remove(spawner)
            self._bury(spawner)
            return
        begun, spawner.begun = spawner.begun, None
        if spawner.tasks_left > 0 and end[1] != "lost":
            self.idle.append(spawner)
        else:
            self._retire(spawner)
        self._finish(begun, end)

    def check_adopted(self) -> None:
        for spawner in [each for each in self.adopted if not each.is_alive()]:
            self.adopted.remove(spawner)
            self._bury(spawner)

    @property
    def is_idle(self) -> bool:
        return not self.running

    def holdings(self) -> Json:
        """A fresh start for the server, in place of the changes that it has not heard of."""
        self.started, self.returned, self.closed = {}, [], {}
        return {
            "running": [[each.begun.attempt, each.begun.started_at] for each in self.running.values() if each.begun],
            "queued": [task.attempt for queue in self.queues.values() for _, task in queue],
        }

    def tidy(self) -> None:
        if self.is_idle:
            shutil.rmtree(self.site.folder, ignore_errors=True)

    def _continue(self, shape: str, gpus: list[str]) -> None:
        """Give a slot its next task, or close it."""
        while queue := self.queues.get(shape):
            recipe, task = queue.popleft()
            if not queue:
                del self.queues[shape]
            begun = Begun(task.attempt, shape, gpus, time.time(), recipe.get("time_s"))
            try:
                self._start(begun, recipe, task)
                return
            except OSError as error:
                detail = f"the agent cannot start it: {explain(error)}"
                self.ended.append([task.attempt, "lost", begun.started_at, None, None, None, detail])
        self._close(shape)

    def _start(self, begun: Begun, recipe: Json, task: Task) -> None:
        if not self.idle:
            self.idle.append(self._fork())
        self.idle[-1].run(begun, recipe, task, ",".join(begun.gpus) if self.gpus else None)
        self.running[task.attempt] = self.idle.pop()
        self.started[task.attempt] = begun.started_at

    def _finish(self, begun: Begun, end: End) -> None:
        del self.running[begun.attempt]
        self.started.pop(begun.attempt, None)
        self.ended.append(end)
        self._continue(begun.shape, begun.gpus)

    def _close(self, shape: str) -> None:
        self.closed[shape] = self.closed.get(shape, 0) + 1

    def _free_gpus(self) -> list[str]:
        taken = {gpu for each in self.running.values() if each.begun for gpu in each.begun.gpus}
        return [gpu for gpu in self.gpus if gpu not in taken]

    def _fork(self) -> Spawner:
        spawner = Spawner.fork(self.journals, self.site)
        self.by_pipe[spawner.results] = spawner
        self.poller.register(spawner.results, select.EPOLLIN)
        return spawner

    def _retire(self, spawner: Spawner) -> None:
        if self.by_pipe.pop(spawner.results, None):
            self.poller.unregister(spawner.results)
        spawner.close()
        self.spent_journals.append(spawner.path)

    def _bury(self, spawner: Spawner) -> None:
        """Settle what a spawner that is gone has left, by its journal."""
        history = journal.read(spawner.path)
        self._retire(spawner)
        begun = spawner.begun or history.begun
        ends = {end[0]: end for end in history.ended}
        last = ends.pop(begun.attempt, None) if begun else None
        self.ended += ends.values()  # The server ignores those that it has already.
        if begun is None or self.running.get(begun.attempt, spawner) is not spawner:
            return
        self.running[begun.attempt] = spawner
        if last is None and spawner.writer is None:
            last = [begun.attempt, "lost", begun.started_at, None, None, None, f"{self.site.node} was restarted"]
        if last is not None:
            self._finish(begun, last)
        else:
            guardian = self.running[begun.attempt] = self._fork()
            guardian.guard(begun, history.spawned)
