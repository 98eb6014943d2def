"""The first schema."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text, text

revision = "0001"
down_revision = None

Id = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "server",
        Column("instance", Text, primary_key=True),
        Column("epoch", BigInteger, nullable=False),
        Column("counters", Text, nullable=False),
    )
    op.create_table("blobs", Column("digest", Text, primary_key=True), Column("body", Text, nullable=False))
    op.create_table(
        "jobs",
        Column("id", Id, primary_key=True, autoincrement=False),
        Column("serial", BigInteger, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("state", "record")),
    )
    op.create_index("jobs_by_state", "jobs", ["state", "id"])
    op.create_index("jobs_by_serial", "jobs", ["serial"])
    op.create_table(
        "specs",
        Column("job", Id, primary_key=True, autoincrement=False),
        Column("key", Text),
        *(Column(name, Text, nullable=False) for name in ("environment", "body")),
    )
    op.create_index("specs_by_key", "specs", ["key"], unique=True)
    op.create_table(
        "attempts",
        Column("id", Id, primary_key=True, autoincrement=False),
        *(Column(name, BigInteger, nullable=False) for name in ("job", "position")),
        *(Column(name, Text, nullable=False) for name in ("shape", "pool")),
        Column("assigned_at", Double, nullable=False),
        *(Column(name, Double) for name in ("started_at", "ended_at")),
        *(Column(name, Integer) for name in ("exit_code", "signal")),
        *(Column(name, Text) for name in ("node", "native_id", "stop", "outcome", "detail", "result")),
    )
    op.create_index("attempts_by_task", "attempts", ["job", "position"])
    is_open = text("outcome IS NULL")
    op.create_index("attempts_open", "attempts", ["id"], sqlite_where=is_open, postgresql_where=is_open)
