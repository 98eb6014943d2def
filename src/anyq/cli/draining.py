"""`anyq drain`."""

from argparse import ArgumentParser, Namespace

from anyq import hostlist
from anyq.cli import options, text
from anyq.cli.submitting import say
from anyq.client.api import Client
from anyq.errors import InputError
from anyq.units import counted


def drain_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("nodes", nargs="*", metavar="NODE", help="a name, or several as in node[01-16]")
    add("--pool", metavar="NAME", help="only in this pool")
    add("--at", type=options.future_moment, metavar="WHEN", help="be empty by then, as in '2027-03-01 08:00' or 2h")
    add("--for", dest="for_s", type=options.duration, metavar="TIME", help="take jobs again after that long")
    add("--evict", action="store_true", help="also requeue the tasks that are running on agents")
    add("--reason", default="", metavar="TEXT")
    add("--undo", action="store_true", help="let the nodes take jobs again, and drop their windows")
    options.add_json(parser)


def drain(arguments: Namespace) -> int:
    has_terms = arguments.at or arguments.for_s or arguments.evict or arguments.reason
    if not arguments.nodes and (has_terms or arguments.undo):
        raise InputError("name the nodes, as in `anyq drain node7`")
    if arguments.undo and has_terms:
        raise InputError("--undo takes only nodes and --pool")
    nodes = expanded(arguments.nodes)
    wish = {"nodes": nodes, "pool": arguments.pool, "begins_at": arguments.at, "for_s": arguments.for_s}
    wish |= {"evicts": arguments.evict, "reason": arguments.reason, "undo": arguments.undo}
    found = Client().call("POST", "/drains", wish) if nodes else Client().call("GET", "/drains")
    if arguments.json:
        text.print_json(found)
    elif arguments.undo:
        _print_undone(nodes, {each["node"] for each in found}, arguments.pool)
    else:
        rows = [
            (
                each["node"],
                each["pool"],
                each["state"],
                each["running"],
                text.moment(each["begins_at"]),
                text.moment(each["ends_at"]),
                each["reason"],
            )
            for each in found
            if arguments.pool in (None, each["pool"])
        ]
        text.print_table(("NODE", "POOL", "STATE", "RUNNING", "FROM", "UNTIL", "REASON"), rows)
    if arguments.evict and (staying := sum(each["forwarded"] for each in found)):
        say(f"only a batch pool can evict its own jobs, so {counted(staying, 'forwarded task')} will run on")
    return 0


def expanded(nodes: list[str]) -> list[str]:
    try:
        return [name for each in nodes for name in hostlist.expand(each)]
    except ValueError as error:
        raise InputError(str(error)) from error


def _print_undone(named: list[str], undone: set[str], pool: str | None) -> None:
    if undone:
        print(f"{counted(len(undone), 'node')} may take jobs again")
    known = undone | {each.partition(".")[0] for each in undone}
    if others := [each for each in dict.fromkeys(named) if each not in known]:
        subject = f"{others[0]} was" if len(others) == 1 else f"{len(others):,} of the nodes were"
        print(f"{subject} not drained" + (f" in pool {pool}" if pool else ""))
