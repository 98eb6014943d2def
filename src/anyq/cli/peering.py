"""`anyq peer`."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from anyq.cli import options, text
from anyq.cli.draining import expanded
from anyq.cli.submitting import say
from anyq.cli.text import Json
from anyq.cli.tokens import write_secret
from anyq.client.api import Client
from anyq.errors import InputError
from anyq.units import counted

_FORMS = {
    "list": ("list", range(1)),
    "invite": ("invite PEER FILE", range(2, 3)),
    "lease": ("lease PEER NODE... --for TIME [--pool NAME]", range(2, 2**31)),
    "recall": ("recall NODE... [--pool NAME]", range(1, 2**31)),
}


def peer_options(parser: ArgumentParser) -> None:
    parser.usage = "\n       ".join(f"anyq peer {form}" for form, _ in _FORMS.values())
    add = parser.add_argument
    add("action", choices=tuple(_FORMS), nargs="?", default="list")
    add("words", nargs="*", metavar="PEER|FILE|NODE", help="a NODE may be several, as in node[01-16]")
    add("--for", dest="for_s", type=options.duration, metavar="TIME", help="how long the lease lasts, from now")
    add("--pool", metavar="NAME", help="only the nodes of this pool")
    options.add_json(parser)


def peer(arguments: Namespace) -> int:
    action, words = arguments.action, arguments.words
    form, counts = _FORMS[action]
    if (
        len(words) not in counts
        or bool(arguments.for_s) != ("--for" in form)
        or (arguments.pool and "--pool" not in form)
    ):
        raise InputError(f"write `anyq peer {form}`")
    if action == "invite":
        _invite(*words)
        return 0
    if action == "list":
        found = Client().call("GET", "/peers")
    elif action == "lease":
        wish = {"peer": words[0], "nodes": expanded(words[1:]), "for_s": arguments.for_s, "pool": arguments.pool}
        found = Client().call("POST", "/peers/leases", wish)
    else:
        found = _recall(expanded(words), arguments.pool)
    if arguments.json:
        text.print_json(found)
    elif action == "recall":
        print(f"took back {counted(len(found), 'node')}")
    else:
        _print(found if action == "list" else {"pools": [], "peers": [], "leases": found})
    return 0


def _recall(nodes: list[str], pool: str | None) -> list[text.Json]:
    """The leases that have ended. If the answer was lost, a repeat is refused because there are none left."""
    client = Client()
    before = client.call("GET", "/peers")["leases"]
    try:
        ended: list[text.Json] = client.call("POST", "/peers/recalls", {"nodes": nodes, "pool": pool})
    except InputError:
        if not client.has_lost_an_answer:
            raise
        left = {(lease["pool"], lease["node"]) for lease in client.call("GET", "/peers")["leases"]}
        ended = [lease for lease in before if (lease["pool"], lease["node"]) not in left]
        if not ended:
            raise
    return ended


def _invite(name: str, path: str) -> None:
    invitation = Client().call("POST", "/peers/invitations", {"peer": name})
    write_secret(path, json.dumps(invitation).encode() + b"\n", invitation["addresses"][0][0])
    print(f"wrote {path}; copy it to {name}'s server, and add to its anyq.toml:\n")
    print(f'[pools.NAME]\nkind = "anyq"\ninvitation = "/path/to/{os.path.basename(path)}"')
    say(f"keep it private: whoever has it can run jobs as the users of [peers.{name}]")


def _print(found: Json) -> None:
    pools = [
        (
            *(each[key] for key in ("name", "depth", "cpus", "free_cpus")),
            None if each["load"] is None else f"{each['load']:.0%}",
            each["queued_tasks"],
            ",".join(each["queues"]),
            each["problem"],
        )
        for each in found["pools"]
    ]
    peers = [(each["name"], each["jobs"], text.moment(each["seen_at"]), each["problem"]) for each in found["peers"]]
    leases = [(each["node"], each["pool"], each["peer"], text.moment(each["ends_at"])) for each in found["leases"]]
    tables: dict[tuple[str, ...], Sequence[Sequence[object]]] = {
        ("POOL", "DEPTH", "CORES", "FREE", "LOAD", "QUEUED", "QUEUES", "PROBLEM"): pools,
        ("PEER", "JOBS", "LAST HEARD", "PROBLEM"): peers,
        ("NODE", "POOL", "LEASED TO", "UNTIL"): leases,
    }
    for number, heads in enumerate(each for each, rows in tables.items() if rows):
        print(end="\n" * bool(number))
        text.print_table(heads, tables[heads])
    if not any(tables.values()):
        say('there is no pool of kind "anyq", and no table [peers.NAME]')
