"""A relay that a person starts. It dials the server, or another relay, and keeps doing so."""

from __future__ import annotations

import contextlib
import select
import socket
import ssl
import sys
import time

from anyq.agent import dial
from anyq.agent.recipe import Json
from anyq.agent.relay import Relay, Trunk, listening_socket
from anyq.agent.service import SILENCE_S

RETRY_S = 0.5


class _Dialled(Trunk):
    def __init__(self, invitation: Json, connection: socket.socket) -> None:
        super().__init__(connection.fileno())
        self.invitation, self.socket, self.is_welcome = invitation, connection, False
        connection.setblocking(False)

    def receive(self) -> bytes:
        pieces = []
        with contextlib.suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
            for _ in range(16):
                if not (data := self.socket.recv(2**14)):  # One TLS record, so that none is left half read.
                    break
                pieces.append(data)
            if not pieces:
                raise ConnectionResetError("the server closed the connection")
        if pieces and not self.is_welcome:
            if pieces[0].startswith(b"{"):
                raise SystemExit("anyq relay: the server does not accept this file; write a new one with `anyq token`")
            self.is_welcome = True
            _tell("connected to the server")
        return b"".join(pieces)

    def send(self, data: bytes) -> None:
        """A frozen server takes nothing, so the wait for room must notice a take-over too."""
        rest, moved_at = memoryview(data), time.monotonic()
        while rest:
            try:
                rest, moved_at = rest[self.socket.send(rest) :], time.monotonic()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                poller = select.poll()
                poller.register(self.descriptor, select.POLLOUT)
                if not poller.poll(1000 * RETRY_S):
                    self.check(time.monotonic() - moved_at)

    def check(self, silent_s: float) -> None:
        if silent_s > SILENCE_S:
            raise TimeoutError("the server has gone silent")
        if silent_s > dial.DOUBT_S and dial.Whereabouts.of(self.invitation).has_left(self.socket.getpeername()):
            raise ConnectionError("another server has taken over")


def run(invitation: Json, host: str, port: int) -> int:
    try:
        listener, name = listening_socket(host, port)
    except OSError as error:
        _tell(f"cannot listen on {host}:{port}: {error.strerror}")
        return 2
    _tell(f"listening; start agents with --via {name}:{listener.getsockname()[1]}")
    problem = ""
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                with dial.from_afar(invitation) as connection:
                    problem = ""
                    Relay(listener, _Dialled(invitation, connection)).run()
            except OSError as error:
                if str(error) != problem:
                    _tell(f"no contact with the server ({error}); trying again")
                problem = str(error)
            _turn_away(listener, RETRY_S)
    return 0


def _turn_away(listener: socket.socket, for_s: float) -> None:
    """So that callers go on to their next relay."""
    listener.setblocking(False)
    poller, deadline = select.poll(), time.monotonic() + for_s
    poller.register(listener, select.POLLIN)
    while (left_s := deadline - time.monotonic()) > 0 and poller.poll(1000 * left_s):
        with contextlib.suppress(OSError):
            listener.accept()[0].close()


def _tell(news: str) -> None:
    print(f"anyq relay: {news}", file=sys.stderr, flush=True)
