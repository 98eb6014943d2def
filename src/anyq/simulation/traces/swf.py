"""The Standard Workload Format of the Parallel Workloads Archive."""

import math
import re
from collections.abc import Callable

from anyq.simulation.traces.source import BadTrace, Source
from anyq.simulation.traces.tally import NO_SUBMIT_TIME, Tally
from anyq.simulation.traces.values import MAX_COUNT, MAX_DATE_S, MAX_DURATION_S, Remembered, number, time_limit
from anyq.simulation.workload import PastJob

PART_OF_A_JOB = "part of another record's job"

_LEAST_FIELDS, _FIELDS_READ = 5, 16
_UNKNOWN = -1
_PARTIAL_STATUSES = (2, 3, 4)


def read_swf(source: Source, tally: Tally) -> None:
    header: dict[str, str] = {}
    parse = _record_parser()
    whole_jobs: list[str] = []
    in_parts: dict[str, PastJob] = {}
    for line in source.lines():
        fields = line.split()
        if not fields:
            continue
        if fields[0][0] == ";":
            if found := re.match(r"(?i)\s*;\s*(MaxProcs|MaxNodes|UnixStartTime)\s*:\s*(0*[1-9]\d*)", line):
                _note(header, found[1].lower(), found[2], tally)
            continue
        job, is_partial = parse(fields)
        if not is_partial:
            whole_jobs.append(fields[0])
            _add(job, tally)
        elif (first := in_parts.setdefault(fields[0], job)) is job:
            tally.count_record()
        else:
            first.run_s = max(first.run_s, 0) + max(job.run_s, 0)
            tally.leave_out(PART_OF_A_JOB)
    # A log may have a summary of each job that ran in parts, before or after them, or the parts alone.
    summarised = in_parts.keys() & whole_jobs if in_parts else set()
    for job_number, job in in_parts.items():
        if job_number in summarised:
            tally.leave_out(PART_OF_A_JOB)
        else:
            _add(job, tally)


def _add(job: PastJob, tally: Tally) -> None:
    if job.submitted_at == _UNKNOWN:
        tally.leave_out(NO_SUBMIT_TIME)
    else:
        tally.add(job)


def _note(header: dict[str, str], key: str, digits: str, tally: Tally) -> None:
    if key in header:
        return
    header[key] = digits
    if key == "unixstarttime":
        tally.epoch = number(digits, "UnixStartTime", MAX_DATE_S)
    elif key == "maxprocs" or "maxprocs" not in header:
        tally.machine_cpus = int(number(digits, "the machine's size", MAX_COUNT))


def _record_parser() -> Callable[[list[str]], tuple[PastJob, bool]]:
    """The parser gives a record's job, and whether the record is only a part of its execution."""

    def column(what: str, most: float) -> Remembered[float]:
        return Remembered(lambda text: _field(text, what, most))

    def counts(what: str) -> Remembered[int]:
        return Remembered(lambda text: max(0, math.ceil(_field(text, what, MAX_COUNT))))

    def names(what: str) -> Remembered[str]:
        return Remembered(lambda text: "" if (value := _field(text, what, 2**53)) == _UNKNOWN else str(int(value)))

    run_times = column("field 4 (run time)", MAX_DURATION_S)
    allocated, requested = counts("field 5 (allocated processors)"), counts("field 8 (requested processors)")
    limits = Remembered(lambda text: time_limit(max(0, _field(text, "field 9 (requested time)", 2**64)), "field 9"))
    memories, statuses = column("field 10 (requested memory)", 2**50), column("field 11 (status)", MAX_COUNT)
    users, groups = names("field 12 (user)"), names("field 13 (group)")
    queues, sites = names("field 15 (queue)"), names("field 16 (partition)")

    def parse(fields: list[str]) -> tuple[PastJob, bool]:
        if len(fields) < _FIELDS_READ:
            if len(fields) < _LEAST_FIELDS:
                raise BadTrace(f"an SWF record needs at least {_LEAST_FIELDS} fields, and this one has {len(fields)}")
            fields += ["-1"] * _FIELDS_READ
        cpus, kib_per_cpu = requested[fields[7]] or allocated[fields[4]], memories[fields[9]]
        job = PastJob(
            submitted_at=_field(fields[1], "field 2 (submit time)", MAX_DATE_S),
            run_s=run_times[fields[3]],
            cpus=cpus,
            memory_mib=math.ceil(kib_per_cpu * cpus / 1024) if kib_per_cpu > 0 else 0,
            time_s=limits[fields[8]],
            user=users[fields[11]],
            group=groups[fields[12]],
            queue=queues[fields[14]],
            site=sites[fields[15]],
        )
        return job, statuses[fields[10]] in _PARTIAL_STATUSES

    return parse


def _field(text: str, what: str, most: float) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if 0 <= value <= most or value == _UNKNOWN:
        return value
    raise BadTrace(f"{what} is {text!r:.60}, not -1 or a number from 0 to {most:,}")
