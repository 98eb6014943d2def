"""Messages between the agent and a spawner. The agent's ends never block, since a user can stop his spawner."""

from __future__ import annotations

import marshal
import os
import select
from typing import Any


def send(descriptor: int, message: Any) -> None:
    data = _framed(message)
    while data:
        data = data[os.write(descriptor, data) :]


def receive(descriptor: int) -> Any:
    """None at the end of the pipe."""
    header = _exactly(descriptor, 4)
    body = header and _exactly(descriptor, int.from_bytes(header, "big"))
    return marshal.loads(body) if body else None


def _exactly(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size and (more := os.read(descriptor, size - len(data))):
        data += more
    return data if len(data) == size else b""


def _framed(message: Any) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(4, "big") + body


class Pipes:
    """The agent's ends."""

    def __init__(self, orders: int, results: int, poller: select.epoll) -> None:
        self.orders, self.results, self.poller = orders, results, poller
        self.outgoing = self.incoming = b""
        self.is_backed_up = False
        os.set_blocking(orders, False)
        os.set_blocking(results, False)
        poller.register(results, select.EPOLLIN)

    def send(self, message: Any) -> None:
        self.outgoing += _framed(message)
        self._flush()

    def exchange(self) -> list[Any] | None:
        """Either end is ready. Return what has come in, or None if the spawner has died."""
        if self.outgoing:
            self._flush()
        try:
            data = os.read(self.results, 2**16)
        except BlockingIOError:
            return []
        if not data:
            return None
        messages, data = [], self.incoming + data
        while len(data) >= (end := 4 + int.from_bytes(data[:4], "big")):
            messages.append(marshal.loads(data[4:end]))
            data = data[end:]
        self.incoming = data
        return messages

    def close(self) -> None:
        self.poller.unregister(self.results)
        if self.is_backed_up:
            self.poller.unregister(self.orders)
        os.close(self.orders)
        os.close(self.results)

    def _flush(self) -> None:
        try:
            self.outgoing = self.outgoing[os.write(self.orders, self.outgoing) :]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # Its death shows on the other pipe.
            self.outgoing = b""
        if self.outgoing and not self.is_backed_up:
            self.poller.register(self.orders, select.EPOLLOUT)
        elif self.is_backed_up and not self.outgoing:
            self.poller.unregister(self.orders)
        self.is_backed_up = bool(self.outgoing)
