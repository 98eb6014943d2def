"""What Slurm's accounting records say about past work."""

import re
from collections.abc import Iterable
from datetime import datetime

from anyq.simulation.traces.sacct_rows import ADVICE, Row, json_rows, text_rows
from anyq.simulation.traces.source import BadTrace, Source
from anyq.simulation.traces.tally import NEVER_RAN, NO_SUBMIT_TIME, NOT_ENDED, Tally
from anyq.simulation.traces.values import (
    MAX_COUNT,
    MAX_DATE_S,
    MAX_DURATION_S,
    MAX_MEMORY_MIB,
    Remembered,
    count,
    name,
    number,
    time_limit,
)
from anyq.simulation.workload import PastJob

REPEATED = "listed twice"

_UNENDED_STATES = ("PENDING", "RUNNING", "SUSPENDED")
_NO_DATES = {"", "0", "unknown", "none", "4294967294", "4294967295"}  # The last two are Slurm's NO_VAL and INFINITE.
_NO_LIMITS = ("unlimited", "partition", "invalid")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([KMGTP]?)")
_DURATION = re.compile(r"(?:(?:(\d{1,9})-)?(\d{1,9}):)?(\d\d?):(\d\d(?:\.\d+)?)")


def read_sacct_text(source: Source, tally: Tally) -> None:
    _read(text_rows(source), tally)


def read_sacct_json(source: Source, tally: Tally) -> None:
    _read(json_rows(source), tally)


def _read(rows: Iterable[Row], tally: Tally) -> None:
    reader = _JobReader()
    seen: set[str] = set()
    for row in rows:
        job_id = row.get("jobid") or row.get("jobidraw", "")
        if "." in job_id:  # A step, inside its job's allocation.
            continue
        if _has_not_ended(row):
            tally.leave_out(NOT_ENDED)
        elif "start" in row and row["start"].lower() in _NO_DATES:
            tally.leave_out(NEVER_RAN)
        elif (submitted_at := _date(row, "Eligible") or _date(row, "Submit")) is None:
            tally.leave_out(NO_SUBMIT_TIME)
        else:
            job = reader.job(row, submitted_at)
            # Exports of adjoining periods both list a job that spans their border.
            identity = f"{_whole(job_id, 'JobID')} {job.site} {submitted_at} {row.get('start')}"
            if identity in seen:
                tally.leave_out(REPEATED)
            else:
                seen.add(identity)
                tally.add(job)


def _has_not_ended(row: Row) -> bool:
    if state := row.get("state"):
        return state.upper().startswith(_UNENDED_STATES)
    return "end" in row and row["end"].lower() in _NO_DATES


class _JobReader:
    def __init__(self) -> None:
        self._names = Remembered(lambda text: name(_whole(text, "a name")))
        self._resources = Remembered(_resources)
        self._limits = Remembered(_time_limit)

    def job(self, row: Row, submitted_at: float) -> PastJob:
        names = self._names
        amounts = self._resources[row.get("alloctres") or row.get("reqtres", "")]
        cpus = _count(row, "NCPUS", "AllocCPUS") or amounts.get("cpu") or _count(row, "ReqCPUS")
        nodes = _count(row, "NNodes", "AllocNodes") or amounts.get("node")
        return PastJob(
            submitted_at=submitted_at,
            run_s=_run_time(row),
            cpus=cpus,
            memory_mib=amounts.get("mem") or _requested_memory(row.get("reqmem", ""), cpus, nodes),
            gpus=amounts.get("gres/gpu", 0),
            nodes=nodes or None,
            time_s=self._limits[row.get("timelimitraw") or row.get("timelimit", "")],
            user=names[row.get("user", "")],
            group=names[row.get("account", "")],
            queue=names[row.get("partition", "")],
            site=names[row.get("cluster", "")],
        )


def _whole(text: str, what: str) -> str:
    if text.endswith("+"):
        raise BadTrace(f"{what} is cut short in the table, as {text!r:.60}; {ADVICE}")
    return text


def _date(row: Row, column: str) -> float | None:
    text = _whole(row.get(column.lower(), ""), column)
    if text.lower() in _NO_DATES:
        return None
    if text.removesuffix(".0").isdigit():
        return number(text, column, MAX_DATE_S)
    try:
        seconds = datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise BadTrace(f"{column} is {text!r:.60}, not a date such as 2025-01-31T09:00:00; {ADVICE}") from None
    return number(seconds, f"{column}, in seconds since 1970,", MAX_DATE_S)


def _run_time(row: Row) -> float:
    if text := row.get("elapsedraw"):
        return number(_whole(text, "ElapsedRaw"), "ElapsedRaw", MAX_DURATION_S)
    if text := row.get("elapsed"):
        return number(_seconds(text, "Elapsed"), "Elapsed, in seconds,", MAX_DURATION_S)
    start, end = _date(row, "Start"), _date(row, "End")
    return number(max(0, end - start), "End less Start", MAX_DURATION_S) if start and end else 0


def _seconds(text: str, column: str) -> float:
    if not (found := _DURATION.fullmatch(_whole(text, column))):
        raise BadTrace(f"{column} is {text!r:.60}, not a duration such as 1-02:03:04")
    days, hours, minutes, seconds = map(float, found.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _time_limit(text: str) -> int | None:
    """TimelimitRaw is in minutes."""
    if not text or text.lower().startswith(_NO_LIMITS):
        return None
    if ":" in text:
        return time_limit(_seconds(text, "Timelimit"), "Timelimit")
    return time_limit(_whole(text, "Timelimit"), "Timelimit", unit_s=60)


def _count(row: Row, *columns: str) -> int:
    return next((_size(text, column) for column in columns if (text := row.get(column.lower()))), 0)


def _size(text: str, what: str, unit: str = "", most: int = MAX_COUNT) -> int:
    """sacct shortens even counts: 2048 nodes are 2K."""
    if not (found := _SIZE.fullmatch(_whole(text, what))):
        raise BadTrace(f"{what} is {text!r:.60}, not an amount such as 4 or 2K")
    prefixes = ["", *"KMGTP"]
    return count(float(found[1]) * 1024.0 ** (prefixes.index(found[2] or unit) - prefixes.index(unit)), what, most)


def _resources(tres: str) -> dict[str, int]:
    """Read a list such as `cpu=4,gres/gpu:a100=1,gres/gpu=1,mem=4G`."""
    amounts, typed_gpus = {}, 0
    for term in _whole(tres, "the list of TRES").split(","):
        resource, _, text = term.partition("=")
        if resource == "mem":
            amounts[resource] = _size(text, "mem", "M", MAX_MEMORY_MIB)
        elif resource in ("cpu", "node", "gres/gpu"):
            amounts[resource] = _size(text, resource)
        elif resource.startswith("gres/gpu:"):
            typed_gpus += _size(text, resource)
    return {"gres/gpu": typed_gpus} | amounts


def _requested_memory(text: str, cpus: int, nodes: int | None) -> int:
    """Before Slurm 21.08 it ends in c, for each core, or n, for each node. Since then it is the job's total."""
    if not text or text.endswith("?"):
        return 0
    if text.endswith("n") and not nodes:
        raise BadTrace(f"ReqMem is for each node, and there is no column NNodes; {ADVICE}")
    times = {"c": cpus, "n": nodes or 1}.get(text[-1], 1)
    return _size(text.rstrip("cn"), "ReqMem", "M", MAX_MEMORY_MIB) * times
