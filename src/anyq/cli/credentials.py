"""`anyq credentials`."""

import time
from argparse import ArgumentParser, Namespace

from anyq.cli import options, text
from anyq.cli.submitting import say
from anyq.client import carried
from anyq.client.api import Client
from anyq.errors import InputError, UnavailableError


def credentials_options(parser: ArgumentParser) -> None:
    parser.add_argument("--refresh", action="store_true", help="send your present ones, for the jobs that carry them")
    parser.add_argument(
        "--every", type=options.duration, metavar="TIME", help="refresh this often, until those jobs end"
    )
    options.add_json(parser)


def credentials(arguments: Namespace) -> int:
    client = Client()
    while arguments.every and any(each["jobs"] for each in client.call("GET", "/credentials")):
        try:
            _refresh(client)
        except UnavailableError as error:
            say(str(error))
        time.sleep(arguments.every)
    is_good = not arguments.refresh or _refresh(client)
    found = client.call("GET", "/credentials")
    if arguments.json:
        text.print_json(found)
    else:
        rows = [(each["kind"], _expiry(each["expires_at"]), len(each["jobs"])) for each in found]
        text.print_table(("KIND", "EXPIRES", "JOBS"), rows)
    return int(not is_good)


def _expiry(at: float | None) -> str | None:
    return "unknown" if at is None else "expired" if at <= time.time() else text.moment(at)


def _refresh(client: Client) -> bool:
    is_good = True
    for each in client.call("GET", "/credentials"):
        try:
            say(*carried.send(client, each["kind"]))
        except InputError as error:
            say(str(error))
            is_good &= not each["jobs"]
    return is_good
