"""What one spawner has begun and finished, so that the next agent knows it. A line is a Python literal:

    ("confined", fields, folders) its Confinement and its cgroup, first of all
    ("begun", attempts, ...)      the fields of a Begun: these may run, in this order, and no earlier ones
    ("spawned", pid, uptime_s)    the first of them that has not ended
    ("standing", ticket, ...)     the fields of its Standing, whenever that changes
    ("ended", ...)                the fields of an End

Times and sizes are in millionths: formatting floats, or going through JSON, costs a short task several percent.
"""

from __future__ import annotations

import ast
import os
from typing import Any, NamedTuple

from anyq.agent import processes

_TAIL_BYTES = 256


class Begun(NamedTuple):
    attempts: list[int]
    shape: str
    gpus: list[str]
    started_at: float
    time_s: int | None
    is_exclusive: bool = False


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


def name_for(pid: int) -> str:
    return f"{processes.boot_id()}_{pid}_{processes.uptime_s():.2f}"


def writer_of(name: str) -> tuple[int, float] | None:
    """The spawner's process id and the latest that it can have been born, unless the machine has restarted."""
    boot, pid, born_by_s = name.split("_")
    return (int(pid), float(born_by_s) + 0.02) if boot == processes.boot_id() else None


def note_confined(descriptor: int, fields: tuple[Any, ...], folders: Any) -> None:
    os.write(descriptor, b"\n('confined',%a,%a)" % (fields, folders))


def note_begun(descriptor: int, begun: Begun) -> None:
    attempts, shape, gpus, started_at, time_s, is_exclusive = begun
    line = b"\n('begun',%a,%a,%a,%d,%a,%a)" % (attempts, shape, gpus, started_at * 1e6, time_s, is_exclusive)
    os.write(descriptor, line)


def note_spawned(descriptor: int, pid: int, uptime_s: float) -> None:
    _try_to_write(descriptor, b"\n('spawned',%d,%d)" % (pid, uptime_s * 1e6))


def note_standing(descriptor: int, standing: Standing) -> None:
    _try_to_write(descriptor, b"\n('standing',%d,%a,%a,%a)" % standing)


def note_ended(descriptor: int, end: list[Any]) -> None:
    values = (end[0], end[1], end[2] * 1e6, end[3] * 1e6, *end[4:7], (end[7] or 0) * 1e6, (end[8] or 0) * 1e6)
    _try_to_write(descriptor, b"\n('ended',%d,%a,%d,%d,%a,%a,%a,%d,%d)" % values)


def _try_to_write(descriptor: int, line: bytes) -> None:
    try:
        os.write(descriptor, line)
    except OSError:  # A full disk must not end a task, and the pipe still carries the result.
        return


def read(path: str) -> History:
    ended, begun, spawned, standing = [], None, None, Standing()
    confined: tuple[Any, ...] = ((), None)
    with open(path, errors="replace") as file:
        for line in file:
            try:
                kind, *values = ast.literal_eval(line)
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
                used = [each / 1e6 or None for each in values[7:]]
                ended.append([*values[:2], values[2] / 1e6, values[3] / 1e6, *values[4:7], *used])
                begun, spawned = begun and begun._replace(attempts=begun.attempts[1:]), None
    return History(ended, begun if begun and begun.attempts else None, spawned, standing, confined)


def latest_standing(path: str) -> Standing | None:
    """If that is the last line. Cheap enough to poll, however long the journal."""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - _TAIL_BYTES))
            line = file.read().rpartition(b"\n")[2]
        return Standing(*ast.literal_eval(line.decode())[1:]) if line.startswith(b"('standing'") else None
    except (OSError, SyntaxError, ValueError):
        return None
