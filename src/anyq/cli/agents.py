"""`anyq agent`."""

import os
import sys
from argparse import ArgumentParser, Namespace

from anyq.agent import main as agent_main
from anyq.client.api import Client


def agent_options(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="from `anyq token`; not needed beside the server")
    parser.add_argument("--pool", metavar="NAME", help="without FILE: a pool of kind agents (default: the only one)")
    agent_main.add_options(parser)


def agent(arguments: Namespace) -> int:
    if arguments.file is None:
        return agent_main.by_hand(Client().call("POST", "/invitations", {"pool": arguments.pool}), vars(arguments))
    os.stat(arguments.file)
    stated = {
        name: getattr(arguments, name) for name in ("cpus", "memory_mib", "hours", "name", "folder", "attributes")
    }
    words = [f"--{name.replace('_', '-')}={value}" for name, value in stated.items() if value is not None]
    words += [f"--via=[{host}]:{port}" if ":" in host else f"--via={host}:{port}" for host, port in arguments.via or ()]
    words += ["--scavenge"] * arguments.scavenge
    return os.execv(sys.executable, [sys.executable, "-I", "-S", os.path.abspath(arguments.file), *words])
