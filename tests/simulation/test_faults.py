"""The design's promises under crashes, lost and late messages, dead nodes and dead pilots, and progress afterwards."""

import random
from collections import Counter

import pytest

from anyq.core import control, drains, forecast, reservations
from anyq.core.model import Drain, Outcome
from anyq.simulation.clock import START
from tests.simulation.sites import HOUR, Store, Watched, jobs, nodes

TROUBLE_S = 6 * HOUR
POLICY = """
[groups.a]
allocation = { cpus = 8 }
reclaim = "1h"
[groups.a.x]
allocation = { cpus = 4 }
[groups.b]
priority = 1
limits = { cpus = 12 }
whole_node_evicts = "other groups"
[users."*"]
limits = { tasks = 9 }
[preemption]
by = ["allocation", "nice", "group", "priority"]
min_run = "2m"
"""


class Troubled(Watched):
    """Only what was committed survives a crash, and each message to or from an agent takes a while, in order."""

    def __init__(self, seed, more_nodes):
        chance = self.trouble = random.Random(seed)
        text = nodes(3, 4, memory="8G", node_fails_every="5h") + nodes(1, 8, "big", memory="16G")
        text += nodes(more_nodes, 1, "many", memory="1G") if more_nodes else ""
        mode = chance.choice(["forward", "pilot", "auto"])
        batch = nodes(3, 4, "hpc", memory="8G", queue_delay="3m", node_fails_every="5h")
        text += batch.replace('"agents"', f'"slurm"\nmode = "{mode}"')
        text += chance.choice(["", POLICY, POLICY, POLICY + 'action = "suspend"\n'])
        super().__init__(text, *(self.some_jobs() for _ in range(60)), seed=seed)
        self.store = Store()
        self.arrives_at, self.received, self.live = {}, [], {}
        self.held = {}  # By job: the last attempt, of any job, before it was held.
        self.is_crashing = False
        self.clock.at(START, self.disturb)

    def some_jobs(self):
        chance = self.trouble
        request = chance.choice(
            [{}] * 5 + [{"cpus": 2}, {"cpus": 4}, {"memory_mib": 5000}, {"whole_node": True}, {"cpus": 4, "nodes": 2}]
        )
        run_s = chance.choice([0.1, 60, 900, 3000])
        fields = {"user": chance.choice("uvw"), "group": chance.choice(["a", "a.x", "b", ""]), **request}
        fields |= {
            "nice": chance.random() < 0.15,
            "preemptible": chance.random() < 0.2,
            "priority": chance.randrange(2),
        }
        fields |= {"time_s": chance.choice([None, HOUR])}
        return jobs(chance.choice([1, 2, 3 if request else 20]), chance.uniform(0, TROUBLE_S), run_s, **fields)

    @property
    def is_troubled(self):
        return self.clock.now < START + TROUBLE_S

    def disturb(self):
        chance, state, now = self.trouble, self.state, self.clock.now
        agents = [agent for agent in self.agents.values() if agent.key[0] != "many" or agent.runs]
        agent, cluster = chance.choice(agents), self.clusters["hpc"]
        job = chance.choice([each for each in state.jobs.values() if each.id > 0] or [None])
        what = chance.choice(["cut"] * 4 + ["crash", "pilot", "hold", "drain", "reload"])
        if what == "cut" and agent.link:
            agent.disconnect()
            self.clock.at(now + chance.expovariate(1 / 200), self.reconnect, agent)
        elif what == "crash":
            self.is_crashing = True
        elif what == "pilot" and (pilots := [each for each in cluster.running.values() if each.crew]):
            cluster.finish(chance.choice(pilots), Outcome.LOST)
        elif what == "hold" and job:
            if attempts := [attempt for attempt in state.attempts.values() if attempt.job > 0]:
                job = chance.choice([job, state.jobs[chance.choice(attempts).job]])
            control.hold(state, job, (0, 1), now)
            self.held.setdefault(job.id, state.counters.attempt)
            self.clock.at(now + chance.choice([300, 3000]), self.release, job.id)
        elif what == "drain":
            begins_at, (pool, node) = (
                now + chance.choice([0, 900]),
                chance.choice([("farm", "farm-0"), ("hpc", "hpc-1")]),
            )
            window = Drain(pool=pool, node=node, ordered_at=now, begins_at=begins_at, ends_at=begins_at + 600)
            window.evicts = chance.random() < 0.5
            drains.order(state, [window], [], now)
        elif what == "reload":
            self.configure()
        self.wake()
        if self.is_troubled:
            self.clock.at(now + chance.expovariate(1 / 120), self.disturb)

    def release(self, number):
        self.held.pop(number, None)
        if number in self.state.jobs:
            control.release(self.state, self.state.jobs[number], (0, 1), self.clock.now)
            self.wake()

    def reconnect(self, agent):
        if agent.link is None and self.agents.get(agent.key) is agent:
            agent.connect()

    def carry(self, action, *arguments):
        agent, delay_s = action.__self__, self.trouble.choice([0.001, 0.01, 0.01, 20]) * self.is_troubled
        self.arrives_at[agent, action.__name__] = at = max(
            self.clock.now + delay_s, self.arrives_at.get((agent, action.__name__), 0)
        )
        self.clock.at(at, action, *arguments)

    def confirm(self, kept, ends):
        self.received.append((kept, ends))

    def commit(self, outbox):
        self.check()
        saved = self.store.commit(self.state, outbox)
        for each in self.received:
            super().confirm(*each)
        self.received = []
        super().commit(outbox)
        if self.is_crashing:
            self.crash()
            saved.agents = {}
        return saved

    def crash(self):
        """After a commit, so that its orders to agents are never sent."""
        self.is_crashing, now = False, self.clock.now
        connected = [agent for agent in self.agents.values() if agent.link]
        self.store.load(self)
        self.clusters["hpc"].describe()
        for agent in connected:
            agent.link = None
            self.clock.at(now + self.trouble.expovariate(1 / 20), self.reconnect, agent)

    def begin(self, attempt):
        assert attempt.job in self.past_jobs, "a task runs again although it has ended"
        assert self.live.setdefault(attempt.job, attempt) is attempt, "a task runs in two places"
        assert attempt.id <= self.held.get(attempt.job, attempt.id), "a held task starts"
        run = super().begin(attempt)
        self.check_limits()
        self.clock.at(self.clock.now, self.check_node, attempt.pool, attempt.node)
        return run

    def end(self, run):
        del self.live[run.attempt.job]
        return super().end(run)

    def check_limits(self):
        if self.scenario.config.groups:
            running = [self.past_jobs[number] for number in self.live]
            assert sum(job.cpus for job in running if job.group == "b") <= 12
            assert max(Counter(job.user for job in running).values()) <= 9

    def check_node(self, pool, node):
        if (agent := self.agents.get((pool, node))) is None:
            return
        shapes = [(self.state.shapes[run.attempt.shape], run) for run in agent.runs.values()]
        assert len(shapes) == 1 or not any(shape.whole_node for shape, _ in shapes), "a whole node is shared"
        needs = [(run.attempt.holding().get(node) or shape.need, run) for shape, run in shapes]
        assert sum(need["cpus"] for need, run in needs if not run.stopped_at) <= agent.kind.capacity["cpus"]
        assert sum(need.get("memory_mib", 0) for need, _ in needs) <= agent.kind.capacity["memory_mib"]

    def check(self):
        state, books = self.state, self.state.books
        moving = [piece for each in state.pools["hpc"].forwards.values() for piece in each.moving_to]
        for agent in state.agents.values():
            held = sum(need["cpus"] for _, need in forecast.occupants(agent))
            held += sum(need["cpus"] for row, need in moving if row == agent.node.row)
            assert 0 <= state.nodes.free["cpus"][agent.node.row] == agent.node.kind.capacity["cpus"] - held
        claims = [lane.claim for agent in state.agents.values() for lane in agent.lanes.values()]
        claims += [each.claim for each in (*reservations.everything(state), *state.pools["hpc"].forwards.values())]
        assert set(books.claims) <= {*claims, *state.adrift.values()}, "capacity is charged for nothing"
        for job in state.jobs.values():
            attempts = state.attempts_of.get(job.id, {}).values()
            assert job.suspended == sum(each.suspended_at is not None for each in attempts)


@pytest.mark.parametrize(("seed", "more_nodes"), [*((seed, 0) for seed in range(12)), (13, 510), (15, 510)])
def test_the_promises_hold_under_faults_and_everything_ends_once_they_stop(seed, more_nodes):
    site = Troubled(seed, more_nodes)
    result = site.run()
    waiting = [(job, site.state.shapes[job.parts[0][1]].demand) for job in site.state.jobs.values()]
    assert not waiting and result.jobs + result.never_ran.get("fit no pool", 0) == len(site.workload.jobs)
    assert all(job.done == 1 for job in site.store.jobs.values() if job.id > 0)
    assert not site.state.books.claims and not site.state.reserved
    assert not any(any(account.claimed) or account.reserved_cpus for account in site.state.books.members.values())
