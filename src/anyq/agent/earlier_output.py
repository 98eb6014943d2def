"""Keeps what a task's last attempt printed, before the next attempt writes to the same files.

Attempt N leaves it in the job's logs folder, as TASK.earlier/before-N.STREAM.NAME. Only a recipe with `keep_since` asks
for this: a file that is older than that time is not the job's.
"""

from __future__ import annotations

import contextlib
import filecmp
import math
import os
import re
import shutil
import stat
import tempfile

from anyq.agent.recipe import Json, Task, command_of, stream_path

CLOCK_SKEW_S = 600  # That `keep_since` allows between the server and a file system.
MAX_COPIED_BYTES = 64 << 20  # The logs folder may be on a far smaller disk than a file that the job names.
_KEPT_NAME = re.compile(r"before-(\d+)\.(.*)", re.DOTALL)


def keep(recipe: Json, task: Task, values: Json) -> list[str]:
    """Safe to repeat. Return the files that now share their content with a kept one, and so must not be truncated."""
    command = command_of(recipe, task)
    if "keep_since" not in recipe or command.get("append"):
        return []
    logs = recipe["logs"]
    streams = {stream_path(command, stream, values): stream for stream in ("stderr", "stdout")}
    linked = []
    for path, stream in streams.items():
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        is_log = path.startswith(f"{logs}/")
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            continue
        if is_log or status.st_mtime >= recipe["keep_since"]:
            _keep_file(path, status, logs, task, stream)
        if is_log:
            linked.append(path)
    return linked


def find(logs: str, task_number: int, stream: str, path: str, attempt: int, next_attempt: int | None) -> str | None:
    """Where the output that `attempt` wrote to `path` is kept. `next_attempt` is the next to have had that path."""
    kept = _kept_files(_folder(logs, task_number), _suffix(stream, path))
    keepers = [keeper for keeper in kept if attempt < keeper <= (next_attempt or math.inf)]
    return kept[min(keepers)] if keepers else None


def _keep_file(path: str, status: os.stat_result, logs: str, task: Task, stream: str) -> None:
    folder = _folder(logs, task.number)
    suffix = _suffix(stream, path)
    kept = _kept_files(folder, suffix)
    if task.attempt in kept or any(_is_copy(copy, path, status) for copy in kept.values()):
        return
    os.makedirs(logs, 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    target = f"{folder}/before-{task.attempt}.{suffix}"
    if path.startswith(f"{logs}/"):
        try:
            os.link(path, target)
        except OSError:  # Not every file system has hard links.
            _copy(path, target)
    elif status.st_size <= min(MAX_COPIED_BYTES, shutil.disk_usage(folder).free // 2):
        _copy(path, target)
    else:
        _move_aside(path, target, task.attempt)


def _copy(path: str, target: str) -> None:
    partial = os.path.join(os.path.dirname(target), ".partial")
    try:
        shutil.copy2(path, partial)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def _move_aside(path: str, link: str, attempt: int) -> None:
    folder, name = os.path.split(os.path.realpath(path))
    descriptor, aside = tempfile.mkstemp(prefix=f"{name[:50]}.before-{attempt}.", dir=folder)
    os.close(descriptor)
    try:
        os.symlink(aside, link)
        os.rename(os.path.join(folder, name), aside)
    except OSError:
        os.unlink(aside)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(link)
        raise


def _is_copy(copy: str, path: str, status: os.stat_result) -> bool:
    """The attempt in between may have left the file alone. A file system's clock is too coarse to tell by itself."""
    try:
        return os.stat(copy).st_mtime_ns == status.st_mtime_ns and filecmp.cmp(copy, path, shallow=False)
    except FileNotFoundError:
        return False


def _kept_files(folder: str, suffix: str) -> dict[int, str]:
    """By the attempt that kept each."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return {}
    matches = filter(None, map(_KEPT_NAME.fullmatch, names))
    return {int(match[1]): f"{folder}/{match[0]}" for match in matches if match[2] == suffix}


def _folder(logs: str, task_number: int) -> str:
    return f"{logs}/{task_number}.earlier"


def _suffix(stream: str, path: str) -> str:
    return f"{stream}.{os.path.basename(path)[-50:]}"
