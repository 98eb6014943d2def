"""Sets of task positions, kept as a flat sorted list: start, stop, start, stop..."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Ranges = list[int]


def spans(ranges: Ranges) -> Iterator[tuple[int, int]]:
    return zip(ranges[::2], ranges[1::2])  # noqa: B905  The keyword alone would double the cost.


def size(ranges: Ranges) -> int:
    return sum(ranges[1::2]) - sum(ranges[::2]) if ranges else 0


def contains(ranges: Ranges, position: int) -> bool:
    return bisect_right(ranges, position) % 2 == 1


def add(ranges: Ranges, start: int, stop: int) -> None:
    low, high = bisect_left(ranges, start), bisect_right(ranges, stop)
    ranges[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)


def within(ranges: Ranges, start: int, stop: int) -> Ranges:
    low, high = bisect_right(ranges, start), bisect_left(ranges, stop)
    return [start] * (low % 2) + ranges[low:high] + [stop] * (high % 2)


def without(ranges: Ranges, others: Ranges) -> Ranges:
    left: Ranges = []
    for start, stop in spans(ranges):
        gaps = [start, *within(others, start, stop), stop]
        left += (edge for gap in spans(gaps) if gap[0] < gap[1] for edge in gap)
    return left


def remove(ranges: Ranges, start: int, stop: int) -> Ranges:
    """Take out the positions from `start` up to `stop`, and return those that were there."""
    removed = within(ranges, start, stop)
    low, high = bisect_left(ranges, start), bisect_right(ranges, stop)
    ranges[low:high] = [start] * (low % 2) + [stop] * (high % 2)
    return removed


def take(ranges: Ranges, count: int) -> list[int]:
    """Take out the lowest `count` positions."""
    taken: list[int] = []
    used = 0
    while used < len(ranges) and len(taken) < count:
        stop = min(ranges[used + 1], ranges[used] + count - len(taken))
        taken += range(ranges[used], stop)
        ranges[used] = stop
        if stop == ranges[used + 1]:
            used += 2
    del ranges[:used]
    return taken


def of(positions: Iterable[int]) -> Ranges:
    ranges: Ranges = []
    for position in sorted(positions):
        add(ranges, position, position + 1)
    return ranges


def union(sets: Iterable[Ranges]) -> Ranges:
    united: Ranges = []
    for span in sorted([span for each in sets if each for span in spans(each)]):
        add(united, *span)
    return united
