"""Values that several systems write alike. Each parser raises ValueError with the cause."""

from __future__ import annotations

import math
import re
import time

from anyq.formats.submission import shown
from anyq.limits import MAX_AMOUNT

NUMBER = r"(?:[0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
MAX_SLOTS = 10_000_000


def count(text: str, least: int = 1) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= MAX_SLOTS:
        raise ValueError(f"{shown(text)} is not a whole number from {least} to {MAX_SLOTS:,}")
    return int(text)


def amount(number: float) -> int:
    if number > MAX_AMOUNT:
        raise ValueError("the amount is too large")
    return math.ceil(number)


def priority(text: str) -> int:
    if not re.fullmatch("[-+]?[0-9]{1,4}", text) or abs(int(text)) > 1024:
        raise ValueError(f"{shown(text)} is not a whole number from -1024 to 1024")
    return int(text)


def yes(text: str) -> bool:
    if text.lower() not in ("y", "yes", "true", "1", "n", "no", "false", "0"):
        raise ValueError(f"{shown(text)} is neither y nor n")
    return text[0].lower() in "yt1"


def site_name(text: str) -> str:
    if not text or re.search("[<>{}$=]", text):
        raise ValueError(f"{shown(text)} is not a name")
    return text


def assignments(text: str) -> list[tuple[str, str | None]]:
    """A list such as `A=1,B,C='x,y'`. The value of a bare name is None."""
    found = []
    for entry in re.findall(r"""(?:(?<==)"[^"]*"|(?<==)'[^']*'|[^,])+""", text):
        name, equals, value = entry.strip().partition("=")
        if not re.fullmatch(r"[A-Za-z_][\w.-]{0,200}", name, re.ASCII):
            raise ValueError(f"{shown(name)} is not a name; quote a value that has commas, as in \"A='1,2'\"")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        found.append((name, (value[1:-1] if is_quoted else value) if equals else None))
    return found


def packed_moment(text: str) -> float:
    """From `[[[[CC]YY]MM]DD]hhmm[.SS]`."""
    found = re.fullmatch(r"((?:[0-9]{2}){2,6})(?:\.([0-5][0-9]))?", text)
    if not found:
        raise ValueError(f"{shown(text)} is not a time; write it as [[[[CC]YY]MM]DD]hhmm[.SS]")
    fields = [int(pair) for pair in re.findall("..", found[1])]
    if len(fields) > 4:
        fields[:-4] = [(fields[0] if len(fields) == 6 else 20) * 100 + fields[-5]]
    return next_moment(fields, int(found[2] or 0))


def next_moment(fields: list[int], second: int = 0) -> float:
    """The next local time that ends in these of year, month, day, hour and minute, in seconds since the epoch."""
    now = time.time()
    left_out = 5 - len(fields)
    whole = [*time.localtime(now)[:left_out], *fields]
    bounds = ((1970, 2999), (1, 12), (1, 31), (0, 23), (0, 59))
    if not all(low <= field <= high for field, (low, high) in zip(whole, bounds, strict=True)):
        raise ValueError("there is no such date and time")

    def seconds() -> float:
        year, month, day, hour, minute = whole
        return max(0, time.mktime((year, month, day, hour, minute, second, 0, 0, -1)))

    if left_out and seconds() < now:
        whole[left_out - 1] += 1
    return seconds()
