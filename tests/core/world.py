"""The core among imaginary agents and a batch pool, with slow messages, broken links and crashes."""

import collections
import contextlib
import copy

import numpy as np
from msgspec.structs import replace

from anyq.core import control, forwarding, inventory, lanes, ranges, reconcile, schedule
from anyq.core.forward_states import AT_GATE, Stage
from anyq.core.model import Demand, End, Job, Outcome, PoolTerms, Stop
from anyq.core.native import NativeJob, NativeState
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
        self.is_connected, self.booted_at = False, 0

    def reboot(self):
        self.disconnect()
        for attempt in self.running.values():
            self.world.end(attempt, Outcome.LOST, None)
        self.running.clear()
        self.queues.clear()
        self.booted_at = self.world.now = self.world.now + 0.001

    def connect(self):
        self.inbox.clear(), self.outbox.clear()
        queued = [attempt.id for queue in self.queues.values() for attempt in queue]
        running = [(number, self.world.now) for number in self.running]
        holdings = lanes.Holdings(booted_at=self.booted_at, running=running, queued=queued, ended=list(self.results))
        lanes.connected(self.world.state, "agents", self.kind, holdings, self.world.now)
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False
        lanes.disconnected(self.world.state, self.key, self.world.now)

    def hear(self):
        if not (self.inbox and self.is_connected):
            return
        orders, report = self.inbox.popleft(), lanes.Report()
        evicted = [number for number, _, _ in orders.evict]
        for attempt in orders.assign:
            self.queues[attempt.shape].append(attempt)
        for queue in self.queues.values():
            for attempt in [each for each in queue if each.id in orders.recall + orders.kill + evicted]:
                queue.remove(attempt)
                report.returned.append(attempt.id)
        for shape, (count, _, _) in orders.open.items():
            for _ in range(count):
                self._continue(shape, report)
        self.outbox.append(report)
        for number in orders.kill:
            if number in self.running:
                self.finish(number, Outcome.CANCELLED, None)
        for number in evicted:
            if number in self.running:
                self.finish(number, Outcome.EVICTED, None)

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
    """It starts jobs in order while it has room, unless it is stalled. `others` is what other people's jobs hold.

    `pending` and `running` are by attempt. `claims` and `results` are the spool, and `natives` what the pool lists.
    """

    def __init__(self, world, name, kind):
        self.world, self.name, self.kind = world, name, kind
        self.pending, self.running = {}, {}
        self.claims, self.results, self.natives, self.ids = {}, {}, {}, {}
        self.is_stalled, self.others, self.submitted = False, 0, 0
        self.hides_until = -1000  # Until then, its listing and its history answer with nothing.
        self.marks = reconcile.Marks("anyq-", "/spool")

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
                    self.claims[attempt.id] = node
                    self.show(attempt.id, state=NativeState.RUNNING)
                    self.world.begin(attempt)
                    break

    def show(self, number, **fields):
        self.natives[self.ids[number]] = replace(self.natives[self.ids[number]], **fields)

    def finish(self, number, outcome=Outcome.EXITED, exit_code=0):
        attempt, _ = self.running.pop(number)
        self.results[number] = (self.world.end(attempt, outcome, exit_code), False)
        self.show(number, state=NativeState.LOST if outcome is Outcome.LOST else NativeState.EXITED)

    def requeue_itself(self, number):
        """It exits with 0, and its work is not done."""
        attempt, _ = self.running.pop(number)
        end = self.world.end(attempt, Outcome.REQUEUED, 0)
        self.results[number] = (replace(end, outcome=Outcome.EXITED), True)
        self.show(number, state=NativeState.PENDING, restarts=1)

    def hold_by_policy(self, number):
        if self.pending.pop(number, None) is None:
            self.finish(number, Outcome.LOST, None)
        self.show(number, state=NativeState.ERROR, reason="site policy")

    def take(self, orders):
        """What the server's submitter and canceller do. The server may have crashed since."""
        state, now = self.world.state, self.world.now
        pool = state.pools[self.name]
        for attempt, _ in orders.submit:
            forward = pool.forwards[attempt.id]
            if forward.attempt.stop is None:
                forwarding.submission_begun(forward)
                native_id = self.ids[attempt.id] = attempt.native_id or str(attempt.id)
                new = NativeJob(id=native_id, tag=f"anyq-{attempt.id}", state=NativeState.PENDING, folder="/spool")
                self.natives.setdefault(native_id, new)
                self.pending[attempt.id] = attempt
                self.submitted += 1
                forwarding.submitted(state, pool, forward, native_id, now)
        self.pending |= {attempt.id: attempt for attempt, _ in orders.update if attempt.id in self.pending}
        for removal in orders.remove:
            if removal.is_id_current and removal.attempt.id in self.running:
                self.finish(removal.attempt.id, Outcome.CANCELLED, None)

    def record(self, pool, end):
        forwarding.ended(self.world.state, pool, end, self.world.now)

    def drive(self):
        """What the server's driver does."""
        state, now = self.world.state, self.world.now
        pool = state.pools[self.name]
        forwarding.described(state, pool, [self.kind], None)
        before = reconcile.stages_before_survey(pool)
        for number, forward in list(pool.forwards.items()):
            if number in self.claims and forward.stage in AT_GATE:
                forwarding.started(state, pool, forward.attempt, self.claims[number], now, now)
            if reconcile.needs_probe(pool, forward) and number in self.running:
                reconcile.answered(pool, [number], now)
                if forward.attempt.stop is Stop.CANCEL and number not in state.outbox.attempts:
                    self.finish(number, Outcome.CANCELLED, None)
            if number in self.results:
                reconcile.reported(pool, *self.results[number], now)
        listing = [] if now < self.hides_until else self.natives.values()
        reconcile.listed(state, pool, before, reconcile.identify(pool.forwards, listing, self.marks), now)
        for number, forward in list(pool.forwards.items()):
            if forward.stage is Stage.CONCLUDED:
                self.record(pool, forward.end)
            elif forwarding.is_to_be_withdrawn(forward) and number not in state.outbox.attempts:
                self.pending.pop(number, None)
                if forward.stage is Stage.DROPPED:
                    forwarding.dropped(state, pool, forward, "", "", "/spool", now)
                forwarding.withdrawn(state, pool, forward.attempt, now)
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
        self.held = {}  # By task: the last attempt, of any task, before it was held.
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

    def hold(self, job, span):
        count = control.hold(self.state, job, span, self.now)
        self.commit()
        for position in () if job.is_finished else range(*span):
            self.held.setdefault((job.id, position), self.state.counters.attempt)
        return count

    def release(self, job, span):
        self.forget_holds(job, span)
        return control.release(self.state, job, span, self.now)

    def forget_holds(self, job, span):
        for position in range(*span):
            self.held.pop((job.id, position), None)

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
                cluster.take(orders)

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
        assert attempt.id <= self.held.get(task, attempt.id), f"{task} starts although it is held"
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
