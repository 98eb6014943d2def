"""Just the HTTP that our own server speaks. Importing `http.client` would take as long as four interpreter starts."""

from __future__ import annotations

import io
import socket
import time

from anyq.agent.dial import DOUBT_S

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class _Line(io.RawIOBase):
    """A frozen server closes no connection, so while it is silent we ask now and then whether it has been replaced."""

    def __init__(self, connection: socket.socket, is_deserted: Callable[[], bool]) -> None:
        self.socket, self.is_deserted = connection, is_deserted
        self.timeout_s = 0.0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._patiently(self.socket.recv_into, buffer)

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._patiently(self.socket.send, rest) :]

    def _patiently(self, move: Callable[[Any], int], data: object) -> int:
        deadline = time.monotonic() + self.timeout_s
        while True:
            try:
                return move(data)
            except TimeoutError:
                if self.is_deserted():
                    raise ConnectionResetError("another server has taken over") from None
                if time.monotonic() >= deadline:
                    raise


class Connection:
    """Every method raises OSError if the server is not there, or goes away."""

    def __init__(
        self, connection: socket.socket, host: str = "anyq", is_deserted: Callable[[], bool] = lambda: False
    ) -> None:
        self._socket = connection
        self._host = host
        self._line = _Line(connection, is_deserted)
        self._replies = io.BufferedReader(self._line)

    def request(
        self, method: str, target: str, body: bytes, timeout_s: float, authorization: str | None = None
    ) -> tuple[int, dict[bytes, bytes], bytes]:
        """The reply's status, its headers by their names in lower case, and its content."""
        self.ask(method, target, body, timeout_s, authorization)
        return self.answer()

    def ask(
        self, method: str, target: str, body: bytes, timeout_s: float, authorization: str | None, key: str | None = None
    ) -> None:
        self._line.timeout_s = timeout_s
        self._socket.settimeout(min(timeout_s, DOUBT_S))
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._host}\r\n"
        head += f"Authorization: {authorization}\r\n" if authorization else ""
        head += f"Idempotency-Key: {key}\r\n" if key else ""
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self._line.send(head.encode() + body)

    def answer(self) -> tuple[int, dict[bytes, bytes], bytes]:
        status, headers = self._replies.readline().split()[1:2], {}
        while (line := self._replies.readline()).strip():
            name, _, value = line.partition(b":")
            headers[name.lower()] = value.strip()
        length = headers.get(b"content-length", b"")
        if not (status and status[0].isdigit() and length.isdigit()):
            raise ConnectionResetError("the server closed the connection")
        content = self._replies.read(int(length))
        if len(content) != int(length):
            raise ConnectionResetError("the server closed the connection")
        return int(status[0]), headers, content

    def detach(self) -> socket.socket:
        self._replies.close()
        return self._socket

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
