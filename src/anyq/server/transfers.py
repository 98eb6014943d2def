"""Shares a depot's few channels among transfers, so that one job's hung mount holds up no other job."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal

from anyq.pools.adapter import PoolUnreachable
from anyq.server.channel import Channel
from anyq.server.homes import Home
from anyq.server.places import MAX_CHANNELS, Afar

Direction = Literal["send", "fetch"]

AT_ONCE = MAX_CHANNELS - 1  # One is left for the pool's commands...
EACH_WAY = AT_ONCE - 1  # ...and one for the other direction.
STALLED_S = 3.0
HUNG_S = 15.0
LOOK_EVERY_S = 0.25


class _Stalled(Exception):
    """It has left its channel unused for long, and another transfer needs one."""


class Transfers:
    def __init__(self, depot: Afar, home: Home) -> None:
        self._depot = depot
        self._home = home
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._turns_each_way = {"send": asyncio.Semaphore(EACH_WAY), "fetch": asyncio.Semaphore(EACH_WAY)}
        self._waiting = 0

    async def run(self, direction: Direction, *arguments: Any, on_hang: Callable[[], None] | None = None) -> Any:
        """Call the Porter's method of that name. Cancelling this cuts its channel, which stops it.

        One that stalls on this host's files loses its channel, and starts again only when they answer. `on_hang`
        is called again and again once that has lasted for HUNG_S.
        """
        patience_s = STALLED_S
        while True:
            work: asyncio.Task[Any] | None = None
            try:
                with contextlib.suppress(_Stalled):
                    async with self._turn(direction), self._depot.borrowed() as channel:
                        channel.mark_busy()
                        call = self._home.with_depot(channel, self._depot.timeout_s, direction, *arguments)
                        work = asyncio.create_task(call)
                        return await self._watch(work, channel, patience_s, on_hang)
                with contextlib.suppress(OSError, PoolUnreachable):
                    if work is not None:  # It may have no more need of the channel.
                        return await self._watch(work, channel, math.inf, on_hang)
                patience_s *= 2  # So that one on a disk that is only slow gets through in the end.
            finally:
                if work is not None:
                    work.cancel()

    @contextlib.asynccontextmanager
    async def _turn(self, direction: Direction) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            self._waiting += 1
            try:
                await stack.enter_async_context(self._turns_each_way[direction])
                await stack.enter_async_context(self._turns)
            finally:
                self._waiting -= 1
            yield

    async def _watch(
        self, work: asyncio.Task[Any], channel: Channel, patience_s: float, on_hang: Callable[[], None] | None
    ) -> Any:
        while not work.done():
            if on_hang and channel.unused_s() > HUNG_S:
                on_hang()
            if self._waiting and channel.unused_s() > patience_s:
                raise _Stalled
            await asyncio.wait([work], timeout=LOOK_EVERY_S)
        return work.result()
