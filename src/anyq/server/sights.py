"""Listings that only the web page has: pilots one by one, and the nodes that are being emptied."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from anyq.agent.recipe import Json
from anyq.config import Config
from anyq.core import forecast
from anyq.core.model import Attempt, host_name, public_name
from anyq.core.state import Agent, Purpose, State
from anyq.server import rights
from anyq.server.signin.person import Person

PAGE_ROWS = 50

Item = TypeVar("Item")


def paged(found: Sequence[Item], start: int, view: Callable[[Item], Json]) -> Json:
    stop = start + PAGE_ROWS
    more = str(stop) if stop < len(found) else None
    return {"items": list(map(view, found[start:stop])), "next": more, "total": len(found)}


def pilots(state: State, config: Config, person: Person, start: int) -> Json:
    """Those that are not over, of the users whom the person oversees."""
    jobs = [
        job for pool in state.pools.values() for job in pool.pilots.values() if rights.oversees(config, person, job)
    ]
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
    rows = [agent.node.row for agent in agents]
    connected, free = (int(column["cpus"][rows].sum()) for column in (table.total, table.free))
    if attempt.stop or any(agent.is_draining or agent.yields_to for agent in agents):
        condition = "leaving"
    elif agents:
        condition = "working" if free < connected else "idle"
    else:
        condition = "connecting" if attempt.started_at else "pending"
    return {
        "attempt": attempt.id,
        "pool": attempt.pool,
        "native_id": attempt.native_id,
        "owner": job.owner,
        "lease": -job.id if job.pilot and not job.pilot.origin else None,
        "state": condition,
        "nodes": [host_name(agent.node.name) for agent in agents] or [attempt.node] * bool(attempt.node),
        "cpus": connected or request.get("cpus", 1),
        "busy_cpus": connected - free,
        "asked_at": attempt.assigned_at,
        "started_at": attempt.started_at,
        "ends_at": attempt.started_at and request.get("time_s") and attempt.started_at + request["time_s"],
        "note": forward.reason if forward and not attempt.started_at else "",
    }


def clearings(state: State, start: int) -> Json:
    """The nodes on which room is being gathered for a job, by waiting or by preemption."""
    rows = sorted(state.reserved)

    def view(row: int) -> Json:
        node, held = state.nodes[row], state.reserved[row][0]
        agent = state.agents.get((node.pool, node.name))
        return {
            "node": host_name(node.name),
            "pool": public_name(node.pool),
            "job": held.job and held.job.id,
            "preempts": held.purpose is Purpose.PLEDGE,
            "cpus": state.nodes.total["cpus"].item(row),
            "free_cpus": max(0, state.nodes.free["cpus"].item(row)),
            "running": sum(attempt is not None for attempt, _ in forecast.occupants(agent)) if agent else 0,
            "ready_at": held.at if held.at < math.inf else None,
        }

    return paged(rows, start, view)
