"""Waits by job size, lined up across results."""

from dataclasses import dataclass

from anyq.simulation.report.axes import Axis, wait_axis
from anyq.simulation.results import Result, Waits


@dataclass(frozen=True)
class WaitPlot:
    x: Axis
    by_size: dict[str, list[Waits | None]]  # One entry for each result: None where it ran no job of that size.


def plot_waits(results: list[Result]) -> WaitPlot | None:
    """None if no job ran."""
    ran = [{size: waits for size, waits in result.by_size.items() if waits.jobs} for result in results]
    sizes = sorted({size for by_size in ran for size in by_size}, key=lambda size: int(size.partition("-")[0]))
    if not sizes:
        return None
    longest_s = max(waits.p95_wait_s for by_size in ran for waits in by_size.values())
    return WaitPlot(wait_axis(longest_s), {size: [by_size.get(size) for by_size in ran] for size in sizes})
