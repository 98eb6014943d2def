"""What the store needs of a database, and a connection to one that outlasts its restart."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from sqlalchemy import Connection, Engine, Table
from sqlalchemy.exc import DBAPIError

from anyq.errors import AnyqError, UnavailableError
from anyq.paths import OUTAGE_S

Result = TypeVar("Result")

_RETRY_S = 0.2
REMEDY = "restore a backup with `anyq server restore FILE`, or go on without what is lost with `anyq server recover`"
_REMEDIES = {  # By SQLSTATE, or by SQLite's name for the error.
    "SQLITE_BUSY": "; another program has the file open, so end that and try again",
    "42501": "; the role in server.store must own the database",
    "42P07": "; each store needs a database of its own",
}


class Deposed(AnyqError):
    def __init__(self, message: str = "another server has taken over this store") -> None:
        super().__init__(message)


class DatabaseAway(UnavailableError):
    pass


class StoreDamaged(AnyqError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"the store {name} is damaged ({cause}). With the server stopped, {REMEDY}")
        self.cause = cause


class Backend(Protocol):
    engine: Engine
    name: str  # For people, and so without a password.
    is_remote: bool  # Then servers on other hosts reach it too.
    begin_writing: str
    begin_reading: str  # What follows is as of one commit.

    def insert(self, table: Table) -> Any:
        """A statement that has `on_conflict_do_update`."""

    def execute_each(self, cursor: Any, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        """As `cursor.executemany` does."""

    def begin_alone(self, connection: Connection) -> None:
        """Begin to write, once every earlier writer's transaction is over."""

    def outage(self, error: Exception) -> str | None:
        """Why, if the error means only that the connection is gone or cannot be made."""

    def damage(self, error: Exception) -> str | None:
        """What is wrong, if the error means that the stored data is damaged."""

    def used_bytes(self, connection: Connection) -> int: ...

    def fill(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        """Put these in an empty table."""


class Session:
    """For one thread at a time. Another may close it, and then waits for what is under way."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._connection: Connection | None = None
        self._lock = threading.RLock()

    def run(self, action: Callable[[Connection], Result], patience_s: float = OUTAGE_S) -> Result:
        """If the connection breaks, `action` is run again on a new one."""
        deadline = None
        while True:
            try:
                with self._lock:
                    self._connection = self._connection or self._backend.engine.connect()
                    return action(self._connection)
            except Exception as error:
                if (damage := self._backend.damage(error)) is not None:
                    raise StoreDamaged(self._backend.name, damage) from error
                if (cause := self._backend.outage(error)) is None:
                    raise
                self.close()
                if deadline is not None:  # The first failure may be of a connection that broke long ago.
                    time.sleep(_RETRY_S)
                deadline = deadline or time.monotonic() + patience_s
                if time.monotonic() >= deadline:
                    raise DatabaseAway(f"cannot reach the database {self._backend.name}: {cause}") from error

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                connection, self._connection = self._connection, None
                connection.invalidate()
                connection.close()


def cause_of(error: DBAPIError) -> str:
    """For a person, and so without the statement."""
    code = getattr(error.orig, "sqlstate", None) or getattr(error.orig, "sqlite_errorname", "")
    return str(error.orig).partition("\n")[0] + _REMEDIES.get(code, "")


def backend_at(place: str) -> Backend:
    """`place` is a PostgreSQL URL, or the absolute path of a SQLite file."""
    if os.path.isabs(place):
        from anyq.store.sqlite import Sqlite

        return Sqlite(place)
    try:
        from anyq.store.postgresql import Postgresql
    except ImportError as error:
        raise AnyqError("a store in PostgreSQL needs `pip install 'anyq[postgresql]'`") from error
    return Postgresql(place)
