"""Carries many agents' connections over one. They are under TLS from end to end, so it can read none of them."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import resource
import select
import socket
import time
from typing import IO

from anyq.agent.frames import (
    CLOSE,
    HEAD,
    MAX_BRANCHES,
    MAX_FRAME_BYTES,
    MAX_UNSENT_BYTES,
    OPEN,
    PAUSE,
    PING,
    RESUME,
    take_frames,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio

Stream = tuple["asyncio.StreamReader", "asyncio.StreamWriter"]

PING_EVERY_S = 1.0
LINGER_S = 60  # For a branch that has been closed to take its last bytes.
PAUSE_AT_BYTES = 2**20
CROWD, GATHER_EACH_S, GATHER_S = 100, 1e-5, 0.01  # Among many branches, it waits for more to share a write.
SPARE_DESCRIPTORS = 32


class Trunk:
    """Standard input and output, which are an SSH session. Every method raises OSError once it is lost."""

    def __init__(self, descriptor: int = 0) -> None:
        self.descriptor = descriptor

    def receive(self) -> bytes:
        if not (data := os.read(self.descriptor, 2**18)):
            raise ConnectionResetError("the server closed the connection")
        return data

    def send(self, data: bytes) -> None:
        """It waits, and that slows all the branches to the trunk's pace."""
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(1, rest) :]

    def check(self, silent_s: float) -> None:
        """SSH watches its own connection."""


class _Branch:
    __slots__ = ("descriptor", "has_paused", "is_paused", "number", "unsent")

    def __init__(self, number: int, descriptor: int) -> None:
        self.number, self.descriptor, self.unsent = number, descriptor, bytearray()
        self.is_paused = self.has_paused = False  # By the server; and the server, by it.


class Relay:
    def __init__(self, listener: socket.socket, trunk: Trunk) -> None:
        self.listener, self.trunk, self.poller = listener, trunk, select.epoll()
        self.by_number: dict[int, _Branch] = {}
        self.by_descriptor: dict[int, _Branch] = {}
        self.lingering: dict[_Branch, float] = {}
        self.numbers = itertools.count(1)
        self.received, self.outgoing = bytearray(), bytearray()
        self.unanswered_since: float | None = None
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.capacity = min(MAX_BRANCHES, most - SPARE_DESCRIPTORS)

    def run(self) -> None:
        """Until the trunk is lost, and then raise OSError."""
        self.listener.setblocking(False)
        for descriptor in (self.listener.fileno(), self.trunk.descriptor):
            self.poller.register(descriptor, select.EPOLLIN)
        ping_at = 0.0
        try:
            while True:
                if (now := time.monotonic()) >= ping_at:
                    ping_at = now + PING_EVERY_S
                    self._tend(now)
                is_busy = len(self.outgoing) >= MAX_FRAME_BYTES or self.received
                if self.outgoing:
                    self.trunk.send(bytes(self.outgoing))
                    self.outgoing.clear()
                if len(self.by_number) > CROWD and not is_busy:
                    time.sleep(min(GATHER_S, GATHER_EACH_S * len(self.by_number)))
                self._serve(self.poller.poll(ping_at - now))
        finally:
            for descriptor in self.by_descriptor:
                os.close(descriptor)
            self.poller.close()

    def _tend(self, now: float) -> None:
        self.unanswered_since = self.unanswered_since or now
        self.trunk.check(now - self.unanswered_since)
        self.outgoing += HEAD.pack(0, PING)
        for branch in [each for each, since in self.lingering.items() if now - since > LINGER_S]:
            self._drop(branch)

    def _serve(self, ready: list[tuple[int, int]]) -> None:
        others, outgoing = [], self.outgoing
        for descriptor, events in ready:
            if (branch := self.by_descriptor.get(descriptor)) is None:
                others.append(descriptor)
                continue
            if events != select.EPOLLOUT:
                try:
                    data = os.read(descriptor, MAX_FRAME_BYTES)
                except OSError:
                    data = b""
                if not data:
                    self._drop(branch)
                    continue
                outgoing += HEAD.pack(branch.number, len(data)) + data
            if events & select.EPOLLOUT:
                self._flush(branch)
        if self.trunk.descriptor in others:  # These come last, since they free and take descriptors.
            self._obey()
        if self.listener.fileno() in others:
            self._accept()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with self.listener.accept()[0] as connection:
                    if len(self.by_descriptor) < self.capacity:
                        connection.setblocking(False)
                        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                        branch = _Branch(next(self.numbers), connection.detach())
                        self.by_number[branch.number] = self.by_descriptor[branch.descriptor] = branch
                        self.poller.register(branch.descriptor, select.EPOLLIN)
                        self.outgoing += HEAD.pack(branch.number, OPEN)

    def _obey(self) -> None:
        self.received += self.trunk.receive()
        self.unanswered_since = None
        for number, size, data in take_frames(self.received):
            if (branch := self.by_number.get(number)) is None:
                continue
            if size < OPEN:
                self._deliver(branch, data)
            elif size == CLOSE:
                del self.by_number[number]
                self.lingering[branch] = time.monotonic()
                self._flush(branch)
            else:
                branch.is_paused = size == PAUSE
                self._watch(branch)

    def _deliver(self, branch: _Branch, data: bytearray) -> None:
        if not branch.unsent:
            try:
                del data[: os.write(branch.descriptor, data)]
            except OSError:
                branch.unsent += data  # `_flush` sees to it.
                self._watch(branch)
                return
            if not data:
                return
        branch.unsent += data
        self._watch(branch)
        if len(branch.unsent) > MAX_UNSENT_BYTES:
            self._drop(branch)
        elif len(branch.unsent) > PAUSE_AT_BYTES and not branch.has_paused:
            branch.has_paused = True
            self.outgoing += HEAD.pack(branch.number, PAUSE)

    def _flush(self, branch: _Branch) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del branch.unsent[: os.write(branch.descriptor, branch.unsent)]
        except OSError:
            self._drop(branch)
            return
        if not branch.unsent and branch in self.lingering:
            self._drop(branch)
            return
        if not branch.unsent and branch.has_paused:
            branch.has_paused = False
            self.outgoing += HEAD.pack(branch.number, RESUME)
        self._watch(branch)

    def _watch(self, branch: _Branch) -> None:
        events = select.EPOLLIN * (not branch.is_paused) | select.EPOLLOUT * bool(branch.unsent)
        self.poller.modify(branch.descriptor, events)

    def _drop(self, branch: _Branch) -> None:
        del self.by_descriptor[branch.descriptor]
        os.close(branch.descriptor)
        self.lingering.pop(branch, None)
        if self.by_number.pop(branch.number, None):
            self.outgoing += HEAD.pack(branch.number, CLOSE)


def listening_socket(host: str | None, port: int = 0) -> tuple[socket.socket, str]:
    """On `host`, or else on the address of this machine's name. Also return what others should call it."""
    name = os.uname().nodename
    family, _, _, _, address = min(socket.getaddrinfo(host or name, port, type=socket.SOCK_STREAM))
    is_wildcard = address[0] in ("0.0.0.0", "::")
    return socket.create_server(address[:2], family=family, backlog=1024), name if is_wildcard else str(address[0])


def serve(host: str | None, sink: IO[bytes]) -> None:
    """Say where we listen, and from then on standard input and output are the trunk."""
    listener, name = listening_socket(host)
    sink.write(json.dumps({"value": [name, listener.getsockname()[1]]}).encode() + b"\n")
    sink.flush()
    os.read(0, 1)  # Nothing may follow the answer until it has been read.
    with contextlib.suppress(OSError):
        Relay(listener, Trunk()).run()
    os._exit(0)
