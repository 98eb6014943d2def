"""Carries many agents' connections over one stream. They are under TLS from end to end, so it can read none of them.

A frame is a connection's number, a length, and that many bytes. A length of 0 closes the connection.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import socket
import struct
from collections.abc import Awaitable
from typing import IO, Callable

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

MAX_CONNECTIONS = 10_000
MAX_UNSENT_BYTES = 2**28
_HEAD = struct.Struct("!II")


class Multiplexer:
    def __init__(self, trunk: Stream, dial: Callable[[], Awaitable[Stream]] | None = None) -> None:
        """The end that has `dial` makes a connection for each new number. The other end is given its connections."""
        self.reader, self.writer = trunk
        self.dial = dial
        self.branches: dict[int, asyncio.StreamWriter] = {}
        self.numbers = itertools.count(1)
        self.last_dialled = 0
        self.carriers: set[asyncio.Task[None]] = set()

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        number = next(self.numbers)
        if len(self.branches) < MAX_CONNECTIONS:
            self.branches[number] = writer
            self.writer.write(_HEAD.pack(number, 0))  # For a new number, this opens it.
            await self._carry(number, reader)
        writer.close()

    async def _carry(self, number: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while (data := await reader.read(2**18)) and not self.writer.is_closing():
                self.writer.write(_HEAD.pack(number, len(data)) + data)
                while self.writer.transport.get_write_buffer_size() > 2**22 and not self.writer.is_closing():
                    await asyncio.sleep(0.01)  # Python 3.9 lets only one task wait in `drain`.
        if (branch := self.branches.pop(number, None)) and not self.writer.is_closing():
            branch.close()
            self.writer.write(_HEAD.pack(number, 0))

    async def run(self) -> None:
        """Until the trunk closes."""
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                while True:
                    number, size = _HEAD.unpack(await self.reader.readexactly(_HEAD.size))
                    await self._deliver(number, await self.reader.readexactly(size))
        finally:
            for writer in [self.writer, *self.branches.values()]:
                writer.close()

    async def _deliver(self, number: int, data: bytes) -> None:
        if self.dial is not None and number > self.last_dialled:
            self.last_dialled = number
            reader, self.branches[number] = await self.dial()
            self.carriers.add(carrier := asyncio.create_task(self._carry(number, reader)))
            carrier.add_done_callback(self.carriers.discard)
        elif branch := self.branches.get(number):
            if not data:
                self.branches.pop(number).close()
            elif branch.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                branch.transport.abort()
            elif not branch.is_closing():
                branch.write(data)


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

    async def main() -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), open(0, "rb"))  # noqa: SIM115
        transport, protocol = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, sink)
        multiplexer = Multiplexer((reader, asyncio.StreamWriter(transport, protocol, None, loop)))
        await asyncio.start_server(multiplexer.accept, sock=listener)
        await multiplexer.run()
        os._exit(0)

    asyncio.run(main())
