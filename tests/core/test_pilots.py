import random

import pytest

from anyq.core import budget, fit, forwarding, lanes, pilots
from anyq.core.model import CREW, Demand, Fate, Outcome
from anyq.nodes import NodeClass
from anyq.server import census, explain
from tests.core.world import Agent, Cluster, World, node_class


class PilotAgent(Agent):
    def __init__(self, world, cluster, attempt, node):
        demand, terms = world.state.shapes[attempt.shape].demand, world.state.pools[cluster.name].terms
        name = f"{node}#{attempt.id}"
        kind = NodeClass(
            name=name, capacity=demand.total(), ad={}, nodes={name: {}}, charge=fit.charge_of(demand, terms)
        )
        super().__init__(world, kind)
        self.key, self.attempt, self.may_leave = (cluster.name + CREW, name), attempt.id, False
        self.ends_at = world.now + demand.request.get("time_s", float("inf"))

    def connect(self):
        state, now = self.world.state, self.world.now
        self.inbox.clear(), self.outbox.clear()
        pilot = state.attempts[self.attempt]
        pilots.connected(state, pilot, self.kind.name.partition("#")[0], now)
        queued = [attempt.id for queue in self.queues.values() for attempt in queue]
        holdings = lanes.Holdings(booted_at=0, running=[(number, now) for number in self.running], queued=queued)
        holdings.ended, holdings.life_s = (
            list(self.results),
            self.ends_at - now if self.ends_at < float("inf") else None,
        )
        lanes.connected(state, self.key[0], self.kind, holdings, now, pilot)
        self.is_connected = True

    def hear(self):
        self.may_leave |= bool(self.inbox) and self.is_connected and self.inbox[0].leave
        super().hear()


class PilotCluster(Cluster):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.crew, self.journals, self.can_connect, self.open_since = {}, {}, True, 0
        self.printed, self.is_shared = "", False

    def work(self):
        super().work()
        for number, (attempt, node) in list(self.running.items()):
            agent = self.crew.get(number)
            if attempt.job > 0:
                continue
            if not self.can_connect:
                self.finish(number, exit_code=1)
            elif agent is None:
                self.crew[number] = PilotAgent(self.world, self, attempt, node)
                self.world.agents.append(self.crew[number])
            elif self.world.now > agent.ends_at:
                self.finish(number, Outcome.TIMED_OUT, None)
            elif agent.may_leave and not agent.running:
                self.finish(number)

    def finish(self, number, outcome=Outcome.EXITED, exit_code=0):
        if agent := self.crew.pop(number, None):
            self.world.agents.remove(agent)
            agent.disconnect()
            for attempt in agent.running.values():
                self.world.end(attempt, Outcome.LOST, None)
            self.journals[number] = (agent.results, list(agent.running))
        super().finish(number, outcome, exit_code)

    def record(self, pool, end):
        state, now = self.world.state, self.world.now
        if pool.forwards[end.attempt].attempt.job > 0:
            return forwarding.ended(state, pool, end, now)
        results, begun = self.journals.get(end.attempt, ([], []))
        lanes.deliver(state, results, now)
        return pilots.ended(state, pool, end, begun, self.printed, now, self.open_since, self.is_shared)


class PilotWorld(World):
    cluster_type = PilotCluster

    def finish_all(self):
        for runner in self.agents:
            for number in list(runner.running):
                runner.finish(number)
        for cluster in self.clusters:
            for number in [number for number, (attempt, _) in cluster.running.items() if attempt.job > 0]:
                cluster.finish(number)

    def run_until(self, condition, seconds=1, turns=3000):
        for _ in range(turns):
            self.exchange(seconds)
            if condition():
                return
            self.finish_all()
        raise AssertionError("it never came to pass")

    def is_empty(self):
        return not self.state.jobs


@pytest.mark.parametrize("seed", range(12))
def test_every_task_finishes_once_whatever_happens_to_pilots(seed):
    chance = random.Random(seed)
    world = PilotWorld(
        clusters=[node_class("x", 3, cpus=4), node_class("y", cpus=8)], mode=chance.choice(["auto", "pilot"])
    )
    for _ in range(80):
        cluster = chance.choice(world.clusters)
        draw = chance.random()
        if draw < 0.15:
            request = chance.choice([{}, {"cpus": 2}, {"time_s": 300}, {"memory_mib": 1500}])
            world.submit((chance.choice([1, 20, 60]), world.shape(**request)))
        elif draw < 0.25 and cluster.crew:
            cluster.finish(chance.choice(list(cluster.crew)), Outcome.LOST, None)
        elif draw < 0.3:
            world.crash()
        elif draw < 0.4 and world.agents:
            chance.choice(world.agents).disconnect()
        elif draw < 0.7:
            world.finish_all()
        world.exchange(chance.choice([0.3, 2, 30]))
        assert all(len(pool.pilots) <= pool.terms.max_pilots for pool in world.state.pools.values())
    world.run_until(world.is_empty, seconds=5)
    assert all(job.done == job.size for job in world.jobs.values() if job.id > 0)


def test_pilots_that_never_connect_are_tried_less_and_less():
    world = PilotWorld(clusters=[node_class("x", 50, cpus=4)], mode="pilot")
    (cluster,) = world.clusters
    cluster.can_connect = False
    world.submit((10_000, world.shape()))
    for _ in range(360):
        world.exchange(10)
        if cluster.submitted == 6:
            world.crash()
    assert cluster.submitted <= 10
    assert world.counters.ledgers["x"].fates == {Fate.NEVER_CONNECTED: cluster.submitted}


@pytest.mark.parametrize("is_shared", [False, True])
def test_on_a_shared_server_only_its_user_is_told_what_a_failed_pilot_printed(is_shared):
    world = PilotWorld(clusters=[node_class("x", cpus=4)], mode="pilot")
    (cluster,) = world.clusters
    cluster.can_connect, cluster.printed, cluster.is_shared = False, "s3cret", is_shared
    world.demands["of ana"] = Demand(request={}, owner="ana")
    world.submit((100, world.state.shape("of ana", world.demands["of ana"]).key))
    world.run_until(lambda: world.state.ledger(world.state.pools["x"]).failures)
    state, pool = world.state, world.state.pools["x"]
    assert explain.pilot_trouble(state, pool, "ana").endswith("never connected: s3cret")
    for said in (explain.pilot_trouble(state, pool, "bo"), str(census.pools(state, None))):
        assert "never connected" in said and ("s3cret" in said) != is_shared


def test_unlike_tasks_share_a_pilot():
    world = PilotWorld(clusters=[node_class("x", 2, cpus=8)], mode="pilot")
    world.submit(*((1, world.shape(memory_mib=100 + n)) for n in range(8)))
    world.run_until(lambda: world.jobs[1].running == 8)
    assert world.clusters[0].submitted == 1


def test_a_task_goes_only_to_a_pilot_that_will_outlive_it():
    world = PilotWorld(clusters=[node_class("x", 2, cpus=4)], mode="pilot", pilot_time_s=1000, pilot_idle_s=10_000)
    world.submit((1, world.shape(time_s=100)))
    world.run_until(lambda: world.jobs[1].is_finished)
    world.exchange(600)
    for time_s in (300, 500):
        world.submit((1, world.shape(time_s=time_s)))
    world.run_until(lambda: world.jobs[3].is_finished)
    nodes = [attempt.node for attempt in world.attempts.values() if attempt.job > 0]
    assert nodes[0] == nodes[1] != nodes[2]


def test_a_budget_holds_however_much_work_waits():
    world = PilotWorld(clusters=[node_class("x", 4, cpus=4)], mode="auto", budget_core_s=5000, pilot_time_s=100)
    world.submit((5000, world.shape(time_s=10)))
    pool = world.state.pools["x"]
    for _ in range(500):
        world.exchange(1.5)
        world.finish_all()
        assert budget.left_core_s(world.state, pool) >= -16 * 1.5  # The imaginary pool ends a job up to a turn late.
    assert 4800 < world.counters.ledgers["x"].core_s <= 5000 + 16 * 1.5


def test_every_pilot_on_a_node_gets_its_share_of_memory():
    world = PilotWorld(clusters=[node_class("x", cpus=16)], mode="pilot", pilot_cpus=4)
    world.submit((16, world.shape()))
    world.exchange(1), world.exchange(1)
    assert [agent.kind.capacity for agent in world.agents] == [{"cpus": 4, "memory_mib": 1024}] * 4


def test_a_few_quick_tasks_do_not_keep_pilots_from_long_ones():
    world = PilotWorld(clusters=[node_class("x", 20, cpus=1)], mode="pilot")
    world.submit((100, world.shape()))
    world.run_until(lambda: world.jobs[1].done)
    for _ in range(30):
        world.exchange(2)
    assert world.jobs[1].running == 20


def test_a_pilot_that_started_while_the_server_was_away_is_not_held_against_the_pool():
    world = PilotWorld(clusters=[node_class("x", cpus=4)], mode="auto", max_pilots=1)
    (cluster,) = world.clusters
    cluster.can_connect, cluster.open_since = False, 5
    world.submit((100, world.shape()))
    world.exchange(1)
    cluster.can_connect = True
    world.run_until(world.is_empty)
    assert world.counters.ledgers["x"].fates[Fate.NEVER_CONNECTED]
    assert {attempt.pool for attempt in world.attempts.values() if attempt.job > 0} == {"x" + CREW}


def test_a_stream_of_quick_jobs_comes_to_use_pilots():
    world = PilotWorld(clusters=[node_class("x", cpus=4)], mode="auto")
    for _ in range(100):
        job = world.submit((1, world.shape()))
        world.run_until(lambda job=job: world.jobs[job].is_finished)
    assert world.clusters[0].submitted <= pilots.WORTH_A_PILOT + 2
