"""From what a job states to its shapes: checked, charged to a group, routed and matched."""

import math
import os
import string
import time

import msgspec

from anyq.agent.recipe import Json
from anyq.config import LocalConfig
from anyq.core import inventory
from anyq.core.model import Demand, digest_of
from anyq.core.state import Shape
from anyq.errors import InputError
from anyq.limits import MAX_SHAPES_PER_JOB
from anyq.matching import ads
from anyq.matching.clauses import SCOPES
from anyq.policy import charging, routing
from anyq.server import rights, validation
from anyq.server.engine import Engine
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.spec import Command, JobSpec, Part

_REQUEST_ATTRIBUTES = {"requestcpus": ("cpus", 1), "requestmemory": ("memory_mib", 1)}
_REQUEST_ATTRIBUTES |= {"requestdisk": ("disk_mib", 1024), "requestgpus": ("gpus", 1)}
_JOB_WIDE: tuple[str, ...] = (
    "pools",
    "queues",
    "account",
    "system",
    "system_reason",
    "requeues_itself",
    "software",
    "software_here",
    "native",
)
_JOB_WIDE += ("lease", "growth", "group", "nice", "preemptible", "container")
_OF_SCRIPTS = ("pools", "queues", "account", "group", "nice", "preemptible")
_INSTEAD = {"requirements": "; use --requires", "rank": "; use --rank", "anyqgroup": "; use --group"}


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


class Shaper:
    def __init__(self, engine: Engine, site: Site) -> None:
        self.engine, self.site = engine, site

    async def shaped(self, spec: JobSpec, person: Person, is_check: bool = False) -> Shaped:
        """Check a job, and give each of its shapes a verdict. Nothing is kept."""
        await validation.check_aside(spec)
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
        # One that waits follows the nodes' attributes anyway, so a submission need not wait for that.
        is_good = inventory.is_current if shape.key in self.engine.state.waiting else inventory.is_fresh
        if not is_good(self.engine.state, shape, time.time()):
            await self.site.verdicts.assess(shape)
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


def _fixed_part(template: str) -> str:
    """The deepest folder that is the same for all tasks."""
    fixed = ""
    for text, field, _, _ in string.Formatter().parse(template):
        fixed += text
        if field is not None:
            return os.path.dirname(fixed)
    return fixed


def _encoded(demand: Demand) -> str:
    try:
        return demand.text()
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!a} is not valid UTF-8") from error
