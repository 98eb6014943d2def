"""`anyq token`."""

import json
import os
import re
import tempfile
from argparse import ArgumentParser, Namespace

from anyq.cli import text
from anyq.cli.submitting import say
from anyq.client.api import Client
from anyq.errors import InputError, NotFoundError
from anyq.units import parse_seconds

SCOPES = ("read", "create", "modify", "cancel", "administer")
_OPTIONS = {"create": ("user", "scope", "expires", "name", "json"), "list": ("all", "json"), "revoke": ("id",)}


def token_options(parser: ArgumentParser) -> None:
    parser.usage = (
        "anyq token create [--scope LIST] [--expires TIME] [--name TEXT] [--user NAME] [--json]\n"
        "       anyq token list [--all] [--json]\n"
        "       anyq token revoke ID\n"
        "       anyq token FILE [--pool NAME | --relay]"
    )
    parser.add_argument("what", metavar="VERB|FILE", help="create, list, revoke, or an agent's file, as in lab.pyz")
    parser.add_argument("id", nargs="?", metavar="ID", help="as `anyq token list` shows it")
    parser.add_argument(
        "--scope", action="append", metavar="LIST", help=f"any of {','.join(SCOPES)} (default: all but the last)"
    )
    parser.add_argument("--expires", metavar="TIME", help="as in 12h or 90d (default: the site's choice)")
    parser.add_argument("--name", metavar="TEXT", help="to remind you what it is for")
    parser.add_argument("--user", metavar="NAME", help="whose it is to be (administrators)")
    parser.add_argument("--all", action="store_true", default=None, help="every user's (administrators)")
    parser.add_argument("--json", action="store_true", default=None, help="print JSON")
    parser.add_argument("--pool", metavar="NAME", help="a pool of kind agents (default: the only one)")
    parser.add_argument("--relay", action="store_true", default=None, help="FILE is to be a relay, not an agent")


def token(arguments: Namespace) -> int:
    for option in ("pool", "relay", *(option for options in _OPTIONS.values() for option in options)):
        if getattr(arguments, option) is not None and option not in _OPTIONS.get(arguments.what, ("pool", "relay")):
            if arguments.what not in _OPTIONS:
                raise InputError(
                    f"{arguments.what!r} is not create, list or revoke, and a FILE takes only --pool or --relay"
                )
            raise InputError(f"`anyq token {arguments.what}` takes no {'ID' if option == 'id' else f'--{option}'}")
    {"create": _create, "list": _list, "revoke": _revoke}.get(arguments.what, _write_agent)(arguments)
    return 0


def _create(arguments: Namespace) -> None:
    scopes = arguments.scope and ",".join(arguments.scope).split(",")
    if unknown := [scope for scope in scopes or () if scope not in SCOPES]:
        raise InputError(f"there is no scope {unknown[0]!r}; the scopes are {', '.join(SCOPES)}")
    life_s = None if arguments.expires is None else parse_seconds(arguments.expires)
    if life_s == 0:
        raise InputError("--expires must be longer than 0; every token expires")
    wish = {"user": arguments.user, "scopes": scopes, "life_s": life_s, "name": arguments.name or ""}
    made = Client().call("POST", "/tokens", wish)
    if arguments.json:
        text.print_json(made)
        return
    print(made["token"], flush=True)
    allows = f"{', '.join(made['scopes'])} as {made['user']}"
    say(f"token {made['id']} may {allows} until {text.moment(made['expires_at'])}")
    say("keep it private; it cannot be shown again")


def _list(arguments: Namespace) -> None:
    found = Client().call("GET", "/tokens", everyone=arguments.all)
    if arguments.json:
        text.print_json(found)
    elif not found:
        say("there are no tokens; `anyq token create` makes one")
    else:
        rows = [
            [each["id"], each["user"], each["name"], ",".join(each["scopes"]), text.moment(each["expires_at"])]
            for each in found
        ]
        text.print_table(["ID", "USER", "NAME", "SCOPES", "EXPIRES"], rows)


def _revoke(arguments: Namespace) -> None:
    # A whole token is taken too, but only its id is sent: paths are logged.
    if not (found := re.fullmatch(r"(?:anyq_)?([0-9a-f]{12})(?:_\S+)?", arguments.id or "")):
        raise InputError("give a token's id, as `anyq token list` shows it")
    client = Client()
    try:
        first, *made_with_it = client.call("DELETE", f"/tokens/{found[1]}")["revoked"]
    except NotFoundError:
        if not client.has_lost_an_answer:
            raise
        print(f"you have no token {found[1]} now")
        return
    print(f"revoked {first}" + f", and those made with it: {', '.join(made_with_it)}" * bool(made_with_it))


def _write_agent(arguments: Namespace) -> None:
    from anyq.server import bundle

    wish = {"pool": arguments.pool, "relay": bool(arguments.relay)}
    path, invitation = arguments.what, Client().call("POST", "/invitations", wish)
    write_secret(path, bundle.packed(json.dumps(invitation)), invitation["addresses"][0][0])
    print(f"wrote {path}; copy it to a machine, and run `python3 {os.path.basename(path)}` there")
    if not arguments.relay:
        say("keep it private: whoever has it can take this pool's tasks")


def write_secret(path: str, invitation: bytes, address: str) -> None:
    descriptor, partial = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(path)))
    with open(descriptor, "wb") as file:
        file.write(invitation)
    os.replace(partial, path)
    if address.startswith(("127.", "::1")):
        say("the server listens only on this machine's loopback; set server.listen in anyq.toml for others to reach it")
