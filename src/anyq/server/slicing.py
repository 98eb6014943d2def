"""Long work on the event loop, in slices between which other requests have their turn."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

SLICE_S = 0.001
CHANGES_PER_COMMIT = 100

Item = TypeVar("Item")
Result = TypeVar("Result")


async def sliced(items: Iterable[Item]) -> AsyncIterator[Item]:
    """The state may change between any two, so `items` must not be a view of it."""
    due_at = time.monotonic() + SLICE_S
    for item in items:
        yield item
        if time.monotonic() > due_at:
            await asyncio.sleep(0)
            due_at = time.monotonic() + SLICE_S


def lots_of(items: list[Item], size: int = 1000) -> AsyncIterator[list[Item]]:
    """For items that cost too little to look at the clock for each."""
    return sliced(items[start : start + size] for start in range(0, len(items), size))


async def change_each(
    change: Callable[[Item], Awaitable[Result]], items: Sequence[Item], order: Callable[[Item], int]
) -> list[Result]:
    """Many share each commit. They are begun by `order`, and the results are in the order of `items`."""
    places, results = sorted(range(len(items)), key=lambda place: order(items[place])), dict[int, Result]()
    for start in range(0, len(places), CHANGES_PER_COMMIT):
        some = places[start : start + CHANGES_PER_COMMIT]
        results.update(zip(some, await asyncio.gather(*(change(items[place]) for place in some)), strict=True))
    return [results[place] for place in range(len(items))]
