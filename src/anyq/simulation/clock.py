"""Virtual time."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

START = 864_000.0  # The core takes 0 for "never".


class Clock:
    """Events come by time, and then in the order in which they were planned."""

    def __init__(self) -> None:
        self.now = START
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._count = 0

    def at(self, moment: float, action: Callable[..., object], *arguments: Any) -> None:
        self._count += 1
        heappush(self._events, (moment, self._count, action, arguments))

    def next_moment(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def advance(self, moment: float) -> None:
        self.now, events = max(self.now, moment), self._events
        while events and events[0][0] <= self.now:
            _, _, action, arguments = heappop(events)
            action(*arguments)
