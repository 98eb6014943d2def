"""What `anyq lease` shows."""

import time
from typing import Literal, TypedDict

from anyq.core import fit, leases, quota
from anyq.core.model import QUOTA, Fate, Job, TaskState
from anyq.core.state import Shape, State
from anyq.core.vms import EndAction, Kind
from anyq.server import cloud_views, explain

Phase = Literal["queued", "starting", "running", "saving", "saved", "stopped", "ending", "released", "ended", "failed"]


class Lease(TypedDict):
    """`notice` says why it is about to end. What belongs to the other `type` is null."""

    id: int
    name: str | None
    owner: str
    group: str | None
    pool: str
    type: Literal["vm", "batch"]
    kind: Kind
    state: Phase
    ends_at: float | None
    notice: str | None
    cpus: int
    memory_mib: int | None
    gpus: int
    note: str | None
    native_ids: list[str]
    flavour: str | None
    image: str | None
    address: str | None
    on_end: EndAction | None
    connected_cpus: int | None
    busy_cpus: int | None


def view(state: State, job: Job, shape: Shape) -> Lease:
    request, vm = shape.demand.request, job.pilot.vm if job.pilot else None
    attempts = list(state.attempts_of.get(job.id, {}).values())
    lease = Lease(
        id=-job.id,
        name=vm.name if vm else None,
        owner=job.owner,
        group=job.group or None,
        pool=shape.demand.pools[0],
        type="vm" if vm else "batch",
        kind=leases.kind_of(state, job) if vm else "allocated",
        state=_vm_phase(job) if vm else _batch_phase(job, any(attempt.stop for attempt in attempts)),
        ends_at=leases.ends_at(job) if vm else job.ended_at or (job.started_at and job.started_at + request["time_s"]),
        notice=vm.cause if vm else None,
        cpus=request["cpus"] * job.size,
        memory_mib=request.get("memory_mib", 0) * job.size or None,
        gpus=request.get("gpus", 0) * job.size,
        note=job.note or None,
        native_ids=[each.native_id for each in ([vm] if vm else attempts) if each.native_id],
        flavour=vm.flavour if vm else None,
        image=vm.image if vm else None,
        address=vm.address if vm else None,
        on_end=vm.on_end if vm else None,
        connected_cpus=None,
        busy_cpus=None,
    )
    if vm is None:
        agents = [agent for agent in state.agents.values() if agent.pilot and agent.pilot.job == job.id]
        rows = [agent.node.row for agent in agents if state.nodes.up[agent.node.row]]
        lease["connected_cpus"] = int(state.nodes.total["cpus"][rows].sum())
        lease["busy_cpus"] = int((state.nodes.total["cpus"] - state.nodes.free["cpus"])[rows].sum())
        pending = explain.whereabouts(state, [each for each in attempts if not each.started_at])
        lease["note"] = job.note or " ".join(pending) or None
    elif not (job.active or job.is_finished or vm.is_doomed):
        lease["note"] = "; ".join(filter(None, (job.note, _wait(state, job, shape))))
    return lease


def _wait(state: State, job: Job, shape: Shape) -> str:
    pool = state.pools.get(shape.demand.pools[0])
    if job.on_hold or pool is None:
        return leases.outlook(job)
    if quota.node_of(state, pool) and not fit.fitting(state, shape)[state.pools[pool.name + QUOTA].rows].any():
        return f"pool {pool.name} is now too small for it"
    return cloud_views.obstacle(state, pool, shape, time.time()) or "it is about to start"


def _over(job: Job) -> Phase:
    return "released" if job.pilot and job.pilot.fate in (None, Fate.CANCELLED) else "ended"


def _batch_phase(job: Job, is_going: bool) -> Phase:
    if job.state not in (TaskState.RUNNING, TaskState.QUEUED):
        return _over(job)
    return "ending" if is_going else "running" if job.running else "queued"


def _vm_phase(job: Job) -> Phase:
    vm = job.vm
    if job.is_finished:
        return "failed" if job.pilot and job.pilot.fate is Fate.FAILED else _over(job)
    if vm.is_doomed:
        return "ending"
    if not job.active:
        return vm.rest or "queued"
    return "saving" if vm.is_leaving else "running" if vm.is_up else "starting"
