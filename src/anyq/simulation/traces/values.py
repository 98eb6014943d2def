"""Single values of a record, within bounds that no real trace reaches."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from anyq.simulation.traces.source import BadTrace

MAX_DATE_S = 10**10  # The year 2286.
MAX_DURATION_S = 10**9
MAX_COUNT = 10**8
MAX_MEMORY_MIB = 2**40
MAX_PRIORITY = 2**31
MAX_NAME_CHARS = 1000

_MAX_REMEMBERED = 100_000

Value = TypeVar("Value")


class Remembered(dict[str, Value]):
    """Converts each distinct text once. A trace repeats a few, and its jobs then share the results."""

    def __init__(self, convert: Callable[[str], Value]) -> None:
        self._convert = convert

    def __missing__(self, text: str) -> Value:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        value = self[text] = self._convert(text)
        return value


def number(value: object, what: str, most: float, least: float = 0) -> float:
    try:
        result = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        result = math.nan
    if not least <= result <= most:
        raise BadTrace(f"{what} is {value!r:.60}, not a number from {least:,} to {most:,}")
    return result


def count(value: object, what: str, most: float = MAX_COUNT) -> int:
    return math.ceil(number(value, what, most))


def time_limit(value: object, what: str, unit_s: int = 1) -> int | None:
    """Systems write "no limit" as 0, or as the largest number that they can hold."""
    seconds = math.ceil(number(value, what, 2**64) * unit_s)
    return seconds if 0 < seconds <= MAX_DURATION_S else None


def name(text: str) -> str:
    """Bytes that are not UTF-8 become escapes, so that names stay distinct and can be printed."""
    if len(text) > MAX_NAME_CHARS:
        raise BadTrace(f"the name {text:.40}... is longer than {MAX_NAME_CHARS:,} characters")
    return re.sub("[\ud800-\udfff]", lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)
