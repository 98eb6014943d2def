"""The agent's connection to the server: one JSON object a line, each way."""

from __future__ import annotations

import json
import os
import select
import socket

from anyq.agent.recipe import Json


class Link:
    """Every method raises OSError once the connection is lost."""

    def __init__(self, path: str, poller: select.epoll) -> None:
        self.poller = poller
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            folder = os.open(os.path.dirname(path), os.O_PATH)
            try:  # A socket's path may have 107 bytes at most, and the state folder's may have more.
                self.socket.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
            finally:
                os.close(folder)
        except OSError:
            self.socket.close()
            raise
        self.socket.setblocking(False)
        self.descriptor = self.socket.fileno()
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
        except BlockingIOError:
            pass
        events = select.EPOLLIN | (select.EPOLLOUT if self.outgoing else 0)
        if events != self.events:
            self.events = events
            self.poller.modify(self.descriptor, events)

    def receive(self) -> list[Json]:
        try:
            data = self.socket.recv(2**18)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the server closed the connection")
        self.incoming += data
        if b"\n" not in data:
            return []
        *lines, self.incoming = self.incoming.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.poller.unregister(self.descriptor)
        self.socket.close()
