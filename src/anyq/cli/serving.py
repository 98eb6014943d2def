"""`anyq server`."""

import os
import threading
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anyq.cli import listing, options, text
from anyq.cli.submitting import say
from anyq.client.api import Client, NotRunning
from anyq.client.start import start_server
from anyq.errors import AnyqError, InputError

STOP_TIMEOUT_S = 60
SILENT_S = 5


def server_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=("start", "stop", "status", "reload", "backup", "restore", "recover", "move-store")
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="with backup and restore; restore also takes -")
    parser.add_argument(
        "--foreground",
        action="store_true",
        help="with start: do not detach; with a store in PostgreSQL, stand by if need be",
    )
    parser.add_argument("--take-over", action="store_true", help="with start: the server on another host is dead")
    parser.add_argument("--in-pool", metavar="NAME", help="with start: move into a batch job that renews itself")
    parser.add_argument("--time", type=options.seconds, default=86400, help="of each such job (default 24h)")
    parser.add_argument(
        "--last-job", type=int, metavar="N", help="with restore and recover: the highest job id ever handed out"
    )
    options.add_json(parser)


def server(arguments: Namespace) -> int:
    if (arguments.file is not None) != (arguments.action in ("backup", "restore")):
        raise InputError(f"`anyq server {arguments.action}` {'needs a' if arguments.file is None else 'takes no'} FILE")
    if arguments.file is not None:
        from anyq.cli import backups

        return (backups.backup if arguments.action == "backup" else backups.restore)(arguments)
    if arguments.action in ("recover", "move-store"):
        from anyq.cli import backups

        return (backups.recover if arguments.action == "recover" else backups.move_store)(arguments)
    client = Client(may_start=False)
    if arguments.action == "start" and arguments.foreground:
        from anyq.server.thread_pool import load_numpy

        load_numpy()
        from anyq.server.main import run

        run(arguments.take_over, stands_by=True)
        return 0
    if arguments.action == "start" and arguments.take_over:
        start_server(client.paths, take_over=True).close()
    try:
        status = _status(client)
    except NotRunning:
        if arguments.action != "start":
            return _absent(client, arguments)
        start_server(client.paths).close()
        status = client.call("GET", "/server")
    if arguments.action == "start" and arguments.in_pool:
        move = client.call("POST", "/server/residence", {"pool": arguments.in_pool, "time_s": int(arguments.time)})
        say(f"job {move['native_id']} of pool {arguments.in_pool} takes over from this server when it starts")
    if arguments.action == "reload":
        found = client.call("POST", "/server/reload")
        (text.print_json if arguments.json else listing.print_pools)(found)
    elif arguments.action == "stop":
        _stop(client, status)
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
            | _database(status)
            | ({"problem": status["problem"]} if status.get("problem") else {})
        )
    return 0


def _status(client: Client) -> text.Json:
    """This is what an administrator types when all else hangs."""
    notice = threading.Timer(SILENT_S, say, ["no answer yet; a server that waits for its database says so in its log"])
    notice.start()
    try:
        status: text.Json = client.call("GET", "/server")
        return status
    finally:
        notice.cancel()


def _database(status: text.Json) -> dict[str, str]:
    if status["store"].startswith(status["state"]):
        return {}
    return {"store": f"PostgreSQL, database {status['store']}", "standby": ", ".join(status["standbys"]) or "none"}


def _absent(client: Client, arguments: Namespace) -> int:
    if arguments.action == "stop":
        Path(client.paths.residence).unlink(missing_ok=True)
    if arguments.json:
        text.print_json({"running": False, "pid": None})
    else:
        say("no server is running")
    return int(arguments.action != "stop")


def _stop(client: Client, status: text.Json) -> None:
    from anyq.agent.processes import is_alive, uptime_s

    client.stop_server()
    born_by_s, is_here = uptime_s(), status["host"] == os.uname().nodename
    while is_alive(status["pid"], born_by_s) if is_here else client.paths.owning_host() == status["host"]:
        if uptime_s() > born_by_s + STOP_TIMEOUT_S:
            raise AnyqError(f"the server, process {status['pid']}, has not stopped within {STOP_TIMEOUT_S} s")
        time.sleep(0.02)
