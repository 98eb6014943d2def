"""`anyq-deputy`: the one program that a shared server runs as a user, through sudo.

It is a depot on its standard streams, so whatever it does with the user's files or batch jobs has that user's rights.
"""

import contextlib
import json
import os
import pwd
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anyq.agent.depot import Depot
from anyq.server import bundle
from anyq.server.channel import READY, Channel
from anyq.server.porter import Porter

PROGRESS_EVERY_S = 0.5


class Deputy(Depot):
    def __init__(self, folder: str) -> None:
        super().__init__(folder, sys.stdin.buffer, sys.stdout.buffer)
        self._porter = Porter()

    def facts(self) -> dict[str, str]:
        return super().facts() | {"bundle": bundle.build(self.folder)}

    def run(self, argv: list[str], stdin: str, timeout_s: float) -> list[Any] | None:
        from anyq.pools.registry import CHANGING_COMMANDS  # Slow to import, and one that carries files needs neither.
        from anyq.pools.runner import command_name

        if command_name(argv) not in CHANGING_COMMANDS:
            raise PermissionError(f"{command_name(argv)}: it is not a command that submits or cancels jobs")
        return super().run(argv, stdin, timeout_s)

    def porter(self, method: str, *arguments: Any) -> Any:
        return getattr(self._porter, method)(*arguments)

    def porter_with_depot(self, timeout_s: float, method: str, *arguments: Any) -> Any:
        """The server lends us its connection to the same user's depot elsewhere."""
        self.sink.write(b"\n")
        self.sink.flush()
        with socket.socket(fileno=os.dup(0)) as ours:
            _, (descriptor,), _, _ = socket.recv_fds(ours, 1, 1)
        with socket.socket(fileno=descriptor) as lent:
            channel = Channel(lent)
            lent.settimeout(timeout_s)
            with self._reporting_progress(channel):
                return getattr(self._porter, method)(channel, *arguments)

    @contextlib.contextmanager
    def _reporting_progress(self, channel: Channel) -> Iterator[None]:
        """An empty line tells the server that the transfer has not stalled on the user's files."""
        is_over = threading.Event()

        def report() -> None:
            with contextlib.suppress(OSError):
                while not is_over.wait(PROGRESS_EVERY_S):
                    if channel.unused_s() < PROGRESS_EVERY_S:
                        self.sink.write(b"\n")
                        self.sink.flush()

        reporter = threading.Thread(target=report)
        reporter.start()
        try:
            yield
        finally:
            is_over.set()
            reporter.join()


def main() -> None:
    if os.geteuid() == 0 or sys.argv[1:] or sys.stdin.isatty():
        sys.exit("anyq-deputy: only a shared anyq server runs this, as an ordinary user and with no arguments")
    account, wishes = pwd.getpwuid(os.geteuid()), json.loads(sys.stdin.buffer.readline())
    os.environ.clear()
    os.environ.update(wishes["environment"], HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)
    os.umask(0o077)
    folder = os.path.expanduser(wishes["folder"].replace("{user}", account.pw_name))
    try:
        os.makedirs(folder, exist_ok=True)
        above = () if wishes["folder"].startswith(("~", account.pw_dir)) else Path(folder).parents
        if any(os.lstat(each).st_uid not in (0, account.pw_uid) for each in (folder, *above)):
            sys.exit(f"{folder}, or a folder above it, belongs to another user")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
    os.write(1, b"\n" + READY + b"\n")
    Deputy(folder).serve()
