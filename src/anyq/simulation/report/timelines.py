"""Cores over time, as stacked areas that share their axes and colours from one result to the next."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from anyq.simulation.report import axes
from anyq.simulation.report.axes import Axis
from anyq.simulation.results import Result, Timeline
from anyq.units import counted

_GROUP_COLOURS = 12  # As many as the style sheet has, and as a reader can tell apart.

Stack = dict[str, list[float]]  # Cores at each step, by the class that colours them, from the bottom up.


@dataclass(frozen=True)
class Plots:
    x: Axis
    y: Axis
    legend: dict[str, str]  # Labels by colour.
    outlines: list[dict[str, str]]  # For each result, SVG paths in percent by colour, in the order to paint them.


def rank_groups(results: list[Result]) -> dict[str, float]:
    """Core-seconds over all results, the largest group first."""
    used: dict[str, float] = defaultdict(float, {group: 0 for result in results for group in result.by_group})
    for result in results:
        for group, cores in result.timeline.used.items():
            used[group] += sum(cores) * result.timeline.step_s
    return dict(sorted(used.items(), key=lambda item: (-item[1], item[0])))


def colour_groups(ranked: dict[str, float]) -> dict[str, str]:
    shown = list(ranked)[:_GROUP_COLOURS]
    return dict.fromkeys(ranked, "others") | {group: f"group-{index}" for index, group in enumerate(shown)}


def shared_time_axis(results: list[Result], epoch: float | None) -> Axis:
    # A result in which nothing ran has no times of its own.
    timelines = [result.timeline for result in results if span_s(result.timeline)] or [results[0].timeline]
    start_s = min(timeline.start_s for timeline in timelines)
    return axes.time_axis(start_s, max(timeline.start_s + span_s(timeline) for timeline in timelines), epoch)


def span_s(timeline: Timeline) -> float:
    return timeline.step_s * len(timeline.drained)


def plot_use(results: list[Result], colours: dict[str, str], x: Axis) -> Plots:
    members: dict[str, list[str]] = defaultdict(list)
    for group, colour in colours.items():
        members[colour].append(group)
    legend = {
        colour: counted(len(groups), "other") if len(groups) > 1 else groups[0] or "no group"
        for colour, groups in members.items()
    }
    if list(colours) == [""]:
        legend = {colours[""]: "all jobs"}
    stacks = [
        {colour: _total(used[group] for group in groups if group in used) for colour, groups in members.items()}
        for used in (result.timeline.used for result in results)
    ]
    y = axes.cores_axis(max(_peak(stacks), *(result.cpus for result in results)))
    return Plots(x, y, legend, _outlines(results, stacks, x, y))


def plot_losses(results: list[Result], x: Axis) -> Plots | None:
    """None if no result lost anything."""
    stacks = [{"drained": result.timeline.drained, "preempted": result.timeline.preempted} for result in results]
    if not (peak := _peak(stacks)):
        return None
    y = axes.cores_axis(max(peak, 1))
    return Plots(x, y, {"drained": "draining", "preempted": "preemption"}, _outlines(results, stacks, x, y))


def _total(series: Iterable[list[float]]) -> list[float]:
    return [sum(step) for step in zip(*filter(None, series), strict=True)]


def _peak(stacks: list[Stack]) -> float:
    return max((cores for stack in stacks for cores in _total(stack.values())), default=0)


def _outlines(results: list[Result], stacks: list[Stack], x: Axis, y: Axis) -> list[dict[str, str]]:
    return [_stack_outlines(result.timeline, stack, x, y) for result, stack in zip(results, stacks, strict=True)]


def _stack_outlines(timeline: Timeline, stack: Stack, x: Axis, y: Axis) -> dict[str, str]:
    """Each area reaches down to zero and the lower ones cover it, which leaves no seams between them."""
    tops: list[float] = []
    outlines = {}
    for colour, cores in stack.items():
        if any(cores):
            tops = _total([tops, cores])
            outlines[colour] = _staircase(timeline, tops, x, y)
    return dict(reversed(outlines.items()))


def _staircase(timeline: Timeline, tops: list[float], x: Axis, y: Axis) -> str:
    path = f"M{x.percent(timeline.start_s):g} 100"
    steps = 0
    for height, level_steps in groupby(map(y.percent, tops)):
        steps += len(list(level_steps))
        path += f"V{100 - height:.4g}H{x.percent(timeline.start_s + steps * timeline.step_s):g}"
    return path + "V100Z"
