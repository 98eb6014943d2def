"""Says in plain words how a cloud pool stands, and why a VM does not start there."""

import time

from anyq.agent.recipe import Json
from anyq.core import bursting, fit, leases, money, quota
from anyq.core.model import QUOTA, Job
from anyq.core.state import Pool, Purpose, Shape, State
from anyq.server import standing
from anyq.units import counted, show_amount, show_seconds


def figures(state: State, pool: Pool) -> Json:
    return {
        "instances": sum(job.active for job in pool.pilots.values()),
        "max_instances": pool.cloud.max_instances,
        "foreign_instances": pool.foreign_instances,
        "spent": round(money.spent(state, pool, time.time()), 6),
        "budget": pool.cloud.budget,
        "needs_opt_in": pool.cloud.needs_opt_in,
        "takes_jobs": pool.cloud.has_image,
    }


def _trouble(state: State, pool: Pool, now: float) -> str | None:
    agent = quota.node_of(state, pool)
    if pool.problem is not None:
        return f"pool {pool.name} does not answer: {pool.problem}"
    if agent is None:
        return f"pool {pool.name} has not answered yet"
    if now < pool.paused_until:
        return f"pool {pool.name} is paused for {show_seconds(pool.paused_until - now)}: {pool.pause_reason}"
    return f"pool {pool.name} is drained" if state.nodes.barred[agent.node.row] else None


def _budget(state: State, pool: Pool, now: float) -> str:
    period = "" if pool.cloud.period == "ever" else f" a {pool.cloud.period}"
    left = max(0, money.left(state, pool, now))
    return (
        f"of the budget of {pool.cloud.budget:g}{period}, {left:.3g} is neither spent nor promised, which is too little"
    )


def obstacle(state: State, pool: Pool, vm: Shape, now: float) -> str | None:
    """What keeps a VM of this shape from starting."""
    own, agent = state.pools[pool.name + QUOTA], quota.node_of(state, pool)
    if (trouble := _trouble(state, pool, now)) or agent is None:
        return trouble
    if any(each.purpose is Purpose.PLEDGE for each in vm.reservations):
        return "others' VMs have notice to make room"
    if not money.allows(state, pool, vm, now):
        return _budget(state, pool, now)
    if restraint := standing.restraint(state, vm, own):
        return restraint
    free = state.nodes.free_on(agent.node.row, vm.need)
    if free[quota.INSTANCES] < 1:
        return f"pool {pool.name} is at its cap of {counted(pool.cloud.max_instances, 'VM')}"
    for name in [each for each, amount in vm.need.items() if amount > free[each]]:
        has = show_amount(name, free[name]) if free[name] > 0 else "none"
        return f"a VM needs {show_amount(name, vm.need[name])}, and pool {pool.name} has {has} free"
    return "the room is kept for a group's own share" if agent.node.row in state.reserved else None


def delay(state: State, job: Job, shape: Shape, pool: Pool) -> str:
    """What stands between a task and a VM."""
    now, charge = time.time(), fit.charge_of(shape.demand, pool.terms)
    if trouble := _trouble(state, pool, now):
        return trouble
    offer = bursting.Offer(state, pool, now)
    if booting := [each for each in offer.soon if each.charge == charge and each.job and each.job.active]:
        return f"{counted(len(booting), 'VM')} {'is' if len(booting) == 1 else 'are'} booting for it"
    if queued := next((each for each in (*offer.soon, *offer.backlog) if each.charge == charge), None):
        return obstacle(state, pool, queued.origin, now) or "a VM is about to start"
    if (needed_s := bursting.life_needed_s(pool, shape)) > pool.cloud.max_time_s:
        return f"a VM would have to last {show_seconds(needed_s)} for it, and the pool's max_time is less"
    if options := offer.options(shape, 1):
        wait_s = bursting.ripe_at(state, job, shape, pool, now) - now
        when = f", if no other pool has room within {show_seconds(wait_s)}" * (wait_s >= 1)
        return (
            obstacle(state, pool, options[0].shape, now)
            or f"a VM of flavour {options[0].flavour.name} would start{when}"
        )
    if (least := leases.cheapest(state, pool, shape)) is None:
        return "no VM is ready for it"
    life_s = needed_s if shape.expected_s or pool.cloud.budget is not None else pool.cloud.max_time_s
    vm = Shape("", offer.demand_for(shape.demand, least, life_s))
    return obstacle(state, pool, vm, now) or "a limit, or another group's guarantee, leaves no room for a VM"
