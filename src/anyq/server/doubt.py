"""On a shared server, pilots, wrappers and deputies run as a user, who can make them say anything."""

import math
from collections.abc import Iterable
from typing import Any

from anyq.core import lanes
from anyq.core.model import Attempt, End

MAX_TEXT_CHARS = 1000
MAX_NOTES_CHARS = 4000


def storable(value: Any) -> Any:
    """JSON can carry half a surrogate pair, which no store can."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {name: storable(each) for name, each in value.items()}
    return list(map(storable, value)) if isinstance(value, list) else value


def moment(at: float | None, earliest: float, now: float) -> float:
    return now if at is None or math.isnan(at) else min(now, max(earliest, at))


def believable(ends: Iterable[End], attempts: dict[int, Attempt], now: float) -> list[End]:
    """Those that are about `attempts`, with their figures brought within what is possible."""
    found = [end for end in ends if end.attempt in attempts]
    for end in found:
        attempt = attempts[end.attempt]
        end.started_at = attempt.started_at or moment(end.started_at, attempt.assigned_at, now)
        end.ended_at, end.detail = moment(end.ended_at, end.started_at, now), end.detail and end.detail[:MAX_TEXT_CHARS]
        end.exit_code, end.signal = (each if 0 <= (each or 0) < 256 else 255 for each in (end.exit_code, end.signal))
        end.cpu_s, end.peak_mib = (each if 0 <= (each or 0) < 2**40 else None for each in (end.cpu_s, end.peak_mib))
        end.file_notes = end.file_notes and end.file_notes[:MAX_NOTES_CHARS]
        end.logged = end.logged and end.logged[: len("stdout stderr")]
    return found


def temper(news: lanes.Report | lanes.Holdings, attempts: dict[int, Attempt], now: float) -> None:
    """The core ignores what an agent says of other agents' attempts."""
    news.ended, news.finishing = believable(news.ended, attempts, now), []
    if news.host_busy:  # Other users read this. Without it, the tasks that it hands back would be sent again at once.
        news.host_busy = "a pilot is short of disk space, processes or open files"
    starts = news.started if isinstance(news, lanes.Report) else news.running
    starts[:] = [(n, moment(at, attempts[n].assigned_at, now) if n in attempts else now) for n, at in starts]
    if isinstance(news, lanes.Report):
        news.closed = {shape: max(0, count) for shape, count in news.closed.items()}
        news.lag_s = news.lag_s and min(2, max(0, news.lag_s))
