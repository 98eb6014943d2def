"""Says in plain words what a site's policy means for a waiting job: its share, limits, reservations and start."""

import math
import time

from anyq.core import fit, forecast, openings, outlook, preemption
from anyq.core.accounts import RESOURCES, Account
from anyq.core.model import Job, host_name
from anyq.core.state import Pool, Purpose, Shape, State
from anyq.server.misfits import listed
from anyq.units import counted, show_amount, show_seconds


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def restraint(state: State, shape: Shape, pool: Pool) -> str | None:
    """The limit or the guarantee that keeps a task from starting in the pool."""
    books, payer = state.books, state.books.payer(shape.demand)
    fit.reach(state, shape)
    if any(each.purpose is Purpose.PLEDGE for each in shape.reservations) or openings.allowance(
        state, shape, pool, shape.load
    ):
        return None
    allowed, tightest = books.within_limits(payer, shape.load)
    if tightest and not allowed:
        account, resource = tightest[0], RESOURCES[tightest[1]]
        held, limit = max(account.claimed[tightest[1]], account.held[tightest[1]]), account.terms.limits[resource]
        has, most = show_amount(resource, held), show_amount(resource, limit)
        return f"{account.kind} {account.name} has {has}, and its limit is {most}"
    horizon_s = min(each for each in books.horizons if not books.lendable(payer, shape.load, each + 1e-3))
    volunteers = (
        not pool.terms.forwards and books.terms.preemption.min_run_s + books.terms.preemption.grace_s <= horizon_s
    )
    return (
        f"what it would borrow is guaranteed to other groups within {show_seconds(horizon_s)}; "
        f"it may with --time {show_seconds(horizon_s).replace(' ', '')} or less"
        + ", or with --preemptible"
        * volunteers
    )


def held_for_others(state: State, shape: Shape, rows: list[int]) -> str | None:
    """Why it does not start on these rows, although they have room."""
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


def _share(state: State, account: Account, shape: Shape) -> str:
    whose = f"Group {account.name}" if account.name else "Work outside any group"
    held = show_amount("cpus", account.held[0])
    if not account.allocation:
        return f"{whose} has {held} and no allocation."
    allocation = " and ".join(show_amount(RESOURCES[each], amount) for each, amount in account.allocation.items())
    standing = "is inside it" if account.entitled(shape.load) else "would borrow"
    return f"{whose} has {held}, and an allocation of {allocation}; this job {standing}."


def lines(state: State, job: Job, shape: Shape) -> list[str]:
    books, now, found = state.books, time.time(), []
    payer = books.payer(shape.demand)
    if books.groups:
        found.append(_share(state, payer.group, shape))
    if job.nice:
        found.append("It is nice, so it starts only where no other job is waiting.")
    if job.displaced:
        found.append(f"{counted(job.displaced, 'task')} of it had to make way, and will start again.")
    if first := outlook.ahead(state, job, shape, now):
        (rival, other), count = first[0], len({each.id for each, _ in first})
        verb = "is" if count == 1 else "are"
        cause = _cause(state, job, shape, rival, other)
        found.append(f"{counted(count, 'job')} {verb} ahead of it for the same nodes, job {rival.id} first ({cause}).")
    for purposes, words in (((Purpose.DRAIN, Purpose.PASSING), "reserved"), ((Purpose.PLEDGE,), "being cleared")):
        if own := [each for each in shape.reservations if each.job is job and each.purpose in purposes]:
            names = list(dict.fromkeys(host_name(state.nodes[row].name) for each in own for row in each.needs))
            subject = f"Node {names[0]} is" if len(names) == 1 else f"Nodes {listed(names)} are"
            found.append(f"{subject} {words} for it.")
    if now < (due_at := preemption.due_back_at(state, job, shape)) < math.inf:
        found.append(f"What others have borrowed of the allocation comes back by {moment(due_at)}.")
    return found


def _cause(state: State, job: Job, shape: Shape, rival: Job, other: Shape) -> str:
    books = state.books
    ours, theirs = books.payer(shape.demand), books.payer(other.demand)
    orders = [each.verdict.order if each.verdict else 0 for each in (shape, other)]
    if job.nice and not rival.nice:
        return "it is not nice"
    if ours.group is not theirs.group and books.terms.rules.keeps_shares:
        whose = f"group {theirs.group.name}" if theirs.group.name else "work outside any group"
        if theirs.group.entitled(other.load) and not ours.group.entitled(shape.load):
            return f"{whose} is inside its allocation"
        return (
            f"{whose} has {'a higher priority' if theirs.priority[0] > ours.priority[0] else 'had less of its share'}"
        )
    if theirs.priority > ours.priority or (ours.member is theirs.member and rival.priority > job.priority):
        return "it has a higher priority"
    if orders[1] > orders[0]:
        return "the site's order puts it first"
    if (
        books.usage(theirs.member, time.time()) / theirs.member.terms.weight
        < books.usage(ours.member, time.time()) / ours.member.terms.weight
    ):
        return f"{theirs.member.name} has used less lately"
    return "it is older" if rival.id < job.id or not job.id else "it is expected to be smaller"


def expected_run_s(state: State, shape: Shape) -> float | None:
    past = forecast.past(state, shape)
    return state.books.terms.rules.run_s(shape.demand, past, 0) if past else None
