"""The life of a spawner: it is the parent of one task after another, and finishes the present one if the agent dies.

It is given a stint: one task or several, which saves the agent a turn for each. A stint is cut short after STINT_S,
so that neither a result nor a task that has not started is ever stuck behind a long one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from typing import Any, NamedTuple, NoReturn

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
from anyq.agent.shortage import Shortage
from anyq.agent.supervisor import OUT_OF_MEMORY, End
from anyq.agent.trees import remove_tree

STINT_S = 0.05
LAST_OUTCOMES = ("lost", OUT_OF_MEMORY)  # After which a spawner runs nothing more.


class Trouble(NamedTuple):
    """What a spawner may report along with the end of a stint."""

    shortage: str | None = None  # Why the next task was not started.
    has_stuck_processes: bool = False  # They would count as the next task's.
    is_unjournalled: bool = False  # The last result is.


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
        if site.open_files:
            resource.setrlimit(resource.RLIMIT_NOFILE, (site.open_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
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
                remove_tree(private)
        finally:
            os._exit(0)


def _take_orders(orders: int, results: int, log: int, site: Site, confinement: Confinement, gauge: Gauge) -> None:
    announce = functools.partial(_announce, results, log)
    preemption = Preemption(announce)
    while order := pipes.receive(orders):
        begun = Begun(*order[1])
        if order[0] == "guard":
            end = _guard(site, begun, order[2], order[4], Preemption(announce, Standing(*order[3])), gauge, log)
            pipes.send(results, ([end], False, None))
            continue
        if order[2] is not None:
            launcher = Launcher({**order[2], "limits": confinement.as_limits()}, site)
        _Stint(begun, results, log, order[5]).work(launcher, order[3], order[4], preemption, gauge)


def _announce(results: int, log: int, standing: Standing) -> None:
    journal.note_standing(log, standing)
    with contextlib.suppress(BrokenPipeError):
        pipes.send(results, list(standing))


class _Stint:
    def __init__(self, begun: Begun, results: int, log: int, latest_s: float) -> None:
        """The agent relies on our going on to no further task after the uptime `latest_s`."""
        self.begun, self.results, self.log = begun, results, log
        self.ends: list[End] = []
        self.is_open = len(begun.attempts) > 1
        self.until_s = min(processes.uptime_s() + STINT_S, latest_s)
        self.child: Child | None = None

    def work(
        self, launcher: Launcher, tasks: list[tuple[Any, ...]], gpus: str | None, preemption: Preemption, gauge: Gauge
    ) -> None:
        trouble = None
        for task in tasks:
            try:
                end = supervisor.try_to_run(launcher, Task._make(task), gpus, self._spawned, preemption, gauge)
            except Shortage as shortage:
                trouble = Trouble(shortage=str(shortage))
                break
            is_journalled = journal.note_ended(self.log, end)
            self.ends.append(end)
            is_stuck = self.child is not None and not self.child.is_gone
            if is_stuck or not is_journalled:
                trouble = Trouble(has_stuck_processes=is_stuck, is_unjournalled=not is_journalled)
                break
            if not self.is_open or end[1] in LAST_OUTCOMES or processes.uptime_s() > self.until_s:
                break
        is_cut_short = (self.is_open or not self.ends) and len(self.ends) < len(tasks)
        if is_cut_short and not (trouble and trouble.is_unjournalled):
            self._narrow([])
        pipes.send(self.results, (self.ends, False, trouble and tuple(trouble)))

    def _spawned(self, child: Child) -> None:
        self.child = child
        started_at = time.time()
        journal.note_spawned(self.log, child.pid, child.born_by_s)
        if self.is_open and not child.is_gone_within(max(0, self.until_s - child.born_by_s)):
            self.begun, self.is_open = self.begun._replace(started_at=started_at), False
            self._narrow([self.begun.attempts[len(self.ends)]])
            journal.note_spawned(self.log, child.pid, child.born_by_s)
            with contextlib.suppress(BrokenPipeError):
                pipes.send(self.results, (self.ends, True, None))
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
    elif begun.is_staged and end[1] == "exited" and end[4] == 0:
        end[1], end[6] = "lost", "the process that supervised it was killed, so its outputs were not copied back"
    hostfile.remove(site, attempt)
    journal.note_ended(log, end)
    return end
