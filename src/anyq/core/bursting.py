"""Which VMs to ask for. Only work that a pass has left waiting is considered.

It is placed on the VMs that are on their way, and then on imagined ones: in the site's own clouds first, and of the
flavour that is cheapest for each task that it takes. An imagined VM that gets a task is asked for.
"""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from anyq.core import (
    crews,
    fit,
    forwarding,
    inventory,
    leases,
    lines,
    money,
    openings,
    pilots,
    placement,
    preemption,
    provision,
    quota,
    tasks,
)
from anyq.core.accounts import IN_A_PILOT
from anyq.core.model import QUOTA, Demand, Fate, Job, Pilot
from anyq.core.provision import Imagined
from anyq.core.state import Pool, Purpose, Shape, State
from anyq.core.vms import Vm
from anyq.nodes import Amounts, NodeClass

FIRST_WAVE = 16  # VMs that may be booting at once. There may be as many more as are connected.
MAX_OWED = 16  # VMs that wait for one shape inside its group's allocation, with no room being made for them yet.
USUAL_BOOT_S = 120


def life_needed_s(pool: Pool, shape: Shape) -> float:
    return pilots.life_needed_s(shape) + min(USUAL_BOOT_S, pool.cloud.boot_s)


class Option(Struct):
    """A VM that could be asked for."""

    flavour: NodeClass
    shape: Shape
    tasks: int
    rank: float


class Offer:
    """One cloud, as the plan has left it so far."""

    def __init__(self, state: State, pool: Pool, now: float) -> None:
        self.state, self.pool, self.now = state, pool, now
        self.soon: list[Imagined] = []
        self.backlog: list[Imagined] = []
        self.money = money.left(state, pool, now)
        self.barred: list[Job] = []  # Queued, and no longer allowed to start.
        connected, pledges, is_failing = 0, dict[Shape, int](), False
        for job, attempt in quota.machines(state, pool):
            is_failing |= not job.is_lease and job.pilot is not None and job.pilot.fate in crews.FAILURES
            if not job.pilot or job.is_lease or job.vm.is_doomed or (attempt and attempt.stop):
                continue
            shape = state.shapes[job.parts[0][1]]
            if attempt and attempt.id in job.pilot.connected:
                connected += 1
            elif flavour := next((each for each in pool.classes if each.name == job.vm.flavour), None):
                pledged = pledges.get(shape, sum(each.purpose is Purpose.PLEDGE for each in shape.reservations))
                pledges[shape] = pledged - (attempt is None)
                is_soon = attempt is not None or pledged > 0
                if is_soon or self._is_allowed(shape):
                    (self.soon if is_soon else self.backlog).append(self.imagined(flavour, shape, job))
                else:
                    self.barred.append(job)
            elif attempt is None and pool.is_described:
                self.barred.append(job)
        ledger, agent = state.ledger(pool), quota.node_of(state, pool)
        is_open = (
            agent
            and not is_failing
            and now >= ledger.paused_until
            and openings.Openings(state, now).usable[agent.node.row]
        )
        self.may_add = ((1 if ledger.failures else FIRST_WAVE + connected) - len(self.soon)) if is_open else 0
        self.free = preemption.unpledged(state, agent, agent.node.kind.capacity) if agent else {}

    def imagined(self, flavour: NodeClass, shape: Shape, job: Job | None = None) -> Imagined:
        rows = np.zeros(len(self.state.nodes), np.bool_)
        rows[self.pool.rows_by_name[flavour.name]] = True
        charge, life_s = fit.charge_of(shape.demand, self.pool.terms), shape.demand.request["time_s"]
        return Imagined(shape, charge, rows, flavour.capacity, 1, life_s, job)

    def options(self, shape: Shape, count: int) -> list[Option]:
        """The best first. There is none that limits, guarantees or the budget would keep from starting."""
        state, pool, found = self.state, self.pool, []
        fits = fit.fitting(state, shape) & ~state.nodes.barred
        for flavour, rows in zip(pool.classes, pool.class_rows, strict=True):
            if fits[rows[0]] and (vm := self._vm_for(shape, flavour)):
                room = int(placement.room_in(state, shape, rows, shape.need)[0])
                found.append(Option(flavour, vm, min(count, room), float(placement.rank_of(shape, rows)[0])))

        def cost(each: Option) -> tuple[float, float, float, int, int]:
            price, size = money.price(pool, each.flavour.name), each.flavour.capacity
            return (
                -each.rank,
                round(price / each.tasks, 9),
                size["cpus"] / each.tasks,
                -each.tasks,
                size["memory_mib"],
            )

        return sorted(found, key=cost)

    def _vm_for(self, shape: Shape, flavour: NodeClass) -> Shape | None:
        """With the longest life that it may have."""
        state, pool, terms = self.state, self.pool, self.pool.cloud
        needed_s, horizons = life_needed_s(pool, shape), state.books.horizons
        is_open_ended = shape.expected_s is None and terms.budget is None
        wanted_s = min(terms.max_time_s, math.inf if is_open_ended else max(pool.terms.pilot_time_s, needed_s))
        wanted_s = min(wanted_s, money.affordable_s(self.money, money.price(pool, flavour.name)) - money.MARGIN_S)
        # To borrow, it may have to be gone within a reclaim time.
        shorter = [each for each in reversed(horizons) if each < wanted_s and shape.expected_s is not None]
        for life_s in [each for each in (wanted_s, *shorter) if each >= needed_s]:
            vm = Shape("", self.demand_for(shape.demand, flavour, life_s))
            if self._is_allowed(vm):
                return vm
        return None

    def _is_allowed(self, vm: Shape) -> bool:
        return openings.allowance(self.state, vm, self.state.pools[self.pool.name + QUOTA], vm.load, self.now) > 0

    def demand_for(self, origin: Demand, flavour: NodeClass, life_s: float) -> Demand:
        whose = replace(provision.for_pilot(origin, self.pool, flavour, {}), preemptible=origin.preemptible)
        return quota.demand_for(whose, self.pool, flavour, life_s)

    def has_room(self, option: Option) -> bool:
        """Not if one of its owner's VMs that wait would fit, for then the room is that one's or somebody else's."""
        return _fits(option.shape, self.free) and not self._first_come(option.shape)

    def _first_come(self, shape: Shape) -> list[Shape]:
        charge = fit.charge_of(shape.demand, self.pool.terms)
        return [each.origin for each in self.backlog if each.charge == charge and _fits(each.origin, self.free)]

    def is_clearing_for(self, shape: Shape) -> bool:
        """Whether one of its owner's VMs waits only for another to go."""
        agent = quota.node_of(self.state, self.pool)
        free = self.state.nodes.free_on(agent.node.row, self.free) if agent else {}
        return any(not _fits(each, free) for each in self._first_come(shape))

    def ask(self, shape: Shape, option: Option, is_soon: bool) -> Imagined:
        pilot = Pilot(pool=self.pool.name, origin=shape.key, vm=Vm(flavour=option.flavour.name))
        job = quota.request(self.state, self.pool, option.shape.demand, pilot, self.now)
        (self.soon if is_soon else self.backlog).append(new := self.imagined(option.flavour, option.shape, job))
        if is_soon:
            self.may_add -= 1
            self.money -= money.price(self.pool, option.flavour.name) * money.deposit_s(self.state, option.shape) / 3600
            self.free = {name: amount - option.shape.need.get(name, 0) for name, amount in self.free.items()}
        return new


def _fits(vm: Shape, free: Amounts) -> bool:
    return all(free.get(name, 0) >= amount for name, amount in vm.need.items())


def run(state: State, now: float) -> float:
    """Return when to look again, even if nothing happens."""
    pending = {key: state.shapes[key] for pool in state.batch_pools for key in pool.pending}
    shapes = [each for each in (state.waiting | pending).values() if fit.may_use_pilots(each.demand)]
    if not all(inventory.is_current(state, shape, 0) for shape in shapes) or inventory.is_settling(state, now):
        return now + 1  # An agent has just connected, and may be about to take these tasks.
    firsts = [(job, shape) for shape in shapes if _clouds_for(state, shape) and (job := _first(state, shape))]
    if not firsts and all(job.active or job.is_lease for pool in state.clouds for job in pool.pilots.values()):
        return math.inf
    offers, next_at = {pool: Offer(state, pool, now) for pool in state.clouds}, math.inf
    places = lines.Places(state, now)
    for job, shape in sorted(firsts, key=lambda each: places.of(*each)):
        own = [offers[pool] for pool in _clouds_for(state, shape)]
        ripe = {each: ripe_at(state, job, shape, each.pool, now) for each in own}
        next_at = min([next_at, *(each for each in ripe.values() if each > now)])
        _provide(state, shape, own, [each for each in own if ripe[each] <= now])
    for offer in offers.values():
        unused = [each.job for each in (*offer.soon, *offer.backlog) if each.job and not each.used]
        for job in [each for each in (*unused, *offer.barred) if not each.active]:
            leases.doom(state, job, Fate.CANCELLED, "no task needs it", now)
        next_at = min(next_at, until if (until := state.ledger(offer.pool).paused_until) > now else math.inf)
    return next_at


def _clouds_for(state: State, shape: Shape) -> list[Pool]:
    """Own ones first, and then by their cheapest flavour that fits."""
    fits, prices = fit.fitting(state, shape), {}
    for pool in state.clouds:
        if names := [kind.name for kind, rows in zip(pool.classes, pool.class_rows, strict=True) if fits[rows[0]]]:
            prices[pool] = (pool.cloud.needs_opt_in, min(money.price(pool, name) for name in names))
    return sorted(prices, key=prices.__getitem__)


def _backlogged(state: State, shape: Shape) -> list[Job]:
    """For each of its tasks that is pending in a batch pool, and would move to an agent that has room."""
    pending = (each for pool in state.batch_pools for each in pool.pending.get(shape.key, {}).values())
    return [state.jobs[each.attempt.job] for each in pending if not each.holding and not each.attempt.stop]


def _first(state: State, shape: Shape) -> Job | None:
    return next(iter(_backlogged(state, shape)), None) or tasks.first_in_line(state, shape)


def ripe_at(state: State, job: Job, shape: Shape, pool: Pool, now: float) -> float:
    """Work that fits the site's other pools gives them the first chance."""
    reach = fit.reach(state, shape)
    for each in reach.batch_pools:
        rows = each.rows[(reach.mask & state.nodes.up & ~state.nodes.barred)[each.rows]]
        is_open = forwarding.vacancies(each, now) and len(each.pilots) < each.terms.max_pilots
        is_open = is_open and now >= state.ledger(each).paused_until and shape.key in each.piloted - each.stalled
        if is_open and placement.room_in(state, shape, rows, shape.need).any():
            return max(now + 1, job.submitted_at + pool.cloud.burst_after_s)
    has_own = any(reach.mask[each.rows].any() for each in state.pools.values() if each.terms.cloud is None)
    return job.submitted_at + pool.cloud.burst_after_s * has_own


def _provide(state: State, shape: Shape, offers: list[Offer], ripe: list[Offer]) -> None:
    books, payer = state.books, state.books.payer(shape.demand)
    most = sum(
        each.pool.cloud.max_instances * max(kind.capacity["cpus"] for kind in each.pool.classes) for each in offers
    )
    waiting, worthwhile = pilots.slots_wanted(state, shape, most // shape.need["cpus"])
    left = min(waiting, books.within_limits(payer, IN_A_PILOT)[0]) + len(_backlogged(state, shape))
    enough = waiting - max(0, worthwhile)  # That are left to the slots that there are.
    for offer in offers:
        for each in offer.soon:
            left -= each.take(state, offer.pool, shape, left)
    for offer in ripe:
        while left > enough and offer.may_add > 0:
            if not (option := next(filter(offer.has_room, offer.options(shape, left - enough)), None)):
                break
            left -= offer.ask(shape, option, True).take(state, offer.pool, shape, left) or left
        is_making_room = _queue(state, shape, offer, left - enough) or offer.is_clearing_for(shape)
        if is_making_room or (offer.may_add <= 0 and offer.soon):
            return  # What comes of that is seen before a dearer cloud is asked.


def _queue(state: State, shape: Shape, offer: Offer, count: int) -> bool:
    """One VM waits for a full cloud, or those that the group is owed. Say whether one of those is new."""
    group, cores, queued = state.books.payer(shape.demand).group, 0, 0
    for each in offer.backlog:
        taken = each.take(state, offer.pool, shape, count)
        count, cores, queued = count - taken, cores + each.origin.load[0] * (taken > 0), queued + (taken > 0)
    has_asked = False
    while count > 0 and offer.may_add > 0 and queued < MAX_OWED and (options := offer.options(shape, count)):
        owed = [
            each
            for each in options
            if group.entitled(each.shape.load) * each.shape.load[0] >= cores + each.shape.load[0]
        ]
        if queued and not owed:
            break
        option = (owed or options)[0]
        count -= offer.ask(shape, option, False).take(state, offer.pool, shape, count) or count
        cores, queued, has_asked = cores + option.shape.load[0], queued + 1, has_asked or bool(owed)
    return has_asked
