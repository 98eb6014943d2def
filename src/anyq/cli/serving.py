"""`anyq server`."""

import os
import time
from argparse import ArgumentParser, Namespace

from anyq.cli import listing, options, text
from anyq.cli.submitting import say
from anyq.client.api import Client, NotRunning
from anyq.client.start import start_server
from anyq.errors import AnyqError

STOP_TIMEOUT_S = 60


def server_options(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("start", "stop", "status", "reload"))
    parser.add_argument("--foreground", action="store_true", help="with start: do not detach")
    parser.add_argument("--take-over", action="store_true", help="with start: the server on another host is dead")
    options.add_json(parser)


def server(arguments: Namespace) -> int:
    client = Client(may_start=False)
    if arguments.action == "start" and arguments.foreground:
        from anyq.server.main import run

        run(arguments.take_over)
        return 0
    try:
        status = client.call("GET", "/server")
    except NotRunning:
        if arguments.action != "start":
            return _absent(client, arguments)
        start_server(client.paths, arguments.take_over).close()
        status = client.call("GET", "/server")
    if arguments.action == "reload":
        found = client.call("POST", "/server/reload")
        (text.print_json if arguments.json else listing.print_pools)(found)
    elif arguments.action == "stop":
        _stop(client, status["pid"])
        (text.print_json if arguments.json else print)({"running": False, "pid": None} if arguments.json else "stopped")
    elif arguments.json:
        text.print_json(status)
    else:
        text.print_fields(
            {
                "server": f"running on {status['host']} as process {status['pid']}",
                "since": text.moment(status["started_at"]),
                "version": status["version"],
                "config": status["config"] or "none; `anyq init` writes one",
                "state": status["state"],
            }
        )
    return 0


def _absent(client: Client, arguments: Namespace) -> int:
    owner = os.readlink(client.paths.owner) if os.path.islink(client.paths.owner) else None
    is_elsewhere = owner not in (None, os.uname().nodename)
    if arguments.json:
        text.print_json({"running": False, "pid": None, "host": owner})
    else:
        say(f"the server belongs to host {owner}" if is_elsewhere else "no server is running")
    return int(arguments.action != "stop" or is_elsewhere)


def _stop(client: Client, pid: int) -> None:
    from anyq.agent.processes import is_alive, uptime_s

    client.call("POST", "/server/stop")
    client.close()
    born_by_s = uptime_s()
    while is_alive(pid, born_by_s):
        if uptime_s() > born_by_s + STOP_TIMEOUT_S:
            raise AnyqError(f"the server, process {pid}, has not stopped within {STOP_TIMEOUT_S} s")
        time.sleep(0.02)
