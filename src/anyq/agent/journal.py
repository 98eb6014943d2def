"""What one spawner has begun and finished, so that the next agent knows it. A line is a Python literal:

    ("confined", fields, folders) its Confinement and its cgroup, first of all
    ("begun", attempts, ...)      the fields of a Begun: these may run, in this order, and no earlier ones
    ("spawned", pid, uptime_s)    the first of them that has not ended
    ("standing", ticket, ...)     the fields of its Standing, whenever that changes
    ("ended", ...)                the fields of an End

Times and sizes are in millionths: formatting floats, or going through JSON, costs a short task several percent.

The file is padded with zeros ahead of its last line, so a task that has been let start has room for its result when the
disk is full. The agent and the spawner write through one open file, and so share its offset.
"""

from __future__ import annotations

import ast
import errno
import os
from typing import Any, NamedTuple

from anyq.agent import processes

_PADDING_BYTES = 32 << 10
_SPARE_BYTES = 8 << 10  # For a long detail, and for suspensions.
_BYTES_PER_TASK = 400  # Over twice what is usual.
_TAIL_BYTES = _PADDING_BYTES + 256


class Begun(NamedTuple):
    attempts: list[int]
    shape: str
    gpus: list[str]
    started_at: float
    time_s: int | None
    is_exclusive: bool = False
    is_staged: bool = False


class Standing(NamedTuple):
    """How far a task has been preempted. Times are on the monotonic clock, which all processes share."""

    ticket: int = 0  # Of the suspension that it is stopped for.
    stopped_at: float | None = None
    paused_s: float = 0  # In earlier suspensions.
    kill_at: float | None = None  # Once it has had notice of its eviction.


class History(NamedTuple):
    ended: list[list[Any]]
    begun: Begun | None  # With the attempts that have not ended, if there are any.
    spawned: tuple[int, float] | None
    standing: Standing
    confined: tuple[Any, ...] = ((), None)


class Padding:
    """The agent's account of one journal's zeros, which asks the kernel only now and then."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._size = 0
        self._room = 0  # At least.

    def reserve(self, tasks: int) -> None:
        """While the spawner is idle. Raises OSError if the disk has no room for these tasks' lines."""
        needed = tasks * _BYTES_PER_TASK
        if self._room < needed + _SPARE_BYTES:
            offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
            self._size = max(self._size, offset)
            missing = offset + _PADDING_BYTES - self._size
            self._size += os.pwrite(self.descriptor, bytes(missing), self._size)
            self._room = self._size - offset
            if self._room < needed + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._room -= needed


def name_for(pid: int) -> str:
    return f"{processes.boot_id()}_{pid}_{processes.uptime_s():.2f}"


def writer_of(name: str) -> tuple[int, float] | None:
    """The spawner's process id and the latest that it can have been born, unless the machine has restarted."""
    boot, pid, born_by_s = name.split("_")
    return (int(pid), float(born_by_s) + 0.02) if boot == processes.boot_id() else None


def note_confined(descriptor: int, fields: tuple[Any, ...], folders: Any) -> None:
    os.write(descriptor, b"\n('confined',%a,%a)" % (fields, folders))


def note_begun(descriptor: int, begun: Begun) -> None:
    values = (*begun[:3], begun.started_at * 1e6, *begun[4:])
    os.write(descriptor, b"\n('begun',%a,%a,%a,%d,%a,%a,%a)" % values)


def note_spawned(descriptor: int, pid: int, uptime_s: float) -> None:
    _try_to_write(descriptor, b"\n('spawned',%d,%d)" % (pid, uptime_s * 1e6))


def note_standing(descriptor: int, standing: Standing) -> None:
    _try_to_write(descriptor, b"\n('standing',%d,%a,%a,%a)" % standing)


def note_ended(descriptor: int, end: list[Any]) -> bool:
    """Say whether it was written."""
    values = (end[0], end[1], end[2] * 1e6, end[3] * 1e6, *end[4:7], (end[7] or 0) * 1e6, (end[8] or 0) * 1e6)
    line = b"\n('ended',%d,%a,%d,%d,%a,%a,%a,%d,%d" % values
    for value in end[9:]:
        line += b",%a" % (value,)
    return _try_to_write(descriptor, line + b")")


def _try_to_write(descriptor: int, line: bytes) -> bool:
    try:
        return os.write(descriptor, line) == len(line)
    except OSError:  # A copy-on-write disk may refuse in spite of the padding. The pipe still carries the result.
        return False


def read(path: str) -> History:
    ended, begun, spawned, standing = [], None, None, Standing()
    confined: tuple[Any, ...] = ((), None)
    with open(path, errors="replace") as file:
        for line in file:
            try:
                kind, *values = ast.literal_eval(line.rstrip("\0"))
            except (SyntaxError, ValueError):  # Torn by a crash or a full disk.
                continue
            if kind == "begun":
                begun, spawned = Begun(*values)._replace(started_at=values[3] / 1e6), None
            elif kind == "spawned":
                spawned = (values[0], values[1] / 1e6)
            elif kind == "standing":
                standing = Standing(*values)
            elif kind == "confined":
                confined = tuple(values)
            else:
                used = [each / 1e6 or None for each in values[7:9]]
                ended.append([*values[:2], values[2] / 1e6, values[3] / 1e6, *values[4:7], *used, *values[9:]])
                begun, spawned = begun and begun._replace(attempts=begun.attempts[1:]), None
    return History(ended, begun if begun and begun.attempts else None, spawned, standing, confined)


def latest_standing(path: str) -> Standing | None:
    """If that is the last line. Cheap enough to poll, however long the journal."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
            line = file.read().rstrip(b"\0").rpartition(b"\n")[2]
        return Standing(*ast.literal_eval(line.decode())[1:]) if line.startswith(b"('standing'") else None
    except (OSError, SyntaxError, ValueError):
        return None
