"""Opens a task's standard streams, and adds anyq's words to them, without waiting for a pipe or a hung mount."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from typing import Callable

from anyq.agent import shortage

_PATIENCE_S = 2.0


def open_file(path: str, flags: int, private_folder: str | None = None) -> int:
    """Open without waiting for the other end of a named pipe, and make the folders of a new file."""
    try:
        descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
        if private_folder:
            os.makedirs(private_folder, 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    except OSError as error:
        if error.errno == errno.ENXIO:
            raise OSError(error.errno, "it is a named pipe that nothing reads, or a socket", path) from None
        raise
    os.set_blocking(descriptor, True)
    return descriptor


def append_line(path: str, line: str) -> None:
    """If that can be done promptly."""

    def append() -> None:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
            try:
                os.write(descriptor, f"{line}\n".encode())
            finally:
                os.close(descriptor)

    if path != os.devnull:
        _call_briefly(append)


def first_full_disk(paths: list[str]) -> str | None:
    """Words for it, if one of these is on a disk that promptly says that it is full."""
    found: list[str] = []
    _call_briefly(lambda: found.extend(filter(None, map(shortage.full_disk, paths))))
    return found[0] if found else None


def _call_briefly(call: Callable[[], None]) -> None:
    """A call on a hung mount cannot be interrupted, so it is left behind in a thread."""
    thread = threading.Thread(target=call, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The limit on processes is reached.
        call()
    else:
        thread.join(_PATIENCE_S)
