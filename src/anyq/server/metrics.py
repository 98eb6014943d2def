"""Figures for Prometheus. A label is a state or a name from the configuration: never a user, job or node."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from litestar import get
from litestar.handlers import HTTPRouteHandler

from anyq import __version__
from anyq.core.model import UNFINISHED_STATES, Job, Outcome, TaskState, public_name
from anyq.core.outbox import Outbox
from anyq.server import accounting, census
from anyq.server.site import Site
from anyq.server.slicing import lots_of
from anyq.server.web import Reply

MEDIA_TYPE = "text/plain; version=0.0.4"

# By name: the field of a pool's or a group's view, what to multiply it by, and its meaning.
_OF_POOLS = {
    "nodes": ("nodes", 1, "Nodes."),
    "cpus": ("cpus", 1, "Cores."),
    "free_cpus": ("free_cpus", 1, "Cores that are free."),
    "gpus": ("gpus", 1, "GPUs."),
    "free_gpus": ("free_gpus", 1, "GPUs that are free."),
    "memory_bytes": ("memory_mib", 2**20, "Memory."),
    "free_memory_bytes": ("free_memory_mib", 2**20, "Memory that is free."),
    "running_tasks": ("running", 1, "Tasks that have started there."),
    "pending_tasks": ("pending", 1, "Tasks that were given to it and have not started."),
    "preemptions_total": ("preemptions", 1, "Evictions."),
    "preempted_core_seconds_total": ("preempted_core_hours", 3600, "Work that evictions have thrown away."),
    "drained_core_seconds_total": ("drained_core_hours", 3600, "Cores left idle to make room for wide tasks."),
}
_OF_GROUPS = {
    "cpus": ("cpus", 1, "Cores that the group holds."),
    "gpus": ("gpus", 1, "GPUs that the group holds."),
    "allocation_cpus": ("allocation_cpus", 1, "Cores that it is promised."),
    "borrowed_cpus": ("borrowed_cpus", 1, "Cores that it holds above its allocation."),
    "waiting_tasks": ("waiting_tasks", 1, "Its tasks that wait."),
}


class Figure(NamedTuple):
    """One whose name ends in `_total` is a counter."""

    name: str
    meaning: str
    labels: tuple[str, ...]
    values: Mapping[Any, float]  # By the labels' values.


class Tally:
    """An outlet of the engine, which counts what has been committed since the server started."""

    def __init__(self) -> None:
        self.ended = Counter[tuple[str, Outcome | None]]()
        self.commits, self.commit_s = 0, 0.0

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        if not outbox.jobs:
            return lambda: None
        ended = [(each.pool, each.outcome) for each in outbox.attempts.values() if each.outcome and each.job > 0]
        began = time.monotonic()

        def count() -> None:
            self.ended.update(ended)
            self.commits += 1
            self.commit_s += time.monotonic() - began

        return count

    def restart(self) -> None:
        """What was counted stays committed."""


async def _unfinished_tasks(jobs: list[Job]) -> dict[tuple[str], int]:
    counts = dict.fromkeys(TaskState, 0)
    async for lot in lots_of(jobs):
        for job in lot:
            for state, count in job.tally().items() if job.id > 0 else ():
                counts[state] += count
    return {(state,): counts[state] for state in UNFINISHED_STATES}


def _of_views(label: str, key: str, views: list[Any], table: dict[str, tuple[str, int, str]]) -> Iterator[Figure]:
    for name, (field, factor, meaning) in table.items():
        values = {(view[key],): view[field] * factor for view in views if view[field] is not None}
        yield Figure(f"{label}_{name}", meaning, (label,), values)


async def _figures(site: Site, tally: Tally, jobs: Mapping[str, int]) -> list[Figure]:
    state = site.engine.state
    pools = census.pools(state, site.door.problem)
    groups = [each for each in await accounting.shares(state, site.config, site.owner) if each["kind"] == "group"]
    ended = Counter[tuple[str, Outcome | None]]({(pool["name"], outcome): 0 for pool in pools for outcome in Outcome})
    for (pool, outcome), count in tally.ended.items():
        ended[public_name(pool), outcome] += count
    pilots = {(p["name"], each): p["pilots"][each] for p in pools if "pilots" in p for each in ("pending", "running")}
    tasks = await _unfinished_tasks(list(state.jobs.values()))
    is_up = {(pool["name"],): pool["state"] == "up" for pool in pools}
    return [
        Figure("build_info", "The server's version.", ("version",), {(__version__,): 1}),
        Figure("jobs", "Jobs on record.", ("state",), {(each,): jobs.get(each, 0) for each in TaskState}),
        Figure("tasks", "Tasks that have not ended.", ("state",), tasks),
        Figure("jobs_submitted_total", "Jobs ever submitted.", (), {(): state.counters.job}),
        Figure("tasks_submitted_total", "Tasks ever submitted.", (), {(): state.counters.serial}),
        Figure("attempts_ended_total", "Attempts that have ended.", ("pool", "outcome"), ended),
        Figure("commits_total", "Commits that changed jobs.", (), {(): tally.commits}),
        Figure("commit_seconds_total", "The time that those took.", (), {(): tally.commit_s}),
        Figure(
            "store_bytes", "The store's size.", (), {(): await site.engine.reader.look_up(site.engine.store.used_bytes)}
        ),
        Figure("agents", "Agents that are connected.", (), {(): len(site.agents.connections)}),
        Figure("pool_up", "1 if the pool answers and takes work.", ("pool",), is_up),
        Figure("pool_pilots", "Pilots, with those of batch leases.", ("pool", "state"), pilots),
        *_of_views("pool", "name", pools, _OF_POOLS),
        *_of_views("group", "group", groups, _OF_GROUPS),
    ]


class _Exposition:
    """A collector of prometheus-client, which is imported only when somebody scrapes."""

    def __init__(self, figures: list[Figure]) -> None:
        self.figures = figures

    def collect(self) -> Iterable[Any]:
        from prometheus_client import PROCESS_COLLECTOR, core

        for name, meaning, labels, values in self.figures:
            kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
            family = kind(f"anyq_{name}", meaning, labels=labels)
            for names, value in values.items():
                family.add_metric(names, value)
            yield family
        yield from PROCESS_COLLECTOR.collect()

    def text(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)


def routes(site: Site) -> list[HTTPRouteHandler]:
    site.engine.outlets.append(tally := Tally())

    @get("/metrics", opt={"scope": "read", "media": "text/plain"})
    async def read_metrics() -> Reply:
        """Give figures in Prometheus's text format. No pool is asked for them."""
        jobs = await asyncio.to_thread(site.engine.store.job_counts)
        return Reply(
            await asyncio.to_thread(_Exposition(await _figures(site, tally, jobs)).text), media_type=MEDIA_TYPE
        )

    return [read_metrics]
