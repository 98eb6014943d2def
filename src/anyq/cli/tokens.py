"""`anyq token`."""

import json
import os
import tempfile
from argparse import ArgumentParser, Namespace

from anyq.cli.submitting import say
from anyq.client.api import Client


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
