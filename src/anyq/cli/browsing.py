"""`anyq web`."""

import contextlib
import getpass
import os
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from pathlib import Path

from anyq.cli import options
from anyq.cli.gateway import ADDRESS, LINK_LIFE_S, Gateway
from anyq.cli.submitting import say
from anyq.client.api import Client
from anyq.units import show_seconds

OPENING_S = 60


def web_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--port", type=options.at_least(1), default=0, metavar="N", help=f"on {ADDRESS} (default: a free one)")
    add("--no-browser", action="store_true", help="only print the link")


def web(arguments: Namespace) -> int:
    with contextlib.closing(Client()) as client:
        gateway = Gateway(arguments.port, client.call("GET", "/page/files"))
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # In the background, reading the terminal then fails at once.
    is_over_ssh, port = "SSH_CONNECTION" in os.environ, gateway.server_port
    with gateway, contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        has_browser = not arguments.no_browser and not is_over_ssh and _has_screen()
        if is_over_ssh or not (has_browser or arguments.no_browser):
            tunnel = f"ssh -N -L {port}:{ADDRESS}:{port} {getpass.getuser()}@{socket.gethostname()}"
            say(f"there is no browser here. On your own computer, run\n    {tunnel}\nand open this link there:")
        else:
            say("if no browser opens, use this link:" if has_browser else "open this link:")
        print(gateway.new_link(), flush=True)
        say(f"it works once, within {show_seconds(LINK_LIFE_S)}. Enter prints another, and Ctrl-C closes the page")
        threading.Thread(target=_give_links, args=[gateway], daemon=True).start()
        if has_browser:
            _open(gateway)
        threading.Event().wait()
    return 0


def _has_screen() -> bool:
    """Without one, `webbrowser` would start a text browser, which cannot run the page."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _give_links(gateway: Gateway) -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 1024):
            print(gateway.new_link(), flush=True)


def _open(gateway: Gateway) -> None:
    """Through a private file, since any user can read a command line. Browsers in a snap see only the home folder."""
    with (
        contextlib.suppress(OSError),
        tempfile.NamedTemporaryFile("w", prefix="anyq-web-", suffix=".html", dir=Path.home()) as file,
    ):
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={gateway.new_link()}">')
        file.flush()
        threading.Thread(target=webbrowser.open, args=[Path(file.name).as_uri()], daemon=True).start()
        gateway.was_entered.wait(OPENING_S)
