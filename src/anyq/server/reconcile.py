"""How a forwarded attempt ended, from what its wrapper left and what its pool says."""

import signal

from msgspec.structs import replace

from anyq.agent.spool import TURNED_AWAY
from anyq.core.model import End, Outcome, Stop
from anyq.pools.adapter import NativeJob, NativeState

RESULT_GRACE_S = 90  # Longer than NFS may hide a new file.

_POOLS_DOING = {
    NativeState.TIMED_OUT: (Outcome.TIMED_OUT, "the pool ended it at its time limit"),
    NativeState.OUT_OF_MEMORY: (Outcome.OUT_OF_MEMORY, "the pool ended it for using too much memory"),
    NativeState.CANCELLED: (Outcome.CANCELLED, "it was cancelled in the pool"),
    NativeState.LOST: (Outcome.LOST, "the pool preempted it, or lost its node"),
    NativeState.PENDING: (Outcome.LOST, "the pool stopped it and queued it again"),
    NativeState.HELD: (Outcome.LOST, "the pool stopped it and holds it"),
}


def needs_the_pools_word(result: End) -> bool:
    """A signal that batch systems send may mean a limit, a cancellation or a preemption."""
    by_signal = result.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL)
    return result.outcome is Outcome.LOST or (result.outcome is Outcome.EXITED and by_signal)


def as_meant(end: End, stop: Stop | None) -> End:
    """To the wrapper, our own cancellation is just a signal from outside."""
    if stop is Stop.CANCEL and needs_the_pools_word(end):
        return replace(end, outcome=Outcome.CANCELLED, detail="it was cancelled")
    return end


def conclude(attempt: int, result: End | None, native: NativeJob | None, waited_s: float) -> End | None:
    """For an attempt that passed the gate. `native` is None if the pool has forgotten it; we return None to wait."""
    if native is not None and native.state in _POOLS_DOING:
        outcome, detail = _POOLS_DOING[native.state]
        detail += f" ({native.reason})" if native.reason else ""
        return replace(result or End(attempt, outcome), outcome=outcome, detail=detail)
    if native is not None and native.state is NativeState.RUNNING:
        return result if waited_s > RESULT_GRACE_S else None
    if result is not None:
        return result
    if native is not None and native.signal:
        return End(attempt, Outcome.EXITED, exit_code=128 + native.signal, signal=native.signal)
    if waited_s <= RESULT_GRACE_S:
        return None
    if native is None or native.exit_code in (None, TURNED_AWAY):
        return End(attempt, Outcome.LOST, detail="it left the pool without a result")
    return End(attempt, Outcome.EXITED, exit_code=native.exit_code, detail="its status is the pool's, as it left none")
