"""What a forwarded attempt's wrapper and its pool say of it, and what follows from that.

An attempt is over only on evidence: its wrapper's result, its pool's word, or silence until long after its time limit.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from anyq.core import contact, forwarding, tasks
from anyq.core.forward_states import Event, Stage, advance
from anyq.core.model import End, Outcome, Stop
from anyq.core.native import UNENDED, WITH_PROCESSES, NativeJob, NativeState
from anyq.core.state import Forward, Pool, State

RESULT_GRACE_S = 90  # Longer than NFS may hide a new file.
RECORD_GRACE_S = 30  # For a job that has left the listing to appear in the pool's history.
HIDDEN_S = 600  # For which a pool may be leaving out of its listing a job that waits.
_ENDED_BY_SIGNAL = (128 + 15, 128 + 9)

_POOLS_DOING = {
    NativeState.TIMED_OUT: (Outcome.TIMED_OUT, "the pool ended it at its time limit"),
    NativeState.OUT_OF_MEMORY: (Outcome.OUT_OF_MEMORY, "the pool ended it for using too much memory"),
    NativeState.CANCELLED: (Outcome.CANCELLED, "it was cancelled in the pool"),
    NativeState.LOST: (Outcome.LOST, "the pool preempted it, or lost its node"),
    NativeState.HELD: (Outcome.HELD, "somebody stopped and held it in the pool"),
    NativeState.ERROR: (Outcome.HELD, "the pool stopped it and will not run it again"),
}
_WITHOUT_PROCESSES = (NativeState.PENDING, NativeState.HELD, NativeState.ERROR)


class Marks:
    """What a pool's native jobs are given by which to know them. People and sites can change the tag."""

    def __init__(self, tag_prefix: str, folder: str) -> None:
        self.tag_prefix = tag_prefix
        self.folder = folder

    def attempt_of(self, native: NativeJob) -> int | None:
        number = native.tag.removeprefix(self.tag_prefix)
        return int(number) if number != native.tag and number.isascii() and number.isdigit() else None

    def is_same(self, native: NativeJob, attempt: int) -> bool:
        """Whether the job that has the attempt's native id is still that job. Pools reuse ids."""
        tagged_for = self.attempt_of(native)
        if tagged_for is not None:
            return tagged_for <= attempt  # One that was requeued keeps the tag of its first attempt.
        return native.folder in ("", self.folder)


def identify(forwards: Mapping[int, Forward], listing: Iterable[NativeJob], marks: Marks) -> dict[int, NativeJob]:
    """By attempt. The listing must have only jobs of the attempts' owner."""
    by_id = {native.id: native for native in listing}
    by_tag = {marks.attempt_of(native): native for native in by_id.values()}
    found = {}
    for number, forward in forwards.items():
        native = by_id.get(forward.attempt.native_id or "")
        if native is not None:
            tagged_for = marks.attempt_of(native)
            is_anothers = tagged_for != number and tagged_for in forwards
            is_same = marks.is_same(native, number) or (tagged_for is None and _has_been_followed(forward, native))
            if is_anothers or not is_same:
                native = None
        if native := native or by_tag.get(number):
            found[number] = native
    return found


def _has_been_followed(forward: Forward, native: NativeJob) -> bool:
    """A site's filter may change both marks. Then the job is known by the folder that it was first listed with."""
    return forward.is_id_current and (forward.native is None or forward.native.folder == native.folder)


def reported(pool: Pool, result: End, is_doubtful: bool, now: float) -> None:
    """The wrapper's result. It is doubtful if the job may have been requeued, by its task or by anybody."""
    forward = pool.forwards.get(result.attempt)
    if forward is not None and forward.stage is Stage.REPORTED and result.outcome is Outcome.REQUEUED:
        _conclude(forward, result)  # The native job has started again, and its wrapper has said so.
    if forward is None or forward.stage is not Stage.RUNNING:
        return
    advance(forward, Event.REPORTED)
    forward.end = result
    forward.unsure_since = now
    forward.is_doubtful = is_doubtful and result.outcome in (Outcome.EXITED, Outcome.LOST)
    if not forward.is_doubtful and not _was_interrupted(result):
        _conclude(forward, result)
    elif forward.attempt.stop is Stop.CANCEL:
        _conclude(forward, _cancelled(result))


def answered(pool: Pool, attempts: Iterable[int], now: float) -> None:
    """These wrappers have shown that they live."""
    for number in attempts:
        forward = pool.forwards.get(number)
        if forward is not None and forward.absent_since is not None:
            forward.absent_since = now


def needs_probe(pool: Pool, forward: Forward) -> bool:
    """Whether its wrapper must be asked, or told to cancel, since the pool cannot be."""
    if forward.stage is not Stage.RUNNING:
        return False
    return forward.absent_since is not None or (forward.attempt.stop is Stop.CANCEL and pool.problem is not None)


def stages_before_survey(pool: Pool) -> dict[int, Stage]:
    """The attempts about which a listing that is asked for now can say something."""
    telling = (Stage.SUBMITTED, Stage.RUNNING, Stage.REPORTED)
    return {number: forward.stage for number, forward in pool.forwards.items() if forward.stage in telling}


def listed(state: State, pool: Pool, before: Mapping[int, Stage], natives: Mapping[int, NativeJob], now: float) -> None:
    """`natives` has what the listing, or else the history, says of the attempts in `before`."""
    for number, stage in before.items():
        forward, native = pool.forwards.get(number), natives.get(number)
        if forward is None:
            continue
        _note_presence(state, pool, forward, native, now)
        if forward.stage is Stage.SUBMITTED:
            _judge_waiting(forward, native, now)
        elif forward.stage in (Stage.RUNNING, Stage.REPORTED):
            is_older_than_start = stage is Stage.SUBMITTED and (native is None or native.state in _WITHOUT_PROCESSES)
            if not is_older_than_start:
                _judge_started(state, forward, native, now)


def _note_presence(state: State, pool: Pool, forward: Forward, native: NativeJob | None, now: float) -> None:
    forward.native = native
    forward.is_id_current = native is not None and native.state in UNENDED
    if native is not None and native.state is not NativeState.GONE:
        forward.absent_since = None
        forwarding.accepted(state, pool, forward.attempt, native.id, now)
    elif forward.absent_since is None:
        forward.absent_since = now
    _note_silence(state, forward, now)


def _note_silence(state: State, forward: Forward, now: float) -> None:
    attempt = forward.attempt
    silent_since = forward.absent_since
    forward.is_silent = attempt.started_at is not None and _absent_s(forward, now) > RESULT_GRACE_S
    until = contact.charged_until(state, attempt, silent_since) if forward.is_silent and silent_since else math.inf
    if now >= until:
        state.uncharged.setdefault(attempt.id, until)
        state.books.set(forward.claim, 0, 0, now)
    elif state.uncharged.pop(attempt.id, None) is not None:
        state.books.set(forward.claim, 1, 1, now)


def _absent_s(forward: Forward, now: float) -> float:
    return 0 if forward.absent_since is None else now - forward.absent_since


def _judge_waiting(forward: Forward, native: NativeJob | None, now: float) -> None:
    if native is None:
        is_dropped = forward.attempt.native_id is None or _absent_s(forward, now) > HIDDEN_S
    else:
        is_dropped = native.state is NativeState.ERROR or native.state not in UNENDED
    if is_dropped:
        advance(forward, Event.DROPPED)


def _judge_started(state: State, forward: Forward, native: NativeJob | None, now: float) -> None:
    if forward.end is not None and forward.attempt.stop is Stop.CANCEL:
        forwarding.remove_native(state, forward)  # It may have been requeued.
        end: End | None = _cancelled(forward.end)
    elif native is None or native.state is NativeState.GONE:
        end = _end_of_absent(state, forward, native is not None, now)
    elif native.state in WITH_PROCESSES:
        end = _end_of_running(state, forward, native, now)
    else:
        end = _end_by_pool(forward, native, now)
    if end is not None:
        _conclude(forward, end)


def _end_of_absent(state: State, forward: Forward, is_denied: bool, now: float) -> End | None:
    """`is_denied` says that the pool was asked for the job by its id, and keeps no record of how such jobs end."""
    result, number = forward.end, forward.attempt.id
    if result is not None:
        if is_denied and result.outcome is Outcome.LOST:
            detail = "its job was deleted or ended in the pool, which keeps no record of why"
            return replace(result, outcome=Outcome.HELD, detail=detail)
        if is_denied:
            return result
        if not _was_interrupted(result):  # It may have requeued itself, and `done` must mean done.
            return result if _absent_s(forward, now) > HIDDEN_S else None
        return result if now - min(result.ended_at or now, forward.unsure_since or now) > RECORD_GRACE_S else None
    if is_denied and forward.is_silent:
        return End(number, Outcome.LOST, detail="it left the pool without a result")
    if _absent_s(forward, now) > contact.over_after_s(state, forward.attempt):
        return End(number, Outcome.LOST, detail="nothing was heard of it until long after its time limit")
    return None


def _end_of_running(state: State, forward: Forward, native: NativeJob, now: float) -> End | None:
    attempt = forward.attempt
    if forward.end is not None:
        may_be_requeued = native.state is NativeState.ENDING and native.restarts > 0
        is_overdue = now - (forward.unsure_since or now) > RESULT_GRACE_S and not may_be_requeued
        return forward.end if is_overdue else None
    forward.unsure_since = None
    if attempt.stop is Stop.CANCEL and native.state is not NativeState.ENDING:
        forwarding.remove_native(state, forward)
    is_suspended = native.state is NativeState.SUSPENDED and attempt.job > 0
    if is_suspended and attempt.suspended_at is None:
        tasks.suspend(state, attempt, now)
    elif not is_suspended and attempt.suspended_at is not None:
        tasks.resume(state, attempt, now)
    return None


def _end_by_pool(forward: Forward, native: NativeJob, now: float) -> End | None:
    """The pool says that its processes are gone."""
    result, number = forward.end, forward.attempt.id
    if native.state in _POOLS_DOING:
        outcome, detail = _POOLS_DOING[native.state]
        detail += f" ({native.reason})" if native.reason else ""
        return replace(result or End(number, outcome), outcome=outcome, detail=detail)
    if native.state is NativeState.PENDING and not forward.is_doubtful:
        detail = "the pool stopped it and queued it again"
        return replace(result or End(number, Outcome.LOST), outcome=Outcome.LOST, detail=detail)
    if result is not None:
        # A wrapper exits with its task's status, so another status is that of a later start.
        has_started_again = forward.is_doubtful and native.restarts > 0 and native.exit_code != result.exit_code
        if native.state is NativeState.PENDING or has_started_again:
            return replace(result, outcome=Outcome.REQUEUED, detail="it was requeued in the pool")
        return result
    if native.signal:
        return End(number, Outcome.EXITED, exit_code=128 + native.signal, signal=native.signal)
    forward.unsure_since = forward.unsure_since or now
    if now - forward.unsure_since <= RESULT_GRACE_S:
        return None
    if native.exit_code in (None, forwarding.TURNED_AWAY):
        return End(number, Outcome.LOST, detail="it left the pool without a result")
    return End(number, Outcome.EXITED, exit_code=native.exit_code, detail="its status is the pool's, as it left none")


def _was_interrupted(end: End) -> bool:
    """A signal that batch systems send may mean a limit, a cancellation or a preemption."""
    return end.outcome is Outcome.LOST or (end.outcome is Outcome.EXITED and end.exit_code in _ENDED_BY_SIGNAL)


def _cancelled(end: End) -> End:
    return replace(end, outcome=Outcome.CANCELLED, detail="it was cancelled")


def _conclude(forward: Forward, end: End) -> None:
    if forward.attempt.stop is Stop.CANCEL and _was_interrupted(end):  # To the wrapper it was a signal from outside.
        end = _cancelled(end)
    advance(forward, Event.CONCLUDED)
    forward.end = end
