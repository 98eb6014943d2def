"""A long-lived process that is the parent of one task after another, and finishes the present one if the agent dies."""

from __future__ import annotations

import contextlib
import marshal
import os
import signal
import sys
import traceback
from typing import Any, NoReturn

from anyq.agent import journal, processes, supervisor
from anyq.agent.journal import Begun
from anyq.agent.launcher import Launcher
from anyq.agent.orphan import Orphan
from anyq.agent.recipe import Json, Site, Task, marker
from anyq.agent.supervisor import End

TASKS_PER_SPAWNER = 20_000  # Bounds its journal.


class Spawner:
    """The agent's handle. One that an earlier agent made has no pipes, and is known by its journal alone."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.writer = journal.writer_of(os.path.basename(path))
        self.begun: Begun | None = None
        self.orders = self.results = self.journal = -1
        self.recipe: Json | None = None
        self.tasks_left = 0

    @classmethod
    def fork(cls, folder: str, site: Site) -> Spawner:
        their_orders, orders = os.pipe()
        results, their_results = os.pipe()
        unnamed = os.path.join(folder, ".new")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unnamed)
        log = os.open(unnamed, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [supervisor.CANCEL])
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

    def run(self, begun: Begun, recipe: Json, task: Task, gpus: str | None) -> None:
        self._order(begun, ("run", None if recipe is self.recipe else recipe, tuple(task), gpus))
        self.recipe = recipe

    def guard(self, begun: Begun, spawned: tuple[int, float] | None) -> None:
        """Take over a task from a spawner that was killed."""
        self._order(begun, ("guard", tuple(begun), spawned))
        self.tasks_left = 0

    def _order(self, begun: Begun, order: tuple[Any, ...]) -> None:
        journal.note(self.journal, ["begun", *begun])
        self.begun = begun
        self.tasks_left -= 1
        with contextlib.suppress(BrokenPipeError):  # Its death shows on the other pipe.
            _write(self.orders, order)

    def result(self) -> End | None:
        """None if the spawner has died."""
        end: End | None = _read(self.results)
        return end

    def cancel(self) -> None:
        """The signal may come too late for this task, so the spawner gets no other."""
        self.tasks_left = 0
        if self.writer and self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.writer[0], supervisor.CANCEL)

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
    """Only one message is ever under way on a pipe."""
    data = os.read(descriptor, 4096)
    while len(data) < 4 + int.from_bytes(data[:4], "big"):
        more = os.read(descriptor, 65536)
        if not more:
            return None
        data += more
    return marshal.loads(data[4:])


def _serve(site: Site, orders: int, results: int, log: int) -> NoReturn:
    def note(line: list[Any]) -> None:
        with contextlib.suppress(OSError):  # A full disk must not end a task; the pipe still carries the result.
            journal.note(log, line)

    def spawned(pid: int) -> None:
        note(["spawned", pid, processes.uptime_s()])

    try:
        os.setsid()
        for name in os.listdir("/proc/self/fd"):
            if int(name) not in (0, 1, 2, orders, results, log):
                with contextlib.suppress(OSError):
                    os.close(int(name))
        sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
        supervisor.prepare()
        while order := _read(orders):
            if order[0] == "guard":
                if order[2]:
                    note(["spawned", *order[2]])
                end = _guard(site, Begun(*order[1]), order[2])
            else:
                if order[1] is not None:
                    launcher = Launcher(order[1], site)
                end = supervisor.run(launcher, Task(*order[2]), order[3], spawned)
            note(["ended", *end])
            _write(results, end)
            if end[1] == "lost":
                break
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _guard(site: Site, begun: Begun, spawned: tuple[int, float] | None) -> End:
    orphan = Orphan(*(spawned or (0, 0.0)), marker(site.instance, begun.attempt))
    if spawned is None and (found := orphan.members()):
        first = min(found, key=lambda each: (each.born_s, each.pid))
        orphan = Orphan(first.pid, first.born_s, marker(site.instance, begun.attempt))
    end = supervisor.watch(orphan, begun.attempt, begun.started_at, {"time_s": begun.time_s})
    if orphan.was_missed:
        end[1], end[6] = "lost", "it was killed together with its agent"
    return end
