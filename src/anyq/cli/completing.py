"""`anyq completion`."""

import contextlib
import re
import signal
import sys
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from importlib import import_module

import shtab

from anyq.cli.listing import UNFINISHED_STATES
from anyq.cli.main import COMMANDS
from anyq.client.api import Client
from anyq.errors import AnyqError

PATIENCE_S = 3
_PATHS = {"FILE": shtab.FILE, "PATH": shtab.FILE, "TRACE": shtab.FILE, "DIR": shtab.DIRECTORY}
_STATES = {"jobs": None, "unfinished": list(UNFINISHED_STATES), "stopped": ["failed", "cancelled", "running"]}
_IDS = dict.fromkeys(("show", "logs", "why"), "jobs") | {"retry": "stopped", "lease": "leases"}
_IDS |= dict.fromkeys(("wait", "cancel", "hold", "release", "edit"), "unfinished")
_NAMED = {"pool": "pools", "in_pool": "pools", "lease": "leases"}


def completion_options(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"))
    parser.add_argument("--words", choices=(*_STATES, "pools", "leases"), help=SUPPRESS)  # For the script.
    parser.epilog = 'For this shell: eval "$(anyq completion bash)", or zsh in its place.'


def completion(arguments: Namespace) -> int:
    if arguments.words:
        return _print_words(arguments.words)
    top = ArgumentParser("anyq")
    top.add_argument("--version", action="version", version="")
    commands = top.add_subparsers()
    for name, (module, summary) in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=summary)
        getattr(import_module(f"anyq.cli.{module}"), f"{name}_options")(parser)
        for action in parser._actions:
            if paths := _PATHS.get(str(action.metavar)):
                action.complete = paths  # type: ignore[attr-defined]
            elif topic := _topic(name, action):
                command = f"command anyq completion {arguments.shell} --words {topic}"
                action.complete = shtab.cmd(command)  # type: ignore[attr-defined]
    print(shtab.complete(top, arguments.shell))
    return 0


def _topic(command: str, action: Action) -> str | None:
    return _IDS.get(command) if action.dest in ("id", "ids") else _NAMED.get(action.dest)


def _print_words(topic: str) -> int:
    """Somebody has pressed Tab, so this starts no server, waits for no pool, and complains of nothing."""
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    signal.alarm(PATIENCE_S)
    with contextlib.suppress(AnyqError, OSError):
        words = map(str, _words(Client(may_start=False), topic))
        print(*(each for each in words if re.fullmatch(r"[\w.-]+", each)), sep="\n")  # The shell expands them.
    return 0


def _words(client: Client, topic: str) -> list[object]:
    if topic == "pools":
        return [each["name"] for each in client.call("GET", "/page/pools")]
    if topic == "leases":
        return [each["id"] for each in client.call("GET", "/leases")]
    return [each["id"] for each in client.call("GET", "/jobs", states=_STATES[topic])["items"]]
