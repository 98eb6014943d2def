"""How much of the store is one user's."""

from typing import Any

from sqlalchemy import Select, func, select

from anyq.store.expressions import members
from anyq.store.pruning import IS_KEPT
from anyq.store.schema import attempts, blobs, jobs, specs

JOB_BYTES = 1000  # Beside its spec: its record, and the indexes.
ATTEMPT_BYTES = 250


def stored_bytes(owner: str) -> Select[Any]:
    is_own = (jobs.c.owner == owner, IS_KEPT)
    own = select(jobs.c.id).where(*is_own)
    environments = select(specs.c.environment).where(specs.c.job.in_(own))
    demands = members(jobs.c.record, "$.parts", is_array=True, inner="$[1]").where(*is_own)
    amounts = [
        select(func.count() * JOB_BYTES + func.sum(func.length(jobs.c.record))).where(*is_own),
        select(func.sum(func.length(specs.c.body))).where(specs.c.job.in_(own)),
        select(func.sum(func.length(blobs.c.body))).where(blobs.c.digest.in_(environments.union(demands))),
        select(func.count() * ATTEMPT_BYTES).where(attempts.c.job.in_(own)),
    ]
    return select(*(func.coalesce(amount.scalar_subquery(), 0) for amount in amounts))
