"""Slots that are open but have not started: an exclusive one waits for an empty node, and later ones behind it."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sized
from typing import NamedTuple


class Opening(NamedTuple):
    shape: str
    gpus_each: int
    is_exclusive: bool


class WaitingSlots(deque[Opening]):
    def take_next(self, is_node_empty: bool) -> Opening | None:
        return self.popleft() if self and (is_node_empty or not self[0].is_exclusive) else None

    def take_needless(self, queues: Mapping[str, Sized]) -> list[Opening]:
        """Those for which no task is left."""
        counts: Counter[str] = Counter()
        needless: list[Opening] = []
        for _ in range(len(self)):
            opening = self.popleft()
            counts[opening.shape] += 1
            (self if counts[opening.shape] <= len(queues.get(opening.shape, ())) else needless).append(opening)
        return needless
