"""A task's processes, beneath the one that supervises them."""

from __future__ import annotations

import os
import signal

from anyq.agent import processes

EXITS = (int(signal.SIGCHLD),)
FOREVER_S = 86400.0


class Child:
    poll_s = FOREVER_S

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.has_exited = False
        self.wait_status: int | None = None
        self.is_gone = False

    def any_left(self) -> bool:
        try:
            while not self.is_gone:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return True
                if pid == self.pid:
                    self.has_exited, self.wait_status = True, status
        except ChildProcessError:
            self.is_gone = True
        return False

    def is_gone_within(self, seconds: float) -> bool:
        return signal.sigtimedwait(EXITS, seconds) is not None and not self.any_left()

    def is_root(self, process: processes.Process) -> bool:
        """Whether it is the task's even though its parent is not."""
        return process.parent == os.getpid()

    def members(self) -> list[processes.Process]:
        """Parents come before their children."""
        return processes.descendants(processes.everyone(), [os.getpid()])
