"""The core among imaginary agents and a batch pool, with slow messages, broken links and crashes."""

import collections
import contextlib
import copy

import numpy as np

from anyq.core import control, forwarding, inventory, lanes, ranges, schedule
from anyq.core.model import Demand, End, Job, Outcome, PoolTerms, Stop
from anyq.core.state import State, Verdict
from anyq.nodes import NodeClass


def node_class(name, count=1, **capacity):
    names = [name] if count == 1 else [f"{name}{number}" for number in range(count)]
    return NodeClass(
        name=name, capacity={"memory_mib": 4096, "gpus": 0} | capacity, ad={}, nodes={each: {} for each in names}
    )


class Agent:
    def __init__(self, world, kind):
        self.world, self.kind, self.key = world, kind, ("agents", kind.name)
        self.queues = collections.defaultdict(collections.deque)
        self.running, self.results = {}, []
        self.inbox, self.outbox = collections.deque(), collections.deque()
        self.is_connected = False

    def connect(self):
        self.inbox.clear(), self.outbox.clear()
        queued = [attempt.id for queue in self.queues.values() for attempt in queue]
        running = [(number, self.world.now) for number in self.running]
        holdings = lanes.Holdings(booted_at=0, running=running, queued=queued, ended=list(self.results))
        lanes.connected(self.world.state, "agents", self.kind, holdings, self.world.now)
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False
        lanes.disconnected(self.world.state, self.key, self.world.now)

    def hear(self):
        if not (self.inbox and self.is_connected):
            return
        orders, report = self.inbox.popleft(), lanes.Report()
        for attempt in orders.assign:
            self.queues[attempt.shape].append(attempt)
        for queue in self.queues.values():
            for attempt in [each for each in queue if each.id in orders.recall + orders.kill]:
                queue.remove(attempt)
                report.returned.append(attempt.id)
        for shape, (count, _, _) in orders.open.items():
            for _ in range(count):
                self._continue(shape, report)
        self.outbox.append(report)
        for number in orders.kill:
            if number in self.running:
                self.finish(number, Outcome.CANCELLED, None)

    def speak(self):
        if self.outbox and self.is_connected:
            lanes.reported(self.world.state, self.key, self.outbox.popleft(), self.world.now)

    def finish(self, number, outcome=Outcome.EXITED, exit_code=0):
        attempt = self.running.pop(number)
        self.results.append(self.world.end(attempt, outcome, exit_code))
        report = lanes.Report(ended=self.results[-1:])
        self._continue(attempt.shape, report)
        self.outbox.append(report)

    def _continue(self, shape, report):
        if not self.queues[shape]:
            report.closed[shape] = report.closed.get(shape, 0) + 1
            return
        attempt = self.queues[shape].popleft()
        self.running[attempt.id] = attempt
        self.world.begin(attempt)
        report.started.append((attempt.id, self.world.now))
        for resource, has in self.kind.capacity.items():
            needs = [self.world.need_on(each, self.kind) for each in self.running.values()]
            assert sum(need.get(resource, 0) for need in needs) <= has, f"{self.kind.name} is overcommitted"


class Cluster:
    """It starts jobs in order while it has room, unless it is stalled. `others` is what other people's jobs hold."""

    def __init__(self, world, name, kind):
        self.world, self.name, self.kind = world, name, kind
        self.pending, self.running, self.results = {}, {}, []
        self.is_stalled, self.others, self.submitted = False, 0, 0

    def free(self):
        free = {
            name: self.kind.capacity | {"cpus": self.kind.capacity["cpus"] - self.others} for name in self.kind.nodes
        }
        for attempt, node in self.running.values():
            for resource, amount in self.world.need_on(attempt, self.kind).items():
                free[node][resource] -= amount
        return free

    def work(self):
        for attempt in [] if self.is_stalled else list(self.pending.values()):
            need = self.world.need_on(attempt, self.kind)
            for node, free in self.free().items():
                if all(free[resource] >= amount for resource, amount in need.items()):
                    self.running[attempt.id] = (self.pending.pop(attempt.id), node)
                    self.world.begin(attempt)
                    break

    def finish(self, number, outcome=Outcome.EXITED, exit_code=0):
        attempt, node = self.running.pop(number)
        self.results.append((self.world.end(attempt, outcome, exit_code), node))

    def record(self, pool, end):
        forwarding.ended(self.world.state, pool, end, self.world.now)

    def drive(self):
        """What the server's driver does."""
        state, now = self.world.state, self.world.now
        pool = state.pools[self.name]
        forwarding.described(state, pool, [self.kind], None)
        results = {end.attempt: (end, node) for end, node in self.results}
        for number, forward in list(pool.forwards.items()):
            attempt = forward.attempt
            if number in state.outbox.attempts:
                continue
            if number in self.running or number in results:
                forwarding.started(state, pool, attempt, (self.running.get(number) or results[number])[1], now, now)
                if number in results:
                    self.record(pool, results[number][0])
                elif attempt.stop is Stop.CANCEL:
                    self.finish(number, Outcome.CANCELLED, None)
            elif attempt.stop or number not in self.pending:
                self.pending.pop(number, None)
                forwarding.withdrawn(state, pool, attempt, now)
            else:
                forwarding.accepted(state, pool, attempt, str(number), now)
        forwarding.surveyed(state, pool, self.free(), now)


class World:
    cluster_type = Cluster

    def __init__(self, agents=(), clusters=(), **terms):
        self.now = 1.0
        self.terms = [PoolTerms(name="agents", kind="local")]
        self.terms += [PoolTerms(name=kind.name, kind="slurm", forwards=True, **terms) for kind in clusters]
        self.agents = [Agent(self, kind) for kind in agents]
        self.clusters = [self.cluster_type(self, kind.name, kind) for kind in clusters]
        self.demands, self.jobs, self.attempts, self.counters = {}, {}, {}, State().counters
        self.live, self.history = set(), collections.defaultdict(list)
        self.crash()
        self.exchange()

    def crash(self):
        """Lose all that was not committed."""
        self.state = State(counters=copy.deepcopy(self.counters))
        inventory.configure(self.state, self.terms)
        for key, demand in self.demands.items():
            self.state.shape(key, demand)
        jobs = [job for job in self.jobs.values() if not job.is_finished]
        attempts = [each for each in self.attempts.values() if not each.outcome]
        control.restore(self.state, *copy.deepcopy((jobs, attempts)), self.now)
        for agent in self.agents:
            agent.is_connected = False

    def shape(self, pools=(), **request):
        key = repr((pools, request))
        self.state.shape(key, self.demands.setdefault(key, Demand(request=request, pools=list(pools))))
        return key

    def job(self, number):
        return self.state.jobs.get(number) or copy.deepcopy(self.jobs[number])

    def submit(self, *parts, **settings):
        number = self.add(*parts, **settings)
        self.cycle()
        return number

    def add(self, *parts, **settings):
        """Each part is a count and a shape."""
        stops = np.cumsum([count for count, _ in parts]).tolist()
        parts = [(stop, shape) for stop, (_, shape) in zip(stops, parts, strict=True)]
        job = Job(id=0, serial=0, name="job", parts=parts, submitted_at=self.now, **settings)
        control.submit(self.state, job, {parent: self.job(parent) for parent, _ in job.after}, self.now)
        return job.id

    def match(self, shapes):
        table = self.state.nodes
        for shape in shapes:
            inventory.matched(
                self.state, shape, Verdict(table=table, version=table.version, matches=np.ones(len(table), np.bool_))
            )

    def cycle(self):
        state = self.state
        self.match(inventory.unmatched(state, self.now))
        with contextlib.closing(schedule.steps(state, self.now)) as steps:
            for _ in steps:
                if self.interrupt() == "abandon":
                    break
        self.commit()

    def interrupt(self):
        """Between two steps of a pass."""

    def commit(self):
        state = self.state
        self.check()
        outbox = state.take_outbox()
        outbox.used = {}
        saved = copy.deepcopy(outbox)
        self.demands |= {key: state.shapes[key].demand for key in saved.demands}
        self.jobs |= saved.jobs
        self.attempts |= saved.attempts
        for number in saved.dropped:
            self.attempts.pop(number, None)
        self.counters = copy.deepcopy(state.counters)
        control.committed(state, outbox.jobs.values())
        for agent in self.agents:
            if agent.is_connected and agent.key in saved.agents:
                agent.inbox.append(saved.agents[agent.key])
        for cluster in self.clusters:
            if orders := saved.pools.get(cluster.name):
                cluster.submitted += len(orders.submit)
                cluster.pending |= {attempt.id: attempt for attempt, _ in orders.submit}
                cluster.pending |= {
                    attempt.id: attempt for attempt, _ in orders.update if attempt.id in cluster.pending
                }

    def exchange(self, seconds=0.001):
        """Let every message arrive, with no task ending."""
        for _ in range(3):
            self.now += seconds / 3
            for agent in self.agents:
                if not agent.is_connected:
                    agent.connect()
                while agent.inbox or agent.outbox:
                    agent.hear(), agent.speak()
            for cluster in self.clusters:
                cluster.work(), cluster.drive()
            self.cycle()

    def finish_all(self):
        for runner in self.agents + self.clusters:
            for number in list(runner.running):
                runner.finish(number)

    def need_on(self, attempt, kind):
        return self.state.shapes[attempt.shape].need_on(kind)

    def begin(self, attempt):
        task = (attempt.job, attempt.position)
        assert task not in self.live, f"{task} is running in two places"
        assert (Outcome.EXITED, 0) not in self.history[task], f"{task} runs again although it has succeeded"
        self.live.add(task)

    def end(self, attempt, outcome, exit_code):
        self.live.remove((attempt.job, attempt.position))
        self.history[attempt.job, attempt.position].append((outcome, exit_code))
        return End(attempt.id, outcome, self.now - 0.02, self.now, exit_code)

    def check(self):
        state = self.state
        for job in state.jobs.values():
            attempts = list(state.attempts_of.get(job.id, {}).values())
            sets = [*job.queued.values(), job.held, job.cancelled]
            positions = [each.position for each in attempts]
            positions += [n for each in sets for start, stop in ranges.spans(each) for n in range(start, stop)]
            assert len(set(positions)) == len(positions) == job.size - job.done - job.failed
            assert (job.active, job.running) == (len(attempts), sum(each.started_at is not None for each in attempts))
            assert job.active <= (job.throttle or job.size)
        for agent in state.agents.values():
            assert all(column[agent.node.row] >= 0 for column in state.nodes.free.values())
            for lane in agent.lanes.values():
                assert lane.recalling == sum(bool(each.stop) and not each.started_at for each in lane.attempts.values())
        for pool in state.pools.values():
            assert len(pool.forwards) <= pool.terms.max_jobs
