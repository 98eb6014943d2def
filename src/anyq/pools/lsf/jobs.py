"""Jobs, as bjobs and bhist list them."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.pools.lsf.tables import Row

BJOBS_FIELDS = "jobid user stat job_description exit_code exit_reason pend_reason"
DIRECT_FIELDS = "user proj_name job_description nalloc_slot gpu_num"

_WAITING = {"PEND": NativeState.PENDING, "PSUSP": NativeState.HELD}
# A reason comes as a code, as words, or as both.
_ENDINGS = {
    r"TERM_(RUNLIMIT|CPULIMIT|DEADLINE)|run time limit|CPU usage limit|deadline": NativeState.TIMED_OUT,
    r"TERM_(MEMLIMIT|SWAP)|(memory|swap) usage limit": NativeState.OUT_OF_MEMORY,
    r"TERM_(PREEMPT|REQUEUE|RERUN|HOST|ZOMBIE|LOAD|WINDOW|PRE_EXEC|CWD|RC)|preempt|requeued": NativeState.LOST,
    r"TERM_(FORCE_|BUCKET_KILL|OWNER|ADMIN)|killed by (owner|root|.*administrator)": NativeState.CANCELLED,
}


def listed_job(row: Row) -> NativeJob:
    """In UNKWN and ZOMBI its host is out of reach, and its processes may exist."""
    job = NativeJob(id=row["jobid"], tag=row["job_description"], state=NativeState.RUNNING, user=row["user"])
    if row["stat"] in _WAITING:
        return replace(job, state=_WAITING[row["stat"]], reason=" ".join(row["pend_reason"].split()))
    if row["stat"] in ("DONE", "EXIT"):
        return _ended(job, "0" if row["stat"] == "DONE" else row["exit_code"], row["exit_reason"])
    return job


def parse_history(listing: str) -> Iterator[NativeJob]:
    """The jobs that have ended, from `bhist -l`, which breaks lines in mid-word and indents the rest."""
    for text in re.split(r"(?m)^-{20,}$", re.sub(r"\n {21}", "", listing)):
        heading = re.search(r"(?m)^Job <(\d+)>", text)
        ends = re.findall(r"(?m)^\w{3} \w{3} [ \d:]+: (Done successfully|Exited)(.*)", text)
        if heading and ends:
            tag = re.search(r"Job Description <([^>]*)>", text)
            job = NativeJob(id=heading[1], tag=tag[1] if tag else "", state=NativeState.EXITED)
            word, rest = ends[-1]
            code, reason = re.match(r" with exit code (\d+)", rest), re.search(r"TERM_\w+[^;\n]*", text)
            job = _ended(job, code[1] if code else "" if word == "Exited" else "0", reason[0] if reason else "")
            by_signal = re.match(r" by signal (\d+)", rest)
            yield replace(job, signal=int(by_signal[1])) if by_signal and job.state is NativeState.EXITED else job


def _ended(job: NativeJob, exit_code: str, reason: str) -> NativeJob:
    for pattern, state in _ENDINGS.items():
        if re.search(pattern, reason):
            return replace(job, state=state, reason=reason)
    code = int(exit_code) if exit_code.isdigit() else None
    return replace(job, state=NativeState.EXITED, exit_code=code, reason=reason.strip("-"))
