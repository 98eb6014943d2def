"""The store in PostgreSQL."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Connection, NullPool, Table, create_engine, func, select, text
from sqlalchemy.dialects.postgresql import insert

from anyq.errors import InputError
from anyq.store import schema

# So that a database host that vanishes is noticed in seconds, and the next one in the URL is tried.
_DEFAULTS = {
    "application_name": "anyq",
    "target_session_attrs": "read-write",
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
}
_GONE = ("08", "57P", "25006")  # A broken connection, a shutdown, and a primary that has become a replica.
_CORRUPT = ("XX001", "XX002")  # Data, and an index.
_DURABLY = "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
_END_WRITERS = """
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE relation = to_regclass('server') AND mode IN ('RowExclusiveLock', 'ExclusiveLock') AND pid != pg_backend_pid()
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class _Text(StrDumperUnknown):
    """PostgreSQL's text cannot hold a NUL, and one in a task's last words must not fail everybody's commit."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\ufffd").encode()


class Postgresql:
    is_remote = True
    begin_writing = "BEGIN ISOLATION LEVEL READ COMMITTED"
    begin_reading = "BEGIN ISOLATION LEVEL REPEATABLE READ"

    def __init__(self, url: str) -> None:
        if re.match(r"[^/]*//[^@/]*[@/][^?]+@", url):  # libpq would take part of the password for a host or a name.
            raise InputError("server.store: in a user's name or a password, write @ as %40 and / as %2F")
        try:
            stated: dict[str, Any] = conninfo_to_dict(url)
        except psycopg.ProgrammingError:  # Its message may quote the password.
            form = "postgresql://USER@HOST:PORT/DATABASE?OPTION=VALUE"
            raise InputError(f"server.store: write it as {form}, with options that libpq knows") from None
        self._settings: dict[str, Any] = _DEFAULTS | stated | {"client_encoding": "UTF8"}
        self.name = f"{stated.get('dbname', '(default)')} at {stated.get('host', 'the default host')}"
        self.engine = create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            poolclass=NullPool,
            paramstyle="format",
            isolation_level="AUTOCOMMIT",  # We begin transactions ourselves, so that readers hold none open.
            use_native_hstore=False,
        )

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._settings, autocommit=True)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise InputError(f"server.store: the database {self.name} has the encoding {encoding}; it needs UTF8")
        connection.adapters.register_dumper(str, _Text)
        connection.execute(_DURABLY)
        return connection

    def insert(self, table: Table) -> Any:
        return insert(table)

    def execute_each(self, cursor: Any, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        cursor.executemany(sql, rows)

    def begin_alone(self, connection: Connection) -> None:
        """A server that froze in the middle of a commit would hold its locks for ever, so its session is ended."""
        connection.exec_driver_sql(_END_WRITERS)
        connection.exec_driver_sql(self.begin_writing)
        if connection.exec_driver_sql("SELECT to_regclass('server')").scalar():
            connection.exec_driver_sql("LOCK TABLE server IN EXCLUSIVE MODE")

    def outage(self, error: Exception) -> str | None:
        cause = getattr(error, "orig", error)
        if not isinstance(cause, psycopg.Error):
            return None
        is_gone = cause.sqlstate.startswith(_GONE) if cause.sqlstate else isinstance(cause, psycopg.OperationalError)
        return " ".join(str(cause).split()) if is_gone else None

    def damage(self, error: Exception) -> str | None:
        cause = getattr(error, "orig", error)
        return str(cause).partition("\n")[0] if getattr(cause, "sqlstate", None) in _CORRUPT else None

    def used_bytes(self, connection: Connection) -> int:
        sizes = select(*(func.pg_total_relation_size(text(f"'{name}'")) for name in schema.metadata.tables))
        return sum(connection.execute(sizes).one())

    def fill(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        cursor: Any = connection.connection.cursor()
        names = ", ".join(f'"{name}"' for name in table.c.keys())  # noqa: SIM118
        with cursor.copy(f"COPY {table.name} ({names}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        if (counted := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, counted.name)
            connection.execute(select(func.setval(sequence, func.max(counted))))
