"""Fills a large laboratory, with the server's own engine, matching helper and store, in this process.

Only the agents are missing: the core is told of their nodes, and their orders are encoded and thrown away.
"""

import asyncio
import contextlib
import gc
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from anyq.core import lanes, schedule
from anyq.core.model import End, Outcome
from anyq.paths import Paths
from anyq.server.connection import Connection
from anyq.server.desk import Desk
from anyq.server.engine import Engine
from anyq.server.main import GC_THRESHOLDS
from anyq.server.signin.person import Person
from anyq.server.site import Site
from anyq.store.database import Store
from benchmarks.big_site import CORES, POOL, spec_of

ENDING, PASSES = 100, 21
PATIENCE_S = 900


class Wire:
    """Takes the place of an agent's socket."""

    def write(self, data):
        pass

    def is_closing(self):
        return False

    def close(self):
        pass


class Stopwatch:
    """Figures by name: the time that went by, and the CPU time of this process and its helper."""

    def __init__(self):
        self.figures = {}

    @staticmethod
    def _cpu_s():
        return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children())

    @contextlib.contextmanager
    def timing(self, name):
        cpu_s, start = self._cpu_s(), time.perf_counter()
        yield
        self.figures[f"{name}, s"] = time.perf_counter() - start
        self.figures[f"{name}, CPU s"] = self._cpu_s() - cpu_s


@contextlib.asynccontextmanager
async def _serving(store):
    """The engine's loop is yet to be started."""
    engine = Engine(Paths(), store, lambda: True)
    site = Site(engine)
    await site.start()
    try:
        yield engine, site
    finally:
        await site.stop()


async def _queue(store, laboratory):
    async with _serving(store) as (engine, site):
        cycles, desk = asyncio.create_task(engine.run()), Desk(engine, site)
        await asyncio.gather(
            *(
                desk.submit(spec_of(kind, tasks), Person(user=user, how="socket"))
                for user, _, kind, tasks in laboratory.workload()
            )
        )
        cycles.cancel()


def _connect(engine, site, kinds):
    for kind in kinds:
        key = (POOL, kind.name)
        lanes.connected(engine.state, POOL, kind, lanes.Holdings(booted_at=0), time.time())
        site.agents.connections[key] = Connection(engine, key, 0, Wire(), {}, None)


async def _filled(engine, cores):
    async with asyncio.timeout(PATIENCE_S):
        while len(engine.state.attempts) < cores:
            await asyncio.sleep(0.005)
    await engine.durable()


def _start_all(state):
    now = time.time()
    for key, agent in state.agents.items():
        started = [(number, now) for lane in agent.lanes.values() for number in lane.attempts]
        lanes.reported(state, key, lanes.Report(started=started), now)


async def _refill(engine, cores, chance):
    """Seconds from the reports of ends until the tasks that follow them are assigned, and until that is committed."""
    ending, now = chance.sample(list(engine.state.attempts.values()), ENDING), time.time()
    first, start = engine.state.counters.attempt + 1, time.perf_counter()
    with engine.changing() as state:
        for attempt in ending:
            end = End(attempt.id, Outcome.EXITED, now - chance.uniform(600, 7000), now, 0)
            lanes.reported(state, (POOL, attempt.node), lanes.Report(ended=[end], closed={attempt.shape: 1}), now)
    schedule.run(state, now)
    decided_s = time.perf_counter() - start
    assert len(state.attempts) == cores
    await engine.durable()
    taken = decided_s, time.perf_counter() - start
    for number in range(first, state.counters.attempt + 1):
        lanes.reported(state, (POOL, state.attempts[number].node), lanes.Report(started=[(number, now)]), now)
    await engine.durable()
    return taken


def _resident_mib():
    return sum(each.memory_info().rss for each in (psutil.Process(), *psutil.Process().children())) / 2**20


async def _measure(store, laboratory, watch):
    await _queue(store, laboratory)
    gc.collect()
    cores, kinds = laboratory.nodes * CORES, list(laboratory.node_classes())
    async with _serving(store) as (engine, site):  # A new helper, and a state without verdicts.
        await site.matcher.inspect({})
        sys.setswitchinterval(0.0005)  # These are as in the server.
        gc.freeze()
        gc.set_threshold(*GC_THRESHOLDS)
        with watch.timing("connect the nodes"):
            _connect(engine, site, kinds)
        with watch.timing("fill every core"):
            cycles = asyncio.create_task(engine.run())
            await _filled(engine, cores)
        assert len(store.open_attempts()) == cores
        watch.figures["jobs that got a share"] = len(engine.state.attempts_of)
        with engine.changing() as state:
            _start_all(state)
        await engine.durable()
        chance = random.Random(3)
        with watch.timing("all passes"):
            passes = [await _refill(engine, cores, chance) for _ in range(PASSES)]
        del watch.figures["all passes, s"], watch.figures["all passes, CPU s"]
        for unit, values in zip(("ms", "committed, ms"), zip(*passes, strict=True), strict=True):
            watch.figures[f"after {ENDING} tasks end, {unit}"] = 1000 * statistics.median(values)
        watch.figures["memory, with the helper's, MiB"] = _resident_mib()
        cycles.cancel()


def fill(laboratory, watch=None):
    """Figures by name."""
    watch = watch or Stopwatch()
    with tempfile.TemporaryDirectory(prefix="anyq-benchmark-", dir="/var/tmp") as home:
        Path(home, "anyq.toml").write_text(laboratory.config())
        os.environ["ANYQ_HOME"] = home
        Paths().create()
        with contextlib.closing(Store(Paths().database)) as store:
            uvloop.run(_measure(store, laboratory, watch))
    return watch.figures
