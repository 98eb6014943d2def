"""The legal moves of an attempt. Nothing else writes its start, suspension, outcome or `stop`.

An attempt has a phase, which follows what its node reports, and a `stop`, which follows what has been asked of it.
"""

from enum import StrEnum

from anyq.core.model import Attempt, End, Outcome, Stop


class IllegalTransition(Exception):
    def __init__(self, attempt: Attempt, state: str, event: str) -> None:
        super().__init__(f"attempt {attempt.id} of job {attempt.job} is {state}, and cannot take {event!r}: {attempt}")
        self.job = attempt.job


class Phase(StrEnum):
    ASSIGNED = "assigned"
    RUNNING = "running"
    SUSPENDED = "suspended"
    OVER = "over"


class Event(StrEnum):
    STARTED = "started"
    SUSPENDED = "suspended"
    RESUMED = "resumed"
    ENDED = "ended"
    RETURNED = "returned"  # It ran nothing, and leaves no record.


NEXT_PHASE = {
    (Phase.ASSIGNED, Event.STARTED): Phase.RUNNING,
    (Phase.ASSIGNED, Event.RETURNED): Phase.OVER,
    (Phase.RUNNING, Event.SUSPENDED): Phase.SUSPENDED,
    (Phase.RUNNING, Event.ENDED): Phase.OVER,
    (Phase.RUNNING, Event.RETURNED): Phase.OVER,  # An agent reports a start as it hands the task to a slot.
    (Phase.SUSPENDED, Event.RESUMED): Phase.RUNNING,
}

# The phases in which each order may be given.
STOPPABLE = {
    Stop.RECALL: (Phase.ASSIGNED,),
    Stop.SUSPEND: (Phase.RUNNING, Phase.SUSPENDED),
    Stop.EVICT: (Phase.ASSIGNED, Phase.RUNNING, Phase.SUSPENDED),
    Stop.CANCEL: (Phase.ASSIGNED, Phase.RUNNING, Phase.SUSPENDED),
}
# An order replaces only one that comes before it here.
PRECEDENCE = (None, Stop.RECALL, Stop.SUSPEND, Stop.EVICT, Stop.CANCEL)

# Every task passes through these twice, so they are looked up once.
_ASSIGNED, _RUNNING, _STARTED, _ENDED = Phase.ASSIGNED, Phase.RUNNING, Event.STARTED, Event.ENDED


def phase_of(attempt: Attempt) -> Phase:
    if attempt.outcome is not None:
        return Phase.OVER
    if attempt.started_at is None:
        return _ASSIGNED
    return _RUNNING if attempt.suspended_at is None else Phase.SUSPENDED


def allows(attempt: Attempt, event: Event) -> bool:
    """For reports, which may be repeated, late or made up."""
    return (phase_of(attempt), event) in NEXT_PHASE


def require(attempt: Attempt, event: Event) -> None:
    if (phase_of(attempt), event) not in NEXT_PHASE:
        raise IllegalTransition(attempt, phase_of(attempt), event)


def start(attempt: Attempt, at: float) -> None:
    require(attempt, _STARTED)
    attempt.started_at = at
    if attempt.stop is not None and _RUNNING not in STOPPABLE[attempt.stop]:
        attempt.stop = None  # The order came too late.


def suspend(attempt: Attempt, at: float) -> None:
    require(attempt, Event.SUSPENDED)
    attempt.suspended_at = at


def resume(attempt: Attempt, at: float) -> None:
    require(attempt, Event.RESUMED)
    attempt.suspended_s += max(0, at - (attempt.suspended_at or at))
    attempt.suspended_at = None


def end(attempt: Attempt, report: End, at: float) -> None:
    require(attempt, _ENDED)
    attempt.ended_at = at
    attempt.outcome = report.outcome
    attempt.exit_code = report.exit_code
    attempt.signal = report.signal
    attempt.cpu_s = report.cpu_s
    attempt.peak_mib = report.peak_mib
    attempt.logged = report.logged


def revise_as_lost(attempt: Attempt, detail: str) -> None:
    """A failure has turned out to be its node's."""
    if attempt.outcome is None:
        raise IllegalTransition(attempt, phase_of(attempt), "a revised outcome")
    attempt.outcome = Outcome.LOST
    attempt.detail = detail


def order_stop(attempt: Attempt, why: Stop) -> bool:
    """Say whether the order is new. It is not if the same or a stronger one stands."""
    if phase_of(attempt) not in STOPPABLE.get(why, ()):
        raise IllegalTransition(attempt, phase_of(attempt), why)
    if PRECEDENCE.index(why) <= PRECEDENCE.index(attempt.stop):
        return False
    attempt.stop = why
    return True


def lift_stop(attempt: Attempt, which: Stop) -> None:
    """Take back a suspension, or the notice of an eviction. A stronger order stands."""
    if which not in (Stop.SUSPEND, Stop.EVICT):
        raise IllegalTransition(attempt, phase_of(attempt), f"the lifting of {which}")
    if attempt.stop is which:
        attempt.stop = None
        attempt.detail = None


def read_stored_hold(attempt: Attempt) -> bool:
    """Say whether a store of schema 0007 has the hold of its task on the attempt, and leave a recall in its place."""
    if attempt.stop is not Stop.HOLD:
        return False
    attempt.stop = Stop.RECALL
    return True
