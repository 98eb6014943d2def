"""`anyq init`."""

import asyncio
import contextlib
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anyq.client.api import Client, NotRunning
from anyq.errors import AnyqError
from anyq.pools import registry
from anyq.pools.runner import LocalRunner

_HEAD = "# anyq's pools. After a change, `anyq check` puts it in force and tries each pool.\n"
_LOCAL = '[pools.local]\nkind = "local"\n# cpus = 4  # default: all that this machine has\n'
_BATCH = '[pools.{kind}]\nkind = "{kind}"\n# account = "physics"\n'
_NOT_HERE = "# A login node is not for computing. If this host is, take the comment marks off:\n"


def init_options(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the configuration; the old one is kept beside it")


def init(arguments: Namespace) -> int:
    client = Client(may_start=False)
    path = Path(client.paths.config)
    if path.exists() and not arguments.force:
        raise AnyqError(f"{path} exists already; edit it, or replace it with `anyq init --force`")
    kinds = asyncio.run(registry.detect(LocalRunner()))
    local = _NOT_HERE + "".join(f"# {line}\n" for line in _LOCAL.splitlines()[:2]) if kinds else _LOCAL
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        print(f"kept the old one as {path.replace(path.with_name(f'{path.name}.{time.time():.0f}'))}")
    path.write_text("\n".join([_HEAD, *(_BATCH.format(kind=kind) for kind in kinds), local]))
    print(f"wrote {path}, with {' and '.join(kinds) or 'this machine'}; `anyq check` tries it")
    with contextlib.suppress(NotRunning):
        client.call("POST", "/server/reload")
    return 0
