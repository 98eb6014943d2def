"""Routes for the commands that imitate a batch system's. They know jobs by imitated ids, and many at a time."""

import asyncio
import time
from collections.abc import Iterator
from typing import Annotated, Literal, TypedDict

import msgspec
from litestar import get, post
from litestar.handlers import HTTPRouteHandler

from anyq.core import control, ranges
from anyq.core.model import Attempt, Job, TaskState, host_name
from anyq.core.ranges import Ranges
from anyq.errors import AnyqError, ForbiddenError, InputError
from anyq.server import repeats, rights
from anyq.server.desk import Desk, turn_of
from anyq.server.engine import Engine
from anyq.server.guard import require_scope
from anyq.server.paging import CursorInBody, place_of
from anyq.server.recipes import serial_of
from anyq.server.roster import JOBS_PER_PAGE, JobRecord, Roster, overseen
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.server.slicing import change_each
from anyq.server.web import AnyRequest, Reply, body, long_reply, note, reply

MAX_NAMED, MAX_TARGETS = 200_000, 200

Refusal = Literal["unknown", "finished", "pending", "done", "forwarded", "not rerunnable"]


class Target(msgspec.Struct):
    """An array's first id stands for all its tasks, and each of its others for one."""

    id: int
    tasks: list[int] | None = None
    spans: list[tuple[int, int]] | None = None  # In place of `tasks`: positions, as /imitated/clusters gives them.


class Query(msgspec.Struct):
    # Absent: all the jobs that the caller oversees.
    targets: Annotated[list[Target], msgspec.Meta(max_length=MAX_TARGETS)] | None = None
    cursor: CursorInBody = None
    ended_since: Annotated[float, msgspec.Meta(ge=0, le=2**40)] | None = None  # Absent: no task that has ended.
    with_paths: bool = True  # Without them it is quicker, and `cwd`, `streams` and `comment` say nothing.
    only_started: bool = False  # Without `targets`: jobs that have no running or suspended task may be left out.


class Order(msgspec.Struct):
    verb: Literal["cancel", "hold", "release", "requeue", "signal"]
    targets: list[Target]
    signal: Annotated[int, msgspec.Meta(ge=1, le=64)] = 15
    scope: Literal["steps", "batch", "all"] = "steps"
    environment: dict[str, str] = {}  # The caller's, for the secret variables of jobs that run again.


class Listing(TypedDict):
    user: str
    known: int  # How many of the targets exist.
    jobs: list[JobRecord]
    next: str | None  # The following page may go on with the last job's other tasks.


class NodeRecord(TypedDict):
    name: str
    partition: str
    is_default: bool
    state: Literal["up", "down", "drained"]
    cpus: int
    free_cpus: int
    memory_mib: int
    disk_mib: int
    gpus: int
    features: str
    max_time_s: int | None


class _Clerk:
    def __init__(self, engine: Engine, site: Site, desk: Desk) -> None:
        self.engine, self.site, self.desk = engine, site, desk
        self._signalling: set[str | None] = set()  # Actions that are under way.

    async def _find(self, targets: list[Target]) -> list[tuple[int, int] | None]:
        """For each, its job's number and its own position in that."""
        if sum(len(each.tasks or each.spans or ()) or 1 for each in targets) > MAX_NAMED:
            raise InputError(f"at most {MAX_NAMED:,} jobs and tasks can be named at once")
        store, issued = self.engine.store, self.engine.state.counters.serial

        def place(number: int) -> tuple[int, int] | None:
            serial = serial_of(number, issued)
            job = None if serial is None else store.job_with_serial(serial)
            return None if job is None or serial is None else (job.id, serial - job.serial)

        places = await asyncio.to_thread(lambda: {number: place(number) for number in {each.id for each in targets}})
        return [places[each.id] for each in targets]

    def _positions(self, job: Job, position: int, target: Target) -> Ranges:
        if target.spans is not None:
            stated = ranges.union([start, stop] for start, stop in target.spans if start < stop)
            return [] if position else ranges.within(stated, 0, job.size)
        if target.tasks is None:
            return [position, position + 1] if position else [0, job.size]
        book = self.engine.cookbook(job)
        return ranges.of(book.positions_of(target.tasks)) if book.is_array and not position else []

    async def listing(self, query: Query, person: Person) -> Listing:
        engine, config = self.engine, self.site.config
        wanted: dict[int, tuple[Job, Ranges]] = {}
        known, (first, position) = 0, place_of(query.cursor)
        if query.targets is None:
            which = overseen(config, person, query.ended_since)
            if query.only_started:
                which = msgspec.structs.replace(which, states=(TaskState.RUNNING, TaskState.SUSPENDED))
            jobs = await asyncio.to_thread(engine.store.jobs, which, first, limit=JOBS_PER_PAGE + 1)
            wanted = {job.id: (job, [0, job.size]) for job in jobs}
        places = await self._find(query.targets or [])
        await engine.fetch({place[0] for place in places if place})
        for target, place in zip(query.targets or (), places, strict=True):
            if place and rights.oversees(config, person, job := engine.job(place[0])):
                known += 1
                if job.ended_at is not None and job.ended_at < (query.ended_since or 0):
                    continue
                for span in ranges.spans(self._positions(job, place[1], target)):
                    ranges.add(wanted.setdefault(job.id, (job, []))[1], *span)
        if first in wanted:
            ranges.remove(wanted[first][1], -1, position)
        roster = Roster(engine, query.ended_since is not None, query.with_paths)
        records = await roster.of([each for number, each in sorted(wanted.items()) if number >= first and each[1]])
        return {"user": person.user, "known": known, "jobs": records, "next": roster.cursor}

    async def carry_out(
        self, order: Order, person: Person, key: str | None
    ) -> list[Refusal | Literal["forbidden"] | None]:
        named = list(zip(order.targets, await self._find(order.targets), strict=True))

        async def attempt(pair: tuple[Target, tuple[int, int] | None]) -> Refusal | Literal["forbidden"] | None:
            target, place = pair
            try:
                return await self._act(order, target, *place, person, key) if place else "unknown"
            except ForbiddenError:
                return "forbidden"

        return await change_each(attempt, named, lambda pair: turn_of(order.verb, pair[1][0] if pair[1] else 0))

    async def _act(
        self, order: Order, target: Target, number: int, position: int, person: Person, key: str | None
    ) -> Refusal | None:
        job = self.engine.job(number)
        rights.require(self.site.config, person, job)
        positions = self._positions(job, position, target)
        if not positions:
            return "unknown"
        action = repeats.action_id(key, person.user, order.verb, order.signal, order.scope, positions)
        if repeats.tasks_touched(job, action) is not None:
            await self._confirm(number, action)
            return None
        if order.verb == "requeue":
            return await self._requeue(job, positions, order, person, action)
        if job.is_finished:
            return "finished"
        if order.verb == "signal":
            return await self._signal(job, positions, order, action)
        await self.desk.act(order.verb, job.id, positions, False, person, action, order.environment)
        return None

    async def _confirm(self, number: int, action: str | None) -> None:
        """For a repeated request. A signal is sent after its commit, and a server may have died between the two."""
        await self.engine.durable()
        if not repeats.tasks_touched(self.engine.job(number), action) and action not in self._signalling:
            raise AnyqError(f"the server restarted as it signalled job {number}; the signal may not have arrived")

    def _running(self, job: Job, positions: Ranges) -> list[Attempt]:
        attempts = self.engine.state.attempts_of.get(job.id, {}).values()
        return [each for each in attempts if ranges.contains(positions, each.position)]

    async def _requeue(
        self, job: Job, positions: Ranges, order: Order, person: Person, action: str | None
    ) -> Refusal | None:
        if not job.rerunnable:
            return "not rerunnable"
        with self.engine.changing() as state:
            count = sum(control.requeue(state, job, span, time.time()) for span in ranges.spans(positions))
            if count:
                repeats.record(state, job, action, count)
        if count:
            await self.engine.durable()
        elif not (await self.desk.act("retry", job.id, positions, False, person, action, order.environment))["tasks"]:
            return "done" if job.state is TaskState.DONE else "pending"
        return None

    async def _signal(self, job: Job, positions: Ranges, order: Order, action: str | None) -> Refusal | None:
        attempts = [each for each in self._running(job, positions) if each.started_at is not None]
        if not attempts:
            return "pending"
        if any(map(self.engine.forwarded_to, attempts)):
            return "forwarded"
        if not all(control.is_in_contact(self.engine.state, each) for each in attempts):
            raise AnyqError(f"job {job.id} has a task that is out of contact, so it cannot be signalled")
        with self.engine.changing() as state:
            for each in attempts:
                state.outbox.for_agent((each.pool, each.node or "")).signal.append((each.id, order.signal, order.scope))
            repeats.record(state, job, action, 0)  # No task has it yet.
        self._signalling.add(action)
        try:
            await self.engine.durable()
            with self.engine.changing() as state:
                if job.id in state.jobs:
                    repeats.record(state, state.jobs[job.id], action, len(attempts))
            await self.engine.durable()
        finally:
            self._signalling.discard(action)
        return None

    def nodes(self) -> Iterator[NodeRecord]:
        state = self.engine.state
        table, pools = state.nodes, list(state.public_pools())
        found = [(pool, list(pool.classes), list(pool.class_rows)) for pool in pools]
        return (
            {
                "name": host_name(name),
                "partition": kind.queue or pool.name,
                "is_default": pool is pools[0] and kind.is_default,
                "state": "down" if not table.up[row] else "drained" if table.barred[row] else "up",
                "cpus": kind.capacity.get("cpus", 0),
                "free_cpus": max(0, int(table.free["cpus"][row])),
                "memory_mib": kind.capacity.get("memory_mib", 0),
                "disk_mib": kind.capacity.get("disk_mib", 0),
                "gpus": kind.capacity.get("gpus", 0),
                "features": kind.ad.get("Features", "").strip('"'),
                "max_time_s": kind.max_time_s,
            }
            for pool, kinds, their_rows in found
            for kind, rows in zip(kinds, their_rows, strict=True)
            for name, row in zip(kind.nodes, rows.tolist(), strict=True)
        )


def routes(engine: Engine, site: Site, desk: Desk) -> list[HTTPRouteHandler]:
    clerk = _Clerk(engine, site, desk)

    @post("/imitated/jobs", status_code=200, opt={"scope": "read", "takes": Query, "gives": Listing})
    async def imitated_jobs(request: AnyRequest) -> Reply:
        """List a page of jobs and their tasks by imitated ids."""
        return reply(await clerk.listing(await body(request, Query), request.user))

    @post("/imitated/actions", status_code=200, opt={"scope": None, "takes": Order, "gives": list[str | None]})
    async def imitated_actions(request: AnyRequest, key: repeats.RequestKey = None) -> Reply:
        """Cancel, hold, release, requeue or signal jobs by imitated ids; for each target, null or why not."""
        order = await body(request, Order)
        require_scope(request.user, "cancel" if order.verb == "cancel" else "modify")
        note(request, verb=order.verb, ids=[each.id for each in order.targets[:100]])
        return reply(await clerk.carry_out(order, request.user, key))

    @get("/imitated/nodes", opt={"scope": "read", "gives": list[NodeRecord]})
    async def imitated_nodes() -> Reply:
        """List every node, once for each of its partitions."""
        await site.refresh()
        return await long_reply(clerk.nodes())

    @get("/imitated/pools", opt={"scope": "read", "gives": list[str]})
    async def imitated_pools() -> Reply:
        """List the pools whose names can stand for partitions, since no queue has them."""
        taken = {*site.config.queues, *(kind.queue for pool in engine.state.pools.values() for kind in pool.classes)}
        return reply([name for name in site.config.pools if name not in taken])

    return [imitated_jobs, imitated_actions, imitated_nodes, imitated_pools]
