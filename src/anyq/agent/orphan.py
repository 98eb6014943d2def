"""A task whose supervisor was killed. It is left to finish, because running it again would double it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct

from anyq.agent import processes
from anyq.agent.cgroups import Cgroup
from anyq.agent.child import Child

# From linux/pidfd.h. Since Linux 6.15 a process's exit status can be had by others than its parent.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _INFO_BYTES = 0xC040FF0B, 8, 64


class Orphan(Child):
    poll_s = 0.1

    def __init__(self, pid: int, born_by_s: float, marker: bytes, cell: Cgroup | None) -> None:
        super().__init__(pid)
        self.born_by_s, self.cell = born_by_s, cell
        self.variable = b"ANYQ_ATTEMPT=" + marker
        self.descriptor: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self.descriptor = os.pidfd_open(pid)
        self.has_exited = self.was_missed = not processes.is_alive(pid, born_by_s)

    def any_left(self) -> bool:
        if not self.has_exited and not processes.is_alive(self.pid, self.born_by_s):
            self.has_exited, self.wait_status = True, self._status()
        return not self.has_exited or bool(self.members())

    def is_root(self, process: processes.Process) -> bool:
        if self.cell:
            return process.pid in self.cell.members()
        return (process.group == self.pid and not self.was_missed) or processes.has_variable(process.pid, self.variable)

    def members(self) -> list[processes.Process]:
        if self.cell:
            found = {each for each in map(processes.look_up, self.cell.members()) if each and not each.is_zombie}
        else:
            alive = [each for each in processes.everyone() if not each.is_zombie]
            ours = [each for each in alive if self.is_root(each)]
            found = {*ours, *processes.descendants(alive, [each.pid for each in ours])}
        return sorted(found, key=lambda each: (each.born_s, each.pid))

    def pids(self) -> list[int]:
        return [each.pid for each in self.members()]

    def _status(self) -> int | None:
        zombie = processes.look_up(self.pid)
        if zombie is not None and zombie.born_s <= self.born_by_s:
            return zombie.wait_status
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                info = fcntl.ioctl(self.descriptor, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
                known, status = struct.unpack("Q52xi", info[:_INFO_BYTES])
                return int(status) if known & _PIDFD_INFO_EXIT else None
        return None
