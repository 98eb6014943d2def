"""A task's processes, beneath the one that supervises them."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Iterator

from anyq.agent import processes
from anyq.agent.container import Container

EXITS = (int(signal.SIGCHLD),)
ENDINGS = (int(signal.SIGHUP), int(signal.SIGINT), int(signal.SIGTERM))
_EXITS_AND_ENDINGS = (*ENDINGS, *EXITS)  # Linux gives the lowest pending number first, so an exit hides no ending.
CANCEL = signal.SIGRTMIN + 1
FOREVER_S = 86400.0
_PEAK_ERROR_KIB = 2048  # The kernel's counts of pages are approximate.


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """For long work before a task starts. The signals that end a task are unblocked, and raise Interrupted."""
    numbers = (CANCEL, *ENDINGS)
    has_raised = False

    def interrupt(number: int, _frame: object) -> None:
        nonlocal has_raised
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        if not has_raised:
            has_raised = True
            raise Interrupted(number)

    for number in numbers:
        signal.signal(number, interrupt)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


class Child:
    poll_s = FOREVER_S

    def __init__(self, pid: int, container: Container | None = None) -> None:
        self.pid, self.container = pid, container
        self.born_by_s = processes.uptime_s()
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
                if _exceeds_our_peak(usage.ru_maxrss):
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


def _exceeds_our_peak(peak_kib: int) -> bool:
    """The kernel counts a child's time before its exec, when it has our memory. A figure within ours says nothing."""
    if peak_kib <= _our_peak_kib():
        return False
    _our_peak_kib.cache_clear()
    return peak_kib > _our_peak_kib()


@functools.cache
def _our_peak_kib() -> int:
    return int(processes.status_of("self").get("VmHWM", "0").split()[0]) + _PEAK_ERROR_KIB
