"""Watches a task's memory: its peak, the kernel's kills, and the limit where no cgroup holds it."""

from __future__ import annotations

import os
import signal

from anyq.agent import cgroups, processes
from anyq.agent.cgroups import Cgroup
from anyq.agent.child import Child

FIRST_SAMPLE_S = 0.1
LONGEST_SLEEP_S = 5  # The agent knows a supervisor that is stuck by its sleeping longer.


class Gauge:
    """Serves one cgroup until the first kill in it."""

    def __init__(self, limit_mib: int | None = None, cell: Cgroup | None = None) -> None:
        self.limit_mib, self.cell = limit_mib, cell
        self.events = cell.memory_events() if cell else None
        self.is_the_limit = bool(limit_mib) and self.events is None

    def interval_s(self, age_s: float) -> float:
        return min(max(FIRST_SAMPLE_S, age_s / 4), 1 if self.limit_mib else LONGEST_SLEEP_S)

    def sample(self, child: Child) -> bool:
        """Say whether the task is out of memory."""
        pids = child.pids()
        used_mib = sum(map(processes.resident_mib, pids))
        if used_mib > child.peak_mib and len(pids) > 1:  # Pages that they share must count once, which is dearer.
            used_mib = sum(processes.proportional_mib(pid) for pid in pids if not _is_in_vfork(pid))
        child.peak_mib = max(child.peak_mib, used_mib)
        return (self.is_the_limit and used_mib > (self.limit_mib or 0)) or self.has_seen_a_kill()

    def has_lost(self, child: Child) -> bool:
        """Whether memory ended it. In v1 a kill is counted in a container's own cgroup, which is gone by now."""
        if self.has_seen_a_kill():
            return True
        if not (child.container and self.cell and self.limit_mib and child.wait_status):
            return False
        was_killed = os.waitstatus_to_exitcode(child.wait_status) == 128 + signal.SIGKILL
        return was_killed and self.cell.peak_mib() >= self.limit_mib

    def has_seen_a_kill(self) -> bool:
        try:
            return self.events is not None and cgroups.oom_kills(self.events) > 0
        except OSError:  # The cgroup was empty, and is gone.
            return False

    def verdict(self, child: Child) -> str:
        highest_mib = max(child.peak_mib, self.cell.peak_mib() if self.cell else 0)
        child.peak_mib = round(highest_mib, 1)  # As it is recorded, or the words could name another figure.
        peak = f"its peak was {child.peak_mib:.0f} MiB"
        if self.limit_mib:
            return f"it ran out of memory: {peak}, and its limit {self.limit_mib} MiB"
        return f"it was killed because its node ran out of memory: {peak}"


def _is_in_vfork(pid: int) -> bool:
    """Until its exec such a process has its parent's very memory, which would count twice. The parent sleeps."""
    process = processes.look_up(pid)
    if process is None or processes.resident_mib(pid) != processes.resident_mib(process.parent):
        return False
    return "D" in processes.thread_states(process.parent)
