"""What a job does in its turn when it has no room: it evicts or reserves, and keeps lesser work from its nodes."""

import math
from collections.abc import Callable
from itertools import chain

import numpy as np

from anyq.core import fit, lanes, preemption, reservations, tasks
from anyq.core.accounts import CPUS, PLENTY
from anyq.core.capacity import Numbers, bits_of
from anyq.core.model import Job, Stop
from anyq.core.openings import Openings
from anyq.core.state import Purpose, Reach, Reservation, Shape

MAX_PREEMPTIONS = 500  # Tasks that room is made for in one pass.
SEARCHED_AT_ONCE = 200  # Nodes. Victims are the cheapest among these, before any others are looked at.


class Waiting:
    def __init__(self, openings: Openings) -> None:
        self.openings, self.state, self.now = openings, openings.state, openings.now
        self.passed_over = 0  # The rows, as bits, of the jobs that have a passing reservation.
        self.preemptions = 0
        self._searches: dict[str, tuple[int, preemption.Ways]] = {}
        self._served: set[tuple[Reach, object]] = set()  # Sizes for which enough is being drained.
        self._futures: reservations.Futures = {}
        self._kinds: list[list[Shape]] | None = None
        self._rows_of: dict[tuple[Shape, ...], Numbers] = {}
        self._worth_trying: dict[object, Numbers] = {}  # Rows that may have victims, for jobs that are alike.

    def _wanted_rows(self, job: Job, shape: Shape) -> Numbers:
        rows = shape.reach.agent_rows
        return self.openings.permitted(job, shape, rows[self.openings.usable[rows]])

    def preempt(self, job: Job, shape: Shape, at_most: int) -> bool:
        """Make room for up to `at_most` tasks, and say whether there could be more."""
        state = self.state
        if not preemption.may_preempt(state, job, shape) or not len(shape.reach.agent_rows):
            return False
        if not preemption.has_any_ground(state, shape):
            return False
        for _ in range(at_most):
            pledged = sum(each.purpose is Purpose.PLEDGE for each in shape.reservations)
            like = None if job.pilot else job  # VMs' priorities only keep them in order.
            if self.preemptions >= MAX_PREEMPTIONS or tasks.waiting_count(state, shape, pledged + 1, like) <= pledged:
                return False
            rows, victims = next(self._ways(job, shape), ([], []))
            if not rows or not self.openings.allowance(shape, state.pools[state.nodes[rows[0]].pool], shape.load):
                return False
            for victim in victims:
                cause = "its group had borrowed the capacity" if victim.is_reclaimed else "it was preempted"
                cause = "another group's guarantee needed its node" if victim.is_moved else cause
                lanes.preempt(state, victim.attempt, victim.how, cause + f", for job {job.id}" * (job.id > 0), self.now)
            self._futures.clear()
            reservations.pledge(state, job, shape, rows, self.now)
            self.preemptions += 1
        return True

    def _ways(self, job: Job, shape: Shape) -> preemption.Ways:
        if self._searches.get(shape.key, (0,))[0] != job.id:
            self._searches[shape.key] = (job.id, self._search(job, shape))
        return self._searches[shape.key][1]

    def _search(self, job: Job, shape: Shape) -> preemption.Ways:
        """Shapes that differ only in their time limits have the same victims, so no row is tried in vain twice."""
        state = self.state
        last_call_at = preemption.last_call_at(state, job, shape)
        if is_early := last_call_at > self.now + 1e-6:
            state.wake_at = min(state.wake_at, last_call_at)
        rank = (state.books.payer(shape.demand), job.priority, bool(job.displaced), shape.demand.preemptible, is_early)
        alike = (shape.key if preemption.has_own_rules(state) else None, shape.size, shape.reach, *rank)
        search = preemption.Search(state, job, shape, self.now)
        if alike not in self._worth_trying:
            self._kinds = preemption.holder_kinds(state) if self._kinds is None else self._kinds
            if (holders := tuple(search.holders(self._kinds))) not in self._rows_of:
                self._rows_of[holders] = np.array(preemption.rows_of(state, holders), np.int64)
            self._worth_trying[alike] = self._rows_of[holders]
        if not len(untried := self._worth_trying[alike]):
            return
        is_wanted = np.zeros(len(state.nodes), np.bool_)
        is_wanted[self._wanted_rows(job, shape)] = True
        rows = untried[is_wanted[untried]]
        step = max(1, len(rows)) if shape.may_span else SEARCHED_AT_ONCE
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            ways = search.ways(sorted(some.tolist()))
            if way := next(ways, None):
                yield from chain([way], ways)
            elif not shape.may_span:
                self._worth_trying[alike] = np.setdiff1d(self._worth_trying[alike], some, assume_unique=True)

    def contest(self, job: Job, shape: Shape) -> None:
        openings = self.openings
        if openings.has_deadlines or self.state.books.terms.restrains:
            wanted = np.zeros(len(self.state.nodes), np.bool_)
            wanted[self._wanted_rows(job, shape)] = True
            openings.contested |= bits_of(wanted)
        else:
            openings.contested |= shape.reach.bits

    def ration(self, job: Job, shape: Shape) -> int:
        """How many more tasks limits and guarantees allow. If none, smaller tasks must not use up what is freed."""
        state, books = self.state, self.state.books
        if not books.terms.restrains or any(each.purpose is Purpose.PLEDGE for each in shape.reservations):
            return PLENTY
        payer = books.payer(shape.demand)
        allowed, tightest = books.within_limits(payer, shape.load)
        if tightest and not allowed and shape.load[tightest[1]] <= dict(tightest[0].limits)[tightest[1]]:
            self.openings.rationed.add(tightest)
        if allowed and books.horizons and len(shape.reach.agent_rows):
            allowed = books.lendable_to(shape.demand, shape.load, True)
            if not allowed and not job.nice and payer.group.entitled(shape.load):
                self.openings.rationed.add((books.root, CPUS))
        reservations.trim(state, shape, self.now, allowed)
        return allowed

    def reserve(self, job: Job, shape: Shape, has_free_cores: bool, allowed: int) -> bool:
        """Say whether a node was set to drain for it, so that its next task may want another."""
        state, rules, reach = self.state, self.state.books.terms.rules, shape.reach
        due_back_at = preemption.due_back_at(state, job, shape) if state.books.horizons else math.inf
        for each in shape.reservations:
            each.has_had_turn, each.job = True, job
        if (
            shape.demand.flavour
            and state.books.depth
            and not state.books.payer(shape.demand).group.entitled(shape.load)
        ):
            return (
                False  # Nobody can tell when a lease will end, so room that is held for a borrower might idle for ever.
            )
        is_wide = shape.takes_all or shape.need != {"cpus": 1}
        # Then even other groups' allocations must keep off its node, and only a drain outlasts the pass.
        is_urgent = is_wide and due_back_at < math.inf and len(state.agents) > 1
        if not (has_free_cores or is_urgent) or job.nice or not len(reach.agent_rows):
            return False
        if is_wide and rules.drains and (len(reach.agent_rows) > 1 or is_urgent) and not shape.may_span:
            if self._drain(job, shape, due_back_at, allowed):
                return True
        elif (is_wide or not rules.drains) and not reach.bits & self.passed_over:
            candidates = self._candidates(job, shape, lambda held: not _is_held(held))
            if rows := reservations.soonest(state, job, shape, candidates, self.now, False, self._futures):
                self._hold(Purpose.PASSING, job, shape, rows, due_back_at)
                self.passed_over |= reach.bits
        if due_back_at == math.inf:
            return False
        is_covered = tasks.waiting_count(state, shape, len(shape.reservations) + 1) <= len(shape.reservations)
        is_one_node = len(reach.agent_rows) == 1
        if is_one_node or (self.now < due_back_at and not is_covered):
            known = self.openings.due_back_at
            known[reach.bits] = min(known.get(reach.bits, math.inf), due_back_at)
        return False

    def _candidates(self, job: Job, shape: Shape, may_take: Callable[[list[Reservation]], bool] | None) -> Numbers:
        """Of the rows that are reserved already, those that `may_take` allows."""
        rows = self._wanted_rows(job, shape)
        if shape.verdict and shape.verdict.drainable is not None:
            rows = rows[shape.verdict.drainable[rows]]
        is_open = ~self.state.nodes.reserved
        if may_take is not None:
            is_open[[row for row, held in self.state.reserved.items() if may_take(held)]] = True
        return rows[is_open[rows]]

    def _drain(self, job: Job, shape: Shape, due_back_at: float, allowed: int) -> bool:
        state, is_owed = self.state, due_back_at < math.inf
        late = [each for each in shape.reservations if each.purpose is Purpose.DRAIN and self.now > each.review_at]
        for each in late:  # Its tasks are outlasting the forecast, so another node may be the better one by now.
            reservations.release(state, each, self.now)
        count = len(shape.reservations)
        is_wanted = late or tasks.waiting_count(state, shape, min(allowed, count + 1)) > count
        if is_owed:
            group = state.books.payer(shape.demand).group
            is_owed = group.entitled(shape.load) > max(count, group.reclaimed_cpus // shape.load[CPUS])
        if not is_wanted or not (late or is_owed or self._may_drain_more(shape)):
            return False
        rows = self._candidates(job, shape, _is_without_guarantee if is_owed else None)
        for promised_at in [each.promised_at for each in late] or [math.inf]:
            if not (best := reservations.soonest(state, job, shape, rows, self.now, is_owed, self._futures)):
                return False
            rows = rows[rows != best[0]]
            reservation = self._hold(Purpose.DRAIN, job, shape, best, due_back_at if is_owed else math.inf)
            reservation.promised_at = promised_at
            reservations.work_out(state, reservation, self.now)
            is_too_late = reservation.at > reservation.due_back_at
            reservation.review_at = max(0 if is_too_late else reservation.at, self.now + reservations.REVIEW_S)
        return True

    def _may_drain_more(self, shape: Shape) -> bool:
        if (shape.reach, shape.size) not in self._served and reservations.may_drain_more(self.state, shape):
            return True
        self._served.add((shape.reach, shape.size))
        return False

    def _hold(self, purpose: Purpose, job: Job, shape: Shape, rows: list[int], due_back_at: float) -> Reservation:
        needs = {row: fit.need_on_agent(self.state, shape, self.state.nodes[row]) for row in rows}
        reservation = Reservation(purpose, job, shape, needs)
        reservation.has_had_turn, reservation.due_back_at = True, due_back_at
        reservations.hold(self.state, reservation, self.now)
        return reservation

    def resume(self) -> bool:
        """Let suspended tasks go on where their cores are free, the longest suspended first."""
        state, has_resumed = self.state, False
        for agent in list(state.dozing):
            row = agent.node.row
            for attempt in list(agent.suspended.values()) if state.nodes.up[row] else ():
                lane = agent.lanes[attempt.shape]
                free = min(state.nodes.free["cpus"][row], preemption.unpledged(state, agent, {"cpus": 1})["cpus"])
                if attempt.stop is Stop.SUSPEND and free >= lane.need["cpus"]:
                    lanes.resume(state, lane, attempt, self.now)
                    has_resumed = True
            if not agent.suspended:
                del state.dozing[agent]
        return has_resumed


def _is_without_guarantee(held: list[Reservation]) -> bool:
    """A task with a guarantee may take over a node that is being drained for one without."""
    return held[0].purpose is not Purpose.PLEDGE and held[0].due_back_at == math.inf


def _is_held(held: list[Reservation]) -> bool:
    return any(each.purpose is Purpose.PLEDGE or each.has_had_turn for each in held)
