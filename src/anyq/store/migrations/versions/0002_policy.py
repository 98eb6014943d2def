"""Suspension, multi-node tasks on agents, and usage by the hour."""

import json
from collections import defaultdict

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text, text

revision = "0002"
down_revision = "0001"

_AMOUNTS = ("cpu_s", "memory_mib_s", "gpu_s", "moment")
_ENDED = """
    SELECT attempts.pool, started_at, ended_at, body FROM attempts JOIN blobs ON digest = shape
    WHERE ended_at > started_at AND pool NOT LIKE '%/pilots'
"""


def upgrade() -> None:
    op.add_column("attempts", Column("suspended_at", Double))
    op.add_column("attempts", Column("suspended_s", Double, nullable=False, server_default="0"))
    op.add_column("attempts", Column("nodes", Text))
    usage = op.create_table(
        "usage",
        Column("hour", BigInteger, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("group_name", "user_name", "pool")),
        *(Column(name, Double, nullable=False) for name in _AMOUNTS),
    )
    used = defaultdict[tuple[int, str, str, str], list[float]](lambda: [0, 0, 0, 0])
    for pool, start, end, body in op.get_bind().execute(text(_ENDED)):
        demand = json.loads(body)
        request = {"cpus": 1, "memory_mib": 0, "gpus": 0} | demand.get("request", {})
        for hour in range(int(start // 3600), int(end // 3600) + 1):
            first, last = max(0, start - hour * 3600), min(3600, end - hour * 3600)
            rates = (request["cpus"], request["memory_mib"], request["gpus"], request["cpus"] * (first + last) / 2)
            key = (hour, "", demand.get("owner", ""), pool)
            used[key] = [total + rate * (last - first) for total, rate in zip(used[key], rates, strict=True)]
    op.bulk_insert(usage, [dict(zip(usage.c.keys(), (*key, *row), strict=True)) for key, row in used.items() if row[0]])
