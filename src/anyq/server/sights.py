"""The web page's own listings: node classes, pilots one by one, and the nodes that are being emptied."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from anyq.agent.recipe import Json
from anyq.config import Config
from anyq.core import forecast
from anyq.core.model import Attempt, host_name, public_name
from anyq.core.state import Agent, Pool, Purpose, State
from anyq.server import census, rights
from anyq.server.signin.person import Person
from anyq.server.site import Site

PAGE_ROWS = 50

Item = TypeVar("Item")


def paged(found: Sequence[Item], start: int, view: Callable[[Item], Json]) -> Json:
    stop = start + PAGE_ROWS
    more = str(stop) if stop < len(found) else None
    return {"items": list(map(view, found[start:stop])), "next": more, "total": len(found)}


def vms_by_flavour(pool: Pool) -> Counter[str]:
    return Counter(job.vm.flavour for job in pool.pilots.values() if job.active)


def classes(state: State, site: Site, pool: Pool, start: int) -> Json:
    """A cloud's are its flavours."""
    vms = vms_by_flavour(pool) if pool.has_flavours else None

    def view(number: int) -> Json:
        kind, rows = pool.classes[number], pool.class_rows[number]
        return census.node_class(state, site, pool, kind, rows) | {"vms": None if vms is None else vms[kind.name]}

    return paged(sorted(range(len(pool.classes)), key=lambda number: pool.classes[number].name), start, view)


def pilots(state: State, config: Config, person: Person, start: int) -> Json:
    """Those that are not over, of the users whom the person oversees."""
    jobs = [
        job for pool in state.pools.values() for job in pool.pilots.values() if rights.oversees(config, person, job)
    ]
    jobs = [job for job in jobs if not (job.is_lease and job.pilot and job.pilot.vm)]  # Those run no agent.
    attempts = [attempt for job in jobs for attempt in state.attempts_of.get(job.id, {}).values()]
    agents: dict[int, list[Agent]] = {}
    for agent in state.agents.values():
        if agent.pilot and state.nodes.up[agent.node.row]:
            agents.setdefault(agent.pilot.id, []).append(agent)
    attempts.sort(key=lambda each: (each.started_at is None, each.id))
    return paged(attempts, start, lambda each: _pilot(state, each, agents.get(each.id, [])))


def _pilot(state: State, attempt: Attempt, agents: list[Agent]) -> Json:
    job, request = state.jobs[attempt.job], state.shapes[attempt.shape].demand.request
    forward, table = state.pools[attempt.pool].forwards.get(attempt.id), state.nodes
    rows, vm = [agent.node.row for agent in agents], job.pilot and job.pilot.vm
    connected, free = (int(column["cpus"][rows].sum()) for column in (table.total, table.free))
    if attempt.stop or any(agent.is_draining or agent.yields_to for agent in agents):
        condition = "leaving"
    elif agents:
        condition = "working" if free < connected else "idle"
    else:
        condition = "connecting" if attempt.started_at else "pending"
    return {
        "attempt": attempt.id,
        "pool": public_name(attempt.pool),
        "native_id": vm.native_id if vm else attempt.native_id,
        "owner": job.owner,
        "lease": -job.id if job.is_lease else None,
        "state": condition,
        "nodes": [host_name(agent.node.name) for agent in agents] or [attempt.node] * bool(attempt.node and not vm),
        "cpus": connected or request.get("cpus", 1),
        "busy_cpus": connected - free,
        "asked_at": attempt.assigned_at,
        "started_at": attempt.started_at,
        "ends_at": attempt.started_at and request.get("time_s") and attempt.started_at + request["time_s"],
        "note": forward.native.reason if forward and forward.native and not attempt.started_at else "",
    }


def clearings(state: State, start: int) -> Json:
    """The nodes on which room is being gathered for a job, by waiting or by preemption."""
    rows = sorted(row for row in state.reserved if not state.pools[state.nodes[row].pool].is_quota)

    def view(row: int) -> Json:
        node, held = state.nodes[row], state.reserved[row][0]
        agent = state.agents.get((node.pool, node.name))
        return {
            "node": host_name(node.name),
            "pool": public_name(node.pool),
            "job": held.job.id if held.job and held.job.id > 0 else None,
            "preempts": held.purpose is Purpose.PLEDGE,
            "cpus": state.nodes.total["cpus"].item(row),
            "free_cpus": max(0, state.nodes.free["cpus"].item(row)),
            "running": sum(attempt is not None for attempt, _ in forecast.occupants(agent)) if agent else 0,
            "ready_at": held.at if held.at < math.inf else None,
        }

    return paged(rows, start, view)
