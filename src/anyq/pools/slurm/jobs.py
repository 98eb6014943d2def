"""Jobs, as squeue and sacct list them."""

import os
import re
import secrets
from collections.abc import Iterator

from anyq.core.native import UNENDED, NativeJob, NativeState
from anyq.pools.text import told_folder

SQUEUE_FIELDS = ("JobID", "State", "exit_code", "Comment", "UserName", "WorkDir", "Reason", "StartTime", "RestartCnt")
SACCT_FIELDS = ("JobIDRaw", "State", "ExitCode", "Comment", "User", "WorkDir")

# Reasons for the holds that Slurm itself makes, such as "launch failed requeued held".
_HELD_BY_SLURM = re.compile(r"fail.*held|JobHoldMaxRequeue")
_STATES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_FED"), NativeState.PENDING),
    **dict.fromkeys(("REQUEUE_HOLD", "SPECIAL_EXIT"), NativeState.HELD),
    "RESV_DEL_HOLD": NativeState.ERROR,
    **dict.fromkeys(("SUSPENDED", "STOPPED"), NativeState.SUSPENDED),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), NativeState.ENDING),
    **dict.fromkeys(("COMPLETED", "FAILED"), NativeState.EXITED),
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), NativeState.TIMED_OUT),
    **dict.fromkeys(("NODE_FAIL", "BOOT_FAIL", "PREEMPTED"), NativeState.LOST),
    "OUT_OF_MEMORY": NativeState.OUT_OF_MEMORY,
    "CANCELLED": NativeState.CANCELLED,
}


def new_terminator() -> str:
    """What ends each field. Slurm escapes nothing, so it must be something that no job's comment can hold."""
    return f"|{secrets.token_hex(8)}|"


def rows(listing: str, terminator: str, width: int) -> Iterator[list[str]]:
    *fields, rest = listing.split(terminator)
    if rest.strip() or len(fields) % width:
        raise ValueError(f"an incomplete row: {listing[-100:]}")
    for first in range(0, len(fields), width):
        yield [field.strip() for field in fields[first : first + width]]


def parse_jobs(listing: str, terminator: str, width: int) -> Iterator[NativeJob]:
    """Read rows of the first `width` of SQUEUE_FIELDS, which SACCT_FIELDS correspond to."""
    return (_job(*row) for row in rows(listing, terminator, width))


def _job(
    native_id: str,
    words: str,
    status: str,
    comment: str,
    user: str,
    folder: str,
    reason: str = "",
    start: str = "",
    restarts: str = "",
) -> NativeJob:
    # sacct writes "CANCELLED by 1000". In a state that we do not know, processes may exist.
    state = _STATES.get(words.partition(" ")[0], NativeState.RUNNING)
    if state in (NativeState.PENDING, NativeState.HELD) and _HELD_BY_SLURM.search(reason):
        state = NativeState.ERROR
    elif state is NativeState.PENDING and "held" in reason.lower():
        state = NativeState.HELD
    if reason in ("", "None"):
        reason = "" if state in (*UNENDED, NativeState.EXITED) else words
    exit_code, signal = _ending(status) if state is NativeState.EXITED else (None, None)
    if words == "FAILED" and exit_code == 0:
        exit_code = None  # It failed outside its script, and must not look successful.
    return NativeJob(
        id=native_id,
        tag=comment,
        state=state,
        user=user,
        folder=told_folder(folder),
        reason=reason,
        exit_code=exit_code,
        signal=signal,
        start_at=float(start) if state is NativeState.PENDING and start.isdigit() else None,
        restarts=int(restarts) if restarts.isdigit() else 0,
    )


def _ending(status: str) -> tuple[int | None, int | None]:
    """Read `code:signal`, or the wait status that older squeues print."""
    if ":" in status:
        code, signal = map(int, status.split(":"))
    else:
        raw = int(status) & 0xFFFF
        code, signal = os.WEXITSTATUS(raw), os.WTERMSIG(raw)
    return (None, signal) if signal else (code, None)
