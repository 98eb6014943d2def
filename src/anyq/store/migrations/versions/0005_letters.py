"""What is yet to be written to users' event logs and rescue files."""

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, Text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "letters",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("owner", Text, nullable=False),
        Column("job", BigInteger, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_index("letters_by_owner", "letters", ["owner", "id"])
