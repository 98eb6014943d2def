"""Tasks whose agents are out of contact: when they are no longer charged, and when they count as over."""

import math

from anyq.core import lanes, tasks
from anyq.core.model import Attempt, End, Outcome
from anyq.core.state import Silence, State

FIRST_REVIEW_S = 10
REVIEW_EVERY_S = 60
CHARGED_WITHOUT_LIMIT_S = 3600
LONG_PAST_S = 3600  # Beyond its time limit. An agent that has been cut off for nearly so long ends the task itself.


def charged_until(state: State, attempt: Attempt, silent_since: float) -> float:
    limit_s = state.shapes[attempt.shape].demand.request.get("time_s")
    if limit_s is None or attempt.suspended_at is not None:
        return silent_since + CHARGED_WITHOUT_LIMIT_S
    return (attempt.started_at or silent_since) + attempt.suspended_s + limit_s


def over_after_s(state: State, attempt: Attempt) -> float:
    """For how long nothing must have been heard of the attempt before it cannot be running."""
    return state.shapes[attempt.shape].demand.request.get("time_s", math.inf) + LONG_PAST_S


def review(state: State, now: float) -> None:
    """Only time for which the server has been watching counts as silence: it may have slept, or its clock jumped."""
    elapsed_s = now - state.silences_reviewed_at
    if not 0 <= elapsed_s < FIRST_REVIEW_S:
        state.silences_reviewed_at = now
        for key, silence in list(state.silences.items()):
            silence.watched_s += max(0, min(elapsed_s, now - silence.since, 2 * REVIEW_EVERY_S))
            if silence.watched_s >= silence.due_s:
                _review_agent(state, key, silence, now)
    if is_watching(state):
        state.wake_at = min(state.wake_at, state.silences_reviewed_at + REVIEW_EVERY_S)


def is_watching(state: State) -> bool:
    return any(silence.due_s < math.inf for silence in state.silences.values())


def _review_agent(state: State, key: tuple[str, str], silence: Silence, now: float) -> None:
    pool = state.pools.get(key[0])
    silence.due_s = math.inf
    if pool is None or pool.is_crew or pool.is_quota:  # The end of a pilot or VM settles its tasks.
        return
    for attempt in lanes.own_attempts(state, key):
        until = charged_until(state, attempt, silence.since)
        if now >= until:
            state.uncharged.setdefault(attempt.id, until)
        else:
            silence.due_s = min(silence.due_s, silence.watched_s + until - now)
        if silence.watched_s < over_after_s(state, attempt):
            silence.due_s = min(silence.due_s, over_after_s(state, attempt))
            continue
        lanes.abandon(state, attempt, now)
        end = End(attempt.id, Outcome.LOST, detail="its agent was out of contact until long after its time limit")
        tasks.changed(state, tasks.finish(state, attempt, end, now), now)
    lanes.stop_charging(state, key, now)
