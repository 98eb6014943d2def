"""What crosses a relay's one connection, its trunk.

A frame is a branch's number, a length, and that many bytes. A few lengths are signals instead, and have no bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

HEAD = struct.Struct("!QI")
MAX_FRAME_BYTES = 2**16
MAX_BRANCHES = 10_000
MAX_UNSENT_BYTES = 2**28  # For one branch, which is then cut.

OPEN, CLOSE, PAUSE, RESUME, PING = range(2**31, 2**31 + 5)  # The server answers a ping with another.


def take_frames(received: bytearray) -> Iterator[tuple[int, int, bytearray]]:
    """Each whole frame's number, length or signal, and bytes. They are removed when the last has been taken."""
    at, last, unpack = 0, len(received) - HEAD.size, HEAD.unpack_from
    while at <= last:
        number, size = unpack(received, at)
        if size > MAX_FRAME_BYTES and not OPEN <= size <= PING:
            raise ConnectionError("the other end sent something that is no frame")
        start = at + HEAD.size
        stop = start + size if size < OPEN else start
        if stop > len(received):
            break
        yield number, size, received[start:stop]
        at = stop
    del received[:at]
