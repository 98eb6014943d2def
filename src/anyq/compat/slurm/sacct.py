"""`sacct`."""

from __future__ import annotations

import os
import re
import time
from itertools import chain, islice

from anyq.agent.switches import Switches
from anyq.client.api import Client
from anyq.compat.main import Verbatim
from anyq.compat.slurm import invocation, notation, sacct_fields
from anyq.compat.slurm.invocation import listed
from anyq.compat.slurm.listing import Listing
from anyq.compat.slurm.records import Record, matching, state_named
from anyq.compat.slurm.sacct_fields import FIELDS
from anyq.errors import InputError
from anyq.formats.slurm.values import moment
from anyq.printable import masked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_SWITCHES = Switches(
    "sacct",
    """A:accounts= a:allusers X:allocations b:brief delimiter= E:endtime= o:format= fields= e:helpformat j:jobs= name=
    n:noheader p:parsable P:parsable2 r:partition= S:starttime= s:state= u:user= uid= L:allclusters local noconvert
    units= M:clusters= h:help usage V:version""",
    """x:associations= B:batch-script c:completion C:constraints= D:duplicates env-vars federation f:file=
    F:flags= g:gid= group= json l:long I:ncpus= i:nnodes= N:nodelist= q:qos= R:reason= k:timelimit-min=
    K:timelimit-max= T:truncate use-local-uid v:verbose W:wckeys= whole-hetjob=? yaml""",
)
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_LINES_MEASURED = 10_000  # At a time, so that a long listing is never all in memory.


def _columns(entries: list[str]) -> list[tuple[str, int | None]]:
    """Each field, with its width if that is stated. A negative one aligns to the left."""
    columns = []
    for entry in entries:
        prefix, _, width = entry.lower().partition("%")
        names = [name for name in FIELDS if name.lower().startswith(prefix) or prefix == "all"]
        if not prefix or not names or not re.fullmatch("(-?[0-9]{1,4})?", width):
            raise InputError(f'Invalid field requested: "{entry}"')
        exact = [name for name in names if name.lower() == prefix]
        columns += [(name, int(width or 0) or None) for name in (names if prefix == "all" else exact or names[:1])]
    return columns


def _window(options: dict[str, str], now: float) -> tuple[float, float]:
    """With Slurm's defaults, which depend on whether jobs or states are named."""
    stated = {}
    for name in options.keys() & ("starttime", "endtime"):
        try:
            stated[name] = moment(options[name], now, is_ahead=False)
        except ValueError:
            raise Verbatim(f"Invalid time specification (pos=0): {options[name]}") from None
    usual = 0 if "jobs" in options else now if "state" in options else moment("today", now)
    start = stated.get("starttime", usual)
    return start, stated.get("endtime", start if "state" in options and "starttime" in stated else float("inf"))


def _was_in(record: Record, state: str | None, start: float, end: float) -> bool:
    """Whether it was in that state, or in any, at some time in the window."""
    submitted, started, ended = record.job["submitted_at"], record.started_at, record.ended_at or float("inf")
    if state is None:
        return bool(int(submitted) <= end and ended >= start)
    if state == "PENDING":
        return bool(int(submitted) <= end and (started or ended) >= start)
    if state == "RUNNING":
        return started is not None and int(started) <= end and ended >= start
    return record.state == state and (not record.is_over or start <= int(ended) <= end)


def _is_eligible(record: Record) -> bool:
    return record.state != "PENDING" or record.reason() in ("Resources", "PartitionConfig", "JobArrayTaskLimit")


def _chosen(given: list[tuple[str, str]], with_paths: bool) -> Iterator[Record]:
    options, ids, names = dict(given), listed(given, "jobs"), listed(given, "state")
    invocation.check_clusters(options, ids)
    targets = [invocation.target(text.removesuffix(".batch")) for text in ids]
    if None in targets:
        raise Verbatim(f"sacct: fatal: Bad job/step specified: {ids[targets.index(None)]}")
    states = list(map(state_named, names))
    if None in states:
        raise Verbatim(f"sacct: fatal: unrecognized job state value '{names[states.index(None)]}'")
    users = {name: invocation.user_name(name) or "" for name in listed(given, "user", "uid")}
    if unknown := [name for name, user in users.items() if not user]:
        raise InputError(f"Invalid user id: {unknown[0]}")
    start, end = _window(options, time.time())
    listing = Listing(Client(), targets, max(0, start), with_paths=with_paths)
    wanted = {
        "users": list(users.values()) or [listing.user] * (not ids and "allusers" not in options and os.getuid() > 0),
        "names": options["name"].split(",") if "name" in options else [],
        "accounts": listed(given, "accounts"),
        "partitions": listed(given, "partition"),
    }
    return (
        each
        for each in matching(listing, **wanted)
        if (ids or _is_eligible(each)) and any(_was_in(each, state, start, end) for state in states or [None])
    )


def main(words: list[str]) -> int:
    given, rest = invocation.read(_SWITCHES, words)
    options = dict(given)
    if rest:
        raise InputError(f"Unknown arguments: {' '.join(rest)}")
    if "helpformat" in options:
        print(*sorted(FIELDS), sep="\n")
        return 0
    unit = options.get("units", "M" if "noconvert" in options else "").upper()[:1]
    if unit not in notation.UNITS:
        raise InputError(f"Invalid unit type '{unit}'. Possible options are '{notation.UNITS}'")
    usual = _BRIEF if "brief" in options else os.environ.get("SACCT_FORMAT") or _USUAL
    columns = _columns(listed(given, "format", "fields") or usual.split(","))
    only_steps = {text.removesuffix(".batch") for text in listed(given, "jobs") if text.endswith(".batch")}
    values = [[sacct_fields.reader(name, is_step, unit) for name, _ in columns] for is_step in (False, True)]
    lines = (
        [masked(str(value(record))) for value in values[is_step]]
        for record in _chosen(given, with_paths=any(name in ("Comment", "WorkDir") for name, _ in columns))
        for is_step in [False] * (not only_steps or record.id() not in only_steps)
        + [True] * bool(record.started_at and "allocations" not in options)
    )
    headings = [] if "noheader" in options else [[name for name, _ in columns]]
    if options.keys() & {"parsable", "parsable2"}:
        delimiter = options.get("delimiter", "|")
        for line in chain(headings, lines):
            print(delimiter.join(line) + delimiter * ("parsable2" not in options))
    else:
        widths = [width or FIELDS[name][0] for name, width in columns]
        while (some := list(islice(lines, _LINES_MEASURED))) or headings:
            _print_aligned(columns, widths, headings, some)
            headings = []
    return 0


def _print_aligned(
    columns: list[tuple[str, int | None]], widths: list[int], headings: list[list[str]], lines: list[list[str]]
) -> None:
    """It widens `widths` where it must."""
    for n, (name, width) in enumerate(columns):
        if name.startswith("JobID") and not width:  # Imitated ids are long, and one that is cut short is useless.
            widths[n] = min([widths[n], *(-len(line[n]) for line in lines if "[" not in line[n] or len(line[n]) < 40)])
    headings = [[name[: abs(width)] for name, width in zip(line, widths, strict=True)] for line in headings]
    lines = headings + [["-" * abs(width) for width in widths]] * len(headings) + lines
    fitted = [
        [text if len(text) <= most else text[: most - 1] + "+" for text in texts]
        for most, texts in zip(map(abs, widths), zip(*lines, strict=True), strict=True)
    ]
    pattern = "".join(f"%{width}s " for width in widths) + "\n"
    print("".join([pattern % line for line in zip(*fitted, strict=True)]), end="")
