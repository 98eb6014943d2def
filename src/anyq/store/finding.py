"""The queries behind the listings. Each starts from a key, so a late page costs what the first does."""

from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Select, func, or_, select

from anyq.core.model import UNFINISHED_STATES, Job, TaskState
from anyq.store.expressions import Joined, Position, text_at
from anyq.store.pruning import ENDED_AT, IS_KEPT
from anyq.store.schema import attempts, jobs, specs

MAX_ID_DIGITS = 18
NAME_CHARS_IN_A_LINE = 40


class Line(Struct, array_like=True, gc=False):
    """A job in brief. Its name is cut to 40 characters, and `counts` is null if all its tasks are in its `state`."""

    id: int
    name: str
    owner: str
    state: TaskState
    tasks: int
    counts: dict[TaskState, int] | None
    submitted_at: int
    started_at: float | None
    ended_at: float | None


class JobFilter(Struct, frozen=True, kw_only=True):
    """A job must meet all that is stated."""

    states: Collection[str] = ()
    ids: Collection[int] = ()
    name: str | None = None
    search: str | None = None  # A part of its name, owner or group, in any letter case; or its id.
    owner: str | None = None
    group: str | None = None  # With its subgroups.
    ended_since: float | None = None  # Or it has not ended.
    reader: str | None = None  # It is this user's...
    reader_groups: Collection[str] = ()  # ...or in one of these groups.


def words_of(job: Job) -> str:
    return f"{job.name}\n{job.owner}\n{job.group}".casefold()


def line_of(job: Job) -> str:
    state, size, counts, name = job.state, job.size, job.tally(), job.name[:NAME_CHARS_IN_A_LINE]
    mixed = None if counts.get(state) == size else counts
    line = Line(job.id, name, job.owner, state, size, mixed, int(job.submitted_at), job.started_at, job.ended_at)
    return msgspec.json.encode(line).decode()


def _mentions(text: str) -> ColumnElement[bool]:
    return Position(jobs.c.words, text.casefold()) > 0


def joined(column: str, wanted: JobFilter, first: int | None, newest_first: bool, limit: int | None) -> Select[Any]:
    """One row: that column of the jobs, their number and the highest id. No Python runs for any one job."""
    found = _jobs(wanted, first, newest_first).add_columns(jobs.c[column].label("value")).limit(limit).subquery()
    return select(Joined(found.c.value), func.count(), func.max(found.c.id))


def _jobs(wanted: JobFilter, first: int | None, newest_first: bool) -> Select[Any]:
    query = select(jobs.c.id).where(jobs.c.state.in_(wanted.states) if wanted.states else IS_KEPT)
    if newest_first:
        query = query.where(jobs.c.id > 0, *([] if first is None else [jobs.c.id <= first]))
    else:
        query = query.where(jobs.c.id >= (first or 1))
    if wanted.ids:
        query = query.where(jobs.c.id.in_([each for each in wanted.ids if 0 < each < 10**MAX_ID_DIGITS]))
    if wanted.name is not None:
        query = query.where(_mentions(wanted.name), text_at(jobs.c.record, "$.name") == wanted.name)
    if text := (wanted.search or "").strip():
        is_number = text.isascii() and text.isdigit() and len(text) <= MAX_ID_DIGITS
        query = query.where(or_(_mentions(text), *([jobs.c.id == int(text)] if is_number else [])))
    if wanted.owner is not None:
        query = query.where(jobs.c.owner == wanted.owner)
    if wanted.group is not None:
        query = query.where(Position(jobs.c.group_name + ".", wanted.group + ".") == 1)
    if wanted.ended_since is not None:
        query = query.where(or_(jobs.c.state.in_(UNFINISHED_STATES), wanted.ended_since <= ENDED_AT))
    if wanted.reader is not None:
        overseen = [jobs.c.group_name.in_(wanted.reader_groups)] if wanted.reader_groups else []
        query = query.where(or_(jobs.c.owner == wanted.reader, *overseen))
    return query.order_by(jobs.c.id.desc() if newest_first else jobs.c.id)


def jobs_with_indices(numbers: Collection[int]) -> Select[Any]:
    return select(specs.c.job).where(specs.c.job.in_(numbers), Position(specs.c.body, '"indices"') > 0)


def job_counts() -> Select[Any]:
    return select(jobs.c.state, func.count()).where(jobs.c.id > 0, IS_KEPT).group_by(jobs.c.state)


def attempt_rows(
    job: int, span: tuple[int, int], limit: int | None, result: str | None, first: int, with_file_notes: bool
) -> Select[Any]:
    """`first` is the first attempt that is wanted of the span's first task."""
    query = select(attempts).where(attempts.c.job == job, attempts.c.position.between(span[0], span[1] - 1))
    query = query.where(or_(attempts.c.position > span[0], attempts.c.id >= first)) if first else query
    query = query.where(attempts.c.result == result) if result else query
    query = query.where(attempts.c.file_notes.is_not(None)) if with_file_notes else query
    return query.order_by(attempts.c.position, attempts.c.id).limit(limit)


def positions(job: int, state: TaskState, first: int, limit: int) -> Select[Any]:
    """Of the tasks that an attempt puts in this state. The job's record has those that are in no attempt."""
    is_open, has_started = attempts.c.outcome.is_(None), attempts.c.started_at.is_not(None)
    conditions = {
        TaskState.QUEUED: (is_open, ~has_started),
        TaskState.RUNNING: (is_open, has_started, attempts.c.suspended_at.is_(None)),
        TaskState.SUSPENDED: (is_open, attempts.c.suspended_at.is_not(None)),
    }.get(state, (attempts.c.result == state,))
    query = select(attempts.c.position).where(attempts.c.job == job, attempts.c.position >= first, *conditions)
    return query.order_by(attempts.c.position).limit(limit)


def last_attempt_rows(job: int, wanted: Collection[int]) -> Select[Any]:
    last = select(func.max(attempts.c.id)).where(attempts.c.job == job, attempts.c.position.in_(wanted))
    return select(attempts).where(attempts.c.id.in_(last.group_by(attempts.c.position).correlate(None)))
