"""The zipapp's entry. Only anyq itself writes these command lines, but for that of an agent started by hand."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from anyq.agent.recipe import Json

RELAY_PORT = 7441


def main(invitation: str | None = None) -> None:
    """A zipapp from `anyq token` has an invitation in it."""
    if invitation is not None:
        import argparse

        if json.loads(invitation)["who"].startswith("relay:"):
            parser = argparse.ArgumentParser(description="Gather agents into one connection to an anyq server.")
            sys.exit(_relay(json.loads(invitation), parser))
        parser = argparse.ArgumentParser(description="Lend this machine to an anyq server's pool.")
        add_options(parser)
        sys.exit(by_hand(json.loads(invitation), vars(parser.parse_args())))
    verb, *arguments = sys.argv[1:]
    if verb == "forwarded":
        from anyq.agent import forwarded

        sys.exit(forwarded.run(arguments[0], int(arguments[1])))
    if verb == "vm":
        from anyq.agent import guest

        sys.exit(guest.run(arguments[0]))
    if verb == "depot":
        from anyq.agent.depot import Depot

        Depot(arguments[0], sys.stdin.buffer, sys.stdout.buffer).serve()
        return
    from anyq.agent import posts, service

    post = posts.InPilot(arguments[0], int(arguments[1])) if verb == "pilot" else posts.AtHome(*arguments)
    if post.take_folder():
        sys.exit(service.Service(post).run())


def _relay(invitation: Json, parser: Any) -> int:
    from anyq.agent import tier

    where = f"default: 0.0.0.0:{RELAY_PORT}"
    parser.add_argument("--listen", type=_address, default="0.0.0.0", metavar="HOST[:PORT]", help=where)
    _add_via(parser)
    options = parser.parse_args()
    return tier.run(invitation | {"addresses": options.via or invitation["addresses"]}, *options.listen)


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(
        r"(?:\[([0-9a-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))(?::([0-9]{1,5}))?", text, re.ASCII
    )
    if not found or text.isdigit() or int(found[3] or 0) > 65535:  # The resolver takes a number for an address.
        import argparse

        raise argparse.ArgumentTypeError(f"{text!r} is not HOST or HOST:PORT")
    return found[1] or found[2], int(found[3] or RELAY_PORT)


def _add_via(parser: Any) -> None:
    meaning = "reach the server through this relay; repeat it to name others to fall back on"
    parser.add_argument("--via", type=_address, action="append", metavar="HOST[:PORT]", help=meaning)


def add_options(parser: Any) -> None:
    _add_via(parser)
    parser.add_argument("--attributes", metavar="FILE", help="lines of NAME = VALUE, for jobs' requirements to read")
    parser.add_argument("--cpus", type=int, metavar="N", help="default: all")
    parser.add_argument("--memory-mib", type=int, metavar="N", help="default: all")
    parser.add_argument("--hours", type=float, help="take only tasks that end within this time, and then leave")
    parser.add_argument("--scavenge", action="store_true", help="use only what the machine's own work leaves over")
    parser.add_argument("--name", default=os.uname().nodename, help="default: the host's")
    parser.add_argument("--folder", help="for its journals and staged files (default: ~/.local/state/anyq-agent)")


def by_hand(invitation: Json, options: Json) -> int:
    from anyq.agent import accounts, attributes, posts, service

    sizes = {name: options[name] for name in ("cpus", "memory_mib") if options[name] is not None}
    if min([*sizes.values(), options["hours"] or 1]) <= 0 or not re.fullmatch(r"\w[\w.-]{0,99}", options["name"]):
        print("anyq agent: sizes must be positive, and a name has letters, digits, '_', '.' and '-'", file=sys.stderr)
        return 2
    facts = {"stated": sizes, "scavenges": options.get("scavenge", False)}
    invitation = invitation | {"addresses": options.get("via") or invitation["addresses"]}
    try:
        stated = attributes.AttributeFile(options["attributes"]) if options.get("attributes") else None
    except ValueError as error:
        print(f"anyq agent: {error}", file=sys.stderr)
        return 2
    try:
        post = posts.ByHand(
            invitation, options["name"], options["folder"], facts, options["hours"] and options["hours"] * 3600
        )
    except accounts.Refusal as refusal:
        print(f"anyq agent: {refusal}, whose server this is", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"anyq agent: cannot use {error.filename}: {error.strerror}; choose another --folder", file=sys.stderr)
        return 2
    if not post.take_folder():
        print(f"anyq agent: one named {options['name']} is running already; give this one a --name", file=sys.stderr)
        return 1
    post.attributes = stated
    return service.Service(post).run()
