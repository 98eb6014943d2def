"""What a pool says about one of its jobs."""

from enum import StrEnum

from msgspec import Struct


class NativeState(StrEnum):
    PENDING = "pending"  # For a job that had started: it was requeued, and its processes are gone. So too for HELD.
    HELD = "held"  # By a person.
    ERROR = "error"  # The pool, or its site's policy, will not run it until a person acts. It has no processes.
    RUNNING = "running"
    SUSPENDED = "suspended"
    ENDING = "ending"  # Its processes may still exist, and the pool does not yet say how it ended.
    EXITED = "exited"
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"
    CANCELLED = "cancelled"  # By a person, or by us.
    LOST = "lost"  # Preempted, or its node failed.
    GONE = "gone"  # Only in `history`: the pool has no job of this id, and keeps no record of such an ending.


WITH_PROCESSES = (NativeState.RUNNING, NativeState.SUSPENDED, NativeState.ENDING)
UNENDED = (NativeState.PENDING, NativeState.HELD, NativeState.ERROR, *WITH_PROCESSES)


class NativeJob(Struct, frozen=True, kw_only=True):
    id: str
    tag: str  # As it is now: people and sites can change it. Empty in `history` where the records do not keep it.
    state: NativeState
    user: str = ""  # Its owner, as the pool vouches. Anybody can copy a tag. May be empty in `history`.
    folder: str = ""  # Its NativeRequest.folder, if the pool tells. With the tag, this shows up a reused id.
    reason: str = ""  # In the pool's own words.
    exit_code: int | None = None
    signal: int | None = None
    start_at: float | None = None  # The pool's own estimate for a pending job.
    restarts: int = 0  # How often it has been requeued, also after a failed launch, where the pool counts that.
