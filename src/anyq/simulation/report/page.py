"""Fills the page's template."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from anyq.simulation.report import axes, tables, timelines, waits, wording
from anyq.simulation.results import Result
from anyq.simulation.workload import Workload
from anyq.units import counted, show_seconds

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(amount=wording.show_amount, counted=counted, seconds=show_seconds)


def render(trace_name: str, workload: Workload, results: list[Result]) -> str:
    """Report on one result, or compare several that replayed the same workload."""
    first_s, last_s = workload.jobs[0].submitted_at, workload.jobs[-1].submitted_at
    groups = timelines.rank_groups(results)
    colours = timelines.colour_groups(groups)
    time_axis = timelines.shared_time_axis(results, workload.epoch)
    page = _TEMPLATES.get_template("report.html").render(
        trace_name=trace_name,
        workload=workload,
        span_s=last_s - first_s,
        dates=axes.show_dates(first_s, last_s, workload.epoch),
        results=results,
        comparison=tables.compare(results),
        use=timelines.plot_use(results, colours, time_axis),
        waits=waits.plot_waits(results),
        losses=timelines.plot_losses(results, time_axis),
        groups=tables.by_group(results, list(groups)),
        colours=colours,
    )
    # A file name that is not UTF-8 holds surrogates, which could not be written out.
    return page.encode(errors="replace").decode()
