"""The agent's connection to the server: one JSON object a line, each way."""

from __future__ import annotations

import json
import select
import socket

from anyq.agent.recipe import Json


class Link:
    """Every method raises OSError once the connection is lost."""

    def __init__(self, connection: socket.socket, poller: select.epoll) -> None:
        self.poller, self.socket = poller, connection
        self.not_yet: tuple[type[OSError], ...] = (BlockingIOError,)
        if connection.family != socket.AF_UNIX:
            import ssl

            self.not_yet = (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        connection.setblocking(False)
        self.descriptor = connection.fileno()
        self.incoming, self.outgoing = bytearray(), bytearray()
        self.events = select.EPOLLIN
        poller.register(self.descriptor, self.events)

    def send(self, message: Json) -> None:
        self.outgoing += json.dumps(message, separators=(",", ":")).encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        try:
            while self.outgoing:
                del self.outgoing[: self.socket.send(self.outgoing)]
        except self.not_yet:
            pass
        events = select.EPOLLIN | (select.EPOLLOUT if self.outgoing else 0)
        if events != self.events:
            self.events = events
            self.poller.modify(self.descriptor, events)

    def receive(self) -> list[Json]:
        """The server's last words come before the error."""
        has_line = False
        try:
            while data := self.socket.recv(2**16):
                self.incoming += data
                has_line |= b"\n" in data
            if not has_line:
                raise ConnectionResetError("the server closed the connection")
        except self.not_yet:
            pass
        except OSError:
            if not has_line:
                raise
        if not has_line:
            return []
        *lines, self.incoming = self.incoming.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.poller.unregister(self.descriptor)
        self.socket.close()
