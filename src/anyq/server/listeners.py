"""The sockets on which the HTTP routes are served."""

import asyncio
import contextlib
import os
import socket
import stat
import struct
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from anyq.agent.relay import listening_socket
from anyq.config.server import Https, ServerConfig
from anyq.errors import InputError
from anyq.server import accepting
from anyq.server.guard import BY_SOCKET

DEFAULT_HTTPS_PORT = 7443
MAX_CONNECTIONS_EACH = 1000  # Of one uid, or from one address.
MAX_HEAD_BYTES = 2**17
FIRST_REQUEST_S = 30

_ON_BEHALF = b"uid "

Greeter = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class _Protocol(HttpToolsProtocol):
    """Tells the application the uid at the other end of a Unix socket, and bounds what a stranger can hold."""

    open: dict[object, int] = {}  # noqa: RUF012

    def __init__(self, greet: Greeter, **settings: Any) -> None:
        super().__init__(**settings)
        self._greet: Greeter | None = greet  # Until the first bytes have come.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        ours = transport.get_extra_info("socket")
        if ours.family == socket.AF_UNIX:
            self.client = (BY_SOCKET, uid_at_the_other_end(ours))
        self._may_stay = accepting.may_stay(ours.fileno())
        self._head_bytes, self._is_in_head = 0, True
        self._count(self.client if ours.family == socket.AF_UNIX else self.client and self.client[0])

    def _count(self, peer: object) -> None:
        self._peer, self._deadline = peer, self.loop.call_later(FIRST_REQUEST_S, self.transport.close)
        self.open[self._peer] = self.open.get(self._peer, 0) + 1
        if self.client == (BY_SOCKET, os.geteuid()):
            self._deadline.cancel()
        elif self.open[self._peer] > MAX_CONNECTIONS_EACH:
            self.transport.close()

    def _uncount(self) -> None:
        self._deadline.cancel()
        if left := self.open.pop(self._peer) - 1:
            self.open[self._peer] = left

    def connection_lost(self, exc: Exception | None) -> None:
        self._uncount()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._greet and data.startswith(_ON_BEHALF) and self.client == (BY_SOCKET, os.geteuid()):
            line, _, data = data.partition(b"\n")
            self._uncount()
            self.client = (BY_SOCKET, int(line.removeprefix(_ON_BEHALF)))
            self._count(self.client)
            if not data or self.transport.is_closing():
                return
        greet, self._greet = self._greet, None
        if greet and data.startswith(b"{"):  # No request begins so. It is an executor or a worker, with its secret.
            self._hand_over(asyncio.StreamReaderProtocol(asyncio.StreamReader(2**20), greet), data)
            return
        super().data_received(data)
        self._head_bytes += len(data) * self._is_in_head
        if self._head_bytes > MAX_HEAD_BYTES + len(data):
            self.send_400_response("the request's head is too long")

    def _hand_over(self, heir: asyncio.Protocol, data: bytes) -> None:
        self.connection_lost(ConnectionResetError())  # Without an error, this would close the transport.
        self.transport.set_protocol(heir)
        heir.connection_made(self.transport)
        heir.data_received(data)

    def on_message_begin(self) -> None:
        self._head_bytes, self._is_in_head = 0, True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_head = False
        self._deadline.cancel()
        if not self._may_stay:
            self.url = accepting.with_short_wait(self.url)
        super().on_headers_complete()
        if self.cycle and not self._may_stay:
            self.cycle.keep_alive = False


def uid_at_the_other_end(ours: socket.socket) -> int:
    _, uid, _ = struct.unpack("iII", ours.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(uid)


def on_behalf_of(uid: int) -> bytes:
    """With these first bytes, the server's own account gives a connection to that user."""
    return b"%b%d\n" % (_ON_BEHALF, uid)


class HttpServer(uvicorn.Server):
    def __init__(self, app: Any, greet: Greeter, sockets: list[socket.socket], https: Https | None = None) -> None:
        settings = uvicorn.Config(
            app,
            http=partial(_Protocol, greet),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=300 if https else 3600,
            timeout_graceful_shutdown=1,
            ssl_certfile=https.certificate if https else None,
            ssl_keyfile=https.key if https else None,
            ssl_ciphers="DEFAULT",
        )
        try:
            settings.load()
        except OSError as error:
            raise InputError(f"server.https: cannot use the certificate and key: {error.strerror}") from error
        super().__init__(settings)
        self.sockets = sockets
        self._accepting: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """The event loop's own listener would drop clients when descriptors run out."""
        await super().startup([])
        settings: dict[str, Any] = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        protocol = partial(self.config.http_protocol_class, **settings)
        self._accepting = [
            asyncio.create_task(accepting.accept(listener, protocol, self.config.ssl, self.server_state.connections))
            for listener in self.sockets
        ]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def servers(
    app: Any, greet: Greeter, own: socket.socket, settings: ServerConfig, public: socket.socket | None = None
) -> list[HttpServer]:
    """`public` is the socket that this server has had as a standby, with the callers that wait on it."""
    if public and not (settings.shared and public.getsockname() == settings.socket):
        public.close()
        public = None
    found = [HttpServer(app, greet, [own, public or public_socket(settings.socket)] if settings.shared else [own])]
    if settings.https:
        found.append(HttpServer(app, greet, [_on_the_network(settings.https.listen)], settings.https))
    return found


def check(settings: ServerConfig) -> None:
    """Raise InputError unless this host has the addresses and the certificate."""

    async def nobody(_scope: object, *_: object) -> None: ...

    if settings.https:
        HttpServer(nobody, nobody, [], settings.https)
    for key, listen in (("listen", settings.listen), ("https.listen", settings.https and settings.https.listen)):
        try:
            if listen:
                listening_socket(_host_and_port(listen)[0].strip("[]"))[0].close()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise InputError(f"server.{key}: cannot listen on {listen}: {cause}; 0.0.0.0 suits every host") from error


def _host_and_port(listen: str) -> tuple[str, str]:
    host, _, port = listen.rpartition(":") if ":" in listen else (listen, "", "")
    return host, port


def public_socket(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        folder = os.stat(os.path.dirname(path))
        if folder.st_mode & 0o022 or folder.st_uid not in (0, os.geteuid()):
            raise InputError(f"server.socket: others may write to the folder of {path}, and so pose as the server")
        with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path):
                os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o666)
    except OSError as error:
        raise InputError(f"server.socket: cannot listen on {path}: {error.strerror or error}") from error
    return listener


def _on_the_network(listen: str) -> socket.socket:
    host, port = _host_and_port(listen)
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port or DEFAULT_HTTPS_PORT)), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"server.https.listen: cannot listen on {listen}: {error}") from error
