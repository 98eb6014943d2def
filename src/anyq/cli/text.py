"""Reports as text."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from anyq.printable import escaped
from anyq.units import counted, show_mib, show_seconds

Json = dict[str, Any]


def clean(value: object) -> str:
    return "-" if value is None or value == "" else escaped(str(value))


def print_json(content: object) -> None:
    """What is long is not indented, which would take ten times as long."""
    parts = content.values() if isinstance(content, dict) else [content]
    print(json.dumps(content, indent=None if any(isinstance(each, list) and len(each) > 1000 for each in parts) else 2))


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_columns(zip(heads, zip(*rows, strict=True) if rows else [()] * len(heads), strict=True))


def print_columns(columns: Iterable[tuple[str, Iterable[object]]]) -> None:
    """Each with its head."""
    padded = [_padded(head, list(values)) for head, values in columns]
    print("\n".join(map(str.rstrip, map("  ".join, zip(*padded, strict=True)))))


def _padded(head: str, values: list[Any]) -> Iterable[str]:
    """A long column is mostly plain text, which is then not looked at cell by cell."""
    is_plain = set(map(type, values)) == {str} and all(values) and "".join(values).isprintable()
    cells = [head, *(values if is_plain else map(clean, values))]
    return map(str.ljust, cells, repeat(max(map(len, cells))))


def print_fields(fields: Json) -> None:
    width = max(map(len, fields))
    print("\n".join(f"{name:{width}}  {clean(value)}" for name, value in fields.items() if value))


def moment(at: float | None) -> str | None:
    return None if at is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def duration(started_at: float | None, ended_at: float | None) -> str | None:
    return show_seconds(max(0, (ended_at or time.time()) - started_at)) if started_at else None


def tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def needs(request: Json) -> str:
    words = [counted(request["cpus"], "core")]
    words += [f"{show_mib(request[f'{name}_mib'])} of {name}" for name in ("memory", "disk") if request[f"{name}_mib"]]
    words += [counted(request["gpus"], f"{request.get('gpu_type', '')} GPU".strip())] if request["gpus"] else []
    words += [f"{count} {name}" for name, count in request.get("resources", {}).items()]
    words += [counted(request[name], name[:-1]) for name in ("ranks", "nodes") if request.get(name, 1) > 1]
    words += [f"the whole {name}" for name in ("node", "memory") if request.get(f"whole_{name}")]
    words += [f"at most {show_seconds(request['time_s'])}"] if request["time_s"] else []
    words += [f"at most {show_seconds(request['cpu_time_s'])} of CPU time"] if "cpu_time_s" in request else []
    return ", ".join(words)


def dag_fields(view: Json) -> Json:
    dag = view["dag"]
    if dag is None:
        return {}
    if dag["node"] is None:
        return {"DAG nodes": tally(dag["counts"]) or f"{dag['nodes']:,}"}
    return {"DAG node": dag["node"], "parents": ", ".join(dag["parents"])}


def job_fields(view: Json) -> Json:
    """What `plan` and `show` have in common."""
    import shlex

    task = view["first_task"]
    return {
        "needs": needs(view["request"]),
        "requires": view["requirements"],
        "rank": view["rank"],
        "attributes": "; ".join(f"{name} = {text}" for name, text in view["attributes"].items()),
        "container": view.get("container"),
        "command": shlex.join(task["argv"])
        if task["argv"][0]
        else f"(the image's own) {shlex.join(task['argv'][1:])}".strip(),
        "folder": task["cwd"],
    }
