"""Reaching the server: by its socket on its own host, and otherwise over TLS."""

from __future__ import annotations

import json
import os
import socket
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from collections.abc import Generator, Iterable
    from typing import Any

    from anyq.agent.recipe import Json

    Target = tuple[str, int, Any]  # A name, and a family and an address that it stands for.
    Handshake = Generator[tuple[int, int], None, ssl.SSLSocket]  # It yields a descriptor, and what it waits for.

CONNECT_TIMEOUT_S = 5
HEAD_START_S = 0.25  # Of each address over the next.
AGAIN_S = 0.5
DOUBT_S = 2  # After so long without an answer, look whether another server has taken over.


class Unanswered(TimeoutError):
    def __init__(self) -> None:
        super().__init__("it takes connections but does not answer; it is frozen, or waits for its database")


def at_home(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        folder = os.open(os.path.dirname(path), os.O_PATH)
        try:  # A socket's path may have 107 bytes at most, and the state folder's may have more.
            connection.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
        finally:
            os.close(folder)
    except OSError:
        connection.close()
        raise
    return connection


def from_afar(invitation: Json, **purpose: object) -> socket.socket:
    """`invitation` has `addresses` to try, the `pin` of the server's certificate, `who` we are, and our `secret`."""
    connection = Whereabouts.of(invitation).connect(CONNECT_TIMEOUT_S)
    credentials = {"who": invitation["who"], "secret": invitation["secret"], **purpose}
    connection.sendall(json.dumps(credentials).encode() + b"\n")
    return connection


class Whereabouts:
    """All the addresses that some names have. At most one server answers, but a frozen one still takes connections."""

    def __init__(self, addresses: Iterable[tuple[str, int]], context: ssl.SSLContext, pin: str | None = None) -> None:
        self.context, self.pin = context, pin
        self.targets: list[Target] = []
        self.problems: dict[str, OSError] = {}
        for host, port in addresses:
            try:
                found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                self.targets += dict.fromkeys((host, each[0], each[4]) for each in found)
            except OSError as error:
                self.problems[f"{host}:{port}"] = error

    @classmethod
    def of(cls, invitation: Json) -> Whereabouts:
        import ssl  # `anyq submit` uses this module, and seldom this class.

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # The pin does instead.
        return cls(invitation["addresses"], context, str(invitation["pin"]))

    def has_several_hosts(self) -> bool:
        return len(self.targets) > len({family for _, family, _ in self.targets})

    def has_left(self, peer: object) -> bool:
        """Whether it answers at another address, and no longer at this one."""
        others, same = ([each for each in self.targets if (each[2] == peer) is wish] for wish in (False, True))
        return self._answers(others, DOUBT_S) and not self._answers(same, DOUBT_S / 2)

    def _answers(self, targets: list[Target], timeout_s: float) -> bool:
        if connection := self._race(targets, timeout_s):
            connection.close()
        return connection is not None

    def connect(self, timeout_s: float) -> ssl.SSLSocket:
        if connection := self._race(self.targets, timeout_s):
            return connection
        problems = (f"{where}: {error.strerror or error}" for where, error in self.problems.items())
        raise ConnectionError("; ".join(problems) or "it has given no address")

    def _race(self, targets: list[Target], timeout_s: float) -> ssl.SSLSocket | None:
        """While one address keeps us waiting, those that have refused are tried again."""
        import select

        deadline, untried = time.monotonic() + timeout_s, list(targets)
        due: dict[Target, float] = {}
        under_way: dict[Target, tuple[Handshake, tuple[int, int]]] = {}
        next_at = 0.0
        try:
            while (untried or under_way) and (now := time.monotonic()) < deadline:
                poller = select.poll()
                for _, wait in under_way.values():
                    poller.register(*wait)
                ready = dict(poller.poll(50)) if under_way else {}
                turns = [each for each, (_, wait) in under_way.items() if wait[0] in ready]
                turns += [each for each, at in due.items() if at <= now]
                if untried and (now >= next_at or not under_way):
                    turns, next_at = [*turns, untried.pop(0)], now + HEAD_START_S
                for target in turns:
                    due.pop(target, None)
                    handshake = under_way.pop(target)[0] if target in under_way else self._handshake(target)
                    try:
                        under_way[target] = (handshake, wait := next(handshake))
                        is_connected = wait[1] == select.POLLIN
                        self.problems[_shown(target)] = Unanswered() if is_connected else TimeoutError("timed out")
                    except StopIteration as end:
                        return end.value  # type: ignore[no-any-return]
                    except OSError as error:
                        self.problems[_shown(target)], due[target] = error, now + AGAIN_S
            return None
        finally:
            for handshake, _ in under_way.values():
                handshake.close()

    def _handshake(self, target: Target) -> Handshake:
        import hashlib
        import select
        import ssl

        host, family, address = target
        with socket.socket(family) as plain:
            plain.setblocking(False)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                plain.connect(address)
            except BlockingIOError:
                yield plain.fileno(), select.POLLOUT
            if number := plain.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
            name = None if self.pin is not None else host
            connection = self.context.wrap_socket(plain, server_hostname=name, do_handshake_on_connect=False)
        try:
            while True:
                try:
                    connection.do_handshake()
                    break
                except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                    is_reading = isinstance(wish, ssl.SSLWantReadError)
                yield connection.fileno(), select.POLLIN if is_reading else select.POLLOUT
            if self.pin not in (None, hashlib.sha256(connection.getpeercert(True) or b"").hexdigest()):
                raise OSError("it is another server")
        except BaseException:
            connection.close()
            raise
        connection.setblocking(True)
        return connection


def _shown(target: Target) -> str:
    host, _, (address, port, *_) = target
    return f"{host}:{port}" if address == host else f"{host}:{port} ({address})"
