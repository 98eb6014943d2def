"""A blocking conversation with one depot process. `places` runs it in threads."""

import contextlib
import io
import json
import math
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyq.pools.adapter import PoolUnreachable

MAX_ANSWER_BYTES = 2**28
READY = b"anyq-is-listening:"
# It says whether it has the zipapp, takes it if not, and becomes it. Old Pythons must be able to say that they are.
_BOOTSTRAP = f"""
import os, sys
if sys.version_info < (3, 9): sys.exit("%s is older than Python 3.9; set `python` or `setup`" % sys.executable)
folder = os.path.abspath(os.path.expanduser(sys.argv[1])); path = os.path.join(folder, sys.argv[2])
os.makedirs(folder, 0o700, True)
left = 0 if os.path.exists(path) else int(sys.argv[3])
os.write(1, b"\\n" + {READY!r} + (b"send\\n" if left else b"\\n"))
if left:
    partial = "%s.%d" % (path, os.getpid())
    with open(partial, "wb") as file:
        while left: left -= file.write(os.read(0, left) or sys.exit("cut off"))
    os.rename(partial, path)
os.execv(sys.executable, [sys.executable, "-I", "-S", path, "depot", folder])
"""


def set_up(lines: list[str]) -> str:
    """Shell code that runs a pool's set-up lines, and stops if one fails."""
    return "".join(f"{{ {line}\n}} </dev/null >&2 || exit 1\n" for line in lines)


class NoDepot(PoolUnreachable):
    """Its process did not start."""


class DepotError(OSError):
    """The call failed there. The channel is still good."""


class _TimedSocket(socket.SocketIO):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, "rwb")
        self.used_at = time.monotonic()  # Infinite while a call waits for the other side.

    def readinto(self, buffer: Any) -> int | None:
        return self._timed(super().readinto, buffer)

    def write(self, data: Any) -> int | None:
        return self._timed(super().write, data)

    def _timed(self, call: Callable[[Any], int | None], buffer: Any) -> int | None:
        self.used_at = math.inf
        try:
            return call(buffer)
        except OSError as error:  # So that it is never taken for a fault of a user's file.
            raise ConnectionError(str(error)) from error
        finally:
            self.used_at = time.monotonic()


class Channel:
    """Any other error than DepotError leaves it useless."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(True)
        self._stream = _TimedSocket(connection)
        self.source = io.BufferedReader(self._stream, 2**18)
        self.sink = io.BufferedWriter(self._stream, 2**18)
        self._progress_at = 0.0

    @classmethod
    def through_shell(
        cls, shell: list[str], setup: list[str], python: str, folder: str, bundle: str, timeout_s: float
    ) -> "Channel":
        """`shell` starts a bash that reads commands. Whatever it prints before our own first line is passed over."""
        content = Path(bundle).read_bytes()
        command = shlex.join([python, "-c", _BOOTSTRAP, folder, Path(bundle).name, str(len(content))])
        return cls.through(
            shell, f"{{\n{set_up(setup)}exec {command}\n}}; exit\n", content, timeout_s, f"start {python} there"
        )

    @classmethod
    def through(cls, argv: list[str], opening: str, bundle: bytes, timeout_s: float, purpose: str) -> "Channel":
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                argv, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=errors, cwd="/", start_new_session=True
            )
            theirs.close()
            with contextlib.suppress(RuntimeError):  # At `ulimit -u`. A later Popen reaps the process instead.
                threading.Thread(target=process.wait, daemon=True).start()
            channel = cls(ours)
            ours.settimeout(timeout_s)
            try:
                ours.sendall(opening.encode())
                ready = next((line for line in channel.source if line.startswith(READY)), None)
                if ready is None:
                    raise ConnectionError("it printed nothing")
                ours.sendall(bundle if b"send" in ready else b"")
            except OSError as error:
                channel.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                with contextlib.suppress(PermissionError):  # It may be another user's by now.
                    process.kill()
                errors.seek(0)
                words = " ".join(errors.read().decode(errors="replace").strip().splitlines()[-2:])
                raise NoDepot(f"cannot {purpose}: {words or error}") from error
        return channel

    def ask(self, method: str, *arguments: Any) -> None:
        self.sink.write(json.dumps([method, arguments]).encode() + b"\n")

    def answer(self) -> Any:
        self.sink.flush()
        try:
            answer = json.loads(self.source.readline(MAX_ANSWER_BYTES))
        except ValueError as error:
            raise ConnectionError("the connection was cut") from error
        if "error" in answer:
            raise DepotError(str(answer["error"]).encode(errors="backslashreplace").decode())
        return answer["value"]

    def call(self, method: str, *arguments: Any) -> Any:
        self.ask(method, *arguments)
        return self.answer()

    def mark_busy(self) -> None:
        """It counts as in use until the first `mark_progress`."""
        self._progress_at = math.inf

    def mark_progress(self) -> None:
        """Its user is at work on something else. This also stops one whose channel has been closed."""
        self._progress_at = time.monotonic()
        if self.socket.fileno() < 0:
            raise ConnectionError("the connection was cut")

    def unused_s(self) -> float:
        """For how long its user has neither waited for the other side nor made progress."""
        return time.monotonic() - max(self._progress_at, self._stream.used_at)

    def close(self) -> None:
        """This may be called from another thread, to end a call that hangs."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
