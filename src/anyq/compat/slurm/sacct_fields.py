"""The fields of `sacct`, for a job and for its batch step."""

from __future__ import annotations

from anyq.compat.slurm import notation
from anyq.compat.slurm.records import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ENDED_FROM_OUTSIDE = ("CANCELLED", "TIMEOUT")


def _cpu_time(record: Record) -> str:
    seconds = record.task.get("cpu_s") or 0
    return f"{int(seconds) // 60:02}:{seconds % 60:06.3f}" if 0 < seconds < 3600 else notation.duration(seconds, True)


def _state(record: Record) -> str:
    return f"CANCELLED by {record.account_ids()[0]}" if record.state == "CANCELLED" else record.state


def _asked(record: Record) -> str:
    return f"billing={record.cpus},{record.resources()}"


def _nothing(_: Record) -> str:
    return ""


# Each has its width, which is negative to align it to the left. An abbreviation means the first that it fits.
FIELDS: dict[str, tuple[int, Callable[[Record], object]]] = {
    "Account": (10, lambda r: r.job["account"] or ""),
    "AllocCPUS": (10, lambda r: r.cpus),
    "AllocNodes": (10, lambda r: len(r.nodes)),
    "AllocTRES": (10, lambda r: _asked(r) if r.started_at else ""),
    "Cluster": (10, lambda r: "anyq"),
    "Comment": (14, lambda r: r.job["comment"] or ""),
    "CPUTime": (10, lambda r: notation.duration(int(r.ran_s) * r.cpus, True)),
    "CPUTimeRAW": (10, lambda r: int(r.ran_s) * r.cpus),
    "Elapsed": (10, lambda r: notation.duration(r.ran_s, True)),
    "ElapsedRaw": (10, lambda r: int(r.ran_s)),
    "End": (19, lambda r: notation.moment(r.ended_at, "Unknown")),
    "ExitCode": (8, lambda r: "0:0" if r.state in _ENDED_FROM_OUTSIDE else r.exit_code()),
    "GID": (6, lambda r: r.account_ids()[1]),
    "Group": (9, lambda r: r.account_ids()[2]),
    "JobID": (-12, Record.id),
    "JobIDRaw": (-12, lambda r: r.alias),
    "JobName": (10, lambda r: r.name),
    "MaxRSS": (10, _nothing),
    "NCPUS": (10, lambda r: r.cpus),
    "NNodes": (8, lambda r: r.node_count),
    "NodeList": (15, lambda r: r.node_list() or "None assigned"),
    "NTasks": (8, _nothing),
    "Partition": (10, lambda r: r.partition),
    "QOS": (10, lambda r: "normal"),
    "Reason": (22, lambda r: r.reason() if r.state == "PENDING" else "None"),
    "ReqCPUS": (8, lambda r: r.cpus),
    "ReqMem": (10, _nothing),
    "ReqNodes": (8, lambda r: r.request.get("nodes", 1)),
    "ReqTRES": (10, _asked),
    "Start": (19, lambda r: notation.moment(r.started_at, "None" if r.is_over else "Unknown")),
    "State": (10, _state),
    "Submit": (19, lambda r: notation.moment(r.job["submitted_at"], "")),
    "Timelimit": (10, lambda r: notation.duration(r.time_s, True) if r.time_s else "UNLIMITED"),
    "TimelimitRaw": (10, lambda r: -(-r.time_s // 60) if r.time_s else "UNLIMITED"),
    "TotalCPU": (10, _cpu_time),
    "UID": (6, lambda r: r.account_ids()[0]),
    "User": (9, lambda r: r.user),
    "WorkDir": (20, lambda r: r.job["cwd"]),
}
_OF_THE_JOB_ALONE = "Comment GID Group Partition QOS Reason ReqTRES Timelimit TimelimitRaw UID User WorkDir"
_OF_A_STEP: dict[str, Callable[[Record], object]] = {
    **dict.fromkeys(_OF_THE_JOB_ALONE.split(), _nothing),
    "AllocTRES": Record.resources,
    "ExitCode": Record.exit_code,
    "JobID": lambda r: f"{r.id()}.batch",
    "JobIDRaw": lambda r: f"{r.alias}.batch",
    "JobName": lambda r: "batch",
    "NTasks": lambda r: 1,
    "State": lambda r: "CANCELLED" if r.state == "TIMEOUT" or (r.state == "FAILED" and r.status()[1]) else r.state,
    "Submit": FIELDS["Start"][1],
}


def reader(field: str, is_step: bool, unit: str) -> Callable[[Record], object]:
    if field == "ReqMem" and not is_step:
        return lambda r: notation.size(r.request.get("memory_mib", 0), unit)
    if field == "MaxRSS" and is_step:
        return lambda r: (
            notation.size(round(mib * 1024) / 1024, unit or "K") if (mib := r.task["peak_memory_mib"]) else ""
        )
    return (is_step and _OF_A_STEP.get(field)) or FIELDS[field][1]
