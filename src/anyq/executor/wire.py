"""The connection between an executor and one worker: tuples, each pickled after its length."""

from __future__ import annotations

import json
import pickle
import select
import socket
import ssl
import struct
from collections import deque
from types import SimpleNamespace
from typing import Any, NamedTuple

ANSWER_S = 90
SETUP = 0  # The number under which a worker answers for its own preparation.
_LENGTH = struct.Struct("!Q")
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Order = tuple[int, bytes, bytes]  # A call's number, its function, and its arguments.
# A call's number, its value or exception, its traceback if it raised, and the seconds that it took.
Result = tuple[int, bytes, "str | None", float]


class Hello(NamedTuple):
    job: int
    task: int
    attempt: int
    pool: str
    is_ready: bool
    held: list[int]  # After a lost connection: the calls that it will still answer.


class Setup(NamedTuple):
    cloudpickle: dict[str, str]  # The source of each module, for a Python that lacks this version of it.
    version: str
    python: str
    path: list[str]
    own_path: list[str]  # The part that does not belong to the executor's installation of Python.
    folder: str | None
    initializer: tuple[bytes, bytes] | None
    idle_s: float
    life_s: float


class Refused(Exception):
    pass


def await_answer(connection: socket.socket) -> socket.socket:
    """The server's own word comes first, and nothing is unpickled unless that lets us through."""
    try:
        connection.settimeout(ANSWER_S)
        line = b""
        while not line.endswith(b"\n"):
            if not (byte := connection.recv(1)):
                raise ConnectionResetError("the server closed the connection")
            line += byte
        if not (line.startswith(b"{") and (answer := json.loads(line)).get("connected")):
            raise Refused(answer["refused"] if line.startswith(b"{") else "it is of an older release")
    except BaseException:
        connection.close()
        raise
    return connection


class Wire:
    """It never blocks. Every method raises OSError once the connection is lost."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._incoming = bytearray()
        self._outgoing: deque[bytes | memoryview] = deque()

    def events(self) -> int:
        return select.POLLIN | (select.POLLOUT if self._outgoing else 0)

    def send(self, *message: object) -> None:
        pieces: list[bytes] = []  # A large string of bytes comes as a piece of its own, uncopied.
        pickle.dump(message, SimpleNamespace(write=pieces.append), 5)
        pieces[0] = _LENGTH.pack(sum(map(len, pieces))) + pieces[0]
        self._outgoing.extend(pieces)
        self.flush()

    def flush(self) -> None:
        try:
            while self._outgoing:
                sent = self.socket.send(self._outgoing[0])
                piece = self._outgoing.popleft()
                if sent < len(piece):
                    self._outgoing.appendleft(memoryview(piece)[sent:])
        except _NOT_YET:
            pass

    def receive(self) -> list[tuple[Any, ...]]:
        """The other side's last words come before the error."""
        messages: list[tuple[Any, ...]] = []
        try:
            while data := self.socket.recv(2**18):
                self._incoming += data
                self._take(messages)
            raise ConnectionResetError("the connection was closed")
        except _NOT_YET:
            pass
        except OSError:
            if not messages:
                raise
        return messages

    def _take(self, messages: list[tuple[Any, ...]]) -> None:
        while len(self._incoming) >= _LENGTH.size:
            stop = _LENGTH.size + _LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < stop:
                return
            with memoryview(self._incoming) as whole, whole[_LENGTH.size : stop] as content:
                messages.append(pickle.loads(content))
            del self._incoming[:stop]
