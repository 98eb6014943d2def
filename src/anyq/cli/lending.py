"""`anyq agent`, `token`, `login` and `lease`: getting capacity."""

import json
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace

from anyq.agent import main as agent_main
from anyq.cli import options, text
from anyq.cli.submitting import say
from anyq.client.api import Client
from anyq.errors import InputError


def token_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="where to write it, as in lab.pyz")
    parser.add_argument("--pool", metavar="NAME", help="a pool of kind agents (default: the only one)")


def token(arguments: Namespace) -> int:
    from anyq.server import bundle

    invitation = Client().call("POST", "/invitations", {"pool": arguments.pool})
    descriptor, partial = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(arguments.file)))
    with open(descriptor, "wb") as file:
        file.write(bundle.packed(json.dumps(invitation)))
    os.replace(partial, arguments.file)
    print(f"wrote {arguments.file}; copy it to a machine, and run `python3 {os.path.basename(arguments.file)}` there")
    say("keep it private: whoever has it can take this pool's tasks")
    if invitation["addresses"][0][0].startswith(("127.", "::1")):
        say("the server listens only on this machine's loopback; set server.listen in anyq.toml for others to reach it")
    return 0


def agent_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="from `anyq token`; not needed beside the server")
    parser.add_argument("--pool", metavar="NAME", help="without FILE: a pool of kind agents (default: the only one)")
    agent_main.add_options(parser)


def agent(arguments: Namespace) -> int:
    if arguments.file is None:
        return agent_main.by_hand(Client().call("POST", "/invitations", {"pool": arguments.pool}), vars(arguments))
    os.stat(arguments.file)
    stated = {name: getattr(arguments, name) for name in ("cpus", "memory_mib", "hours", "name", "folder")}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in stated.items() if value is not None]
    return os.execv(sys.executable, [sys.executable, "-I", "-S", os.path.abspath(arguments.file), *words])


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
        columns = ("id", "pool", "state", "cpus", "connected_cpus", "busy_cpus")
        rows = [(*map(each.get, columns), text.moment(each["ends_at"]), each["note"]) for each in found]
        text.print_table(("ID", "POOL", "STATE", "CORES", "CONNECTED", "BUSY", "ENDS", "NOTE"), rows)
    return 0
