"""Jobs know their owner and group, and attempts what they were measured to use."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0003"
down_revision = "0002"

_OF_ITS_SHAPE = """
    coalesce((SELECT json_extract(body, '{}') FROM blobs WHERE digest = json_extract(record, '$.parts[0][1]')), '')
"""


def upgrade() -> None:
    op.add_column("attempts", Column("cpu_s", Double))
    op.add_column("attempts", Column("peak_mib", Double))
    for name in ("owner", "group_name"):
        op.add_column("jobs", Column(name, Text, nullable=False, server_default=""))
    op.create_index("jobs_by_owner", "jobs", ["owner", "id"])
    if op.get_bind().dialect.name == "sqlite":  # No other store is this old.
        owner, group = _OF_ITS_SHAPE.format("$.owner"), _OF_ITS_SHAPE.format("$.group")
        op.execute(f"UPDATE jobs SET owner = {owner}, group_name = {group}")
        op.execute("UPDATE jobs SET record = json_set(record, '$.owner', owner, '$.group', group_name)")
