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
BURST_JOBS = 40
RATES = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)  # Nodes an hour.
# As sites that run condor_defrag have it: wide jobs go first, so that they keep a node once they have it.
FARM = f"""
[pools.farm]
kind = "agents"
simulate = {{ nodes = {NODES}, cpus = {CORES} }}
[groups.wide]
priority = 1
"""
FIXED_RATE_FARM = FARM + "[drain]\nmax_nodes = 0\nkeep = 0\n"


def mixed_work(records, seed, has_limits=True):
    """A stretch of the trace, arriving just fast enough to keep the farm full, and a daily burst of wide jobs."""
    chance, jobs, core_s = random.Random(seed), [], 0

    def like(record, **fields):
        return PastJob(run_s=record.run_s, time_s=record.time_s if has_limits else None, **fields)

    for record in records[chance.randrange(len(records) // 2) :]:
        if (at := max(0, core_s / (NODES * CORES) - DAY / 2)) > DAYS * DAY:
            break
        jobs.append(like(record, submitted_at=at, user=record.user))
        core_s += record.run_s
    for day in range(1, DAYS - 1):
        fields = {"submitted_at": (day + chance.random()) * DAY, "cpus": CORES, "user": "wide", "group": "wide"}
        jobs += [like(chance.choice(records), **fields) for _ in range(BURST_JOBS)]
    return Workload(format="anyq", jobs=sorted(jobs, key=lambda job: job.submitted_at))


class Farm(Simulation):
    def __init__(self, config, workload):
        with tempfile.NamedTemporaryFile("w") as file:
            Path(file.name).write_text(config)
            super().__init__(scenario.of_file(file.name), workload)

    def figures(self):
        """The wide jobs' mean wait in hours, and the core-hours that were idle while a one-core job waited."""
        wait_s = self.run().by_size["5-8"].mean_wait_s
        submitted, started, ended, _, cpus, *_ = np.array(self.tally.runs).T
        is_narrow, nothing = (cpus == 1).astype(int), np.zeros(len(cpus))
        order = (moments := np.concatenate([submitted, started, ended])).argsort()
        waiting = np.concatenate([is_narrow, -is_narrow, nothing])[order].cumsum()
        idle = NODES * CORES - np.concatenate([nothing, cpus, -cpus])[order].cumsum()
        return wait_s / HOUR, ((idle * (waiting > 0))[:-1] * np.diff(moments[order])).sum() / HOUR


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
        if now - START < self.workload.jobs[-1].submitted_at or any(job.cpus > 1 for job in self.past_jobs.values()):
            self.clock.at(now + self.every_s, self.drain_one)

    def cycle(self):
        if empty := [key for key in self.draining if not self.agents[key].runs]:
            self.draining = [key for key in self.draining if key not in empty]
            drains.order(self.state, [], empty, self.clock.now)
        super().cycle()


def least_idle(points, wait_h):
    """Of the fixed rates, and those between them, for a wait no longer than this. Failing that, of the nearest."""
    waits, idles = np.array(points).T
    steps = np.linspace(0, len(points) - 1, 1000)
    waits, idles = (np.interp(steps, range(len(points)), each) for each in (waits, idles))
    return idles[waits <= max(wait_h, waits.min())].min()


def draining(rounds):
    """one- and eight-core jobs on eight-core nodes: the wide jobs' mean wait, and idle core-hours"""
    records = traces.read(str(TRACES / "LCG-2005.swf.gz")).jobs
    for seed in range(rounds):
        work = mixed_work(records, seed)
        fixed = {f"{24 * rate:g} nodes a day": FixedRate(work, rate).figures() for rate in RATES}
        ours = {
            "anyq": Farm(FARM, work).figures(),
            "anyq, with no limits stated": Farm(FARM, mixed_work(records, seed, has_limits=False)).figures(),
        }
        for name, (wait_h, idle) in (fixed | ours).items():
            print(f"  seed {seed}, {name:30}{wait_h:8.1f} h{idle:12,.0f}", flush=True)
        for name, (wait_h, idle) in ours.items():
            ratio = idle / least_idle(list(fixed.values()), wait_h)
            compare(f"{name}: idle, against the best fixed rate for that wait", ratio, "0.5 at most")
