"""One pass over the waiting work, the most deserving first. For each job in its turn:

1. start tasks where there is room now, on an agent or in a batch pool;
2. let agents that are busy with its shape fetch more ahead;
3. make room by preemption, if it may;
4. put a few in the backlog of each batch pool that fits;
5. reserve the nodes that will be ready soonest.

A job that is pending in a batch pool has had its turn, and moves if there is room for it elsewhere.
"""

import math
from collections.abc import Generator, Iterator

import numpy as np

from anyq.core import (
    fit,
    forecast,
    forwarding,
    inventory,
    lanes,
    leases,
    lines,
    placement,
    preemption,
    quota,
    reservations,
    tasks,
)
from anyq.core.capacity import EVERY_ROW
from anyq.core.model import Attempt, Job
from anyq.core.openings import Openings, Place
from anyq.core.state import UNKNOWN_RUN_S, Arena, Forward, Lane, Pool, Purpose, Reach, Shape, State
from anyq.core.waiting import Waiting


class Pass:
    def __init__(self, state: State, now: float, most: int) -> None:
        self.state, self.now, self.table = state, now, state.nodes
        self.last_attempt = state.counters.attempt + most
        self.openings = Openings(state, now)
        self.waiting = Waiting(self.openings)
        self.places: dict[str, tuple[int, Iterator[Place]]] = {}  # By shape, for one job.
        self.roomiest: dict[Reach | Arena, tuple[int, int, int]] = {}  # A row, its free cores, and `releases` then.
        self.turned_away: dict[tuple[Reach, object], tuple[float, float]] = {}  # The shortest of each size.
        self.ranking: set[Shape] = set()
        self.hungry: dict[str, list[Lane]] = {}
        self.stuck: set[tuple[str, str]] = set()  # Shapes, and pools that they cannot leave.

    def run(self, arenas: list[Arena]) -> Generator[None, None, bool]:
        """Step by step. In the end, say whether another pass could do more."""
        state, first_attempt = self.state, self.state.counters.attempt
        moved, state.moved = state.moved, []
        for number, key in moved:  # Before other pending jobs are moved for the same room.
            if number in state.jobs and key in state.waiting:
                self._start(state.jobs[number], state.waiting[key], 1)
        for pool in [each for each in state.batch_pools if each.suitors]:
            pool.suitors = {key: each for key, each in pool.suitors.items() if self._still_waits(pool, *each)}
        moves = [
            each
            for pool in state.batch_pools
            for key in pool.pending
            for each in forwarding.movable(state, pool, key, self.now)
        ]
        moves.sort(key=lambda each: state.jobs[each.attempt.job].order)
        kinds = {each: (each.attempt.shape, *state.jobs[each.attempt.job].order[:2]) for each in moves}
        outranked = {kind: self._is_outranked(each) for kind, each in {v: k for k, v in kinds.items()}.items()}
        is_late = {each: outranked[kind] for each, kind in kinds.items()}
        for each in [each for each in moves if not is_late[each]]:
            self._move(each)
        for arena in arenas:
            yield from self._serve_arena(arena)
        for each in [each for each in moves if is_late[each]]:
            self._move(each)
        kept = [each for each in reservations.everything(state) if each.purpose is Purpose.KEPT]
        for unused in kept:
            state.agent_at(next(iter(unused.needs))).kept_since = None
            reservations.release(state, unused, self.now)
        has_resumed = bool(state.dozing) and self.waiting.resume()
        if state.fed:
            self._settle_lanes()
        is_partial = self.openings.has_deferred and first_attempt < state.counters.attempt
        if is_partial or kept or has_resumed or self.last_attempt <= state.counters.attempt:
            self.table.stirred = EVERY_ROW
        return bool(is_partial or kept or has_resumed) and state.counters.attempt < self.last_attempt

    def _serve_arena(self, arena: Arena) -> Iterator[None]:
        state = self.state
        arena.is_restless = False
        if state.brisk:
            state.brisk = {key: shape for key, shape in state.brisk.items() if shape.lanes or shape.arena}
        if arena.widths and not self._is_over(arena):
            turns = lines.Turns(state, arena, self.now)
            try:
                yield from self._take_turns(turns)
            finally:
                turns.close()
        if not arena.widths and arena in state.arenas:
            state.arenas.remove(arena)

    def _take_turns(self, turns: lines.Turns) -> Iterator[None]:
        state, arena, counters = self.state, turns.arena, self.state.counters
        is_settling, backfills = inventory.is_settling(state, self.now), state.books.terms.rules.backfills
        for turn in turns:
            if turn is not None:
                job, shape, at_most = turn
                must_wait = shape.demand.rank and (is_settling or not self._may_rank(shape))
                if must_wait or shape.refused:
                    arena.is_restless = True
                last_attempt = counters.attempt
                wants_another = not must_wait and self._serve(job, shape, at_most)
                turns.taken(counters.attempt > last_attempt, wants_another)
                if not wants_another and not backfills and tasks.startable(job, shape, 1):
                    self.openings.usable[shape.reach.rows] = False
                if not arena.widths or counters.attempt >= self.last_attempt or self._is_over(arena):
                    return
            yield

    def _may_rank(self, shape: Shape) -> bool:
        """A Rank should see every node. But if nodes change faster than they are matched, each verdict is used once."""
        if shape.has_new_verdict:
            shape.has_new_verdict = False
            self.ranking.add(shape)
        return shape in self.ranking or inventory.is_current(self.state, shape, 0)

    def _has_free(self, rows: Reach | Arena, cpus: int) -> bool:
        """Whether any usable node has so many cores free."""
        row, most, releases = self.roomiest.get(rows) or (0, 0, -1)
        if releases == self.table.releases and most < cpus:
            return False
        if most and self.table.free["cpus"].item(row) >= cpus and self.openings.usable.item(row):
            return True
        row, most = self.openings.roomiest(rows.mask)
        self.roomiest[rows] = (row, most, self.table.releases)
        return most >= cpus

    def _is_over(self, arena: Arena) -> bool:
        """Whether the rest of the line could get nothing."""
        if self._has_free(arena, min(arena.widths)) or preemption.is_possible(self.state):
            return False
        if arena.bits & ~self.openings.contested and any(each.arena is arena for each in self.state.brisk.values()):
            return False
        return not any(forwarding.may_take_more(pool, self.now) for pool in arena.batch_pools)

    def _serve(self, job: Job, shape: Shape, at_most: int) -> bool:
        """Say whether the shape may get more in another turn."""
        state, waiting = self.state, self.waiting
        if shape.refused:
            inventory.forget_refusals(state, shape, self.now - inventory.REFUSAL_LASTS_S)
        reach = fit.reach(state, shape)
        if self._has_free(reach, shape.least_need["cpus"]) and self._start(job, shape, at_most):
            return True
        if shape.key in state.brisk:
            self._fetch_ahead(job, shape)
        if not tasks.startable(job, shape, 1) or waiting.preempt(job, shape, at_most):
            return True
        if reach.batch_pools and self._join_backlogs(job, shape, at_most):
            return True
        allowed = waiting.ration(job, shape)
        waiting.contest(job, shape)
        return allowed > 0 and waiting.reserve(job, shape, self._has_free(reach, 1), allowed)

    def _start(self, job: Job, shape: Shape, at_most: int) -> bool:
        """Say whether the job got all that it may have in this turn."""
        state, lengths = self.state, self._lengths(job, shape) if self.state.reserved else None
        shortest = lengths and self.turned_away.get((shape.reach, shape.size))
        if lengths and shortest and lengths[0] >= shortest[0] and lengths[1] >= shortest[1]:
            return False
        if is_fresh := self.places.get(shape.key, (0,))[0] != job.id:
            self.places[shape.key] = (job.id, self.openings.all_places(job, shape))
        places = self.places[shape.key][1]
        left = tasks.startable(job, shape, min(at_most, self.last_attempt - state.counters.attempt))
        while left:
            if (place := next(places, None)) is None:
                if self.openings.havens and not is_fresh:  # Others' starts have moved what is kept clear.
                    del self.places[shape.key]
                    return self._start(job, shape, left)
                if lengths:
                    self.turned_away[shape.reach, shape.size] = lengths
                return False
            pool, holding, room = place
            count = min(left, room)
            if pool.terms.forwards:
                forwarding.send(state, pool, job, shape, holding, self.now)
            else:
                self._start_on_agents(job, shape, holding, count)
            left -= count
        return True

    def _lengths(self, job: Job, shape: Shape) -> tuple[float, float] | None:
        """Its limit and the gap that it needs, if nothing else tells it from other tasks of its size."""
        state, terms = self.state, self.state.books.terms
        if len(state.reserved) < 2 or shape.reservations or job.priority or shape.reach.batch_pools:
            return None
        if self.openings.has_deadlines or terms.restrains or preemption.is_possible(state) or state.has_node_ranks:
            return None
        gap_s = terms.rules.gap_s(shape.demand, forecast.past(state, shape), False)
        return shape.demand.request.get("time_s", math.inf), gap_s

    def _start_on_agents(self, job: Job, shape: Shape, holding: placement.Holding, count: int) -> None:
        state, now = self.state, self.now
        first, peers = (
            state.agent_at(holding[0][0]),
            [state.agent_at(row) for row, _ in holding[1:]] if shape.may_span else [],
        )
        for agent in (first, *peers) if state.reserved else ():
            reservations.used(
                state, agent.node.row, job, shape, fit.need_on_agent(state, shape, agent.node), count, now
            )
        lane = lanes.lane_of(state, first, shape, now)
        lanes.open_slots(state, lane, count, now)
        lanes.give(state, lane, job, count, now, peers)
        if shape.demand.flavour:
            self._start_vm(job, next(reversed(lane.attempts.values())))
        self.hungry.pop(shape.key, None)
        shape.promise = None
        if shape.reservations:
            reservations.trim(state, shape, now)

    def _start_vm(self, job: Job, attempt: Attempt) -> None:
        quota.placed(self.state, job, attempt, self.now)
        if job.is_lease:
            leases.started(self.state, job, attempt, self.now)

    def _fetch_ahead(self, job: Job, shape: Shape) -> None:
        state = self.state
        if job.throttle is not None or shape.run_s == UNKNOWN_RUN_S:
            return
        if shape.key not in self.hungry:
            feedable = self.openings.feedable(job, shape)
            self.hungry[shape.key] = [lane for lane in shape.lanes if feedable[lane.agent.node.row]]
        hungry = self.hungry[shape.key]
        while hungry and tasks.startable(job, shape, 1):
            lane, row = hungry[-1], hungry[-1].agent.node.row
            is_wanted = self.openings.contested >> row & 1 or row in state.reserved or lane.agent.suspended
            appetite = 0 if is_wanted or self._is_over_a_limit(shape) else lanes.appetite(lane)
            if appetite > 0:
                lanes.give(state, lane, job, tasks.startable(job, shape, appetite), self.now)
            else:
                hungry.pop()

    def _is_over_a_limit(self, shape: Shape) -> bool:
        """As it may be when the limit has just been lowered."""
        capped = self.state.books.payer(shape.demand).capped
        return any(account.counted[each] > amount for account in capped for each, amount in account.limits)

    def _join_backlogs(self, job: Job, shape: Shape, at_most: int) -> bool:
        """Say whether the job got all that it may have in this turn."""
        state, left = self.state, {}
        for pool in sorted(shape.reach.batch_pools, key=lambda pool: pool.backlog_wait_s or 0):
            if not forwarding.betters(state, pool, job, shape):
                if self.openings.allowance(shape, pool, shape.load):
                    forwarding.overtake(state, pool, job, shape)
                count = forwarding.backlog_vacancies(pool, shape, self.now)
                left[pool] = count if count and self.openings.may_forward(shape, pool) else 0
        for turn in range(max(left.values(), default=0)):
            for pool, count in left.items():
                if turn < count and self.openings.may_forward(shape, pool):
                    forwarding.send(state, pool, job, shape, [], self.now)
                    at_most -= 1
                    if not at_most or not tasks.startable(job, shape, 1):
                        return True
        for pool in [each for each in left if self.openings.allowance(shape, each, shape.load)]:
            key = (state.books.payer(shape.demand).member, shape.reach.bits, shape.load[0])
            if key not in pool.suitors or job.order < pool.suitors[key][0].order:
                pool.suitors[key] = (job, shape)
        return False

    def _still_waits(self, pool: Pool, job: Job, shape: Shape) -> bool:
        if not tasks.startable(job, shape, 1) or pool not in fit.reach(self.state, shape).batch_pools:
            return False
        return self.openings.allowance(shape, pool, shape.load) > 0

    def _is_outranked(self, forward: Forward) -> bool:
        state = self.state
        job, shape = state.jobs[forward.attempt.job], state.shapes[forward.attempt.shape]
        fit.reach(state, shape)
        rivals = (line.turns[0] for arena in state.arenas for line in arena.lines.values() if line.turns)
        borrows = state.books.payer(shape.demand).group.is_borrowing(shape.load)
        return any(
            turn[4] in state.jobs and _outranks(state, state.jobs[turn[4]], turn[-1], job, shape, borrows)
            for turn in rivals
        )

    def _move(self, forward: Forward) -> None:
        state, attempt = self.state, forward.attempt
        job, shape = state.jobs[attempt.job], state.shapes[attempt.shape]
        if attempt.stop or (attempt.shape, attempt.pool) in self.stuck or tasks.startable(job, shape, 1):
            return
        state.books.set(forward.claim, 0, 0, self.now)  # It is not in its own way.
        rows = self.openings.open_rows(job, shape)
        rows = rows[~np.isin(rows, state.pools[attempt.pool].rows)]
        if place := next(self.openings.places(job, shape, rows), None):
            forwarding.move(state, forward, place[1], self.now)
        else:
            self.stuck.add((attempt.shape, attempt.pool))
            self.waiting.contest(job, shape)
        state.books.set(forward.claim, 1, 0, self.now)

    def _settle_lanes(self) -> None:
        """Find slots for attempts that were fetched ahead and are not getting their turn."""
        state, openings = self.state, self.openings
        for lane in list(state.fed):
            shape, row = lane.shape, lane.agent.node.row
            if lane.surplus <= 0 or not self.table.up[row]:
                del state.fed[lane]
                continue
            job, quiet_s = state.jobs[next(reversed(lane.attempts.values())).job], self.now - lane.moved_at
            rows = openings.open_rows(job, shape)
            rows = rows[fit.overview(state).on_agent[rows]]
            pool = state.pools[lane.agent.node.pool]
            if row in rows and (here := openings.room_on_agent(job, shape, pool, row, lane.need)):
                reservations.used(state, row, job, shape, lane.need, min(here, lane.surplus), self.now)
                lanes.open_slots(state, lane, min(here, lane.surplus), self.now)
            elif not lane.slots or quiet_s > 2 * lanes.short_s(lane) or not openings.usable[row]:
                shape.run_s = UNKNOWN_RUN_S
                lanes.recall_surplus(state, lane, lane.surplus)
            elif not lane.recalling and (place := next(openings.places(job, shape, rows), None)):
                elsewhere = placement.room_in(state, shape, rows, shape.need).sum()
                lanes.recall_surplus(state, lane, min(lane.surplus, max(place[2], int(elsewhere))))


def _outranks(state: State, job: Job, shape: Shape, rival: Job, other: Shape, rival_borrows: bool) -> bool:
    return bool(shape.reach.bits & other.reach.bits) and forwarding.outranks(
        state, job, shape, rival, other, rival_borrows
    )
