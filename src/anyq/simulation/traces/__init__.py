"""Reading traces of past work. The format is told from the content."""

from anyq.errors import InputError
from anyq.simulation.traces.source import BadTrace, opened
from anyq.simulation.traces.swf import read_swf
from anyq.simulation.traces.tally import Tally
from anyq.simulation.workload import Workload


def read(path: str) -> Workload:
    """`-` is standard input. Raises InputError."""
    shown = "standard input" if path == "-" else path
    try:
        with opened(path) as source:
            try:
                tally = Tally()
                read_swf(source, tally)
                source.line = 0
                return tally.workload("swf", has_dates=False)
            except BadTrace as error:
                raise InputError(
                    f"{shown}, line {source.line}: {error}" if source.line else f"{shown}: {error}"
                ) from None
    except OSError as error:
        raise InputError(f"cannot read {shown}: {error.strerror or error}") from None
