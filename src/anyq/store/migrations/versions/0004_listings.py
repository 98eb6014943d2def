"""Jobs can be searched, and a job's attempts found by what became of them."""

import json

from alembic import op
from sqlalchemy import Column, Text, text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", Column("words", Text, nullable=False, server_default=""))
    connection = op.get_bind()
    rows = [
        {"id": number, "words": f"{json.loads(record)['name']}\n{owner}\n{group}".casefold()}
        for number, record, owner, group in connection.execute(text("SELECT id, record, owner, group_name FROM jobs"))
    ]
    if rows:
        connection.execute(text("UPDATE jobs SET words = :words WHERE id = :id"), rows)
    op.drop_index("attempts_open")
    for name, columns, condition in (
        ("attempts_open", ["job", "position"], text("outcome IS NULL")),
        ("attempts_by_result", ["job", "result", "position"], text("result IS NOT NULL")),
    ):
        op.create_index(name, "attempts", columns, sqlite_where=condition, postgresql_where=condition)
