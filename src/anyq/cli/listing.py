"""`anyq jobs`, `show`, `why`, `pools` and `nodes`."""

import gc
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from anyq import hostlist
from anyq.cli import file_notes, options, text
from anyq.cli.submitting import say
from anyq.cli.text import Json
from anyq.client.api import FINAL_STATES, Client
from anyq.units import show_mib, show_seconds

SHOWN_FINISHED = 20
SHOWN_JOBS = 1000
SHOWN_ATTEMPTS = 20
UNFINISHED_STATES = ("queued", "held", "running", "suspended")
_SHOWN_ATTRIBUTES = ["Features", "GPUTypes"]
_LINE = ("id", "name", "owner", "state", "tasks", "counts", "submitted_at", "started_at", "ended_at")  # As /job-lines.


def jobs_options(parser: ArgumentParser) -> None:
    parser.add_argument("-a", "--all", action="store_true", help="every job, not just the newest")
    parser.add_argument("--all-users", action="store_true", help="also other users' jobs that you oversee")
    parser.add_argument("--search", metavar="TEXT", help="only those with this in their name, owner or group")
    parser.add_argument("--state", action="append", choices=(*UNFINISHED_STATES, *FINAL_STATES), help="only these")
    options.add_json(parser)


def jobs(arguments: Namespace) -> int:
    gc.disable()  # It would go through a long listing again and again.
    client, query = Client(), {"of_others": arguments.all_users, "search": arguments.search}
    if arguments.json:
        text.print_json(list(client.pages("/jobs", states=arguments.state, order="oldest", **query)))
    elif arguments.all:
        _print_jobs(client.pages("/job-lines", states=arguments.state, limit=None, **query), arguments.all_users)
    else:
        wanted = [(list(UNFINISHED_STATES), SHOWN_JOBS), (list(FINAL_STATES), SHOWN_FINISHED)]
        if arguments.state or arguments.search:
            wanted = [(arguments.state, SHOWN_JOBS)]
        pages = [client.call("GET", "/jobs", states=states, limit=limit, **query) for states, limit in wanted]
        by_id = {job["id"]: job | {"name": job["name"][:40]} for page in pages for job in page["items"]}
        _print_jobs(map(itemgetter(*_LINE), by_id.values()), arguments.all_users)
        if any(page["next"] for page in pages):
            say("--all lists older jobs too")
    return 0


def _print_jobs(lines: Iterable[Sequence[Any]], with_owners: bool) -> None:
    """By columns, since a loop over 100,000 rows would take longer than all the rest."""
    ordered = sorted(lines, key=itemgetter(0))
    ids, names, owners, states, sizes, counts, submitted, started, ended = (
        list(map(itemgetter(place), ordered)) for place in range(len(_LINE))
    )
    all_alike = cache(lambda state, size: text.tally({state: size}))
    alike = map(all_alike, states, sizes)
    columns: dict[str, Iterable[object]] = {
        "ID": map(str, ids),
        **({"OWNER": owners} if with_owners else {}),
        "NAME": names,
        "STATE": states,
        "TASKS": [text.tally(mixed) if mixed else plain for mixed, plain in zip(counts, alike, strict=True)],
        "SUBMITTED": map(cache(text.moment), submitted),
        "TIME": [text.duration(start, end) if start else "-" for start, end in zip(started, ended, strict=True)],
    }
    text.print_columns(columns.items())


def show_options(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=options.target, metavar="ID")
    parser.add_argument("-a", "--all", action="store_true", help=f"every attempt, not just the first {SHOWN_ATTEMPTS}")
    parser.add_argument("--failed", action="store_true", help="only the attempts with which tasks failed")
    options.add_json(parser)


def show(arguments: Namespace) -> int:
    job, task = arguments.id
    client, query = Client(), {"task": task, "result": "failed" if arguments.failed else None}
    view = client.call("GET", f"/jobs/{job}", limit=SHOWN_ATTEMPTS, **query)
    if (cursor := view.pop("next_attempts")) and (arguments.all or arguments.json):
        view["attempts"] += client.pages(f"/jobs/{job}/attempts", cursor=cursor, **query)
    if arguments.json:
        text.print_json(view)
        return 0
    attempts = view["attempts"]
    last = attempts[-1] if attempts and (task is not None or view["tasks"] == 1) else {}
    text.print_fields(
        {
            "job" if task is None else "task": options.label(job, task),
            "name": view["name"],
            "state": view["state"] + (f": {view['note']}" if view["note"] else ""),
            "tasks": text.tally(view["counts"]) if task is None and view["is_array"] else None,
            **text.dag_fields(view),
            **text.job_fields(view),
            "after": ", ".join(f"{each['job']} ({each['until']})" for each in view["after"]),
            **{name: view[name] for name in ("owner", "group", "queue", "route", "priority", "retries", "throttle")},
            "carries": ", ".join(view["credentials"]),
            "gives way": " and ".join(name for name in ("nice", "preemptible") if view[name]),
            **{name: text.moment(view[f"{name}_at"]) for name in ("submitted", "started", "ended")},
            "output": last.get("stdout"),
            "errors": last.get("stderr") if last.get("stderr") != last.get("stdout") else None,
        }
    )
    if attempts:
        print()
        rows = [_attempt_row(each) for each in attempts]
        heads = ("ATTEMPT", "POOL", "NODE", "NATIVE ID", "STATUS", "TIME", "CPU", "PEAK", "REASON")
        text.print_table(("TASK", *["DAG NODE"] * bool(view["dag"]), *heads), rows)
    if notes := file_notes.lines(client, view, task, arguments.all):
        print("", *notes, sep="\n")
    if cursor and not arguments.all:
        say("there are more attempts; --all lists them, and --failed the failures")
    return 0


def _attempt_row(attempt: Json) -> list[object]:
    cells = attempt | {
        "node": hostlist.compress(attempt["nodes"]) or None,
        "time": text.duration(attempt["started_at"], attempt["ended_at"]),
    }
    cpu_s, peak_mib = attempt["cpu_s"], attempt["peak_memory_mib"]
    cells["cpu"] = None if cpu_s is None else f"{cpu_s:.2f}s" if cpu_s < 10 else show_seconds(cpu_s)
    cells["peak"] = None if peak_mib is None else show_mib(max(1, round(peak_mib)))
    columns = ("state", "pool", "node", "native_id", "exit_code", "time", "cpu", "peak", "reason")
    return [cells[each] for each in ("task", *["dag_node"] * bool(attempt["dag_node"]), *columns)]


def why_options(parser: ArgumentParser) -> None:
    parser.add_argument("id", type=options.target, metavar="ID")
    options.add_json(parser)


def why(arguments: Namespace) -> int:
    job, task = arguments.id
    view = Client().call("GET", f"/jobs/{job}/why", task=task)
    if arguments.json:
        text.print_json(view)
    else:
        print("\n".join(explanation(view, task)))
    return 0


def explanation(view: Json, task: int | None = None) -> list[str]:
    counts = f" ({text.tally(view['counts'])})" if sum(view["counts"].values()) > 1 else ""
    state = "has failed" if view["state"] == "failed" else f"is {view['state']}"
    lines = [
        f"{'Job' if task is None else 'Task'} {options.label(view['id'], task)} {state}{counts}.",
        *view["reasons"],
    ]
    lines += [f"  {pool['name']}: {'fits; ' if pool['fits'] else ''}{pool['reason']}" for pool in view["pools"]]
    return [text.clean(line) for line in lines]


pools_options = options.add_json


def pools(arguments: Namespace) -> int:
    found = Client().call("GET", "/pools")
    if arguments.json:
        text.print_json(found)
    else:
        print_pools(found)
    return 0


def print_pools(found: list[Json]) -> None:
    columns = ("name", "kind", "state", "nodes", "cpus", "free_cpus", "gpus", "running", "pending", "reason")
    heads: tuple[str, ...] = ("POOL", "KIND", "STATE", "NODES", "CORES", "FREE", "GPUS", "RUNNING", "PENDING", "NOTE")
    text.print_table(heads, [[pool[column] for column in columns] for pool in found])
    used = [pool for pool in found if pool.get("pilots", {}).get("core_hours") or pool.get("budget_core_hours")]
    if used:
        print()
        heads = ("POOL", "CORE-HOURS", "BUDGET", "IN PILOTS", "OF THAT IDLE", "PILOTS")
        text.print_table(heads, [_usage_row(pool) for pool in used])
    if clouds := [pool for pool in found if "cloud" in pool]:
        print()
        text.print_table(("POOL", "VMS", "AT MOST", "NOT ANYQ'S", "SPENT", "BUDGET"), list(map(_cloud_row, clouds)))
    if lossy := [pool for pool in found if pool["drained_core_hours"] or pool["preemptions"]]:
        print()
        rows = [
            (
                each["name"],
                f"{each['drained_core_hours']:,.3f}",
                each["preemptions"],
                f"{each['preempted_core_hours']:,.3f}",
            )
            for each in lossy
        ]
        text.print_table(("POOL", "CORE-HOURS IDLE IN DRAINS", "EVICTIONS", "CORE-HOURS EVICTED"), rows)


def _cloud_row(pool: Json) -> list[object]:
    cloud = pool["cloud"]
    counts = (cloud[name] for name in ("instances", "max_instances", "foreign_instances"))
    return [pool["name"], *counts, *(None if cloud[n] is None else f"{cloud[n]:,.2f}" for n in ("spent", "budget"))]


def _usage_row(pool: Json) -> list[object]:
    pilots = pool["pilots"]
    hours = (pool["used_core_hours"], pool["budget_core_hours"], pilots["core_hours"], pilots["idle_core_hours"])
    counts = {"running": pilots["running"], "pending": pilots["pending"], **pilots["ended"]}
    return [
        pool["name"],
        *(None if each is None else f"{each:,.2f}" for each in hours),
        text.tally({name: n for name, n in counts.items() if n}),
    ]


def nodes_options(parser: ArgumentParser) -> None:
    parser.add_argument("--pool", metavar="NAME", help="only this pool's")
    parser.add_argument("-l", "--long", action="store_true", help="print each class's ClassAd")
    options.add_json(parser)


def nodes(arguments: Namespace) -> int:
    attributes = None if arguments.json or arguments.long else _SHOWN_ATTRIBUTES
    found = Client().call("GET", "/nodes", pool=arguments.pool, attributes=attributes)
    if arguments.json:
        text.print_json(found)
    elif arguments.long:
        for kind in found:
            ad = sorted(kind["attributes"].items(), key=lambda pair: pair[0].lower())
            print("\n".join([*(text.clean(f"{name} = {value}") for name, value in ad), ""]))
    else:
        heads = ("POOL", "CLASS", "NODES", "UP", "CORES", "MEMORY", "GPUS", "MAX TIME", "FREE CORES", "ALSO")
        text.print_table(heads, [_node_row(kind) for kind in found])
    return 0


def _node_row(kind: Json) -> list[object]:
    extras = [f"{name}={count}" for name, count in kind["resources"].items()]
    extras += [f"{name}: {','.join(kind[name])}" for name in ("quarantined", "drained") if kind[name]]
    extras += [kind["attributes"].get(name, "").strip('"') for name in _SHOWN_ATTRIBUTES]
    extras += [f"enforces {', '.join(kind['enforced'])}"] if kind["enforced"] else []
    extras += [f"busy: {kind['host_busy']}"] if kind["host_busy"] else []
    return [
        *(kind[column] for column in ("pool", "class", "count", "up", "cpus")),
        kind["memory_mib"] and show_mib(kind["memory_mib"]),
        kind["gpus"],
        kind["max_time_s"] and show_seconds(kind["max_time_s"]),
        kind["free_cpus"],
        "; ".join(filter(None, extras)),
    ]
