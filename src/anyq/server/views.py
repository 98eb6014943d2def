"""Requests that change nothing. Their answers are what `--json` prints."""

import asyncio
import base64
import contextlib
import os
import time
from collections import Counter

from anyq import __version__
from anyq.agent import recipe as recipes
from anyq.agent.recipe import Json
from anyq.core import control, fit, ranges, tasks
from anyq.core.model import FINAL_STATES, Attempt, Job, TaskState, host_name, public_name
from anyq.core.state import Shape
from anyq.errors import AnyqError, NotFoundError
from anyq.pools.adapter import PoolUnreachable
from anyq.server import census, explain, misfits, rights, standing
from anyq.server.desk import Desk
from anyq.server.engine import Engine
from anyq.server.recipes import Cookbook
from anyq.server.shipments import Shipment
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.spec import JobSpec, Request
from anyq.units import counted, show_seconds

_STATED = ("cpus", "memory_mib", "disk_mib", "gpus", "nodes", "time_s")
_DEFAULTS = {"cpus": 1, "gpus": 0, "nodes": 1}


def summary(job: Job) -> Json:
    return {
        "id": job.id,
        "name": job.name,
        "owner": job.owner,
        "state": job.state,
        "tasks": job.size,
        "counts": {state: count for state, count in job.counts().items() if count},
        "priority": job.priority,
        "note": job.note or None,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
    }


def request_view(request: Request) -> Json:
    return {**dict.fromkeys(_STATED), **_DEFAULTS, **request}


class Views:
    def __init__(self, engine: Engine, site: Site, desk: Desk) -> None:
        self.engine, self.site, self.desk = engine, site, desk
        self.started_at = time.time()

    def server(self, person: Person) -> Json:
        paths = self.engine.paths
        return {
            "running": True,
            "pid": os.getpid(),
            "host": self.site.host,
            "version": __version__,
            "user": person.user,
            "may_own_jobs": rights.may_own_jobs(self.site.config, person.user),
            "shared": self.engine.is_shared,
            "started_at": self.started_at,
            "config": paths.config if self.site.config_stamp else None,
            "state": paths.state,
            "agents": [
                {"pool": public_name(key[0]), "node": host_name(key[1]), "pid": each.pid}
                for key, each in self.site.agents.connections.items()
            ],
        }

    async def jobs(
        self, states: list[TaskState], finished_limit: int | None, person: Person, of_others: bool
    ) -> list[Json]:
        """With `of_others`, also those that the person oversees."""
        sees_all = not self.engine.is_shared or (of_others and person.is_administrator)
        whose = (None if sees_all else person.user, rights.managed_groups(self.site.config, person) * of_others)

        def listing() -> list[Json]:
            store, wanted = self.engine.store, states or list(TaskState)
            found = store.jobs([each for each in wanted if each not in FINAL_STATES], None, *whose)
            found += store.jobs([each for each in wanted if each in FINAL_STATES], finished_limit, *whose)
            return [summary(job) for _, job in sorted({job.id: job for job in found}.items())]

        return await asyncio.to_thread(listing)

    def status(self, number: int, index: int | None) -> Json:
        """The summary of a job, or of one task. That of a single task has its last attempt."""
        job = self.engine.job(number)
        book = self.engine.cookbook(job)
        view = summary(job) | {"is_array": book.is_array}
        if index is None and job.size > 1:
            return view | {"next_task": book.index_at(0)}
        position = book.span_of(index)[0]
        active = [each for each in self.engine.state.attempts_of.get(number, {}).values() if each.position == position]
        tries = (
            active
            or self.engine.recently_ended(number, position)
            or self.engine.store.attempts_of(number, (position, position + 1), None)
        )
        last = tries[-1] if tries else None
        state = _task_state(job, position, last) if job.size > 1 else job.state
        view["next_task"] = book.index_at(position + 1) if position + 1 < job.size else None
        return view | {"state": state, "counts": {state: 1}, "attempt": last and self._attempt(book, last)}

    async def wait(self, number: int, index: int | None, timeout_s: float, until_change: bool) -> Json:
        deadline = time.monotonic() + timeout_s
        is_live = number in self.engine.state.jobs
        while is_live and not self.engine.stopping.is_set() and (left_s := deadline - time.monotonic()) > 0:
            if index is not None and self.status(number, index)["state"] in FINAL_STATES:
                break
            await self.engine.changed(number, left_s, only_at_end=index is None and not until_change)
            is_live = number in self.engine.state.jobs and not until_change
        view = self.status(number, index)
        if view["state"] in FINAL_STATES and number in self.engine.state.jobs:
            await self.engine.durable()
            return self.status(number, index)
        return view

    async def show(self, number: int, index: int | None, limit: int | None, result: TaskState | None) -> Json:
        engine = self.engine
        if number in engine.state.jobs:
            await engine.durable()
        job = engine.job(number)
        book, view = engine.cookbook(job), self.status(number, index)
        span = book.span_of(index)
        view = {name: value for name, value in view.items() if name not in ("attempt", "next_task")}
        demand = engine.shape(job.parts[job.part_at(span[0])][1]).demand
        view |= {
            "format": book.spec["format"],
            "logs": book.logs,
            "request": request_view(demand.request),
            "requirements": demand.requirements,
            "rank": demand.rank,
            "attributes": demand.attributes,
            "group": demand.group or None,
            "queue": demand.queue,
            "route": demand.route,
            "container": demand.container,
            "credentials": job.credentials,
            "nice": job.nice,
            "preemptible": demand.preemptible,
            "retries": job.retries,
            "throttle": job.throttle,
            "after": [{"job": parent, "until": until} for parent, until in job.after],
            "first_task": _first_task(book, span[0]),
        }
        attempts = await asyncio.to_thread(engine.store.attempts_of, number, span, limit, result)
        return view | {"attempts": await asyncio.to_thread(lambda: [self._attempt(book, each) for each in attempts])}

    def _attempt(self, book: Cookbook, attempt: Attempt) -> Json:
        pool, node = public_name(attempt.pool), attempt.node and host_name(attempt.node)
        recipe, task = book.for_attempt(attempt, self.engine.forwarded_to(attempt))
        command, values = recipes.command_of(recipe, task), recipes.fields(recipe, task, pool, node or "", "")
        has_started = attempt.started_at is not None
        courier = self.site.courier_for(attempt) if has_started and attempt.outcome is None else None
        if attempt.outcome is None:
            state = "suspended" if attempt.suspended_at else "running" if has_started else "assigned"
            state = state if control.is_in_contact(self.engine.state, attempt) else "out of contact"
        return {
            "task": task.number,
            "attempt": attempt.id,
            "state": attempt.outcome or state,
            "result": attempt.result,
            "pool": pool,
            "node": node,
            "nodes": [host_name(name) for name in attempt.holding() if name] or [node] * bool(node),
            "in_pilot": attempt.pool != pool,
            "abroad": list(Shipment(recipe, task, pool, node or "").streams) if courier else [],
            "native_id": attempt.native_id,
            "exit_code": attempt.exit_code,
            "signal": attempt.signal,
            "cpu_s": attempt.cpu_s,
            "peak_memory_mib": attempt.peak_mib,
            "reason": explain.ending(attempt) if attempt.outcome and attempt.result is not TaskState.DONE else None,
            "started_at": attempt.started_at,
            "ended_at": attempt.ended_at,
            **{
                name: recipes.stream_path(command, name, values) if has_started else None
                for name in ("stdout", "stderr")
            },
        }

    async def plan(self, spec: JobSpec, person: Person) -> Json:
        await self.site.refresh()
        shaped = await self.desk.shaped(spec, person)
        first, counters = shaped.shapes[shaped.parts[0][1]], self.engine.state.counters
        job = Job(
            id=counters.job + 1, serial=counters.serial, name=spec["name"], parts=shaped.parts, submitted_at=time.time()
        )
        job.priority, job.nice, job.owner = spec.get("priority", 0), shaped.is_nice, person.user
        pools = await self._pool_prospects(job, first, spec["name"], job.size)
        return {
            "format": spec["format"],
            "name": spec["name"],
            "tasks": job.size,
            "shapes": len(shaped.shapes),
            "throttle": spec.get("throttle"),
            "request": request_view(first.demand.request),
            "requirements": first.demand.requirements,
            "rank": first.demand.rank,
            "attributes": first.demand.attributes,
            "first_task": _first_task(Cookbook(job, spec, self.engine.logs_of(job)), 0),
            "pools": pools,
            "group": first.demand.group or None,
            "expected_run_s": standing.expected_run_s(self.engine.state, first),
            "standing": standing.lines(self.engine.state, job, first),
            "notes": misfits.caveats(self.engine.state, first),
            "queues": first.demand.queues,
            "queue": first.demand.queue,
            "account": first.demand.account,
            "container": first.demand.container,
            "nice": job.nice,
            "route": first.demand.route,
            "edits": shaped.edits,
        }

    async def _pool_prospects(self, job: Job, shape: Shape, name: str | None, count: int) -> list[Json]:
        """With the job's `name`, also the scripts that batch pools would get."""
        clauses, state = await self.desk.explained(shape), self.engine.state
        prospects = []
        for pool in state.public_pools():
            misfit = misfits.misfit(state, shape, pool, clauses)
            mode = explain.mode(state, shape, pool, count)
            is_forwarded = name is not None and mode == "forward"
            prospects.append(
                {
                    "name": pool.name,
                    "fits": misfit is None,
                    "reason": misfit or explain.delay(state, job, shape, pool),
                    "start_in_s": explain.start_in_s(state, job, shape, pool),
                    "mode": None if misfit else mode,
                    "native_script": self.site.native_script(shape, pool.name, name or "") if is_forwarded else None,
                }
            )
        return prospects

    async def why(self, number: int, index: int | None) -> Json:
        await self.site.settled()
        engine = self.engine
        job = engine.job(number)
        book, view = engine.cookbook(job), self.status(number, index)
        span = book.span_of(index)
        shapes = [engine.shape(key) for key, queued in job.queued.items() if ranges.remove(list(queued), *span)]
        attempts = [
            each for each in engine.state.attempts_of.get(number, {}).values() if span[0] <= each.position < span[1]
        ]
        lines = explain.whereabouts(engine.state, attempts)
        if view["state"] not in FINAL_STATES:
            lines += explain.holds(engine.state, job, span, shapes)
        elif view["state"] is TaskState.CANCELLED:
            lines.append(f"It was cancelled{f': {job.note}' if job.note else ''}.")
        failures = (
            await asyncio.to_thread(engine.store.attempts_of, number, span, 1000, TaskState.FAILED)
            if job.failed
            else []
        )
        for cause, count in Counter(map(explain.ending, failures)).most_common(misfits.MAX_LISTED):
            example = next(book.index_at(each.position) for each in failures if explain.ending(each) == cause)
            others = f" and {counted(count - 1, 'other')}" if count > 1 else ""
            lines.append(
                f"Task {number}.{example}{others} failed: {cause}." if book.is_array else f"It failed: {cause}."
            )
        shapes += [engine.shape(each.shape) for each in attempts if each.started_at is None]
        shapes.sort(key=lambda shape: bool(fit.fitting(engine.state, shape).any()))
        pools = await self._pool_prospects(job, shapes[0], None, job.counts()[TaskState.QUEUED]) if shapes else []
        if shapes and misfits.awaits_lease(engine.state, shapes[0]):
            lines, pools = [*lines, f"It waits for room in lease {shapes[0].demand.lease}."], []
        starts = [each["start_in_s"] for each in pools if each["fits"] and each["start_in_s"] is not None]
        if starts and min(starts) >= 1 and tasks.startable(job, shapes[0], 1):
            subject = "Its next task" if job.size > 1 else "It"
            lines.append(f"{subject} is expected to start in about {show_seconds(min(starts))}.")
        if pools and not any(pool["fits"] for pool in pools):
            lines.append("No pool can run it as it is. `anyq edit` changes what it asks for.")
        return {**{key: view[key] for key in ("id", "name", "state", "counts")}, "reasons": lines, "pools": pools}

    async def pools(self) -> list[Json]:
        await self.site.refresh()
        return census.pools(self.engine.state, self.site.door.problem)

    async def nodes(self) -> list[Json]:
        await self.site.refresh()
        return census.nodes(self.engine.state, self.site)

    async def output(self, number: int, index: int, attempt_id: int, stream: str, offset: int) -> bytes:
        """More of what a task has written, read as its owner; nothing if that cannot be had just now."""
        job, attempt = self.engine.job(number), self.engine.state.attempts_of.get(number, {}).get(attempt_id)
        book = self.engine.cookbook(job)
        stored = () if attempt else self.engine.store.attempts_of(number, book.span_of(index), None)
        if (attempt := attempt or next((each for each in stored if each.id == attempt_id), None)) is None:
            raise NotFoundError(f"job {number} has no attempt {attempt_id}")
        view = self._attempt(book, attempt)
        if stream in view["abroad"] and (courier := self.site.courier_for(attempt)):
            with contextlib.suppress(PoolUnreachable, OSError):
                return await courier.tail(attempt, stream, offset)
            return b""
        try:
            return base64.b64decode(await self.site.homes.of(job.owner).call("read", view[stream] or "", offset))
        except (PoolUnreachable, OSError) as error:
            raise AnyqError(f"cannot read its output: {error}") from error


def _task_state(job: Job, position: int, last: Attempt | None) -> TaskState:
    for state, positions in ((TaskState.HELD, job.held), (TaskState.CANCELLED, job.cancelled)):
        if ranges.contains(positions, position):
            return state
    if last is None or any(ranges.contains(each, position) for each in job.queued.values()):
        return TaskState.QUEUED
    if last.suspended_at is not None:
        return TaskState.SUSPENDED
    return last.result or (TaskState.QUEUED if last.started_at is None else TaskState.RUNNING)


def _first_task(book: Cookbook, position: int) -> Json:
    part = book.part_at(position)
    recipe, task = book.recipe(part), book.task(part, position, 0)
    command, values = recipes.command_of(recipe, task), recipes.fields(recipe, task, "POOL", "NODE", "SCRIPT")
    return {
        "index": task.number,
        "argv": [argument.format_map(values) for argument in command["argv"]],
        "cwd": command["cwd"].format_map(values),
        **{name: recipes.stream_path(command, name, values) for name in ("stdout", "stderr")},
    }
