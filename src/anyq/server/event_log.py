"""The text of HTCondor's job event logs, and of DAGMan's rescue files."""

import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from anyq.agent import recipe as recipes
from anyq.core import ranges
from anyq.core.graph import has_passed
from anyq.core.model import Job, TaskState
from anyq.server.chronicle import Entry
from anyq.server.recipes import Cookbook, alias

_CODES = {"submitted": 0, "executing": 1, "evicted": 4, "terminated": 5, "aborted": 9}
_CODES |= {"suspended": 10, "unsuspended": 11, "held": 12, "released": 13}
_SIGKILL = 9


def events(book: Cookbook, entry: Entry) -> Iterator[tuple[str, str]]:
    """Each event's file and text."""
    if entry.kind in ("began", "ended"):
        if path := book.spec["graph"].get("log"):
            yield from ((path, _event(each, (alias(book.serial), 0))) for each in _of_the_dag(entry))
        return
    for position in (each for span in ranges.spans(entry.positions) for each in range(*span)):
        part = book.part_at(position)
        if "log" not in book.spec["parts"][part]["command"]:
            continue
        recipe, task = book.recipe(part), book.task(part, position, 0)
        path = recipes.stream_path(recipes.command_of(recipe, task), "log", recipes.fields(recipe, task, "", "", ""))
        node = book.layout.nodes[book.layout.node_at[position]]["name"] if "graph" in book.spec else None
        yield (
            path,
            _event(entry, book.cluster_and_process(position), node),
        )


def _of_the_dag(entry: Entry) -> list[Entry]:
    if entry.kind == "began":
        return [replace(entry, kind="submitted"), replace(entry, kind="executing", text=os.uname().nodename)]
    if entry.text == TaskState.CANCELLED:
        return [replace(entry, kind="aborted", text="")]
    return [replace(entry, kind="terminated", text="", exit_code=int(entry.text != TaskState.DONE))]


def _event(entry: Entry, number: tuple[int, int], node: str | None = None) -> str:
    at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.at))
    at += f".{int(entry.at % 1 * 1000):03}" if entry.is_repeat else ""
    body = _body(entry) + (f"    DAG Node: {node}\n" if node and entry.kind == "submitted" else "")
    return f"{_CODES[entry.kind]:03} ({number[0]:03}.{number[1]:03}.000) {at} {body}...\n"


def _body(entry: Entry) -> str:
    text = " ".join(entry.text.split())[:1000]  # A line of its own could end the event.
    match entry.kind:
        case "submitted":
            return f"Job submitted from host: <{os.uname().nodename}>\n"
        case "executing":
            return f"Job executing on host: <{text}>\n"
        case "evicted":
            return f"Job was evicted.\n\t(0) CPU times\n{_usage(entry, 'Run')}{_bytes('Run')}"
        case "terminated":
            figures = _usage(entry, "Run") + _usage(entry, "Total") + _bytes("Run") + _bytes("Total")
            return f"Job terminated.\n{_termination(entry)}{figures}"
        case "aborted":
            return f"Job was aborted.\n\t{text or 'it was cancelled'}\n"
        case "held":
            return f"Job was held.\n\t{text or 'somebody asked for that'}\n\tCode {0 if text else 1} Subcode 0\n"
        case "released":
            return "Job was released.\n\tsomebody asked for that\n"
        case "suspended":
            return "Job was suspended.\n\tNumber of processes actually suspended: 1\n"
    return "Job was unsuspended.\n"


def _termination(entry: Entry) -> str:
    """A task that anyq has failed must not read as a success, whatever its own status."""
    if entry.signal or entry.exit_code is None or (entry.text and not entry.exit_code):
        return f"\t(0) Abnormal termination (signal {entry.signal or _SIGKILL})\n\t(0) No core file\n"
    return f"\t(1) Normal termination (return value {entry.exit_code})\n"


def _usage(entry: Entry, scope: str) -> str:
    days, seconds = divmod(round(entry.cpu_s or 0), 86400)
    used, none = f"{days} {time.strftime('%H:%M:%S', time.gmtime(seconds))}", "0 00:00:00"
    return f"\t\tUsr {used}, Sys {none}  -  {scope} Remote Usage\n\t\tUsr {none}, Sys {none}  -  {scope} Local Usage\n"


def _bytes(scope: str) -> str:
    return f"\t0  -  {scope} Bytes Sent By Job\n\t0  -  {scope} Bytes Received By Job\n"


def rescue_text(book: Cookbook, job: Job, at: float) -> str:
    assert job.flow
    nodes, final = book.layout.nodes, book.layout.final
    done = [node["name"] for number, node in enumerate(nodes) if number != final and has_passed(job.flow, node)]
    return "".join(
        [
            f"# Rescue DAG file, written by anyq at {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(at))}",
            f" for job {job.id}.\n# Of its {len(nodes)} nodes, these {len(done)} need not run again.\n\n",
            *(f"DONE {name}\n" for name in done),
        ]
    )
