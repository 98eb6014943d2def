"""The zipapp's entry. Only anyq itself writes these command lines, but for that of an agent started by hand."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any

from anyq.agent.recipe import Json


def main(invitation: str | None = None) -> None:
    """A zipapp from `anyq token` has an invitation in it."""
    if invitation is not None:
        import argparse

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


def add_options(parser: Any) -> None:
    parser.add_argument("--cpus", type=int, metavar="N", help="default: all")
    parser.add_argument("--memory-mib", type=int, metavar="N", help="default: all")
    parser.add_argument("--hours", type=float, help="take only tasks that end within this time, and then leave")
    parser.add_argument("--scavenge", action="store_true", help="use only what the machine's own work leaves over")
    parser.add_argument("--name", default=os.uname().nodename, help="default: the host's")
    parser.add_argument("--folder", help="for its journals and staged files (default: ~/.local/state/anyq-agent)")


def by_hand(invitation: Json, options: Json) -> int:
    from anyq.agent import accounts, posts, service

    sizes = {name: options[name] for name in ("cpus", "memory_mib") if options[name] is not None}
    if min([*sizes.values(), options["hours"] or 1]) <= 0 or not re.fullmatch(r"\w[\w.-]{0,99}", options["name"]):
        print("anyq agent: sizes must be positive, and a name has letters, digits, '_', '.' and '-'", file=sys.stderr)
        return 2
    facts = {"stated": sizes, "scavenges": options.get("scavenge", False)}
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
    return service.Service(post).run()
