"""Just the HTTP that our own server speaks. Importing `http.client` would take as long as four interpreter starts."""

from __future__ import annotations

import socket


class Connection:
    """Every method raises OSError if the server is not there, or goes away."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._replies = connection.makefile("rb")

    def request(self, method: str, target: str, body: bytes, timeout_s: float) -> tuple[int, bytes]:
        self._socket.settimeout(timeout_s)
        head = (
            f"{method} {target} HTTP/1.1\r\nHost: anyq\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        self._socket.sendall(head.encode() + b"\r\n\r\n" + body)
        status, length = self._replies.readline().split()[1:2], -1
        while (line := self._replies.readline()).strip():
            name, _, value = line.partition(b":")
            if name.lower() == b"content-length":
                length = int(value)
        content = self._replies.read(max(length, 0))
        if not status or len(content) != length:
            raise ConnectionResetError("the server closed the connection")
        return int(status[0]), content

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
