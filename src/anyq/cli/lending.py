"""`anyq login` and `lease`: getting capacity."""

import os
import subprocess
from argparse import ArgumentParser, Namespace

from anyq.cli import options, text
from anyq.cli.text import Json
from anyq.client import interrupts
from anyq.client.api import Client
from anyq.errors import InputError

MAX_FILE_BYTES = 2**20
_OF_VMS = ("flavour", "image", "on_end")
_CALLS = {"list": ("GET", ""), "renew": ("POST", "/renew"), "release": ("DELETE", "")}
_ALWAYS = ["ID", "OWNER", "POOL", "KIND", "STATE", "CORES", "ENDS", "NOTE"]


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
    parser.add_argument("action", choices=("create", "list", "renew", "release"))
    parser.add_argument(
        "ids", type=options.at_least(1), nargs="*", metavar="ID", help="which to list, renew or release"
    )
    options.add_json(parser)
    options.add_needs(parser, is_for_lease=True)
    add = parser.add_argument_group("for a VM in a cloud pool").add_argument
    add("--flavour", "--flavor", metavar="NAME", help="default: the cheapest that has --cpus, --memory and --gpus")
    add("--image", metavar="NAME", help="default: the pool's")
    add("--ssh-key", metavar="FILE", help="a public key, or several, that may log in")
    add("--user-data", metavar="FILE", help="a script or cloud-config for its first boot")
    add(
        "--on-end",
        choices=("save", "stop", "destroy"),
        help="when it must make way (default: save its memory and disk)",
    )
    add("--name")


def lease(arguments: Namespace) -> int:
    client, action, stated = Client(), arguments.action, _wishes(arguments)
    if action == "create":
        if arguments.ids:
            raise InputError("create takes no id; give sizes with options, as in --cpus 4")
        announce = text.print_json if arguments.json else _print_id
        interrupts.create(client, "/leases", stated | {"key": os.urandom(12).hex()}, announce)
        return 0
    if stated:
        raise InputError(f"{action} takes only ids and --json")
    if action != "list" and not arguments.ids:
        raise InputError(f"name the lease to {action}")
    method, suffix = _CALLS[action]
    found = [client.call(method, f"/leases/{each}{suffix}") for each in arguments.ids] or client.call("GET", "/leases")
    (text.print_json if arguments.json else _print_leases)(found)
    return 0


def _print_id(lease: Json) -> None:
    print(lease["id"])


def _wishes(arguments: Namespace) -> Json:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    files: Json = {name: _text_of(name, given[name]) for name in ("ssh_key", "user_data") if name in given}
    return {**options.overrides(arguments), **{name: given[name] for name in _OF_VMS if name in given}, **files}


def _text_of(option: str, path: str) -> str:
    """A guest takes a byte-order mark or carriage returns for part of a script, so they go."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) <= MAX_FILE_BYTES:
            return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace(
                "\r\n", "\n"
            )
        problem = "it is too large"
    except OSError as error:
        problem = error.strerror or str(error)
    except UnicodeError:
        problem = "it is not text"
    raise InputError(f"--{option.replace('_', '-')} {path}: {problem}")


def _print_leases(found: list[Json]) -> None:
    """Columns that no lease has anything in are left out."""
    rows = [
        {
            **{
                name.upper(): each[name]
                for name in ("id", "name", "owner", "group", "pool", "kind", "state", "flavour")
            },
            "CORES": each["cpus"],
            "CONNECTED": each["connected_cpus"],
            "BUSY": each["busy_cpus"],
            "ADDRESS": each["address"],
            "ENDS": text.moment(each["ends_at"]),
            "NOTE": "; ".join(filter(None, (each["notice"] and f"notice: {each['notice']}", each["note"]))),
        }
        for each in found
    ]
    heads = (
        [name for name in rows[0] if name in _ALWAYS or any(row[name] is not None for row in rows)] if rows else _ALWAYS
    )
    text.print_table(heads, [[row[name] for name in heads] for row in rows])
