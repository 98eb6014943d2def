"""The statements that remove history.

A job is first only marked, which hides it. Whoever read it just before and changes it writes its row afresh, and so
gets it back whole. What is still marked one commit later is out of everybody's reach, and is deleted bit by bit.
"""

from collections.abc import Collection
from typing import Any

from msgspec import Struct
from sqlalchemy import ClauseElement, CompoundSelect, Select, except_, literal_column, select

from anyq.core.model import FINAL_STATES
from anyq.store.expressions import members, number_at, text_at
from anyq.store.schema import attempts, blobs, jobs, specs

MARKED = "pruned"  # In place of a job's state.
ROWS_PER_COMMIT = 500

IS_KEPT = jobs.c.state != literal_column(f"'{MARKED}'")
ENDED_AT = number_at(jobs.c.record, "$.ended_at")


class Pruning(Struct, kw_only=True):
    """One commit's share of the work."""

    to_mark: list[int] = []
    ended_before: float = 0
    to_delete: list[int] = []  # Marked jobs. Each loses attempts until it has none, and then goes.
    blobs: list[str] = []

    def statements(self, blobs_in_use: Collection[str]) -> list[ClauseElement]:
        found: list[ClauseElement] = []
        if self.to_mark:
            is_due = (jobs.c.id.in_(self.to_mark), jobs.c.state.in_(FINAL_STATES), self.ended_before > ENDED_AT)
            found.append(jobs.update().where(*is_due).values(state=MARKED))
        if self.to_delete:
            marked = select(jobs.c.id).where(jobs.c.id.in_(self.to_delete), jobs.c.state == MARKED)
            some = select(attempts.c.id).where(attempts.c.job.in_(marked)).limit(ROWS_PER_COMMIT)
            emptied = marked.where(~select(attempts.c.id).where(attempts.c.job == jobs.c.id).exists()).correlate(None)
            found += [
                attempts.delete().where(attempts.c.id.in_(some)),
                specs.delete().where(specs.c.job.in_(emptied)),
                jobs.delete().where(jobs.c.id.in_(emptied)),
            ]
        if unused := [digest for digest in self.blobs if digest not in blobs_in_use]:
            found.append(blobs.delete().where(blobs.c.digest.in_(unused)))
        return found


def expired_jobs(ended_before: float, after: int, limit: int) -> Select[Any]:
    query = select(jobs.c.id).where(jobs.c.id > after, ended_before > ENDED_AT, jobs.c.state != MARKED)
    return query.order_by(jobs.c.id).limit(limit)


def marked_jobs(limit: int) -> Select[Any]:
    return select(jobs.c.id).where(jobs.c.state == MARKED).order_by(jobs.c.id).limit(limit)


def unused_blobs() -> CompoundSelect[Any]:
    return except_(
        select(blobs.c.digest),
        select(specs.c.environment),
        select(attempts.c.shape),
        members(jobs.c.record, "$.parts", is_array=True, inner="$[1]"),
        members(jobs.c.record, "$.grown", is_array=False),
        select(text_at(jobs.c.record, "$.pilot.origin")).where(jobs.c.id < 0),
    )
