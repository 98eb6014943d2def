"""Rewrites the database after a migration has deleted something that must not stay in its free space."""

import logging

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

_MARK = "vacuum_due"  # A table, so that it is made in the migration's transaction and outlasts a crash.
_STATEMENTS = {
    "sqlite": ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"),
    "postgresql": ("VACUUM (FULL, ANALYZE) blobs, specs",),
}


def ask_for(connection: Connection) -> None:
    connection.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS {_MARK} (unused INTEGER)")


def run_if_due(connection: Connection) -> None:
    """Outside any transaction. It needs room for a second copy; without that, the next start tries again."""
    if not inspect(connection).has_table(_MARK):
        return
    try:
        for statement in _STATEMENTS[connection.dialect.name]:
            connection.exec_driver_sql(statement).close()
        connection.exec_driver_sql(f"DROP TABLE {_MARK}")
    except DBAPIError as error:
        logging.getLogger("anyq").warning("the store's free space may still hold secret variables: %s", error.orig)
