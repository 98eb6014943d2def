"""Pilots that give their room back to the batch pool, because more deserving work of somebody else's waits for it.

Each review imagines the exchange afresh. A pilot that yields takes no tasks, and is sent away only once it is empty, so
until then it goes back to work if its room is no longer wanted.
"""

import math
from collections import Counter
from enum import Enum

import numpy as np
from msgspec import Struct

from anyq.core import budget, fit, forwarding, lanes, openings, pilots, preemption, tasks
from anyq.core.accounts import CPUS, IN_A_PILOT, Account, Load, Payer
from anyq.core.capacity import Numbers
from anyq.core.model import Attempt, Job, Stop, host_name
from anyq.core.standings import Standings
from anyq.core.state import Agent, Pool, Reach, Shape, State

REVIEW_S = 5
MAX_SUITORS = 50  # The most deserving, in one review.
MIN_WAIT_S = 10  # Until then, work may well find other room.
TURN_IN_TASKS = 4  # A pilot that only takes turns with others runs this many in a row, or draining would cost too much.
TURN_RATIO = 1.25  # And it must have had this much more than they have.
FUTILE_S = 1800  # No more room is made for this long, if the last that was made went to somebody else.


class Ground(Enum):
    RANK = "it is nice, or of lower priority"
    ALLOCATION = "it is borrowing"
    SHARE = "it is well above its share"


class Suitor(Struct):
    """One user's like tasks that wait for a pool."""

    job: Job
    shape: Shape
    payer: Payer
    count: int = 0


class Tenant(Struct):
    """A pilot at work."""

    attempt: Attempt
    agents: list[Agent]
    payer: Payer
    load: Load
    rows: list[int]  # Of its agents' nodes in the batch pool.
    running: list[Attempt]
    is_nice: bool
    is_yielding: bool


def run(state: State, now: float) -> None:
    crews: dict[str, dict[int, list[Agent]]] = {}
    is_due = now >= state.yielding_at
    for agent in state.agents.values():
        if agent.pilot and (is_due or agent.yields_to):
            crews.setdefault(agent.pilot.pool, {}).setdefault(agent.pilot.id, []).append(agent)
    if is_due:
        state.yielding_at, standings = now + REVIEW_S, _Claims(state, now)
        for pool in state.batch_pools:
            pool.promised_rows, pool.promised_to = 0, set()
            if pool.name in crews:
                _Review(standings, pool, list(crews[pool.name].values())).carry_out()
    for name, crew in ((name, crew) for name, found in crews.items() for crew in found.values()):
        staying = [agent for agent in crew if not agent.is_draining]
        if staying and staying[0].yields_to and not any(agent.lanes for agent in crew):
            state.pools[name].room_made_at.setdefault(staying[0].yields_to, now)
            for agent in staying:
                lanes.drain(state, agent)


class _Claims(Standings):
    """Who should make way for whom."""

    def __init__(self, state: State, now: float) -> None:
        super().__init__(state.books, now)
        self.state = state
        self.served: Counter[str] = Counter()  # Queued tasks that an earlier pool makes room for, by shape.

    def owed_by(self, suitor: Suitor, tenant: Tenant) -> int:
        return 0 if suitor.job.nice else self.owed(suitor.payer, suitor.shape.load, tenant.payer)

    def turn(self, suitor: Suitor) -> tuple[object, ...]:
        payer, job = suitor.payer, suitor.job
        return (self.place(payer, suitor.shape.load, job.nice), -payer.priority[1], self.level(payer.member), job.id)

    def ground(self, suitor: Suitor, tenant: Tenant) -> Ground | None:
        """Why the pilot should leave. It is never such that the two would then change places again."""
        ours, theirs = suitor.payer, tenant.payer
        if ours.member is theirs.member:
            return None
        if suitor.job.nice != tenant.is_nice:
            return Ground.RANK if tenant.is_nice else None
        keeps_shares = self.books.terms.rules.keeps_shares
        if keeps_shares and not tenant.is_nice and not self.borrows(theirs, tenant.load, ours):
            return None
        if ours.group is not theirs.group and self.owed_by(suitor, tenant):
            return Ground.ALLOCATION
        rank = int(ours.group is theirs.group)  # Users' priorities count within a group.
        if ours.priority[rank] != theirs.priority[rank]:
            return Ground.RANK if ours.priority[rank] > theirs.priority[rank] else None
        return Ground.SHARE if keeps_shares and self._is_above_share(suitor, tenant) else None

    def _is_above_share(self, suitor: Suitor, tenant: Tenant) -> bool:
        books, paths = self.books, [(*reversed(each.path), each.member) for each in (suitor.payer, tenant.payer)]
        ours, theirs = next((one, other) for one, other in zip(*paths, strict=False) if one is not other)
        if not tenant.is_yielding and self.past_level(ours) >= self.past_level(theirs):
            return False
        moved = min(books.cores(tenant.load), suitor.count * books.cores(suitor.shape.load))
        if self.level(theirs, -moved) >= self.level(ours, moved):
            return True
        # There are too few pilots to go round, so they take turns.
        shapes = {self.state.shapes[each.shape] for each in tenant.running}
        longest_s = max((each.longest_s or each.expected_s or 0 for each in shapes), default=0)
        turn_s = max(self.state.pools[tenant.attempt.pool].terms.pilot_time_s, TURN_IN_TASKS * longest_s)
        has_had_turn = tenant.is_yielding or self.now - (tenant.attempt.started_at or self.now) >= turn_s
        is_behind = TURN_RATIO * self.past_level(ours) < self.past_level(theirs)
        return has_had_turn and is_behind and self.of(ours).claimed[CPUS] <= 0


class _Review:
    def __init__(self, standings: _Claims, pool: Pool, crews: list[list[Agent]]) -> None:
        self.standings, self.state, self.now = standings, standings.state, standings.now
        self.pool, self.crews = pool, crews
        self.free = {name: column.copy() for name, column in self.state.nodes.free.items()}
        self.places = pool.terms.max_pilots - len(pool.pilots)
        self.tenants: dict[int, Tenant] = {}
        self.asked: Counter[Account] = Counter()  # Cores of pilots in the backlog, by member...
        self.coming: Counter[Account] = Counter()  # ...and of those that are about to take tasks.
        self.yielding: dict[Agent, Account] = {}
        self.rows: dict[Reach, Numbers] = {}

    def carry_out(self) -> None:
        if self.pool.problem is None and self._has_rivals():
            self._find_tenants()
            suitors = self._suitors()
            while suitors and self.tenants:  # In turns, so that the first does not get all.
                suitors.sort(key=self.standings.turn)
                suitors = [each for each in suitors[:MAX_SUITORS] if self._serve(each) and each.count > 0]
        table = self.state.nodes
        for agent in (agent for crew in self.crews for agent in crew):
            was_yielding, agent.yields_to, row = agent.yields_to, self.yielding.get(agent), agent.node.row
            agent.yielding_since = agent.yielding_since if was_yielding else self.now
            if was_yielding or agent.yields_to:
                table.leaving[row] = bool(agent.yields_to or agent.is_draining or row in table.busy_hosts)
            if was_yielding and not table.leaving[row]:
                table.stirred |= 1 << row
                self.state.wake_at = self.now

    def _has_rivals(self) -> bool:
        members = {member for arena in self.state.arenas if self.pool in arena.batch_pools for member in arena.lines}
        keys = [*self.pool.pending, *(job.parts[0][1] for job in self.pool.pilots.values())]
        return len(members.union(self.state.books.payer(self.state.shapes[key].demand).member for key in keys)) > 1

    def _find_tenants(self) -> None:
        state, pool = self.state, self.pool
        crews = {crew[0].pilot.id: crew for crew in self.crews if crew[0].pilot}
        pending = [each for found in pool.pending.values() for each in found.values() if each.holding]
        for claim in (each.claim for each in pending):
            self.standings.add(state.books.payer(claim.demand), claim.load, 1)
        for job in pool.pilots.values():
            for attempt in state.attempts_of.get(job.id, {}).values():
                forward = pool.forwards.get(attempt.id)
                if forward is None or attempt.stop or not job.pilot or not job.pilot.origin:
                    continue
                payer, load, crew = state.books.payer(forward.claim.demand), forward.claim.load, crews.get(attempt.id)
                if crew is None:
                    (self.coming if attempt.started_at or forward.holding else self.asked)[payer.member] += load[CPUS]
                    continue
                rows = [pool.rows_by_name.get(host_name(agent.node.name), [-1])[0] for agent in crew]
                if -1 in rows or not all(state.nodes.up[agent.node.row] for agent in crew):
                    continue
                running = [each for agent in crew for lane in agent.lanes.values() for each in lane.attempts.values()]
                is_nice = all(state.jobs[each.job].nice for each in running) if running else job.nice
                is_yielding = any(agent.yields_to for agent in crew)
                tenant = Tenant(attempt, crew, payer, load, rows, running, is_nice, is_yielding)
                if all(agent.is_draining for agent in crew) and not running:
                    self._vacate(tenant, 1)
                elif attempt.id in job.pilot.worked:
                    self.tenants[attempt.id] = tenant

    def _suitors(self) -> list[Suitor]:
        state, pool, now = self.state, self.pool, self.now
        found: dict[object, Suitor] = {}

        def note(job: Job, shape: Shape, count: int) -> None:
            payer = state.books.payer(shape.demand)
            if count > 0 and now - job.submitted_at >= MIN_WAIT_S and not self._is_futile(payer, shape):
                key = (payer.member, job.nice, fit.reach(state, shape), shape.size, shape.key in pool.piloted)
                found.setdefault(key, Suitor(job, shape, payer)).count += count

        for key, pending in pool.pending.items():
            backlog = [each.attempt for each in pending.values() if not each.holding and not each.attempt.stop]
            if backlog and backlog[0].job > 0:
                note(state.jobs[backlog[0].job], state.shapes[key], len(backlog))
        cpus, has_budget = int(state.nodes.total["cpus"][pool.rows].sum()), budget.left_core_s(state, pool) > 0
        for shape in list(state.waiting.values()):
            if shape.demand.is_pilot or pool not in fit.reach(state, shape).batch_pools:
                continue
            member, width = state.books.payer(shape.demand).member, shape.load[CPUS]
            allowed = 0
            if shape.key in pool.piloted:
                count = pilots.slots_wanted(state, shape, cpus // width)[1]
                covered = min(max(0, count), self.coming[member] // width)
                self.coming[member] -= covered * width
                count, allowed = count - covered, self.asked[member] // width
                count = min(count, state.books.within_limits(state.books.payer(shape.demand), IN_A_PILOT)[0])
                may_ask = has_budget and now >= state.ledger(pool).paused_until
            else:
                count, may_ask = tasks.waiting_count(state, shape, cpus // width), budget.allows(state, pool, shape)
            allowed += openings.allowance(state, shape, pool, shape.load, self.now) if may_ask else 0
            if job := tasks.first_in_line(state, shape):
                note(job, shape, min(count - self.standings.served[shape.key], allowed))
        return list(found.values())

    def _is_futile(self, payer: Payer, shape: Shape) -> bool:
        """Whether the pool would not give it the room. Other people's jobs may be ahead of it there."""
        pool = self.pool
        if self.now < max(pool.paused_until, pool.paused_users.get(shape.demand.runs_as, (0,))[0]):
            return True
        unused_s = self.now - pool.room_made_at.get(payer.member, self.now)
        if unused_s > FUTILE_S:
            del pool.room_made_at[payer.member]
        return not pool.terms.is_dedicated and forwarding.MAX_PATIENCE_S < unused_s <= FUTILE_S

    def _vacate(self, tenant: Tenant, times: int) -> None:
        self.standings.add(tenant.payer, tenant.load, -times)
        self.places += times
        self._release(self.free, tenant, times)

    def _release(self, free: dict[str, Numbers], tenant: Tenant, times: int) -> None:
        for row, agent in zip(tenant.rows, tenant.agents, strict=True):
            for name in agent.node.kind.capacity.keys() & free.keys():
                free[name][self.state.nodes[row].twins] += agent.node.kind.capacity[name] * times

    def _room(self, free: dict[str, Numbers], shape: Shape, rows: Numbers) -> Numbers:
        """How many pieces of its tasks each row would take."""
        plan, total = fit.layout(shape.demand, self.pool), self.state.nodes.total
        room = np.min([free[name][rows] // amount for name, amount in plan.piece.items() if amount], axis=0)
        if shape.takes_all:
            name = "cpus" if shape.whole_node else "memory_mib"
            room = room * (free[name][rows] >= total[name][rows])
        most = 1 if plan.one_per_node and (plan.pieces > 1 or shape.takes_all) else None
        return np.clip(room, 0, most)  # type: ignore[no-any-return]

    def _rows(self, reach: Reach) -> Numbers:
        """One for each machine that would do."""
        if reach not in self.rows:
            table = self.state.nodes
            rows = self.pool.rows[(reach.mask & table.up & ~table.barred)[self.pool.rows]]
            self.rows[reach] = np.array(list({table[row].name: row for row in rows.tolist()}.values()), np.int64)
        return self.rows[reach]

    def _serve(self, suitor: Suitor) -> bool:
        """Find room for some of its tasks, and say whether there was any."""
        table, shape, member = self.state.nodes, suitor.shape, suitor.payer.member
        rows, plan = self._rows(fit.reach(self.state, shape)), fit.layout(shape.demand, self.pool)
        needs_place = shape.key in self.pool.piloted and self.asked[member] <= 0
        chosen: list[tuple[Tenant, Ground, bool]] = []
        while (room := self._room(self.free, shape, rows)).sum() < plan.pieces or (needs_place and self.places <= 0):
            tenant = self._cheapest(suitor, rows, room, [row for each, _, _ in chosen for row in each.rows])
            if tenant is None or (ground := self.standings.ground(suitor, tenant)) is None:
                for tenant, _, _ in chosen:
                    self._vacate(self.tenants.setdefault(tenant.attempt.id, tenant), -1)
                return False
            cpus, memory_mib, gpus, _ = tenant.load
            all_but_one = (cpus - 1, max(0, memory_mib - 1), max(0, gpus - 1), 0)
            chosen.append(
                (tenant, ground, self.standings.borrows(tenant.payer, tenant.load, suitor.payer, all_but_one))
            )
            self._vacate(self.tenants.pop(tenant.attempt.id), 1)
        count = min(suitor.count, int(room.max() if needs_place else room.sum()) // plan.pieces)
        for tenant, ground, is_all_borrowed in chosen:
            if ground is Ground.ALLOCATION:
                count = min(count, self.standings.owed_by(suitor, tenant))
            self.yielding |= dict.fromkeys(tenant.agents, member)
            self.pool.promised_to.add(member)
            for row in tenant.rows:
                self.pool.promised_rows |= sum(1 << int(twin) for twin in table[row].twins)
            self._evict(suitor, tenant, ground, is_all_borrowed)
        self._occupy(shape, rows, room, count * plan.pieces)
        self.standings.add(suitor.payer, shape.load, count)
        self.standings.served[shape.key] += count
        self.asked[member] -= count * shape.load[CPUS]
        self.places -= needs_place
        suitor.count -= count
        return count > 0

    def _occupy(self, shape: Shape, rows: Numbers, room: Numbers, pieces: int) -> None:
        piece = fit.layout(shape.demand, self.pool).piece
        for row, most in zip(rows[room > 0].tolist(), room[room > 0].tolist(), strict=True):
            node, taken = self.state.nodes[row], min(most, pieces)
            pieces -= taken
            for name, amount in shape.need_on(node.kind, piece).items():
                self.free[name][node.twins] -= amount * taken

    def _cheapest(self, suitor: Suitor, rows: Numbers, room: Numbers, begun: list[int]) -> Tenant | None:
        """Of the pilots that should leave, and whose leaving would help."""
        state, standings, shape = self.state, self.standings, suitor.shape
        liable = [each for each in self.tenants.values() if standings.ground(suitor, each)]
        if liable and room.sum() < fit.layout(shape.demand, self.pool).pieces:
            free = {name: column.copy() for name, column in self.free.items()}
            for each in liable:
                self._release(free, each, 1)
            better = rows[self._room(free, shape, rows) > room].tolist()
            useful = {int(twin) for row in better for twin in state.nodes[row].twins}
            liable = [each for each in liable if useful.intersection(each.rows)]

        def cost(tenant: Tenant) -> tuple[object, ...]:
            shapes = ((each, state.shapes[each.shape]) for each in tenant.running)
            ends = ((each.started_at or self.now) + (own.longest_s or own.expected_s or 0) for each, own in shapes)
            return (
                not set(begun).intersection(tenant.rows),
                not tenant.is_yielding,
                not tenant.is_nice,
                tenant.payer.priority,
                [-standings.level(each) for each in (*reversed(tenant.payer.path), tenant.payer.member)],
                max(0, tenant.load[CPUS] - suitor.count * shape.load[CPUS]),
                max(ends, default=0),
            )

        return min(liable, key=cost, default=None)

    def _evict(self, suitor: Suitor, tenant: Tenant, ground: Ground, is_all_borrowed: bool) -> None:
        """All its tasks or none, since the room comes free only with the last."""
        state = self.state
        running = [each for each in tenant.running if each.started_at is not None and each.stop is None]
        if not running or not (preemption.is_possible(state) or state.books.horizons):
            return
        at = max(self._evictable_at(suitor, tenant, each, ground, is_all_borrowed) for each in running)
        if at > self.now + 1e-6:
            state.wake_at = min(state.wake_at, max(at, state.yielding_at))
            return
        cause = "its group had borrowed the capacity" if ground is Ground.ALLOCATION else "it was preempted"
        for attempt in running:
            lanes.preempt(state, attempt, Stop.EVICT, f"{cause}, for job {suitor.job.id}", self.now)

    def _evictable_at(
        self, suitor: Suitor, tenant: Tenant, attempt: Attempt, ground: Ground, is_all_borrowed: bool
    ) -> float:
        state, job, terms, at = self.state, suitor.job, self.state.books.terms.preemption, math.inf
        is_owed = self.standings.owed_by(suitor, tenant) > 0 and ground is not Ground.SHARE
        if is_owed and self.pool.keeps_guarantees:
            owed = [each for each in suitor.payer.allocated if self.standings.of(each).entitled(suitor.shape.load)]
            reclaim_s = min((each.reclaim_s for each in owed if each.reclaim_s is not None), default=math.inf)
            since = tenant.agents[0].yielding_since if tenant.is_yielding else self.now
            at = since + reclaim_s - terms.grace_s - MIN_WAIT_S - 3 * REVIEW_S
        if not terms.suspends and not job.nice:  # A suspended task would keep its pilot.
            is_agreed = "allocation" in terms.grounds or state.shapes[attempt.shape].demand.preemptible
            if is_owed and is_agreed and is_all_borrowed and not job.displaced:
                at = self.now
            elif ground is Ground.RANK or not is_agreed:
                at = min(at, preemption.evictable_at(state, job, suitor.shape, attempt, self.now))
        return max(at, self.now + terms.min_run_s - attempt.ran_s(self.now))
