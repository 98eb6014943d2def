"""A note beside the store of how far it has got, by which a server knows a store that was emptied or is an old copy.

The note is written after the commits that it counts, so a sound store is never behind it.
"""

import contextlib
import os
import time

import msgspec

from anyq.core.model import Counters
from anyq.paths import Paths
from anyq.server.retention_clock import RetentionClock
from anyq.store.database import Progress, Store

NUMBERS = ("job", "pilot", "serial", "attempt")  # The counters whose values must never be used twice.
IDLE_SAVE_EVERY_S = 60
_FILE_BYTES = 512  # It is overwritten in place, which works on a full disk.


class Record(msgspec.Struct, kw_only=True):
    progress: Progress
    numbers: dict[str, int]
    is_exact: bool = False  # No server has run since it was written.
    retention_time: float | None = None


def read(paths: Paths) -> Record | None:
    """Where there is no note, the jobs' output folders tell which numbers have been used."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open(paths.store_record, "rb") as file:
        return msgspec.json.decode(file.read(), type=Record)
    try:
        jobs = [int(name) for name in os.listdir(paths.logs) if name.isdecimal()]
    except FileNotFoundError:
        return None
    return Record(progress=Progress(job=max(jobs)), numbers={"job": max(jobs)}) if jobs else None


def write(paths: Paths, record: Record, sync: bool = True) -> None:
    descriptor = os.open(paths.store_record, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.pwrite(descriptor, msgspec.json.encode(record).ljust(_FILE_BYTES), 0)
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def of_store(store: Store, counters: Counters, is_exact: bool, retention_time: float | None) -> Record:
    return Record(
        progress=Progress(instance=store.instance, epoch=store.epoch, commits=store.commits),
        numbers={name: getattr(counters, name) for name in NUMBERS},
        is_exact=is_exact,
        retention_time=retention_time,
    )


class Recorder:
    """Keeps the note up to date while a server runs."""

    def __init__(self, paths: Paths, store: Store, clock: RetentionClock) -> None:
        self._paths = paths
        self._store = store
        self._clock = clock
        self._saved_commits = -1
        self._saved_at = 0.0

    @property
    def is_due(self) -> bool:
        return self._store.commits != self._saved_commits or time.monotonic() - self._saved_at > IDLE_SAVE_EVERY_S

    def save(self, is_last: bool = False) -> None:
        is_first = self._saved_commits < 0
        record = of_store(self._store, self._store.counters(), is_last, self._clock.now())
        with contextlib.suppress(OSError):  # An older note is still true.
            write(self._paths, record, sync=is_first or is_last)
            self._saved_commits = record.progress.commits
            self._saved_at = time.monotonic()
