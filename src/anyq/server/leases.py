"""Allocations that a person holds on purpose. A lease is a job of pilots that stay until their time is up."""

import time

from msgspec.structs import replace

from anyq.agent.recipe import Json
from anyq.core import control, fit, pilots, provision
from anyq.core.model import Demand, Job, Pilot, TaskState
from anyq.errors import InputError, NotFoundError
from anyq.policy import charging
from anyq.server import explain, misfits, rights, validation
from anyq.server.desk import Desk
from anyq.server.signin.person import Person
from anyq.spec import Overrides


class Leases:
    def __init__(self, desk: Desk) -> None:
        self.desk, self.engine, self.site = desk, desk.engine, desk.site

    async def create(self, wishes: Overrides, person: Person) -> Json:
        request = wishes.get("request", {})
        validation.check_request(request)
        if "cpus" not in request or "time_s" not in request:
            raise InputError("say how much and how long, as in `anyq lease create --cpus 1000 --time 24h`")
        names = wishes.get("pools") or list(self.site.drivers)
        if len(names) != 1 or names[0] not in self.site.drivers:
            raise InputError(f"name one batch pool with --pool; there are: {', '.join(self.site.drivers) or 'none'}")
        await self.site.refresh()
        cpus, gpus = request.pop("cpus"), request.pop("gpus", 0)
        for name in ("memory_mib", "disk_mib"):
            if name in request:
                request[name] = -(-request[name] // cpus)
        where = Demand(
            group=wishes.get("group", ""),
            queues=wishes.get("queues", []),
            account=wishes.get("account"),
            requirements=wishes.get("requirements"),
        )
        shape, _ = await self.desk.routed(
            replace(self.desk.whose(where, person), pools=names, request=request, is_pilot=True)
        )
        whole = replace(shape.demand, request={"cpus": cpus, "gpus": gpus})
        charging.charged(self.site.config, whole, whole.group)  # Refuses what its limits would never let start.
        clauses, state = await self.site.assess(shape, explain=True), self.engine.state
        pool, key = state.pools[names[0]], wishes.get("key")
        if not fit.fitting(state, shape).any():
            raise InputError(f"pool {pool.name} cannot give that: {misfits.misfit(state, shape, pool, clauses)}")
        own = [each for each in pool.pilots.values() if each.owner == person.user]
        job = next((each for each in own if key and each.pilot and each.pilot.key == key), None)
        if job is None:
            demand, count = provision.for_lease(state, pool, shape, cpus, gpus)
            with self.engine.changing():
                job = pilots.request(state, pool, demand, count, Pilot(pool=pool.name, key=key), time.time())
        await self.engine.durable()
        return self._view(job)

    def listing(self, person: Person) -> list[Json]:
        jobs = (self.engine.state.jobs.get(job.id, job) for job in self.engine.store.pilots())
        leases = [job for job in jobs if job.pilot and not job.pilot.origin]
        visible = [job for job in leases if rights.oversees(self.site.config, person, job)]
        return sorted(map(self._view, visible), key=lambda view: view["id"])

    async def release(self, number: int, person: Person) -> Json:
        job = self.engine.lease(number)
        if job is None:
            raise NotFoundError(f"there is no lease {number}")
        rights.require(self.site.config, person, job)
        with self.engine.changing() as state:
            control.cancel(state, job, (0, job.size), time.time())
        await self.engine.durable()
        return self._view(job)

    def _view(self, job: Job) -> Json:
        state, demand = self.engine.state, self.engine.shape(job.parts[0][1]).demand
        agents = [agent for agent in state.agents.values() if agent.pilot and agent.pilot.job == job.id]
        rows = [agent.node.row for agent in agents if state.nodes.up[agent.node.row]]
        attempts = list(state.attempts_of.get(job.id, {}).values())
        is_going = any(attempt.stop for attempt in attempts)
        names = {
            TaskState.RUNNING: "ending" if is_going else "running",
            TaskState.QUEUED: "ending" if is_going else "queued",
        }
        return {
            "id": -job.id,
            "owner": job.owner,
            "kind": "allocated",
            "state": names.get(
                job.state, "released" if job.pilot and job.pilot.fate in (None, "cancelled") else "ended"
            ),
            "ends_at": job.ended_at or (job.started_at and job.started_at + demand.request["time_s"]),
            "pool": demand.pools[0],
            "cpus": demand.request["cpus"] * job.size,
            "connected_cpus": int(state.nodes.total["cpus"][rows].sum()),
            "busy_cpus": int((state.nodes.total["cpus"] - state.nodes.free["cpus"])[rows].sum()),
            "native_ids": [attempt.native_id for attempt in attempts if attempt.native_id],
            "note": job.note
            or " ".join(explain.whereabouts(state, [each for each in attempts if not each.started_at]))
            or None,
        }
