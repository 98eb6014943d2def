"""Scales, and ticks at the values that people expect."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count

from anyq.units import show_seconds

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_MOST_TIME_STEPS = 8
_CLOCK_STEPS_S = (
    *(minutes * _MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * _HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * _DAY for days in (1, 2, 4, 7, 14)),
)
_WAIT_TICKS_S = (10, _MINUTE, 10 * _MINUTE, _HOUR, 6 * _HOUR, _DAY, 7 * _DAY, 30 * _DAY, 365 * _DAY)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def percent(self, value: float) -> float:
        """How far along the axis a value lies."""
        if self.logarithmic:
            return round(100 * math.log(max(value / self.low, 1), self.high / self.low), 2)
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def cores_axis(most: float) -> Axis:
    high = (most or 1) * 1.06  # Keeps the capacity line clear of the frame.
    ticks = _multiples(_round_step(high / 5.5), 0, high)
    return Axis(
        "cores", 0, high, {tick: f"{tick / 1000:,g}k" if tick and high > 1e4 else f"{tick:,g}" for tick in ticks}
    )


def wait_axis(longest_s: float) -> Axis:
    high = max(longest_s, _MINUTE) * 1.5
    ticks: dict[float, str] = {tick: show_seconds(tick) for tick in _WAIT_TICKS_S if tick <= high}
    return Axis("wait (logarithmic)", 1, high, {1: "≤1s", **ticks}, logarithmic=True)


def time_axis(start_s: float, end_s: float, epoch: float | None) -> Axis:
    end_s = max(end_s, start_s + _MINUTE)
    dates = show_dates(start_s, end_s, epoch)
    if epoch is None or dates is None:
        return _elapsed_axis(start_s, end_s)
    ticks = _calendar_ticks(epoch + start_s, epoch + end_s)
    return Axis(f"{dates}, UTC", start_s, end_s, {tick - epoch: label for tick, label in ticks.items()})


def show_dates(start_s: float, end_s: float, epoch: float | None) -> str | None:
    """None if the epoch is unknown, or is one that no calendar holds."""
    if epoch is None:
        return None
    try:
        first, last = (_show_moment(epoch + offset, "%d %b %Y") for offset in (start_s, end_s))
    except (OverflowError, OSError, ValueError):
        return None
    return first if first == last else f"{first} to {last}"


def _elapsed_axis(start_s: float, end_s: float) -> Axis:
    span_s = end_s - start_s
    unit, unit_s = ("days", _DAY) if span_s > 3 * _DAY else ("hours", _HOUR) if span_s > 3 * _HOUR else ("minutes", 60)
    span = span_s / unit_s
    ticks = {
        start_s + tick * unit_s: f"{tick:,g}" for tick in _multiples(_round_step(span / _MOST_TIME_STEPS), 0, span)
    }
    return Axis(f"{unit} since the first submission", start_s, end_s, ticks)


def _calendar_ticks(start: float, end: float) -> dict[float, str]:
    for step in _CLOCK_STEPS_S:
        if step * _MOST_TIME_STEPS >= end - start:
            ticks = _multiples(step, start, end)
            return {tick: _show_moment(tick, "%H:%M" if tick % _DAY else "%d %b") for tick in ticks}
    first, last = (12 * day.year + day.month - 1 for day in (_moment(start), _moment(end)))
    steps = (months for months in count(1) if 12 % months == 0 or months % 12 == 0)
    step = next(months for months in steps if months * _MOST_TIME_STEPS >= last - first)
    firsts = (datetime(n // 12, n % 12 + 1, 1, tzinfo=UTC) for n in range(first, last + 1) if n % step == 0)
    return {day.timestamp(): f"{day:%b %Y}" for day in firsts if day.timestamp() >= start}


def _moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def _show_moment(timestamp: float, pattern: str) -> str:
    text = _moment(timestamp).strftime(pattern)
    return text.removeprefix("0") if pattern.startswith("%d") else text


def _round_step(least: float) -> float:
    """The smallest of 1, 2, 5, 10, 20... and their tenths that is large enough."""
    power = 10.0 ** math.floor(math.log10(least))
    return next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
