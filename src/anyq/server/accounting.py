"""What `anyq shares`, `usage` and `history` show."""

import asyncio
import functools
import time
from collections import Counter, defaultdict
from functools import partial
from typing import Literal

from anyq.agent.recipe import Json
from anyq.config import Config
from anyq.config.policy import Limits
from anyq.core import fit, ranges, usage
from anyq.core.accounts import RESOURCES, Account, load_of
from anyq.core.model import CREW, Attempt, Job
from anyq.core.outbox import Used
from anyq.core.state import State
from anyq.matching.ads import CHECKER
from anyq.policy import charging
from anyq.server import standing
from anyq.server.engine import Engine
from anyq.server.slicing import lots_of, sliced
from anyq.store.batch import Row, usage_rows
from anyq.store.finding import JobFilter

Column = Literal["group", "user", "pool", "day"]

HISTORY_PAGE = 2000
HISTORY_SPAN = 100_000  # The most attempts that one page looks through.
_COUNTED = (*RESOURCES, "direct_cpus", "vm_cpus", "recent_cpus", "waiting_tasks", "suspended_tasks")


async def _queued_by_shape(state: State) -> tuple[Counter[str], list[Job]]:
    """And the jobs that have suspended tasks."""
    counts, dozing = Counter[str](), []
    async for lot in lots_of(list(state.jobs.values())):
        edges = defaultdict[str, list[int]](list)
        for job in lot:
            if job.id > 0 or (job.is_lease and not job.active):
                for key, queued in job.queued.items():
                    edges[key] += queued
                if job.suspended:
                    dozing.append(job)
        counts.update({key: ranges.size(each) for key, each in edges.items()})
    return counts, dozing


async def shares(state: State, config: Config, owner: str) -> list[Json]:
    """Each group, followed by its users and then its subgroups; then limited users and queues, and routes."""
    queued, dozing = await _queued_by_shape(state)
    books, now = state.books, time.time()
    fit.overview(state)
    waiting, suspended, direct = (defaultdict[Account, int](int) for _ in range(3))
    limits = {("group", name): each.limits for name, each in config.groups.items()}
    limits |= {("queue", name): each.limits for name, each in config.queues.items()}
    people = {owner, *config.users, *(user for _, user in books.members)} - {"*", CHECKER}
    limits |= {("user", name): charging.user_limits(config, name) for name in people}
    for key in queued.keys() & state.shapes.keys():
        for account in books.payer(state.shapes[key].demand).accounts:
            waiting[account] += queued[key]
    for job in dozing:
        for attempt in state.attempts_of.get(job.id, {}).values():
            for account in books.payer(state.shapes[attempt.shape].demand).accounts:
                suspended[account] += attempt.suspended_at is not None
    for pool in state.batch_pools:
        for attempt in (each.attempt for pending in pool.pending.values() for each in pending.values()):
            for account in books.payer(state.shapes[attempt.shape].demand).accounts:
                waiting[account] += attempt.job > 0
    for claim in [each for pool in state.pools.values() for each in pool.direct.values()]:
        for account in books.payer(claim.demand).accounts:
            direct[account] += claim.load[0]
    in_vms = standing.vm_cpus(state)

    def view(account: Account, kind: str, group: str | None, user: str | None) -> Json:
        account.age(now, books.terms.half_life_s)
        allocated = account.allocation.get(0, 0)
        return {
            "kind": kind,
            "group": group,
            "user": user,
            "queue": account.name if kind == "queue" else None,
            "route": account.name if kind == "route" else None,
            "weight": account.terms.weight if group is not None else None,
            "priority": account.terms.priority if group is not None else None,
            **{f"allocation_{name}": account.allocation.get(n) for n, name in enumerate(RESOURCES[:3])},
            "reclaim_s": account.reclaim_s,
            **dict(zip(RESOURCES, account.held, strict=True)),
            "borrowed_cpus": max(0, account.held[0] - allocated) if kind == "group" and books.depth else None,
            "direct_cpus": direct[account],
            "vm_cpus": in_vms[account],
            "recent_cpus": round(books.cores(account.mean), 3),
            "waiting_tasks": waiting[account],
            "suspended_tasks": suspended[account],
            "idle_jobs": account.idle if kind == "route" else None,
            "limit_idle_jobs": books.terms.routes[account.name].max_idle if kind == "route" else None,
            **{f"limit_{name}": account.terms.limits.get(name) if kind != "member" else None for name in RESOURCES},
            "limit_time_s": (own := limits.get((kind, account.name))) and own.time and float(own.time),
        }

    rows, by_group = [], {name: list[Account]() for name in books.groups}
    for (group, user), member in sorted(books.members.items()):
        by_group.setdefault(group, []).extend([member] * (user != CHECKER))
    for name in sorted(by_group, key=lambda each: each.split(".")):
        members = [
            each
            for each in by_group[name]
            if waiting[each] or suspended[each] or any(each.held) or books.usage(each, now) > 1e-9
        ]
        if name in books.groups or members:
            rows.append(view(books.groups.get(name) or books.leaves[name], "group", name, None))
            rows += [view(each, "member", name, each.name) for each in members]
    for kind, name in sorted(key for key, each in limits.items() if key[0] != "group" and each != Limits()):
        terms = books.terms.user(name) if kind == "user" else books.terms.queues[name]
        meter = books.meters.get((kind, name))
        row = view(meter or Account(kind, name, terms), kind, None, name if kind == "user" else None)
        rows.append(row if meter or terms.limits else row | dict.fromkeys(_COUNTED))  # Nothing counts for a time limit.
    for name in [each for each in books.terms.routes if config.routes[each].refuse is None]:
        meter = books.meters.get(("route", name)) or Account("route", name, books.terms.routes[name])
        rows.append(view(meter, "route", None, None))
    return rows


async def _usage(engine: Engine, first_hour: int, stop_hour: int, by_hour: bool) -> list[Row]:
    """The store's rows, and those of what is still running."""
    async with engine.reader.snapshots() as read:
        await engine.durable()
        state, now = engine.state, time.time()
        live: Used = {key: list(entry) for key, entry in state.outbox.used.items()}
        for pool in state.pools.values():
            usage.record_direct(state, live, pool, now)
        running = list(state.attempts.values())
        stored = await read(partial(engine.store.usage, first_hour, stop_hour, by_hour))
    async for lot in lots_of(running, 200):  # One that ends meanwhile is not among what was stored.
        for attempt in lot:
            if attempt.started_at and not attempt.pool.endswith(CREW) and attempt.shape in state.shapes:
                usage.record_attempt(state, live, attempt, now)
    return [*stored, *(row for row in usage_rows(live) if first_hour <= row[0] < stop_hour)]


async def used(engine: Engine, by: list[Column], since: float, until: float) -> list[Json]:
    """In whole hours: every hour that begins in the period counts, and that in which it begins."""
    hours = (int(since // usage.HOUR_S), -int(-until // usage.HOUR_S))
    totals = defaultdict[tuple[str, ...], list[float]](lambda: [0, 0, 0])
    for hour, group, user, pool_name, *amounts in await _usage(engine, *hours, by_hour="day" in by):
        names = {"group": group, "user": user, "pool": pool_name}
        names["day"] = time.strftime("%Y-%m-%d", time.localtime(hour * usage.HOUR_S)) if "day" in by else ""
        key = tuple(names[each] for each in by)
        totals[key] = [total + amount for total, amount in zip(totals[key], amounts, strict=False)]
    return [
        dict(zip(by, key, strict=True))
        | {"core_hours": cpu_s / 3600, "memory_gib_hours": memory_s / 1024 / 3600, "gpu_hours": gpu_s / 3600}
        for key, (cpu_s, memory_s, gpu_s) in sorted(totals.items())
    ]


async def history(engine: Engine, after: int, since: float) -> Json:
    """One page of the attempts that ran to their end, in the form that the simulator reads."""
    last = after + HISTORY_SPAN
    attempts = await asyncio.to_thread(engine.store.ended_attempts, after, since, HISTORY_PAGE, last)
    numbers = {each.job for each in attempts}
    found = await asyncio.to_thread(engine.store.jobs, JobFilter(ids=numbers)) if numbers else []
    jobs = {job.id: job for job in found}
    _, demands = await asyncio.to_thread(engine.store.details, (), {each.shape for each in attempts})

    @functools.cache
    def asked(key: str, priority: int, nice: bool, held_cpus: int) -> Json:
        demand = demands[key]
        nodes = demand.request.get("nodes", 1)  # Each has an equal part, rounded up.
        cpus, memory_mib, gpus = (-(-amount // nodes) * nodes for amount in load_of([demand.total()])[:3])
        cpus = max(cpus, held_cpus)
        stated = {name: value for name, value in demand.request.items() if name in ("nodes", "whole_node", "time_s")}
        fields = {"cpus": cpus, "memory_mib": memory_mib, "gpus": gpus, "user": demand.owner, "group": demand.group}
        fields |= {"queue": demand.queue or "", "priority": priority, "nice": nice, "preemptible": demand.preemptible}
        fields |= {"site": demand.pools[0] if len(demand.pools) == 1 else ""}
        return stated | {name: value for name, value in fields.items() if value}

    def record(attempt: Attempt) -> Json:
        job, held_cpus = jobs[attempt.job], load_of(attempt.holding().values())[0] if attempt.nodes else 0
        times = {"submitted_at": job.submitted_at, "run_s": max(1e-3, attempt.ran_s(0))}
        return times | asked(attempt.shape, job.priority, job.nice, held_cpus)

    tasks = [
        record(each) async for each in sliced(attempts) if each.job in jobs and demands[each.shape].owner != CHECKER
    ]
    if len(attempts) == HISTORY_PAGE:
        return {"tasks": tasks, "next": attempts[-1].id}
    if last < engine.state.counters.attempt:
        return {"tasks": tasks, "next": last}
    tasks += _leases(engine, await asyncio.to_thread(engine.store.leases), since)
    if clouds := {pool.name for pool in engine.state.clouds}:
        rows = await _usage(engine, int(since // usage.HOUR_S), int(time.time() // usage.HOUR_S) + 1, by_hour=True)
        tasks += foreign_vms([row for row in rows if row[3] in clouds and not row[2]], time.time())
    return {"tasks": tasks, "next": None}


def foreign_vms(rows: list[Row], now: float) -> list[Json]:
    """VMs that anyq did not make, from the hourly use of no user. Hours in a row that are alike make one record."""
    hours = defaultdict[tuple[str, str, int], list[float]](lambda: [0, 0, 0, 0])
    for hour, group, _, pool, *amounts in [row for row in rows if row[4] > 0]:
        hours[pool, group, hour] = [sum(each) for each in zip(hours[pool, group, hour], amounts, strict=True)]
    spans: list[tuple[Json, float, float]] = []
    for (pool, group, hour), (*amounts, moment) in sorted(hours.items()):
        # Their use is spread as widely as it can be around its mean moment, which is exact if they only came or went.
        begins_at, cpu_s = hour * usage.HOUR_S, amounts[0]
        widest_s = max(1e-3, 2 * min(moment / cpu_s, min(usage.HOUR_S, now - begins_at) - moment / cpu_s))
        run_s = cpu_s / max(1, round(cpu_s / widest_s))
        start = begins_at + moment / cpu_s - run_s / 2
        fields: Json = {name: round(amount / run_s) for name, amount in zip(RESOURCES, amounts, strict=False)}
        fields |= {"group": group, "site": pool, "is_foreign": True}
        goes_on = spans and spans[-1][0] == fields and start < spans[-1][2] + 1
        spans.append((fields, spans.pop()[1] if goes_on else start, start + run_s))
    return [
        {"submitted_at": start, "run_s": end - start} | {name: value for name, value in fields.items() if value}
        for fields, start, end in spans
    ]


def _leases(engine: Engine, leases: list[Job], since: float) -> list[Json]:
    """Users' VMs, with the time that they have run so far: one that never ends must count too."""
    found, now = [], time.time()
    for job in [each for each in leases if (each.ended_at or now) >= since]:
        running_s = sum(each.ran_s(now) for each in engine.state.attempts_of.get(job.id, {}).values())
        if job.pilot and job.pilot.vm and job.vm.has_run:
            demand = engine.shape(job.parts[0][1]).demand
            fields = dict(zip(RESOURCES[:3], load_of([demand.total()]), strict=False))
            whose = {"user": job.owner, "group": job.group, "site": job.pilot.pool, "is_lease": True}
            times = {"submitted_at": job.submitted_at, "run_s": max(1e-3, job.vm.ran_s + running_s)}
            found.append(times | {name: value for name, value in (fields | whose).items() if value})
    return found
