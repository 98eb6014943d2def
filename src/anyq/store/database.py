"""Commits batches of changes, and answers questions about what has been committed."""

import contextlib
import itertools
import secrets
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, Executable, Table, bindparam, func, literal_column, select, text
from sqlalchemy.sql.elements import ClauseElement

from anyq.core.model import UNFINISHED_STATES, Attempt, Counters, Demand, Job, Outcome, Stop, TaskState
from anyq.errors import AnyqError, NotFoundError
from anyq.spec import JobSpec
from anyq.store import copying, duty, finding, json_text, pruning, sizes, sqlite, vacuum
from anyq.store.backend import DatabaseAway, Deposed, Session, StoreDamaged, backend_at
from anyq.store.batch import ASSIGNED_FIELDS, FIELDS_BEFORE_FILES, Batch, Row
from anyq.store.expressions import text_at
from anyq.store.finding import JobFilter
from anyq.store.pruning import IS_KEPT, MARKED
from anyq.store.schema import attempts, blobs, jobs, letters, server, specs, usage
from anyq.store.upgrade import upgrade

__all__ = ["Deposed", "JobGone", "Progress", "Store", "StoreBehind"]

Result = TypeVar("Result")

_decode_counters = msgspec.json.Decoder(Counters).decode
_decode_job = msgspec.json.Decoder(Job).decode
_decode_jobs = msgspec.json.Decoder(list[Job]).decode
_STOPS: dict[str | None, Stop] = {each.value: each for each in Stop}
_OUTCOMES: dict[str | None, Outcome] = {each.value: each for each in Outcome}
_STATES: dict[str | None, TaskState] = {each.value: each for each in TaskState}


class JobGone(NotFoundError):
    def __init__(self, number: int) -> None:
        super().__init__(
            f"job {number} is no longer on record: it ended longer ago than upkeep.keep_history, "
            "or came after a backup that was restored"
        )


class Progress(msgspec.Struct, kw_only=True):
    """How far a store is known to have got."""

    instance: str | None = None
    epoch: int = 0
    commits: int = 0
    job: int = 0


class StoreBehind(AnyqError):
    def __init__(self, name: str, fault: str) -> None:
        super().__init__(f"the store {name} {fault}")
        self.name = name
        self.fault = fault


class Store:
    def __init__(self, place: str, secrets_folder: str | None = None, known: Progress | None = None) -> None:
        """Open a SQLite file or a PostgreSQL URL, and start a new epoch: from now on, no earlier server can commit.

        A store that has not got as far as is `known` stays as it was, and raises StoreBehind.
        """
        self.backend = backend_at(place)
        self._engine, insert = self.backend.engine, self.backend.insert
        self._writer = Session(self.backend)
        self._readers = threading.local()
        self._reader_sessions = weakref.WeakSet[Session]()
        self._blobs_written: set[str] | None = None
        try:
            found = self._writer.run(lambda connection: self._begin_epoch(connection, secrets_folder, known))
            self._writer.run(vacuum.run_if_due)
        except BaseException:
            self._writer.close()
            raise
        self.instance: str = found.instance
        self.epoch: int = found.epoch
        self.commits: int = found.commits
        # Compiled once, for rows as tuples: Core's own handling of parameters costs more than the database does.
        counted = server.update().values(counters=bindparam("c"), commits=server.c.commits + literal_column("1"))
        self._fence = self._sql(counted.where(server.c.epoch == bindparam("e"), server.c.commits == bindparam("n")))
        letter: dict[str, Any] = {name: bindparam(name) for name in ("owner", "job", "body")}
        self._writes = {
            "blobs": self._sql(insert(blobs).on_conflict_do_nothing()),
            "specs": self._upsert(specs, fixed=2),
            "jobs": self._upsert(jobs, fixed=2),
            "retried": self._sql(
                attempts.update().values(result=bindparam("r")).where(attempts.c.id == bindparam("i"))
            ),
            "attempts": self._upsert(attempts, fixed=3),
            "assigned": self._upsert(attempts, fixed=3, stated=ASSIGNED_FIELDS),
            "without_files": self._upsert(attempts, fixed=3, stated=FIELDS_BEFORE_FILES),
            "usage": self._upsert(usage, fixed=4, adds=True),
            "delivered": self._sql(letters.delete().where(letters.c.id.in_([bindparam("id")]))),
            "letters": self._sql(insert(letters).values(letter).inline()),
            "dropped": self._sql(attempts.delete().where(attempts.c.id.in_([bindparam("id")]))),
        }
        self._job = self._sql(select(jobs.c.record).where(jobs.c.id == bindparam("id"), IS_KEPT))
        self._job_with_key = self._sql(select(specs.c.job).where(specs.c.key == bindparam("key")))
        last = select(func.max(jobs.c.serial)).where(jobs.c.serial <= bindparam("serial")).correlate(None)
        self._job_with_serial = self._sql(select(jobs.c.record).where(jobs.c.serial == last.scalar_subquery(), IS_KEPT))
        self._bare_spec = self._sql(select(specs.c.body).where(specs.c.job == bindparam("id")))
        joined = specs.join(blobs, specs.c.environment == blobs.c.digest)
        self._spec = self._sql(
            select(specs.c.body, blobs.c.body).select_from(joined).where(specs.c.job == bindparam("id"))
        )

    def _begin_epoch(self, connection: Connection, secrets_folder: str | None, known: Progress | None) -> Any:
        with connection.begin():
            self.backend.begin_alone(connection)
            upgrade(connection, secrets_folder)
            found = connection.execute(select(server)).first()
            if known and (fault := self._shortfall(found, known)):
                raise StoreBehind(self.backend.name, fault)
            if found is None:
                connection.execute(server.insert().values(instance=secrets.token_hex(5), epoch=1, counters="{}"))
            else:
                connection.execute(server.update().values(epoch=max(found.epoch, known.epoch if known else 0) + 1))
            return connection.execute(select(server)).one()

    def _shortfall(self, found: Any, known: Progress) -> str | None:
        if found is None:
            return "is empty"
        if known.instance not in (None, found.instance):
            return "is not the one that was here"
        if found.commits < known.commits or self._decoded(_decode_counters, found.counters).job < known.job:
            return "lacks the latest changes"
        return None

    def _decoded(self, decode: Callable[[str], Result], record: str) -> Result:
        try:
            return decode(record)
        except msgspec.DecodeError as error:
            raise StoreDamaged(self.backend.name, f"a record cannot be read: {error}") from error

    def _sql(self, statement: ClauseElement) -> str:
        return str(statement.compile(self._engine))

    def _upsert(self, table: Table, fixed: int, adds: bool = False, stated: int | None = None) -> str:
        """Rows have the first `stated` columns, and the others get their defaults."""
        statement = self.backend.insert(table).values({each: bindparam(each.name) for each in list(table.c)[:stated]})
        changing: dict[str, Any] = {column.name: statement.excluded[column.name] for column in list(table.c)[fixed:]}
        if adds:
            changing = {name: table.c[name] + more for name, more in changing.items()}
        return self._sql(statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changing))

    def checkpoint(self) -> None:
        """For a SQLite file that is about to be closed: bring all of its write-ahead log into the file itself."""
        self._close_readers()
        is_busy = self._writer.run(lambda writer: writer.exec_driver_sql("PRAGMA wal_checkpoint(FULL)").all()[0][0])
        if is_busy:
            raise AnyqError("the store is still being read")

    def _close_readers(self) -> None:
        for session in list(self._reader_sessions):
            session.close()

    def close(self) -> None:
        self._close_readers()
        self._writer.close()

    def commit(self, batch: Batch) -> None:
        """Exactly once, even if the database restarts meanwhile."""
        tries = itertools.count()
        try:
            self._writer.run(lambda connection: self._commit(connection, batch, is_repeat=next(tries) > 0))
        except DatabaseAway as error:  # We cannot know whether it took place, so we must not go on.
            raise Deposed(str(error)) from error
        self.commits += 1

    def _commit(self, connection: Connection, batch: Batch, is_repeat: bool) -> None:
        driver = connection.connection
        cursor = driver.cursor()
        if is_repeat:
            self.backend.begin_alone(connection)
        else:
            cursor.execute(self.backend.begin_writing)
        try:
            cursor.execute(self._fence, (batch.counters, self.epoch, self.commits))
            if cursor.rowcount:
                self._write(cursor, batch)
            elif (found := connection.execute(select(server)).one()).epoch > self.epoch:
                raise Deposed
            elif not is_repeat or (found.epoch, found.commits) != (self.epoch, self.commits + 1):
                raise Deposed("the database does not have exactly what was committed; was it restored, or a replica?")
            driver.commit()
        except BaseException:
            if driver.is_valid:
                driver.rollback()
            raise

    def _write(self, cursor: Any, batch: Batch) -> None:
        for name, sql in self._writes.items():
            if rows := list(batch.blobs.items()) if name == "blobs" else getattr(batch, name):
                self.backend.execute_each(cursor, sql, rows)
        if (written := self._blobs_written) is not None:
            written.update(batch.blobs)
        for statement in batch.pruning.statements(written or ()) if batch.pruning else ():
            cursor.execute(str(statement.compile(self._engine, compile_kwargs={"literal_binds": True})))

    def continue_as(self, instance: str, epoch: int) -> None:
        self._writer.run(lambda connection: connection.execute(server.update().values(instance=instance, epoch=epoch)))
        self.instance = instance
        self.epoch = epoch

    def check(self) -> None:
        """For a SQLite file."""
        if (verdict := self._rows(text("PRAGMA quick_check(1)"))[0][0]) != "ok":
            raise StoreDamaged(self.backend.name, " ".join(verdict.split()))

    def used_bytes(self) -> int:
        return self._read(self.backend.used_bytes)

    def stored_bytes(self, owner: str) -> int:
        return int(sum(self._rows(sizes.stored_bytes(owner))[0]))

    def standbys(self) -> list[str]:
        """The hosts on which a server is ready to take over."""
        return [row[0] for row in self._rows(duty.standbys())] if self.backend.is_remote else []

    def copy_to(self, path: str) -> None:
        """Into a new SQLite file, as of one commit, while others go on."""
        if self.backend.is_remote:
            copying.copy(self.backend, backend_at(path))
        else:
            self._read(lambda connection: connection.exec_driver_sql("VACUUM INTO ?", (sqlite.uri(path),)))

    def expired_jobs(self, ended_before: float, after: int, limit: int) -> list[int]:
        return [row.id for row in self._rows(pruning.expired_jobs(ended_before, after, limit))]

    def marked_jobs(self, limit: int) -> list[int]:
        return [row.id for row in self._rows(pruning.marked_jobs(limit))]

    def unused_blobs(self) -> list[str]:
        return [row[0] for row in self._rows(pruning.unused_blobs())]

    @contextlib.contextmanager
    def watching_blobs(self) -> Iterator[None]:
        """Meanwhile, a blob that a commit uses afresh is safe from pruning, although it was found unused before."""
        self._blobs_written = set()
        try:
            yield
        finally:
            self._blobs_written = None

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Meanwhile, all that this thread reads is as of one commit."""
        self._read(lambda connection: connection.exec_driver_sql(self.backend.begin_reading))
        try:
            yield
        finally:
            self._read(lambda connection: connection.exec_driver_sql("ROLLBACK"))

    def _first(self, sql: str, parameter: object) -> Any:
        def first(connection: Connection) -> Any:
            cursor = connection.connection.cursor()
            cursor.execute(sql, (parameter,))
            return next(iter(cursor.fetchall()), None)

        return self._read(first)

    def _value(self, sql: str, parameter: object) -> Any:
        return (self._first(sql, parameter) or [None])[0]

    def _read(self, action: Callable[[Connection], Result]) -> Result:
        if not hasattr(self._readers, "session"):
            self._readers.session = Session(self.backend)
            self._reader_sessions.add(self._readers.session)
        session: Session = self._readers.session
        return session.run(action)

    def _rows(self, query: Executable) -> Sequence[Any]:
        return self._read(lambda connection: connection.execute(query).all())

    def counters(self) -> Counters:
        return self._decoded(_decode_counters, self._rows(select(server.c.counters))[0][0])

    def job(self, number: int) -> Job | None:
        record = self._value(self._job, number)
        return self._decoded(_decode_job, record) if record else None

    def jobs(
        self, wanted: JobFilter, first: int | None = None, newest_first: bool = False, limit: int | None = None
    ) -> list[Job]:
        """Users' jobs, from the id `first` on."""
        records = self._rows(finding.joined("record", wanted, first, newest_first, limit))[0][0]
        return sorted(self._decoded(_decode_jobs, f"[{records or ''}]"), key=attrgetter("id"), reverse=newest_first)

    def job_ids(self, wanted: JobFilter, first: int, limit: int) -> list[int]:
        ids = self._rows(finding.joined("id", wanted, first, False, limit))[0][0]
        return sorted(msgspec.json.decode(f"[{ids or ''}]"))

    def job_lines(self, wanted: JobFilter, first: int, limit: int) -> tuple[str, int | None]:
        """A JSON array of `finding.Line`, and the id from which there may be more."""
        lines, count, last = self._rows(finding.joined("line", wanted, first, False, limit))[0]
        return f"[{lines or ''}]", last + 1 if count == limit else None

    def job_counts(self) -> dict[str, int]:
        """How many of users' jobs are in each state."""
        return dict(self._rows(finding.job_counts()))

    def unfinished_jobs(self) -> list[Job]:
        query = select(jobs.c.record).where(jobs.c.state.in_(UNFINISHED_STATES))
        return [self._decoded(_decode_job, row[0]) for row in self._rows(query)]

    def leases(self) -> list[Job]:
        is_lease = text_at(jobs.c.record, "$.pilot.origin").is_(None)
        query = select(jobs.c.record).where(jobs.c.id < 0, IS_KEPT, is_lease)
        return [_decode_job(row[0]) for row in self._rows(query)]

    def job_with_key(self, key: str) -> int | None:
        number: int | None = self._value(self._job_with_key, key)
        return number

    def job_with_serial(self, serial: int) -> Job | None:
        job = _decode_job(record) if (record := self._value(self._job_with_serial, serial)) else None
        return job if job and job.id > 0 and serial < job.serial + job.size else None

    def spec(self, job: int, with_environment: bool = True) -> JobSpec:
        if (row := self._first(self._spec if with_environment else self._bare_spec, job)) is None:
            raise JobGone(job)
        spec: JobSpec = json_text.decode(row[0])
        if with_environment:
            spec["environment"] = json_text.decode(row[1])
        return spec

    def details(self, numbers: Iterable[int], digests: Iterable[str]) -> tuple[dict[int, JobSpec], dict[str, Demand]]:
        """These jobs' specs, and these demands. Whatever is missing or unreadable is left out."""
        job_specs: dict[int, JobSpec] = {}
        demands: dict[str, Demand] = {}
        for number in numbers:
            with contextlib.suppress(JobGone, ValueError):
                job_specs[number] = self.spec(number)
        for digest in digests:
            with contextlib.suppress(IndexError, ValueError):
                demands[digest] = self.demand(digest)
        return job_specs, demands

    def jobs_with_indices(self, numbers: Collection[int]) -> list[int]:
        """Those whose specs state indices, and perhaps some more."""
        return [row[0] for row in self._rows(finding.jobs_with_indices(numbers))] if numbers else []

    def demand(self, digest: str) -> Demand:
        return msgspec.json.decode(self._rows(select(blobs.c.body).where(blobs.c.digest == digest))[0][0], type=Demand)

    def open_attempts(self) -> list[Attempt]:
        found = self._attempts(select(attempts).where(attempts.c.outcome.is_(None)))
        return sorted(found, key=lambda attempt: attempt.id)  # Asked for this order, SQLite would read every row.

    def attempts_of(
        self,
        job: int,
        span: tuple[int, int],
        limit: int | None,
        result: str | None = None,
        first: int = 0,
        with_file_notes: bool = False,
    ) -> list[Attempt]:
        return self._attempts(finding.attempt_rows(job, span, limit, result, first, with_file_notes))

    def attempts_of_each(self, numbers: Collection[int]) -> list[Attempt]:
        """For jobs of one task, by age."""
        found = self._attempts(select(attempts).where(attempts.c.job.in_(numbers))) if numbers else []
        return sorted(found, key=attrgetter("id"))

    def positions(self, job: int, state: TaskState, first: int, limit: int) -> list[int]:
        return [row[0] for row in self._rows(finding.positions(job, state, first, limit))]

    def last_attempts(self, job: int, positions: Collection[int]) -> dict[int, Attempt]:
        return {each.position: each for each in self._attempts(finding.last_attempt_rows(job, positions))}

    def ended_attempts(self, after: int, since: float, limit: int, last: int = 2**62) -> list[Attempt]:
        """Users' attempts that ran their course, by id, up to the id `last`."""
        ran = attempts.c.outcome.in_([Outcome.EXITED, Outcome.TIMED_OUT, Outcome.OUT_OF_MEMORY])
        query = select(attempts).where(attempts.c.id.between(after + 1, last), attempts.c.ended_at >= since)
        query = query.where(ran, attempts.c.job > 0)
        query = query.where(attempts.c.job.not_in(select(jobs.c.id).where(jobs.c.state == MARKED)))
        return self._attempts(query.order_by(attempts.c.id).limit(limit))

    def usage(self, first_hour: int, stop_hour: int, by_hour: bool) -> Sequence[Row]:
        """Rows as the table has them. Unless `by_hour`, they are summed over the hours."""
        names = [usage.c.group_name, usage.c.user_name, usage.c.pool]
        query = select(func.min(usage.c.hour), *names, *map(func.sum, list(usage.c)[4:]))
        query = query.where(usage.c.hour >= first_hour, usage.c.hour < stop_hour)
        return self._rows(query.group_by(*names, *[usage.c.hour] * by_hour))

    def letters(self, owner: str, limit: int, except_jobs: Collection[int] = ()) -> list[tuple[int, int, str]]:
        """The oldest, as id, job and body."""
        query = select(letters.c.id, letters.c.job, letters.c.body).where(letters.c.owner == owner)
        if except_jobs:  # There may be more of them than a statement can have parameters.
            query = query.where(letters.c.job.not_in(bindparam("jobs", list(except_jobs), literal_execute=True)))
        return [(row.id, row.job, row.body) for row in self._rows(query.order_by(letters.c.id).limit(limit))]

    def addressees(self) -> list[str]:
        return [row.owner for row in self._rows(select(letters.c.owner).distinct().order_by(letters.c.owner))]

    def _attempts(self, query: Executable) -> list[Attempt]:
        found = list(itertools.starmap(Attempt, self._rows(query)))
        for each in found:
            each.stop, each.outcome = _STOPS.get(each.stop), _OUTCOMES.get(each.outcome)
            each.result = _STATES.get(each.result)
        return found
