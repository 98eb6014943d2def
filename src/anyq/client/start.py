"""Starts a personal server in the background."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import subprocess
import sys
import threading
import time
from io import BufferedReader

from anyq.client.api import connect
from anyq.client.handing import say
from anyq.client.http import Connection
from anyq.errors import AnyqError, InputError, UnavailableError
from anyq.paths import Paths

START_TIMEOUT_S = 90
POLL_S = 0.02
GIVEN_WAY_S = 2
SERVER_THREADS = 16  # What a server needs to start, with its helper and its agent.


def start_server(paths: Paths, take_over: bool = False) -> Connection:
    """Several commands may do this at once. On each host they take turns, and all connect to the first server."""
    paths.create()
    deadline = time.monotonic() + START_TIMEOUT_S
    folder = os.open(paths.state, os.O_RDONLY)
    try:
        while time.monotonic() < deadline:
            has_turn = _take_turn(folder)
            if not take_over and (connection := _connected(paths, take_over)):
                return connection
            if not has_turn:
                time.sleep(5 * POLL_S)
                continue
            _wait_for_threads(deadline)
            with contextlib.suppress(BlockingIOError), _spawn(paths, take_over) as verdict:
                if connection := _await_server(paths, take_over, verdict, deadline):
                    return connection
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_UN)  # A process that another thread has forked would keep it.
        os.close(folder)
    raise UnavailableError(f"the server has not started within {START_TIMEOUT_S} s; see {paths.log}")


def _take_turn(folder: int) -> bool:
    """The lock only saves memory, since servers exclude each other anyway. So we go on where there are no locks."""
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _connected(paths: Paths, only_on_this_host: bool) -> Connection | None:
    with contextlib.suppress(OSError):
        if not only_on_this_host or paths.owning_host() == os.uname().nodename:
            return connect(paths)
    return None


def _wait_for_threads(deadline: float) -> None:
    problem = "you have too many processes and threads for the server to start (see `ulimit -u`)"
    if _can_start_threads():
        return
    say(f"{problem}; waiting for some to end")
    while not _can_start_threads():
        if time.monotonic() > deadline:
            raise UnavailableError(problem)
        time.sleep(1)


def _can_start_threads() -> bool:
    tried = threading.Event()
    started = []
    with contextlib.suppress(RuntimeError):
        for _ in range(SERVER_THREADS):
            thread = threading.Thread(target=tried.wait, daemon=True)
            thread.start()
            started.append(thread)
    tried.set()
    for thread in started:
        thread.join()
    return len(started) == SERVER_THREADS


def _await_server(paths: Paths, take_over: bool, verdict: BufferedReader, deadline: float) -> Connection | None:
    """None if ours has given way to another, which turns out to have been on its way out."""
    has_given_way = False
    while time.monotonic() < deadline:
        if connection := _connected(paths, take_over):
            return connection
        if has_given_way:
            time.sleep(POLL_S)
        elif select.select([verdict], [], [], POLL_S)[0]:
            _raise_unless_given_way(verdict.read().decode(), paths)
            has_given_way = True
            deadline = time.monotonic() + GIVEN_WAY_S
    return None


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
