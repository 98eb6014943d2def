"""A task's processes, beneath the one that supervises them."""

from __future__ import annotations

import os
import signal

from anyq.agent import processes
from anyq.agent.container import Container

EXITS = (int(signal.SIGCHLD),)
ENDINGS = (int(signal.SIGHUP), int(signal.SIGINT), int(signal.SIGTERM))
_EXITS_AND_ENDINGS = (*ENDINGS, *EXITS)  # Linux gives the lowest pending number first, so an exit hides no ending.
FOREVER_S = 86400.0


class Child:
    poll_s = FOREVER_S

    def __init__(self, pid: int, container: Container | None = None) -> None:
        self.pid, self.container = pid, container
        self.has_exited = False
        self.wait_status: int | None = None
        self.is_gone = False
        self.cpu_s = self.peak_mib = 0.0

    def any_left(self) -> bool:
        try:
            while not self.is_gone:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
                if pid == 0:
                    return True
                self.cpu_s += usage.ru_utime + usage.ru_stime
                self.peak_mib = max(self.peak_mib, usage.ru_maxrss / 1024)
                if pid == self.pid:
                    self.has_exited, self.wait_status = True, status
        except ChildProcessError:
            self.is_gone = True
        return False

    def is_gone_within(self, seconds: float) -> bool:
        """False as well if we are told to end. That signal stays pending."""
        received = signal.sigtimedwait(_EXITS_AND_ENDINGS, seconds)
        if received is None:
            return False
        if received.si_signo in ENDINGS:
            os.kill(os.getpid(), received.si_signo)
            return False
        return not self.any_left()

    def is_root(self, process: processes.Process) -> bool:
        """Whether it is the task's even though its parent is not."""
        return process.parent == os.getpid()

    def members(self) -> list[processes.Process]:
        """Parents come before their children."""
        own = processes.descendants(processes.everyone(), [os.getpid()])
        return self.container.members(own) if self.container else own

    def pids(self) -> list[int]:
        """For sampling, where one that is missed does no harm."""
        if self.container and self.container.is_apart:
            return [each.pid for each in self.members()]
        return processes.beneath(os.getpid())

    def addressees(self, members: list[processes.Process]) -> list[processes.Process]:
        """Who is to get a signal that can be caught: not a container's runtime, which would die of it."""
        return self.container.inside(members) if self.container else members
