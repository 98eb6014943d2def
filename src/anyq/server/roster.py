"""A page of jobs with their tasks, as of one moment. Tasks that have not started stay ranges."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import Literal, NamedTuple, TypedDict

from msgspec.structs import replace

from anyq.agent import recipe as recipes
from anyq.config import Config
from anyq.core import fit, ranges
from anyq.core.model import FINAL_STATES, UNFINISHED_STATES, Attempt, Demand, Job, TaskState, host_name, public_name
from anyq.core.ranges import Ranges
from anyq.server import rights
from anyq.server.engine import Engine
from anyq.server.recipes import Cookbook, alias
from anyq.server.signin.person import Person
from anyq.server.slicing import sliced
from anyq.spec import Condition, JobSpec, Request
from anyq.store.database import JobGone
from anyq.store.finding import JobFilter

JOBS_PER_PAGE = 500
ATTEMPTS_PER_PAGE = 2000
ATTEMPTS_PER_QUERY = 10  # What a query costs, even if it finds none.
_UNREAD: JobSpec = {"format": "command", "name": "", "parts": []}  # It will do for a job whose tasks count from 0.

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
    stop: int  # The position at which a page ends, however few attempts are over.


class _Symbol(str):
    """A letter of Slurm's file name patterns."""

    def __format__(self, width: str) -> str:
        return "%" + width.lstrip("0") + self


def bare_cookbook(engine: Engine, job: Job) -> Cookbook:
    """Without the job's environment. It is not kept, since a long listing would push out those that are in use."""
    return Cookbook(job, engine.store.spec(job.id, with_environment=False), engine.logs_of(job))


def overseen(config: Config, person: Person, ended_since: float | None = None) -> JobFilter:
    """Unfinished jobs, and those that have ended since then."""
    sight, states = rights.sight(config, person, of_others=True), UNFINISHED_STATES if ended_since is None else ()
    return JobFilter(states=states, ended_since=ended_since, reader=sight.user, reader_groups=sight.groups)


class Roster:
    """Makes one page."""

    def __init__(self, engine: Engine, with_ended: bool, with_paths: bool) -> None:
        self._engine, self._with_ended, self._with_paths = engine, with_ended, with_paths
        self._room = ATTEMPTS_PER_PAGE
        self._misfits: dict[str, bool] = {}  # By shape.
        self.cursor: str | None = None  # Where the next page begins: a job's id, and a position in it.
        self._usual_partitions = {
            pool.name: next((kind.queue for kind in pool.classes if kind.queue and kind.is_default), pool.name)
            for pool in engine.state.public_pools()
        }

    async def of(self, wanted: list[tuple[Job, Ranges]]) -> list[JobRecord]:
        """They are in the order of their ids, and there may be more than a page holds."""
        snapshots, room = list[_Snapshot](), ATTEMPTS_PER_PAGE
        async for listed, positions in sliced(wanted):
            if len(snapshots) == JOBS_PER_PAGE or room <= 0:
                self.cursor = str(listed.id)
                break
            job = self._engine.state.jobs.get(listed.id) or self._fresh(listed)
            snapshots.append(self._snapshot(job, positions, room))
            room -= len(snapshots[-1].running)
        await self._engine.durable()  # Now the store has every attempt that had ended by then.
        return await asyncio.to_thread(lambda: list(self._records(snapshots)))

    def _fresh(self, job: Job) -> Job:
        return job if job.is_finished else self._engine.job(job.id)

    def _snapshot(self, job: Job, wanted: Ranges, room: int) -> _Snapshot:
        engine = self._engine
        running, assigned = list[Attempt](), list[int]()
        if job.active:
            attempts = engine.state.attempts_of.get(job.id, {}).values()
            running = [each for each in attempts if each.started_at and wanted[0] <= each.position < wanted[-1]]
            running = [each for each in running if ranges.contains(wanted, each.position)] if wanted[2:] else running
            running.sort(key=attrgetter("position"))
            assigned = ranges.of([each.position for each in attempts if each.started_at is None])
        waiting = job.idle_sets()
        waiting[TaskState.QUEUED].append(assigned)
        return _Snapshot(
            replace(job),
            engine.shape(job.parts[0][1]).demand,
            self._waits_for(job),
            [(alias(engine.job(parent).serial), until) for parent, until in job.after if not job.is_finished],
            {state: _within(each, wanted) if any(each) else [] for state, each in waiting.items()},
            [replace(each) for each in running[:room]],
            wanted,
            running[room].position if len(running) > room else job.size,
        )

    def _waits_for(self, job: Job) -> Wait:
        if job.after or (job.flow and not job.queued):
            return "dependency"
        if job.begin_at is not None:
            return "begin"
        if job.throttle is not None and job.running >= job.throttle:
            return "throttle"
        if (key := next(iter(job.queued), None)) is None:
            return "room"
        if key not in self._misfits:
            shape = self._engine.shape(key)
            self._misfits[key] = bool(shape.verdict) and not fit.fitting(self._engine.state, shape).any()
        return "misfit" if self._misfits[key] else "room"

    def _records(self, snapshots: list[_Snapshot]) -> Iterator[JobRecord]:
        plain = [each.job for each in snapshots if each.job.size == 1 and each.job.started_at and self._with_ended]
        of_plain: dict[int, list[Attempt]] = {job.id: [] for job in plain}
        for attempt in self._engine.store.attempts_of_each(list(of_plain)):
            of_plain[attempt.job].append(attempt)
        numbers = [each.job.id for each in snapshots]
        to_read = set(numbers if self._with_paths else self._engine.store.jobs_with_indices(numbers))
        for snapshot in snapshots:
            job = snapshot.job
            over, stop = (of_plain[job.id], snapshot.stop) if job.id in of_plain else self._stored(snapshot)
            with contextlib.suppress(JobGone):
                if stop > snapshot.wanted[0] and (self._with_ended or not job.is_finished):
                    book = bare_cookbook(self._engine, job) if job.id in to_read else Cookbook(job, _UNREAD, "")
                    yield self._record(snapshot if stop == job.size else _up_to(stop, snapshot), over, book)
            if stop < snapshot.wanted[-1]:
                self.cursor = f"{job.id}.{stop}"
                return

    def _stored(self, snapshot: _Snapshot) -> tuple[list[Attempt], int]:
        """The attempts of as many tasks as there is room for, and the position at which those end."""
        job, store, found = snapshot.job, self._engine.store, list[Attempt]()
        wanted = ranges.within(snapshot.wanted, 0, snapshot.stop) if self._with_ended and job.started_at else []
        for span in ranges.spans(wanted):
            if self._room <= 0:
                return found, span[0]
            attempts = store.attempts_of(job.id, span, self._room + 1)
            if len(attempts) > self._room:
                last = attempts[-1].position
                found += [each for each in attempts if each.position < last]
                self._room = 0
                return found + store.attempts_of(job.id, (last, last + 1), None), last + 1
            found += attempts
            self._room -= len(attempts) + ATTEMPTS_PER_QUERY
        return found, snapshot.stop

    def _record(self, snapshot: _Snapshot, attempts: list[Attempt], book: Cookbook) -> JobRecord:
        job, demand = snapshot.job, snapshot.demand
        started, (cwd, streams) = (
            self._started(snapshot, attempts, book),
            _paths(book) if self._with_paths else ("", {}),
        )
        waiting = [each for each in snapshot.waiting.items() if self._with_ended or each[0] not in FINAL_STATES]
        return {
            "id": job.id,
            "alias": alias(job.serial),
            "name": job.name,
            "owner": job.owner,
            "account": demand.account,
            "comment": book.spec.get("comment") if self._with_paths else None,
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

    def _started(self, snapshot: _Snapshot, attempts: list[Attempt], book: Cookbook) -> list[Started]:
        """Tasks that were cancelled while they ran are taken out of the snapshot's ranges."""
        if not (attempts or snapshot.running):
            return []
        job, waiting = snapshot.job, snapshot.waiting
        last = {each.position: each for each in attempts if each.result in FINAL_STATES}
        tries = Counter(each.position for each in attempts if each.result and each.result not in FINAL_STATES)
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


def _up_to(stop: int, snapshot: _Snapshot) -> _Snapshot:
    return snapshot._replace(
        waiting={state: ranges.within(each, 0, stop) for state, each in snapshot.waiting.items()},
        running=[each for each in snapshot.running if each.position < stop],
    )


def _within(sets: list[Ranges], wanted: Ranges) -> Ranges:
    positions = only[0] if len(only := list(filter(None, sets))) == 1 else ranges.union(sets)
    if len(wanted) == 2:
        return ranges.within(positions, *wanted)
    return [edge for span in ranges.spans(wanted) for edge in ranges.within(positions, *span)]


def _runs(book: Cookbook, positions: Ranges) -> list[tuple[int, int, int, int]]:
    if "indices" not in book.spec:
        return [(low, high - 1, 1, alias(book.serial + low)) for low, high in ranges.spans(positions)]
    runs, start = [], 0
    for first, last, step in book.spec["indices"]:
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
