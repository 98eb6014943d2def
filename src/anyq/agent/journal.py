"""What one spawner has begun and finished, so that the next agent knows it. A line is a Python literal:

    ("begun", attempts, shape, gpus, started_at, time_s)    these may run, in this order, and no earlier ones
    ("spawned", pid, uptime_s)                              the first of them that has not ended
    ("ended", ...)                                          the fields of an End

Times are in microseconds: formatting floats, or going through JSON, costs a short task several percent.
"""

from __future__ import annotations

import ast
import os
from typing import Any, NamedTuple

from anyq.agent import processes


class Begun(NamedTuple):
    attempts: list[int]
    shape: str
    gpus: list[str]
    started_at: float
    time_s: int | None


class History(NamedTuple):
    ended: list[list[Any]]
    begun: Begun | None  # With the attempts that have not ended, if there are any.
    spawned: tuple[int, float] | None


def name_for(pid: int) -> str:
    return f"{processes.boot_id()}_{pid}_{processes.uptime_s():.2f}"


def writer_of(name: str) -> tuple[int, float] | None:
    """The spawner's process id and the latest that it can have been born, unless the machine has restarted."""
    boot, pid, born_by_s = name.split("_")
    return (int(pid), float(born_by_s) + 0.02) if boot == processes.boot_id() else None


def note_begun(descriptor: int, begun: Begun) -> None:
    attempts, shape, gpus, started_at, time_s = begun
    os.write(descriptor, b"\n('begun',%a,%a,%a,%d,%a)" % (attempts, shape, gpus, started_at * 1e6, time_s))


def note_spawned(descriptor: int, pid: int, uptime_s: float) -> None:
    _try_to_write(descriptor, b"\n('spawned',%d,%d)" % (pid, uptime_s * 1e6))


def note_ended(descriptor: int, end: list[Any]) -> None:
    line = b"\n('ended',%d,%a,%d,%d,%a,%a,%a)" % (end[0], end[1], end[2] * 1e6, end[3] * 1e6, end[4], end[5], end[6])
    _try_to_write(descriptor, line)


def _try_to_write(descriptor: int, line: bytes) -> None:
    try:
        os.write(descriptor, line)
    except OSError:  # A full disk must not end a task, and the pipe still carries the result.
        return


def read(path: str) -> History:
    ended, begun, spawned = [], None, None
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
            else:
                ended.append([*values[:2], values[2] / 1e6, values[3] / 1e6, *values[4:]])
                begun, spawned = begun and begun._replace(attempts=begun.attempts[1:]), None
    return History(ended, begun if begun and begun.attempts else None, spawned)
