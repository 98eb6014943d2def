"""The forms in which sacct prints jobs, each read as rows of text by lower-case column name."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from anyq.simulation.traces.json_stream import JsonStream
from anyq.simulation.traces.source import BadTrace, Source

Row = dict[str, str]

EXPORT_COMMAND = (
    "SLURM_TIME_FORMAT=%s sacct --allusers --allocations --parsable2 --starttime=YYYY-MM-DD --format=JobID,Submit,"
    "Eligible,Start,End,ElapsedRaw,Timelimit,NCPUS,NNodes,ReqMem,AllocTRES,User,Account,Partition,Cluster,State"
)
ADVICE = f"export with: {EXPORT_COMMAND}"

_NEEDED = (
    [["JobID"], ["JobIDRaw"]],
    [["Submit"], ["Eligible"]],
    [["ElapsedRaw"], ["Elapsed"], ["Start", "End"]],
    [["NCPUS"], ["AllocCPUS"], ["ReqCPUS"], ["AllocTRES"], ["ReqTRES"]],
)
_READ = {column.lower() for choices in _NEEDED for columns in choices for column in columns} | {
    "timelimit", "timelimitraw", "nnodes", "allocnodes", "reqmem", "user", "account", "partition", "cluster", "state",
}  # fmt: skip
_FREE_TEXT = {"jobname", "constraints", "comment", "admincomment", "systemcomment", "submitline", "workdir", "extra"}
_CUT_HEADINGS = {"timelimitr": "timelimitraw"}  # At its usual width in the table.


def is_heading(line: str) -> bool:
    return not _READ.isdisjoint(re.findall(r"\w+", line.lower()))


def text_rows(source: Source) -> Iterator[Row]:
    lines = (line for line in source.lines() if line.strip(" \t|;,"))
    heading = next(lines, "")
    heading_line, second = source.line, next(lines, "")
    is_table = re.fullmatch(r"[- ]+", second) is not None
    split = _table_splitter(second) if is_table else _delimited_splitter(heading)
    following_line, source.line = source.line, heading_line
    columns = [_CUT_HEADINGS.get(cell.lower(), cell.lower()) for cell in map(str.strip, split(heading))]
    while columns and not columns[-1]:
        columns.pop()
    _check_columns(columns)
    source.line = following_line
    width = len(split(heading))
    places = [(column, place) for place, column in enumerate(columns) if column in _READ]
    for line in itertools.chain([second], lines):
        if line in (heading, "") or (is_table and line == second):  # Exports may have been joined.
            continue
        cells = split(line)
        if len(cells) != width:
            cells = _without_surplus(cells, columns, width)
        yield {column: cells[place].strip() for column, place in places}


def json_rows(source: Source) -> Iterator[Row]:
    stream = JsonStream(source)
    while stream.next_character():
        for key in stream.keys():  # noqa: SIM118
            if key == "jobs":
                yield from map(_json_row, stream.elements())
            elif (value := stream.value()) and key == "errors":
                raise BadTrace(f"sacct reported errors, so the export may be incomplete: {value!r:.200}")


def _check_columns(columns: list[str]) -> None:
    lacking = [
        choices[0][0] for choices in _NEEDED if not any({*map(str.lower, each)} <= {*columns} for each in choices)
    ]
    if lacking:
        raise BadTrace(f"this sacct export has no column {' or '.join(lacking)}; {ADVICE}")


def _table_splitter(dashes: str) -> Callable[[str], list[str]]:
    spans = [slice(*found.span()) for found in re.finditer(r"-+", dashes)]

    def split(line: str) -> list[str]:
        data = line.encode(errors="surrogateescape")  # sacct pads to a number of bytes.
        if any(data[span.stop : span.stop + 1].strip() for span in spans):
            raise BadTrace(f"the values do not line up with the table's columns; {ADVICE}")
        return [data[span].decode(errors="surrogateescape") for span in spans]

    return split


def _delimited_splitter(heading: str) -> Callable[[str], list[str]]:
    delimiter = next((each for each in "|\t;," if each in heading), None)
    if delimiter is None:
        raise BadTrace(f"the heading has neither delimiters nor a line of dashes below it; {ADVICE}")
    if delimiter == "|" and not heading.startswith('"'):
        return lambda line: line.split("|")

    def split(line: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=delimiter))  # A spreadsheet quotes what holds its delimiter.
        except csv.Error as error:
            raise BadTrace(str(error)) from None

    return split


def _without_surplus(cells: list[str], columns: list[str], width: int) -> list[str]:
    """sacct escapes nothing. Delimiters in free text do no harm if no column that is read lies among it."""
    free = [place for place, column in enumerate(columns) if column in _FREE_TEXT]
    if len(cells) < width or not free or not _READ.isdisjoint(columns[free[0] : free[-1]]):
        raise BadTrace(f"the line has {len(cells)} fields, and the heading has {width}; {ADVICE}")
    return cells[: free[0]] + cells[free[0] + len(cells) - width :]


def _json_row(job: Any) -> Row:
    try:
        times, state = job["time"], job["state"]["current"]
        return {
            "jobid": _json_number(job["job_id"]),
            "submit": _json_number(times["submission"]),
            **{column: _json_number(times.get(column)) for column in ("eligible", "start", "end")},
            "elapsedraw": _json_number(times["elapsed"]),
            "timelimitraw": _json_number(times.get("limit")),
            "alloctres": _json_tres(job["tres"]["allocated"]),
            "reqtres": _json_tres(job["tres"].get("requested")),
            "state": str(state[0] if isinstance(state, list) else state),
            **{column: str(job.get(column) or "") for column in ("user", "account", "partition", "cluster")},
        }
    except (LookupError, TypeError, AttributeError) as error:
        raise BadTrace(f"this is not a job as `sacct --json` prints one ({error!r:.60}); {ADVICE}") from None


def _json_number(value: Any) -> str:
    """Later versions wrap a number in an object that says whether it is set and finite."""
    if isinstance(value, dict):
        value = value["number"] if value.get("set") and not value.get("infinite") else None
    return "" if value is None else str(value)


def _json_tres(resources: Any) -> str:
    names = (("/".join(filter(None, [each["type"], each.get("name")])), each["count"]) for each in resources or [])
    return ",".join(f"{name}={_json_number(amount)}" for name, amount in names)
