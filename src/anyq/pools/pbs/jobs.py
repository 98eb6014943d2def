"""Jobs, as `qstat -f` lists them."""

import re
import signal

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.pools.pbs.records import Record, parse_records

TAG_VARIABLE = "ANYQ_TAG"

_WAITING = {"Q": NativeState.PENDING, "W": NativeState.PENDING, "T": NativeState.PENDING, "H": NativeState.HELD}
_OPENPBS_ENDINGS = {
    **dict.fromkeys((-24, -25), NativeState.EXITED),  # It used more cores than it asked for, and would again.
    **dict.fromkeys((-26, -27), NativeState.OUT_OF_MEMORY),
    **dict.fromkeys((-28, -29), NativeState.TIMED_OUT),
}
_TORQUE_ENDINGS = {
    -10: NativeState.OUT_OF_MEMORY,
    **dict.fromkeys((-11, -12), NativeState.TIMED_OUT),
    256 + signal.SIGTERM: NativeState.CANCELLED,
}


def parse_jobs(listing: str, is_torque: bool) -> list[NativeJob]:
    return [_job(native_id, record, is_torque) for native_id, record in parse_records(listing, "Job Id: ").items()]


def job_tag(record: Record) -> str:
    tag = re.search(rf"(?:^|(?<!\\),){TAG_VARIABLE}=([\w-]+)(?:,|$)", record.get("Variable_List", ""))
    return tag[1] if tag else ""


def job_user(record: Record) -> str:
    return record.get("euser") or record.get("Job_Owner", "").partition("@")[0]


def _job(native_id: str, record: Record, is_torque: bool) -> NativeJob:
    letter, comment = record["job_state"], record.get("comment", "")
    job = NativeJob(id=native_id, tag=job_tag(record), state=NativeState.RUNNING, user=job_user(record))
    if letter in _WAITING:
        return replace(job, state=_WAITING[letter], reason=comment)
    if letter not in ("F", "C"):
        return job
    text = record.get("exit_status" if is_torque else "Exit_status")
    status = None if text is None else int(text)
    if status is not None and (state := (_TORQUE_ENDINGS if is_torque else _OPENPBS_ENDINGS).get(status)):
        return replace(job, state=state, reason=comment or f"exit status {status}")
    if status is None or re.search(r"\bterminated\b", comment):
        is_preempted = re.search(r"(?i)by scheduler|preempt", comment)
        return replace(job, state=NativeState.LOST if is_preempted else NativeState.CANCELLED, reason=comment)
    if status < 0:
        return replace(job, state=NativeState.LOST, reason=f"PBS could not run it: exit status {status}")
    if status > 256:
        return replace(job, state=NativeState.EXITED, signal=status - 256)
    return replace(job, state=NativeState.EXITED, exit_code=status)
