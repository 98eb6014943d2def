"""Puts a backup in the place of a stopped server's state.

The world has gone on since the backup: numbers were handed out, and tasks may have run.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msgspec import Struct
from sqlalchemy.exc import DBAPIError

from anyq import config as configuration
from anyq.core import attempts, tasks
from anyq.core.model import Counters, Job, Stop, TaskState
from anyq.core.state import Outbox
from anyq.errors import AnyqError, InputError
from anyq.paths import Paths
from anyq.server import archive
from anyq.server.duty import Duty
from anyq.server.ownership import AlreadyRunning, alone
from anyq.server.recipes import FIRST_ALIAS
from anyq.store import copying
from anyq.store.backend import backend_at
from anyq.store.batch import Batch
from anyq.store.database import Store

# Where the store that went on is lost, each number skips what it would have reached at this many a second.
_RATES = {"job": 100, "pilot": 100, "serial": 10**6, "attempt": 10**6}
_STARTS_PER_SECOND = 10
_MARGIN_S = 1000  # For bursts, and clocks that differ.


class Restored(Struct, kw_only=True):
    made_at: float
    next_job: int
    held: list[int]
    kept: str | None  # The folder that has what was replaced.
    keys_restored: bool
    unused_config: str | None  # Where the backup's configuration is, if it is not the one in force.


class _Successor(Struct):
    """The store that is being replaced."""

    instance: str
    epoch: int
    counters: Counters


def restore(paths: Paths, source: IO[bytes], last_job: int | None = None) -> Restored:
    """`last_job` is a person's word that no higher job number was handed out."""
    paths.create()
    with tempfile.TemporaryDirectory(prefix="restore.", dir=paths.state) as name:
        made_at, folder = archive.unpack(source, Path(name)).made_at, Path(name)
        in_force = paths.config if os.path.exists(paths.config) else str(folder / archive.CONFIG)
        url = configuration.read(in_force).server.store
        try:
            with _alone(paths, url) as duty:
                return _restore(paths, folder, made_at, last_job, duty)
        except AlreadyRunning:
            also = ", and any standby first" * bool(url)
            raise AnyqError(f"a server is running; stop it before you restore{also}") from None
        except DBAPIError as error:
            raise AnyqError(f"nothing was restored: {error.orig}") from error


@contextlib.contextmanager
def _alone(paths: Paths, url: str | None) -> Iterator[Duty | None]:
    if url is None:
        with alone(paths):
            yield None
        return
    duty = Duty(paths, url)
    duty.take(checks_folder=False)
    duty.keep_beating(lambda: None)
    try:
        yield duty
    finally:
        duty.release()


def _restore(paths: Paths, folder: Path, made_at: float, last_job: int | None, duty: Duty | None) -> Restored:
    replaced = Path(paths.database)
    if duty:  # What PostgreSQL has is read, and kept, as a file too.
        (replaced := folder / "exported" / archive.STORE).parent.mkdir()
        if duty.row.instance():
            copying.copy(duty.row.backend, backend_at(str(replaced)))
    try:
        with contextlib.closing(Store(str(folder / archive.STORE), paths.secrets)) as store:
            store.check()
            present = _read_present(replaced, folder)
            is_foreign = present is not None and present.instance != store.instance
            counters = _move_on(store, None if is_foreign else present, time.time() - made_at, last_job)
            held = _hold_unfinished(store, counters, made_at)
    except DBAPIError as error:
        raise InputError(f"the store in the backup cannot be used: {error.orig}") from error
    if (folder / f"{archive.STORE}-wal").exists():  # Closing failed to bring the holds into the file itself.
        raise AnyqError(f"the restored store could not be written in full; is {paths.state} short of space?")
    # This server's own keys stay, since they know which tokens were revoked after the backup.
    keys = Path(paths.state, archive.KEYS)
    restores_keys = is_foreign or not keys.exists()
    kept = _keep(paths, replaced, [keys] if restores_keys else [])
    if restores_keys := restores_keys and (folder / archive.KEYS).exists():
        (folder / archive.KEYS).rename(keys)
    if duty:
        copying.copy(backend_at(str(folder / archive.STORE)), duty.row.backend)
        paths.mark_instance(store.instance)
    else:
        Path(f"{paths.database}-wal").unlink(missing_ok=True)
        (folder / archive.STORE).replace(paths.database)
        Path(paths.store_mark).unlink(missing_ok=True)
    unused_config = _place_config(folder / archive.CONFIG, paths)
    os.sync()
    return Restored(
        made_at=made_at,
        next_job=counters.job + 1,
        held=held,
        kept=kept,
        keys_restored=restores_keys,
        unused_config=unused_config,
    )


def _store_files(database: Path) -> list[Path]:
    return [each for each in (database, Path(f"{database}-wal")) if each.exists()]


def _read_present(database: Path, folder: Path) -> _Successor | None:
    """From a copy, since opening a store changes it. None if it is absent or damaged."""
    (folder := folder / "present").mkdir()
    copies = [shutil.copy(each, folder) for each in _store_files(database)]
    if not database.exists() or not database.stat().st_size:
        return None
    with contextlib.suppress(DBAPIError, AnyqError), contextlib.closing(Store(str(copies[0]))) as store:
        store.check()
        return _Successor(store.instance, store.epoch, store.counters())
    return None


def _move_on(store: Store, present: _Successor | None, age_s: float, last_job: int | None) -> Counters:
    """Pass every number that may have been used since the backup."""
    counters, span_s = store.counters(), max(0, age_s) + _MARGIN_S
    if last_job is not None and last_job < (known := max(counters.job, present.counters.job if present else 0)):
        raise InputError(f"--last-job is too low: job {known} is on record")
    # A present store that is behind the backup is itself an old copy.
    if present and present.epoch >= store.epoch and all(_is_level(present.counters, counters, name) for name in _RATES):
        numbers, epoch = {name: getattr(present.counters, name) for name in _RATES}, present.epoch
    else:
        numbers = {name: getattr(counters, name) + int(rate * span_s) for name, rate in _RATES.items()}
        epoch = store.epoch + int(_STARTS_PER_SECOND * span_s)
    for name, number in (numbers | ({} if last_job is None else {"job": last_job})).items():
        setattr(counters, name, number)
    if counters.job > FIRST_ALIAS // 2:
        raise InputError("job numbers would get too high; give the highest that was ever handed out with --last-job")
    store.skip_to_epoch(epoch)
    return counters


def _is_level(present: Counters, backup: Counters, name: str) -> bool:
    return bool(getattr(present, name) >= getattr(backup, name))


def _hold_unfinished(store: Store, counters: Counters, made_at: float) -> list[int]:
    """Commit the holds and the counters. Pilots run nobody's code by themselves, so they go on."""
    moment = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(made_at))
    note = f"the server was restored from a backup of {moment}, and its tasks may have run since"
    outbox = Outbox(jobs={job.id: _held(job, note) for job in store.unfinished_jobs() if job.id > 0})
    for attempt in store.open_attempts():
        if attempt.job > 0 and attempt.started_at is None and attempt.stop is None:
            attempts.order_stop(attempt, Stop.RECALL)
            outbox.attempts[attempt.id] = attempt
    batch = Batch()
    batch.add_outbox(outbox, counters)
    store.commit(batch)
    return sorted(outbox.jobs)


def _held(job: Job, note: str) -> Job:
    """With `on_hold`, an attempt that turns out to be lost is held too, and not queued."""
    tasks.put(job, TaskState.HELD, tasks.unqueue(job, 0, job.size))
    job.on_hold, job.note = True, note
    return job


def _keep(paths: Paths, database: Path, to_move: list[Path]) -> str | None:
    """The store is linked, not moved: a crash must not leave the folder without one."""
    to_link, to_move = _store_files(database), [each for each in to_move if each.exists()]
    if not to_link and not to_move:
        return None
    kept = tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-%H%M%S-"), dir=paths.state)
    for path in to_link:
        os.link(path, Path(kept, path.name))
    for path in to_move:
        path.rename(Path(kept, path.name))
    return kept


def _place_config(saved: Path, paths: Paths) -> str | None:
    """One that is there stays in force."""
    if not saved.exists():
        return None
    with contextlib.suppress(OSError):
        if not (config := Path(paths.config)).exists():
            config.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(saved, config)
        if config.read_bytes() == saved.read_bytes():
            return None
    return str(saved.replace(Path(paths.state, "restored.toml")))
