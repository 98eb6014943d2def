"""Requests that change jobs. Each is answered only after its commit."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from anyq.agent.recipe import Json
from anyq.core import control, fit, ranges
from anyq.core.graph import Graph, Layout
from anyq.core.model import Attempt, Job, TaskState
from anyq.core.state import Shape, State
from anyq.errors import AnyqError, ForbiddenError, InputError, NotFoundError
from anyq.matching.matcher import ExpressionTooCostly
from anyq.matching.messages import Clause
from anyq.server import misfits, namesakes, redeeming, repeats, rights, storage_limit, validation
from anyq.server.credentials import EXPIRED, Keeper
from anyq.server.edits import apply_edit
from anyq.server.eligibility import BY_CONFIGURATION
from anyq.server.engine import Engine
from anyq.server.logout import ends_with_login
from anyq.server.recipes import alias, serial_of
from anyq.server.scribe import Scribe
from anyq.server.shaping import Shaped, Shaper
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.spec import Condition, JobSpec, Overrides
from anyq.store import sizes

Verb = Literal["cancel", "hold", "release", "retry"]
Tasks = int | ranges.Ranges | None  # One index, some positions, or all.

_CONTROLS = {"cancel": control.cancel, "hold": control.hold, "release": control.release}
_SETTINGS = ("priority", "nice", "throttle", "retries", "rerunnable", "redeems")


class Desk(Shaper):
    def __init__(self, engine: Engine, site: Site) -> None:
        super().__init__(engine, site)
        self.keeper, self.scribe = Keeper(site), Scribe(engine, site.homes)
        self._retrying = WeakValueDictionary[int, asyncio.Lock]()  # By job.
        self._ends_with_login = ends_with_login()

    def _admit(self, shaped: Shaped) -> None:
        """Make the shapes the state's own, which may have been loaded afresh since they were made."""
        shapes = self.engine.state.shapes
        for key, shape in shaped.shapes.items():
            if key not in shapes:
                shapes[key] = (
                    shape
                    if shape.verdict and shape.verdict.table is self.engine.state.nodes
                    else Shape(key, shape.demand)
                )
            self.engine.batch.add_blob(shape.demand.text())

    async def submit(self, spec: JobSpec, person: Person, is_check: bool = False) -> Json:
        engine = self.engine
        if is_check and len(spec.get("pools", ())) != 1:
            raise InputError("a check is of one pool")
        shaped = await self.shaped(spec, person, is_check)
        secrets = await self._prepare(spec, shaped, person)
        with self.site.secret_keeper.reserving(secrets):
            after = await self._dependencies(spec, person)
            earlier = await self._earlier(spec)
        if earlier:
            await engine.durable()
            job = engine.job(earlier)
            return await self._receipt(job, False, list(job.queued))
        job, parents = self._drafted(spec, shaped, person, secrets, after)
        layout = Layout(spec["graph"], job.size) if "graph" in spec else None
        job.flow = layout.first_flow(job) if layout else None
        with self._entering(job) as state:
            self._admit(shaped)
            control.submit(state, job, parents, job.submitted_at, Graph(layout, job) if layout else None)
            engine.keep_spec(job, spec)
            if "key" in spec:
                engine.keys[spec["key"]] = job.id
        await engine.durable()
        return await self._receipt(job, True, list(shaped.shapes))

    async def submit_each(self, spec: JobSpec, commands: list[list[str]], person: Person) -> Json:
        """A job like `spec` for each command, all or none, with consecutive ids. The receipt is the first's."""
        engine = self.engine
        validation.check_commands(spec, commands)
        shaped = await self.shaped(spec, person)
        secrets = await self._prepare(spec, shaped, person, commands)
        with self.site.secret_keeper.reserving(secrets):
            after = await self._dependencies(spec, person)
            earlier = await self._earlier(spec)
        if earlier:
            await engine.durable()
            return await self._receipt(engine.job(earlier), False, list(engine.job(earlier).queued))
        first, parents = self._drafted(spec, shaped, person, secrets, after)
        jobs = [first, *(_twin(first) for _ in commands[1:])]
        with self._entering(first) as state:
            self._admit(shaped)
            for job in jobs:
                control.submit(state, job, parents, job.submitted_at)
            specs = [_running(spec, argv) for argv in commands]
            if "key" in spec:
                specs[0]["key"], engine.keys[spec["key"]] = spec["key"], first.id
            for job, own in zip(jobs, specs, strict=True):
                engine.keep_spec(job, own)
        await engine.durable()
        return await self._receipt(first, True, list(shaped.shapes))

    def _entering(self, job: Job) -> AbstractContextManager[State]:
        """A pass that is under way can bear a new job, unless that redeems a hold."""
        return self.engine.adding() if job.redeems is None else self.engine.changing()

    async def _prepare(
        self, spec: JobSpec, shaped: Shaped, person: Person, commands: list[list[str]] | None = None
    ) -> str:
        """Put the spec in the form that is stored, if its owner has room. Return the id of its set of secrets."""
        if "key" in spec:
            spec["key"] = _printable(spec["key"])
        if self.engine.is_shared:
            if "key" in spec:
                spec["key"] = f"{person.user}/{spec['key']}"
            if not await self._earlier(spec):
                needed_bytes = storage_limit.bytes_of(spec, shaped.shapes.values(), commands)
                await self.site.storage.charge(person.user, needed_bytes)
        return await self.site.secret_keeper.take_from(spec, person.user)

    async def _earlier(self, spec: JobSpec) -> int | None:
        """The job that has the spec's key."""
        if "key" not in spec:
            return None
        return await self.engine.job_with_key(spec["key"])

    def _drafted(
        self, spec: JobSpec, shaped: Shaped, person: Person, secrets: str, after: list[tuple[int, Condition]]
    ) -> tuple[Job, dict[int, Job]]:
        """A job that has no number yet, and those that it depends on."""
        name = _printable(spec["name"])
        if spec.get("singleton"):
            earlier = [other for other in self.engine.state.jobs.values() if other.name == name and other.id > 0]
            after = after + [(other.id, "ended") for other in earlier if rights.owns(self.site.config, person, other)]
        parents = {number: self.engine.job(number) for number, _ in after}
        for parent in parents.values():
            rights.require(self.site.config, person, parent, only_owner=True)
        settings = {each: value for each, value in spec.items() if each in (*_SETTINGS, "begin_at", "has_log")}
        job = Job(id=0, serial=0, name=name, parts=shaped.parts, submitted_at=time.time(), **settings)  # type: ignore[arg-type]
        job.owner, job.group = shaped.first.demand.runs_as, shaped.first.demand.group
        job.nice, job.after = shaped.is_nice, tuple(after)
        job.credentials = tuple(sorted(set(spec.get("credentials", ()))))
        job.secrets = secrets
        self.keeper.require(job)
        job.on_hold = spec.get("hold", False)
        if job.redeems is not None:
            redeeming.check(self.engine, job.redeems, shaped)
        return job, parents

    async def _receipt(self, job: Job, is_new: bool, shapes: list[str]) -> Json:
        await self.scribe.caught_up(job)  # condor_wait wants to find the job in its log.
        return {"id": job.id, "alias": alias(job.serial), "is_new": is_new, **await self._prospects(job, shapes)}

    async def _dependencies(self, spec: JobSpec, person: Person) -> list[tuple[int, Condition]]:
        after: list[tuple[int, Condition]] = []
        if not spec.get("after") or await self._earlier(spec):
            return after
        for each in spec["after"]:
            job, until = each["job"], each["until"]
            if isinstance(job, str):
                numbers = await namesakes.find(self.engine, self.site.config, person, job, until)
            else:
                numbers = [await self._job_number(job)]
            after += [(number, until) for number in numbers]
        await self.engine.fetch([number for number, _ in after])
        return after

    async def _job_number(self, number: int) -> int:
        """A script may pass on the imitated id that it was given."""
        if (serial := serial_of(number, self.engine.state.counters.serial)) is not None:
            job = await self.engine.reader.look_up(self.engine.store.job_with_serial, serial)
            return job.id if job else 0
        await self.engine.fetch([number])
        try:
            return self.engine.job(number).id
        except NotFoundError as error:
            raise InputError(f"it depends on job {number}, and there is no such job in anyq") from error

    async def _prospects(self, job: Job, keys: list[str]) -> Json:
        """Whether any pool can ever run the job, and what its owner should hear at once."""
        warnings, can_run = self._warnings(job), True
        for key in keys:
            if fit.fitting(self.engine.state, self.engine.shape(key)).any():
                continue
            shape = self.engine.shape(key)
            try:
                clauses, state = await self.explained(shape), self.engine.state
            except ExpressionTooCostly as error:  # The job is stored, so this must not read as a refusal.
                return {"can_run": False, "warnings": [*warnings, f"job {job.id} cannot be matched: {error}"]}
            if not np.any(fit.fitting(state, shape)) and not misfits.awaits_lease(state, shape):
                pools = state.public_pools()
                can_run = any(misfits.may_yet_fit(shape, pool) for pool in pools)
                what = f"job {job.id}" if len(keys) == 1 else f"some tasks of job {job.id}"
                reasons = "".join(f"\n  {pool.name}: {misfits.misfit(state, shape, pool, clauses)}" for pool in pools)
                warnings.append(f"no pool can run {what}{' at present' if can_run else ''}:{reasons}")
                break
        warnings += misfits.caveats(self.engine.state, self.engine.shape(keys[0])) if keys else []
        if can_run:
            warnings += self.site.secret_keeper.warnings(job, keys)
        return {"can_run": can_run, "warnings": warnings}

    async def explained(self, shape: Shape) -> list[Clause]:
        """Assess the shape when pools have had a moment to answer, and return the clauses that rule nodes out."""
        await self.site.settled()
        if shape.demand.folder is not None:
            await self.site.verdicts.assess(shape)
            await self.site.probed(shape.demand.runs_as)
        self.engine.wake()
        return await self.site.verdicts.assess(shape, explain=True)

    def _warnings(self, job: Job) -> list[str]:
        warnings, stated = [], self.site.config.server.logout_ends_processes
        if job.cancelled and job.note:
            warnings.append(f"job {job.id} is cancelled: {job.note}")
        if self.engine.is_shared:  # The rest is for whoever runs the server.
            return warnings
        if self.site.config_has_changed():
            warnings.append(f"{self.engine.paths.config} has changed; `anyq server reload` puts it in force")
        if (self._ends_with_login if stated is None else stated) and not os.path.exists(self.engine.paths.residence):
            pool = next((name for name, each in self.site.drivers.items() if not each.config.is_away), None)
            remedy = f"`anyq server start --in-pool {pool}`" if pool else "`loginctl enable-linger`, with a new login,"
            warnings.append(
                f"logging out ends the server, and waiting work stalls until your next command; {remedy} avoids that"
            )
        return warnings

    async def act(
        self,
        verb: Verb,
        number: int,
        tasks: Tasks,
        force: bool,
        person: Person,
        action: str | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> dict[str, object]:
        """With the same `action`, which is from `repeats.action_id`, it is done only once.

        `environment` is the caller's. A retry or release takes from it the secret variables that are no longer kept.
        """
        engine, config = self.engine, self.site.config
        job = engine.job(number)
        by = "" if rights.owns(config, person, job) else person.user
        if verb in ("cancel", "hold"):
            return await self._act(verb, number, tasks, force, by, action)
        may_set_variables = not by and "create" in person.scopes  # They can change what the job runs.
        lock = self._retrying.setdefault(number, asyncio.Lock())
        async with lock:  # Failed tasks are looked up in the store, and must be taken only once.
            await self._check_rerun(verb, job, tasks, person)
            for parent, _ in job.after:  # One that is retried with it goes first, or it would be cancelled again.
                if parents_lock := self._retrying.get(parent):
                    async with parents_lock:
                        pass
            if verb == "retry":
                await engine.durable()
            job = engine.job(number)
            secrets = ""
            if _may_run_again(verb, job):
                secrets = await self.site.secret_keeper.for_rerun(job, environment or {}, may_set_variables)
            with self.site.secret_keeper.reserving(secrets):
                return await self._act(verb, number, tasks, force, by, action, secrets)

    async def _check_rerun(self, verb: Verb, job: Job, tasks: Tasks, person: Person) -> None:
        config = self.site.config
        await rights.require_eligible(config, self.engine.shape(job.parts[0][1]).demand)
        if job.held_by not in ("", BY_CONFIGURATION) and not rights.is_overseer(config, person, job):
            raise ForbiddenError(f"{job.held_by} has held job {job.id}; ask a manager or an administrator")
        if verb == "retry":
            count = job.failed + ranges.size(job.cancelled) if tasks is None else 1
            await self.site.storage.charge(job.owner, count * sizes.ATTEMPT_BYTES)
        elif job.failures:
            await self.site.storage.charge(job.owner, 0)

    async def _act(
        self,
        verb: Verb,
        number: int,
        tasks: Tasks,
        force: bool,
        by: str,
        action: str | None,
        secrets: str = "",
    ) -> dict[str, object]:
        """`by` is who asks, if that is not the job's owner. `secrets` is the id of the set that the job is to use."""
        engine = self.engine
        job = engine.job(number)
        tasks = [0, job.size] if tasks is None else tasks
        spans = list(ranges.spans(tasks)) if isinstance(tasks, list) else [engine.cookbook(job).span_of(tasks)]
        failures: list[list[Attempt]] = [[] for _ in spans]
        if verb == "retry" and job.failed:
            failures = await engine.failed_attempts(number, spans)
            job = engine.job(number)
        now = time.time()
        if verb in ("release", "retry"):
            self.keeper.require(job)
        parents = {each: engine.job(each) for each, _ in job.after}
        for key in job.shapes():
            engine.shape(key)
        if (count := repeats.tasks_touched(job, action)) is not None:
            return await self._acted(job, count)
        with engine.changing() as state:
            count = 0
            if secrets and secrets != job.secrets:
                job.secrets = secrets
                job.revision += 1  # Agents remember a recipe by this.
            for span, failed in zip(spans, failures, strict=True):
                if verb != "retry":
                    touched = _CONTROLS[verb](state, job, span, now)
                elif job.flow:
                    touched = control.resume(state, self._graph(job), span, parents, now)
                else:
                    touched = control.retry(
                        state, job, span, ranges.of(attempt.position for attempt in failed), parents, now
                    )
                if touched:
                    engine.batch.retried += [(TaskState.QUEUED, attempt.id) for attempt in failed]
                count += touched
            if verb == "hold" and job.note.endswith(EXPIRED):  # A refresh must not undo this.
                job.note = ""
            if verb == "hold" and job.held_by == BY_CONFIGURATION:  # Nor must a change to the configuration.
                job.held_by = ""
            if by and verb in ("hold", "cancel") and not (job.is_finished and not count):
                job.note, job.held_by = f"{by} asked for that", by if verb == "hold" else job.held_by
            elif verb == "release" and not job.held:
                job.held_by = ""
            for span in spans if force else ():
                given_up = control.give_up(state, job, span, now)
                count += given_up if verb == "retry" else 0
            if count:
                repeats.record(state, job, action, count)
        return await self._acted(job, count)

    async def _acted(self, job: Job, count: int) -> dict[str, object]:
        await self.engine.durable()
        await self.scribe.caught_up(job)
        return {"id": job.id, "tasks": count, "state": job.state, "running": job.running, "note": job.note}

    def _graph(self, job: Job) -> Graph:
        """The core has let go of a finished DAG's."""
        return self.engine.state.graphs.get(job.id) or self.engine.cookbook(job).graph(job)

    async def edit(self, number: int, changes: Overrides, person: Person) -> dict[str, object]:
        engine = self.engine
        before = engine.job(number)
        revision = before.revision
        if before.state == "done":
            raise AnyqError(f"job {number} is done, so there is nothing to edit")
        if not rights.owns(self.site.config, person, before) and (theirs := changes.keys() - rights.EDITABLE_BY_OTHERS):
            raise ForbiddenError(f"only its owner may edit the {min(theirs)} of job {number}")
        spec, first = apply_edit(engine.cookbook(before).spec, changes), engine.shape(before.parts[0][1]).demand
        if changes.keys() & {"container", "attributes"} and "create" not in person.scopes:
            raise ForbiddenError("that can change what the job runs, so your token needs the scope 'create'")
        if engine.is_shared and (person.user != before.owner or "group" not in changes):
            person = await rights.owner_now(first)
        shaped = await self.shaped(spec, person)
        await self.site.storage.charge_edit(before.owner, storage_limit.bytes_of_shapes(shaped.shapes.values()))
        job = engine.job(number)
        if job.revision != revision:
            raise AnyqError(f"job {number} was edited meanwhile; try again")
        with engine.changing() as state:
            self._admit(shaped)
            job.name = _printable(spec["name"])
            for name, value in spec.items():
                if name in _SETTINGS:
                    setattr(job, name, value)
            job.nice, job.group = shaped.is_nice, shaped.first.demand.group
            if job.flow:
                state.graphs[job.id] = self._graph(job)
            control.edit(state, job, shaped.parts, time.time())
            engine.keep_spec(job, spec)
        await engine.durable()
        return {"id": number, "running": job.running, **await self._prospects(job, list(shaped.shapes))}


def turn_of(verb: str, job: int) -> int:
    """Among many. The newest are stopped first, or they would take the others' room."""
    return -job if verb in ("cancel", "hold") else job


def _may_run_again(verb: Verb, job: Job) -> bool:
    if verb == "release":
        return not job.is_finished
    return job.state is not TaskState.DONE or job.failed > 0  # A DAG's final node may have made it a success.


def _twin(job: Job) -> Job:
    """Of one that has not been submitted. What is only ever replaced, and not changed, they share."""
    return replace(job, queued={}, held=[], cancelled=[])


def _running(spec: JobSpec, argv: list[str]) -> JobSpec:
    """With another command, and no key."""
    (part,) = spec["parts"]
    own: JobSpec = {**spec, "parts": [{**part, "command": {**part["command"], "argv": argv}}]}
    own.pop("key", None)
    return own


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "")
