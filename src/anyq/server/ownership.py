"""Keeps a state folder to one server, although a lock on a shared home may hold only within one host."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from anyq.errors import AnyqError
from anyq.paths import Paths


class AlreadyRunning(AnyqError):
    def __init__(self) -> None:
        super().__init__("a server is running already")


@contextlib.contextmanager
def own(paths: Paths, take_over: bool) -> Iterator[None]:
    """A symbolic link names the owning host, since making one is atomic even over NFS. A lock decides within it."""
    host, folder, link = os.uname().nodename, paths.state, paths.owner
    with open(os.path.join(folder, f"lock.{host}"), "w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise AlreadyRunning from error
        if take_over and os.path.islink(link):
            os.unlink(link)
        with contextlib.suppress(FileExistsError):
            os.symlink(host, link)
        if (owner := os.readlink(link)) != host:
            raise AnyqError(
                f"{folder} is in use by a server on {owner}. Work there, or stop it there with `anyq server stop`. "
                f"If you are sure that it no longer runs, `anyq server start --take-over` moves it here."
            )
        try:
            yield
        finally:
            if os.readlink(link) == host:
                os.unlink(link)
