"""Requests that change nothing. Their answers are what `--json` prints."""

import asyncio
import os
import time
from collections import Counter

from anyq import __version__
from anyq.agent.recipe import Json
from anyq.core import fit, ranges, tasks
from anyq.core.model import FINAL_STATES, Attempt, Job, TaskState, host_name, public_name
from anyq.core.state import Shape
from anyq.server import census, dag_views, explain, misfits, redeeming, rights, standing
from anyq.server import job_answers as answers
from anyq.server.desk import Desk
from anyq.server.engine import Engine
from anyq.server.listings import Listings
from anyq.server.recipes import Cookbook
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.server.site_answers import Server
from anyq.server.summaries import attempt_view, discards_output, summary, task_state, understanding
from anyq.spec import JobSpec
from anyq.units import counted, show_seconds


class Views:
    def __init__(self, engine: Engine, site: Site, desk: Desk) -> None:
        self.engine, self.site, self.desk = engine, site, desk
        self.listings = Listings(site)
        self.started_at = time.time()

    async def server(self, person: Person) -> Server:
        paths = self.engine.paths
        standbys = await self.engine.reader.look_up(self.engine.store.standbys)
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
            "store": self.engine.store.backend.name,
            "standbys": standbys,
            "problem": self.engine.disk.message if self.engine.is_disk_full() else None,
            "agents": [
                {"pool": public_name(key[0]), "node": host_name(key[1]), "pid": each.pid}
                for key, each in self.site.agents.connections.items()
            ],
        }

    async def status(self, number: int, index: int | None) -> answers.Status:
        """The summary of a job, or of one task. That of a single task has its last attempt."""
        engine = self.engine
        await engine.fetch([number])
        job = engine.job(number)
        book = engine.cookbook(job)
        position = book.span_of(index)[0]
        is_one_task = index is not None or job.size == 1
        last = self._latest_attempt(number, position) if is_one_task else None
        if is_one_task and last is None:
            with engine.reader.watching() as changes:
                stored = await engine.reader.look_up(engine.store.last_attempts, number, [position])
            meanwhile = [
                attempt
                for attempt in (changes.attempts | engine.state.outbox.attempts).values()
                if (attempt.job, attempt.position) == (number, position) and attempt.outcome
            ]
            last = self._latest_attempt(number, position) or (meanwhile[-1] if meanwhile else stored.get(position))
            job = engine.job(number)
        view: answers.Status = {**summary(job), "is_array": book.is_array, "next_task": book.index_at(0)}  # type: ignore[typeddict-item]
        if not is_one_task:
            return view
        state = task_state(job, position, last) if job.size > 1 else job.state
        view["next_task"] = book.index_at(position + 1) if position + 1 < job.size else None
        view["state"], view["counts"] = state, {state: 1}
        view["attempt"] = attempt_view(self.site, book, last) if last else None
        return view

    def _latest_attempt(self, number: int, position: int) -> Attempt | None:
        """If it is known without asking the store."""
        active = [each for each in self.engine.state.attempts_of.get(number, {}).values() if each.position == position]
        tries = active or self.engine.recently_ended(number, position)
        return tries[-1] if tries else None

    async def wait(self, number: int, index: int | None, timeout_s: float, until_change: bool) -> answers.Status:
        deadline = time.monotonic() + timeout_s
        is_live = number in self.engine.state.jobs
        while is_live and not self.engine.stopping.is_set() and (left_s := deadline - time.monotonic()) > 0:
            if index is not None and (await self.status(number, index))["state"] in FINAL_STATES:
                break
            await self.engine.changed(number, left_s, only_at_end=index is None and not until_change)
            is_live = number in self.engine.state.jobs and not until_change
        view = await self.status(number, index)
        if view["state"] in FINAL_STATES and number in self.engine.state.jobs:
            await self.engine.durable()
            view = await self.status(number, index)
        if view["state"] in FINAL_STATES:
            await self.desk.scribe.caught_up(self.engine.job(number))
        return view

    async def show(self, number: int, index: int | None, limit: int, result: TaskState | None) -> answers.Detail:
        engine = self.engine
        if number in engine.state.jobs:
            await engine.durable()
        job = engine.job(number)
        book, status = engine.cookbook(job), await self.status(number, index)
        position = book.span_of(index)[0]
        demand = engine.shape(job.parts[job.part_at(position)][1]).demand
        view: answers.Detail = {
            **summary(job),
            **understanding(job, book, index, demand),
            "state": status["state"],
            "counts": status["counts"],
            "is_array": book.is_array,
            "logs": book.logs,
            "discards_output": discards_output(book.spec),
            "credentials": list(job.credentials),
            "preemptible": demand.preemptible,
            "retries": job.retries,
            "after": [{"job": parent, "until": until} for parent, until in job.after],
            "attempts": [],
            "next_attempts": None,
        }
        attempts = await self.listings.attempts(number, index, result, limit, None)
        return {**view, "attempts": attempts["items"], "next_attempts": attempts["next"]}

    async def plan(self, spec: JobSpec, person: Person) -> answers.Plan:
        await self.site.refresh()
        shaped = await self.desk.shaped(spec, person)
        first, counters = shaped.shapes[shaped.parts[0][1]], self.engine.state.counters
        job = Job(
            id=counters.job + 1, serial=counters.serial, name=spec["name"], parts=shaped.parts, submitted_at=time.time()
        )
        job.priority, job.nice, job.owner = spec.get("priority", 0), shaped.is_nice, person.user
        job.throttle, job.redeems = spec.get("throttle"), spec.get("redeems")
        if job.redeems is not None:
            redeeming.check(self.engine, job.redeems, shaped)
        pools = await self._pool_prospects(job, first, spec["name"], job.size)
        return {
            **understanding(job, Cookbook(job, spec, self.engine.logs_of(job)), None, first.demand),
            "name": spec["name"],
            "tasks": job.size,
            "shapes": len(shaped.shapes),
            "pools": pools,
            "group": first.demand.group or None,
            "expected_run_s": standing.expected_run_s(self.engine.state, first),
            "standing": standing.lines(self.engine.state, job, first),
            "notes": misfits.caveats(self.engine.state, first),
            "queues": first.demand.queues,
            "account": first.demand.account,
            "edits": shaped.edits,
        }

    async def _pool_prospects(self, job: Job, shape: Shape, name: str | None, count: int) -> list[answers.Prospect]:
        """With the job's `name`, also the scripts that batch pools would get."""
        clauses, state = await self.desk.explained(shape), self.engine.state
        prospects: list[answers.Prospect] = []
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
                    "native_script": self.site.verdicts.native_script(shape, pool.name, name or "")
                    if is_forwarded
                    else None,
                }
            )
        return prospects

    async def why(self, number: int, index: int | None) -> answers.Why:
        await self.site.settled()
        engine = self.engine
        job = engine.job(number)
        book, view = engine.cookbook(job), await self.status(number, index)
        span = book.span_of(index)
        shapes = [engine.shape(key) for key, queued in job.queued.items() if ranges.remove(list(queued), *span)]
        attempts = [
            each for each in engine.state.attempts_of.get(number, {}).values() if span[0] <= each.position < span[1]
        ]
        lines = explain.whereabouts(engine.state, attempts)
        if view["state"] not in FINAL_STATES:
            lines += explain.holds(engine.state, job, span, shapes)
            if engine.is_disk_full():
                lines.append(f"No task starts while {engine.disk.message}.")
        elif view["state"] is TaskState.CANCELLED:
            lines.append(f"It was cancelled{f': {job.note}' if job.note else ''}.")
        failures = (
            await asyncio.to_thread(engine.store.attempts_of, number, span, 1000, TaskState.FAILED)
            if job.failed and not job.flow
            else []
        )
        if job.flow:
            lines += await dag_views.reasons(engine, job, index)
        causes = list(map(explain.ending, failures))
        for cause, count in Counter(causes).most_common(misfits.MAX_LISTED):
            example = book.index_at(failures[causes.index(cause)].position)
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
        return {
            "id": number,
            "name": job.name,
            "state": view["state"],
            "counts": view["counts"],
            "reasons": lines,
            "pools": pools,
        }

    async def pools(self) -> list[Json]:
        await self.site.refresh()
        return census.pools(self.engine.state, self.site.door.problem)
