"""The agent's handle on a spawner, which trusts one no further than its user can meddle with it."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from anyq.agent import accounts, journal, pipes, processes, stints, supervisor
from anyq.agent.cgroups import Cgroup
from anyq.agent.confinement import Confinement
from anyq.agent.container import START_ALLOWANCE_S
from anyq.agent.control import PATIENCE_S, Control
from anyq.agent.journal import Begun, History, Standing
from anyq.agent.recipe import Json, Site, Task
from anyq.agent.watchdog import STUCK_S, Watchdog

Targets = dict[int, tuple[Any, ...]]  # The attempts that an order is about, each with its arguments.

STINT_PATIENCE_S = 2.0
TASKS_PER_SPAWNER = 5000  # Bounds its journal.
SWITCHED_LIFE_S = 3600  # Bounds how long it keeps groups that its user has lost.


class Spawner:
    """One that an earlier agent made has no pipes, and is known by its journal alone."""

    def __init__(self, path: str, confinement: Confinement, cell: Cgroup | None) -> None:
        self.path, self.confinement, self.cell = path, confinement, cell
        self.writer = journal.writer_of(os.path.basename(path))
        self.pipes: pipes.Pipes | None = None
        self.journal = -1
        self.padding = journal.Padding(-1)
        self.recipe: Json = {}
        self.tasks: list[Task] = []
        self.control = Control(self.writer, cell)
        self.deferred: list[tuple[str, Targets]] = []  # Orders that wait until it is known how far the stint has got.
        self.tasks_left = 0
        self.is_exposed = bool(confinement.user)  # To a user's signals.
        self.is_deposed = self._is_hastened = False
        self._born_at = time.monotonic()
        self._watchdog = Watchdog(self.writer[0]) if self.writer else None
        self._latest_s = 0.0  # The uptime after which it goes on to no further task of its stint.
        self._spawned_after = 0.0  # Its task's command started at this time or later.

    @classmethod
    def recovered(cls, path: str, history: History) -> Spawner:
        fields, folders = history.confined
        spawner = cls(path, Confinement(*fields), Cgroup(folders) if folders else None)
        if spawner.writer is None:
            spawner.cell = spawner.control.cell = None
        return spawner

    @classmethod
    def fork(
        cls, folder: str, site: Site, poller: select.epoll, confinement: Confinement, cell: Cgroup | None, guards: bool
    ) -> Spawner:
        unnamed, is_switched = os.path.join(folder, ".new"), bool(confinement.user) and not guards
        with contextlib.suppress(FileNotFoundError):
            os.unlink(unnamed)
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            ours.callback(os.close, log := os.open(unnamed, os.O_WRONLY | os.O_CREAT, 0o600))
            padding = journal.Padding(log)
            padding.reserve(1)
            journal.note_confined(log, tuple(confinement), cell and cell.folders)
            their_orders, orders = os.pipe()
            theirs.callback(os.close, their_orders)
            ours.callback(os.close, orders)
            results, their_results = os.pipe()
            theirs.callback(os.close, their_results)
            ours.callback(os.close, results)
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, supervisor.WATCHED)
            theirs.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            if (pid := os.fork()) == 0:
                start: Any = _serve_afresh if is_switched else stints.serve
                start(
                    (their_orders, their_results, log), tuple(site), tuple(confinement), cell and cell.folders, guards
                )
            spawner = cls(os.path.join(folder, journal.name_for(pid)), confinement, cell)
            os.rename(unnamed, spawner.path)
            ours.pop_all()
        spawner.pipes, spawner.journal = pipes.Pipes(orders, results, poller), log
        spawner.padding = padding
        spawner.tasks_left, spawner.is_exposed = TASKS_PER_SPAWNER, is_switched
        return spawner

    def run(self, begun: Begun, recipe: Json, tasks: list[Task], gpus: str | None) -> None:
        self.padding.reserve(len(tasks))
        self._latest_s = processes.uptime_s() + STINT_PATIENCE_S
        new_recipe = None if recipe is self.recipe else recipe
        self._order(begun, ("run", tuple(begun), new_recipe, [*map(tuple, tasks)], gpus, self._latest_s))
        self.recipe, self.tasks = recipe, tasks

    def guard(self, begun: Begun, history: History, earlier: Spawner) -> None:
        """Take over a task from a spawner that was killed."""
        standing = Standing(paused_s=earlier.control.paused_s()) if earlier.is_deposed else history.standing
        self.recipe = {"time_s": begun.time_s, "cpu_time_s": earlier.recipe.get("cpu_time_s")}
        self._order(begun, ("guard", tuple(begun), history.spawned, tuple(standing), self.recipe))
        self.tasks_left = 0
        self.control.inherit(earlier.control)
        if earlier.is_deposed and earlier.control.wants_stop:
            self.control.suspend()
        elif earlier.is_deposed:
            processes.send(filter(None, map(processes.look_up, self.task_pids())), signal.SIGCONT)

    def _order(self, begun: Begun, order: tuple[Any, ...]) -> None:
        journal.note_begun(self.journal, begun)
        self.tasks_left -= len(begun.attempts)
        if self.pipes:
            self.pipes.send(order)

    def is_alive(self) -> bool:
        return self.writer is not None and processes.is_alive(*self.writer)

    def is_fit(self) -> bool:
        """For another stint."""
        is_stale = self.is_exposed and time.monotonic() - self._born_at > SWITCHED_LIFE_S
        return self.tasks_left > 0 and not (self.control.has_signalled or self.is_deposed or is_stale)

    def task_pids(self) -> list[int]:
        if self.writer is None:
            return []
        return list(self.cell.members() - {self.writer[0]}) if self.cell else processes.beneath(self.writer[0])

    def is_failing(self, begun: Begun) -> bool:
        """Whether it no longer holds its task to what we want."""
        if not self.writer or not self.is_alive() or processes.thread_states(self.writer[0]) & {"T", "t"}:
            return True
        return self.control.is_disobeyed() or self._has_overrun(begun)

    def _has_overrun(self, begun: Begun) -> bool:
        if not begun.time_s:
            return False
        allowed_s = begun.time_s + self.control.paused_s() + supervisor.GRACE_S + PATIENCE_S
        if self.recipe.get("container"):
            allowed_s += START_ALLOWANCE_S
        if time.time() < max(begun.started_at, self._spawned_after) + allowed_s or not self.task_pids():
            return False
        spawned = journal.read(self.path).spawned  # The time that its inputs took does not count.
        ran_s = processes.uptime_s() - spawned[1] if spawned else 0
        self._spawned_after = time.time() - ran_s
        return ran_s > allowed_s

    def history_after_stint(self, history: History, began_at: float) -> History:
        """For an earlier agent's spawner: wait until it has at most one task, and end it if it is stuck."""
        patience_s = STINT_PATIENCE_S if self.is_exposed else STUCK_S
        while history.begun and history.begun.attempts[1:] and self.is_alive():
            waited_s = time.monotonic() - began_at
            if self.is_deposed and waited_s > patience_s + STINT_PATIENCE_S:
                break
            if waited_s > patience_s and self.is_exposed:
                self.depose()
            elif waited_s > patience_s:
                self.kill_with_task()
            time.sleep(0.01)
            history = journal.read(self.path)
        return history

    def is_stint_overdue(self, begun: Begun) -> bool:
        return len(begun.attempts) > 1 and processes.uptime_s() > self._latest_s

    def ending_if_stuck(self, begun: Begun) -> tuple[str, str] | None:
        """The outcome and detail of a task that ought to have ended, and whose spawner cannot see to that."""
        stuck_s = self._watchdog.stuck_s() if self._watchdog else 0
        if not stuck_s:
            return None
        if ordered := self.control.ordered_end():
            return ordered
        if begun.time_s and stuck_s >= begun.time_s:
            return (
                "timed out",
                f"it waited out its time limit of {begun.time_s} s on a file system that does not answer",
            )
        return None

    def kill_with_task(self) -> None:
        """They may stay for as long as a mount hangs, but with SIGKILL pending they do nothing more."""
        if not self.writer or not self.is_alive():
            return
        pid = self.writer[0]
        processes.send_one(pid, signal.SIGSTOP)  # While it lives, its task's orphans stay beneath it.
        killed: set[int] = set()
        while left := {process.pid: process for process in _descendants_of(pid) if process.pid not in killed}:
            processes.send(left.values(), signal.SIGKILL)
            killed.update(left)
        self.control.thaw()
        self.depose()

    def hasten(self) -> None:
        """A scavenger's orders come when the host is busy, which is when its idle priority would starve it."""
        if self.writer and not self._is_hastened and self.task_pids():  # Or its task would be born privileged.
            self._is_hastened = True
            with contextlib.suppress(OSError):
                if self.cell:
                    self.cell.release(self.writer[0], "cpu")
                if self.is_alive():
                    os.sched_setscheduler(self.writer[0], os.SCHED_OTHER, os.sched_param(0))
                    os.setpriority(os.PRIO_PROCESS, self.writer[0], 0)

    def depose(self) -> None:
        """Its task then passes to a guardian, which is out of the user's reach."""
        self.is_deposed = True
        if self.writer and self.is_alive():
            processes.send_one(self.writer[0], signal.SIGKILL)

    def close(self) -> None:
        if self.pipes:
            self.pipes.close()
            os.close(self.journal)
        self.pipes, self.journal = None, -1


def _descendants_of(pid: int) -> list[processes.Process]:
    return processes.descendants(processes.everyone(), [pid])


@functools.cache
def own_code() -> int:
    """The zipapp or folder that we run from. It is held open, since an upgrade may take its name."""
    return os.open(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), os.O_RDONLY)


def _serve_afresh(descriptors: tuple[int, int, int], *arguments: Any) -> NoReturn:
    """In a new interpreter, whose memory has neither the invitation nor other users' recipes."""
    try:
        for descriptor in (*descriptors, own_code()):
            os.set_inheritable(descriptor, True)
        code = f"import sys; sys.path.insert(0, '/proc/self/fd/{own_code()}'); from anyq.agent.stints import serve; "
        argv = [sys.executable, "-I", "-S", "-B", "-c", f"{code}serve(*{(descriptors, *arguments)!a})"]
        os.execve(sys.executable, argv, accounts.harmless_environment())
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
