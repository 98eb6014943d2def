"""The store as a file."""

import os
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, NullPool, Table, create_engine, event
from sqlalchemy.dialects.sqlite import insert

# One process has the file to itself, and keeps the log's index in its own memory, since NFS cannot share a mapping.
_OPENING = {"uri": "true", "vfs": "unix-excl", "check_same_thread": "false"}
_PAGE_PRAGMAS = ("page_count", "freelist_count", "page_size")


class Sqlite:
    is_remote = False
    begin_writing, begin_reading = "BEGIN IMMEDIATE", "BEGIN"

    def __init__(self, path: str) -> None:
        self.name = path
        self.engine = create_engine(URL.create("sqlite", database=uri(path), query=_OPENING), poolclass=NullPool)
        event.listen(self.engine, "connect", _set_up_connection)

    def insert(self, table: Table) -> Any:
        return insert(table)

    def begin_alone(self, connection: Connection) -> None:
        connection.exec_driver_sql(self.begin_writing)

    def outage(self, error: Exception) -> str | None:
        return None

    def used_bytes(self, connection: Connection) -> int:
        pages, free, size = (connection.exec_driver_sql(f"PRAGMA {name}").scalar_one() for name in _PAGE_PRAGMAS)
        return int((pages - free) * size)

    def fill(self, connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
        connection.connection.cursor().executemany(str(table.insert().compile(self.engine)), rows)  # type: ignore[arg-type]


def uri(path: str) -> str:
    return f"file:{quote(os.fsencode(path))}"


def _set_up_connection(connection: Any, _: object) -> None:
    connection.isolation_level = None  # We begin transactions ourselves, so that readers hold none open.
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "cache_size = -8000", "journal_size_limit = 33554432"):
        connection.execute(f"PRAGMA {pragma}")
