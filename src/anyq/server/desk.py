"""Requests that change jobs. Each is answered only after its commit."""

import asyncio
import math
import os
import string
import time
from typing import Literal

import msgspec
import numpy as np

from anyq.agent.recipe import Json
from anyq.config import LocalConfig
from anyq.core import control, fit, inventory
from anyq.core.graph import Graph, Layout
from anyq.core.model import Demand, Job, digest_of
from anyq.core.state import Shape
from anyq.errors import AnyqError, ForbiddenError, InputError, NotFoundError
from anyq.limits import MAX_SHAPES_PER_JOB
from anyq.matching import ads
from anyq.matching.clauses import SCOPES
from anyq.matching.matcher import ExpressionTooCostly
from anyq.matching.messages import Clause
from anyq.policy import charging, routing
from anyq.server import misfits, namesakes, rights, validation
from anyq.server.credentials import EXPIRED, Keeper
from anyq.server.edits import apply_edit
from anyq.server.engine import Engine
from anyq.server.logout import ends_with_login
from anyq.server.recipes import alias, serial_of
from anyq.server.scribe import Scribe
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.spec import Command, Condition, JobSpec, Overrides, Part

Verb = Literal["cancel", "hold", "release", "retry"]

_REQUEST_ATTRIBUTES = {"requestcpus": ("cpus", 1), "requestmemory": ("memory_mib", 1)}
_REQUEST_ATTRIBUTES |= {"requestdisk": ("disk_mib", 1024), "requestgpus": ("gpus", 1)}
_JOB_WIDE: tuple[str, ...] = (
    "pools",
    "queues",
    "account",
    "system",
    "system_reason",
    "software",
    "software_here",
    "native",
)
_JOB_WIDE += ("lease", "growth", "group", "nice", "preemptible", "container")
_OF_SCRIPTS = ("pools", "queues", "account", "group", "nice", "preemptible")
_SETTINGS = ("priority", "nice", "throttle", "retries", "rerunnable")


class Shaped(msgspec.Struct):
    """A job's parts, as the core wants them."""

    parts: list[tuple[int, str]]
    shapes: dict[str, Shape]
    edits: list[str] = []  # What habits and routes did to the first part.

    @property
    def is_nice(self) -> bool:
        return any(shape.demand.nice for shape in self.shapes.values())

    @property
    def first(self) -> Shape:
        return self.shapes[self.parts[0][1]]


class Desk:
    def __init__(self, engine: Engine, site: Site) -> None:
        self.engine, self.site = engine, site
        self.keeper, self.scribe = Keeper(site), Scribe(engine, site.homes)
        self._retrying = asyncio.Lock()
        self._ends_with_login = ends_with_login()

    async def shaped(self, spec: JobSpec, person: Person, is_check: bool = False) -> Shaped:
        """Check a job, and give each of its shapes a verdict. Nothing is kept."""
        validation.check(spec)
        for name in spec.get("pools", ()):
            if name not in self.site.config.pools:
                raise InputError(f"there is no pool {name!r}; the pools are {', '.join(self.site.config.pools)}")
        if "lease" in spec:
            if (lease := self.engine.lease(spec["lease"])) is None:
                raise InputError(f"there is no lease {spec['lease']}")
            rights.require(self.site.config, person, lease, only_owner=True)
        job_wide = {name: value for name, value in spec.items() if name in _JOB_WIDE}
        shaped, by_statement, stop = Shaped([], {}), dict[str, Shape](), 0
        for part in spec["parts"]:
            stated = {
                name: value for name, value in part.items() if name in ("request", "requirements", "rank", "attributes")
            }
            wide = self._for_scripts(job_wide) if part.get("is_script") else {**part.get("own", {}), **job_wide}
            demand = self.whose(Demand(**wide, **stated, **self._reliance(spec, part)), person)  # type: ignore[arg-type]
            demand = charging.for_check(self.site.config, demand) if is_check else demand
            statement = _encoded(demand)
            if statement not in by_statement:
                if len(by_statement) == MAX_SHAPES_PER_JOB:
                    raise InputError(f"its tasks ask for more than {MAX_SHAPES_PER_JOB:,} different things; split it")
                by_statement[statement], edits = await self.routed(demand, statement)
                shaped.edits = shaped.edits if shaped.parts else edits
            shape, stop = by_statement[statement], stop + part["count"]
            shaped.shapes[shape.key] = shape
            if shaped.parts and shaped.parts[-1][1] == shape.key:
                shaped.parts.pop()
            shaped.parts.append((stop, shape.key))
        return shaped

    def _for_scripts(self, job_wide: Json) -> Json:
        """DAGMan runs them where the DAG was submitted, so they may always use this machine."""
        kept = {name: value for name, value in job_wide.items() if name in _OF_SCRIPTS}
        if kept.get("pools"):
            local = [name for name, pool in self.site.config.pools.items() if isinstance(pool, LocalConfig)]
            kept["pools"] = list(dict.fromkeys(kept["pools"] + local))
        return kept

    def whose(self, demand: Demand, person: Person) -> Demand:
        verified = {"organisation": person.organisation, "memberships": list(person.memberships)}
        demand = msgspec.structs.replace(demand, owner=person.user, **verified)
        rights.check_demand(self.site.config, demand)
        return demand

    async def routed(self, demand: Demand, statement: str | None = None) -> tuple[Shape, list[str]]:
        """With what habits and routes have done to it."""
        config = self.site.config
        if not routing.applies(config, demand) or demand.checker:
            return await self.shape(demand, statement), []
        demand = await self._evaluated(demand)
        group = charging.choose_group(config, demand)
        queue = next((each for each in demand.queues if each in config.queues), None)
        routed = await routing.routed(
            config, self.site.matcher, msgspec.structs.replace(demand, group=group, queue=queue)
        )
        validation.check_request(routed.demand.request)
        return await self._assessed(charging.charged(config, routed.demand, group), None), routed.edits

    def _reliance(self, spec: JobSpec, part: Part) -> dict[str, object]:
        """The folder is left out while no pool could care, since each would make a shape of its own."""
        commands = (
            [part["command"] | variant for variant in part.get("variants", ()) or [Command()]]
            if self._has_away_pools()
            else [part["command"]]
        )
        found: dict[str, object] = {"is_staged": all("staging" in command for command in commands)}
        found["must_finish"] = not spec.get("rerunnable", True) and "time_s" not in part.get("request", {})
        if not found["is_staged"] and self._has_away_pools():
            found["folder"] = os.path.commonpath({_fixed_part(command["cwd"]) for command in commands})
        return found

    def _has_away_pools(self) -> bool:
        return any(pool.is_away for pool in self.site.config.pools.values())

    async def shape(self, demand: Demand, statement: str | None = None) -> Shape:
        config = self.site.config
        has_policy = (config.groups or config.users or config.queues) and demand.owner != ads.CHECKER
        if has_policy or demand.group or statement is None:
            demand, statement = await self._evaluated(demand), None
            demand = charging.charged(config, demand, charging.choose_group(config, demand))
        return await self._assessed(demand, statement)

    async def _assessed(self, demand: Demand, statement: str | None) -> Shape:
        """With its `statement`, the demand's expressions have not been looked at yet."""
        shape = self.engine.state.shapes.get(digest_of(statement or _encoded(demand)))
        if shape is None:
            demand = await self._evaluated(demand) if statement else demand
            key = digest_of(_encoded(demand))
            shape = self.engine.state.shapes.get(key) or Shape(key, demand)
        if shape.verdict is None and (demand.requirements or demand.rank or demand.attributes):
            await self.site.settled()  # Without a node to try it on, an expression that is too costly would get in.
        if not inventory.is_current(self.engine.state, shape, time.time()):
            await self.site.assess(shape)
        return shape

    async def _evaluated(self, demand: Demand) -> Demand:
        """Parse the job's expressions, and turn those that are requests into numbers."""
        stated = {"the requirement": demand.requirements, "the rank": demand.rank}
        if written := {name: text for name, text in stated.items() if text is not None} | demand.attributes:
            await self.site.matcher.inspect(written)
        for name in demand.attributes:
            if name.lower() in ("requirements", "rank", "owner", *SCOPES) or name.lower().startswith("anyq"):
                raise InputError(f"the attribute {name} cannot be set this way" + _INSTEAD.get(name.lower(), ""))
        asked = [name for name in demand.attributes if name.lower() in _REQUEST_ATTRIBUTES]
        if not asked:
            return demand
        request = dict(demand.request)
        for name, value in (
            await self.site.matcher.inspect(ads.overlay(ads.job_ad(demand), demand.attributes), asked)
        ).items():
            if value is None:
                raise InputError(f"{name} = {demand.attributes[name]} does not give a number before the job has run")
            resource, scale = _REQUEST_ATTRIBUTES[name.lower()]
            request[resource] = math.ceil(value / scale)
        attributes = {name: text for name, text in demand.attributes.items() if name not in asked}
        demand = msgspec.structs.replace(demand, request=request, attributes=attributes)
        validation.check_request(demand.request)
        return demand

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
            self.engine.batch.add_blob(_encoded(shape.demand))

    async def submit(self, spec: JobSpec, person: Person, is_check: bool = False) -> Json:
        engine = self.engine
        if is_check and len(spec.get("pools", ())) != 1:
            raise InputError("a check is of one pool")
        shaped = await self.shaped(spec, person, is_check)
        key = spec.get("key")
        if key is not None:
            key = spec["key"] = f"{person.user}/" * engine.is_shared + _printable(key)
            if earlier := engine.keys.get(key) or engine.store.job_with_key(key):
                await engine.durable()
                job = engine.job(earlier)
                return await self._receipt(job, False, list(job.queued))
        name = _printable(spec["name"])
        after = self._dependencies(spec, name, person)
        parents = {number: engine.job(number) for number, _ in after}
        for parent in parents.values():
            rights.require(self.site.config, person, parent, only_owner=True)
        settings = {each: value for each, value in spec.items() if each in (*_SETTINGS, "begin_at", "has_log")}
        job = Job(id=0, serial=0, name=name, parts=shaped.parts, submitted_at=time.time(), after=after, **settings)  # type: ignore[arg-type]
        job.owner, job.group = shaped.first.demand.runs_as, shaped.first.demand.group
        job.nice, job.credentials = shaped.is_nice, sorted(set(spec.get("credentials", ())))
        self.keeper.require(job)
        job.on_hold = spec.get("hold", False)
        layout = Layout(spec["graph"], job.size) if "graph" in spec else None
        job.flow = layout.first_flow(job) if layout else None
        with engine.changing() as state:
            self._admit(shaped)
            control.submit(state, job, parents, job.submitted_at, Graph(layout, job) if layout else None)
            engine.keep_spec(job, spec)
            if key is not None:
                engine.keys[key] = job.id
        await engine.durable()
        return await self._receipt(job, True, list(shaped.shapes))

    async def _receipt(self, job: Job, is_new: bool, shapes: list[str]) -> Json:
        await self.scribe.caught_up(job)  # condor_wait wants to find the job in its log.
        return {"id": job.id, "alias": alias(job.serial), "is_new": is_new, **await self._prospects(job, shapes)}

    def _dependencies(self, spec: JobSpec, name: str, person: Person) -> list[tuple[int, Condition]]:
        after: list[tuple[int, Condition]] = []
        for each in spec.get("after", ()):
            job, until = each["job"], each["until"]
            if isinstance(job, str):
                after += [
                    (found, until) for found in namesakes.named(self.engine, self.site.config, person, job, until)
                ]
            else:
                after.append((self._job_number(job), until))
        if spec.get("singleton"):
            earlier = [other for other in self.engine.state.jobs.values() if other.name == name and other.id > 0]
            after += [(other.id, "ended") for other in earlier if rights.owns(self.site.config, person, other)]
        return after

    def _job_number(self, number: int) -> int:
        """A script may pass on the imitated id that it was given."""
        if (serial := serial_of(number, self.engine.state.counters.serial)) is not None:
            return self.engine.store.job_with_serial(serial) or 0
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
        return {"can_run": can_run, "warnings": warnings}

    async def explained(self, shape: Shape) -> list[Clause]:
        """Assess the shape when pools have had a moment to answer, and return the clauses that rule nodes out."""
        await self.site.settled()
        if shape.demand.folder is not None:
            await self.site.assess(shape)
            await self.site.probed(shape.demand.runs_as)
        self.engine.wake()
        return await self.site.assess(shape, explain=True)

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

    async def act(self, verb: Verb, number: int, index: int | None, force: bool, person: Person) -> dict[str, object]:
        engine, config = self.engine, self.site.config
        job = engine.job(number)
        if verb in ("release", "retry") and job.held_by and not rights.is_overseer(config, person, job):
            raise ForbiddenError(f"{job.held_by} has held job {number}; ask a manager or an administrator")
        by = "" if rights.owns(config, person, job) else person.user
        if verb == "retry" and engine.is_shared:
            demand = engine.shape(job.parts[0][1]).demand
            stated = Demand(group=demand.group, checker=demand.checker)
            charging.choose_group(config, self.whose(stated, await rights.owner_now(demand)))
        if verb == "retry":
            async with self._retrying:  # Failed tasks are looked up in the store, and must be taken only once.
                await engine.durable()
                return await self._act(verb, number, index, force, by)
        return await self._act(verb, number, index, force, by)

    async def _act(self, verb: Verb, number: int, index: int | None, force: bool, by: str) -> dict[str, object]:
        """`by` is who asks, if that is not the job's owner."""
        engine = self.engine
        job, now = engine.job(number), time.time()
        span = engine.cookbook(job).span_of(index)
        if verb in ("release", "retry"):
            self.keeper.require(job)
        parents = {each: engine.job(each) for each, _ in job.after}
        failed, retried = engine.store.failures(number, span) if verb == "retry" and job.failed else ([], [])
        for key in job.shapes():
            engine.shape(key)
        with engine.changing() as state:
            if verb == "retry":
                count = (
                    control.resume(state, self._graph(job), span, parents, now)
                    if job.flow
                    else control.retry(state, job, span, failed, parents, now)
                )
                engine.batch.retried += retried if count else []
            else:
                count = {"cancel": control.cancel, "hold": control.hold, "release": control.release}[verb](
                    state, job, span, now
                )
            if verb == "hold" and job.note.endswith(EXPIRED):  # A refresh must not undo this.
                job.note = ""
            if by and verb in ("hold", "cancel") and not (job.is_finished and not count):
                job.note, job.held_by = f"{by} asked for that", by if verb == "hold" else job.held_by
            elif verb == "release" and not job.held:
                job.held_by = ""
            if force:
                given_up = control.give_up(state, job, span, now)
                count += given_up if verb == "retry" else 0
        await engine.durable()
        await self.scribe.caught_up(job)
        return {"id": number, "tasks": count, "state": job.state, "running": job.running, "note": job.note}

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


_INSTEAD = {"requirements": "; use --requires", "rank": "; use --rank", "anyqgroup": "; use --group"}


def _fixed_part(template: str) -> str:
    """The deepest folder that is the same for all tasks."""
    fixed = ""
    for text, field, _, _ in string.Formatter().parse(template):
        fixed += text
        if field is not None:
            return os.path.dirname(fixed)
    return fixed


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "")


def _encoded(demand: Demand) -> str:
    try:
        return demand.text()
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!a} is not valid UTF-8") from error
