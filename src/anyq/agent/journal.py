"""What one spawner has begun and finished, so that the next agent knows it. A line is a JSON array:

["begun", attempt, shape, gpus, started_at, time_s]    by the agent, before it gives the order
["spawned", pid, uptime_s]
["ended", ...]                                         the fields of an End
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from anyq.agent import processes


class Begun(NamedTuple):
    attempt: int
    shape: str
    gpus: list[str]
    started_at: float
    time_s: int | None


class History(NamedTuple):
    ended: list[list[Any]]
    begun: Begun | None  # If it has not ended.
    spawned: tuple[int, float] | None


def name_for(pid: int) -> str:
    return f"{processes.boot_id()}_{pid}_{processes.uptime_s():.2f}"


def writer_of(name: str) -> tuple[int, float] | None:
    """The spawner's process id and the latest that it can have been born, unless the machine has restarted."""
    boot, pid, born_by_s = name.split("_")
    return (int(pid), float(born_by_s) + 0.02) if boot == processes.boot_id() else None


def note(descriptor: int, line: list[Any]) -> None:
    os.write(descriptor, f"\n{json.dumps(line)}".encode())


def read(path: str) -> History:
    ended, begun, spawned = [], None, None
    with open(path, "rb") as file:
        for line in file:
            try:
                kind, *values = json.loads(line)
            except ValueError:  # Torn by a crash or a full disk.
                continue
            if kind == "begun":
                begun, spawned = Begun(*values), None
            elif kind == "spawned":
                spawned = (values[0], values[1])
            else:
                ended.append(values)
                begun = None
    return History(ended, begun, spawned)
