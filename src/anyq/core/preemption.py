"""Who may evict whom, and the cheapest way to make room for one task."""

import math
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush

from msgspec import Struct

from anyq.core import fit, forecast
from anyq.core.accounts import GPUS, Account, Load
from anyq.core.model import Attempt, Job, Stop
from anyq.core.state import Agent, Purpose, Reservation, Shape, State
from anyq.nodes import Amounts

RESTART_S = 300  # What evicting a task costs, on top of the work that it has done.

Cost = tuple[tuple[int, ...], int, float]  # The highest rank among the victims, their number, and core-seconds.


class Victim(Struct):
    rank: tuple[int, ...]
    core_s: float
    attempt: Attempt
    gives: Amounts
    how: Stop
    is_reclaimed: bool  # On no other ground.
    is_moved: bool = False  # It may be inside its own allocation.


Ways = Iterator[tuple[list[int], list[Victim]]]


def is_possible(state: State) -> bool:
    return state.books.terms.evicts or state.books.has_volunteers


def may_preempt(state: State, job: Job, shape: Shape) -> bool:
    return is_possible(state) and not job.nice and (not shape.demand.is_pilot or bool(shape.demand.flavour))


def has_any_ground(state: State, shape: Shape) -> bool:
    """False if it is plain, without a look at what runs, that the shape can evict nothing."""
    books = state.books
    terms, payer = books.terms, books.payer(shape.demand)
    has_volunteers = books.has_volunteers
    if shape.demand.flavour:  # Every borrowed lease is one, so it is worth a closer look.
        has_volunteers = any(each.demand.nice for each in state.holders.values())
    if terms.preemption.grounds - {"allocation"} or has_volunteers or has_own_rules(state):
        return True
    is_clearing = shape.whole_node and payer.whole_node_evicts != "nothing"
    return is_clearing or any(each.entitled(shape.load) for each in payer.allocated)


def has_own_rules(state: State) -> bool:
    return state.books.terms.preemption.has_expression or state.books.terms.rules.overrides("may_evict")


def _outranks(state: State, job: Job, shape: Shape, other_job: Job, other: Shape) -> bool | None:
    """None until the site's expression has been evaluated for the pair."""
    terms, ours, theirs = state.books.terms, state.books.payer(shape.demand), state.books.payer(other.demand)
    grounds, evicts = terms.preemption.grounds, ours.whole_node_evicts if shape.whole_node else "nothing"
    if job.nice:
        return False
    if (
        (other_job.nice and ("nice" in grounds or other.demand.preemptible))
        or ("group" in grounds and ours.priority[0] > theirs.priority[0])
        or ("user" in grounds and ours.priority[0] >= theirs.priority[0] and ours.priority[1] > theirs.priority[1])
        or ("priority" in grounds and ours.member is theirs.member and job.priority > other_job.priority and job.id > 0)
        or evicts == "everything"
        or (evicts == "other groups" and not f"{other.demand.group}.".startswith(f"{ours.family}."))
        or terms.rules.may_evict(shape.demand, other.demand)
    ):
        return True
    if terms.preemption.has_expression and other.key not in shape.rulings:
        state.questions[shape.key, other.key] = None
        return None
    return shape.rulings.get(other.key, False)


def _reclaims(state: State, shape: Shape, other: Shape, given: dict[Account, Load] | None = None) -> bool:
    """Whether the other has borrowed what the shape's group, or a parent of it, is owed."""
    books = state.books
    if not (other.demand.preemptible or "allocation" in books.terms.preemption.grounds):
        return False
    ours, theirs = books.payer(shape.demand).path, books.payer(other.demand).path
    borrowers = [each for each in theirs if each not in ours]
    if not borrowers or not any(each.entitled(shape.load) for each in ours if each not in theirs):
        return False
    return all(each.is_borrowing(other.load, (given or {}).get(each, (0, 0, 0, 0))) for each in borrowers)


def due_back_at(state: State, job: Job, shape: Shape) -> float:
    """When the task must start, if it is inside a guaranteed allocation."""
    allocated = [] if job.nice else state.books.payer(shape.demand).allocated
    owed = [each for each in allocated if each.reclaim_s is not None and each.entitled(shape.load)]
    return min((max(job.submitted_at, each.full_at) + (each.reclaim_s or 0) for each in owed), default=math.inf)


def last_call_at(state: State, job: Job, shape: Shape) -> float:
    """When eviction must begin, if the task's guarantee is to be kept."""
    return due_back_at(state, job, shape) - state.books.terms.preemption.grace_s if state.books.horizons else math.inf


def _may_move(state: State, shape: Shape, other: Shape) -> bool:
    """Whether, at the last call, the other must go elsewhere although it has not borrowed.

    Tasks inside their allocations can be so spread out that no node has room. Only smaller ones go, so none comes back
    to do the same.
    """
    books, terms = state.books, state.books.terms.preemption
    ours, theirs = books.payer(shape.demand), books.payer(other.demand)
    if other.demand.flavour:
        return False
    if terms.suspends or ours.group is theirs.group or not (other.demand.preemptible or "allocation" in terms.grounds):
        return False
    our_size, their_size = ((each.load[GPUS] > 0, books.cores(each.load)) for each in (shape, other))
    return their_size < our_size or all(each.reclaim_s is None for each in theirs.allocated)


def _ground(state: State, job: Job, shape: Shape, other_job: Job, other: Shape, now: float) -> tuple[float, bool]:
    """From when the job may evict the other, and whether only because that one has borrowed.

    Two jobs that could evict each other do not, and an evicted task evicts nobody, except to keep a guarantee.
    """
    if other.demand.flavour and not (other.demand.is_pilot or other.demand.preemptible):  # An allocated lease.
        return math.inf, False
    is_outranked = _outranks(state, other_job, other, job, shape) is not False
    if _outranks(state, job, shape, other_job, other) and not is_outranked and not job.displaced:
        return now, False
    if not _reclaims(state, shape, other):
        return math.inf, False
    if is_outranked or job.displaced:
        return last_call_at(state, job, shape), True
    return now, True


def _ripe_at(state: State, attempt: Attempt, now: float) -> float:
    return now + state.books.terms.preemption.min_run_s - attempt.ran_s(now)


def evictable_at(state: State, job: Job, shape: Shape, attempt: Attempt, now: float) -> float:
    at, _ = _ground(state, job, shape, state.jobs[attempt.job], state.shapes[attempt.shape], now)
    return max(at, _ripe_at(state, attempt, now), now)


def would_evict(state: State, reservation: Reservation, job: Job, shape: Shape) -> bool:
    holder = reservation.job
    if holder is None or not job.rerunnable or not may_preempt(state, holder, reservation.shape):
        return False
    return _ground(state, holder, reservation.shape, job, shape, 0)[0] <= 0


def stays_suspended(state: State, job: Job, shape: Shape, attempt: Attempt) -> bool:
    """Whether resuming it would only have it suspended again for this job."""
    return _ground(state, job, shape, state.jobs[attempt.job], state.shapes[attempt.shape], 0) == (0, False)


def unpledged(state: State, agent: Agent, names: Amounts) -> Amounts:
    """What the node will have free once the preempted have left, and those for whom they left have started."""
    row = agent.node.row
    free = state.nodes.free_on(row, names)
    for attempt, held in forecast.occupants(agent):
        if attempt is not None and attempt.stop in (Stop.EVICT, Stop.SUSPEND):
            for name in free if attempt.stop is Stop.EVICT else ["cpus"]:
                free[name] += held.get(name, 0)
    for each in state.reserved.get(row, ()):
        for name in free if each.purpose is Purpose.PLEDGE else ():
            free[name] -= each.needs[row].get(name, 0)
    return free


def _any_attempt(shape: Shape) -> Attempt | None:
    return next((each for lane in shape.lanes for each in lane.attempts.values()), None)


def holder_kinds(state: State) -> list[list[Shape]]:
    """The shapes that have slots. Others' jobs have the same grounds against all in one list."""
    if has_own_rules(state):
        return [[each] for each in state.holders.values()]
    kinds: dict[object, list[Shape]] = {}
    for shape in state.holders.values():
        demand, payer, attempt = shape.demand, state.books.payer(shape.demand), _any_attempt(shape)
        terms = (demand.preemptible, demand.flavour, demand.is_pilot, shape.whole_node, *map(bool, shape.load))
        kinds.setdefault((payer.group, payer.priority, attempt and state.jobs[attempt.job].nice, terms), []).append(
            shape
        )
    return list(kinds.values())


def rows_of(state: State, holders: Iterable[Shape]) -> list[int]:
    """First those with the work of the lowest rank, and of that the newest, since a search may not get to them all."""
    lanes = []
    for shape in holders:
        rank = (not shape.demand.nice, state.books.payer(shape.demand).priority)
        for lane in shape.lanes:
            lanes.append((rank, -lane.moved_at, lane.agent.node.row))
            for attempt in lane.attempts.values() if "nodes" in shape.demand.request else ():
                peers = (state.agents.get((attempt.pool, name)) for name in attempt.holding())
                lanes += [(rank, -lane.moved_at, each.node.row) for each in peers if each]
    return list(dict.fromkeys(row for _, _, row in sorted(lanes)))


class Search:
    """The ways to make room for one job's tasks, cheapest first. Each is carried out before the next is found."""

    def __init__(self, state: State, job: Job, shape: Shape, now: float) -> None:
        self.state, self.job, self.shape, self.now = state, job, shape, now
        self.suspends = state.books.terms.preemption.suspends and not shape.whole_node and not shape.demand.flavour
        self.grounds: dict[tuple[str, bool, int], tuple[float, bool]] = {}

    def _is_last_call(self) -> bool:
        return last_call_at(self.state, self.job, self.shape) <= self.now + 1e-6

    def _ground(self, attempt: Attempt) -> tuple[float, bool]:
        other = self.state.jobs[attempt.job]
        key = (attempt.shape, other.nice, other.priority)
        if key not in self.grounds:
            self.grounds[key] = _ground(self.state, self.job, self.shape, other, self.state.shapes[key[0]], self.now)
        return self.grounds[key]

    def holders(self, kinds: Iterable[list[Shape]]) -> list[Shape]:
        """Those that have something that the job may evict, or that is leaving anyway. `kinds` is `holder_kinds`."""
        owner, is_last_call = self.shape.demand.owner, self._is_last_call()
        found: list[Shape] = []
        for alike in kinds:
            other = next((each for each in alike if each.lanes and each.demand.owner != owner), None)
            if other is not None and self._may_concern(other):
                found += alike
            elif is_last_call or "priority" in self.state.books.terms.preemption.grounds or other is None:
                found += [each for each in alike if self._is_of_use(each, is_last_call)]
        return found

    def _is_of_use(self, other: Shape, is_last_call: bool) -> bool:
        is_special = other.demand.owner == self.shape.demand.owner and self._may_concern(other)
        return is_special or (is_last_call and _may_move(self.state, self.shape, other))

    def _may_concern(self, other: Shape) -> bool:
        if "priority" in self.state.books.terms.preemption.grounds and other.demand.owner == self.shape.demand.owner:
            return True
        return (attempt := _any_attempt(other)) is not None and self._ground(attempt)[0] < math.inf

    def _victims(self, agent: Agent, moves: bool) -> list[Victim]:
        state, victims = self.state, []
        for attempt, held in forecast.occupants(agent):
            how = Stop.SUSPEND if self.suspends and attempt and not attempt.nodes else Stop.EVICT
            if attempt is None or attempt.started_at is None or attempt.stop in (how, Stop.EVICT, Stop.CANCEL):
                continue
            (at, is_reclaimed), job = self._ground(attempt), state.jobs[attempt.job]
            shape = state.shapes[attempt.shape]
            is_moved = (
                moves and job.rerunnable and (at > self.now or is_reclaimed) and _may_move(state, self.shape, shape)
            )
            at = self.now if is_moved else at
            if (at := max(at, _ripe_at(state, attempt, self.now) if attempt.stop is None else 0)) > self.now + 1e-6:
                state.wake_at = min(state.wake_at, at)
                continue
            is_lost = not job.rerunnable and how is Stop.EVICT
            is_ours = shape.demand.owner == self.shape.demand.owner
            priority = state.books.payer(shape.demand).priority
            rank = (moves, is_lost, is_moved and not is_reclaimed, not job.nice, *priority, job.priority * is_ours)
            core_s = shape.load[0] * (RESTART_S + attempt.ran_s(self.now) * (how is Stop.EVICT))
            gives = (
                {"cpus": held["cpus"]} if how is Stop.SUSPEND else held | {"cpus": held["cpus"] * (not attempt.stop)}
            )
            victims.append(Victim(rank, core_s, attempt, gives, how, is_reclaimed and not is_moved, is_moved))
        return sorted(victims, key=lambda each: (each.core_s, -each.attempt.id))

    def plan(self, row: int) -> tuple[Cost, list[Victim]] | None:
        return self._plan(row, False) or (self._plan(row, True) if self._is_last_call() else None)

    def _plan(self, row: int, moves: bool) -> tuple[Cost, list[Victim]] | None:
        agent = self.state.agent_at(row)
        need, victims = fit.need_on_agent(self.state, self.shape, agent.node), self._victims(agent, moves)
        free = unpledged(self.state, agent, need)
        missing = {name: amount - free[name] for name, amount in need.items() if amount > free[name]}
        if self.shape.whole_node:  # Nothing may be left, not even what is suspended and holds no core.
            victims = [each for each in victims if self._is_still_borrowing(each, [])]
            staying = [
                each for each, _ in forecast.occupants(agent) if each and each.stop not in (Stop.EVICT, Stop.CANCEL)
            ]
            is_pledged = any(each.purpose is Purpose.PLEDGE for each in self.state.reserved.get(row, ()))
            is_fair = all(self._is_still_borrowing(each, victims[:n]) for n, each in enumerate(victims))
            return _priced(victims) if len(staying) == len(victims) and is_fair and not is_pledged else None
        for ceiling in sorted({each.rank for each in victims}) if missing else [()]:
            chosen = self._fewest([each for each in victims if each.rank <= ceiling], missing)
            if chosen is not None:
                return _priced(chosen)
        return None

    def _fewest(self, victims: list[Victim], wanted: Amounts) -> list[Victim] | None:
        """`victims` are cheapest first. The one that covers the most goes, until the rest can be covered by one."""
        chosen: list[Victim] = []
        while missing := _still_missing(wanted, chosen):
            best, most = None, 0.0
            for each in victims:
                covered = sum(min(1, each.gives.get(name, 0) / amount) for name, amount in missing.items())
                if covered > most and self._is_still_borrowing(each, chosen):
                    best, most = each, covered
                    if covered == len(missing):
                        break
            if best is None:
                return None
            chosen.append(best)
            victims = [each for each in victims if each is not best]
        for each in chosen[::-1] if len(wanted) > 1 else ():
            if not _still_missing(wanted, others := [other for other in chosen if other is not each]):
                chosen = others
        return chosen

    def _is_still_borrowing(self, victim: Victim, chosen: list[Victim]) -> bool:
        if not victim.is_reclaimed:
            return True
        state, given = self.state, dict[Account, Load]()
        for shape in (state.shapes[each.attempt.shape] for each in chosen):
            for account in state.books.payer(shape.demand).path:
                (a, b, c, d), load = given.get(account, (0, 0, 0, 0)), shape.load
                given[account] = (a + load[0], b + load[1], c + load[2], d + load[3])
        return _reclaims(state, self.shape, state.shapes[victim.attempt.shape], given)

    def ways(self, rows: list[int]) -> Ways:
        """The rows for one task after another, with the victims on them."""
        heap = [(found[0], row) for row in rows if (found := self.plan(row))]
        heapify(heap)
        while heap:
            gang = fit.first_gang(
                self.state, self.shape, (row for _, row in sorted(heap)) if self.shape.may_span else [heap[0][1]]
            )
            if not gang:
                return
            known = {row: cost for cost, row in (heap if self.shape.may_span else [heappop(heap)])}
            heap = [each for each in heap if each[1] not in gang] if self.shape.may_span else heap
            plans = {row: self.plan(row) for row in gang}
            if all(found and found[0] <= known[row] for row, found in plans.items()):
                victims = {each.attempt.id: each for found in plans.values() if found for each in found[1]}
                yield gang, list(victims.values())
                plans = {row: self.plan(row) for row in gang}
            for row, found in plans.items():
                if found:
                    heappush(heap, (found[0], row))


def _still_missing(wanted: Amounts, chosen: list[Victim]) -> Amounts:
    left = {name: amount - sum(each.gives.get(name, 0) for each in chosen) for name, amount in wanted.items()}
    return {name: amount for name, amount in left.items() if amount > 0}


def _priced(victims: list[Victim]) -> tuple[Cost, list[Victim]]:
    return (max((each.rank for each in victims), default=()), len(victims), sum(v.core_s for v in victims)), victims
