"""Stands between a user's commands and their server, and keeps back one answer."""

import contextlib
import socket
import threading

from anyq.agent import dial


def _message(source):
    """One request or answer, whole. It is empty if the other side has gone."""
    head = b""
    length = 0
    while (line := source.readline()).strip():
        head += line
        if line.lower().startswith(b"content-length:"):
            length = int(line.partition(b":")[2])
    return head and head + line + source.read(length)


class Relay:
    """The server answers the first request that begins with `request`. That answer waits for `deliver` or `lose`."""

    def __init__(self, user, request):
        self.env = {"ANYQ_SERVER": str(user.root / "relay.sock")}
        self.has_answer = threading.Event()
        self._request = request.encode()
        self._server = str(user.home / "state/server.sock")
        self._is_decided = threading.Event()
        self._is_lost = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.env["ANYQ_SERVER"])
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def deliver(self):
        self._is_decided.set()

    def lose(self):
        self._is_lost = True
        self._is_decided.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lose()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            dial.at_home(self._server) as server,
            client.makefile("rb") as requests,
            server.makefile("rb") as answers,
        ):
            while request := _message(requests):
                server.sendall(request)
                answer = _message(answers)
                if request.startswith(self._request) and not self.has_answer.is_set():
                    self.has_answer.set()
                    self._is_decided.wait()
                    if self._is_lost:
                        return
                if not answer:
                    return
                client.sendall(answer)
