"""From a recipe, which serves many tasks, to the exact command of one.

A recipe has `job`, `alias`, `logs`, `command` and `environment`, and may have `script`, `executables`, `umask`,
`time_s`, `cpu_time_s` and `notice`; all mean what they do in anyq.spec. With `own_software`, the node's environment
is used where the captured one would only make sense on the submitting host. A task on several nodes has
`hosts`: the name of each, this one first, with its number of slots.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

Json = dict[str, Any]

WAY_HOME = "ANYQ_WAY_HOME"  # A job that has this variable gets `Site.way_home` in it.


class Task(NamedTuple):
    attempt: int
    number: int  # The index that users know it by.
    alias: int
    step: int
    variant: Json | None


class Site(NamedTuple):
    """Where tasks run."""

    instance: str
    pool: str
    node: str
    folder: str  # For copies of scripts, and host files.
    is_pilot: bool = False
    way_home: str = ""  # To the server: the path of its socket or of a file of its addresses, or those as JSON.
    open_files: int = 0  # The soft limit that tasks are to have, if the agent has raised its own.


def fields(recipe: Json, task: Task, pool: str, node: str, script: str) -> Json:
    """The values of a template's fields."""
    return {
        "job": recipe["job"],
        "task": task.number,
        "step": task.step,
        "alias": recipe["alias"],
        "task_alias": task.alias,
        "node": node,
        "pool": pool,
        "script": script,
        "logs": recipe["logs"],
    }


def command_of(recipe: Json, task: Task) -> Json:
    command: Json = recipe["command"]
    return {**command, **task.variant} if task.variant else command


def stream_path(command: Json, stream: str, values: Json) -> str:
    name: str = command.get(stream, os.devnull).format_map(values)
    return name if name.startswith("/") else os.path.join(command["cwd"].format_map(values), name)


def marker(instance: str, attempt: int) -> bytes:
    """The value of ANYQ_ATTEMPT, by which a task's processes are known even when their parent is gone."""
    return f"{instance}-{attempt}".encode()
