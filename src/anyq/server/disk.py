"""Keeps the server working when the disk of its state folder is full.

SQLite's write-ahead log is allocated in advance, so a commit needs no new block even while a task takes every free one.
A few spare files are given up for whatever else a start, a commit or a stop needs.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from anyq.agent.shortage import DISK_ERRORS
from anyq.paths import Paths

WAL_BYTES = 8 * 2**20  # Twice the size at which SQLite starts the log afresh.
SPARE_FILES = 32
SPARE_BYTES = 2**15
LOW_BYTES = 2**20  # With less than this reported free, a write is tried.
LOW_INODES = 16
_WAL_HEADER_BYTES = 32

log = logging.getLogger("anyq")


def is_lack_of_room(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_ERRORS


class Disk:
    def __init__(self, paths: Paths) -> None:
        self._state = paths.state
        self._wal = Path(f"{paths.database}-wal")
        self._kept_wal = Path(paths.spare, "wal")
        self._spares = [Path(paths.spare, str(number)) for number in range(SPARE_FILES)]
        self.is_full = False  # At the last look.
        self.message = f"the disk is full: {paths.state} is out of space, inodes or quota"

    def has_room(self) -> bool:
        """Only a write meets a quota."""
        try:
            with tempfile.TemporaryFile(dir=self._state) as file:
                file.write(bytes(SPARE_BYTES))
        except OSError as error:
            return not is_lack_of_room(error)
        return True

    def look(self, thoroughly: bool = False) -> bool:
        """Say whether the disk is full. Unless `thoroughly`, that costs one system call while there is room."""
        if thoroughly or self.is_full or self._seems_low():
            self.make_spares()
            was_full = self.is_full
            self.is_full = not self.has_room()
            if self.is_full and not was_full:
                log.warning("%s; no job is accepted and no task starts until there is room", self.message)
            elif was_full and not self.is_full:
                log.info("the disk has room again")
        return self.is_full

    def _seems_low(self) -> bool:
        try:
            found = os.statvfs(self._state)
        except OSError:
            return False
        has_few_inodes = found.f_files > 0 and found.f_favail < LOW_INODES
        return has_few_inodes or found.f_bavail * found.f_frsize < LOW_BYTES

    def make_spares(self) -> None:
        """As many as there is room for."""
        with contextlib.suppress(OSError):
            if self._spares[-1].exists():  # The last to be made is the first to be given up.
                return
            self._spares[0].parent.mkdir(exist_ok=True)
            for spare in self._spares:
                if not spare.exists():
                    spare.write_bytes(os.urandom(SPARE_BYTES))  # Zeros would take no room where files are compressed.

    def make_room(self, files: int) -> bool:
        """Give up so many spare files if the disk is full, and say whether it is."""
        if self.has_room():
            return False
        for spare in self._spares_left()[-files:]:
            spare.unlink(missing_ok=True)
        return True

    def create(self, make_file: Callable[[], object]) -> None:
        """On a full disk, give up one spare file after another. A task may take each as soon as it is free."""
        spares: list[Path] | None = None
        while True:
            try:
                make_file()
                return
            except OSError as error:
                spares = self._spares_left() if spares is None else spares
                if not (is_lack_of_room(error) and spares):
                    raise
            spares.pop().unlink(missing_ok=True)

    def _spares_left(self) -> list[Path]:
        return [spare for spare in self._spares if spare.exists()]

    def reuse_wal(self) -> None:
        """Before the store is opened. A log without a header is an empty one."""
        if self._kept_wal.exists() and not self._wal.exists():
            with contextlib.suppress(OSError):
                _zero(self._kept_wal, _WAL_HEADER_BYTES)
                self._kept_wal.rename(self._wal)

    def allocate_wal(self) -> None:
        """Once the store is open, while nothing is being committed. It takes at most half of what is free."""
        with contextlib.suppress(OSError), open(self._wal, "r+b") as file:
            found = os.statvfs(self._state)
            affordable = os.fstat(file.fileno()).st_size + found.f_bavail * found.f_frsize // 2
            os.posix_fallocate(file.fileno(), 0, min(WAL_BYTES, affordable))

    def keep_wal(self) -> None:
        """Between the last checkpoint and the closing of the store, which would free the log's blocks."""
        with contextlib.suppress(OSError):
            self._wal.rename(self._kept_wal)
            size = min(WAL_BYTES, self._kept_wal.stat().st_size)
            os.truncate(self._kept_wal, size)
            _zero(self._kept_wal, size)  # It has copies of records that may be deleted later.


def _zero(path: Path, size: int) -> None:
    with open(path, "r+b") as file:
        file.write(bytes(size))
        file.flush()
        os.fsync(file)
