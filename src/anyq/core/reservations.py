"""Room on agents that is held for tasks that do not fit yet, and what may use it meanwhile."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from anyq.core import fit, forecast, placement, preemption, tasks
from anyq.core.accounts import PLENTY, load_of
from anyq.core.capacity import Numbers
from anyq.core.model import Attempt, Job
from anyq.core.state import Agent, Purpose, Reservation, Shape, State
from anyq.nodes import Amounts

MAX_CANDIDATES = 256  # Nodes whose future is worked out for one reservation. Those with the most free cores.
FEW_CANDIDATES = 24
REVIEW_S = 60
DRAINING_SHARE = 0.25
OVERDUE_S = 48 * 3600  # However the forecasts go, a job that has waited so long is overdue.

Futures = dict[tuple[int, bool, int], forecast.Departures]  # By row, whether they are sure, and its free cores.


def hold(state: State, reservation: Reservation, now: float) -> None:
    for row in reservation.needs:
        for other in [each for each in state.reserved.get(row, ())[:1] if each.purpose is not Purpose.PLEDGE]:
            release(state, other, now)
        state.reserved.setdefault(row, []).append(reservation)
        state.nodes.reserved[row], state.nodes.draining[row] = True, state.reserved[row][0].purpose is Purpose.DRAIN
    shape = reservation.shape
    if reservation.purpose is not Purpose.KEPT:
        shape.reservations.append(reservation)
    if reservation.claim:
        state.books.set(reservation.claim, 1, 0, now)
    elif reservation.purpose is Purpose.DRAIN:
        _weigh(state, reservation, 1)


def release(state: State, reservation: Reservation, now: float) -> None:
    for row in reservation.needs:
        state.reserved[row].remove(reservation)
        if not state.reserved[row]:
            del state.reserved[row]
            state.nodes.reserved[row] = state.nodes.draining[row] = False
    if reservation.purpose is not Purpose.KEPT:
        reservation.shape.reservations.remove(reservation)
    if reservation.claim:
        state.books.set(reservation.claim, 0, 0, now)
    elif reservation.purpose is Purpose.DRAIN:
        _weigh(state, reservation, -1)


def _weigh(state: State, reservation: Reservation, times: int) -> None:
    """What is being drained for somebody counts towards their share, or they would have every node drained."""
    cpus = times * sum(need["cpus"] for need in reservation.needs.values())
    for account in state.books.payer(reservation.shape.demand).accounts:
        account.churn += 1
        account.reserved_cpus += cpus
        account.reclaimed_cpus += cpus * (reservation.due_back_at < math.inf)


def everything(state: State) -> list[Reservation]:
    return list(dict.fromkeys(each for held in state.reserved.values() for each in held))


def review(state: State, bits: int, now: float) -> Iterator[None]:
    """Before a pass over these rows: let go of what was for the last one only, and of what nobody waits for now."""
    table, by_shape = state.nodes, dict[Shape, list[Reservation]]()
    is_usable = table.up > (table.barred | table.leaving)
    for each in everything(state):
        by_shape.setdefault(each.shape, []).append(each)
    for shape, own in by_shape.items():
        yield
        reach = fit.reach(state, shape)
        if shape.arena is not None and shape.arena.bits & reach.bits and not reach.bits & bits:
            continue
        for each in own:
            each.spare, each.sure_at, each.has_had_turn = {}, None, False
            if each.purpose is Purpose.PASSING or not all(reach.mask[row] and is_usable[row] for row in each.needs):
                release(state, each, now)
        trim(state, shape, now)


def trim(state: State, shape: Shape, now: float, at_most: int = PLENTY) -> None:
    wanted = min(at_most, tasks.waiting_count(state, shape, len(shape.reservations)))
    if wanted < len(shape.reservations):
        for each in sorted(shape.reservations, key=lambda each: (each.purpose is not Purpose.PLEDGE, each.at))[wanted:]:
            release(state, each, now)


def keep_vacated(state: State, now: float) -> None:
    """Draining a node again would cost what keeping its slot for the next wide task saves."""
    terms, vacated, state.vacated = state.books.terms, state.vacated, {}
    for agent, lane in vacated.items():
        row, width = agent.node.row, lane.need["cpus"]
        arena = next((each for each in state.arenas if each.bits >> row & 1), None)
        since, agent.kept_since = agent.kept_since or now, None
        is_wanted = arena and len(arena.rows) > 1 and any(_is_as_wide(each, width) for each in arena.widths)
        is_free = row not in state.reserved and state.agents.get(agent.key) is agent
        if is_wanted and is_free and terms.rules.drains and now - since < terms.keep_s:
            agent.kept_since = since
            hold(state, Reservation(Purpose.KEPT, None, lane.shape, {row: lane.need}), now)


def _is_as_wide(cpus: int, width: int) -> bool:
    return cpus > 1 and 2 * cpus > width


def may_drain_more(state: State, shape: Shape) -> bool:
    draining, most = np.count_nonzero(state.nodes.draining & shape.reach.mask), state.books.terms.max_draining
    return int(draining) < (max(1, DRAINING_SHARE * len(shape.reach.agent_rows)) if most is None else most)


def ending(state: State, job: Job | None, shape: Shape, now: float, is_sure: bool) -> Callable[[Attempt], float]:
    """When an attempt will be out of the job's way: at its end, or as soon as the job may evict it."""
    ends_at = partial(forecast.limit_at if is_sure else forecast.end_at, state, now=now)
    if job is None or not preemption.may_preempt(state, job, shape):
        return ends_at
    return lambda attempt: min(ends_at(attempt), preemption.evictable_at(state, job, shape, attempt, now))


def ready_times(
    state: State, job: Job, shape: Shape, rows: list[int], now: float, is_sure: bool, known: Futures | None = None
) -> dict[int, float]:
    """`known` is good for one pass."""
    when, times = ending(state, job, shape, now, is_sure), {}
    known = {} if known is None or preemption.may_preempt(state, job, shape) else known
    for row in rows:
        agent, key = state.agent_at(row), (row, is_sure, state.nodes.free["cpus"].item(row))
        need = fit.need_on_agent(state, shape, agent.node)
        if key not in known:
            known[key] = forecast.departures(agent, when, now)
        times[row] = forecast.ready_at(state.nodes.free_on(row, need), need, known[key], now)
    return times


def soonest(
    state: State, job: Job, shape: Shape, rows: Numbers, now: float, is_sure: bool = False, known: Futures | None = None
) -> list[int]:
    """The rows, in one pool, on which one task can start first."""
    if len(rows) < 2:
        return fit.first_gang(state, shape, rows.tolist())
    pieces, view = 1, fit.overview(state)
    if shape.may_span:
        pieces = max(fit.layout(shape.demand, view.pools[each]).pieces for each in np.unique(view.pool_of[rows]))
    # Where hundreds are being drained, the next best will soon be wanted too.
    count = pieces + (MAX_CANDIDATES if len(state.reserved) < MAX_CANDIDATES else FEW_CANDIDATES)
    found: list[int] = placement.roomiest_first(state, rows)[:count].tolist()
    times = ready_times(state, job, shape, found, now, False, known)
    sure_times = ready_times(state, job, shape, found, now, True, known) if is_sure else times
    return fit.first_gang(state, shape, sorted(found, key=lambda row: (sure_times[row], times[row])))


def work_out(state: State, reservation: Reservation, now: float) -> None:
    """When its rows will be ready, and what they will have to spare then."""
    when, table = ending(state, reservation.job, reservation.shape, now, False), state.nodes
    futures = [
        (row, need, table.free_on(row, need), forecast.departures(state.agent_at(row), when, now))
        for row, need in reservation.needs.items()
    ]
    at = reservation.at = max(forecast.ready_at(free, need, leaving, now) for _, need, free, leaving in futures)
    needed_at = min(at, reservation.due_back_at) if reservation.purpose is Purpose.DRAIN else at
    for row, need, free, leaving in futures:
        reservation.spare[row] = {
            name: n - need[name] for name, n in forecast.free_at(free, leaving, needed_at).items()
        }
    if reservation.job is not None and reservation.promised_at == math.inf:
        shape, job = reservation.shape, reservation.job
        if shape.promise is None or shape.promise[0] != job.id or reservation.purpose is Purpose.DRAIN:
            late_at = at if reservation.purpose is Purpose.DRAIN else at + max(at - now, now - job.submitted_at)
            shape.promise = (job.id, min(late_at, job.submitted_at + OVERDUE_S * state.time_scale))
        reservation.promised_at = shape.promise[1]


def _times(spare: Amounts, need: Amounts) -> int:
    return max(0, min([amount // need[name] for name, amount in spare.items() if need.get(name)], default=PLENTY))


def _is_owed_to_another(state: State, reservation: Reservation, shape: Shape) -> bool:
    """Such a drain holds even against work that is inside its own allocation, which has other nodes."""
    if reservation.due_back_at == math.inf or reservation.purpose is not Purpose.DRAIN:
        return False
    return state.books.payer(shape.demand).group is not state.books.payer(reservation.shape.demand).group


def _binds(state: State, reservation: Reservation, job: Job, shape: Shape, need: Amounts, row: int) -> bool:
    if reservation.shape is shape and reservation.purpose is not Purpose.KEPT:
        return False
    if reservation.has_had_turn or _is_owed_to_another(state, reservation, shape):
        return True
    if _is_as_wide(need["cpus"], reservation.needs[row]["cpus"]) and not job.nice:
        return False
    ours, theirs = (state.books.payer(each.demand) for each in (shape, reservation.shape))
    is_owed = ours.group is not theirs.group and ours.group.reclaim_s is not None and ours.group.entitled(shape.load)
    holder = reservation.job
    is_preferred = ours.member is theirs.member and job.priority > (holder.priority if holder else 0)
    return job.nice or not (is_owed or is_preferred or ours.priority > theirs.priority)


def _is_timely(state: State, reservation: Reservation, job: Job, shape: Shape, now: float) -> bool:
    """Whether a task that starts now will be gone, or can be made to go, when the reservation is ready."""
    if reservation.purpose is Purpose.KEPT:
        return False
    terms, gap_s = state.books.terms, min(reservation.at, reservation.due_back_at) - now
    if shape.demand.request.get("time_s", math.inf) <= gap_s < math.inf:
        return True
    holder = reservation.job
    if holder and 0 < gap_s >= terms.preemption.min_run_s and preemption.would_evict(state, reservation, job, shape):
        return True
    if reservation.due_back_at < math.inf and not state.books.payer(shape.demand).group.entitled(shape.load):
        return False
    if _is_owed_to_another(state, reservation, shape):
        return False
    if reservation.purpose is Purpose.DRAIN:  # One wrong guess would undo all the draining so far.
        needs_s = terms.rules.gap_s(shape.demand, forecast.longest(state, shape), False)
        return needs_s <= min(reservation.at, reservation.promised_at) - now
    limit_s = shape.demand.request.get("time_s")
    if holder and limit_s and terms.rules.drains:  # Forecasts must not rule out what stated limits alone would let in.
        if reservation.sure_at is None:
            rows = list(reservation.needs)
            reservation.sure_at = max(ready_times(state, holder, reservation.shape, rows, now, True).values())
        if limit_s <= reservation.sure_at - now < math.inf:
            return True
    is_overdue = now >= reservation.promised_at
    gap_s = reservation.at - now if is_overdue else min(reservation.at, reservation.promised_at) - now
    return terms.rules.gap_s(shape.demand, forecast.past(state, shape), is_overdue) <= gap_s < math.inf


def room(state: State, agent: Agent, job: Job, shape: Shape, need: Amounts, now: float) -> int:
    """How many tasks the node's reservations, and its suspended tasks, let start."""
    row, allowed = agent.node.row, PLENTY
    held = state.reserved.get(row, [])
    if agent.suspended:
        owed = [each for each in agent.suspended.values() if not preemption.stays_suspended(state, job, shape, each)]
        owed_cpus = sum(agent.lanes[each.shape].need["cpus"] for each in owed)
        allowed = 0 if shape.whole_node else _times({"cpus": state.nodes.free["cpus"].item(row) - owed_cpus}, need)
    if not held:
        return allowed
    if held[0].purpose is Purpose.PLEDGE:
        own = 0 if shape.whole_node and agent.suspended else sum(each.shape is shape for each in held)
        if shape.demand.flavour:
            return _first_pledged(state, agent, shape, held)
        return own or min(allowed, _times(preemption.unpledged(state, agent, need), need))
    (reservation,) = held
    if not _binds(state, reservation, job, shape, need, row):
        return allowed
    if not reservation.spare:
        work_out(state, reservation, now)
    return (
        allowed
        if _is_timely(state, reservation, job, shape, now)
        else min(allowed, _times(reservation.spare[row], need))
    )


def _first_pledged(state: State, agent: Agent, shape: Shape, pledges: list[Reservation]) -> int:
    """A lease's notice is long, so no VM takes room that an earlier one needs, although more is on its way."""
    row, count = agent.node.row, 0
    free = state.nodes.free_on(row, shape.need)
    for pledge in pledges:
        count += pledge.shape is shape and _times(free, shape.need) > 0
        free = {name: amount - pledge.needs[row].get(name, 0) for name, amount in free.items()}
    return count or _times(free, shape.need) * all(each.shape is not shape for each in pledges)


def used(state: State, row: int, job: Job, shape: Shape, need: Amounts, count: int, now: float) -> None:
    """`count` tasks are about to start on the row."""
    held = state.reserved.get(row, [])
    if held and held[0].purpose is Purpose.PLEDGE:
        for pledge in [each for each in held if each.shape is shape][:count]:
            release(state, pledge, now)
    elif held and not _binds(state, held[0], job, shape, need, row):
        if _is_as_wide(need["cpus"], held[0].needs[row]["cpus"]) and held[0].purpose is Purpose.DRAIN:
            state.agent_at(row).kept_since = None
        release(state, held[0], now)
    elif held and not _is_timely(state, held[0], job, shape, now):
        held[0].spare[row] = {name: n - count * need.get(name, 0) for name, n in held[0].spare[row].items()}


def pledge(state: State, job: Job, shape: Shape, rows: list[int], now: float) -> None:
    agents = [state.agent_at(row) for row in rows]
    needs = {agent.node.row: fit.need_on_agent(state, shape, agent.node) for agent in agents}
    reservation = Reservation(Purpose.PLEDGE, job, shape, needs)
    reservation.at = now + state.books.terms.preemption.grace_s
    reservation.claim = tasks.claim_in(state.pools[agents[0].node.pool], shape, load_of(needs.values()))
    hold(state, reservation, now)
    trim(state, shape, now)
