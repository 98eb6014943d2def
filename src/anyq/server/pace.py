"""A rate that several coroutines keep to together."""

import asyncio
import time


class Pace:
    def __init__(self, every_s: float) -> None:
        self._every_s, self._free_at = every_s, 0.0

    async def turn(self) -> None:
        at = max(self._free_at, time.monotonic())
        self._free_at = at + self._every_s
        await asyncio.sleep(at - time.monotonic())
