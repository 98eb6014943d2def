"""`anyq login` and `lease`: getting capacity."""

import os
import subprocess
from argparse import ArgumentParser, Namespace

from anyq.cli import options, text
from anyq.client.api import Client
from anyq.errors import InputError


def login_options(parser: ArgumentParser) -> None:
    parser.add_argument("pool", metavar="POOL")


def login(arguments: Namespace) -> int:
    client = Client()
    if not arguments.pool.replace("-", "").replace("_", "").replace(".", "").isalnum() or not arguments.pool.isascii():
        raise InputError(f"there is no pool {arguments.pool!r}")
    way = client.call("GET", f"/pools/{arguments.pool}/login")
    if way["host"] != os.uname().nodename:
        raise InputError(f"the server runs on {way['host']}, and the connection must be opened there")
    if subprocess.run(way["argv"]).returncode:
        return 1
    print(f"the connection to pool {arguments.pool} is open, and its work goes on")
    return 0


def lease_options(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("create", "list", "release"))
    parser.add_argument("ids", type=options.at_least(1), nargs="*", metavar="ID", help="with release")
    options.add_json(parser)
    options.add_needs(parser, is_for_lease=True)


def lease(arguments: Namespace) -> int:
    client = Client()
    if arguments.action == "create":
        created = client.call("POST", "/leases", {**options.overrides(arguments), "key": os.urandom(12).hex()})
        (text.print_json if arguments.json else print)(created if arguments.json else created["id"])
        return 0
    if arguments.action == "release" and not arguments.ids:
        raise InputError("name the lease to release")
    found = (
        [client.call("DELETE", f"/leases/{each}") for each in arguments.ids]
        if arguments.action == "release"
        else client.call("GET", "/leases")
    )
    if arguments.json:
        text.print_json(found)
    else:
        columns = ("id", "owner", "pool", "state", "cpus", "connected_cpus", "busy_cpus")
        rows = [(*map(each.get, columns), text.moment(each["ends_at"]), each["note"]) for each in found]
        text.print_table(("ID", "OWNER", "POOL", "STATE", "CORES", "CONNECTED", "BUSY", "ENDS", "NOTE"), rows)
    return 0
