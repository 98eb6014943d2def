"""Accepts clients without using up the server's file descriptors.

The kernel hands out the lowest free descriptor, so a new connection's number says how many are in use. Up to a first
mark, a client may stay. Beyond it, a client gets one answer, soon, and must connect again. Beyond a second mark,
clients wait in the socket's queue, and the descriptors that are left are for the store, agents and pools.
"""

import asyncio
import contextlib
import os
import re
import resource
import socket
from collections.abc import Callable, Sized
from ssl import SSLContext

BACKLOG = 4096
MOST_RESERVED = 256
ALWAYS_ADMITTED = 8  # So many clients, even if agents have taken all the descriptors below the second mark.
SHORT_WAIT_S = 0.5
PAUSE_S = 0.02


def _marks() -> tuple[int, int]:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    reserved = min(limit // 4, MOST_RESERVED)
    return limit - 2 * reserved, limit - reserved


def may_stay(descriptor: int) -> bool:
    return descriptor < _marks()[0]


def with_short_wait(target: bytes) -> bytes:
    """A request's path and query, in which `wait_s` is at most SHORT_WAIT_S."""

    def shortened(found: re.Match[bytes]) -> bytes:
        return b"%.3f" % min(float(found[0]), SHORT_WAIT_S)

    return re.sub(rb"(?<=[?&]wait_s=)[0-9]+(?:\.[0-9]*)?(?=&|$)", shortened, target)


def _has_room(listener: socket.socket) -> bool:
    try:
        lowest_free = os.dup(listener.fileno())
    except OSError:
        return False
    os.close(lowest_free)
    return lowest_free < _marks()[1]


async def accept(
    listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: SSLContext | None, connected: Sized
) -> None:
    """Until it is cancelled. `connected` has the clients that are being served."""
    loop = asyncio.get_running_loop()
    handshakes: set[asyncio.Task[None]] = set()

    async def set_up(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has gone, or does not speak TLS.
            await loop.connect_accepted_socket(protocol, connection, ssl=tls)

    listener.setblocking(False)
    listener.listen(BACKLOG)
    while True:
        while not _has_room(listener) and len(connected) + len(handshakes) >= ALWAYS_ADMITTED:
            await asyncio.sleep(PAUSE_S)
        try:
            connection, _ = await loop.sock_accept(listener)
        except OSError:  # No descriptor is left at all.
            await asyncio.sleep(PAUSE_S)
            continue
        handshake = asyncio.create_task(set_up(connection))
        handshakes.add(handshake)
        handshake.add_done_callback(handshakes.discard)
