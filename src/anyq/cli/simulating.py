"""`anyq simulate`."""

import contextlib
import gc
import os
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from itertools import compress
from pathlib import Path

import msgspec

from anyq import config
from anyq.cli import options, text
from anyq.cli.accounting import NO_GROUP
from anyq.cli.submitting import say
from anyq.errors import InputError
from anyq.paths import Paths
from anyq.simulation import scenario, traces
from anyq.simulation.results import Result
from anyq.simulation.run import Simulation
from anyq.simulation.scenario import Scenario
from anyq.simulation.workload import Workload
from anyq.units import counted, show_seconds

FIRST_PROGRESS_S, MAX_PROGRESS_GAP_S = 3, 60  # Off a terminal. Between the two, each gap is twice the last.


def simulate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        help="Standard Workload Format, or what sacct, condor_history or `anyq history` prints",
    )
    site = parser.add_mutually_exclusive_group().add_argument
    site("--config", action="append", metavar="FILE", help="an anyq.toml; repeat it to compare (default: your own)")
    site("--cpus", action="append", type=options.at_least(1), metavar="N", help="one pool of N cores, and no groups")
    add("--by-site", action="store_true", help="share --cpus out among the trace's sites, each keeping its own jobs")
    add("--policy", action="append", metavar="NAME", help="default, easy, fifo or a plug-in; repeat it to compare")
    add("--report", metavar="FILE", help="also write an HTML report with plots")
    add("--seed", type=options.at_least(0), default=0, metavar="N", help="for queue delays and failures")
    options.add_json(parser)


def simulate(arguments: Namespace) -> int:
    if arguments.report:
        _check_report(arguments)
    workload = traces.read(arguments.trace)
    simulations = [Simulation(each, workload, arguments.seed) for each in _scenarios(arguments, workload)]
    has_groups = [bool(each.scenario.config.groups) for each in simulations]
    say(*(f"left out {counted(count, 'record')}: {reason}" for reason, count in workload.left_out.items()))
    gc.freeze()
    gc.set_threshold(100_000)
    results = []
    while simulations:
        with _progress(simulations[0].scenario.name, len(workload.jobs)) as progress:
            results.append(simulations.pop(0).run(progress))
    for result in results:
        say(*_left_over(result))
    if arguments.json:
        views = [
            {name: value for name, value in msgspec.to_builtins(each).items() if name != "timeline"} for each in results
        ]
        text.print_json(views if len(views) > 1 else views[0])
    else:
        _print(results)
        _print_groups(results, {name for each in compress(results, has_groups) for name in each.by_group})
    if arguments.report:
        from anyq.simulation import report

        page = report.render(os.path.basename(arguments.trace), workload, results)
        try:
            Path(arguments.report).write_text(page, "utf-8", "backslashreplace")
        except OSError as error:
            raise InputError(f"--report: {arguments.report} cannot be written: {error.strerror}") from error
        say(f"wrote {arguments.report}")
    return 0


def _check_report(arguments: Namespace) -> None:
    """Before the run, which may be long."""
    path = arguments.report
    if os.path.isdir(path):
        raise InputError(f"--report: {path} is a folder; name a file, as in {os.path.join(path, 'report.html')}")
    if not os.path.exists(path):
        folder = os.path.dirname(path) or "."
        if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise InputError(f"--report: {path} cannot be written; is its folder there?")
        return
    inputs = dict.fromkeys([*(arguments.config or ()), Paths().config], "a configuration")
    for other, what in (inputs | {arguments.trace: "the trace"}).items():
        if os.path.exists(other) and os.path.samefile(path, other):
            raise InputError(f"--report: {path} is {what}, and would be overwritten; name another file")
    if not os.access(path, os.W_OK):
        raise InputError(f"--report: {path} cannot be written; it is read-only")


def _scenarios(arguments: Namespace, workload: Workload) -> list[Scenario]:
    paths, sizes = arguments.config or [], arguments.cpus or []
    if arguments.by_site and paths:
        raise InputError(
            "--by-site goes with --cpus; in a configuration, a pool that is named after a site gets its jobs"
        )
    if not paths and not sizes:
        if not arguments.by_site and config.read(Paths().config).pools:
            paths = [Paths().config]
        elif workload.cpus:
            sizes = [workload.cpus]
        else:
            raise InputError("the trace does not say how large its machine was; give --cpus N or --config FILE")
        say(f"simulating {paths[0] if paths else counted(sizes[0], 'core') + ', as the trace says'}")
    sites = [scenario.of_sites(each, workload) if arguments.by_site else scenario.of_cores(each) for each in sizes]
    sites += map(scenario.of_file, paths)
    if len({each.name for each in sites}) < len(sites):
        for site, name in zip(sites, paths or [counted(each, "core") for each in sizes], strict=True):
            site.name = name
    policies = [name.strip() for each in arguments.policy or () for name in each.split(",")]
    found = [site.under(rules) for site in sites for rules in policies]
    for each in found:
        each.name = each.config.policy.rules if len(sites) == 1 else f"{each.name}, {each.config.policy.rules}"
    return found or sites


@contextlib.contextmanager
def _progress(name: str, jobs: int) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        gap_s = FIRST_PROGRESS_S
        due_at = time.monotonic() + gap_s

        def tell(done: int) -> None:
            nonlocal due_at, gap_s
            if (now := time.monotonic()) >= due_at:
                say(f"{name}: {done:,} of {counted(jobs, 'job')} ended")
                gap_s = min(2 * gap_s, MAX_PROGRESS_GAP_S)
                due_at = now + gap_s

        yield tell
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(escape(text.clean(name)), total=jobs)
        yield lambda done: bar.update(task, completed=done)


def _left_over(result: Result) -> Iterator[str]:
    for fate, causes in (("never ran", result.never_ran), ("started but never finished", result.never_finished)):
        for cause, count in causes.items():
            clause = f"they {cause}" if count > 1 else "it " + re.sub("^were ", "was ", cause)
            yield f"{result.name}: {counted(count, 'job')} {fate}: {clause}"


def _print(results: list[Result]) -> None:
    figures: dict[str, Callable[[Result], str]] = {
        "jobs": lambda each: f"{each.jobs:,}",
        "mean wait": lambda each: show_seconds(each.mean_wait_s) if each.jobs else "-",
        "longest wait": lambda each: show_seconds(each.max_wait_s) if each.jobs else "-",
        "mean bounded slowdown": lambda each: f"{each.mean_bounded_slowdown:,.1f}" if each.jobs else "-",
        "utilisation": lambda each: f"{each.utilisation:.1%}",
    }
    rows = [(name, *map(show, results)) for name, show in figures.items()]
    losses = {
        "preemptions": "preemptions",
        "suspensions": "suspensions",
        "core-hours lost to preemption": "preempted_core_hours",
        "core-hours lost to draining": "drained_core_hours",
        "core-hours lost to failures": "failed_core_hours",
        "core-hours idle in pilots": "idle_pilot_core_hours",
    }
    for name, field in losses.items():
        if any(getattr(each, field) for each in results):
            rows.append((name, *(f"{getattr(each, field):,.0f}" for each in results)))
    text.print_table([" ", *(text.clean(each.name) for each in results)], rows)


def _print_groups(results: list[Result], groups: set[str]) -> None:
    rows = []
    for name in sorted(
        groups, key=lambda each: [part.zfill(20) if part.isdigit() else part for part in each.split(".")]
    ):
        for result in results:
            if own := result.by_group.get(name):
                waits = [show_seconds(each) if own.jobs else None for each in (own.mean_wait_s, own.max_wait_s)]
                hours = f"{own.core_hours:,.{0 if own.core_hours >= 100 else 1}f}"
                rows.append([name or NO_GROUP, *[result.name] * (len(results) > 1), f"{own.jobs:,}", hours, *waits])
    if rows:
        print()
        heads = ["group", *["under"] * (len(results) > 1), "jobs", "core-hours", "mean wait", "longest wait"]
        text.print_table(heads, rows)
