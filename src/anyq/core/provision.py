"""How many pilots to ask a pool for, and of what size: the waiting tasks are placed on imagined ones.

Every pool is asked as if it were the only one. The first pilots to start take the work, and the rest are withdrawn.
"""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from anyq.core import budget, control, fit, forwarding, inventory, lines, openings, pilots, tasks
from anyq.core.accounts import Account
from anyq.core.capacity import UNSTATED, Mask
from anyq.core.model import Demand, Job, Pilot
from anyq.core.standings import Standings
from anyq.core.state import Pool, Shape, State
from anyq.errors import InputError
from anyq.nodes import Amounts, NodeClass
from anyq.spec import Request

FIRST_WAVE = 4  # Pilots that may be on their way at once. There may be as many more as are connected.
MAX_BACKLOG = 2
BACKLOG_CPUS = 8  # On a full cluster, a small pilot starts sooner than a whole node.
SURPLUS_S = 3


class Imagined(Struct):
    """A pilot that takes no tasks yet, or that might be asked for."""

    origin: Shape
    charge: str
    rows: Mask  # Where it may land.
    room: Amounts  # On each node.
    nodes: int
    life_s: float
    job: Job | None = None
    kind: NodeClass | None = None
    used: Amounts = {}

    def take(self, state: State, pool: Pool, shape: Shape, count: int) -> int:
        """Place up to `count` tasks, and say how many."""
        is_fit = not (self.rows & ~fit.fitting(state, shape)).any() and pilots.life_needed_s(shape) <= self.life_s
        if count <= 0 or not is_fit or self.charge != fit.charge_of(shape.demand, pool.terms):
            return 0
        room = {"disk_mib": UNSTATED, **self.room}
        each = min((room.get(name, 0) - self.used.get(name, 0)) // amount for name, amount in shape.need.items())
        each = min(each, math.ceil(count / self.nodes))
        if each <= 0:
            return 0
        self.used = self.used | {name: self.used.get(name, 0) + amount * each for name, amount in shape.need.items()}
        return min(count, each * self.nodes)


def run(state: State, now: float) -> None:
    for pool in state.batch_pools:
        if pool.pilots or pool.piloted:
            _Plan(state, pool, now).carry_out()


class _Plan:
    def __init__(self, state: State, pool: Pool, now: float) -> None:
        self.state, self.pool, self.now = state, pool, now
        self.soon: list[Imagined] = []
        self.backlog: list[Imagined] = []
        self.free = {name: column.copy() for name, column in state.nodes.free.items()}
        self.budget_s = budget.left_core_s(state, pool)
        self.standings = Standings(state.books, now)
        self.is_stalled = False
        self.kept_out = 0  # Pilots that may not join the pool's backlog...
        self.preferred: set[Account] = set()  # ...while these users' work waits for it.
        self.is_behind = False  # A pilot's room and cost are not in the accounts yet.
        in_touch = {agent.pilot.job for agent in state.agents.values() if agent.pilot}
        for job in pool.pilots.values():
            if job.id not in in_touch and not job.is_finished:
                self._imagine(job)
        ledger, coming = state.ledger(pool), len(self.soon) + len(self.backlog) - self.kept_out
        wave = 1 if ledger.failures else FIRST_WAVE + len(in_touch & pool.pilots.keys())
        is_open = forwarding.vacancies(pool, now) and now >= ledger.paused_until and not self.is_behind
        self.may_add = min(pool.terms.max_pilots - len(pool.pilots), wave - coming) if is_open else 0

    def _imagine(self, job: Job) -> None:
        state, pool, shape = self.state, self.pool, self.state.shapes[job.parts[0][1]]
        attempts = list(state.attempts_of.get(job.id, {}).values())
        if any(attempt.stop for attempt in attempts):
            return
        if job.queued and not openings.allowance(state, shape, pool, shape.load, self.now):
            if job.pilot and job.pilot.origin:
                control.cancel(state, job, (0, job.size), self.now)
            return
        request = shape.demand.request
        room, nodes = fit.layout(shape.demand, pool).piece, request.get("nodes", 1) * job.size
        charge, life_s = fit.charge_of(shape.demand, pool.terms), request.get("time_s", math.inf)
        is_ready = job.queued and pool.suitors and inventory.is_current(state, shape, 0)
        betters = forwarding.betters(state, pool, job, shape) if is_ready else []
        is_soon = not betters and all(each.started_at or pool.forwards[each.id].holding for each in attempts)
        if not is_soon and job.pilot and job.pilot.origin and self._promised_to_others(shape):
            control.cancel(state, job, (0, job.size), self.now)
            return
        imagined = Imagined(shape, charge, fit.fitting(state, shape), room, nodes, life_s, job)
        (self.soon if is_soon else self.backlog).append(imagined)
        if is_soon:
            unstarted = job.size - sum(each.started_at is not None for each in attempts)
            self.standings.add(state.books.payer(shape.demand), shape.load, unstarted)
        self.is_stalled |= shape.key in pool.stalled
        self.is_behind |= bool(job.queued) and not betters
        self.kept_out += bool(betters)
        self.preferred.update(state.books.payer(each.demand).member for each in betters)

    def carry_out(self) -> None:
        state, pool = self.state, self.pool
        waiting = [
            (tasks.first_in_line(state, shape), shape) for shape in map(state.waiting.get, pool.piloted) if shape
        ]
        if not all(inventory.is_current(state, shape, 0) for job, shape in waiting if job):
            return  # A pilot has just connected, and may be about to take these tasks.
        places = {shape.key: self._place(job, shape) for job, shape in waiting if job}
        payers = len({state.books.payer(state.shapes[key].demand) for key in places})
        for key in sorted(places, key=places.__getitem__):  # With others waiting, each gets one pilot at a time.
            for_others = max(0, self.may_add - 1) * (payers > 1)
            self.may_add -= for_others
            self._provide(state.shapes[key], payers > 1)
            self.may_add += for_others
        surplus = {}
        for each in self.soon + self.backlog:
            if each.kind is not None and each.used:
                pilots.request(
                    state,
                    pool,
                    self._demand(each, each.kind),
                    1,
                    Pilot(pool=pool.name, origin=each.origin.key),
                    self.now,
                )
            elif each.job and each.job.pilot and each.job.pilot.origin and not each.used and not each.job.running:
                surplus[each.job.id] = pool.surplus_since.get(each.job.id, self.now)
                if self.now - surplus[each.job.id] >= SURPLUS_S:
                    control.cancel(state, each.job, (0, 1), self.now)
        pool.surplus_since = surplus

    def _place(self, job: Job, shape: Shape) -> tuple[object, ...]:
        """Pilots in the backlog must not cost a group the room that is free now."""
        among_groups = self.standings.place(self.state.books.payer(shape.demand), shape.load, job.nice)
        return (among_groups, lines.place_of(self.state, job, shape, self.now))

    def _provide(self, shape: Shape, has_rivals: bool) -> None:
        state, pool = self.state, self.pool
        books = state.books
        payer, load = books.payer(shape.demand), (*shape.load[:3], 0)
        allowed = books.within_limits(payer, load)[0] * (books.idle_room(payer) > 0)
        if pool.keeps_guarantees:
            allowed = min(allowed, books.lendable(payer, load, pool.terms.pilot_time_s))
        is_rationed = has_rivals and not shape.demand.nice and books.terms.rules.keeps_shares
        owed = self.standings.of(payer.group).entitled(load) if is_rationed else 0
        if shape.longest_s is not None:
            lanes = [agent.lanes[shape.key] for agent in state.agents.values() if shape.key in agent.lanes]
            oldest = (next(iter(lane.attempts.values())) for lane in lanes if lane.attempts)
            shape.longest_s = max(
                [shape.longest_s, *(self.now - each.started_at for each in oldest if each.started_at)]
            )
        waiting, worthwhile = pilots.slots_wanted(state, shape, self._most_cpus(shape) // shape.need["cpus"])
        left = waiting
        for group, is_soon in ((self.soon, True), (self.backlog, False)):
            for each in group:
                left -= each.take(state, pool, shape, left)
            if owed:  # Room that is made for it must not be borrowed too, or it would be asked back at once.
                allowed = min(allowed, owed if is_soon else payer.group.entitled(load))
            while (wanted := min(left, allowed, worthwhile - (waiting - left))) > 0 and (
                new := self._new(shape, wanted, is_soon)
            ):
                group.append(new)
                taken = new.take(state, pool, shape, min(left, allowed))
                left, allowed = left - taken, allowed - taken

    def _most_cpus(self, shape: Shape) -> int:
        """Of all the pilots that are imagined for its owner, or may yet be."""
        pool, charge = self.pool, fit.charge_of(shape.demand, self.pool.terms)
        largest = max((kind.capacity["cpus"] for kind in pool.classes), default=0) * pool.terms.pilot_nodes
        free = int(self.free["cpus"][pool.rows].clip(0).sum())
        more = min(max(0, self.may_add) * largest, free + MAX_BACKLOG * largest)
        return more + sum(each.room["cpus"] * each.nodes for each in self.soon + self.backlog if each.charge == charge)

    def _promised_to_others(self, shape: Shape) -> int:
        """The rows, as bits, that it could take although pilots are leaving them for somebody else."""
        if not self.pool.promised_rows or self.state.books.payer(shape.demand).member in self.pool.promised_to:
            return 0
        return self.pool.promised_rows & fit.reach(self.state, shape).bits

    def _new(self, shape: Shape, count: int, is_soon: bool) -> Imagined | None:
        """On the node that has room for the most tasks: now, or when it is empty."""
        state, terms, table = self.state, self.pool.terms, self.state.nodes
        backlog = len(self.backlog) - self.kept_out * (state.books.payer(shape.demand).member in self.preferred)
        if self.may_add <= 0 or (self.is_stalled if is_soon else backlog >= MAX_BACKLOG):
            return None
        fits, columns = fit.fitting(state, shape) & ~table.barred, self.free if is_soon else table.total
        if promised := self._promised_to_others(shape):
            if not is_soon:
                return None
            fits &= ~table.mask_of(promised)
        best: tuple[int, bool, int] | None = None
        for kind, rows in zip(self.pool.classes, self.pool.class_rows, strict=True):
            rows = rows[(fits & table.up)[rows] if is_soon else fits[rows]]
            if len(rows) and pilots.life_needed_s(shape) <= (kind.max_time_s or math.inf):
                room = np.min([columns[name][rows] // amount for name, amount in shape.need.items()], axis=0)
                found = (min(count, int(room.max())), kind.is_default, int(rows[room.argmax()]))
                best = max(best or found, found)
        if best is None or best[0] <= 0:
            return None
        row, kind = best[2], table[best[2]].kind
        size = {name: int(column[row]) for name, column in columns.items() if name in kind.capacity}
        most_cpus = terms.pilot_cpus or (size["cpus"] if is_soon else BACKLOG_CPUS)
        size["cpus"] = min(size["cpus"], max(most_cpus, shape.need["cpus"]))
        same_queue = np.zeros(len(table), np.bool_)
        for other, rows in zip(self.pool.classes, self.pool.class_rows, strict=True):
            same_queue[rows] = other.queue == kind.queue
        tasks_each = min(best[0], size["cpus"] // shape.need["cpus"])
        alike = fits & same_queue & (columns["cpus"] >= size["cpus"])
        most_nodes = (
            min(terms.pilot_nodes, kind.max_nodes or terms.pilot_nodes, int(alike.sum())) if terms.spans_nodes else 1
        )
        nodes = max(1, min(most_nodes, count // tasks_each))
        life_s = self._life_s(shape, kind)
        if self.budget_s < math.inf:
            affordable = int(self.budget_s / pilots.life_needed_s(shape) / nodes)
            size["cpus"] = min(tasks_each * shape.need["cpus"], affordable // shape.need["cpus"] * shape.need["cpus"])
            if size["cpus"] <= 0:
                return None
            life_s = min(
                life_s, max(terms.pilot_time_s, pilots.life_needed_s(shape)), self.budget_s / size["cpus"] / nodes
            )
            self.budget_s -= life_s * size["cpus"] * nodes
        for name in size.keys() - {"cpus"} if size["cpus"] < columns["cpus"][row] else ():  # Leave others their share.
            size[name] = min(size[name], max(_share(kind, name, size["cpus"]), shape.need.get(name, 0) * tasks_each))
        if is_soon:
            for taken in [row, *(each for each in np.flatnonzero(alike).tolist() if each != row)][:nodes]:
                for name, amount in size.items():
                    self.free[name][table[taken].twins] -= amount
        self.may_add -= 1
        return Imagined(
            shape,
            fit.charge_of(shape.demand, terms),
            fit.fitting(state, shape) & same_queue,
            size,
            nodes,
            life_s,
            kind=kind,
        )

    def _life_s(self, shape: Shape, kind: NodeClass) -> float:
        """A task of unknown length gets as long as it would by itself."""
        longest_s = kind.max_time_s or math.inf
        if shape.expected_s is None:
            return longest_s
        return min(longest_s, max(self.pool.terms.pilot_time_s, pilots.life_needed_s(shape)))

    def _demand(self, pilot: Imagined, kind: NodeClass) -> Demand:
        # Tasks that state no memory still need some, and a pool's default for a job is meant for one.
        share_mib = _share(kind, "memory_mib", pilot.used["cpus"]) * kind.reserves_memory
        books = self.state.books
        share_mib = min(share_mib, books.within_limits(books.payer(pilot.origin.demand), (0, pilot.nodes, 0, 0))[0])
        memory_mib = max(pilot.used.get("memory_mib", 0), min(share_mib, pilot.room.get("memory_mib", 0)))
        request = _request(pilot.used | {"memory_mib": memory_mib}, pilot.nodes, pilot.life_s)
        if gpu_type := pilot.origin.demand.request.get("gpu_type"):
            request["gpu_type"] = gpu_type
        return for_pilot(pilot.origin.demand, self.pool, kind, request)


def for_lease(state: State, pool: Pool, shape: Shape, cpus: int, gpus: int) -> tuple[Demand, int]:
    """A pilot's demand, and how many make up `cpus` and `gpus` in all. `shape` is that of one core."""
    fits, time_s = fit.fitting(state, shape), shape.demand.request["time_s"]
    options = []
    for kind, rows in zip(pool.classes, pool.class_rows, strict=True):
        largest = min(kind.capacity.get(name, UNSTATED) // amount for name, amount in shape.need.items())
        count, gpus_each = int(fits[rows].sum()), kind.capacity.get("gpus", 0)
        if cpus <= largest * count and gpus <= gpus_each * count:
            nodes = max(
                math.ceil(cpus / min(largest, pool.terms.pilot_cpus or largest)), math.ceil(gpus / (gpus_each or 1))
            )
            options.append((nodes, not kind.is_default, kind.name, kind))
    if not options:
        raise InputError(f"no class of nodes in pool {pool.name} has that much that fits; ask for less")
    nodes, _, _, kind = min(options, key=lambda option: option[:3])
    each = math.ceil(cpus / nodes)
    size = {name: amount * each for name, amount in shape.need.items()} | {"gpus": math.ceil(gpus / nodes)}
    size.setdefault("memory_mib", _share(kind, "memory_mib", each) * kind.reserves_memory)
    if time_s * each * nodes > budget.left_core_s(state, pool):
        raise InputError(f"that is more than is left of pool {pool.name}'s budget")
    is_one_job = pool.terms.spans_nodes and nodes <= min(kind.max_nodes or nodes, len(kind.nodes))
    request = _request(size, nodes if is_one_job else 1, time_s)
    if gpu_type := shape.demand.request.get("gpu_type"):
        request["gpu_type"] = gpu_type
    return for_pilot(shape.demand, pool, kind, request), 1 if is_one_job else nodes


def _share(kind: NodeClass, resource: str, cpus: int) -> int:
    return kind.capacity.get(resource, 0) * cpus // kind.capacity["cpus"]


def _request(on_each_node: Amounts, nodes: int, life_s: float) -> Request:
    totals = {name: amount * nodes for name, amount in on_each_node.items() if amount}
    request: Request = {name: totals.pop(name) for name in ("cpus", "memory_mib", "disk_mib", "gpus") if name in totals}  # type: ignore[assignment]
    if totals:
        request["resources"] = totals
    if nodes > 1:
        request["nodes"] = nodes
    if life_s < math.inf:
        request["time_s"] = int(life_s)
    return request


def for_pilot(origin: Demand, pool: Pool, kind: NodeClass, request: Request) -> Demand:
    wishes = Demand(
        requirements=origin.requirements, rank=origin.rank, attributes=origin.attributes, native=origin.native
    )
    queues = [kind.queue] if kind.queue else []
    return replace(
        wishes,
        owner=origin.owner,
        checker=origin.checker,
        organisation=origin.organisation,
        memberships=origin.memberships,
        route=origin.route,
        group=origin.group,
        queue=origin.queue,
        nice=origin.nice,
        account=origin.account,
        pools=[pool.name],
        queues=queues,
        request=request,
        is_pilot=True,
    )
