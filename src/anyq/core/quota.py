"""A cloud's capacity. It is one node, and each VM is a task on it: so VMs queue, borrow and are evicted as tasks are.

The core is that node's agent. A VM's attempt lasts from before it is asked for until it is seen to hold nothing.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from anyq.core import attempts, inventory, lanes, money, pilots, reservations, tasks, usage
from anyq.core.accounts import RESOURCES
from anyq.core.model import QUOTA, Attempt, Demand, End, Job, Outcome, Pilot, Stop, TaskState
from anyq.core.state import Agent, Pool, Purpose, Shape, State
from anyq.core.vms import News, Sighting, Track
from anyq.nodes import Amounts, NodeClass
from anyq.spec import Request

INSTANCES = "instances"
MAX_UNTOLD = 20


def described(state: State, pool: Pool, flavours: list[NodeClass], now: float) -> None:
    inventory.set_classes(state, pool, flavours)
    terms, own = pool.cloud, state.pools[pool.name + QUOTA]
    if not flavours:
        return
    sizes = [kind.capacity for kind in flavours]
    cpus = max(1, min(terms.cpus or math.inf, terms.max_instances * max(each["cpus"] for each in sizes)))
    # What the configuration does not limit must never be what runs out.
    capacity = {name: math.ceil(cpus * max(each[name] / each["cpus"] for each in sizes)) for name in RESOURCES[:3]}
    capacity |= {INSTANCES: terms.max_instances} | ({"memory_mib": terms.memory_mib} if terms.memory_mib else {})
    kind = NodeClass(name=pool.name, capacity=capacity, ad={"Requirements": "true"}, nodes={pool.name: {}})
    if own.classes != [kind]:
        running = [(each.id, each.assigned_at) for each in state.attempts.values() if each.pool == own.name]
        lanes.connected(state, own.name, kind, lanes.Holdings(booted_at=0, running=running), now)
        pool.outside = {}
    for job in [each for each in pool.pilots.values() if each.vm.untold]:  # A crash came before it was told.
        touch(state, job)


def node_of(state: State, pool: Pool) -> Agent | None:
    return state.agents.get((pool.name + QUOTA, pool.name))


def set_outside(state: State, pool: Pool, others: list[Sighting], now: float) -> None:
    """Count the VMs that hold cores and have no attempt. Only a stated capacity is shared with those not ours."""
    terms, agent = pool.cloud, node_of(state, pool)
    foreign = [_amounts(each) for each in others if each.is_foreign]
    is_charged = foreign and (terms.group or terms.cpus or terms.memory_mib)
    usage.found_running(
        state, state.pools[pool.name + QUOTA], {(terms.group or "", ""): foreign} if is_charged else {}, now
    )
    pool.foreign_instances = len(foreign)
    ours = [each for each in others if each.job is not None]
    outside = {
        "cpus": sum(each.cpus for each in (others if terms.cpus else ours)),
        "memory_mib": sum(each.memory_mib for each in (others if terms.memory_mib else ours)),
        INSTANCES: len(ours),
    }
    if agent and outside != pool.outside:
        state.nodes.charge([agent.node.row], pool.outside, -1)
        state.nodes.charge([agent.node.row], outside, 1)
        if any(amount > pool.outside.get(name, 0) for name, amount in outside.items()):
            _withdraw_pledges(state, agent, now)
        pool.outside = outside


def _amounts(found: Sighting) -> Amounts:
    return {"cpus": found.cpus, "memory_mib": found.memory_mib, "gpus": found.gpus}


def _withdraw_pledges(state: State, agent: Agent, now: float) -> None:
    """The room that they count on is not coming, so the next pass must look for other victims."""
    for pledge in [each for each in state.reserved.get(agent.node.row, ()) if each.purpose is Purpose.PLEDGE]:
        reservations.release(state, pledge, now)


def need_of(flavour: NodeClass) -> Amounts:
    return {name: amount for name in RESOURCES[:3] if (amount := flavour.capacity[name])} | {INSTANCES: 1}


def demand_for(whose: Demand, pool: Pool, flavour: NodeClass, life_s: float | None = None) -> Demand:
    """The flavour has been matched already, so no expression is left."""
    size = flavour.capacity
    request = Request(cpus=size["cpus"], memory_mib=size["memory_mib"], gpus=size["gpus"], resources={INSTANCES: 1})
    if life_s is not None:
        request["time_s"] = int(life_s)
    bare = replace(whose, requirements=None, rank=None, attributes={}, queues=[], is_staged=True)
    return replace(bare, pools=[pool.name], request=request, flavour=flavour.name)


def request(state: State, pool: Pool, demand: Demand, pilot: Pilot, now: float) -> Job:
    state.clouds_at = 0
    return pilots.request(state, pool, demand, 1, pilot, now)


def machines(state: State, pool: Pool) -> Iterator[tuple[Job, Attempt | None]]:
    for job in [each for each in pool.pilots.values() if not each.is_finished]:
        yield job, attempt_of(state, job)


def attempt_of(state: State, job: Job) -> Attempt | None:
    return next(iter(state.attempts_of[job.id].values())) if job.active else None


def track_of(pool: Pool, job: int, now: float) -> Track:
    return pool.tracks.get(job) or pool.tracks.setdefault(job, Track(now))


def touch(state: State, job: Job) -> None:
    """Its record has changed, and its cloud may have something to do."""
    state.outbox.jobs[job.id] = job
    if job.pilot:
        state.outbox.clouds.add(job.pilot.pool)


def tell(state: State, job: Job, event: str, text: str, now: float) -> None:
    if job.pilot and not job.pilot.origin and state.books.terms.leases.has_hook:
        job.vm.untold = [*job.vm.untold[-MAX_UNTOLD:], News(event, now, text, job.vm.due_at)]
    touch(state, job)


def placed(state: State, job: Job, attempt: Attempt, now: float) -> None:
    pool, vm = state.pools[attempt.pool.removesuffix(QUOTA)], job.vm
    tasks.start(state, attempt, now)
    vm.price, vm.funded_until = money.price(pool, vm.flavour), now + money.deposit_s(state, state.shapes[attempt.shape])
    track_of(pool, job.id, now).heard_at = now
    job.note, state.clouds_at = "", 0
    touch(state, job)


def reshape(state: State, attempt: Attempt, shape: Shape, now: float) -> None:
    """Move it to another lane, as a VM that nobody is evicting."""
    agent = state.agents[attempt.pool, attempt.node or ""]
    _vacate(state, attempt, now)
    attempt.shape = shape.key
    attempts.lift_stop(attempt, Stop.EVICT)
    lane = lanes.lane_of(state, agent, shape, now)
    lane.attempts[attempt.id] = state.outbox.attempts[attempt.id] = attempt
    lanes.open_slots(state, lane, 1, now)


def _vacate(state: State, attempt: Attempt, now: float) -> None:
    lanes.abandon(state, attempt, now)
    if (key := (attempt.pool, attempt.node or "")) in state.agents:
        lanes.reported(state, key, lanes.Report(closed={attempt.shape: 1}), now)
        state.vacated.pop(state.agents[key], None)


def evict(state: State, attempt: Attempt, reason: str, now: float) -> None:
    lanes.preempt(state, attempt, Stop.EVICT, reason, now)


def close(state: State, pool: Pool, job: Job, attempt: Attempt, now: float) -> None:
    """The VM holds nothing now. Its task is queued again, or held if the job is."""
    vm = job.vm
    _vacate(state, attempt, now)
    if vm.asked_at is not None:
        money.spend(state, pool, vm, attempt, now)
    tasks.finish(state, attempt, End(attempt.id, Outcome.EXITED, detail=attempt.detail), now)
    job.failed, attempt.result = 0, TaskState.HELD if job.on_hold else TaskState.QUEUED
    tasks.put(job, attempt.result, [0, 1])
    ledger, core_s = state.ledger(pool), attempt.ran_s(now) * state.shapes[attempt.shape].load[0]
    ledger.core_s += core_s
    ledger.pilot_core_s += core_s if job.pilot and job.pilot.origin else 0
    vm.ran_s += attempt.ran_s(now)
    vm.is_up = vm.is_leaving = False
    vm.address = vm.due_at = vm.cause = vm.term_ends_at = None
    state.clouds_at = 0
    tasks.changed(state, job, now)


def owners_waiting(state: State, pool: Pool, borrower: Demand, now: float) -> tuple[int, int]:
    """How many VMs wait inside allocations that are not the borrower's, and for how many no room is being made."""
    theirs, waiting, unserved = state.books.payer(borrower).path, 0, 0
    for shape in [each for each in state.waiting.values() if each.demand.flavour and each.demand.pools == [pool.name]]:
        payer = state.books.payer(shape.demand)
        own = [each for each in payer.allocated if each not in theirs and not shape.demand.nice]
        if own and money.allows(state, pool, shape, now):
            pledged = sum(each.purpose is Purpose.PLEDGE for each in shape.reservations)
            owed = min(max(each.entitled(shape.load) for each in own), state.books.within_limits(payer, shape.load)[0])
            count = tasks.waiting_count(state, shape, owed + pledged)
            waiting, unserved = waiting + count, unserved + max(0, count - pledged)
    return waiting, unserved
