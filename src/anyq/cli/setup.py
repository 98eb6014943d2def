"""`anyq init`."""

import asyncio
import contextlib
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from anyq.cli import text
from anyq.client.api import Client, NotRunning
from anyq.errors import AnyqError, InputError
from anyq.policy.ce.conversion import convert
from anyq.pools import registry
from anyq.pools.runner import LocalRunner
from anyq.units import counted

_HEAD = "# anyq's pools. After a change, `anyq check` puts it in force and tries each pool.\n"
_LOCAL = '[pools.local]\nkind = "local"\n# cpus = 4  # default: all that this machine has\n'
_BATCH = '[pools.{kind}]\nkind = "{kind}"\n# account = "physics"\n'
_NOT_HERE = "# A login node is not for computing. If this host is, take the comment marks off:\n"


def init_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--force", action="store_true", help="replace the configuration; the old one is kept beside it")
    add("--print", action="store_true", help="print the configuration, and write nothing")
    add("--ce-routes", nargs="+", metavar="FILE", help="convert the job routes in an HTCondor-CE's configuration")
    add(
        "--organisation",
        action="append",
        type=_organisation,
        metavar="ISSUER=NAME",
        help="for --ce-routes: the organisation that a token issuer's address stands for",
    )


def _organisation(given: str) -> tuple[str, str]:
    issuer, _, name = given.rpartition("=")
    if not issuer or not name:
        raise ArgumentTypeError(f"{given!r} is not like https://issuer.example.org/=atlas")
    return issuer, name


def init(arguments: Namespace) -> int:
    if arguments.organisation and not arguments.ce_routes:
        raise InputError("--organisation goes with --ce-routes")
    client = Client(may_start=False)
    path = Path(client.paths.config)
    if path.exists() and not (arguments.force or arguments.print):
        raise AnyqError(f"{path} exists already; edit it, or replace it with `anyq init --force`")
    content, summary = _converted(arguments) if arguments.ce_routes else _detected()
    if arguments.print:
        print(content, end="")
        return 0
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        print(f"kept the old one as {path.replace(path.with_name(f'{path.name}.{time.time():.0f}'))}")
    path.write_text(content, "utf-8")
    print(f"wrote {path}, with {summary}; `anyq check` tries it")
    with contextlib.suppress(NotRunning):
        client.call("POST", "/server/reload")
    return 0


def _detected() -> tuple[str, str]:
    kinds = asyncio.run(registry.detect(LocalRunner()))
    local = _NOT_HERE + "".join(f"# {line}\n" for line in _LOCAL.splitlines()[:2]) if kinds else _LOCAL
    content = "\n".join([_HEAD, *(_BATCH.format(kind=kind) for kind in kinds), local])
    return content, " and ".join(kinds) or "this machine"


def _converted(arguments: Namespace) -> tuple[str, str]:
    conversion = convert(arguments.ce_routes, dict(arguments.organisation or ()))
    print(*map(text.clean, conversion.all_notes()), sep="\n", file=sys.stderr)
    routes = [each for each in conversion.routes.values() if each.refuse is None]
    off = sum(each.requirements == "false" for each in routes)
    return f"{_HEAD}\n{conversion.text()}", counted(len(routes), "route") + f", {off} of them switched off" * bool(off)
