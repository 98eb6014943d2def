"""One row that says which server is active. Its holder keeps counting it up, and others watch it for standing still."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Integer,
    MetaData,
    Select,
    Table,
    Text,
    column,
    func,
    inspect,
    select,
    table,
    text,
)
from sqlalchemy.exc import IntegrityError, ProgrammingError
from sqlalchemy.schema import CreateTable

from anyq.store import schema
from anyq.store.backend import Backend, Session

# Outside the migrations, since a standby of a newer release reads it while the older one still serves.
duty = Table(
    "duty",
    MetaData(),
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("holder", Text, nullable=False),  # Empty if there is none.
    Column("beat", BigInteger, nullable=False),
)
_STANDBY = "anyq standby on "


def standbys() -> Select[Any]:
    """The hosts of those that have looked lately."""
    name = column("application_name", Text)
    is_awake = text("datname = current_database() AND query_start > now() - interval '3 s'")
    query = select(func.substr(name, len(_STANDBY) + 1)).select_from(table("pg_stat_activity"))
    return query.where(name.startswith(_STANDBY), is_awake).order_by(name)


class DutyRow:
    """No method waits for a database that is away: each raises DatabaseAway."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._session = backend, Session(backend)
        self._is_made = False

    def _run(self, action: Callable[[Connection], Any]) -> Any:
        return self._session.run(action, patience_s=0)

    def _make(self, connection: Connection) -> None:
        try:
            connection.execute(CreateTable(duty, if_not_exists=True))
        except (IntegrityError, ProgrammingError):
            if not inspect(connection).has_table(duty.name):  # Otherwise another server made it at this moment.
                raise
        connection.execute(self.backend.insert(duty).values(id=1, holder="", beat=0).on_conflict_do_nothing())

    def read(self) -> tuple[str, int]:
        """The holder and the beat."""
        if not self._is_made:
            self._run(self._make)
            self._is_made = True
        row = self._run(lambda connection: connection.execute(select(duty.c.holder, duty.c.beat)).one())
        return row.holder, row.beat

    def instance(self) -> str | None:
        """Of the store, if one has been made here."""

        def look(connection: Connection) -> str | None:
            is_made = inspect(connection).has_table(schema.server.name)
            return connection.execute(select(schema.server.c.instance)).scalar() if is_made else None

        found: str | None = self._run(look)
        return found

    def pass_on(self, holder: str, heir: str, beat: int | None = None) -> bool:
        """If `holder` still has it, and at that `beat`. Passing it to oneself is a beat."""
        conditions = [duty.c.holder == holder, *([] if beat is None else [duty.c.beat == beat])]
        change = duty.update().where(*conditions).values(holder=heir, beat=duty.c.beat + 1)
        return bool(self._run(lambda connection: connection.execute(change).rowcount))

    def stand_by(self, host: str | None) -> None:
        """Show, for as long as this connection lasts, that a server on `host` stands by; or that it no longer does."""
        name = func.set_config("application_name", _STANDBY + host if host else "anyq", False)
        self._run(lambda connection: connection.execute(select(name)))

    def close(self) -> None:
        self._session.close()
