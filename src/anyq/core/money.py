"""A cloud pool's budget. A VM is charged ahead for as long as it may run, so that none can overspend."""

import math

import numpy as np

from anyq.core import vms
from anyq.core.model import Attempt
from anyq.core.state import Pool, Shape, State

MARGIN_S = 120  # For a VM to boot before its own clock starts, or to go.
MIN_BILLED_S = 60
INSTALMENT_S = 600  # A lease may have no end, so it is funded piece by piece.


def period_start(terms: vms.CloudTerms, now: float, ahead: int = 0) -> float:
    """Of the present period, or one so many `ahead`. Days and months are those of UTC."""
    if terms.period == "ever":
        return math.inf if ahead else 0
    start = np.datetime64(int(now), "s").astype("datetime64[D]" if terms.period == "day" else "datetime64[M]") + ahead
    return int(start.astype("datetime64[s]").astype(np.int64))


def price(pool: Pool, flavour: str | None) -> float:
    return pool.cloud.prices.get(flavour or "", 0)


def _live(state: State, pool: Pool) -> list[tuple[vms.Vm, Attempt]]:
    jobs = state.pools[pool.public_name].pilots.values()
    return [(job.vm, each) for job in jobs for each in state.attempts_of.get(job.id, {}).values()]


def _cost(vm: vms.Vm, attempt: Attempt, since: float, until: float) -> float:
    return vm.price * max(0, until - max(since, attempt.assigned_at)) / 3600


def _settled(state: State, pool: Pool, since: float) -> float:
    ledger = state.ledger(pool)
    return ledger.money if ledger.money_at >= since else 0


def spent(state: State, pool: Pool, now: float) -> float:
    since = period_start(pool.cloud, now)
    return _settled(state, pool, since) + sum(_cost(*each, since, now) for each in _live(state, pool))


def left(state: State, pool: Pool, now: float) -> float:
    """What is neither spent nor promised."""
    if pool.cloud.budget is None:
        return math.inf
    since = period_start(pool.cloud, now)
    promised = sum(_cost(vm, attempt, since, max(now, vm.funded_until)) for vm, attempt in _live(state, pool))
    return pool.cloud.budget - _settled(state, pool, since) - promised


def leaving_s(state: State, pool: Pool) -> float:
    """From when a lease should get notice until it costs nothing, even if the server has just gone down."""
    return pool.cloud.outage_s + state.books.terms.leases.return_s + MARGIN_S


def deposit_s(state: State, shape: Shape) -> float:
    if shape.demand.is_pilot:
        return shape.demand.request["time_s"] + MARGIN_S
    return leaving_s(state, state.pools[shape.demand.pools[0]]) + INSTALMENT_S


def affordable_s(amount: float, per_hour: float) -> float:
    return max(0, amount) / per_hour * 3600 if per_hour else math.inf


def allows(state: State, pool: Pool, shape: Shape, now: float) -> bool:
    return deposit_s(state, shape) <= affordable_s(left(state, pool, now), price(pool, shape.demand.flavour))


def spend(state: State, pool: Pool, vm: vms.Vm, attempt: Attempt, now: float) -> None:
    ledger, since = state.ledger(pool), period_start(pool.cloud, now)
    cost = _cost(vm, attempt, since, max(now, attempt.assigned_at + MIN_BILLED_S))
    ledger.money, ledger.money_at = _settled(state, pool, since) + cost, now
    ledger.money_ever += cost
