"""Starts a personal server in the background."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import time
from io import BufferedReader

from anyq.client.api import connect
from anyq.client.http import Connection
from anyq.errors import AnyqError, InputError, UnavailableError
from anyq.paths import Paths

START_TIMEOUT_S = 90


def start_server(paths: Paths, take_over: bool = False) -> Connection:
    """Several commands may do this at once: one server wins, and all connect to it."""
    paths.create()
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        with _spawn(paths, take_over) as verdict:
            given_way_at = None
            while time.monotonic() < (deadline if given_way_at is None else given_way_at + 2):
                try:
                    if not take_over or paths.owning_host() == os.uname().nodename:
                        return connect(paths)
                except OSError:
                    pass
                if given_way_at is not None:
                    time.sleep(0.02)
                elif select.select([verdict], [], [], 0.02)[0]:
                    _raise_unless_given_way(verdict.read().decode(), paths)
                    given_way_at = time.monotonic()  # The other may be on its way out rather than in.
    raise UnavailableError(f"the server has not started within {START_TIMEOUT_S} s; see {paths.log}")


def _spawn(paths: Paths, take_over: bool) -> BufferedReader:
    command = [sys.executable, "-P", "-m", "anyq.server.detached", *["--take-over"] * take_over]
    ours, theirs = os.pipe()
    with open(paths.log, "ab") as log, open(theirs, "wb") as verdict:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=verdict, stderr=log, start_new_session=True)
    return open(ours, "rb")


def _raise_unless_given_way(verdict: str, paths: Paths) -> None:
    """The first character is an exit status, and the rest its message."""
    if not verdict:
        raise UnavailableError(f"the server ended as it started; see {paths.log}")
    if verdict[0] != "0":
        raise (InputError if verdict[0] == "2" else AnyqError)(verdict[1:])
