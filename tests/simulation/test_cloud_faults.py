"""No VM is leaked, doubled or lost, and no cap is passed, whatever the cloud answers and whenever the server dies."""

import random

import pytest

from anyq.core.vms import Action, Answer, Lag
from anyq.simulation.clock import START
from tests.simulation.clouds import Noting, Site, cloud, leases
from tests.simulation.sites import HOUR, Store, jobs

TROUBLE_S, SETTLE_S, CORES, INSTANCES = 4 * HOUR, 20, 12, 5
POLICY = """
[groups.a]
allocation = { cpus = 4 }
[groups.b]
allocation = { cpus = 8 }
[preemption]
by = ["allocation"]
[leases]
term = "1h"
notice = "2m"
"""


class Unreliable(Noting):
    """Its listings lag, and it makes a second VM if it is asked twice."""

    lag = Lag(SETTLE_S, SETTLE_S)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.past, self.made = [], set()

    def listing(self):
        site, now, chance = self.world, self.clock.now, self.world.trouble
        self.past = [each for each in self.past if each[0] > now - SETTLE_S] + [(now, super().listing())]
        self.past = self.past[chance.randrange(len(self.past)) if site.is_troubled else -1 :]
        return self.past[0][1]

    def call(self, step):
        """After the commit. The server may die before the call, or before its answer."""
        site, state = self.world, self.world.state

        def arrive():
            if site.state is state and not site.may_crash():
                answer = self.answer(step)
                if not site.may_crash():
                    self.reply(step, *answer)

        self.clock.at(self.clock.now + 0.1, arrive)

    def answer(self, step):
        site, machine = self.world, self.machines.get(step.job)
        luck = site.trouble.random() if site.is_troubled else 1
        if (
            luck < 0.05
            and step.action in (Action.CREATE, Action.RESUME)
            and not (machine and machine.sighting().holds_cores)
        ):
            return Answer.FULL, "quota"
        if luck < 0.15:
            return site.trouble.choice([Answer.UNKNOWN, Answer.THROTTLED]), "it timed out"
        if step.action is Action.CREATE and machine:
            assert step.job in {each.job for each in self.past[0][1]}, "a VM is doubled"
        if step.action is Action.CREATE and not machine:
            assert step.job not in self.made, "a VM is made again"
            self.made.add(step.job)
        if step.action is Action.DELETE and step.job in site.past_jobs:
            pytest.fail("a lease's disk is destroyed")
        answer = super().answer(step)
        running = [each for each in self.machines.values() if each.sighting().holds_cores]
        assert len(running) <= INSTANCES and sum(each.flavour.capacity["cpus"] for each in running) <= CORES
        return (Answer.UNKNOWN, "it timed out") if luck < 0.25 else answer


class Troubled(Site):
    cloud_class = Unreliable

    def __init__(self, seed):
        chance = self.trouble = random.Random(seed)
        batches = [
            kind(
                chance.choice([1, 2, 3]),
                chance.uniform(0, TROUBLE_S),
                run_s=chance.choice([60, 900, 5000]),
                group=chance.choice("ab"),
                cpus=chance.choice([1, 2, 2, 2, 8]),
            )
            for kind in [leases, leases, jobs] * 5
        ]
        super().__init__(cloud(cpus=CORES, max_instances=INSTANCES) + POLICY, *batches, seed=seed)
        self.store, self.crashes = Store(), 0

    @property
    def is_troubled(self):
        return self.clock.now < START + TROUBLE_S

    def commit(self, outbox):
        self.store.commit(self.state, outbox)
        return super().commit(outbox)

    def may_crash(self):
        if not self.is_troubled or self.trouble.random() > 0.05:
            return False
        self.cycle()  # What holders were told has been stored.
        self.crashes += 1
        self.store.load(self)
        self.clouds["cloud"].describe()
        for agent in self.agents.values():
            agent.connect()
        return True


@pytest.mark.parametrize("seed", range(6))
def test_every_lease_and_job_gets_its_time_and_nothing_is_left(seed):
    site = Troubled(seed).play()
    assert site.result.jobs == len(site.workload.jobs)
    assert site.crashes
