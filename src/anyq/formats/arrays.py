"""Array indices, written as in `1-1000:2,2000%50`."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.formats.submission import shown
from anyq.limits import MAX_TASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.spec import JobSpec, Overrides


class Array:
    """Raises ValueError if `text` is malformed."""

    def __init__(self, text: str) -> None:
        terms, percent, throttle = text.strip().partition("%")
        if percent and not re.fullmatch("[0-9]{1,9}", throttle):
            raise ValueError(f"{shown(text)} needs a number after the %, as in 1-100%10")
        self.throttle = int(throttle or 0)
        ranges = [_range(term, text) for term in terms.removeprefix("[").removesuffix("]").split(",")]
        if sum(map(len, ranges)) > MAX_TASKS:
            raise ValueError(f"{shown(text)} is more than {MAX_TASKS:,} tasks")
        ranges.sort(key=lambda indices: indices.start)
        if any(ranges[n][-1] >= ranges[n + 1].start for n in range(len(ranges) - 1)):
            ranges = _runs(sorted(set().union(*ranges)))
        self.ranges = ranges
        self.count = sum(map(len, ranges))

    def describe_in(self, job: JobSpec) -> None:
        job["indices"] = [(indices.start, indices[-1], indices.step) for indices in self.ranges]
        if self.throttle:
            job["throttle"] = self.throttle


def array_option(overrides: Overrides) -> Array | None:
    try:
        return Array(overrides["array"]) if "array" in overrides else None
    except ValueError as error:
        raise InputError(f"--array: {error}") from None


def _range(term: str, text: str) -> range:
    found = re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?", term.strip())
    if not found:
        raise ValueError(f"{shown(text)} is not a list of indices; write it like 1-100, 0-20:5,33 or 1-100%10")
    first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
    if last < first or not step:
        raise ValueError(f"{shown(term)} has no indices: a range ascends, in steps of at least 1")
    return range(first, last + 1, step)


def _runs(indices: list[int]) -> list[range]:
    runs = []
    start = 0
    while start < len(indices):
        end = start + 1
        step = indices[end] - indices[start] if end < len(indices) else 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        runs.append(range(indices[start], indices[end - 1] + 1, step))
        start = end
    return runs
