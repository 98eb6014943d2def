"""`anyq availability`, and what `anyq plan` does for a set of jobs."""

import os
import time
from argparse import ArgumentParser, Namespace

from anyq.cli import options, text
from anyq.cli.submitting import job_from, say
from anyq.cli.text import Json
from anyq.client.api import Client
from anyq.units import counted, show_amount, show_mib, show_seconds


def availability_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("--release", type=options.at_least(1), metavar="HOLD", help="only give up this hold")


def availability(arguments: Namespace) -> int:
    client = Client()
    if arguments.release:
        client.call("DELETE", f"/holds/{arguments.release}")
        return 0
    view = client.call("GET", "/availability")
    if arguments.json:
        text.print_json(view)
        return 0
    heads = ("POOL", "CLASS", "UP", "EACH HAS", "LARGEST JOB", "FREE NOW", "EXPECTED IN 1 H", "CERTAIN IN 1 H")
    text.print_table(heads, [_class_row(pool, each) for pool in view["pools"] for each in pool["classes"]])
    say(*(f"pool {pool['name']}: {pool['problem']}" for pool in view["pools"] if pool["problem"]))
    if limits := [_limit_row(each) for each in view["limits"] if each["most"] or each["max_time_s"]]:
        print()
        text.print_table(("LIMIT OF", "SHARED", "MOST", "LEFT"), limits)
    if holds := client.call("GET", "/holds"):
        print()
        text.print_table(("HOLD", "BY", "FOR", "CORES", "REDEEMED", "EXPIRES IN"), list(map(_hold_row, holds)))
    return 0


def _class_row(pool: Json, kind: Json) -> tuple[object, ...]:
    in_an_hour = [each for each in kind["later"] if each["in_s"] <= 3600]
    free = [kind["free"], *(in_an_hour[-1][each] if in_an_hour else kind["free"] for each in ("expected", "certain"))]
    capacity = kind["capacity"]
    has = [counted(capacity["cpus"], "core"), show_mib(capacity.get("memory_mib", 0))]
    has += [counted(capacity["gpus"], "GPU")] if capacity.get("gpus") else []
    largest = [counted(kind["max_nodes"], "node"), *([show_seconds(kind["max_time_s"])] if kind["max_time_s"] else [])]
    return (
        pool["name"],
        kind["name"],
        f"{kind['up']:,}/{kind['count']:,}" + f", {kind['leased']:,} leased out" * bool(kind["leased"]),
        ", ".join(has),
        ", ".join(largest),
        *(f"{counted(each['cpus'], 'core')}, {each['nodes']:,} empty" for each in free),
    )


def _limit_row(limit: Json) -> tuple[object, ...]:
    most, left = ([show_amount(*each) for each in limit[name].items()] for name in ("most", "left"))
    most += [f"{show_seconds(limit['max_time_s'])} a task"] if limit["max_time_s"] else []
    return f"{limit['kind']} {limit['name']}", "yes" if limit["is_shared"] else "no", ", ".join(most), ", ".join(left)


def _hold_row(hold: Json) -> tuple[object, ...]:
    redeemed, left_s = f"{hold['redeemed']:,}/{hold['tasks']:,}", max(0, hold["expires_at"] - time.time())
    return hold["id"], hold["holder"], ", ".join(hold["users"]), hold["cpus"], redeemed, show_seconds(left_s)


def add_set_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("could a set of jobs all start now? (exit 1 if not)").add_argument
    add("--copies", type=options.at_least(1), metavar="N", help="this many of each job, for each user")
    add("--for", dest="users", action="append", metavar="USER", help="whose they are; repeat it, or use commas")
    add("--with", dest="others", action="append", metavar="FILE", help="another job file, with the same options")
    add("--hold-for", type=options.duration, metavar="TIME", help="keep the room, and print the id for --redeem")


def is_set(arguments: Namespace) -> bool:
    return bool(arguments.copies or arguments.users or arguments.others or arguments.hold_for)


def plan_set(arguments: Namespace) -> int:
    others = [Namespace(**vars(arguments) | {"file": [path], "after_dashes": []}) for path in arguments.others or ()]
    jobs = []
    for spec, notes in map(job_from, [arguments, *others]):
        say(*notes)
        jobs.append({"job": spec | {"environment": {}}, "copies": arguments.copies or 1})
    users = [name.strip() for names in arguments.users or () for name in names.split(",") if name.strip()]
    asks = [job | {"user": user} for user in users for job in jobs] or jobs
    if arguments.hold_for:
        wishes = {"jobs": asks, "for_s": arguments.hold_for, "key": arguments.key or os.urandom(12).hex()}
        hold = Client().call("POST", "/holds", wishes)
        text.print_json(hold if arguments.json else hold["id"])
        held = f"{counted(hold['cpus'], 'core')} on {counted(hold['nodes'], 'node')}"
        say(f"holding {held} until {text.moment(hold['expires_at'])}; submit with --redeem {hold['id']}")
        return 0
    answer = Client().call("POST", "/plan-sets", {"jobs": asks})
    if arguments.json:
        text.print_json(answer)
    else:
        word = "Yes" if answer["all_start_now"] else "No"
        print(f"{word}: {answer['start_now']:,} of {counted(answer['tasks'], 'task')} can start now.\n")
        heads = ("JOB", "USER", "GROUP", "START NOW", "WHERE", "NEXT", "BECAUSE")
        text.print_table(heads, list(map(_verdict_row, answer["jobs"])))
    return int(not answer["all_start_now"])


def _verdict_row(job: Json) -> tuple[object, ...]:
    where = ", ".join(f"{count:,} in {pool}" for pool, count in job["pools"].items())
    later = job["next_start_in_s"] and f"in about {show_seconds(job['next_start_in_s'])}"
    return job["name"], job["user"], job["group"], f"{job['start_now']:,}/{job['tasks']:,}", where, later, job["reason"]
