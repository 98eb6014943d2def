"""anyq's draining beside a fixed-rate drain that does not look at the queue, both in the simulator."""

import random
import tempfile
from pathlib import Path

import numpy as np

from anyq.core import drains
from anyq.core.model import Drain
from anyq.simulation import scenario, traces
from anyq.simulation.clock import START
from anyq.simulation.run import Simulation
from anyq.simulation.workload import PastJob, Workload
from benchmarks.harness import TRACES, compare

HOUR, DAY = 3600, 86400
NODES, CORES, DAYS = 40, 8, 8
BURST_JOBS, BURST_EVERY_S = 40, DAY
RATES = (0.25, 0.5, 1, 2, 4, 8)  # Nodes an hour.
FARM = f'[pools.farm]\nkind = "agents"\nsimulate = {{ nodes = {NODES}, cpus = {CORES} }}\n'
# As sites that run condor_defrag have it: wide jobs go first, so that they keep a node once they have it.
FIXED_RATE_FARM = FARM + "[drain]\nmax_nodes = 0\nkeep = 0\n[groups.wide]\npriority = 1\n"


def mixed_work(records, seed, days=DAYS):
    """One-core jobs enough to keep the farm full, and bursts of wide ones. Times, limits and users are the trace's."""
    chance, jobs, core_s = random.Random(seed), [], 0

    def like(record, **fields):
        return PastJob(run_s=record.run_s, time_s=record.time_s, **{"user": record.user} | fields)

    while (at := max(0, core_s / (NODES * CORES) - DAY / 2)) < days * DAY:
        jobs.append(like(chance.choice(records), submitted_at=at))
        core_s += min(jobs[-1].run_s, jobs[-1].time_s or np.inf)
    for number in range(1, (days - 1) * DAY // BURST_EVERY_S):
        at = (number + chance.random()) * BURST_EVERY_S
        fields = {"submitted_at": at, "cpus": CORES, "user": "wide", "group": "wide"}
        jobs += [like(chance.choice(records), **fields) for _ in range(BURST_JOBS)]
    return Workload(format="anyq", jobs=sorted(jobs, key=lambda job: job.submitted_at))


class Farm(Simulation):
    def __init__(self, config, workload):
        with tempfile.NamedTemporaryFile("w") as file:
            Path(file.name).write_text(config)
            super().__init__(scenario.of_file(file.name), workload)

    def figures(self):
        """The wide jobs' mean wait in hours, and all idle core-hours until the last submission."""
        wait_s = self.run().by_size["5-8"].mean_wait_s
        _, started, ended, _, cpus, *_ = np.array(self.tally.runs).T
        span_s = self.workload.jobs[-1].submitted_at
        busy_core_s = (cpus * (ended.clip(max=START + span_s) - started.clip(max=START + span_s))).sum()
        return wait_s / HOUR, (NODES * CORES * span_s - busy_core_s) / HOUR


class FixedRate(Farm):
    """Drains nodes that run one-core jobs until they are empty: first that on which the least work is under way."""

    def __init__(self, workload, nodes_an_hour):
        super().__init__(FIXED_RATE_FARM, workload)
        self.every_s, self.draining = HOUR / nodes_an_hour, []
        self.clock.at(START + self.every_s, self.drain_one)

    def drain_one(self):
        now = self.clock.now
        work_s = {
            key: sum(now - run.started_at for run in agent.runs.values())
            for key, agent in self.agents.items()
            if key not in self.draining and len(agent.runs) > 1
        }
        if work_s:
            pool, node = key = min(work_s, key=work_s.get)
            self.draining.append(key)
            drains.order(self.state, [Drain(pool=pool, node=node, ordered_at=now, begins_at=now)], [], now)
        if self.state.jobs:
            self.clock.at(now + self.every_s, self.drain_one)

    def cycle(self):
        if empty := [key for key in self.draining if not self.agents[key].runs]:
            self.draining = [key for key in self.draining if key not in empty]
            drains.order(self.state, [], empty, self.clock.now)
        super().cycle()


def least_idle(points, wait_h):
    """Of the fixed rates, and those between them, for a wait no longer than this. If none gets there, of the nearest."""
    waits, idles = np.array(points).T
    steps = np.linspace(0, len(points) - 1, 1000)
    waits, idles = (np.interp(steps, range(len(points)), each) for each in (waits, idles))
    return idles[waits <= max(wait_h, waits.min())].min()


def draining(rounds):
    """one- and eight-core jobs on eight-core nodes: the wide jobs' mean wait, and idle core-hours"""
    records = traces.read(str(TRACES / "LCG-2005.swf.gz")).jobs
    for seed in range(rounds):
        work = mixed_work(records, seed)
        figures = {"anyq": Farm(FARM, work).figures()}
        figures |= {f"{rate} nodes an hour": FixedRate(work, rate).figures() for rate in RATES}
        for name, (wait_h, idle) in figures.items():
            print(f"  seed {seed}, {name:24}{wait_h:8.1f} h{idle:12,.0f}", flush=True)
        (wait_h, idle), *others = figures.values()
        compare("idle, against the best fixed rate for that wait", idle / least_idle(others, wait_h), "0.5 at most")
