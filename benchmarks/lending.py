"""Ten groups lease VMs in bursts, in the simulator: with lending, and under static quotas."""

import random
import tempfile
from collections import Counter, defaultdict
from itertools import count, islice
from pathlib import Path

import numpy as np

from anyq.simulation import scenario
from anyq.simulation.clock import START
from anyq.simulation.run import Simulation
from anyq.simulation.workload import PastJob, Workload
from benchmarks.harness import compare

HOUR, DAY = 3600, 86400
GROUPS = [f"g{number}" for number in range(10)]
RECLAIM_S = 900
SIZES = (1, 2, 2, 4, 4, 8)  # Cores.
MEAN_GAP_S = 3 * DAY  # Between a group's bursts.
DAYS, ALLOCATION = 14, 16
LOADS = (1.2, 0.9, 0.6)


def site(allocation, lends):
    flavours = ", ".join(f'c{cpus} = {{ cpus = {cpus}, memory = "{2 * cpus}G" }}' for cpus in sorted(set(SIZES)))
    cores = allocation * len(GROUPS)
    text = f'[pools.cloud]\nkind = "libvirt"\ncpus = {cores}\nmax_instances = {cores}\nflavours = {{ {flavours} }}\n'
    text += f"simulate = {{ queue_delay = 30 }}\n[policy]\nreclaim = {RECLAIM_S}\n"
    limit = "" if lends else f"limits = {{ cpus = {allocation} }}\n"
    return text + "".join(f"[groups.{name}]\nallocation = {{ cpus = {allocation} }}\n{limit}" for name in GROUPS)


def bursts(seed, days, allocation, load, mean_run_s=DAY):
    """Groups are unequally busy, and ask for all of a burst within two hours. In all it is `load` of the cloud."""
    chance, jobs = random.Random(seed), []
    moments = [(name, chance.uniform(0, days * DAY)) for name in GROUPS for _ in range(round(days * DAY / MEAN_GAP_S))]
    appetites = {name: chance.uniform(0.25, 1.75) for name in GROUPS}
    weights = [appetites[name] * chance.expovariate(1) for name, _ in moments]
    for (name, at), weight in zip(moments, weights, strict=True):
        core_s = weight / sum(weights) * load * allocation * len(GROUPS) * days * DAY
        while core_s > 0:
            cpus, run_s = chance.choice(SIZES), 600 + chance.expovariate(1 / mean_run_s)
            fields = {"cpus": cpus, "group": name, "user": name, "is_lease": True}
            jobs.append(PastJob(submitted_at=at + chance.uniform(0, 2 * HOUR), run_s=run_s, **fields))
            core_s -= cpus * run_s
    return Workload(format="anyq", jobs=sorted(jobs, key=lambda job: job.submitted_at))


class Watched(Simulation):
    """Measures owners' waits without the books.

    One begins at any moment at which a group has a lease waiting that fits in its unused allocation. It ends when the
    group has been given all the cores that it was short of then, or none of those leases fits any more.
    """

    def __init__(self, allocation, lends, workload):
        with tempfile.NamedTemporaryFile("w") as file:
            Path(file.name).write_text(site(allocation, lends))
            super().__init__(scenario.of_file(file.name), workload)
        self.allocation, self.longest_s, self.count = allocation, 0, 0
        self.debts, self.given, self.running = defaultdict(list), Counter(), set()

    def cycle(self):
        super().cycle()
        held, waiting, now, jobs = Counter(), defaultdict(dict), self.clock.now, self.state.jobs
        running = {number for number in self.past_jobs if jobs[number].active}
        self.longest_s = max(self.longest_s, *(now - each[0][0] if each else 0 for each in self.debts.values()), 0)
        if (running, len(self.past_jobs)) == (self.running, self.count):
            return
        self.count = len(self.past_jobs)
        for number, past in self.past_jobs.items():
            if number in running:
                held[past.group] += past.cpus
                self.given[past.group] += past.cpus * (number not in self.running)
            else:
                waiting[past.group][number] = past.cpus
        self.running = running
        for name in GROUPS:
            debts, unused = self.debts[name], self.allocation - held[name]
            fitting = {number for number, cpus in waiting[name].items() if cpus <= unused}
            debts.append((now, self.given[name] + min(unused, sum(map(waiting[name].get, fitting))), fitting))
            self.debts[name] = [each for each in debts if self.given[name] < each[1] and each[2] & fitting]

    def figures(self, first_day, last_day):
        """Utilisation counts VMs that run, and not those that boot or are being saved."""
        result, (first, last) = self.run(), (START + day * DAY for day in (first_day, last_day))
        assert result.jobs == len(self.workload.jobs), (result.never_ran, result.never_finished)
        core_s = sum(
            cpus * max(0, min(last, end) - max(first, start)) for _, start, end, _, cpus, *_ in self.tally.runs
        )
        return {
            "utilisation": core_s / result.cpus / (last - first),
            "owner_wait_s": self.longest_s,
            "mean_wait_h": result.mean_wait_s / HOUR,
            "saves": result.suspensions,
        }


def best_utilisation(work, cores, first_day, last_day):
    """If leases could be cut up at will and cost nothing to start, and no core idled while one waited.

    A scheduler can beat this only by putting work off until the measured days.
    """
    offset, step_s = work.jobs[0].submitted_at, 300
    arrivals, cpus, left_s = np.array([(job.submitted_at - offset, job.cpus, job.run_s) for job in work.jobs], float).T
    core_s = 0
    for now in range(0, int(last_day * DAY), step_s):
        wanted_s = np.minimum(left_s, np.clip(now + step_s - arrivals, 0, step_s))
        order = np.argsort(-left_s)  # The longest first, so that as many as possible are left to fill the cloud.
        given = np.diff(np.minimum((wanted_s * cpus)[order].cumsum(), cores * step_s), prepend=0)
        left_s[order] -= given / cpus[order]
        core_s += given.sum() * (now >= first_day * DAY)
    return core_s / cores / (last_day - first_day) / DAY


def lending(rounds):
    """ten groups' bursts of leases: utilisation after 3 days, the longest wait of an owner, the mean wait, and saves"""
    # A simulation gives the same figures each time, so every round tries another demand, and then another seed.
    for seed, load in islice(((seed, load) for seed in count() for load in LOADS), rounds):
        work, label = bursts(seed, DAYS, ALLOCATION, load), f"seed {seed}, demand {load:.0%}"
        print(f"  {label + ', at best':38}{best_utilisation(work, ALLOCATION * len(GROUPS), 3, DAYS):8.1%}")
        for name, lends in (("static quotas", False), ("lending", True)):
            used, owner_s, mean_h, saves = Watched(ALLOCATION, lends, work).figures(3, DAYS).values()
            print(f"  {f'{label}, {name}':38}{used:8.1%}{owner_s:8,.0f} s{mean_h:8.1f} h{saves:8,}", flush=True)
        if load > 1:
            compare("utilisation with lending", used, "0.95 at least")
        compare("an owner's longest wait, against the reclaim time", owner_s / RECLAIM_S, "1 at most")
