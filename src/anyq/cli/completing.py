"""`anyq completion`."""

from argparse import ArgumentParser, Namespace
from importlib import import_module

import shtab

from anyq.cli.main import COMMANDS

_PATHS = {"FILE": shtab.FILE, "PATH": shtab.FILE, "TRACE": shtab.FILE, "DIR": shtab.DIRECTORY}


def completion_options(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"))
    parser.epilog = 'For this shell: eval "$(anyq completion bash)", or zsh in its place.'


def completion(arguments: Namespace) -> int:
    top = ArgumentParser("anyq")
    top.add_argument("--version", action="version", version="")
    commands = top.add_subparsers()
    for name, (module, summary) in COMMANDS.items():
        parser = commands.add_parser(name, help=summary, description=summary)
        getattr(import_module(f"anyq.cli.{module}"), f"{name}_options")(parser)
        for action in parser._actions:
            if paths := _PATHS.get(str(action.metavar)):
                action.complete = paths  # type: ignore[attr-defined]
    print(shtab.complete(top, arguments.shell))
    return 0
