"""The server's end of a relay's connection. Each caller behind the relay has its own TLS, and costs no descriptor."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any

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
from anyq.agent.relay import Stream
from anyq.agent.service import SILENCE_S
from anyq.limits import MAX_REQUEST_BYTES

Greeter = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

TURN_S, TURN_FRAMES = 0.001, 64  # All relays together get so much before requests have their turn again.
CONGESTED_BYTES = 2**22
_RECORD_BYTES = 2**14


class Trunk:
    def __init__(self, stream: Stream, context: ssl.SSLContext, greet: Greeter, turns: asyncio.Lock) -> None:
        self.reader, self.writer = stream
        self.context, self.greet, self.turns = context, greet, turns
        self.branches: dict[int, Branch] = {}
        self.outgoing = bytearray()
        self._held_back: set[Branch] = set()
        self._relief: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Until the relay goes, or falls silent."""
        received = bytearray()
        try:
            with contextlib.suppress(OSError):
                while data := await asyncio.wait_for(self.reader.read(2**18), SILENCE_S):
                    received += data
                    await self._deliver(received)
        finally:
            self.writer.transport.abort()
            for branch in list(self.branches.values()):
                branch.lose()

    async def _deliver(self, received: bytearray) -> None:
        frames, is_done = take_frames(received), False
        while not is_done:
            async with self.turns:
                deadline = time.perf_counter() + TURN_S
                for count, (number, size, data) in enumerate(frames):
                    if size >= OPEN:
                        self._obey(number, size)
                    elif branch := self.branches.get(number):
                        branch.feed(data)
                    if count == TURN_FRAMES or time.perf_counter() > deadline:
                        break
                else:
                    is_done = True
                await asyncio.sleep(0)

    def _obey(self, number: int, signal: int) -> None:
        branch = self.branches.get(number)
        if signal == PING:
            self.send(HEAD.pack(0, PING))
        elif signal == OPEN and branch is None and len(self.branches) >= MAX_BRANCHES:
            self.send(HEAD.pack(number, CLOSE))
        elif signal == OPEN and branch is None:
            self.branches[number] = Branch(self, number)
        elif signal == CLOSE and branch:
            branch.lose()
        elif branch:
            branch.hold(for_peer=signal == PAUSE)

    def send(self, frame: bytes) -> None:
        if not self.outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self.outgoing += frame

    def _flush(self) -> None:
        data, self.outgoing = self.outgoing, bytearray()
        if not self.writer.is_closing():
            self.writer.write(data)
            if self.writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                self.writer.transport.abort()

    def pace(self, branch: "Branch") -> None:
        """Make the writer of much data wait while the trunk is congested."""
        if self.writer.is_closing():
            return
        if len(self.outgoing) + self.writer.transport.get_write_buffer_size() > CONGESTED_BYTES:
            branch.hold(for_trunk=True)
            self._held_back.add(branch)
            self._relief = self._relief or asyncio.create_task(self._relieve())

    async def _relieve(self) -> None:
        with contextlib.suppress(OSError):
            await self.writer.drain()
        self._relief = None
        while self._held_back:
            self._held_back.pop().hold(for_trunk=False)


class Branch(asyncio.Transport):
    """One caller's connection, as plain text."""

    def __init__(self, trunk: Trunk, number: int) -> None:
        super().__init__()
        self._trunk, self._number, self._is_closed = trunk, number, False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = trunk.context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._holds: dict[str, bool] = {}
        self._excess_bytes = 0
        self._lines, self._is_whole = 0, True  # That the reader has been given; and whether that was all.
        self._shortcut: Callable[[bytes], bool] | None = None
        self._reader = asyncio.StreamReader(MAX_REQUEST_BYTES)
        self._protocol = asyncio.StreamReaderProtocol(self._reader, trunk.greet)
        self._protocol.connection_made(self)

    def offer_to(self, shortcut: Callable[[bytes], bool], lines_read: int) -> None:
        """If nothing is left to read, what comes next goes to `shortcut`, until that declines something.

        Waking a task for each of thousands of heartbeats would cost more than all else.
        """
        self._shortcut = shortcut if self._is_whole and lines_read == self._lines else None

    def feed(self, data: bytearray) -> None:
        self._incoming.write(data)
        try:
            while self._incoming.pending:
                if not (text := self._tls.read(_RECORD_BYTES)):
                    raise ConnectionResetError
                is_whole = text.endswith(b"\n")
                if not (self._shortcut and is_whole and self._shortcut(text)):
                    self._shortcut, self._lines, self._is_whole = None, self._lines + text.count(b"\n"), is_whole
                    self._reader.feed_data(text)
        except ssl.SSLWantReadError:
            pass
        except OSError:
            self.close()
            return
        if self._outgoing.pending:
            self._pass_on()

    def write(self, data: Any) -> None:
        if self._is_closed or not data:
            return
        try:
            self._tls.write(data)
        except ssl.SSLError:
            self.close()
            return
        self._pass_on()
        self._excess_bytes += len(data) if self._holds.get("for_peer") else 0
        if len(data) > _RECORD_BYTES:
            self._trunk.pace(self)

    def _pass_on(self) -> None:
        while self._outgoing.pending:
            data = self._outgoing.read(MAX_FRAME_BYTES)
            self._trunk.send(HEAD.pack(self._number, len(data)) + data)

    def hold(self, **reasons: bool) -> None:
        """Whoever drains its writer waits while any reason holds."""
        was_held = any(self._holds.values())
        self._holds |= reasons
        self._excess_bytes *= self._holds.get("for_peer", False)
        if not self._is_closed and was_held != any(self._holds.values()):
            (self._protocol.resume_writing if was_held else self._protocol.pause_writing)()

    def pause_reading(self) -> None:
        self._trunk.send(HEAD.pack(self._number, PAUSE))

    def resume_reading(self) -> None:
        self._trunk.send(HEAD.pack(self._number, RESUME))

    def get_write_buffer_size(self) -> int:
        """What has been written since its relay asked for a pause."""
        return self._excess_bytes

    def is_closing(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        if not self._is_closed:
            self._trunk.send(HEAD.pack(self._number, CLOSE))
            self.lose()

    abort = close

    def lose(self) -> None:
        self._is_closed, self._shortcut = True, None
        del self._trunk.branches[self._number]
        self._protocol.connection_lost(None)
