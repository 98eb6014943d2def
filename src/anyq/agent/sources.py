"""Keeps a DAG's node from running as its files were at submission, once an earlier step has rewritten them."""

from __future__ import annotations

import functools
import hashlib
import os

from anyq.agent.recipe import Json

_SMALL_BYTES = 2**16


def digest(path: str) -> str | None:
    """None unless it is a regular file."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    # Clocks of file systems are too coarse to trust, but every task of a long item list must not read it all.
    return _hashed(path) if status.st_size < _SMALL_BYTES else _remembered(path, status.st_size, status.st_ctime_ns)


def complaint(command: Json) -> str | None:
    """Why the task must not start. A node that does not see the files is sent `copies` of them."""
    for path, expected in command["sources"].items():
        if digest(command.get("copies", {}).get(path, path)) not in (expected, None):
            return (
                f"{path} has changed since the DAG was submitted, and anyq read it then; "
                "submit the DAG again to go on with the new text"
            )
    return None


@functools.lru_cache(maxsize=64)
def _remembered(path: str, size: int, changed_ns: int) -> str:
    return _hashed(path)


def _hashed(path: str) -> str:
    state = hashlib.blake2b(digest_size=12)
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            state.update(chunk)
    return state.hexdigest()
