"""Says in plain words what a site's policy means for a waiting job: its share, limits, reservations and start."""

import math
import time
from collections import Counter
from collections.abc import Iterator

from anyq.core import fit, forecast, holds, openings, outlook, preemption, reservations
from anyq.core.accounts import MEMORY, RESOURCES, Account, Claim
from anyq.core.model import Job, Stop, host_name
from anyq.core.state import Pool, Purpose, Shape, State
from anyq.matching.ads import CHECKER
from anyq.server.misfits import listed
from anyq.units import counted, show_amount, show_seconds


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def restraint(state: State, shape: Shape, pool: Pool) -> str | None:
    """The limit or the guarantee that keeps a task from starting in the pool."""
    books, payer = state.books, state.books.payer(shape.demand)
    fit.reach(state, shape)
    if any(each.purpose is Purpose.PLEDGE for each in shape.reservations) or openings.allowance(
        state, shape, pool, shape.load, time.time()
    ):
        return _kept_nodes(state, shape, pool)
    allowed, tightest = books.within_limits(payer, shape.load)
    if tightest and not allowed:
        account, resource = tightest[0], RESOURCES[tightest[1]]
        held, limit = account.counted[tightest[1]], account.terms.limits[resource]
        has, most = show_amount(resource, held), show_amount(resource, limit)
        if limit < shape.load[tightest[1]] and limit:
            needs = show_amount(resource, shape.load[tightest[1]])
            return f"it needs {needs}, and the limit of {account.kind} {account.name} is {most}"
        using = f"is using {has}, and its limit is" if limit else "has a limit of"
        return f"{account.kind} {account.name} {using} {most}"
    if pool.terms.forwards and payer.route and not books.idle_room(payer):
        idle, cap = counted(payer.route.idle, "job"), books.terms.routes[payer.route.name].max_idle
        return f"route {payer.route.name} has {idle} idle in batch pools, and its limit is {cap}"
    too_short = [each for each in books.horizons if not books.lendable(payer, shape.load, each + 1e-3)]
    if not too_short:  # It is a cloud's budget.
        return None
    horizon_s = min(too_short)
    is_memory = books.lendable(payer, (shape.load[0], 0, *shape.load[2:]), horizon_s + 1e-3) > 0
    if shape.demand.flavour and not shape.demand.is_pilot:
        return f"other groups must be able to have the capacity back within {show_seconds(horizon_s)}"
    return _how_to_borrow(state, pool, "memory" if is_memory else "capacity", horizon_s)


def _how_to_borrow(state: State, pool: Pool, what: str, horizon_s: float) -> str:
    terms = state.books.terms.preemption
    is_quick = terms.min_run_s + terms.grace_s <= horizon_s and not (terms.suspends and what == "memory")
    other_way = ", or with --preemptible" if not pool.terms.forwards and is_quick else ""
    return (
        f"other groups must be able to have the {what} back within {show_seconds(horizon_s)}; "
        f"it may borrow with --time {show_seconds(horizon_s).replace(' ', '')} or less{other_way}"
    )


def _kept_nodes(state: State, shape: Shape, pool: Pool) -> str | None:
    """There is enough to lend, but not on the nodes that fit."""
    if not state.books.horizons or pool.terms.forwards or pool.has_flavours:
        return None
    found = openings.Openings(state, time.time())
    rows = pool.rows[(fit.fitting(state, shape) & found.usable)[pool.rows]]
    if not len(rows) or found.havens is None or len(found.havens.permitted(shape, rows)):
        return None
    return _how_to_borrow(state, pool, "nodes", state.books.horizons[0])


def held_for_others(state: State, shape: Shape, rows: list[int]) -> str | None:
    """Why it does not start on these rows, although they have room."""
    havens = openings.Openings(state, time.time()).havens if state.books.horizons else None
    if havens and rows and not any(havens.room(shape, row) for row in rows):
        return _how_to_borrow(state, state.pools[state.nodes[rows[0]].pool], "nodes", state.books.horizons[0])
    for held in [each for row in rows for each in state.reserved.get(row, ())]:
        if held.shape is not shape and held.job is not None:
            gap_s = held.at - time.time()
            gap = f"; only what ends within {show_seconds(gap_s)} may go first" if 1 <= gap_s < math.inf else ""
            return f"the room that it has is held for job {held.job.id}{gap * (held.purpose is not Purpose.PLEDGE)}"
    closes_at = state.nodes.closes_at[rows]
    if len(rows) and (closes_at < math.inf).all():
        return (
            f"it might not end before the maintenance at {moment(closes_at.max())}; a shorter --time may let it start"
        )
    return None


def vm_cpus(state: State) -> Counter[Account]:
    """With those of the VMs that were in a cloud's project already."""
    found = Counter[Account]()
    foreign = [claim for pool in state.pools.values() if pool.is_quota for claim in pool.direct.values()]
    for claim in [*foreign, *(each for each in state.books.claims if each.demand.flavour)]:
        for account in state.books.payer(claim.demand).accounts:
            found[account] += claim.load[0] * claim.held
    return found


def _share(state: State, account: Account, shape: Shape) -> str:
    whose = f"Group {account.name}" if account.name else "Work outside any group"
    if account.name in state.books.groups and account is not state.books.groups[account.name]:
        whose += ", apart from its subgroups,"
    held = show_amount("cpus", account.held[0]) if account.held[0] else "no cores"
    if in_vms := vm_cpus(state)[account]:
        held += f" ({in_vms:,} in VMs)"
    if not state.books.depth:
        return f"{whose} is using {held}."
    if not account.allocation:
        return f"{whose} is using {held} and has no allocation, so this job would borrow."
    allocation = " and ".join(show_amount(RESOURCES[each], amount) for each, amount in account.allocation.items())
    if account.implies_memory and MEMORY in account.bounds and shape.load[MEMORY]:
        in_use, most = (show_amount("memory_mib", each[MEMORY]) for each in (account.held, account.bounds))
        held += f" and {in_use}" if account.held[MEMORY] else ""
        allocation += f", with {most}"
    vms = (job for pool in state.clouds for job in pool.pilots.values() if job.pilot and job.pilot.origin == shape.key)
    is_claimed = any(each.claim for job in vms for each in state.shapes[job.parts[0][1]].reservations)
    standing = "fits inside it" if is_claimed or account.entitled(shape.load) else "would borrow"
    return f"{whose} is using {held}, and its allocation is {allocation}; this job {standing}."


def rivals(state: State, job: Job, shape: Shape) -> list[tuple[Job, Shape]]:
    """Those ahead of it that no limit or guarantee keeps back."""
    pools = [each for each in state.public_pools() if fit.fitting(state, shape)[each.rows].any()]
    found = outlook.ahead(state, job, shape, time.time())
    shapes = {other.key: other for _, other in found}
    free = {key for key, other in shapes.items() if not all(restraint(state, other, each) for each in pools)}
    return [(rival, other) for rival, other in found if other.key in free]


def lines(state: State, job: Job, shape: Shape) -> list[str]:
    books, now, found = state.books, time.time(), []
    payer = books.payer(shape.demand)
    if holds.awaiting(state, job, shape, now):
        return [f"It starts in the room of hold {job.redeems}, ahead of the queue."]
    if books.groups and shape.demand.owner != CHECKER and not shape.demand.is_for_leased_nodes:
        found.append(_share(state, payer.group, shape))
    if job.nice:
        found.append("It is nice, so it starts only where no other job is waiting.")
    if job.displaced:
        subject = f"{counted(job.displaced, 'task')} of it" if job.size > 1 else "It"
        found.append(f"{subject} had to make way, and will start again.")
    if first := rivals(state, job, shape):
        (rival, other), more = first[0], len({each.id for each, _ in first}) - 1
        others = f" {counted(more, 'other job')} {'is' if more == 1 else 'are'} ahead too." if more else ""
        cause = _cause(state, job, shape, rival, other, now)
        found.append(f"Job {rival.id} is ahead of it for the same nodes, since {cause}.{others}")
    for purposes, words in (((Purpose.DRAIN, Purpose.PASSING), "reserved"), ((Purpose.PLEDGE,), "being cleared")):
        if own := [each for each in shape.reservations if each.job is job and each.purpose in purposes]:
            names = list(dict.fromkeys(host_name(state.nodes[row].name) for each in own for row in each.needs))
            subject = f"Node {names[0]} is" if len(names) == 1 else f"Nodes {listed(names)} are"
            found.append(f"{subject} {words} for it.")
    if shape.whole_node and (clearing := _clearing(state, job, shape, now)):
        found.append(clearing)
    is_lent = any(each.is_borrowing(claim.load) for claim, each in _others(state, payer.group))
    if (due_at := preemption.due_back_at(state, job, shape)) < now:
        found.append(f"Its group's guarantee is overdue: it should have started by {moment(due_at)}.")
    elif is_lent and due_at < math.inf:
        found.append(f"What others have borrowed of the allocation comes back by {moment(due_at)}.")
    return found


def _clearing(state: State, job: Job, shape: Shape, now: float) -> str | None:
    """What must leave the node that a whole-node job is to have."""
    rows = [row for each in shape.reservations if each.job is job for row in each.needs]
    if not rows:
        found = openings.Openings(state, now)
        usable = found.permitted(job, shape, shape.reach.agent_rows[found.usable[shape.reach.agent_rows]])
        rows = reservations.soonest(state, job, shape, usable, now)
    if len(rows) != 1:
        return None
    there = [each for each, _ in forecast.occupants(state.agent_at(rows[0])) if each]
    staying, may_preempt = [], preemption.may_preempt(state, job, shape)
    for attempt in [each for each in there if each.stop not in (Stop.EVICT, Stop.CANCEL)]:
        if not may_preempt or preemption.evictable_at(state, job, shape, attempt, now) == math.inf:
            staying.append(attempt)
    victims = sum(each.stop not in (Stop.EVICT, Stop.CANCEL) for each in there) - len(staying)
    name, steps = host_name(state.nodes[rows[0]].name), []
    if staying:
        numbers = [str(each) for each in sorted({each.job for each in staying})]
        steps.append(f"waits for {'job' if len(numbers) == 1 else 'jobs'} {listed(numbers)} to end")
    if victims:
        ripe = "" if staying else " once preemption.min_run allows" * bool(state.books.terms.preemption.min_run_s)
        steps.append(f"will evict {counted(victims, 'other task' if staying else 'task')}{ripe}")
    return f"On node {name} it {', and then '.join(steps)}." if steps else None


def _others(state: State, group: Account) -> Iterator[tuple[Claim, Account]]:
    """What other groups hold."""
    for claim in state.books.claims:
        if (theirs := state.books.payer(claim.demand).group) is not group:
            yield claim, theirs


def _cause(state: State, job: Job, shape: Shape, rival: Job, other: Shape, now: float) -> str:
    books = state.books
    ours, theirs = books.payer(shape.demand), books.payer(other.demand)
    orders = [each.verdict.order if each.verdict else 0 for each in (shape, other)]
    if job.nice and not rival.nice:
        return "nice jobs go last"
    if ours.group is not theirs.group and books.terms.rules.keeps_shares:
        whose = f"group {theirs.group.name}" if theirs.group.name else "work outside any group"
        if theirs.group.entitled(other.load) and not ours.group.entitled(shape.load):
            return f"{whose} is inside its allocation"
        has = "a higher priority" if theirs.priority[0] > ours.priority[0] else "had less of its share"
        return f"{whose} has {has}"
    if theirs.priority > ours.priority or (ours.member is theirs.member and rival.priority > job.priority):
        return "that job has a higher priority"
    if orders[1] > orders[0]:
        return "the site's order puts it first"
    their_usage, our_usage = (books.usage(each.member, now) / each.member.terms.weight for each in (theirs, ours))
    if their_usage < our_usage and books.terms.rules.keeps_shares:
        return f"{theirs.member.name} has used less lately"
    return "that job is older" if rival.id < job.id else "that job is expected to be smaller"


def expected_run_s(state: State, shape: Shape) -> float | None:
    past = forecast.past(state, shape)
    return state.books.terms.rules.run_s(shape.demand, past, 0) if past else None
