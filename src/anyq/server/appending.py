"""Writes event logs and rescue files so that doing it again, after a crash, changes nothing."""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from anyq import rescue
from anyq.agent.launcher import explain

_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EMFILE, errno.ENFILE)
_END = b"\n...\n"
_HEAD = re.compile(rb"\d{3} \(\d+\.\d+\.000\) ")
_READ_BYTES = 2**20


def lasting_problem(write: Callable[[], None]) -> str | None:
    try:
        write()
    except OSError as error:
        if error.errno in _PASSING:
            raise
        return explain(error)
    except ValueError as error:
        return str(error)
    return None


def append(path: str, events: list[str], umask: int, may_have_some: bool) -> None:
    """If it `may_have_some`, an earlier try may have written some of them, and part of another."""
    texts = [event.encode(errors="backslashreplace") for event in events]
    with open(_opened(path, os.O_RDWR | os.O_APPEND, umask), "a+b") as file:
        _lock(file.fileno())
        if may_have_some:
            texts = _missing(file, texts)
        file.write(b"".join(texts))
        file.flush()
        os.fsync(file.fileno())


def _lock(descriptor: int) -> None:
    """Against the deputy of a server that has just died. A file system without locks still gets its events."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EAGAIN:
            raise


def _missing(file: BinaryIO, texts: list[bytes]) -> list[bytes]:
    """The file is read, not mapped: a page that a hung mount withholds would stop every thread of the server."""
    missing, torn = dict.fromkeys(texts), b""
    file.seek(0)
    while piece := file.read(_READ_BYTES):
        *events, torn = (torn[-_READ_BYTES:] + piece).split(_END)
        for event in events:
            for head in _HEAD.finditer(event):  # It may follow what somebody else left unfinished.
                missing.pop(event[head.start() :] + _END, None)
    left = [text for text in texts if text in missing]
    if left:
        left[0] = left[0].removeprefix(torn)
    return left


def write_rescue(dag: str, text: str, umask: int) -> None:
    content = text.encode(errors="backslashreplace")
    if any(os.path.isfile(path) and Path(path).read_bytes() == content for path in rescue.existing(dag)[-1:]):
        return
    path = rescue.next_path(dag)
    with open(_opened(f"{path}.new", os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW, umask), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.new", path)


def _opened(path: str, flags: int, umask: int) -> int:
    """A new file gets the job's umask, not this process's."""
    is_new = not os.path.exists(path)
    if is_new:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(path, flags | os.O_CREAT | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise ValueError(f"{path} is not a regular file")
    if is_new:
        os.fchmod(descriptor, 0o666 & ~umask)
    return descriptor
