"""Keeps a state folder to one server, although a lock on a shared home may hold only within one host.

A lock decides within a host. Between hosts, a symbolic link names the owner, since making one is atomic even over NFS.
The owner keeps touching a file; once that has been still for DEAD_S, whoever makes a link named after its last touch
has the folder. The old owner, if it was only frozen, must win that same link before it commits again.
A forced take-over waits until the old owner can acknowledge no commit without having looked at the owner's link.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from anyq.errors import AnyqError
from anyq.paths import BEAT_S, DEAD_S, Paths
from anyq.server.disk import Disk

TRUSTED_S = 2 * BEAT_S  # How long after a beat the owner takes the folder for its own without looking.


class AlreadyRunning(AnyqError):
    def __init__(self) -> None:
        super().__init__("a server is running already")


def lock_host(paths: Paths, how: int) -> int:
    """Return the descriptor that holds the lock."""
    lock = os.open(os.path.join(paths.state, f"lock.{os.uname().nodename}"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(lock, how | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        os.close(lock)
        raise AlreadyRunning from error
    return lock


def _link_to_host(paths: Paths, link: str) -> None:
    Disk(paths).create(partial(os.symlink, os.uname().nodename, link))


def proclaim(paths: Paths) -> None:
    """Tell the clients that share the folder that the server is on this host."""
    Path(paths.heartbeat).touch()
    host = os.uname().nodename
    Path(new := f"{paths.owner}.{host}").unlink(missing_ok=True)
    _link_to_host(paths, new)
    os.replace(new, paths.owner)  # Even if it says the same: those who wait for a frozen server watch for a new link.
    Path(paths.contact).unlink(missing_ok=True)


class Ownership:
    def __init__(self, paths: Paths, take_over: bool) -> None:
        self.paths, self.host = paths, os.uname().nodename
        self._lock = lock_host(paths, fcntl.LOCK_EX)
        self._beating = threading.Lock()
        self._is_lost = False
        if not self._acquire(take_over):
            os.close(self._lock)
            raise AlreadyRunning
        self._beat_at = now()

    def _acquire(self, take_over: bool) -> bool:
        if not os.path.islink(self.paths.owner):
            Path(self.paths.heartbeat).touch()
            with contextlib.suppress(FileExistsError):
                _link_to_host(self.paths, self.paths.owner)
        stamp, age_s = self.paths.last_beat()
        is_ours = self.paths.owning_host() == self.host
        if not take_over and (not (is_ours or age_s > DEAD_S) or (age_s > DEAD_S / 2 and not self._claim(stamp))):
            return False
        if not is_ours:
            Disk(self.paths).create(Path(self.paths.taken_over).touch)
        proclaim(self.paths)
        if not is_ours and age_s <= DEAD_S:
            time.sleep(TRUSTED_S + 1)
        return True

    def _claim(self, stamp: int) -> bool:
        for old in Path(self.paths.state).glob("succession.*"):
            if old.lstat().st_mtime < time.time() - 86400:
                old.unlink(missing_ok=True)
        link = os.path.join(self.paths.state, f"succession.{stamp}")
        with contextlib.suppress(FileExistsError):
            _link_to_host(self.paths, link)
        return os.readlink(link) == self.host

    def is_held(self) -> bool:
        """It costs nothing unless the heartbeat is late."""
        return self._beat() if now() - self._beat_at > TRUSTED_S else not self._is_lost

    def _beat(self) -> bool:
        with self._beating:
            began_at = now()
            is_late = began_at - self._beat_at > DEAD_S / 2
            self._is_lost |= (
                is_late and not self._claim(self.paths.last_beat()[0])
            ) or self.paths.owning_host() != self.host
            if not self._is_lost:
                os.utime(self.paths.heartbeat)
                self._beat_at = began_at
            return not self._is_lost

    def keep_beating(self, on_knock: Callable[[], object], on_loss: Callable[[], object]) -> None:
        def beat() -> None:
            while True:
                time.sleep(BEAT_S)
                with contextlib.suppress(OSError):
                    if not self._beat():
                        on_loss()
                        return
                    os.unlink(self.paths.knock)  # Unlike a look, this is not answered from an NFS client's cache.
                    on_knock()

        threading.Thread(target=beat, daemon=True).start()

    def release(self) -> None:
        with self._beating:
            if not self._is_lost and self.paths.owning_host() == self.host:
                os.unlink(self.paths.owner)
            self._is_lost = True
        os.close(self._lock)


@contextlib.contextmanager
def alone(paths: Paths) -> Iterator[None]:
    """Meanwhile no server starts. Raises AlreadyRunning."""
    owner = Ownership(paths, take_over=False)
    owner.keep_beating(lambda: None, lambda: None)
    try:
        yield
    finally:
        owner.release()


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
