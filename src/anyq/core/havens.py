"""The agents' nodes that guaranteed allocations would come back to, and so where slow work may start.

Work is slow if it cannot be had back within a reclaim time. The books keep enough from it in all, but maybe a core
here and a core there. So what other groups are owed is also laid on particular nodes, as few as will hold it, and slow
work gets the rest. It is laid in slices: a core with its part of the node's memory. Each pass lays it anew.
"""

import numpy as np

from anyq.core import fit
from anyq.core.accounts import CPUS, GPUS, MEMORY, PLENTY, RESOURCES, Account, Load, Payer, load_of
from anyq.core.capacity import Mask, Numbers, Scores
from anyq.core.state import Purpose, Shape, State

NOBODY, SEVERAL = -1, -2
ROUNDING = 1e-6


class Tenancy:
    """The work on each row that is slow for one reclaim time."""

    def __init__(self, state: State, horizon_s: float) -> None:
        self.state, self.horizon_s = state, horizon_s
        self.held = np.zeros((3, len(state.nodes)))
        self.tenant = np.full(len(state.nodes), NOBODY)  # The number of the one group whose work it is.
        self.numbers: dict[Account, int] = {}
        self.held_by: dict[int, dict[int, Load]] = {}  # By group's number, and row.
        self._tenants: dict[Shape, int] = {}

    def number(self, group: Account) -> int:
        return self.numbers.setdefault(group, len(self.numbers))

    def _tenant_of(self, shape: Shape) -> int:
        if shape not in self._tenants:
            books = self.state.books
            is_slow = books.return_s(shape.demand, True) > self.horizon_s
            self._tenants[shape] = self.number(books.payer(shape.demand).group) if is_slow else NOBODY
        return self._tenants[shape]

    def forget_shapes(self) -> None:
        self._tenants = {}

    def count(self, row: int) -> None:
        if self.tenant.item(row) != NOBODY:
            for own in self.held_by.values():
                own.pop(row, None)
            self.held[:, row], self.tenant[row] = 0, NOBODY
        node = self.state.nodes.nodes[row]
        if node is None or (agent := self.state.agents.get((node.pool, node.name))) is None:
            return
        work = [(lane.shape, lane.need) for lane in agent.lanes.values() for _ in range(lane.claim.claimed)]
        work += [(self.state.shapes[attempt.shape], need) for attempt, need in agent.guests.values()]
        work += self.state.held.get(agent.key, ())
        slow = [(tenant, need) for shape, need in work if (tenant := self._tenant_of(shape)) != NOBODY]
        if slow:
            self.held[:, row] = load_of(need for _, need in slow)[:3]
            tenants = {tenant for tenant, _ in slow}
            self.tenant[row] = SEVERAL if len(tenants) > 1 else slow[0][0]
            for each in tenants:
                self.held_by.setdefault(each, {})[row] = load_of(need for tenant, need in slow if tenant == each)


def kept_rows(state: State) -> tuple[Mask, Scores]:
    """The agents' rows in pools that keep guarantees, and what every row has of each resource."""
    table, view = state.nodes, fit.overview(state)
    total = np.array([table.total.get(name, np.zeros(len(table))) for name in RESOURCES[:3]], float)
    keeps = np.array([each.keeps_guarantees for each in view.pools])[view.pool_of]
    return view.on_agent & keeps & (total[CPUS] > 0), total


def outlasted(state: State, shape: Shape) -> list[float]:
    """The reclaim times for which it is slow."""
    return_s = state.books.return_s(shape.demand, True)
    return [each for each in state.books.horizons if each < return_s and len(shape.reach.agent_rows)]


def guaranteed(payer: Payer, shape: Shape) -> int:
    """How many more of its tasks are."""
    return max([each.entitled(shape.load) for each in payer.allocated if each.reclaim_s is not None], default=0)


def needs_of(state: State, shape: Shape, rows: Numbers) -> Scores:
    """For each resource, and each of the rows or all alike."""
    if shape.may_span or shape.takes_all:
        needs = [load_of([fit.need_on_agent(state, shape, state.nodes[row])])[:3] for row in rows.tolist()]
    else:
        needs = [shape.load[:3]]
    return np.array(needs, float).reshape(-1, 3).T


class Havens:
    def __init__(self, state: State, usable: Mask) -> None:
        self.state, self.usable = state, usable
        self._tenancies: dict[float, Tenancy] = {}
        self._free: Numbers | None = None  # Cores, when the tenancies were counted.
        self._answers: dict[object, tuple[Numbers, Mask]] = {}

    def room(self, shape: Shape, row: int) -> int:
        """How many more of its tasks may be on the row."""
        if not (horizons := outlasted(self.state, shape)) or row in pledged_to(shape):
            return PLENTY
        return int(self._answer(shape, horizons)[0][row])

    def permitted(self, shape: Shape, rows: Numbers) -> Numbers:
        """Those on which a task may start, now or when other slow work has left."""
        if not len(rows) or not (horizons := outlasted(self.state, shape)):
            return rows
        is_open = self._answer(shape, horizons)[1][rows]
        return rows[is_open | np.isin(rows, pledged) if (pledged := pledged_to(shape)) else is_open]

    def packed(self, shape: Shape, ordered: Numbers) -> Numbers:
        """Slow work joins its group's, and that of different groups is kept apart if one of them has a guarantee.

        Only agents' rows change places, and only those that the site ranks alike.
        """
        if (shape.verdict and shape.verdict.rank is not None) or not (horizons := outlasted(self.state, shape)):
            return ordered
        self._catch_up()
        rows = ordered.tolist()
        tenancy, group = self._tenancy(horizons[0]), self.state.books.payer(shape.demand).group
        order = {NOBODY: 2, tenancy.number(group): 0}
        if group.reclaim_s is None:
            order = {n: 1 for each, n in tenancy.numbers.items() if each.reclaim_s is None} | {SEVERAL: 1} | order
        ranks = shape.verdict.site_rank if shape.verdict else None
        kept = [row for row in rows if self._is_kept[row]]
        kept.sort(key=lambda row: (0 if ranks is None else -ranks[row], order.get(tenancy.tenant.item(row), 3)))
        places = iter(kept)
        return np.array([next(places) if self._is_kept[row] else row for row in rows], np.int64)

    def _catch_up(self) -> None:
        """Within a pass, work only arrives, so the rows that have changed are those with fewer free cores."""
        table = self.state.nodes
        if self._free is None:
            self._is_kept, self._total = kept_rows(self.state)
            self._free = table.free["cpus"].copy()
        elif changed := np.flatnonzero(self._free != table.free["cpus"]).tolist():
            self._free, self._answers = table.free["cpus"].copy(), {}
            for tenancy in self._tenancies.values():
                for row in [row for row in changed if self._is_kept[row]]:
                    tenancy.count(row)

    def _tenancy(self, horizon_s: float) -> Tenancy:
        if horizon_s not in self._tenancies:
            tenancy = self._tenancies[horizon_s] = Tenancy(self.state, horizon_s)
            for row in np.flatnonzero(self._is_kept & (self._free != self._total[CPUS])).tolist():
                tenancy.count(row)
        return self._tenancies[horizon_s]

    def _answer(self, shape: Shape, horizons: list[float]) -> tuple[Numbers, Mask]:
        self._catch_up()
        payer = self.state.books.payer(shape.demand)
        key = (payer.group, shape.reach, shape.size, len(horizons))
        if key not in self._answers:
            self._answers[key] = self._work_out(shape, payer, horizons)
        return self._answers[key]

    def _work_out(self, shape: Shape, payer: Payer, horizons: list[float]) -> tuple[Numbers, Mask]:
        table, rows = self.state.nodes, shape.reach.agent_rows
        rows = rows[(self._is_kept & self.usable)[rows]]
        need = needs_of(self.state, shape, rows)
        counts, is_open = np.full(len(table), PLENTY), np.ones(len(table), np.bool_)
        is_unwanted = np.ones(len(rows), np.bool_)
        for horizon_s in horizons:
            tenancy = self._tenancy(horizon_s)
            aside = self._set_aside(shape, payer, tenancy)[:, rows]
            left = (self._total - tenancy.held)[:, rows] - aside
            counts[rows] = np.minimum(counts[rows], _times(need, left))
            is_unwanted &= ~aside.any(axis=0)
        is_open[rows] = counts[rows] > 0
        if not guaranteed(payer, shape):
            is_open[rows] |= is_unwanted
        elif not fit.first_gang(self.state, shape, rows[is_open[rows]].tolist()):
            # It has a guarantee too, and no other place. It spares the nodes that are still whole, if it can.
            held = self._tenancy(horizons[0]).held[:, rows]
            broken = rows[held.any(axis=0) & (_times(need, self._total[:, rows] - held) > 0)]
            rows = broken if fit.first_gang(self.state, shape, broken.tolist()) else rows
            counts[rows], is_open[rows] = 1, True
        return counts, is_open

    def _set_aside(self, shape: Shape, payer: Payer, tenancy: Tenancy) -> Scores:
        """For each resource and row, what is kept for the groups that the payer is not in."""
        books, total = self.state.books, self._total
        room = (total - tenancy.held) * (self._is_kept & self.usable)
        slices = slices_in(room, total)
        cores, gpus, bare_cores = np.zeros((3, len(slices)))
        ties = (self.state.nodes.free["cpus"], -slices, shape.reach.mask)
        is_fixed = np.zeros(len(slices), np.bool_)  # A node that may not be drained is of little use to wide tasks.
        if shape.verdict and shape.verdict.drainable is not None:
            is_fixed[shape.reach.agent_rows] = ~shape.verdict.drainable[shape.reach.agent_rows]
        homeless = []
        for account in [each for each in books.guarantors if each not in payer.path]:
            owed_cores, owed_gpus = books.debt(account, tenancy.horizon_s)
            if owed_gpus:
                usable_gpus = (room[GPUS] - gpus) * (slices - cores > ROUNDING)
                order = np.lexsort((*ties, -np.minimum(usable_gpus, owed_gpus), is_fixed))
                taken = _poured(owed_gpus, usable_gpus, order)
                beside = np.minimum(slices - cores, total[CPUS] * taken / np.maximum(total[GPUS], 1))
                if CPUS in account.allocation and beside.sum() > owed_cores:
                    beside *= owed_cores / beside.sum()
                gpus, cores, owed_cores = gpus + taken, cores + beside, owed_cores - beside.sum()
            if own := tenancy.held_by.get(tenancy.numbers.get(account, NOBODY)):
                # When its tasks end they must leave it one piece as wide as can be, wherever the others are.
                homes, short_of, bare_short_of = self._homes(account, own, room)
                owed_cores = owed_cores if owed_gpus else max(owed_cores, short_of)
                taken = _poured(owed_cores, slices - cores, homes)
                cores, owed_cores = cores + taken, owed_cores - taken.sum()
                bare_cores += _poured(bare_short_of - taken.sum(), room[CPUS] - slices, homes)
            homeless.append(max(0, owed_cores))
        if (owed_cores := sum(homeless) - elsewhere(self.state, tenancy, self._is_kept)) > ROUNDING:
            order = np.lexsort((*ties, -np.minimum(slices - cores, max(homeless)), is_fixed))
            cores += _poured(owed_cores, slices - cores, order)
        return np.array([cores + bare_cores, cores * total[MEMORY] / np.maximum(total[CPUS], 1), gpus])

    def _homes(self, account: Account, own: dict[int, Load], room: Scores) -> tuple[Numbers, float, float]:
        """Of the rows that have its slow work, those on which it could have all the node, or all its allocation.

        With how much of that it lacks on the best: in slices, and in cores, whose memory its tasks may have already.
        """
        rows = np.array(sorted(own, key=own.__getitem__, reverse=True))
        total, held = self._total[:, rows], np.array([own[row][:3] for row in rows.tolist()]).T
        widest = np.minimum(total[CPUS], account.allocation.get(CPUS, 0))
        vacated = slices_in(room[:, rows] + held, total)
        if not len(good := np.flatnonzero(vacated + ROUNDING >= widest)):
            return rows[good], widest.max(), 0
        taken = vacated - slices_in(room[:, rows], total)
        return rows[good], (widest - taken)[good[0]], (widest - held[CPUS])[good[0]]


def elsewhere(state: State, tenancy: Tenancy, is_kept: Mask) -> float:
    """The cores that batch pools which keep guarantees could give back in time."""
    if not (cores := state.books.capacity[CPUS] - state.nodes.total["cpus"][is_kept].sum()):
        return 0
    return max(0, float(cores - state.books.slow_cpus(tenancy.horizon_s) + tenancy.held[CPUS][is_kept].sum()))


def slices_in(room: Scores, total: Scores) -> Scores:
    """How many cores each row has room for, each with its part of the memory."""
    by_memory = np.where(total[MEMORY] > 0, total[CPUS] * room[MEMORY] / np.maximum(total[MEMORY], 1), np.inf)
    return np.maximum(np.minimum(by_memory, room[CPUS]), 0)  # type: ignore[no-any-return]


def pledged_to(shape: Shape) -> list[int]:
    return [row for each in shape.reservations if each.purpose is Purpose.PLEDGE for row in each.needs]


def _times(need: Scores, room: Scores) -> Numbers:
    times = np.where(need > 0, (room + ROUNDING) // np.maximum(need, 1), np.inf).min(axis=0)
    return np.maximum(times, 0).astype(np.int64)  # type: ignore[no-any-return]


def _poured(amount: float, room: Scores, order: Numbers) -> Scores:
    """How much of the amount each row gets, if they are filled in this order."""
    taken, sizes = np.zeros(len(room)), room[order]
    taken[order] = np.maximum(0, np.minimum(sizes, amount - (sizes.cumsum() - sizes)))
    return taken
