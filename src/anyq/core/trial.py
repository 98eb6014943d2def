"""Placing tasks that have not been submitted, one after another, by the rules of a pass. Nothing is kept."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from anyq.core import budget, forwarding, holds, openings, pilots, placement, tasks
from anyq.core.accounts import Claim, load_of
from anyq.core.capacity import Numbers
from anyq.core.model import Job
from anyq.core.openings import Openings, Place
from anyq.core.placement import Holding
from anyq.core.state import Pool, Purpose, Shape, State


class Trial(ExitStack):
    """Until it is closed, the nodes and the books have the placed tasks. With `hold_s`, they count as a hold would."""

    def __init__(self, state: State, now: float, hold_s: float | None = None) -> None:
        super().__init__()
        self.state, self.now, self.hold_s = state, now, hold_s
        self._native_jobs: Counter[Pool] = Counter()
        self._spent_core_s: dict[Pool, float] = {}
        self._closed = np.zeros(len(state.nodes), np.bool_)
        for row, held in state.reserved.items() if hold_s else ():  # Who waits for a node must not wait for a hold too.
            self._closed[row] = held[0].purpose is not Purpose.KEPT
        # Giving a claim back must leave no trace, or a plan could put off the time at which a guarantee is due.
        self.callback(setattr, state.books, "has_volunteers", state.books.has_volunteers)
        for account in (*state.books.groups.values(), *state.books.leaves.values()):
            self.callback(setattr, account, "full_at", account.full_at)

    def place(self, job: Job, shape: Shape, wanted: int, pools: list[Pool]) -> Iterator[Place]:
        """Each place that is taken, with how many tasks it got."""
        counted = holds.stand_in(self.state, shape.demand, self.hold_s) if self.hold_s else shape
        for pool, holding, room in self._places(job, shape, pools) if wanted else ():
            needs = [need for _, need in holding]
            if self.hold_s:
                claim = holds.claim_for(pool, counted, needs)
                room = min(room, self.state.books.lendable_to(counted.demand, claim.load, False))
            else:
                claim = tasks.claim_in(pool, shape, load_of(needs))
            if not (count := min(room, wanted)):
                return
            self._take(counted, claim, pool, holding, count)
            yield pool, holding, count
            if not (wanted := wanted - count):
                return

    def _places(self, job: Job, shape: Shape, pools: list[Pool]) -> Iterator[Place]:
        state, found = self.state, Openings(self.state, self.now)
        rows = found.open_rows(job, shape)
        rows = rows[np.isin(found.view.pool_of[rows], [found.view.pools.index(each) for each in pools])]
        rows = rows[~self._closed[rows]]
        if self.hold_s:
            over_at = self.now + self.hold_s + shape.demand.request.get("time_s", math.inf)
            rows = rows[np.minimum(state.nodes.closes_at, state.nodes.ends_at)[rows] >= over_at]
        places = found.places(job, shape, rows[found.view.on_agent[rows]])
        while place := next(places, None):
            if any(self._closed[row] for row, _ in place[1]):  # It would come for ever, so the search begins again.
                places = found.places(job, shape, rows[(found.view.on_agent & ~self._closed)[rows]])
            else:
                yield place
        for pool in sorted((each for each in pools if each.terms.forwards), key=lambda each: each.prompt_wait_s):
            own = rows[found.view.pool_of[rows] == found.view.pools.index(pool)]
            yield from self._in_batch_pool(shape, pool, placement.best_first(state, shape, own, None))

    def _in_batch_pool(self, shape: Shape, pool: Pool, rows: Numbers) -> Iterator[Place]:
        """`Openings` would decide between pilots and forwarding for good, and ration what is sent in one pass."""
        state, cost = self.state, budget.limit_core_s(pool, shape)
        if pool.problem is not None or self.now < pool.paused_until or shape.key in pool.stalled:
            return
        is_piloted = pool.terms.mode == "pilot" and pilots.suits(state, pool, shape, 1, self.now)
        left_core_s = budget.left_core_s(state, pool)
        for holding in placement.holdings(state, shape, pool, rows):
            spent = self._spent_core_s.get(pool, 0) + cost
            is_full = len(pool.forwards) + self._native_jobs[pool] >= forwarding.max_jobs(pool)
            load = load_of(need for _, need in holding)
            if (is_full and not is_piloted) or spent > left_core_s:
                return
            if not openings.allowance(state, shape, pool, load, self.now):
                return
            self._spent_core_s[pool] = spent
            self._native_jobs[pool] += not is_piloted
            yield pool, holding, 1

    def _take(self, shape: Shape, claim: Claim, pool: Pool, holding: Holding, count: int) -> None:
        state = self.state
        if pool.terms.forwards:
            placement.hold(state, holding, count)
            self.callback(placement.hold, state, holding, -count)
        else:
            nodes = {state.nodes[row].name: need for row, need in holding}
            holds.occupy(state, shape, pool.name, nodes, count)
            self.callback(holds.occupy, state, shape, pool.name, nodes, -count)
        state.books.set(claim, count, count, self.now)
        self.callback(state.books.set, claim, 0, 0, self.now)
        for row, _ in holding:  # What a reservation leaves to spare is given out only once.
            self._closed[row] |= row in state.reserved and state.reserved[row][0].purpose is not Purpose.KEPT
