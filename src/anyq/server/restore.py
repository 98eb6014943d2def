"""Puts a backup, or what is left of the store, in the place of a stopped server's state.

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
from anyq.core import attempts
from anyq.core.model import Counters, Stop
from anyq.core.outbox import Outbox
from anyq.errors import AnyqError, InputError
from anyq.paths import Paths
from anyq.server import archive, store_record
from anyq.server.duty import Duty
from anyq.server.eligibility import BY_CONFIGURATION
from anyq.server.faults import hold_record
from anyq.server.ownership import AlreadyRunning, alone
from anyq.server.recipes import FIRST_ALIAS
from anyq.server.store_record import Record
from anyq.store import copying
from anyq.store.backend import StoreDamaged, backend_at
from anyq.store.batch import Batch
from anyq.store.database import Store

# Where the store that went on is lost, each number skips what it would have reached at this many a second.
_RATES = {"job": 100, "pilot": 100, "serial": 10**6, "attempt": 10**6}
_PRESENT = "present"
_STARTS_PER_SECOND = 10
_MARGIN_S = 1000  # For bursts, and clocks that differ.


class Restored(Struct, kw_only=True):
    made_at: float | None  # Of the backup, if there was one.
    next_job: int
    held: list[int]
    kept: str | None  # The folder that has what was replaced.
    keys_restored: bool = False
    unused_config: str | None = None  # Where the backup's configuration is, if it is not the one in force.


def restore(paths: Paths, source: IO[bytes], last_job: int | None = None) -> Restored:
    """`last_job` is a person's word that no higher job number was handed out."""
    paths.create()
    with tempfile.TemporaryDirectory(prefix="restore.", dir=paths.state) as name:
        made_at, folder = archive.unpack(source, Path(name)).made_at, Path(name)
        in_force = paths.config if os.path.exists(paths.config) else str(folder / archive.CONFIG)
        url = configuration.read(in_force).server.store
        with _alone(paths, url, "restore") as duty:
            return _restore(paths, folder, made_at, last_job, duty)


def _restore(paths: Paths, folder: Path, made_at: float, last_job: int | None, duty: Duty | None) -> Restored:
    replaced = _as_file(paths, folder, duty)
    record = store_record.read(paths)
    moment = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(made_at))
    note = f"the server was restored from a backup of {moment}, and its tasks may have run since"
    try:
        with contextlib.closing(Store(str(folder / archive.STORE), paths.secrets)) as store:
            store.check()
            present = _read_present(replaced, folder, AnyqError)
            is_foreign = present is not None and present.progress.instance != store.instance
            if present and (is_foreign or present.progress.epoch < store.epoch or _is_behind(present, record)):
                present = None
            counters = _move_on(store, present, record, time.time() - made_at, last_job)
            held = _hold_unfinished(store, counters, note)
    except (DBAPIError, StoreDamaged) as error:
        cause = error.cause if isinstance(error, StoreDamaged) else error.orig
        raise InputError(f"the store in the backup cannot be used: {cause}") from error
    _require_whole(paths, folder)
    # This server's own keys stay, since they know which tokens were revoked after the backup.
    keys = Path(paths.state, archive.KEYS)
    restores_keys = is_foreign or not keys.exists()
    kept = _keep(paths, replaced, [keys] if restores_keys else [])
    if restores_keys := restores_keys and (folder / archive.KEYS).exists():
        (folder / archive.KEYS).rename(keys)
    unused_config = _place_config(folder / archive.CONFIG, paths)
    _install(paths, folder, duty, _record_of(store, counters, record))
    return Restored(
        made_at=made_at,
        next_job=counters.job + 1,
        held=held,
        kept=kept,
        keys_restored=restores_keys,
        unused_config=unused_config,
    )


def recover(paths: Paths, last_job: int | None = None) -> Restored:
    """Go on from a store that is an old copy, or from an empty one if it is missing or damaged."""
    paths.create()
    url = configuration.read(paths.config).server.store
    with tempfile.TemporaryDirectory(prefix="restore.", dir=paths.state) as name, _alone(paths, url, "recover") as duty:
        folder = Path(name)
        replaced = _as_file(paths, folder, duty)
        record = store_record.read(paths)
        present = _read_present(replaced, folder, StoreDamaged, paths.secrets)
        if record is None and not replaced.exists():
            raise AnyqError(f"no store has been used in {paths.state}, so there is nothing to recover")
        if present and not _is_behind(present, record):
            raise AnyqError("the store is sound and up to date, so there is nothing to recover")
        if present:
            (folder / _PRESENT / archive.STORE).rename(folder / archive.STORE)
        with contextlib.closing(Store(str(folder / archive.STORE), paths.secrets)) as store:
            if not present and record and record.progress.instance:  # Agents and native jobs know it by that.
                store.continue_as(record.progress.instance, store.epoch)
            counters = _move_on(store, record if record and record.is_exact else None, record, 0, last_job)
            held = _hold_unfinished(store, counters, "the store lost changes, and its tasks may have run since")
        _require_whole(paths, folder)
        kept = _keep(paths, replaced, [])
        _install(paths, folder, duty, _record_of(store, counters, record))
    return Restored(made_at=None, next_job=counters.job + 1, held=held, kept=kept)


@contextlib.contextmanager
def _alone(paths: Paths, url: str | None, verb: str) -> Iterator[Duty | None]:
    try:
        with _on_duty(paths, url) if url else alone(paths) as duty:
            yield duty
    except AlreadyRunning:
        also = ", and any standby first" if url else ""
        raise AnyqError(f"a server is running; stop it before you {verb}{also}") from None
    except DBAPIError as error:
        raise AnyqError(f"nothing was changed: {error.orig}") from error


@contextlib.contextmanager
def _on_duty(paths: Paths, url: str) -> Iterator[Duty]:
    duty = Duty(paths, url)
    duty.take(checks_folder=False)
    duty.keep_beating(lambda: None)
    try:
        yield duty
    finally:
        duty.release()


def _as_file(paths: Paths, folder: Path, duty: Duty | None) -> Path:
    """The store that is being replaced. What PostgreSQL has is read, and kept, as a file too."""
    if duty is None:
        return Path(paths.database)
    exported = folder / "exported" / archive.STORE
    exported.parent.mkdir()
    if duty.row.instance():
        copying.copy(duty.row.backend, backend_at(str(exported)))
    return exported


def _require_whole(paths: Paths, folder: Path) -> None:
    if (folder / f"{archive.STORE}-wal").exists():  # Closing failed to bring the holds into the file itself.
        raise AnyqError(f"the new store could not be written in full; is {paths.state} short of space?")


def _record_of(store: Store, counters: Counters, earlier: Record | None) -> Record:
    return store_record.of_store(store, counters, True, earlier.retention_time if earlier else None)


def _install(paths: Paths, folder: Path, duty: Duty | None, record: Record) -> None:
    if duty:
        copying.copy(backend_at(str(folder / archive.STORE)), duty.row.backend)
        paths.mark_instance(record.progress.instance or "")
    else:
        Path(f"{paths.database}-wal").unlink(missing_ok=True)
        (folder / archive.STORE).replace(paths.database)
        Path(paths.store_mark).unlink(missing_ok=True)
    store_record.write(paths, record)
    os.sync()


def _store_files(database: Path) -> list[Path]:
    return [each for each in (database, Path(f"{database}-wal")) if each.exists()]


def _read_present(
    database: Path, folder: Path, unusable: type[AnyqError], secrets_folder: str | None = None
) -> Record | None:
    """From a copy, since opening a store changes it. None if it is absent, or raises `unusable`."""
    (folder := folder / _PRESENT).mkdir()
    copies = [shutil.copy(each, folder) for each in _store_files(database)]
    if not database.exists() or not database.stat().st_size:
        return None
    with contextlib.suppress(DBAPIError, unusable), contextlib.closing(Store(str(copies[0]), secrets_folder)) as store:
        store.check()
        store.unfinished_jobs()  # A server could not start if one of them were unreadable.
        return store_record.of_store(store, store.counters(), True, None)
    return None


def _is_behind(present: Record, record: Record | None) -> bool:
    if record is None:
        return False
    known = record.progress
    is_another = known.instance not in (None, present.progress.instance)
    return is_another or present.progress.commits < known.commits or present.numbers["job"] < known.job


def _move_on(
    store: Store, latest: Record | None, record: Record | None, age_s: float, last_job: int | None
) -> Counters:
    """Pass every number that may have been used. `latest` has them exactly, and `record` at least."""
    counters = store.counters()
    own = store_record.of_store(store, counters, False, None)
    sources = [source for source in (own, latest, record) if source]
    numbers = {name: max(source.numbers.get(name, 0) for source in sources) for name in _RATES}
    epoch = max(source.progress.epoch for source in sources)
    if last_job is not None and last_job < numbers["job"]:
        raise InputError(f"--last-job is too low: job {numbers['job']} is on record")
    if latest is None or latest.numbers != numbers:  # One that is behind this store is itself an old copy.
        span_s = max(0, age_s) + _MARGIN_S
        numbers = {name: numbers[name] + int(rate * span_s) for name, rate in _RATES.items()}
        epoch += int(_STARTS_PER_SECOND * span_s)
    for name, number in (numbers | ({} if last_job is None else {"job": last_job})).items():
        setattr(counters, name, number)
    if counters.job > FIRST_ALIAS // 2:
        raise InputError("job numbers would get too high; give the highest that was ever handed out with --last-job")
    store.continue_as(store.instance, epoch)
    return counters


def _hold_unfinished(store: Store, counters: Counters, note: str) -> list[int]:
    """Commit the holds and the counters. Pilots run nobody's code by themselves, so they go on."""
    outbox = Outbox(jobs={job.id: job for job in store.unfinished_jobs() if job.id > 0})
    for job in outbox.jobs.values():
        hold_record(job, note)
        if job.held_by == BY_CONFIGURATION:  # That hold ends by itself, and this one must wait for a person.
            job.held_by = ""
    for attempt in store.open_attempts():
        if attempt.job > 0 and attempt.started_at is None and attempt.stop is None:
            attempts.order_stop(attempt, Stop.RECALL)
            outbox.attempts[attempt.id] = attempt
    batch = Batch()
    batch.add_outbox(outbox, counters)
    store.commit(batch)
    return sorted(outbox.jobs)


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
