"""The life of a spawner: it is the parent of one task after another, and finishes the present one if the agent dies.

It is given a stint: one task or several, which saves the agent a turn for each. A stint is cut short after STINT_S,
so that neither a result nor a task that has not started is ever stuck behind a long one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from typing import Any, NoReturn

from anyq.agent import hostfile, journal, pipes, processes, supervisor
from anyq.agent.cgroups import Cgroup, Folders
from anyq.agent.child import Child
from anyq.agent.confinement import Confinement
from anyq.agent.gauge import Gauge
from anyq.agent.journal import Begun, Standing
from anyq.agent.launcher import Launcher
from anyq.agent.orphan import Orphan
from anyq.agent.preemption import Preemption
from anyq.agent.recipe import Json, Site, Task, marker
from anyq.agent.supervisor import OUT_OF_MEMORY, End

STINT_S = 0.05
LAST_OUTCOMES = ("lost", OUT_OF_MEMORY)  # After which a spawner runs nothing more.


def serve(
    descriptors: tuple[int, int, int],
    site_fields: tuple[Any, ...],
    confinement_fields: tuple[Any, ...],
    folders: Folders | None,
    is_guardian: bool,
) -> NoReturn:
    """The arguments are plain values, which can cross an exec. A guardian stays as the agent is, outside the cgroup."""
    site, confinement, cell = Site(*site_fields), Confinement(*confinement_fields), Cgroup(folders) if folders else None
    private = None
    try:
        os.setsid()
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            elif descriptor > 2:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
        supervisor.prepare()
        gauge = Gauge(confinement.hard_mib, cell)
        if not is_guardian:
            confinement.enter(cell)
            if confinement.user:
                site = site._replace(folder=(private := tempfile.mkdtemp(prefix="anyq-")))
        if site.is_pilot:  # No other agent will come to adopt the task.
            processes.end_with_parent()
        _take_orders(*descriptors, site, confinement, gauge)
    except BrokenPipeError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            if private:
                shutil.rmtree(private, ignore_errors=True)
        finally:
            os._exit(0)


def _take_orders(orders: int, results: int, log: int, site: Site, confinement: Confinement, gauge: Gauge) -> None:
    announce = functools.partial(_announce, results, log)
    preemption = Preemption(announce)
    while order := pipes.receive(orders):
        begun = Begun(*order[1])
        if order[0] == "guard":
            end = _guard(site, begun, order[2], order[4], Preemption(announce, Standing(*order[3])), gauge, log)
            pipes.send(results, ([end], False))
            continue
        if order[2] is not None:
            launcher = Launcher({**order[2], "limits": confinement.as_limits()}, site)
        _Stint(begun, results, log).work(launcher, order[3], order[4], preemption, gauge)


def _announce(results: int, log: int, standing: Standing) -> None:
    journal.note_standing(log, standing)
    with contextlib.suppress(BrokenPipeError):
        pipes.send(results, list(standing))


class _Stint:
    def __init__(self, begun: Begun, results: int, log: int) -> None:
        self.begun, self.results, self.log = begun, results, log
        self.ends: list[End] = []
        self.is_open = len(begun.attempts) > 1
        self.until_s = processes.uptime_s() + STINT_S

    def work(
        self, launcher: Launcher, tasks: list[tuple[Any, ...]], gpus: str | None, preemption: Preemption, gauge: Gauge
    ) -> None:
        for task in tasks:
            end = supervisor.run(launcher, Task._make(task), gpus, self._spawned, preemption, gauge)
            journal.note_ended(self.log, end)
            self.ends.append(end)
            if not self.is_open or end[1] in LAST_OUTCOMES or processes.uptime_s() > self.until_s:
                break
        if self.is_open and len(self.ends) < len(tasks):
            self._narrow([])
        pipes.send(self.results, (self.ends, False))

    def _spawned(self, child: Child) -> None:
        now_s, started_at = processes.uptime_s(), time.time()
        journal.note_spawned(self.log, child.pid, now_s)
        if self.is_open and not child.is_gone_within(max(0, self.until_s - now_s)):
            self.begun, self.is_open = self.begun._replace(started_at=started_at), False
            self._narrow([self.begun.attempts[len(self.ends)]])
            journal.note_spawned(self.log, child.pid, now_s)
            with contextlib.suppress(BrokenPipeError):
                pipes.send(self.results, (self.ends, True))
                self.ends = []

    def _narrow(self, attempts: list[int]) -> None:
        with contextlib.suppress(OSError):
            journal.note_begun(self.log, self.begun._replace(attempts=attempts))


def _guard(
    site: Site,
    begun: Begun,
    spawned: tuple[int, float] | None,
    limits: Json,
    preemption: Preemption,
    gauge: Gauge,
    log: int,
) -> End:
    (attempt,) = begun.attempts
    orphan = Orphan(*(spawned or (0, 0.0)), marker(site.instance, attempt), gauge.cell)
    if spawned is None and (found := orphan.members()):
        orphan = Orphan(found[0].pid, found[0].born_s, marker(site.instance, attempt), gauge.cell)
    journal.note_spawned(log, orphan.pid, orphan.born_by_s)
    journal.note_standing(log, preemption.standing)
    was_stopped = preemption.is_stopped
    end = supervisor.watch(orphan, attempt, begun.started_at, limits, preemption, gauge)
    # The kernel hangs up on a stopped process group that loses its parent.
    was_hung_up = was_stopped and end[1] in ("exited", "broken") and end[4] in (None, 128 + signal.SIGHUP)
    if (orphan.was_missed and end[1] not in ("evicted", OUT_OF_MEMORY)) or was_hung_up:
        end[1], end[6] = "lost", "it was killed together with the process that supervised it"
    hostfile.remove(site, attempt)
    journal.note_ended(log, end)
    return end
