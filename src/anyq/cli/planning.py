"""`anyq plan`."""

from argparse import ArgumentParser, Namespace

from anyq.cli import availability, options, text
from anyq.cli.submitting import job_from, say
from anyq.client.api import Client
from anyq.units import show_seconds


def plan_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("--native", action="store_true", help="also print what each batch pool would be given")
    options.add_job(parser)
    availability.add_set_options(parser)


def plan(arguments: Namespace) -> int:
    if availability.is_set(arguments):
        return availability.plan_set(arguments)
    spec, notes = job_from(arguments)
    answer = Client().plan(spec)
    notes = [*notes, *answer["notes"]]
    say(*notes)
    if arguments.json:
        text.print_json(answer | {"notes": notes})
        return 0
    tasks = f"{answer['tasks']:,}" + (f", at most {answer['throttle']:,} at once" if answer["throttle"] else "")
    tasks += (
        f"; they ask for {answer['shapes']} different things, and this is the first" if answer["shapes"] > 1 else ""
    )
    fields = {"format": answer["format"], "name": answer["name"], "tasks": tasks}
    fields |= text.dag_fields(answer) | text.job_fields(answer)
    text.print_fields(
        fields
        | {
            "queue": answer["queue"],
            "partition": ", ".join(each for each in answer["queues"] if each != answer["queue"]),
            "route": answer["route"],
            "group": answer["group"],
            "account": answer["account"],
            "usually takes": answer["expected_run_s"] and show_seconds(max(1, answer["expected_run_s"])),
            "output": answer["first_task"]["stdout"],
        }
    )
    if answer["edits"]:
        print("", "What the site makes of it:", *(f"  {text.clean(each)}" for each in answer["edits"]), sep="\n")
    print(*(["", *map(text.clean, answer["standing"])] if answer["standing"] else []), "", sep="\n")
    rows = [
        (
            pool["name"],
            ("in pilots" if pool["mode"] == "pilot" else "yes") if pool["fits"] else "no",
            _start(pool["start_in_s"]),
            pool["reason"],
        )
        for pool in answer["pools"]
    ]
    text.print_table(("POOL", "FITS", "STARTS", "BECAUSE"), rows)
    for pool in answer["pools"]:
        if arguments.native and pool["native_script"]:
            print(f"\nfor {pool['name']}:\n{pool['native_script']}", end="")
    return 0


def _start(in_s: float | None) -> str | None:
    return None if in_s is None else "now" if in_s < 1 else f"in about {show_seconds(in_s)}"
