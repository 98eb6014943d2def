"""Connections to another server's door, by a name that may also lead to its standbys."""

import asyncio
import hashlib
import socket
import ssl

from anyq.agent.dial import AGAIN_S, DOUBT_S, HEAD_START_S, Whereabouts
from anyq.agent.relay import Stream
from anyq.limits import MAX_REQUEST_BYTES
from anyq.pools.adapter import PoolUnreachable

Address = tuple[str, int]

CONNECT_S = 10


class Dialler:
    def __init__(self, pinned_by: str, timeout_s: float = CONNECT_S) -> None:
        """`pinned_by` is the file that names the server's certificate."""
        self._pinned_by, self._timeout_s = pinned_by, min(timeout_s, CONNECT_S)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._context.check_hostname, self._context.verify_mode = False, ssl.CERT_NONE  # The pin does instead.
        self._last_address: Address | None = None
        self._open: dict[asyncio.WriteTransport, Address] = {}  # Only if there is another address to go to.
        self._watch: asyncio.Task[None] | None = None

    async def dial(self, host: str, port: int, pin: str) -> Stream:
        """Raises PoolUnreachable."""
        addresses = await self._addresses(host, port)
        stream = await self._race(addresses, pin)
        self._last_address = stream[1].get_extra_info("peername")[:2]
        if len(addresses) > 1:
            self._open[stream[1].transport] = stream[1].get_extra_info("peername")
            if self._watch is None or self._watch.done():
                self._watch = asyncio.create_task(self._leave_the_deposed(Whereabouts(addresses, self._context, pin)))
        return stream

    async def _race(self, addresses: list[Address], pin: str) -> Stream:
        """While one address keeps us waiting, those that have refused are tried again."""
        tries = {
            asyncio.create_task(self._connect(each, pin, n * HEAD_START_S)): each for n, each in enumerate(addresses)
        }
        problems: dict[Address, str] = {}
        try:
            while len(problems) < len(addresses):
                ended = (await asyncio.wait(tries, return_when=asyncio.FIRST_COMPLETED))[0].pop()
                address = tries.pop(ended)
                try:
                    return ended.result()
                except PoolUnreachable as error:
                    problems[address] = str(error)
                    tries[asyncio.create_task(self._connect(address, pin, AGAIN_S))] = address
            raise PoolUnreachable("; ".join(problems.values()))
        finally:
            for each in tries:
                if not each.cancel() and not each.cancelled() and not each.exception():
                    each.result()[1].transport.abort()

    async def _addresses(self, host: str, port: int) -> list[Address]:
        """The one that answered last comes first."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise PoolUnreachable(f"{host}: {_cause(error)}") from error
        return sorted({(str(each[4][0]), port) for each in found}, key=lambda each: (each != self._last_address, each))

    async def _connect(self, address: Address, pin: str, delay_s: float) -> Stream:
        await asyncio.sleep(delay_s)
        host, port = address
        try:
            async with asyncio.timeout(self._timeout_s):
                stream = await asyncio.open_connection(host, port, ssl=self._context, limit=MAX_REQUEST_BYTES)
        except (OSError, OverflowError) as error:
            raise PoolUnreachable(f"{host}:{port}: {_cause(error)}") from error
        certificate = stream[1].get_extra_info("ssl_object").getpeercert(True)
        if hashlib.sha256(certificate or b"").hexdigest() != pin:
            stream[1].transport.abort()
            raise PoolUnreachable(f"{host}:{port} is not the server that wrote {self._pinned_by}")
        return stream

    async def _leave_the_deposed(self, where: Whereabouts) -> None:
        """A frozen server closes no connection, so calls and depots would wait out their timeouts."""
        while self._open:
            await asyncio.sleep(DOUBT_S)
            self._open = {transport: peer for transport, peer in self._open.items() if not transport.is_closing()}
            for peer in set(self._open.values()):
                if await asyncio.to_thread(where.has_left, peer):
                    for transport in [each for each, its in self._open.items() if its == peer]:
                        transport.abort()


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or "no answer"
