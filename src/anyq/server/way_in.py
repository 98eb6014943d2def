"""Keeps open the way by which a pool's pilots reach the server, and leaves word of it in their spool."""

import asyncio
import time

from anyq.config import BatchConfig
from anyq.errors import AnyqError
from anyq.pools.adapter import PoolUnreachable
from anyq.server.door import Door
from anyq.server.places import Afar, Here
from anyq.server.threads import in_own_thread


class WayIn:
    def __init__(self, door: Door, place: Here | Afar, config: BatchConfig) -> None:
        self.door, self.place, self.config = door, place, config
        self.is_wanted, self.is_open = asyncio.Event(), asyncio.Event()
        self.tried_since = time.time()  # It has been open since then, or has never been able to open.

    async def keep_open(self) -> None:
        """Return, or raise, if it closes."""
        await self.is_wanted.wait()
        await self.place.call("create")
        try:
            # From elsewhere, this host can be reached only if its owner has said where.
            direct = [await self.door.open()] if self.door.listen or not self.config.is_away else []
        except AnyqError as error:
            raise PoolUnreachable(str(error)) from error
        try:
            if isinstance(self.place, Afar) and self.config.is_away:
                await self._relay(self.place, direct)
            else:
                await self._announce(direct)
                await asyncio.Event().wait()
        finally:
            self.is_open.clear()

    async def _announce(self, addresses: list[tuple[str, int]]) -> None:
        await self.place.call("write", "server", "addresses", addresses)
        self.tried_since = time.time()
        self.is_open.set()

    async def _relay(self, place: Afar, direct: list[tuple[str, int]]) -> None:
        channel = await place.new_channel()
        try:
            host, port = await in_own_thread(channel.call, "relay", self.config.relay_listen)
            trunk = await asyncio.open_connection(sock=channel.socket.dup())
            trunk[1].write(b"\n")
            await self._announce([(host, port), *direct])
            await self.door.carry(trunk)
        finally:
            channel.close()
