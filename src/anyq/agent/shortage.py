"""Tells when a node lacks the disk space, processes or open files to start a task, which then waits."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import resource
import time

from anyq.agent import processes

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT)
NO_PROCESSES = "the limit on processes is reached (ulimit -u)"
NO_FILES = "the limit on open files is reached (ulimit -n)"
_CAUSES = {errno.EAGAIN: NO_PROCESSES, errno.EMFILE: NO_FILES, errno.ENFILE: NO_FILES, errno.ENOMEM: "memory is full"}

_MIN_FREE_BYTES = 256 << 10
_MIN_FREE_INODES = 8
_SPARE_PROCESSES = 16  # For the server's threads and the user's own commands.
_PROCESSES_PER_TASK = 3  # A shell and a short pipeline.
_SPARE_FILES = 80  # For the agent itself, and its idle spawners.
_FILES_PER_SLOT = 3
_MEASURE_EVERY_S = 0.25
_FIRST_RETRY_S = 1.0
_LAST_RETRY_S = 30.0


class Shortage(Exception):
    """A task was not started, through no fault of its own. The message is the cause."""


def cause_of(error: OSError, folder: str) -> str | None:
    """For an error in starting a process, or in writing to `folder`. None if waiting will not cure it."""
    if error.errno in DISK_ERRORS:
        return full_disk(folder) or f"the disk that holds {folder} is full ({error.strerror})"
    return _CAUSES.get(error.errno or 0)


def full_disk(path: str) -> str | None:
    """Words for the disk that holds `path`, if it is full. A quota does not show here."""
    try:
        disk = os.statvfs(path)
    except OSError:
        return None
    if disk.f_flag & os.ST_RDONLY:
        return None
    free_blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    if disk.f_blocks and free_blocks * disk.f_frsize < _MIN_FREE_BYTES:
        return f"the disk that holds {path} is full"
    if disk.f_files and disk.f_favail < _MIN_FREE_INODES:
        return f"the disk that holds {path} is full (it has no inodes left)"
    return None


def raise_open_files() -> int:
    """Raise our soft limit to the hard one, and return what it was."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft


class ResourceCheck:
    """An agent's. While there is a `cause`, it starts no task."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.cause: str | None = None
        self._full_disk: str | None = None
        self._disk_measured_at = self._processes_counted_at = self._retry_at = -math.inf
        self._retry_s = _FIRST_RETRY_S
        self._slots_by_processes = 0.0
        self._slots_by_files = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES) // _FILES_PER_SLOT
        soft_limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        is_unlimited = soft_limit == resource.RLIM_INFINITY or os.getuid() == 0
        self._process_limit = None if is_unlimited else soft_limit

    def note_failure(self, cause: str) -> None:
        """A start has failed. Only another can show that the cause is gone, so the pause grows while they fail."""
        now = time.monotonic()
        if now > self._retry_at + _LAST_RETRY_S:
            self._retry_s = _FIRST_RETRY_S
        if now >= self._retry_at:
            self._retry_at = now + self._retry_s
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        self.cause = cause

    def refresh(self, running: int) -> None:
        """See whether the disk has filled up, or the cause is gone. `running` counts tasks that are not suspended."""
        if self.cause:
            self.check_for_another(running)
        else:
            self.cause = self._disk()

    def check_for_another(self, running: int) -> None:
        if time.monotonic() >= self._retry_at:
            self.cause = self._disk() or self._limits(running)

    def _disk(self) -> str | None:
        now = time.monotonic()
        if now >= self._disk_measured_at + _MEASURE_EVERY_S:
            self._disk_measured_at = now
            self._full_disk = full_disk(self.folder)
        return self._full_disk

    def _limits(self, running: int) -> str | None:
        if not running:  # One task is always worth trying.
            return None
        if running >= self._slots_by_files:
            return NO_FILES
        if self._process_limit is None:
            return None
        now = time.monotonic()
        if now >= self._processes_counted_at + _MEASURE_EVERY_S:
            self._processes_counted_at = now
            self._slots_by_processes = _slots_within(self._process_limit, running)
        return NO_PROCESSES if running >= self._slots_by_processes else None


def _slots_within(process_limit: int, running: int) -> int:
    """A task that cannot fork fails, so each is left room for more processes than it has now."""
    room = process_limit - _SPARE_PROCESSES - running * _PROCESSES_PER_TASK
    used = processes.count_threads()
    if used > room / 2:  # Only then is it worth finding out how many are ours.
        used = processes.count_threads_of(os.getuid())
    return running + (room - used) // (1 + _PROCESSES_PER_TASK)
