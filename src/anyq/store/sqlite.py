"""The store as a file."""

import functools
import os
import re
import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, NullPool, Table, create_engine, event
from sqlalchemy.dialects.sqlite import insert

from anyq.core.model import Outcome, Stop, TaskState

# One process has the file to itself, and keeps the log's index in its own memory, since NFS cannot share a mapping.
_OPENING = {"uri": "true", "vfs": "unix-excl", "check_same_thread": "false"}
_PAGE_PRAGMAS = ("page_count", "freelist_count", "page_size")
_ONE_ROW = re.compile(r"(?<=VALUES )\([?, ]+\)|(?<= IN \()\?(?=\)$)")
_ROWS_AT_ONCE = (256, 64, 16, 4, 1)  # Few sizes, so that their statements stay prepared.

# Without an adapter, sqlite3 searches for one each time that it binds such a value, which is five times as slow.
sqlite3.register_adapter(type(None), lambda _: None)
for _kind in (Outcome, Stop, TaskState):
    sqlite3.register_adapter(_kind, str)


class Sqlite:
    is_remote = False
    begin_writing, begin_reading = "BEGIN IMMEDIATE", "BEGIN"

    def __init__(self, path: str) -> None:
        self.name = path
        self.engine = create_engine(URL.create("sqlite", database=uri(path), query=_OPENING), poolclass=NullPool)
        event.listen(self.engine, "connect", _set_up_connection)

    def insert(self, table: Table) -> Any:
        return insert(table)

    def execute_each(self, cursor: Any, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        """Many rows to a statement. Each statement lets go of the GIL, and must then wait for a busy event loop."""
        if not _ONE_ROW.search(sql):
            cursor.executemany(sql, rows)
            return
        start, room = 0, cursor.connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(rows[0])
        while left := len(rows) - start:
            count = next(each for each in _ROWS_AT_ONCE if each <= min(left, room))
            cursor.execute(_for_rows(sql, count), list(chain.from_iterable(rows[start : start + count])))
            start += count

    def begin_alone(self, connection: Connection) -> None:
        connection.exec_driver_sql(self.begin_writing)

    def outage(self, error: Exception) -> str | None:
        return None

    def damage(self, error: Exception) -> str | None:
        cause = getattr(error, "orig", error)
        primary_code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        return str(cause) if primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) else None

    def used_bytes(self, connection: Connection) -> int:
        pages, free, size = (connection.exec_driver_sql(f"PRAGMA {name}").scalar_one() for name in _PAGE_PRAGMAS)
        return int((pages - free) * size)

    def fill(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        connection.connection.cursor().executemany(str(table.insert().compile(self.engine)), rows)  # type: ignore[arg-type]


@functools.cache
def _for_rows(sql: str, count: int) -> str:
    return _ONE_ROW.sub(lambda found: ", ".join([found[0]] * count), sql)


def uri(path: str) -> str:
    return f"file:{quote(os.fsencode(path))}"


def _set_up_connection(connection: Any, _: object) -> None:
    connection.isolation_level = None  # We begin transactions ourselves, so that readers hold none open.
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -8000", "journal_size_limit = 33554432"):
        connection.execute(f"PRAGMA {pragma}")
