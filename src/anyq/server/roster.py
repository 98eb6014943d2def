"""Many jobs with all their tasks, as of one moment. Tasks that have not started stay ranges."""

import asyncio
import time
from collections import Counter
from typing import Literal, NamedTuple, TypedDict

from msgspec.structs import replace

from anyq.agent import recipe as recipes
from anyq.core import fit, ranges
from anyq.core.model import FINAL_STATES, Attempt, Demand, Job, TaskState, host_name, public_name
from anyq.core.ranges import Ranges
from anyq.errors import InputError
from anyq.server.engine import Engine
from anyq.server.recipes import Cookbook, alias
from anyq.spec import Condition, Request
from anyq.store.database import JobGone

MAX_LISTED = 200_000

Wait = Literal["dependency", "begin", "throttle", "misfit", "room"]


class Waiting(TypedDict):
    """Tasks that are alike, and have no attempt to show."""

    state: TaskState
    runs: list[tuple[int, int, int, int]]  # The first index, the last, the step, and the imitated id of the first.


class Started(TypedDict):
    """A task, by its last attempt."""

    index: int
    alias: int
    state: TaskState
    outcome: str | None
    partition: str
    nodes: list[str]
    exit_code: int | None
    signal: int | None
    started_at: float | None
    ended_at: float | None
    ran_s: float
    cpu_s: float | None
    peak_memory_mib: float | None
    restarts: int


class JobRecord(TypedDict):
    id: int
    alias: int
    name: str
    owner: str
    account: str | None
    comment: str | None
    partition: str
    is_array: bool
    request: Request
    throttle: int | None
    priority: int
    rerunnable: bool
    held_by: str
    waits_for: Wait
    after: list[tuple[int, Condition]]  # By imitated id.
    submitted_at: float
    begin_at: float | None
    ended_at: float | None
    cwd: str
    streams: dict[str, str]  # With Slurm's %a, %j and %N for what differs between tasks.
    waiting: list[Waiting]
    started: list[Started]


class _Snapshot(NamedTuple):
    """What must be taken in one go from the live state."""

    job: Job
    demand: Demand
    waits_for: Wait
    after: list[tuple[int, Condition]]
    waiting: dict[TaskState, Ranges]
    running: list[Attempt]
    wanted: Ranges


class _Symbol(str):
    """A letter of Slurm's file name patterns."""

    def __format__(self, width: str) -> str:
        return "%" + width.lstrip("0") + self


class Roster:
    def __init__(self, engine: Engine, with_ended: bool) -> None:
        self._engine, self._with_ended = engine, with_ended
        self._room = MAX_LISTED
        self._usual_partitions = {
            pool.name: next((kind.queue for kind in pool.classes if kind.queue and kind.is_default), pool.name)
            for pool in engine.state.public_pools()
        }

    async def of(self, wanted: dict[int, tuple[Job, Ranges]]) -> list[JobRecord]:
        self._spend(len(wanted))
        jobs = [(self._engine.state.jobs.get(job.id) or self._fresh(job), each) for job, each in wanted.values()]
        snapshots = [self._snapshot(job, each) for job, each in jobs if self._with_ended or not job.is_finished]
        await self._engine.durable()  # Now the store has every attempt that had ended by then.
        records = await asyncio.to_thread(lambda: list(map(self._record, snapshots)))
        return sorted(filter(None, records), key=lambda record: record["id"])

    def _fresh(self, job: Job) -> Job:
        return job if job.is_finished else self._engine.job(job.id)

    def _spend(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise InputError(f"that is more than {MAX_LISTED:,} jobs and tasks; name fewer, or a later time")

    def _snapshot(self, job: Job, wanted: Ranges) -> _Snapshot:
        engine = self._engine
        attempts = [*engine.state.attempts_of.get(job.id, {}).values()]
        assigned = ranges.of(each.position for each in attempts if each.started_at is None)
        waiting = {
            TaskState.QUEUED: [assigned, *job.queued.values()],
            TaskState.HELD: [job.held],
            TaskState.CANCELLED: [job.cancelled],
        }
        if job.flow:
            waiting[TaskState.CANCELLED if job.is_finished else TaskState.QUEUED].append(job.flow.blocked)
        return _Snapshot(
            replace(job),
            engine.shape(job.parts[0][1]).demand,
            self._waits_for(job),
            [(alias(engine.job(parent).serial), until) for parent, until in job.after if not job.is_finished],
            {state: _within(ranges.union(each), wanted) for state, each in waiting.items()},
            [replace(each) for each in attempts if each.started_at and ranges.contains(wanted, each.position)],
            wanted,
        )

    def _waits_for(self, job: Job) -> Wait:
        if job.after or (job.flow and not job.queued):
            return "dependency"
        if job.begin_at is not None:
            return "begin"
        if job.throttle is not None and job.running >= job.throttle:
            return "throttle"
        shape = next(map(self._engine.shape, job.queued), None)
        return "misfit" if shape and shape.verdict and not fit.fitting(self._engine.state, shape).any() else "room"

    def _record(self, snapshot: _Snapshot) -> JobRecord | None:
        job, demand = snapshot.job, snapshot.demand
        try:
            book = Cookbook(job, self._engine.store.spec(job.id), self._engine.logs_of(job))
        except JobGone:
            return None
        started, (cwd, streams) = self._started(snapshot, book), _paths(book)
        waiting = [each for each in snapshot.waiting.items() if self._with_ended or each[0] not in FINAL_STATES]
        return {
            "id": job.id,
            "alias": alias(job.serial),
            "name": job.name,
            "owner": job.owner,
            "account": demand.account,
            "comment": book.spec.get("comment"),
            "partition": ",".join(demand.queues or demand.pools) or next(iter(self._usual_partitions.values()), ""),
            "is_array": book.is_array,
            "request": demand.request,
            "throttle": job.throttle,
            "priority": job.priority,
            "rerunnable": job.rerunnable,
            "held_by": job.held_by,
            "waits_for": snapshot.waits_for,
            "after": snapshot.after,
            "submitted_at": job.submitted_at,
            "begin_at": job.begin_at,
            "ended_at": job.ended_at,
            "cwd": cwd,
            "streams": streams,
            "waiting": [{"state": state, "runs": _runs(book, each)} for state, each in waiting if each],
            "started": started,
        }

    def _started(self, snapshot: _Snapshot, book: Cookbook) -> list[Started]:
        """Tasks that were cancelled while they ran are taken out of the snapshot's ranges."""
        job, waiting = snapshot.job, snapshot.waiting
        last: dict[int, Attempt] = {}
        tries: Counter[int] = Counter()
        for span in ranges.spans(snapshot.wanted if self._with_ended and job.started_at else []):
            attempts = self._engine.store.attempts_of(job.id, span, self._room + 1)
            self._spend(len(attempts) - bool(attempts))
            last |= {each.position: each for each in attempts if each.result in FINAL_STATES}
            tries.update(each.position for each in attempts if each.result and each.result not in FINAL_STATES)
        for position, attempt in list(last.items()):
            if attempt.result is TaskState.CANCELLED:
                ranges.remove(waiting[TaskState.CANCELLED], position, position + 1)
            if any(ranges.contains(each, position) for each in waiting.values()):
                del last[position]
        last |= {each.position: each for each in snapshot.running}
        queues, now = snapshot.demand.queues, time.time()
        return [
            {
                "index": book.index_at(position),
                "alias": alias(job.serial + position),
                "state": each.result or (TaskState.SUSPENDED if each.suspended_at else TaskState.RUNNING),
                "outcome": each.outcome,
                "partition": queues[0] if queues else self._usual_partitions.get(pool := public_name(each.pool), pool),
                "nodes": [host_name(name) for name in each.holding() or [each.node] if name],
                "exit_code": each.exit_code,
                "signal": each.signal,
                "started_at": each.started_at,
                "ended_at": each.ended_at,
                "ran_s": each.ran_s(now),
                "cpu_s": each.cpu_s,
                "peak_memory_mib": each.peak_mib,
                "restarts": tries[position],
            }
            for position, each in sorted(last.items())
        ]


def _within(positions: Ranges, wanted: Ranges) -> Ranges:
    return [edge for span in ranges.spans(wanted) for edge in ranges.within(positions, *span)]


def _runs(book: Cookbook, positions: Ranges) -> list[tuple[int, int, int, int]]:
    stated = book.spec.get("indices", [(0, book.size - 1, 1)])
    runs, start = [], 0
    for first, last, step in stated:
        indices = range(first, last + 1, step)
        for low, high in ranges.spans(ranges.within(positions, start, start + len(indices))):
            runs.append((indices[low - start], indices[high - 1 - start], step, alias(book.serial + low)))
        start += len(indices)
    return runs


def _paths(book: Cookbook) -> tuple[str, dict[str, str]]:
    recipe, task = book.recipe(0), book.task(0, 0, 0)
    values = recipes.fields(recipe, task, "POOL", "%N", "")
    if book.is_array:
        values |= {"task": _Symbol("a"), "task_alias": _Symbol("j")}
    command = recipes.command_of(recipe, task)
    streams = {name: recipes.stream_path(command, name, values) for name in ("stdin", "stdout", "stderr")}
    return command["cwd"].format_map(values), streams
