"""Opens the store for a server that has the state folder, and closes it at a stop."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from anyq.errors import AnyqError
from anyq.paths import Paths
from anyq.server import store_record
from anyq.server.disk import SPARE_FILES, Disk
from anyq.server.engine import log
from anyq.server.ownership import AlreadyRunning
from anyq.server.retention_clock import RetentionClock
from anyq.store.backend import REMEDY, cause_of
from anyq.store.database import Progress, Store, StoreBehind
from anyq.store.finding import JobFilter

_COPY_BYTES = 2**24


def open_store(paths: Paths, url: str | None, disk: Disk, is_owner: Callable[[], bool]) -> Store:
    record = store_record.read(paths)
    progress = record.progress if record else None
    try:
        store = Store(url, paths.secrets, progress) if url else _open_file(paths, progress, disk, is_owner)
    except StoreBehind as error:
        raise AnyqError(
            f"the store {error.name} {error.fault}, but the state folder has been used before. A server would use "
            f"job numbers again and might run tasks twice. Put the right store back, or {REMEDY}"
        ) from error
    except DBAPIError as error:
        cause = cause_of(error) if url or disk.has_room() else disk.message
        raise AnyqError(f"cannot open {'the database' if url else paths.database}: {cause}") from error
    if url:
        paths.mark_instance(store.instance)
    return store


def _open_file(paths: Paths, progress: Progress | None, disk: Disk, is_owner: Callable[[], bool]) -> Store:
    # SQLite would make a new store, and delete the log that may be all that is left of the old one.
    if progress and not os.path.exists(paths.database):
        raise StoreBehind(paths.database, "is missing")
    if progress and not os.path.getsize(paths.database):
        raise StoreBehind(paths.database, "is empty")
    if os.path.exists(paths.taken_over):
        _leave_old_files_behind(paths, is_owner)
    disk.reuse_wal()
    store = Store(paths.database, paths.secrets, progress)
    disk.allocate_wal()
    return store


def _leave_old_files_behind(paths: Paths, is_owner: Callable[[], bool]) -> None:
    """Put copies in the place of the store's files.

    The last server may only be frozen. It then still has the old files locked, and may write to them when it thaws.
    """
    originals = [path for path in (paths.database, f"{paths.database}-wal") if os.path.exists(path)]
    try:
        for path in originals:  # The log comes last, since it has all that a checkpoint may write meanwhile.
            _copy(path, f"{path}.copy", is_owner)
        for path in originals:
            os.replace(f"{path}.copy", path)
        os.unlink(paths.taken_over)
    except OSError as error:  # If that server is dead, the old files will do.
        log.warning("cannot copy the store out of the last server's reach: %s", error)
    finally:
        for path in originals:
            Path(f"{path}.copy").unlink(missing_ok=True)


def _copy(source: str, target: str, is_owner: Callable[[], bool]) -> None:
    with open(source, "rb") as reader, open(target, "wb") as writer:
        while piece := reader.read(_COPY_BYTES):
            writer.write(piece)
            if not is_owner():  # Asking also keeps the heartbeat going.
                raise AlreadyRunning
        writer.flush()
        os.fsync(writer)


def retention_clock(paths: Paths, store: Store) -> RetentionClock:
    record = store_record.read(paths)
    if record and record.retention_time is not None:
        return RetentionClock(record.retention_time)
    newest = store.jobs(JobFilter(), newest_first=True, limit=1)
    return RetentionClock(newest[0].submitted_at if newest else time.time())


def close_store(store: Store, disk: Disk) -> None:
    """Afterwards SQLite's main file has everything by itself."""
    if not store.backend.is_remote:
        try:
            _checkpoint(store, disk)
        except (AnyqError, DBAPIError) as error:
            cause = getattr(error, "orig", error) if disk.has_room() else disk.message
            log.warning("the latest changes stay in %s-wal, which must be kept: %s", store.backend.name, cause)
        else:
            disk.keep_wal()
    with contextlib.suppress(DBAPIError):
        store.close()
    disk.make_spares()


def _checkpoint(store: Store, disk: Disk) -> None:
    try:
        store.checkpoint()
    except DBAPIError:
        if not disk.make_room(SPARE_FILES // 2):  # The next start needs the others.
            raise
        store.checkpoint()
