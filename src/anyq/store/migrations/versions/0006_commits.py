"""Commits are counted, and PostgreSQL takes every key and exit status that SQLite does."""

from alembic import op
from sqlalchemy import BigInteger, Column

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("server", Column("commits", BigInteger, nullable=False, server_default="0"))
    if op.get_bind().dialect.name == "postgresql":
        for name in ("exit_code", "signal"):
            op.alter_column("attempts", name, type_=BigInteger)
        op.drop_index("specs_by_key")
        op.execute("ALTER TABLE specs ADD CONSTRAINT specs_by_key EXCLUDE USING hash (key WITH =)")
