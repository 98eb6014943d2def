"""Jobs, as bjobs and bhist list them."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from anyq.core.native import NativeJob, NativeState
from anyq.pools.lsf.tables import Row

BJOBS_FIELDS = "jobid user stat job_description exit_code exit_reason pend_reason output_file sub_cwd"
DIRECT_FIELDS = "jobid user proj_name job_description nalloc_slot gpu_num"

_WAITING = {"PEND": NativeState.PENDING, "PSUSP": NativeState.HELD}
_SUSPENDED = ("USUSP", "SSUSP")
_HELD_BY_LSF = r"(?i)pre-?exec|fail"  # It suspends a pending job that it has tried to start too often.
_EVENT = r"(?m)^\w{3} \w{3} [ \d:]+: (Done successfully|Exited|Dispatched|Starting|Pending)(.*)"
# A reason comes as a code, as words, or as both.
_ENDINGS = {
    r"TERM_(RUNLIMIT|CPULIMIT|DEADLINE)|run time limit|CPU usage limit|deadline": NativeState.TIMED_OUT,
    r"TERM_(MEMLIMIT|SWAP)|(memory|swap) usage limit": NativeState.OUT_OF_MEMORY,
    r"TERM_(PREEMPT|REQUEUE|RERUN|HOST|ZOMBIE|LOAD|WINDOW|PRE_EXEC|CWD|RC)|preempt|requeued": NativeState.LOST,
    r"TERM_(FORCE_|BUCKET_KILL|OWNER|ADMIN)|killed by (owner|root|.*administrator)": NativeState.CANCELLED,
}


def listed_job(row: Row) -> NativeJob:
    """In UNKWN and ZOMBI its host is out of reach, and its processes may exist."""
    state = NativeState.SUSPENDED if row["stat"] in _SUSPENDED else NativeState.RUNNING
    folder = _folder(row.get("output_file", ""), row.get("sub_cwd", ""))
    job = NativeJob(id=row["jobid"], tag=row["job_description"], state=state, user=row["user"], folder=folder)
    if row["stat"] in _WAITING:
        reason = " ".join(row["pend_reason"].split())
        is_error = row["stat"] == "PSUSP" and re.search(_HELD_BY_LSF, reason)
        return replace(job, state=NativeState.ERROR if is_error else _WAITING[row["stat"]], reason=reason)
    if row["stat"] in ("DONE", "EXIT"):
        return _ended(job, "0" if row["stat"] == "DONE" else row["exit_code"], row["exit_reason"])
    return job


def parse_history(listing: str) -> Iterator[NativeJob]:
    """The jobs that have ended, from `bhist -l`, which breaks lines in mid-word and indents the rest."""
    for text in re.split(r"(?m)^-{20,}$", re.sub(r"\n {21}", "", listing)):
        heading = re.search(r"(?m)^Job <(\d+)>", text)
        events = re.findall(_EVENT, text)
        if heading and events and events[-1][0] in ("Done successfully", "Exited"):  # It may have been requeued since.
            job = NativeJob(
                id=heading[1],
                tag=_field("Job Description", text),
                state=NativeState.EXITED,
                user=_field("User", text),
                folder=_folder(_field("Output File", text), _field("CWD", text)),
            )
            word, rest = events[-1]
            code, reason = re.match(r" with exit code (\d+)", rest), re.search(r"TERM_\w+[^;\n]*", text)
            job = _ended(job, code[1] if code else "" if word == "Exited" else "0", reason[0] if reason else "")
            by_signal = re.match(r" by signal (\d+)", rest)
            yield replace(job, signal=int(by_signal[1])) if by_signal and job.state is NativeState.EXITED else job


def _field(name: str, text: str) -> str:
    found = re.search(rf", {name}(?: \(overwrite\))? <([^>]*)>", text)
    return found[1] if found else ""


def _folder(output_file: str, submitted_from: str) -> str:
    """Ours start in / and have no output file, so this only shows up another's job. A hidden field is a dash."""
    return "" if output_file == "/dev/null" or submitted_from == "-" else submitted_from


def _ended(job: NativeJob, exit_code: str, reason: str) -> NativeJob:
    for pattern, state in _ENDINGS.items():
        if re.search(pattern, reason):
            return replace(job, state=state, reason=reason)
    code = int(exit_code) if exit_code.isdigit() else None
    return replace(job, state=NativeState.EXITED, exit_code=code, reason=reason.strip("-"))
