"""The legal moves of an attempt on a batch pool. Nothing else writes `Forward.stage`."""

from enum import StrEnum
from typing import TYPE_CHECKING

from anyq.core.attempts import IllegalTransition

if TYPE_CHECKING:
    from anyq.core.state import Forward


class Stage(StrEnum):
    UNSENT = "unsent"  # No native job could run it, so it is withdrawn without the gate.
    COPYING = "copying"  # The same, and its inputs are taking a while.
    SUBMITTING = "submitting"  # Its absence from the pool means nothing yet.
    SUBMITTED = "submitted"  # The pool has it, or may have.
    DROPPED = "dropped"  # The pool will not start it, and it has not been seen at the gate.
    RUNNING = "running"  # It has passed the gate.
    REPORTED = "reported"  # Its wrapper has left a result, which only the pool can explain.
    CONCLUDED = "concluded"  # It is known how it ended. Its files are yet to come home.
    CLOSED = "closed"


class Event(StrEnum):
    SLOW_TO_COPY = "slow to copy"
    SUBMISSION_BEGUN = "submission begun"
    SUBMISSION_OVER = "submission over"  # Whether or not the pool took it.
    DROPPED = "dropped"
    PASSED_GATE = "passed the gate"
    REPORTED = "reported"
    CONCLUDED = "concluded"
    RECORDED = "recorded"
    WITHDRAWN = "withdrawn"
    GIVEN_UP = "given up"  # By a person.


NEXT_STAGE: dict[tuple[Stage, Event], Stage] = {
    (Stage.UNSENT, Event.SLOW_TO_COPY): Stage.COPYING,
    (Stage.UNSENT, Event.SUBMISSION_BEGUN): Stage.SUBMITTING,
    (Stage.UNSENT, Event.WITHDRAWN): Stage.CLOSED,
    (Stage.COPYING, Event.SUBMISSION_BEGUN): Stage.SUBMITTING,
    (Stage.COPYING, Event.WITHDRAWN): Stage.CLOSED,
    (Stage.SUBMITTING, Event.SUBMISSION_OVER): Stage.SUBMITTED,
    (Stage.SUBMITTING, Event.PASSED_GATE): Stage.RUNNING,
    (Stage.SUBMITTING, Event.WITHDRAWN): Stage.CLOSED,
    (Stage.SUBMITTED, Event.DROPPED): Stage.DROPPED,
    (Stage.SUBMITTED, Event.PASSED_GATE): Stage.RUNNING,
    (Stage.SUBMITTED, Event.WITHDRAWN): Stage.CLOSED,
    (Stage.DROPPED, Event.PASSED_GATE): Stage.RUNNING,
    (Stage.DROPPED, Event.WITHDRAWN): Stage.CLOSED,
    (Stage.RUNNING, Event.REPORTED): Stage.REPORTED,
    (Stage.RUNNING, Event.CONCLUDED): Stage.CONCLUDED,
    (Stage.REPORTED, Event.CONCLUDED): Stage.CONCLUDED,
    (Stage.CONCLUDED, Event.RECORDED): Stage.CLOSED,
    **{(stage, Event.GIVEN_UP): Stage.CLOSED for stage in Stage if stage is not Stage.CLOSED},
}

WITHOUT_GATE = (Stage.UNSENT, Stage.COPYING)
AT_GATE = (Stage.SUBMITTING, Stage.SUBMITTED, Stage.DROPPED)


def allows(forward: "Forward", event: Event) -> bool:
    """For news, which may be repeated or late."""
    return (forward.stage, event) in NEXT_STAGE


def advance(forward: "Forward", event: Event) -> None:
    if not allows(forward, event):
        raise IllegalTransition(forward.attempt, forward.stage, event)
    forward.stage = NEXT_STAGE[forward.stage, event]
