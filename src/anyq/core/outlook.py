"""When a waiting task can be expected to start on agents, and who is ahead of it. For `why` and `plan`."""

import math
from heapq import heapify, heappop, heappush

from anyq.core import fit, forecast, lines, reservations, tasks
from anyq.core.model import Attempt, Job
from anyq.core.state import Pool, Shape, State

MAX_PLAYED = 2000  # Tasks ahead that are placed one by one. The rest count by their area.
MAX_NODES, MAX_NODES_IF_WIDE = 200, 1000  # That are looked at, for the others too.


def ahead(state: State, job: Job, shape: Shape, now: float) -> list[tuple[Job, Shape]]:
    """The jobs that want the same nodes and have their turns first, as shares stand now."""
    bits, member = fit.reach(state, shape).bits, state.books.payer(shape.demand).member
    places = lines.Places(state, now)
    place, turn = places.of(job, shape), lines.turn_of(state, job, shape)
    found = []
    for other in [each for each in state.waiting.values() if fit.reach(state, each).bits & bits]:
        is_ours, placed = state.books.payer(other.demand).member is member, None
        for order in sorted(other.ready.values())[:MAX_PLAYED]:
            rival = state.jobs.get(order[-1])
            if rival is None or rival.id in (job.id, -abs(rival.id)) or not tasks.startable(rival, other, 1):
                continue
            their_turn = lines.turn_of(state, rival, other)
            if not is_ours or placed is None or placed.nice != rival.nice:  # Else all that counts of it is the same.
                placed, their_place = rival, places.of(rival, other)
            if other is shape:
                is_first = rival.order < job.order
            else:
                is_first = their_turn[:5] < turn[:5] if is_ours else their_place < place
            if not is_first:
                break
            found.append(((their_place[0], their_place[1][:3], their_turn[:5]), rival, other))
    return [(rival, other) for _, rival, other in sorted(found, key=lambda each: each[0])]


def _is_guess(state: State, shape: Shape) -> bool:
    return "time_s" not in shape.demand.request and not forecast.past(state, shape)


def start_at(state: State, job: Job, shape: Shape, pool: Pool, now: float) -> float | None:
    """None if that hangs on a task of which nothing is known."""
    table = state.nodes
    rows = pool.rows[(fit.fitting(state, shape) & table.up & ~table.barred & ~table.leaving)[pool.rows]].tolist()
    sample = sorted(rows, key=table.free["cpus"].item, reverse=True)[
        : MAX_NODES_IF_WIDE if shape.may_span else MAX_NODES
    ]
    ending = reservations.ending(state, job, shape, now, False)

    def known_ending(attempt: Attempt) -> float:
        at = ending(attempt)
        is_evicted = at < forecast.end_at(state, attempt, now) or at <= now
        return math.inf if _is_guess(state, state.shapes[attempt.shape]) and not is_evicted else at

    times, cores = {}, list[tuple[float, int]]()
    for row in sample:
        agent = state.agent_at(row)
        need, leaving = fit.need_on_agent(state, shape, agent.node), forecast.departures(agent, known_ending, now)
        times[row] = forecast.ready_at(table.free_on(row, need), need, leaving, now)
        cores += [(now, table.free["cpus"].item(row)), *((at, held["cpus"]) for at, held in leaving)]
    gang = fit.first_gang(state, shape, sorted(times, key=times.__getitem__))
    at = max((times[row] for row in gang), default=math.inf)
    if not any(each.job is job for each in shape.reservations):
        at = max(at, _after_the_line(state, job, shape, cores, len(sample) / max(1, len(rows)), now))
    return at if at < math.inf else None


def _after_the_line(
    state: State, job: Job, shape: Shape, cores: list[tuple[float, int]], share: float, now: float
) -> float:
    """`cores` says when how many fall free, on `share` of the nodes."""
    heapify(cores)
    rules, member, total = state.books.terms.rules, state.books.payer(shape.demand).member, sum(n for _, n in cores)
    first = ahead(state, job, shape, now)
    payers = len(
        {state.books.payer(each.demand).member for each in state.waiting.values() if each.reach.bits & shape.reach.bits}
        | {member}
    )
    played, later_s = 0, 0.0

    def take(cpus: int) -> float:
        at = now
        while cpus > 0 and cores:
            at, count = heappop(cores)
            cpus -= count
        if cpus < 0:
            heappush(cores, (at, -cpus))
        return at

    for rival, other in first:
        run_s = math.inf if _is_guess(state, other) else rules.run_s(other.demand, forecast.past(state, other), 0)
        count = tasks.startable(rival, other, rival.size)
        # The owner's earlier tasks go first, in turns with other people's. Anybody else is ahead for one turn.
        is_ours = state.books.payer(other.demand).member is member
        is_strict = (rival.nice, state.books.payer(other.demand).priority) != (
            job.nice,
            state.books.payer(shape.demand).priority,
        )
        count = math.ceil(share * (count * payers if is_ours else count if is_strict or not rules.keeps_shares else 1))
        for _ in range(placed := min(count, MAX_PLAYED - played)):
            heappush(cores, (take(other.load[0]) + run_s, other.load[0]))
        played += placed
        later_s += (count - placed) * other.load[0] * run_s / max(1, total) if count > placed else 0
    return take(min(total, shape.load[0])) + later_s
