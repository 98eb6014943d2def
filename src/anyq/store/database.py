"""Commits batches of changes, and answers questions about what has been committed."""

import contextlib
import json
import os
import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import msgspec
from sqlalchemy import (
    URL,
    Connection,
    Executable,
    Table,
    bindparam,
    create_engine,
    event,
    func,
    select,
    text,
)
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.sql.elements import ClauseElement

from anyq.core import ranges
from anyq.core.model import FINAL_STATES, Attempt, Counters, Demand, Job, Outcome, TaskState
from anyq.errors import AnyqError, NotFoundError
from anyq.spec import JobSpec
from anyq.store import finding, pruning
from anyq.store.batch import Batch, Row
from anyq.store.finding import JobFilter
from anyq.store.pruning import IS_KEPT, MARKED
from anyq.store.schema import attempts, blobs, jobs, letters, server, specs, usage
from anyq.store.upgrade import upgrade

RETRIED = TaskState.QUEUED

# One process has the file to itself, and keeps the log's index in its own memory, since NFS cannot share a mapping.
_OPENING = {"uri": "true", "vfs": "unix-excl"}
_PAGE_PRAGMAS = ("page_count", "freelist_count", "page_size")
_decode_job = msgspec.json.Decoder(Job).decode


class Deposed(AnyqError):
    def __init__(self) -> None:
        super().__init__("another server has taken over this store")


class JobGone(NotFoundError):
    def __init__(self, number: int) -> None:
        super().__init__(
            f"job {number} is no longer on record: it ended longer ago than upkeep.keep_history, "
            "or came after a backup that was restored"
        )


class Store:
    def __init__(self, path: str) -> None:
        """Open the store and start a new epoch: from now on, no earlier server can commit."""
        self._engine = create_engine(URL.create("sqlite", database=_uri(path), query=_OPENING), pool_size=0)
        event.listen(self._engine, "connect", _set_up_connection)
        self._writer = self._engine.connect()
        self._readers = threading.local()
        self._blobs_written: set[str] | None = None
        with self._writer.begin():
            self._writer.exec_driver_sql("BEGIN IMMEDIATE")
            upgrade(self._writer)
            if not self._writer.execute(server.update().values(epoch=server.c.epoch + 1)).rowcount:
                first = {"instance": secrets.token_hex(5), "epoch": 1, "counters": "{}"}
                self._writer.execute(server.insert().values(first))
            found = self._writer.execute(select(server.c.instance, server.c.epoch)).one()
        self.instance: str = found.instance
        self.epoch: int = found.epoch
        # Compiled once, for rows as tuples: Core's own handling of parameters costs more than the database does.
        self._fence = self._sql(server.update().values(counters=bindparam("c")).where(server.c.epoch == bindparam("e")))
        self._writes = {
            "blobs": self._sql(insert(blobs).on_conflict_do_nothing()),
            "specs": self._upsert(specs, fixed=2),
            "jobs": self._upsert(jobs, fixed=2),
            "retried": self._sql(
                attempts.update().values(result=bindparam("r")).where(attempts.c.id == bindparam("i"))
            ),
            "attempts": self._upsert(attempts, fixed=3),
            "usage": self._upsert(usage, fixed=4, adds=True),
            "delivered": self._sql(letters.delete().where(letters.c.id == bindparam("id"))),
            "letters": self._sql(insert(letters).values({name: bindparam(name) for name in ("owner", "job", "body")})),
            "dropped": self._sql(attempts.delete().where(attempts.c.id == bindparam("id"))),
        }
        self._job = self._sql(select(jobs.c.record).where(jobs.c.id == bindparam("id"), IS_KEPT))
        self._job_with_key = self._sql(select(specs.c.job).where(specs.c.key == bindparam("key")))

    def _sql(self, statement: ClauseElement) -> str:
        return str(statement.compile(self._engine))

    def _upsert(self, table: Table, fixed: int, adds: bool = False) -> str:
        statement = insert(table)
        changing: dict[str, Any] = {column.name: statement.excluded[column.name] for column in list(table.c)[fixed:]}
        if adds:
            changing = {name: table.c[name] + more for name, more in changing.items()}
        return self._sql(statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changing))

    def close(self) -> None:
        if hasattr(self._readers, "connection"):
            self._readers.connection.close()
        self._writer.close()
        self._engine.dispose()

    def commit(self, batch: Batch) -> None:
        cursor = self._writer.connection.cursor()
        cursor.execute("BEGIN IMMEDIATE")
        try:
            cursor.execute(self._fence, (batch.counters, self.epoch))
            if not cursor.rowcount:
                raise Deposed
            for name, sql in self._writes.items():
                if rows := list(batch.blobs.items()) if name == "blobs" else getattr(batch, name):
                    cursor.executemany(sql, rows)
            if (written := self._blobs_written) is not None:
                written.update(batch.blobs)
            for statement in batch.pruning.statements(written or ()) if batch.pruning else ():
                cursor.execute(str(statement.compile(self._engine, compile_kwargs={"literal_binds": True})))
            self._writer.connection.commit()
        except BaseException:
            self._writer.connection.rollback()
            raise

    def skip_to_epoch(self, epoch: int) -> None:
        with self._writer.begin():
            self._writer.execute(server.update().values(epoch=epoch))
        self.epoch = epoch

    def check(self) -> None:
        if (verdict := self._rows(text("PRAGMA quick_check(1)"))[0][0]) != "ok":
            raise AnyqError(f"the store is damaged: {' '.join(verdict.split())}")

    def used_bytes(self) -> int:
        pages, free, size = (self._rows(text(f"PRAGMA {name}"))[0][0] for name in _PAGE_PRAGMAS)
        return int((pages - free) * size)

    def copy_to(self, path: str) -> None:
        """As of one commit, while others go on."""
        self._reader().exec_driver_sql("VACUUM INTO ?", (_uri(path),))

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
        self._reader().exec_driver_sql("BEGIN")
        try:
            yield
        finally:
            self._reader().exec_driver_sql("ROLLBACK")

    def _value(self, sql: str, parameter: object) -> Any:
        cursor = self._reader().connection.cursor()
        cursor.execute(sql, (parameter,))
        return next((row[0] for row in cursor.fetchall()), None)

    def _reader(self) -> Connection:
        if not hasattr(self._readers, "connection"):
            self._readers.connection = self._engine.connect()
        connection: Connection = self._readers.connection
        return connection

    def _rows(self, query: Executable) -> Sequence[Any]:
        return self._reader().execute(query).all()

    def counters(self) -> Counters:
        return msgspec.json.decode(self._rows(select(server.c.counters))[0][0], type=Counters)

    def job(self, number: int) -> Job | None:
        record = self._value(self._job, number)
        return _decode_job(record) if record else None

    def jobs(
        self, wanted: JobFilter, first: int | None = None, newest_first: bool = False, limit: int | None = None
    ) -> list[Job]:
        """Users' jobs, from the id `first` on."""
        return [_decode_job(row[0]) for row in self._rows(finding.job_records(wanted, first, newest_first, limit))]

    def job_counts(self) -> dict[str, int]:
        """How many of users' jobs are in each state."""
        return dict(self._rows(finding.job_counts()))

    def unfinished_jobs(self) -> list[Job]:
        states = [state for state in TaskState if state not in FINAL_STATES]
        return [_decode_job(row[0]) for row in self._rows(select(jobs.c.record).where(jobs.c.state.in_(states)))]

    def leases(self) -> list[Job]:
        is_lease = func.json_extract(jobs.c.record, "$.pilot.origin").is_(None)
        query = select(jobs.c.record).where(jobs.c.id < 0, IS_KEPT, is_lease)
        return [_decode_job(row[0]) for row in self._rows(query)]

    def job_with_key(self, key: str) -> int | None:
        number: int | None = self._value(self._job_with_key, key)
        return number

    def job_with_serial(self, serial: int) -> int | None:
        query = select(jobs.c.record).where(jobs.c.serial <= serial).order_by(jobs.c.serial.desc()).limit(1)
        found = (_decode_job(row[0]) for row in self._rows(query))
        return next((job.id for job in found if job.id > 0 and serial < job.serial + job.size), None)

    def spec(self, job: int) -> JobSpec:
        joined = specs.join(blobs, specs.c.environment == blobs.c.digest)
        rows = self._rows(select(specs.c.body, blobs.c.body).select_from(joined).where(specs.c.job == job))
        if not rows:
            raise JobGone(job)
        body, environment = rows[0]
        spec: JobSpec = json.loads(body)
        spec["environment"] = json.loads(environment)
        return spec

    def demand(self, digest: str) -> Demand:
        return msgspec.json.decode(self._rows(select(blobs.c.body).where(blobs.c.digest == digest))[0][0], type=Demand)

    def open_attempts(self) -> list[Attempt]:
        found = self._attempts(select(attempts).where(attempts.c.outcome.is_(None)))
        return sorted(found, key=lambda attempt: attempt.id)  # Asked for this order, SQLite would read every row.

    def attempts_of(
        self, job: int, span: tuple[int, int], limit: int | None, result: str | None = None, first: int = 0
    ) -> list[Attempt]:
        return self._attempts(finding.attempt_rows(job, span, limit, result, first))

    def positions(self, job: int, state: TaskState, first: int, limit: int) -> list[int]:
        return [row[0] for row in self._rows(finding.positions(job, state, first, limit))]

    def last_attempts(self, job: int, positions: Collection[int]) -> dict[int, Attempt]:
        return {each.position: each for each in self._attempts(finding.last_attempt_rows(job, positions))}

    def failures(self, job: int, span: tuple[int, int]) -> tuple[ranges.Ranges, list[Row]]:
        """The positions of failed tasks, and the rows for `Batch.retried` that make them failed no longer."""
        found = self.attempts_of(job, span, None, TaskState.FAILED)
        return ranges.of(each.position for each in found), [(RETRIED, each.id) for each in found]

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

    def letters(self, owner: str, limit: int) -> list[tuple[int, int, str]]:
        """The oldest, as id, job and body."""
        query = select(letters.c.id, letters.c.job, letters.c.body).where(letters.c.owner == owner)
        return [(row.id, row.job, row.body) for row in self._rows(query.order_by(letters.c.id).limit(limit))]

    def addressees(self) -> list[str]:
        return [row.owner for row in self._rows(select(letters.c.owner).distinct())]

    def _attempts(self, query: Executable) -> list[Attempt]:
        names = Attempt.__struct_fields__
        return msgspec.convert([dict(zip(names, row, strict=True)) for row in self._rows(query)], list[Attempt])


def _uri(path: str) -> str:
    return f"file:{quote(os.fsencode(path))}"


def _set_up_connection(connection: Any, _: object) -> None:
    connection.isolation_level = None  # We begin transactions ourselves, so that readers hold none open.
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -8000", "journal_size_limit = 33554432"):
        connection.execute(f"PRAGMA {pragma}")
