"""Jobs, as `qstat -f` lists them."""

import posixpath
import re
import signal

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.pools.pbs.records import Record, parse_records

TAG_VARIABLE = "ANYQ_TAG"

_WAITING = {"Q": NativeState.PENDING, "W": NativeState.PENDING, "T": NativeState.PENDING, "H": NativeState.HELD}
_STARTED = {"S": NativeState.SUSPENDED, "U": NativeState.SUSPENDED, "E": NativeState.ENDING}
_ENDED = ("F", "C")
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


def parse_ended_jobs(listing: str, is_torque: bool) -> list[NativeJob]:
    records = parse_records(listing, "Job Id: ").items()
    return [_job(native_id, record, is_torque) for native_id, record in records if record["job_state"] in _ENDED]


def job_tag(record: Record) -> str:
    tag = re.search(rf"(?:^|(?<!\\),){TAG_VARIABLE}=([\w-]+)(?:,|$)", record.get("Variable_List", ""))
    return tag[1] if tag else ""


def job_user(record: Record) -> str:
    return record.get("euser") or record.get("Job_Owner", "").partition("@")[0]


def _folder(record: Record) -> str:
    """PBS does not list where a job starts. Ours have no output file, so its folder shows up another's job."""
    path = record.get("Output_Path", "").partition(":")[2]
    return "" if path == "/dev/null" else posixpath.dirname(path)


def _is_held_by_pbs(record: Record) -> bool:
    """A system hold is also how a job waits for another, and a manager can make one by hand."""
    comment = record.get("comment", "")
    is_waiting = "depend" in record and "too many failed attempts" not in comment
    return re.search("[sp]", record.get("Hold_Types", "")) is not None and not is_waiting and "held by" not in comment


def _job(native_id: str, record: Record, is_torque: bool) -> NativeJob:
    letter, comment = record["job_state"], record.get("comment", "")
    starts = int(record.get("start_count" if is_torque else "run_count", 0))
    job = NativeJob(
        id=native_id,
        tag=job_tag(record),
        state=_STARTED.get(letter, NativeState.RUNNING),
        user=job_user(record),
        folder=_folder(record),
        restarts=starts if letter in _WAITING else max(0, starts - 1),
    )
    if letter in ("H", *_ENDED) and _is_held_by_pbs(record):
        return replace(job, state=NativeState.ERROR, reason=comment or "PBS put a system hold on it")
    if letter in _WAITING:
        return replace(job, state=_WAITING[letter], reason=comment)
    if letter not in _ENDED:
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
