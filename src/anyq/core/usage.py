"""The record of what was used, by the hour. Fair share is worked out from it again when the server starts."""

import math
from collections.abc import Mapping

from anyq.core.accounts import Claim, Load, Payer, load_of
from anyq.core.model import Attempt, Demand, public_name
from anyq.core.outbox import Used
from anyq.core.state import Pool, State
from anyq.nodes import Amounts

HOUR_S = 3600
HALF_LIVES_KEPT = 12


def load_of_attempt(state: State, attempt: Attempt) -> Load:
    if attempt.nodes is None:
        return state.shapes[attempt.shape].load
    return load_of(attempt.holding().values(), int(attempt.job > 0))


def record(used: Used, payer: Payer, pool: str, load: Load, start: float, end: float, share: float = 1) -> None:
    """`load` was held for `share` of the time from `start` to `end`."""
    while start < end:
        hour = int(start // HOUR_S)
        next_hour_at = (hour + 1) * HOUR_S
        stop = end if end < next_hour_at else next_hour_at
        entry = used.get((hour, payer, pool, load)) or used.setdefault((hour, payer, pool, load), [0, 0])
        held_s = (stop - start) * share
        entry[0] += held_s
        entry[1] += held_s * ((start + stop) / 2 - hour * HOUR_S)
        start = stop


def record_attempt(state: State, used: Used, attempt: Attempt, now: float) -> None:
    start, end = attempt.started_at or 0, attempt.ended_at or state.uncharged.get(attempt.id, now)
    if end > start:
        payer = state.books.payer(state.shapes[attempt.shape].demand)
        was_suspended = attempt.suspended_s or attempt.suspended_at
        share = attempt.ran_s(end) / (end - start) if was_suspended else 1
        record(used, payer, public_name(attempt.pool), load_of_attempt(state, attempt), start, end, share)


def record_direct(state: State, used: Used, pool: Pool, now: float) -> None:
    for claim in pool.direct.values():
        record(used, state.books.payer(claim.demand), pool.public_name, claim.load, pool.direct_at, now)


def recall(state: State, group: str, user: str, at: float, amounts: list[float], now: float) -> None:
    """`amounts` are the resource-seconds that were used around `at`."""
    rate = math.log(2) / state.books.terms.half_life_s
    weight = rate * math.exp(-rate * max(0, now - at))
    state.books.remember(group, user, [amount * weight for amount in amounts], now)


def recall_running(state: State, attempt: Attempt, now: float) -> None:
    demand = state.shapes[attempt.shape].demand
    weight = 1 - 0.5 ** (attempt.ran_s(now) / state.books.terms.half_life_s)
    state.books.remember(demand.group, demand.owner, [n * weight for n in load_of_attempt(state, attempt)[:3]], now)


def found_running(state: State, pool: Pool, direct: Mapping[tuple[str, str], list[Amounts]], now: float) -> None:
    """Replace what we know of the jobs that groups run in the pool without anyq. They are by group and user."""
    books = state.books
    record_direct(state, state.outbox.used, pool, now)
    for claim in pool.direct.values():
        books.set(claim, 0, 0, now)
    pool.direct, pool.direct_at = {}, now
    for (group, user), needs in direct.items():
        claim = Claim(Demand(group=group, owner=user), load_of(needs, len(needs)), pool.keeps_guarantees, False)
        pool.direct[group, user] = claim
        books.set(claim, 1, 1, now)
