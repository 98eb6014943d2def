"""A long-lived process that is the parent of one task after another, and finishes the present one if the agent dies.

It is given a stint: one task or several, which saves the agent a turn for each. A stint is cut short after STINT_S,
so that neither a result nor a task that has not started is ever stuck behind a long one.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from anyq.agent import hostfile, journal, processes, supervisor
from anyq.agent.child import Child
from anyq.agent.control import Control
from anyq.agent.journal import Begun, History, Standing
from anyq.agent.launcher import Launcher
from anyq.agent.orphan import Orphan
from anyq.agent.preemption import Preemption
from anyq.agent.recipe import Json, Site, Task, marker
from anyq.agent.supervisor import End

Targets = dict[int, tuple[Any, ...]]  # The attempts that an order is about, each with its arguments.

STINT_S = 0.05
TASKS_PER_SPAWNER = 5000  # Bounds its journal.


class Spawner:
    """The agent's handle. One that an earlier agent made has no pipes, and is known by its journal alone."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.writer = journal.writer_of(os.path.basename(path))
        self.orders = self.results = self.journal = -1
        self.recipe: Json = {}
        self.tasks: list[Task] = []
        self.control = Control(self.writer)
        self.deferred: list[tuple[str, Targets]] = []  # Orders that wait until it is known how far the stint has got.
        self.tasks_left = 0

    @classmethod
    def fork(cls, folder: str, site: Site) -> Spawner:
        their_orders, orders = os.pipe()
        results, their_results = os.pipe()
        unnamed = os.path.join(folder, ".new")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unnamed)
        log = os.open(unnamed, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.WATCHED)
        pid = os.fork()
        if pid == 0:
            _serve(site, their_orders, their_results, log)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(their_orders)
        os.close(their_results)
        spawner = cls(os.path.join(folder, journal.name_for(pid)))
        os.rename(unnamed, spawner.path)
        spawner.orders, spawner.results, spawner.journal, spawner.tasks_left = orders, results, log, TASKS_PER_SPAWNER
        return spawner

    def run(self, begun: Begun, recipe: Json, tasks: list[Task], gpus: str | None) -> None:
        self._order(begun, ("run", tuple(begun), None if recipe is self.recipe else recipe, [*map(tuple, tasks)], gpus))
        self.recipe, self.tasks = recipe, tasks

    def guard(self, begun: Begun, history: History) -> None:
        """Take over a task from a spawner that was killed."""
        self._order(begun, ("guard", tuple(begun), history.spawned, tuple(history.standing)))
        self.tasks_left = 0

    def _order(self, begun: Begun, order: tuple[Any, ...]) -> None:
        journal.note_begun(self.journal, begun)
        self.tasks_left -= len(begun.attempts)
        try:
            _write(self.orders, order)
        except BrokenPipeError:  # Its death shows on the other pipe.
            return

    def news(self) -> tuple[list[End], bool] | Standing | None:
        """What has ended, and whether the next task is running; no later one will. None if the spawner has died."""
        news = _read(self.results)
        return Standing(*news) if isinstance(news, list) else news

    def is_alive(self) -> bool:
        return self.writer is not None and processes.is_alive(*self.writer)

    def close(self) -> None:
        for descriptor in (self.orders, self.results, self.journal):
            if descriptor >= 0:
                os.close(descriptor)
        self.orders = self.results = self.journal = -1


def _write(descriptor: int, message: Any) -> None:
    body = marshal.dumps(message)
    data = len(body).to_bytes(4, "big") + body
    while data:
        data = data[os.write(descriptor, data) :]


def _read(descriptor: int) -> Any:
    """None at the end of the pipe."""
    size, body = int.from_bytes(os.read(descriptor, 4), "big"), b""
    while len(body) < size and (more := os.read(descriptor, size - len(body))):
        body += more
    return marshal.loads(body) if 0 < size == len(body) else None


def _serve(site: Site, orders: int, results: int, log: int) -> NoReturn:
    try:
        os.setsid()
        for name in os.listdir("/proc/self/fd"):
            if int(name) not in (0, 1, 2, orders, results, log):
                with contextlib.suppress(OSError):
                    os.close(int(name))
        sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
        supervisor.prepare()
        if site.is_pilot:  # No other agent will come to adopt the task.
            processes.end_with_parent()
        announce = functools.partial(_announce, results, log)
        preemption = Preemption(announce)
        while order := _read(orders):
            begun = Begun(*order[1])
            if order[0] == "guard":
                end = _guard(site, begun, order[2], Preemption(announce, Standing(*order[3])), log)
                _write(results, ([end], False))
                continue
            if order[2] is not None:
                launcher = Launcher(order[2], site)
            _Stint(begun, results, log).work(launcher, order[3], order[4], preemption)
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _announce(results: int, log: int, standing: Standing) -> None:
    journal.note_standing(log, standing)
    with contextlib.suppress(BrokenPipeError):
        _write(results, list(standing))


class _Stint:
    def __init__(self, begun: Begun, results: int, log: int) -> None:
        self.begun, self.results, self.log = begun, results, log
        self.ends: list[End] = []
        self.is_open = len(begun.attempts) > 1
        self.until_s = processes.uptime_s() + STINT_S

    def work(self, launcher: Launcher, tasks: list[tuple[Any, ...]], gpus: str | None, preemption: Preemption) -> None:
        for task in tasks:
            end = supervisor.run(launcher, Task._make(task), gpus, self._spawned, preemption)
            journal.note_ended(self.log, end)
            self.ends.append(end)
            if not self.is_open or end[1] == "lost" or processes.uptime_s() > self.until_s:
                break
        if self.is_open and len(self.ends) < len(tasks):
            self._narrow([])
        _write(self.results, (self.ends, False))

    def _spawned(self, child: Child) -> None:
        now_s, started_at = processes.uptime_s(), time.time()
        journal.note_spawned(self.log, child.pid, now_s)
        if self.is_open and not child.is_gone_within(max(0, self.until_s - now_s)):
            self.begun, self.is_open = self.begun._replace(started_at=started_at), False
            self._narrow([self.begun.attempts[len(self.ends)]])
            journal.note_spawned(self.log, child.pid, now_s)
            with contextlib.suppress(BrokenPipeError):
                _write(self.results, (self.ends, True))
                self.ends = []

    def _narrow(self, attempts: list[int]) -> None:
        with contextlib.suppress(OSError):
            journal.note_begun(self.log, self.begun._replace(attempts=attempts))


def _guard(site: Site, begun: Begun, spawned: tuple[int, float] | None, preemption: Preemption, log: int) -> End:
    (attempt,) = begun.attempts
    orphan = Orphan(*(spawned or (0, 0.0)), marker(site.instance, attempt))
    if spawned is None and (found := orphan.members()):
        orphan = Orphan(found[0].pid, found[0].born_s, marker(site.instance, attempt))
    journal.note_spawned(log, orphan.pid, orphan.born_by_s)
    journal.note_standing(log, preemption.standing)
    was_stopped = preemption.is_stopped
    end = supervisor.watch(orphan, attempt, begun.started_at, {"time_s": begun.time_s}, 0, preemption)
    # The kernel hangs up on a stopped process group that loses its parent.
    was_hung_up = was_stopped and end[1] in ("exited", "broken") and end[4] in (None, 128 + signal.SIGHUP)
    if (orphan.was_missed and end[1] != "evicted") or was_hung_up:
        end[1], end[6] = "lost", "it was killed together with its agent"
    hostfile.remove(site, attempt)
    journal.note_ended(log, end)
    return end
