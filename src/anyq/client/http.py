"""Just the HTTP that our own server speaks. Importing `http.client` would take as long as four interpreter starts."""

from __future__ import annotations

import socket


class Connection:
    """Every method raises OSError if the server is not there, or goes away."""

    def __init__(self, connection: socket.socket, host: str = "anyq") -> None:
        self._socket = connection
        self._host = host
        self._replies = connection.makefile("rb")

    def request(
        self, method: str, target: str, body: bytes, timeout_s: float, authorization: str | None = None
    ) -> tuple[int, dict[bytes, bytes], bytes]:
        """The reply's status, its headers by their names in lower case, and its content."""
        self._socket.settimeout(timeout_s)
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._host}\r\n"
        head += f"Authorization: {authorization}\r\n" if authorization else ""
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self._socket.sendall(head.encode() + body)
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
