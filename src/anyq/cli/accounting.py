"""`anyq shares`, `usage` and `history`."""

import csv
import json
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from anyq.cli import options, text
from anyq.cli.text import Json
from anyq.client.api import Client
from anyq.units import show_amount, show_mib, show_seconds

_COLUMNS = ("group", "user", "pool", "day")
_AMOUNTS = ("core_hours", "memory_gib_hours", "gpu_hours")
_RESOURCES = ("cpus", "memory_mib", "gpus", "tasks")
_SHARE_COLUMNS = [
    *("kind", "group", "user", "queue", "route", "weight", "priority"),
    *(f"allocation_{name}" for name in _RESOURCES[:3]),
    *("reclaim_s", *_RESOURCES, "borrowed_cpus", "direct_cpus", "recent_cpus", "waiting_tasks"),
    *(f"limit_{name}" for name in (*_RESOURCES, "time_s", "idle_jobs")),
    "idle_jobs",
    "suspended_tasks",
    "vm_cpus",
]
NO_GROUP = "(no group)"


def _add_formats(parser: ArgumentParser) -> None:
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print JSON")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def _print_csv(heads: list[str], rows: list[Json]) -> None:
    def cell(value: object) -> object:
        """A spreadsheet would take some names for formulas."""
        if isinstance(value, float):
            return f"{value:.6f}".rstrip("0").rstrip(".")
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    csv.writer(sys.stdout, lineterminator="\n").writerows(
        [heads, *([cell(row[each]) for each in heads] for row in rows)]
    )


shares_options = _add_formats


def shares(arguments: Namespace) -> int:
    rows = Client().call("GET", "/shares")
    if arguments.json:
        text.print_json(rows)
    elif arguments.csv:
        _print_csv(_SHARE_COLUMNS, rows)
    else:
        heads = ("WHO", "ALLOCATION", "RECLAIM", "WEIGHT", "CORES", "BORROWED", "DIRECT", "MEMORY", "GPUS", "RECENT")
        has_suspended = any(each["suspended_tasks"] for each in rows)
        has_vms = any(each["vm_cpus"] for each in rows)
        text.print_table(
            (
                *heads[:7],
                *["IN VMS"] * has_vms,
                *heads[7:],
                "RUNNING",
                *["SUSPENDED"] * has_suspended,
                "WAITING",
                "LIMITS",
            ),
            [_share_row(each, has_suspended, has_vms) for each in rows],
        )
    return 0


def _amounts(row: Json, prefix: str) -> str:
    stated = {name: row.get(f"{prefix}_{name}") for name in _RESOURCES}
    words = [show_amount(name, amount) for name, amount in stated.items() if amount is not None]
    words += [f"{idle:,} idle"] if (idle := row.get(f"{prefix}_idle_jobs")) is not None else []
    return ", ".join(words + ([f"{show_seconds(time_s)} a task"] if (time_s := row.get(f"{prefix}_time_s")) else []))


def _number(value: float | None, form: str = ",") -> str | None:
    return None if value is None else format(value, form)


def _share_row(row: Json, with_suspended: bool, with_vms: bool) -> list[object]:
    indent = "  " * (row["group"] or "").count(".")
    names = {"group": indent + (row["group"] or NO_GROUP), "member": f"{indent}  user {row['user']}"}
    priority = f", priority {row['priority']}" if row["priority"] else ""
    return [
        names.get(row["kind"]) or f"{row['kind']} {row[row['kind']]}, in all",
        _amounts(row, "allocation"),
        row["reclaim_s"] and show_seconds(row["reclaim_s"]),
        row["weight"] and f"{row['weight']:g}{priority}",
        _number(row["cpus"]),
        *(
            f"{row[each]:,}" if row[each] else None
            for each in ("borrowed_cpus", "direct_cpus", *["vm_cpus"] * with_vms)
        ),
        show_mib(row["memory_mib"]) if row["memory_mib"] else None,
        row["gpus"] or None,
        _number(row["recent_cpus"], ",.1f"),
        _number(row["tasks"]),
        *[_number(row["suspended_tasks"])] * with_suspended,
        _number(row["waiting_tasks"]),
        _amounts(row, "limit"),
    ]


def _columns(given: str) -> list[str]:
    names = [each.strip().lower() for each in given.split(",")]
    if not set(names) <= set(_COLUMNS):
        raise ArgumentTypeError(f"{given!r} is not a list of {', '.join(_COLUMNS)}")
    return list(dict.fromkeys(names))


def _add_since(parser: ArgumentParser, name: str = "--since") -> None:
    parser.add_argument(
        name, type=options.past_moment, metavar="WHEN", help="as in 2026-03-01, or 7d for that long ago"
    )


def usage_options(parser: ArgumentParser) -> None:
    by = f"any of {', '.join(_COLUMNS)} (default group,user)"
    parser.add_argument("--by", type=_columns, default=["group", "user"], metavar="COLUMNS", help=by)
    _add_since(parser)
    _add_since(parser, "--until")
    _add_formats(parser)


def usage(arguments: Namespace) -> int:
    period = {"since": int(arguments.since or 0), "until": int(arguments.until or time.time() + 3600)}
    rows = Client().call("GET", "/usage", by=arguments.by, **period)
    if arguments.json:
        text.print_json(rows)
    elif arguments.csv:
        _print_csv([*arguments.by, *_AMOUNTS], rows)
    else:
        heads = [*map(str.upper, arguments.by), "CORE-HOURS", "GIB-HOURS", "GPU-HOURS"]
        text.print_table(
            heads, [[*map(row.get, arguments.by), *(_hours(row[each]) for each in _AMOUNTS)] for row in rows]
        )
    return 0


def _hours(hours: float) -> str:
    return f"{hours:,.2f}" if hours >= 0.1 else f"{max(hours, 0.0001):.4f}" if hours else "0"


def history_options(parser: ArgumentParser) -> None:
    _add_since(parser)
    parser.add_argument("--json", action="store_true", help="what it prints is JSON lines in any case")


def history(arguments: Namespace) -> int:
    client, page = Client(), {"tasks": [{"anyq_history": 1}], "next": 0}
    since = int(arguments.since or 0)
    while True:
        sys.stdout.writelines(json.dumps(each) + "\n" for each in page["tasks"])  # type: ignore[attr-defined]
        if page["next"] is None:
            return 0
        page = client.call("GET", "/history", after=page["next"], since=since)
        if page["next"] is not None:
            client.ask_ahead("GET", "/history", after=page["next"], since=since)
