"""`anyq compat`."""

from __future__ import annotations

import os
import sys

from anyq.client.handing import say
from anyq.compat.folder import fill
from anyq.compat.main import COMMANDS
from anyq.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace


def compat_options(parser: ArgumentParser) -> None:
    parser.add_argument("--only", choices=list(COMMANDS), help="one system's commands (default: those of both)")
    parser.add_argument("--folder", help="an empty or new folder (default: one in anyq's state folder)")


def compat(arguments: Namespace) -> int:
    if arguments.folder:
        folder = os.path.abspath(arguments.folder)
    else:
        paths = Paths()
        paths.create()
        folder = os.path.join(paths.state, "commands", arguments.only or "all")
    fill(folder, [arguments.only] if arguments.only else list(COMMANDS))
    print(folder)
    if sys.stdout.isatty() and folder not in os.get_exec_path():
        say(f'to use its commands in this shell: export PATH="{folder}:$PATH"')
    return 0
