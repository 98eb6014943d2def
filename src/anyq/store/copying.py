"""Copies a whole store into another database, and checks the copy."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, Table, select

from anyq.errors import AnyqError
from anyq.store import schema
from anyq.store.backend import Backend
from anyq.store.upgrade import upgrade

_ROWS_AT_ONCE = 2000


class _Tally:
    """Of rows in any order."""

    def __init__(self) -> None:
        self.rows = self.checksum = 0

    def passing(self, rows: Iterable[Sequence[Any]]) -> Iterator[Sequence[Any]]:
        for row in rows:
            plain = list(map(_as_both_keep_it, row))
            self.rows += 1
            self.checksum += int.from_bytes(hashlib.blake2b(msgspec.msgpack.encode(plain), digest_size=16).digest())
            yield row


def copy(source: Backend, target: Backend) -> dict[str, int]:
    """Replace all that `target` has, as of one commit of `source`, or change nothing. Return each table's rows."""
    counts = {}
    with source.engine.connect() as reader, target.engine.connect() as writer:
        reader.exec_driver_sql(source.begin_reading)
        target.begin_alone(writer)
        upgrade(writer)
        for table in schema.metadata.sorted_tables:
            sent, found = _Tally(), _Tally()
            writer.execute(table.delete())
            target.fill(writer, table, sent.passing(_rows(reader, table)))
            for _ in found.passing(_rows(writer, table)):
                pass
            if vars(sent) != vars(found):
                raise AnyqError(f"the copy of the table {table.name} in {target.name} differs, so it was undone")
            counts[table.name] = sent.rows
        writer.commit()
    return counts


def _rows(connection: Connection, table: Table) -> Iterator[Sequence[Any]]:
    return map(tuple, connection.execute(select(table), execution_options={"yield_per": _ROWS_AT_ONCE}))


def _as_both_keep_it(value: object) -> object:
    """PostgreSQL has no NUL in text, and SQLite no negative zero."""
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")
    return value + 0.0 if isinstance(value, float) else value
