"""Where a task may start in this pass: there is room, and limits, guarantees, reservations and windows allow it."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from anyq.core import broad_havens, budget, fit, forecast, forwarding, money, pilots, placement, reservations, tasks
from anyq.core.accounts import IN_A_PILOT, PLENTY, TASKS, Account, Load, load_of
from anyq.core.broad_havens import BroadHavens
from anyq.core.capacity import Mask, Numbers, Scores
from anyq.core.havens import Havens
from anyq.core.model import CREW, QUOTA, Job
from anyq.core.placement import Holding
from anyq.core.state import Pool, Purpose, Shape, State, Verdict

Place = tuple[Pool, Holding, int]  # With how many tasks it has room for.


def allowance(state: State, shape: Shape, pool: Pool, load: Load, now: float) -> int:
    """How many more tasks the limits, other groups' guarantees and a cloud's budget allow in this pool."""
    books, payer = state.books, state.books.payer(shape.demand)
    allowed = books.within_limits(payer, IN_A_PILOT if pool.is_crew else load)[0]
    if books.horizons and pool.keeps_guarantees:
        allowed = min(allowed, books.lendable_to(shape.demand, load, not pool.terms.forwards))
    if pool.is_quota and pool.cloud.budget is not None:
        return min(allowed, int(money.allows(state, pool, shape, now)))
    return min(allowed, books.idle_room(payer)) if pool.terms.forwards else allowed


class Openings:
    def __init__(self, state: State, now: float) -> None:
        self.state, self.now, self.table, self.view = state, now, state.nodes, fit.overview(state)
        self.usable = self.table.up > (self.table.barred | self.table.leaving)
        self.has_pilots = any(pool.pilots for pool in (*state.batch_pools, *state.clouds))
        for pool in state.clouds:
            if pool.problem is not None or now < pool.paused_until:
                self.usable[state.pools[pool.name + QUOTA].rows] = False
        for agent in state.agents.values() if self.has_pilots else ():
            if agent.pilot and agent.pilot.stop:
                self.usable[agent.node.row] = False
        self.has_deadlines = self.view.has_deadlines or bool(state.counters.drains)
        self.havens: Havens | BroadHavens | None = None
        if state.books.horizons:
            self.havens = (BroadHavens if len(self.table) > broad_havens.LARGE else Havens)(state, self.usable)
        self.contested = 0  # The agents' rows that more deserving work is waiting for, as bits.
        self.rationed: set[tuple[Account, int]] = set()  # Limits that more deserving work is waiting under.
        self.due_back_at: dict[int, float] = {}  # By rows: when borrowed capacity there is owed.
        self.favourite: Scores | None = None
        self.has_deferred = False
        self._delay_s: Scores | None = None
        self._vacant: tuple[int, Numbers | None] = (-1, None)
        self._orders: dict[object, tuple[Verdict | None, Numbers]] = {}  # The verdict keeps its ranks' ids taken.
        self._learn_favourites()

    def delay_s(self) -> Scores:
        if self._delay_s is None:
            self._delay_s = np.zeros(len(self.table))
            for pool in self.state.batch_pools:
                for kind, rows in zip(pool.classes, pool.class_rows, strict=True):
                    self._delay_s[rows] = 1 + pool.prompt_wait_s + (0 if kind.is_default else 1e-3)
            for pool in self.state.clouds:  # A VM that is left idle goes, and costs no more.
                self._delay_s[self.state.pools[pool.name + CREW].rows] = 0.5 + 0.25 * pool.cloud.needs_opt_in
        return self._delay_s

    def is_rationed(self, shape: Shape, load: Load) -> bool:
        accounts = (*self.state.books.payer(shape.demand).capped, self.state.books.root) if self.rationed else ()
        return any((account, each) in self.rationed for account in accounts for each, n in enumerate(load) if n)

    def allowance(self, shape: Shape, pool: Pool, load: Load, row: int | None = None) -> int:
        """With `row`, the tasks for which room has been made there are allowed already."""
        if not self.state.books.terms.restrains:
            return PLENTY
        pledged = sum(each.purpose is Purpose.PLEDGE and row in each.needs for each in shape.reservations)
        if self.is_rationed(shape, IN_A_PILOT if pool.is_crew else load):
            return pledged
        return pledged + allowance(self.state, shape, pool, load, self.now)

    def permitted(self, job: Job, shape: Shape, rows: Numbers) -> Numbers:
        """Those of the rows on which a task may run for as long as it will."""
        state, table = self.state, self.table
        if self.has_deadlines:
            rows = self._lasting(job, shape, rows)
        if state.books.terms.restrains:
            for pool in [each for each in self._pools(rows) if not self.allowance(shape, each, shape.load)]:
                pledged = [row for each in shape.reservations if each.purpose is Purpose.PLEDGE for row in each.needs]
                is_elsewhere = self.view.pool_of[rows] != self.view.pools.index(pool)
                rows = rows[is_elsewhere | np.isin(rows, pledged) if pledged else is_elsewhere]
        if self.due_back_at and not state.books.payer(shape.demand).group.entitled(shape.load):
            back_at = self.now + state.books.return_s(shape.demand, True)
            is_evictable = back_at < self.now + shape.demand.request.get("time_s", math.inf)
            # A task that has a pledge is in its group's figures already, so it only seems to borrow.
            made = sum({1 << row for each in shape.reservations if each.claim for row in each.needs})
            for bits, due_at in self.due_back_at.items():
                if back_at > due_at and not (is_evictable and due_at < self.now):
                    rows = rows[~table.mask_of(bits & ~made)[rows]]
        return self.havens.permitted(shape, rows) if self.havens else rows

    def _pools(self, rows: Numbers) -> list[Pool]:
        return [self.view.pools[each] for each in np.bincount(self.view.pool_of[rows]).nonzero()[0].tolist()]

    def _lasting(self, job: Job, shape: Shape, rows: Numbers) -> Numbers:
        """A pilot must have life enough left, and maintenance must be far enough away."""
        table, needs_s, demand = self.table, shape.expected_s, shape.demand
        if needs_s is not None:
            rows = rows[table.ends_at[rows] >= self.now + needs_s]
        else:
            rows = rows[table.last_gamble_at[rows] >= (np.inf if demand.must_finish else self.now)]
        if not self.state.counters.drains:
            return rows
        terms, past = self.state.books.terms, forecast.past(self.state, shape)
        limit_s = guess_s = demand.request.get("time_s", math.inf)
        if job.rerunnable and (past or limit_s == math.inf):  # If the guess is wrong, it is evicted.
            guess_s = 2 * terms.rules.gap_s(demand, past, True) + terms.preemption.grace_s
        if demand.preemptible:
            guess_s = min(guess_s, terms.preemption.min_run_s + terms.preemption.grace_s + 1)
        needs = np.where(self.view.on_agent[rows], min(limit_s, guess_s), limit_s)
        return rows[table.closes_at[rows] >= self.now + needs]

    def _few_vacant(self) -> Numbers | None:
        """At a large site that is nearly full: the rows that may have a free core."""
        table = self.table
        if self._vacant[0] != table.releases:
            rows = np.flatnonzero(table.free["cpus"] > 0) if len(table) > placement.MANY_ROWS else None
            self._vacant = (table.releases, rows if rows is not None and 8 * len(rows) < len(table) else None)
        return self._vacant[1]

    def roomiest(self, mask: Mask) -> tuple[int, int]:
        """The usable row that has most cores free, and how many. Of equals the last, since that is filled last."""
        free = self.table.free["cpus"]
        if (rows := self._few_vacant()) is None:
            cores = (free * (mask & self.usable))[::-1]
            return len(free) - 1 - (place := int(cores.argmax())), cores.item(place)
        rows = rows[mask[rows] & self.usable[rows]][::-1]
        return (row := rows.item(free[rows].argmax()), free.item(row)) if len(rows) else (0, 0)

    def open_rows(self, job: Job, shape: Shape) -> Numbers:
        free, cpus, mask = self.table.free["cpus"], shape.least_need["cpus"], fit.fitting(self.state, shape)
        if (rows := self._few_vacant()) is None:
            rows = ((free >= cpus) & self.usable & mask).nonzero()[0]
        else:
            rows = rows[(free[rows] >= cpus) & self.usable[rows] & mask[rows]]
        if len(rows):
            rows = self.permitted(job, shape, rows)
        if job.nice and self.contested and not self._yields(shape):
            rows = rows[~self.table.mask_of(self.contested)[rows]]
        if self.favourite is not None:
            is_favourite = self._node_rank(shape, rows) >= self.favourite[rows]
            self.has_deferred |= not is_favourite.all()
            rows = rows[is_favourite]
        return rows

    def _yields(self, shape: Shape) -> bool:
        """Whether a nice task would be evicted as soon as it was in anybody's way."""
        terms = self.state.books.terms.preemption
        return (shape.demand.preemptible or "nice" in terms.grounds) and not terms.min_run_s

    def may_forward(self, shape: Shape, pool: Pool) -> bool:
        if pool.paused_users and self.now < pool.paused_users.get(shape.demand.runs_as, (0,))[0]:
            return False
        if not forwarding.vacancies(pool, self.now) or pilots.choose_way(self.state, pool, shape, self.now):
            return False
        return budget.allows(self.state, pool, shape) and self.allowance(shape, pool, shape.load) > 0

    def all_places(self, job: Job, shape: Shape) -> Iterator[Place]:
        """Sorting thousands of empty nodes takes long, so shapes that fit and rank them alike share one order."""
        reach, verdict = fit.reach(self.state, shape), shape.verdict
        if len(self.table) <= placement.MANY_ROWS or self._few_vacant() is not None or not self._is_usual(job, shape):
            return self.places(job, shape, self.open_rows(job, shape))
        key = (reach, shape.need["cpus"], verdict and (id(verdict.rank), id(verdict.site_rank)))
        if key not in self._orders:
            self._orders[key] = (verdict, self._ordered(shape, self.open_rows(job, shape)))
        return self._on_agents(job, shape, self.table.while_free(self._orders[key][1], shape.need))

    def _is_usual(self, job: Job, shape: Shape) -> bool:
        """Whether nothing but its reach, its ranks and free room decides where a task may start."""
        state, terms = self.state, self.state.books.terms
        if shape.may_span or shape.takes_all or shape.reach.batch_pools or state.clouds or job.nice:
            return False
        return terms.rules.backfills and not (self.has_deadlines or terms.restrains or state.has_node_ranks)

    def _ordered(self, shape: Shape, rows: Numbers) -> Numbers:
        state, table = self.state, self.table
        delay_s = self.delay_s() if shape.reach.batch_pools or state.clouds else None
        ordered = placement.best_first(state, shape, rows, delay_s)
        if len(rows) > 1 and self.havens:
            ordered = self.havens.packed(shape, ordered)
        if len(rows) > 1 and state.reserved and not (shape.verdict and shape.verdict.rank is not None):
            ordered = ordered[(~table.reserved[ordered]).argsort(kind="stable")]  # A gap is of use to few.
        return ordered

    def places(self, job: Job, shape: Shape, rows: Numbers) -> Iterator[Place]:
        """Each place with room, best first, for as long as it has any."""
        if len(rows) and not shape.may_span and shape.takes_all:
            rows = rows[placement.room_in(self.state, shape, rows, shape.need) > 0]
        elif len(rows) and not shape.may_span and len(shape.need) > 1:
            rows = self.table.with_room(rows, shape.need)
        ordered = self._ordered(shape, rows)
        if shape.may_span or shape.reach.batch_pools:
            return self._anywhere(job, shape, ordered)
        return self._on_agents(job, shape, self.table.while_free(ordered, shape.need))

    def _on_agents(self, job: Job, shape: Shape, rows: Iterable[int]) -> Iterator[Place]:
        free = self.table.free["cpus"]
        for row in rows:
            node = self.table[row]
            pool, need = self.state.pools[node.pool], shape.need_on(node.kind)
            while free.item(row) > 0 and (room := self.room_on_agent(job, shape, pool, row, need)):
                yield pool, [(row, need)], room

    def _anywhere(self, job: Job, shape: Shape, ordered: Numbers) -> Iterator[Place]:
        state, table = self.state, self.table
        seen: set[tuple[str, float]] = set()
        for row in ordered.tolist():
            pool = state.pools[table[row].pool]
            if not pool.terms.forwards and not shape.may_span:
                yield from self._on_agents(job, shape, [row])
                continue
            rank = float(placement.rank_of(shape, np.array([row]))[0]) * pool.terms.forwards
            if (pool.name, rank) not in seen and shape.key not in pool.stalled:
                seen.add((pool.name, rank))
                own = ordered[self.view.pool_of[ordered] == self.view.pool_of[row]]
                if pool.terms.forwards:
                    yield from self._in_batch_pool(shape, pool, own[placement.rank_of(shape, own) >= rank])
                else:
                    yield from self._gangs(job, shape, pool, own.tolist())

    def _in_batch_pool(self, shape: Shape, pool: Pool, rows: Numbers) -> Iterator[Place]:
        for holding in placement.holdings(self.state, shape, pool, rows):
            if not self.may_forward(shape, pool):
                break
            yield pool, holding, 1

    def _gangs(self, job: Job, shape: Shape, pool: Pool, rows: list[int]) -> Iterator[Place]:
        needs = {row: fit.need_on_agent(self.state, shape, self.table[row]) for row in rows}
        while gang := fit.first_gang(
            self.state, shape, (row for row in rows if self.room_on_agent(job, shape, pool, row, needs[row]))
        ):
            if not self.allowance(shape, pool, load_of(needs[row] for row in gang), gang[0]):
                break
            yield pool, [(row, needs[row]) for row in gang], 1

    def room_on_agent(self, job: Job, shape: Shape, pool: Pool, row: int, need: dict[str, int]) -> int:
        state, free = self.state, self.table.free
        room = PLENTY
        for name, amount in need.items():
            if amount and (times := free[name].item(row) // amount) < room:
                if times <= 0:
                    return 0
                room = times
        if state.books.terms.restrains:
            room = min(room, self.allowance(shape, pool, load_of([need], shape.load[TASKS]), row))
        if room > 0 and self.havens:
            room = min(room, self.havens.room(shape, row))
        if room > 0 and (row in state.reserved or state.dozing):
            room = min(room, reservations.room(state, state.agent_at(row), job, shape, need, self.now))
        return max(0, room)

    def _learn_favourites(self) -> None:
        """For each agent, the highest Rank that it gives to waiting work that it has room for, and to any."""
        if not self.state.has_node_ranks:
            return
        shapes = [shape for shape in list(self.state.waiting.values()) if tasks.first_in_line(self.state, shape)]
        self.favourite, self.longed_for = np.full((2, len(self.table)), -np.inf)
        for shape in shapes:
            rows = fit.reach(self.state, shape).agent_rows
            if len(rows) and self.state.books.within_limits(self.state.books.payer(shape.demand), shape.load)[0]:
                self.longed_for[rows] = np.maximum(self.longed_for[rows], self._node_rank(shape, rows))
                rows = rows[placement.room_in(self.state, shape, rows, shape.need) > 0]
                self.favourite[rows] = np.maximum(self.favourite[rows], self._node_rank(shape, rows))

    def feedable(self, job: Job, shape: Shape) -> Mask:
        """The rows whose slots may go on with this shape."""
        rows = np.array([lane.agent.node.row for lane in shape.lanes], np.int64)
        rows = rows[(fit.fitting(self.state, shape) & self.usable)[rows]]
        rows = self._lasting(job, shape, rows) if self.has_deadlines else rows
        if self.favourite is not None:
            rows = rows[self._node_rank(shape, rows) >= self.longed_for[rows]]
        mask = np.zeros(len(self.table), np.bool_)
        mask[rows] = not self.is_rationed(shape, shape.load)
        return mask

    def _node_rank(self, shape: Shape, rows: Numbers) -> Scores:
        return placement.scores(shape.verdict.node_rank if shape.verdict else None, rows)
