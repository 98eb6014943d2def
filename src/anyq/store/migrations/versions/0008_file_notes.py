"""An attempt says where its outputs were put when their places were taken, and which streams it logged."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("attempts", Column("file_notes", Text))
    op.add_column("attempts", Column("logged", Text))
