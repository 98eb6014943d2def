"""One pass over the waiting work, the most deserving first. For each job in turn:

1. start tasks where there is room now, on an agent or in a batch pool;
2. let agents that are busy with its shape fetch more ahead;
3. put a few in the backlog of each batch pool that fits.

A job that is pending in a batch pool takes its turn too, and moves if there is room for it elsewhere.
"""

from collections.abc import Iterator
from heapq import heappop

import numpy as np

from anyq.core import budget, fit, forwarding, health, inventory, lanes, pilots, placement, provision, tasks
from anyq.core.capacity import Mask, Numbers
from anyq.core.model import Job
from anyq.core.placement import Holding
from anyq.core.state import UNKNOWN_RUN_S, Agent, Forward, Lane, Pool, Shape, State
from anyq.nodes import Amounts

PROVISION_EVERY_S = 0.25
MAX_ASSIGNED = 20_000  # In one pass, so that requests are answered in between.
RESERVATION_CANDIDATES = 16


def run(state: State, now: float) -> None:
    while state.sleepers and state.sleepers[0][0] <= now:
        if job := state.jobs.get(heappop(state.sleepers)[1]):
            job.begin_at = None
            tasks.changed(state, job, now)
    health.review(state, now)
    if state.fed or state.waiting or any(pool.pending for pool in state.pools.values()):
        while _Pass(state, now).run():
            pass
    if now >= state.provision_at and any(pool.terms.mode != "forward" or pool.pilots for pool in state.pools.values()):
        pilots.choose_ways(state, now)
        is_at_work = any(pool.pilots or pool.piloted for pool in state.pools.values())
        state.provision_at = now + PROVISION_EVERY_S * is_at_work + len(state.waiting) / 1000
        pilots.tend(state, now)
        provision.run(state, now)


def is_restless(state: State) -> bool:
    """Whether time alone may bring a decision."""
    has_pending = any(pool.pending or pool.pilots for pool in state.pools.values())
    return bool(has_pending or state.waiting or state.fed or state.sleepers or state.suspects)


def _least(needs: list[Amounts]) -> Amounts:
    return {name: min(need.get(name, 0) for need in needs) for name in needs[0]} if needs else {"cpus": 1}


class _Pass:
    def __init__(self, state: State, now: float) -> None:
        self.state, self.now, self.table = state, now, state.nodes
        self.last_attempt = state.counters.attempt + MAX_ASSIGNED
        self.usable = self.table.up & ~self.table.barred
        for agent in state.agents.values():
            if agent.is_draining or (agent.pilot and agent.pilot.stop):
                self.usable[agent.node.row] = False
        self.on_agent = np.zeros(len(self.table), np.bool_)
        self.contested = np.zeros(len(self.table), np.bool_)  # Rows that more deserving work is waiting for.
        self.delay_s = np.zeros(len(self.table))
        self.batch_pools = [pool for pool in state.pools.values() if pool.terms.forwards]
        self.batch_pools.sort(key=lambda pool: pool.backlog_wait_s or 0)
        for pool in state.pools.values():
            self.on_agent[pool.rows] = not pool.terms.forwards
        for pool in self.batch_pools:
            for kind, rows in zip(pool.classes, pool.class_rows, strict=True):
                self.delay_s[rows] = 1 + pool.prompt_wait_s + (0 if kind.is_default else 1e-3)
        self.places: dict[str, Iterator[tuple[Pool, Holding, int]]] = {}
        self.hungry: dict[str, list[Lane]] = {}
        self.stuck: set[tuple[str, str]] = set()  # Shapes, and pools that they cannot leave.
        self.outranking: dict[Pool, tuple[tuple[bool, int], Mask]] = {}  # The highest priority that waits for each.
        self.most_free: Amounts | None = None
        self.may_reserve = True
        self.has_deferred = False
        self.favourite: np.ndarray | None = None

    def run(self) -> bool:
        """Say whether another pass could do more."""
        state, first_attempt = self.state, self.state.counters.attempt
        settling = inventory.is_settling(state, self.now)
        self._learn_favourites()
        moves = [
            each
            for pool in self.batch_pools
            for key in pool.pending
            for each in forwarding.movable(state, pool, key, self.now)
        ]
        moves.sort(key=lambda each: state.jobs[each.attempt.job].order, reverse=True)
        blocked: list[tuple[Shape, Job]] = []
        while state.counters.attempt < self.last_attempt and (turn := tasks.next_turn(state)):
            job, shape = turn
            while moves and state.jobs[moves[-1].attempt.job].order < job.order:
                self._move(moves.pop())
            if self._is_hopeless(shape):
                blocked.append((shape, job))
                continue
            if shape.refused:
                inventory.forget_refusals(shape, self.now - inventory.REFUSAL_LASTS_S)
            must_wait = shape.demand.rank and (settling or not inventory.is_current(state, shape, 0))
            if not must_wait and self._serve(job, shape):
                tasks.await_turn(state, shape, job)
                continue
            blocked.append((shape, job))
            self.most_free = self._what_is_left(len(blocked))
            if self.most_free is not None and self._exceeds(state.least_need):
                break
        if not state.turns:
            state.least_need = _least([shape.least_need for shape, _ in blocked])
        for shape, job in blocked:
            tasks.await_turn(state, shape, job)
        while moves:
            self._move(moves.pop())
        self._settle_lanes()
        return self.has_deferred and first_attempt < state.counters.attempt < self.last_attempt

    def _what_is_left(self, blocked: int) -> Amounts | None:
        """The most that any node has free, once a start is all that the rest of the line could get."""
        if (self.usable & self.on_agent & ~self.contested).any():
            return None
        if any(forwarding.has_backlog_room(pool, self.now) for pool in self.batch_pools):
            return None
        self.may_reserve &= blocked < RESERVATION_CANDIDATES
        rows = self.usable & (self.table.free["cpus"] > 0)
        return {name: int(column[rows].max(initial=0)) for name, column in self.table.free.items()}

    def _exceeds(self, need: Amounts) -> bool:
        return any(amount > (self.most_free or {}).get(name, 0) for name, amount in need.items())

    def _is_hopeless(self, shape: Shape) -> bool:
        return self.most_free is not None and not self.may_reserve and self._exceeds(shape.least_need)

    def _serve(self, job: Job, shape: Shape) -> bool:
        """Say whether the job got all that it may have, so that the next of its shape has a chance."""
        for step in (self._start, self._fetch_ahead, self._join_backlogs):
            if tasks.startable(job, shape, 1):
                step(job, shape)
        if not tasks.startable(job, shape, 1):
            return True
        self._wait(job, shape)
        return False

    def _start(self, job: Job, shape: Shape) -> None:
        state = self.state
        while tasks.startable(job, shape, 1):
            if shape.key not in self.places:
                self.places[shape.key] = self._places(shape, self._open_rows(shape))
            place = next(self.places[shape.key], None)
            if place is None:
                return
            pool, holding, room = place
            if pool.terms.forwards:
                forwarding.send(state, pool, job, shape, holding, self.now)
                continue
            lane = lanes.lane_of(self._agent(holding[0][0]), shape, self.now)
            count = tasks.startable(job, shape, room)
            lanes.open_slots(state, lane, count, self.now)
            lanes.give(state, lane, job, count, self.now)
            self.hungry.pop(shape.key, None)
            if state.counters.attempt >= self.last_attempt:
                return

    def _open_rows(self, shape: Shape) -> Numbers:
        rows = self._lasting(shape, fit.fitting(self.state, shape) & self.usable & (self.table.free["cpus"] > 0))
        if self.favourite is not None:
            is_favourite = self._node_rank(shape, rows) >= self.favourite[rows]
            self.has_deferred |= not is_favourite.all()
            rows = rows[is_favourite]
        return rows

    def _lasting(self, shape: Shape, mask: Mask) -> Numbers:
        """The rows that have life enough left for a task."""
        rows, needs_s = np.flatnonzero(mask), shape.expected_s
        if needs_s is not None:
            return rows[self.table.ends_at[rows] >= self.now + needs_s]
        return rows[self.table.last_gamble_at[rows] >= (np.inf if shape.demand.must_finish else self.now)]

    def _may_forward(self, shape: Shape, pool: Pool) -> bool:
        if not forwarding.vacancies(pool, self.now) or pilots.choose_way(self.state, pool, shape, self.now):
            return False
        return budget.allows(self.state, pool, shape)

    def _places(self, shape: Shape, rows: Numbers) -> Iterator[tuple[Pool, Holding, int]]:
        """Each place with room, best first, for as long as it has any, and how many tasks it has room for."""
        state, table = self.state, self.table
        if len(rows) and "ranks" not in shape.demand.request and "nodes" not in shape.demand.request:
            rows = rows[placement.room_in(state, shape, rows, shape.need) > 0]
        if not len(rows):
            return
        ordered = placement.best_first(state, shape, rows, self.delay_s)
        seen: set[tuple[str, float]] = set()
        for row in ordered:
            node, here = table[row], np.array([row])
            pool = state.pools[node.pool]
            if not pool.terms.forwards:
                while self.usable[row] and (room := int(placement.room_in(state, shape, here, shape.need)[0])):
                    yield pool, [(row, shape.need_on(node.kind))], room
                continue
            rank = float(placement.rank_of(shape, here)[0])
            if (pool.name, rank) not in seen and shape.key not in pool.stalled:
                seen.add((pool.name, rank))
                ranked = np.array(ordered)
                ranked = ranked[np.isin(ranked, pool.rows) & (placement.rank_of(shape, ranked) >= rank)]
                for holding in placement.holdings(state, shape, pool, ranked):
                    if not self._may_forward(shape, pool):
                        break
                    yield pool, holding, 1

    def _fetch_ahead(self, job: Job, shape: Shape) -> None:
        if job.throttle is not None or shape.run_s == UNKNOWN_RUN_S:
            return
        if shape.key not in self.hungry:
            rows = self._lasting(shape, fit.fitting(self.state, shape) & self.usable & self.on_agent & ~self.contested)
            found = (self._agent(row).lanes.get(shape.key) for row in rows.tolist() if self._is_welcome(shape, row))
            self.hungry[shape.key] = [lane for lane in found if lane]
        hungry = self.hungry[shape.key]
        while hungry and tasks.startable(job, shape, 1):
            appetite = 0 if self.contested[hungry[-1].agent.node.row] else lanes.appetite(hungry[-1])
            if appetite > 0:
                lanes.give(self.state, hungry[-1], job, tasks.startable(job, shape, appetite), self.now)
            else:
                hungry.pop()

    def _join_backlogs(self, job: Job, shape: Shape) -> None:
        fits, left = fit.fitting(self.state, shape), {}
        for pool in self.batch_pools:
            if fits[pool.rows].any():
                wanted = self.outranking.get(pool)
                if wanted is None or wanted[0] == job.order[:2] or not (wanted[1] & fits)[pool.rows].any():
                    forwarding.overtake(self.state, pool, job, shape)
                    left[pool] = forwarding.backlog_vacancies(pool, shape, self.now) * self._may_forward(shape, pool)
        for turn in range(max(left.values(), default=0)):
            for pool, count in left.items():
                if turn < count and tasks.startable(job, shape, 1) and budget.allows(self.state, pool, shape):
                    forwarding.send(self.state, pool, job, shape, [], self.now)
        if tasks.startable(job, shape, 1):
            self.outranking = dict.fromkeys(left, (job.order[:2], fits)) | self.outranking

    def _move(self, forward: Forward) -> None:
        attempt = forward.attempt
        job, shape = self.state.jobs[attempt.job], self.state.shapes[attempt.shape]
        if attempt.stop or (attempt.shape, attempt.pool) in self.stuck or tasks.startable(job, shape, 1):
            return
        rows = self._open_rows(shape)
        if place := next(self._places(shape, rows[~np.isin(rows, self.state.pools[attempt.pool].rows)]), None):
            forwarding.move(self.state, forward, place[1], self.now)
        else:
            self.stuck.add((attempt.shape, attempt.pool))
            self._wait(job, shape)

    def _wait(self, job: Job, shape: Shape) -> None:
        """Keep less deserving work from holding on to the agents that this job waits for."""
        wanted = np.zeros_like(self.on_agent)
        wanted[self._lasting(shape, fit.fitting(self.state, shape) & self.on_agent)] = True
        self.contested |= wanted
        if self.may_reserve and (shape.whole_node or shape.need != {"cpus": 1}) and wanted.any():
            row = self._row_to_reserve(job, shape, wanted & self.usable)
            shape.reserved_row = row
            if row is not None:
                self.usable[row] = self.may_reserve = False

    def _row_to_reserve(self, job: Job, shape: Shape, wanted: Mask) -> int | None:
        """A node that would have room but for less deserving work, which must not keep a wide job out for ever."""
        rows = np.flatnonzero(wanted)
        candidates: list[int] = rows[np.argsort(-self.table.free["cpus"][rows])[:RESERVATION_CANDIDATES]].tolist()
        if shape.reserved_row is not None and wanted[shape.reserved_row]:
            candidates.insert(0, shape.reserved_row)
        for row in candidates:
            agent = self._agent(row)
            missing = {name: n - int(self.table.free[name][row]) for name, n in shape.need_on(agent.node.kind).items()}
            if max(missing.values()) <= 0:
                continue
            for lane in agent.lanes.values():
                in_slots = (each for each, _ in zip(lane.attempts.values(), range(lane.slots), strict=False))
                behind = sum(self.state.jobs[each.job].order > job.order for each in in_slots)
                missing = {name: amount - behind * lane.need.get(name, 0) for name, amount in missing.items()}
            if max(missing.values()) <= 0:
                return row
        return None

    def _settle_lanes(self) -> None:
        """Find slots for attempts that were fetched ahead and are not getting their turn."""
        state = self.state
        for lane in list(state.fed):
            shape, row = lane.shape, lane.agent.node.row
            if lane.surplus <= 0 or not self.table.up[row]:
                del state.fed[lane]
                continue
            quiet_s = self.now - lane.moved_at
            rows = self._open_rows(shape)
            room = placement.room_in(state, shape, rows, shape.need) if len(rows) else rows
            if here := int(room[rows == row].sum()):
                lanes.open_slots(state, lane, min(here, lane.surplus), self.now)
            elif not lane.slots or quiet_s > 2 * lanes.short_s(lane) or not self.usable[row]:
                shape.run_s = UNKNOWN_RUN_S
                lanes.recall_surplus(state, lane, lane.surplus)
            elif not lane.recalling and (elsewhere := int(room[self.on_agent[rows]].sum())):
                lanes.recall_surplus(state, lane, min(lane.surplus, elsewhere))

    def _learn_favourites(self) -> None:
        """For each agent, the highest Rank that it gives to waiting work that it has room for, and to any."""
        if not self.state.has_node_ranks:
            return
        shapes = [shape for shape in list(self.state.waiting.values()) if tasks.first_in_line(self.state, shape)]
        self.favourite, self.longed_for = np.full((2, len(self.table)), -np.inf)
        for shape in shapes:
            rows = np.flatnonzero(fit.fitting(self.state, shape) & self.on_agent)
            if len(rows):
                self.longed_for[rows] = np.maximum(self.longed_for[rows], self._node_rank(shape, rows))
                rows = rows[placement.room_in(self.state, shape, rows, shape.need) > 0]
                self.favourite[rows] = np.maximum(self.favourite[rows], self._node_rank(shape, rows))

    def _is_welcome(self, shape: Shape, row: int) -> bool:
        return self.favourite is None or bool(self._node_rank(shape, np.array([row]))[0] >= self.longed_for[row])

    def _node_rank(self, shape: Shape, rows: Numbers) -> np.ndarray:
        return placement.scores(shape.verdict.node_rank if shape.verdict else None, rows)

    def _agent(self, row: int) -> Agent:
        node = self.table[row]
        return self.state.agents[node.pool, node.name]
