"""Whose turn it is.

Work inside its group's allocation goes first, then that inside a parent's, and so on up; then the rest; then nice work.
Within each of these rounds the group with the least excess goes, in it the most deserving user, and of that user's
jobs the one of highest priority that is due first.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import chain

import numpy as np

from anyq.core import fit, forecast, inventory, tasks
from anyq.core.accounts import PLENTY, TASKS, Account
from anyq.core.model import Job
from anyq.core.state import Arena, Line, Peers, Shape, State, Turn, UserKey

# These are for a site of long tasks, and shrink with `State.time_scale`.
SHARE_WORTH_S = 12 * 3600  # Having had all of a group's usage delays a user's jobs by this much.
EXCESS_WORTH_S = 2 * 86400  # And likewise holding that much more than the other waiting users, with a backlog.
HOGS_SHARE = 0.5
TURNS_PER_LINE = 4
# Among so many lines, a group's standing is worked out again only when it may have moved by a noticeable part.
MANY_LINES, NOTICEABLE_CHURN, NOTICEABLE_HALF_LIVES = 100, 0.01, 1e-4

GroupKey = tuple[bool, int, list[float], UserKey]


def admit(state: State, now: float) -> Iterator[None]:
    """Give every shape that has arrived, or whose rows have changed, its place. One at a time."""
    if state.arenas_version != state.nodes.version:
        state.arenas, state.arenas_version = [], state.nodes.version
        for shape in state.waiting.values():
            shape.arena = shape.turn = None
        state.arrivals = dict(state.waiting)
    for key in list(state.arrivals):
        yield
        shape = state.arrivals.pop(key)
        if shape.refused:
            inventory.forget_refusals(state, shape, now - inventory.REFUSAL_LASTS_S)
        reach, job = fit.reach(state, shape), tasks.first_in_line(state, shape)
        if job is None or not reach.bits:
            tasks.leave_arena(shape)
            continue
        if shape.arena is None or reach.bits & ~shape.arena.bits:
            _join(state, shape)
        state.nodes.stirred |= reach.bits
        line = _line_of(state, shape)
        if shape.turn is None or shape.turn[4] != job.id or shape.turn[:3] != _precedence(job, shape):
            heappush(line.turns, _new_turn(state, job, shape))


def _join(state: State, shape: Shape) -> None:
    tasks.leave_arena(shape)
    bits = shape.reach.bits
    met = sorted((each for each in state.arenas if each.bits & bits), key=lambda each: len(each.widths))
    if not met:
        state.arenas.append(Arena())
    arena = met.pop() if met else state.arenas[-1]
    for other in met:
        state.arenas.remove(other)
        bits |= other.bits
        arena.widths += other.widths
        for member, line in other.lines.items():
            for turn in line.turns:
                if turn[-1].turn is turn:
                    turn[-1].arena = arena
                    heappush(arena.lines.setdefault(member, Line(line.payer, line.history)).turns, turn)
    if bits & ~arena.bits:
        is_new, arena.bits = not arena.bits and not met, arena.bits | bits
        mask = arena.mask = shape.reach.mask if is_new else state.nodes.mask_of(arena.bits)
        arena.rows = shape.reach.rows if is_new else np.flatnonzero(mask)
        arena.batch_pools = shape.reach.batch_pools if is_new else [p for p in state.batch_pools if mask[p.rows].any()]
    shape.arena = arena
    arena.widths[shape.least_need["cpus"]] += 1


def _line_of(state: State, shape: Shape) -> Line:
    lines, payer = (shape.arena or Arena()).lines, state.books.payer(shape.demand)
    return lines.get(payer.member) or lines.setdefault(payer.member, Line(payer, forecast.histories(state, shape)[-1]))


def _precedence(job: Job, shape: Shape) -> tuple[bool, float, int]:
    return (job.nice, -shape.verdict.order if shape.verdict else 0, -job.priority)


def turn_of(state: State, job: Job, shape: Shape) -> Turn:
    width = shape.load[0] / max(shape.reach.cpus, shape.load[0])
    past, rules = forecast.loose_past(state, shape), state.books.terms.rules
    delay_s = 0 if shape.demand.flavour else rules.delay_s(shape.demand, past, width, state.time_scale)
    due_at = job.submitted_at + delay_s
    return (*_precedence(job, shape), due_at, job.id, job.queued.get(shape.key, [0])[0], shape.key, shape)


def _new_turn(state: State, job: Job, shape: Shape) -> Turn:
    shape.turn = turn_of(state, job, shape)
    return shape.turn


def _head(state: State, line: Line) -> Turn | None:
    """The first entry, after putting right those that are out of date."""
    turns = line.turns
    while turns:
        turn = turns[0]
        shape = turn[-1]
        job = tasks.first_in_line(state, shape) if shape.turn is turn else None
        if job is not None and job.id == turn[4]:
            return turn
        heappop(turns)
        if job is not None:
            heappush(turns, _new_turn(state, job, shape))
    return None


def _relearn(state: State, line: Line) -> None:
    """Tasks of its owner have ended, so those that wait may be expected to take longer or shorter."""
    line.learnt = line.history.count
    shapes = [turn[-1] for turn in line.turns if turn[-1].turn is turn]
    line.turns = [_new_turn(state, job, shape) for shape in shapes if (job := tasks.first_in_line(state, shape))]
    heapify(line.turns)


def _appetite(state: State, member: Account, usage: float) -> float:
    """High for a user who holds much and has used much, and 0 for one who has one task at most."""
    if member.claimed[TASKS] < 2:
        return 0
    return math.sqrt(state.books.cores(member.claimed) * usage) / member.terms.weight


def _peers(state: State, lines: list[Line], now: float) -> Peers | None:
    if len(lines) < 2 or not state.books.terms.rules.keeps_shares:
        return None
    books, group = state.books, lines[0].payer.group
    members = [line.payer.member for line in lines if line.payer.member.claimed[TASKS] > 1]
    appetite = sum([_appetite(state, each, books.usage(each, now)) for each in members])
    return Peers(books.usage(group, now) + 1e-9, appetite / len(lines), len(lines), now, group.churn)


def user_key(state: State, line: Line, turn: Turn, peers: Peers | None, now: float) -> UserKey:
    nice, order, _, due_at, number = turn[:5]
    member, score = line.payer.member, due_at
    if peers is not None:
        usage = state.books.usage(member, now)
        share = usage / member.terms.weight / peers.usage
        if (job := state.jobs.get(number)) and job.submitted_at <= line.served_at:
            excess = max(0, _appetite(state, member, usage) - peers.mean_appetite) / peers.usage
            if excess or share > HOGS_SHARE:  # The age of a backlog earns nothing for one who has more than others.
                score = max(due_at, line.served_at) + EXCESS_WORTH_S * excess * state.time_scale
        score += SHARE_WORTH_S * share * state.time_scale
    return (nice, -member.terms.priority, order, score, due_at, number)


def group_key(state: State, line: Line, key: UserKey, now: float) -> GroupKey:
    books, payer = state.books, line.payer
    excesses = [books.excess(each, now) for each in reversed(payer.path)] if books.terms.rules.keeps_shares else []
    return (key[0], -payer.priority[0], excesses, key)


def rounds(state: State) -> range:
    return range(state.books.depth * state.books.terms.rules.keeps_shares + 1)


def round_of(state: State, job: Job, shape: Shape) -> int:
    allocated = [] if job.nice else state.books.payer(shape.demand).allocated
    return next((n for n, each in enumerate(allocated) if each.entitled(shape.load)), rounds(state)[-1])


class Places:
    """They sort as the turns would go if nothing started. Of one user's jobs, the turn itself says which is first."""

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self._lines: dict[tuple[Arena, ...], dict[Account, dict[Account, Line]]] = {}  # Then by group and member.
        self._peers: dict[object, Peers | None] = {}

    def of(self, job: Job, shape: Shape) -> tuple[int, GroupKey]:
        state, now, payer = self.state, self.now, self.state.books.payer(shape.demand)
        arenas = tuple(each for each in state.arenas if each.bits & shape.reach.bits)
        if arenas not in self._lines:
            groups = self._lines[arenas] = {}
            for member, line in chain.from_iterable(arena.lines.items() for arena in arenas):
                groups.setdefault(line.payer.group, {})[member] = line
        known = self._lines[arenas].get(payer.group, {})
        line = known.get(payer.member) or Line(payer, forecast.histories(state, shape)[-1])
        if (among := (arenas, payer.group if payer.member in known else payer.member)) not in self._peers:
            self._peers[among] = _peers(state, list((known | {payer.member: line}).values()), now)
        key = user_key(state, line, turn_of(state, job, shape), self._peers[among], now)
        return min(round_of(state, job, shape), rounds(state)[-1]), group_key(state, line, key, now)


def place_of(state: State, job: Job, shape: Shape, now: float) -> tuple[int, GroupKey]:
    return Places(state, now).of(job, shape)


class Turns:
    """One pass over an arena. A shape has more turns in it only while it wants another."""

    def __init__(self, state: State, arena: Arena, now: float) -> None:
        self.state, self.arena, self.now = state, arena, now
        self.wants_another = False
        self._aside: list[tuple[Line, Turn]] = []
        self._line: Line
        self._passed: set[Line] = set()  # Those whose first job got nothing.
        self._later: list[tuple[Line, Turn]] = []
        self._free_and_charged: int | None = None
        self._first_helping_cpus = 0

    def __iter__(self) -> Iterator[tuple[Job, Shape, int] | None]:
        """Each with how many tasks it may start. None is only a moment at which the pass may pause."""
        *entitled, _ = rounds(self.state)
        for number in entitled:
            yield from self._round(number)
            self._put_back(self._later)
        yield from self._round(None)

    def taken(self, has_started: bool, wants_another: bool) -> None:
        """How the latest turn went."""
        self.wants_another = wants_another
        if not has_started:
            self._passed.add(self._line)
        elif self._line not in self._passed:
            self._line.served_at = self.now

    def close(self) -> None:
        self._put_back(self._aside)
        self._put_back(self._later)

    def _helping(self, job: Job, shape: Shape, contenders: int) -> int:
        """Several tasks in a turn while there is plenty, and one when it matters who gets the last."""
        if tasks.startable(job, shape, 2) < 2:
            return 1
        table = self.state.nodes
        # On agents, all that is charged during these turns is charged to the arena's own rows.
        if self._free_and_charged is None or self.arena.batch_pools:
            self._free_and_charged = int(table.free["cpus"][self.arena.rows].sum()) + table.cpus_charged
        share_cpus = (self._free_and_charged - table.cpus_charged) // contenders
        self._first_helping_cpus = max(self._first_helping_cpus, share_cpus // TURNS_PER_LINE)
        return max(1, min(self._first_helping_cpus, share_cpus // 2) // shape.load[0])

    def _put_back(self, entries: list[tuple[Line, Turn]]) -> None:
        for line, turn in entries:
            if turn[-1].turn is turn:
                heappush(line.turns, turn)
                self.arena.lines[line.payer.member] = line
        entries.clear()

    def _contenders(self, number: int | None) -> list[list[Line]]:
        groups: defaultdict[Account, list[Line]] = defaultdict(list)
        for line in list(self.arena.lines.values()):
            if 8 * (line.history.count - line.learnt) > len(line.turns):
                _relearn(self.state, line)
            if line.turns:
                groups[line.payer.group].append(line)
            else:
                del self.arena.lines[line.payer.member]
        return [
            lines
            for lines in groups.values()
            if number is None or any(map(_has_room, lines[0].payer.allocated[number : number + 1]))
        ]

    def _users(self, lines: list[Line]) -> tuple[Peers | None, list[tuple[UserKey, int, Line]]]:
        """One group's lines, as a heap."""
        state, now, group = self.state, self.now, lines[0].payer.group
        peers = self.arena.peers.get(group) if len(self.arena.lines) > MANY_LINES else None
        if not (
            peers is not None
            and peers.lines == len(lines)
            and abs(now - peers.at) <= NOTICEABLE_HALF_LIVES * state.books.terms.half_life_s
            and group.churn - peers.churn <= NOTICEABLE_CHURN * group.claimed[TASKS]
        ) and (peers := _peers(state, lines, now)):
            self.arena.peers[group] = peers
        users = []
        for n, line in enumerate(lines):
            keyed, turn, churn = line.keyed, line.turns[0], line.payer.member.churn
            if keyed is None or keyed[0] is not turn or keyed[1] is not peers or keyed[2] != churn:
                keyed = line.keyed = (turn, peers, churn, user_key(state, line, turn, peers, now))
            users.append((keyed[3], n, line))
        heapify(users)
        return peers, users

    def _round(self, number: int | None) -> Iterator[tuple[Job, Shape, int] | None]:
        state, now, groups = self.state, self.now, self._contenders(number)
        contenders = sum(map(len, groups))
        heap: list[tuple[GroupKey | tuple[()], int, Peers | None, list[tuple[UserKey, int, Line]]]] = []
        for index, lines in enumerate(groups):
            peers, users = self._users(lines)
            heap.append((group_key(state, users[0][2], users[0][0], now) if groups[1:] else (), index, peers, users))
            yield None
        heapify(heap)
        while heap:
            known, index, peers, users = heappop(heap)
            # What has started since a key was made, in a related group, can only have made it worse.
            is_related = heap and len(users[0][2].payer.path) > 1
            if is_related and (key := group_key(state, users[0][2], users[0][0], now)) > heap[0][0] and key != known:
                heappush(heap, (key, index, peers, users))
                continue
            _, n, line = heappop(users)
            first = line.turns[0] if line.turns else None
            if (turn := _head(state, line)) is first and turn is not None:
                job, shape = state.jobs[turn[4]], turn[-1]
                account = None if number is None else line.payer.allocated[number]
                at_most = PLENTY if account is None else 0 if job.nice else account.entitled(shape.load)
                if contenders > 1:
                    at_most = min(at_most, self._helping(job, shape, contenders))
                self.wants_another = False
                self._line = line
                yield (job, shape, at_most) if at_most else None
                if not self.wants_another:
                    (self._aside if at_most else self._later).append((line, heappop(line.turns)))
                turn = _head(state, line) if account is None or _has_room(account) else None
            if turn is not None:
                heappush(users, (user_key(state, line, turn, peers, now), n, line))
            else:
                contenders -= 1
            if users:
                heappush(heap, (group_key(state, users[0][2], users[0][0], now) if heap else (), index, peers, users))


def _has_room(account: Account) -> bool:
    return any(account.claimed[each] < amount for each, amount in account.allocation.items())
