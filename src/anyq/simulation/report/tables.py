"""The rows of the report's tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anyq.simulation.report.timelines import span_s
from anyq.simulation.report.wording import show_amount, show_share
from anyq.simulation.results import GroupResult, Result
from anyq.units import show_seconds

_NOTHING = "–"
_show_count = "{:,.0f}".format


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[str]  # One for each result.
    best: str | None = None  # The text of the cells to mark.
    is_detail: bool = False  # Of the row above.


@dataclass(frozen=True)
class GroupRow:
    result_name: str
    figures: GroupResult
    mean_cores: float


def compare(results: list[Result]) -> dict[str, list[Row]]:
    """Rows under their headings."""

    def ranked(
        label: str,
        read: Callable[[Result], float],
        show: Callable[[float], str] = show_amount,
        pick: Callable[[Sequence[float]], float] = min,
        needs_jobs: bool = False,
    ) -> Row:
        cells = [_NOTHING if needs_jobs and not result.jobs else show(read(result)) for result in results]
        # Running nothing is not a way to win, and a difference too small to show is not one either.
        rivals = [read(result) for result in results if result.jobs]
        return Row(label, cells, show(pick(rivals)) if len(set(map(show, rivals))) > 1 else None)

    def by_cause(label: str, read: Callable[[Result], dict[str, int]]) -> list[Row]:
        causes = dict.fromkeys(cause for result in results for cause in read(result))
        return [
            ranked(label, lambda result: sum(read(result).values()), _show_count),
            *(
                Row(cause, [_show_count(read(result).get(cause, 0)) for result in results], is_detail=True)
                for cause in causes
            ),
        ]

    return {
        "Waiting": [
            ranked("Mean wait", lambda result: result.mean_wait_s, show_seconds, needs_jobs=True),
            ranked("Longest wait", lambda result: result.max_wait_s, show_seconds, needs_jobs=True),
            ranked(
                "Mean bounded slowdown", lambda result: result.mean_bounded_slowdown, "{:,.2f}".format, needs_jobs=True
            ),
        ],
        "Work": [
            Row("Cores", [_show_count(result.cpus) for result in results]),
            ranked("Utilisation", lambda result: result.utilisation, show_share, max),
            Row("Jobs that finished", [_show_count(result.jobs) for result in results]),
            *by_cause("Jobs that never ran", lambda result: result.never_ran),
            *by_cause("Jobs that started but never finished", lambda result: result.never_finished),
            ranked("Preemptions", lambda result: result.preemptions, _show_count),
            ranked("Suspensions", lambda result: result.suspensions, _show_count),
        ],
        "Core-hours lost to": [
            ranked("Draining", lambda result: result.drained_core_hours),
            ranked("Preemption", lambda result: result.preempted_core_hours),
            ranked("Failures", lambda result: result.failed_core_hours),
            ranked("Idle pilots", lambda result: result.idle_pilot_core_hours),
        ],
    }


def by_group(results: list[Result], groups: list[str]) -> dict[str, list[GroupRow]]:
    """Empty if no job has a group."""
    rows = {
        group: [
            GroupRow(result.name, figures, figures.core_hours * 3600 / (span_s(result.timeline) or 1))
            for result in results
            if (figures := result.by_group.get(group))
        ]
        for group in groups
    }
    return rows if any(groups) else {}
