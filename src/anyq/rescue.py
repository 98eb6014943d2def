"""Rescue files, which say which nodes of a DAG are done: FILE.rescue001 and on, as DAGMan names them."""

from __future__ import annotations

import os
import re

MAX_NUMBER = 999


def existing(dag: str) -> list[str]:
    """The oldest first."""
    folder, name = os.path.split(dag)
    pattern = re.compile(re.escape(name) + r"\.rescue[0-9]{3}")
    return sorted(os.path.join(folder, each) for each in os.listdir(folder or ".") if pattern.fullmatch(each))


def next_path(dag: str) -> str:
    last = max((int(path[-3:]) for path in existing(dag)), default=0)
    return f"{dag}.rescue{min(last + 1, MAX_NUMBER):03}"


def set_aside(dag: str) -> None:
    for path in existing(dag):
        os.replace(path, f"{path}.old")
