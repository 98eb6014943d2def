"""The one network port, under TLS. It opens only when a pilot, an agent or a client on another host needs it.

A caller checks our certificate against a pin, and then says who it is, with a secret that is good for that name alone.
"""

import asyncio
import contextlib
import datetime
import hashlib
import hmac
import json
import os
import secrets
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from anyq.agent.recipe import Json
from anyq.agent.relay import Stream, listening_socket
from anyq.errors import AnyqError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.paths import Paths, short_path
from anyq.server import bundle
from anyq.server.engine import log
from anyq.server.trunk import Trunk

GREETING_S = 20
MAX_GREETING_BYTES = 1000


class Caller(msgspec.Struct):
    who: str  # "pilot:POOL:ATTEMPT", "agent:POOL:ANY", "relay:ANY", "executor|worker:USER:NAME" or "client".
    secret: str
    ticket: str | None = None
    wants_agent: bool = False  # A VM that has just booted.
    called_at: float = 0  # By our own monotonic clock, whatever it says.


class Door:
    def __init__(self, paths: Paths, receive: Callable[[Caller, Stream], Awaitable[None]]) -> None:
        self.paths, self.receive = paths, receive
        self.roles: dict[str, Callable[[Caller, Stream], Awaitable[None]]] = {}  # Those that others serve.
        self.address: tuple[str, int] | None = None
        self.listen: str | None = None
        self.name: str | None = None  # Of the service, which leads to whichever of its hosts is active.
        self.problem: str | None = None
        self._keys = Path(paths.state, "keys")
        self._folder = os.open(paths.state, os.O_PATH)
        self._servers: list[asyncio.Server] = []
        self._context: ssl.SSLContext | None = None
        self._pin, self._key = "", b""
        self._lock, self._relays_turn = asyncio.Lock(), asyncio.Lock()
        self.roles["relay"] = lambda _, stream: self.carry(stream)

    def credentials(self, who: str) -> Json:
        self._tls()
        return {"who": who, "secret": hmac.new(self._key, who.encode(), "sha256").hexdigest(), "pin": self._pin}

    async def open(self) -> tuple[str, int]:
        """On the port that it had last time if it can, so that agents find it again."""
        async with self._lock:
            if self.address is None:
                host, _, port = (
                    (self.listen or "").rpartition(":") if ":" in (self.listen or "") else (self.listen, "", "")
                )
                remembered = self._keys / "port"
                context, wish = self._tls(), int(port or (remembered.read_text() if remembered.exists() else 0) or 0)
                try:
                    try:
                        listener, name = await asyncio.to_thread(listening_socket, host and host.strip("[]"), wish)
                    except OSError as error:
                        if port or isinstance(error, socket.gaierror):
                            raise
                        listener, name = await asyncio.to_thread(listening_socket, host, 0)
                except OSError as error:
                    self.problem = f"cannot listen on {self.listen or 'this host'}: {error}; see server.listen"
                    raise AnyqError(self.problem) from error
                self.address, self.problem = (self.name or name, listener.getsockname()[1]), None
                remembered.write_text(str(self.address[1]))
                self._servers.append(
                    await asyncio.start_server(self.greet, sock=listener, ssl=context, limit=MAX_REQUEST_BYTES)
                )
                contact = Path(self.paths.contact + ".new")
                contact.write_text(json.dumps({**self.credentials("client"), "addresses": [self.address]}))
                contact.replace(self.paths.contact)
                log.info("listening on %s, port %d", *self.address)
            return self.address

    async def relay_invitation(self) -> Json:
        return self.credentials(f"relay:{secrets.token_hex(4)}") | {"addresses": [await self.open()]}

    async def carry(self, trunk: Stream) -> None:
        """Greet all who call through a relay, until it goes."""
        await Trunk(trunk, self._tls(), self.greet, self._relays_turn).run()

    async def to_api(self) -> Stream:
        return await asyncio.open_unix_connection(short_path(self._folder, "server.sock"))

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        self.address = None
        Path(self.paths.contact).unlink(missing_ok=True)

    async def greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            line, called_at = b"", time.monotonic()
            async with asyncio.timeout(GREETING_S):
                while not line.endswith(b"\n") and len(line) < MAX_GREETING_BYTES:
                    line += await reader.readexactly(1)
            caller = msgspec.json.decode(line, type=Caller)
            caller.called_at = called_at
            if not hmac.compare_digest(caller.secret.encode(), self.credentials(caller.who)["secret"].encode()):
                if not writer.is_closing():
                    writer.write(b'{"refused": "its secret is wrong"}\n')
            elif caller.wants_agent:
                agent = await asyncio.to_thread(bundle.packed)
                if not writer.is_closing():
                    writer.write(b'{"bytes": %d}\n%b' % (len(agent), agent))
                    await writer.drain()
            else:
                await self.roles.get(caller.who.partition(":")[0], self.receive)(caller, (reader, writer))
        except (OSError, ValueError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    def _tls(self) -> ssl.SSLContext:
        if self._context is None:
            identity = self._keys / "identity.pem"
            if not identity.exists():
                self._keys.mkdir(0o700, exist_ok=True)
                with open(os.open(self._keys / "new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.write(_new_identity())
                    os.fsync(file)
                (self._keys / "new").replace(identity)
            key, marker, certificate = identity.read_text().partition("-----BEGIN CERTIFICATE-----")
            self._pin = hashlib.sha256(ssl.PEM_cert_to_DER_cert(marker + certificate)).hexdigest()
            self._key = hashlib.sha256(b"secrets of " + key.encode()).digest()
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.load_cert_chain(identity)
        return self._context


async def join(one: Stream, other: Stream) -> None:
    """Carry bytes both ways until either side ends."""

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(2**18):
                writer.write(data)
                await writer.drain()
        writer.close()

    await asyncio.gather(carry(one[0], other[1]), carry(other[0], one[1]))


def _new_identity() -> bytes:
    from cryptography import x509  # Most servers never listen.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"anyq-{secrets.token_hex(4)}")])
    lifetime = (datetime.datetime(2000, 1, 1), datetime.datetime(9999, 1, 1))
    certificate = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *lifetime)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.sign(key, hashes.SHA256()).public_bytes(pem)
