"""Each job has its line of a listing ready."""

import msgspec
from alembic import op
from sqlalchemy import Column, Text, text

from anyq.core.model import Job
from anyq.store.finding import line_of

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", Column("line", Text, nullable=False, server_default=""))
    connection = op.get_bind()
    rows = [
        {"id": number, "line": line_of(msgspec.json.decode(record, type=Job))}
        for number, record in connection.execute(text("SELECT id, record FROM jobs"))
    ]
    if rows:
        connection.execute(text("UPDATE jobs SET line = :line WHERE id = :id"), rows)
