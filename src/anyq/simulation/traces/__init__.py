"""Reading traces of past work. The format is told from the content."""

import re
from collections.abc import Callable

from anyq.errors import InputError
from anyq.simulation.traces import condor_history, sacct_rows
from anyq.simulation.traces.anyq_history import read_anyq_history
from anyq.simulation.traces.sacct import read_sacct_json, read_sacct_text
from anyq.simulation.traces.source import BadTrace, Source, opened
from anyq.simulation.traces.swf import read_swf
from anyq.simulation.traces.tally import Tally
from anyq.simulation.workload import Workload

Reader = Callable[[Source, Tally], None]

# By how the text starts. The first that matches wins.
_FORMATS: list[tuple[str, str, Reader]] = [
    (r'\{\s*"anyq_history"', "anyq", read_anyq_history),
    (r'\{\s*"(jobs|meta|errors|warnings)"', "sacct", read_sacct_json),
    (r"[\[{]", "condor_history", condor_history.read_condor_json),
    (r"(-- .*\s+)?[A-Za-z_]\w*[ \t]*=", "condor_history", condor_history.read_condor_long),
    (r";|[-\d.]+[ \t]+[-\d.]+\s", "swf", read_swf),
]


def read(path: str) -> Workload:
    """`-` is standard input. Raises InputError."""
    shown = "standard input" if path == "-" else path
    try:
        with opened(path) as source:
            try:
                return _read(source)
            except BadTrace as error:
                place = f"{shown}, line {source.line}" if source.line else shown
                raise InputError(f"{place}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {shown}: {error.strerror or error}") from None


def _read(source: Source) -> Workload:
    format_name, reader = _recognise(source.opening())
    tally = Tally()
    reader(source, tally)
    source.line = 0
    return tally.workload(format_name, has_dates=format_name != "swf")


def _recognise(opening: str) -> tuple[str, Reader]:
    for pattern, format_name, reader in _FORMATS:
        if re.match(pattern, opening):
            return format_name, reader
    first_line = opening.partition("\n")[0]
    if not first_line:
        raise BadTrace("it is empty")
    if re.match(r"ID\s+OWNER\s+SUBMITTED", first_line):
        raise BadTrace(f"condor_history's table says too little; export with `{condor_history.EXPORT_COMMAND}`")
    if sacct_rows.is_heading(first_line):
        return "sacct", read_sacct_text
    if first_line.count("|") > 2 and first_line.isprintable():
        raise BadTrace(f"it looks like a sacct export without its heading; {sacct_rows.ADVICE}")
    raise BadTrace(
        f"it starts with {first_line!r:.40}, and is not in the Standard Workload Format, nor an export from sacct, "
        "condor_history or `anyq history`, as UTF-8 text that is plain or compressed with gzip"
    )
