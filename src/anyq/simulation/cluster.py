"""A simulated batch pool, and what the server's driver would tell the core of it.

Each job waits out a random delay, and then starts as soon as it has room, the oldest first.
"""

import math

from msgspec import Struct

from anyq.config import BatchConfig
from anyq.core import fit, forwarding, lanes, pilots, reconcile
from anyq.core.forward_states import Stage
from anyq.core.model import CREW, Attempt, End, Outcome
from anyq.core.native import NativeJob, NativeState
from anyq.core.outbox import PoolOrders
from anyq.core.state import Pool
from anyq.matching import ads
from anyq.nodes import Amounts, NodeClass
from anyq.simulation.agent import Agent
from anyq.simulation.world import Run, World


class ClusterJob(Struct):
    attempt: Attempt
    nodes: list[tuple[str, NodeClass]]  # That it may land on.
    is_eligible: bool = False
    holding: list[tuple[str, NodeClass, Amounts]] = []
    run: Run | None = None
    crew: list[Agent] = []


class Cluster:
    def __init__(
        self,
        world: World,
        name: str,
        config: BatchConfig,
        classes: list[NodeClass],
        agents: dict[tuple[str, str], Agent],
    ) -> None:
        """`agents` is where those of its pilots are to be found."""
        self.world, self.clock, self.name, self.config, self.classes = world, world.clock, name, config, classes
        self.agents = agents
        self.free = {node: dict(kind.capacity) for kind in classes for node in kind.nodes}
        self.down: set[str] = set()
        self.pending: dict[int, ClusterJob] = {}
        self.running: dict[int, ClusterJob] = {}
        self._is_survey_due = False

    @property
    def pool(self) -> Pool:
        return self.world.state.pools[self.name]

    def describe(self) -> None:
        forwarding.described(self.world.state, self.pool, self.classes, None)
        self.survey()

    def survey(self) -> None:
        self._is_survey_due = False
        free = {node: amounts for node, amounts in self.free.items() if node not in self.down}
        forwarding.surveyed(self.world.state, self.pool, free, self.clock.now)
        self.world.wake()

    def _changed(self) -> None:
        if not self._is_survey_due:
            self._is_survey_due = True
            self.clock.at(self.clock.now + self.config.poll_interval, self.survey)

    def hear(self, orders: PoolOrders) -> None:
        state, now = self.world.state, self.clock.now
        mean_s = self.config.simulate.queue_delay if self.config.simulate else 0
        for attempt, rows in orders.submit:
            nodes = [(node.name, node.kind) for row in rows if (node := state.nodes.nodes[row])]
            job = self.pending[attempt.id] = ClusterJob(attempt, nodes)
            self.clock.at(now + (mean_s and self.world.chance.expovariate(1 / mean_s)), self._become_eligible, job)
            forward = self.pool.forwards[attempt.id]
            forwarding.submission_begun(forward)
            forwarding.submitted(state, self.pool, forward, str(attempt.id), now)
        for attempt in orders.stop:
            if self.pending.pop(attempt.id, None):
                forwarding.withdrawn(state, self.pool, state.attempts[attempt.id], now)
        for removal in orders.remove:
            if removal.attempt.id in self.running:
                self.finish(self.running[removal.attempt.id], Outcome.CANCELLED)
        if orders.stop or orders.remove or len(orders.submit) >= forwarding.MAX_UNSENT:
            self.world.wake()

    def _become_eligible(self, job: ClusterJob) -> None:
        job.is_eligible = True
        if job.attempt.id in self.pending:
            self._try(job)

    def _try(self, job: ClusterJob) -> bool:
        shape = self.world.state.shapes[job.attempt.shape]
        plan, holding = fit.layout(shape.demand, self.pool), list[tuple[str, NodeClass, Amounts]]()
        for node, kind in job.nodes:
            if self.free[node]["cpus"] and node not in self.down:
                need, free = shape.need_on(kind, plan.piece), self.free[node]
                room = min(free[name] // amount for name, amount in need.items() if amount and name in free)
                holding += [(node, kind, need)] * min(room, 1 if plan.one_per_node else plan.pieces - len(holding))
                if len(holding) == plan.pieces:
                    self._start(job, holding)
                    return True
        return False

    def _start(self, job: ClusterJob, holding: list[tuple[str, NodeClass, Amounts]]) -> None:
        state, now, attempt = self.world.state, self.clock.now, self.world.state.attempts[job.attempt.id]
        job.holding, self.running[attempt.id] = holding, self.pending.pop(attempt.id)
        self._occupy(job, 1)
        forwarding.started(state, self.pool, attempt, holding[0][0], now, now)
        if attempt.job > 0:
            job.run = self.world.begin(attempt)
            self.clock.at(job.run.ends_at, self.finish, job, job.run.outcome)
            return
        demand = state.shapes[attempt.shape].demand
        ends_at = now + demand.request.get("time_s", math.inf)
        for node, kind, need in holding:
            name, site = f"{node}#{attempt.id}", self.config.site_ad()
            ad = ads.node_ad(kind, node, self.name, self.config.kind, site, self.config.requirements)
            charge = fit.charge_of(demand, self.pool.terms)
            own = NodeClass(name=name, capacity=need, ad=ad, nodes={name: {}}, queue=kind.queue, charge=charge)
            agent = self.agents[self.name + CREW, name] = Agent(self.world, self.name + CREW, own, attempt.id)
            agent.ends_at, agent.on_leaving = ends_at, lambda: self.clock.at(self.clock.now, self._leave, job)
            job.crew.append(agent)
            agent.connect()
        if ends_at < math.inf:
            self.clock.at(ends_at, self.finish, job, Outcome.TIMED_OUT)

    def _leave(self, job: ClusterJob) -> None:
        if all(agent.may_leave and not agent.runs for agent in job.crew):
            self.finish(job, Outcome.EXITED)

    def _occupy(self, job: ClusterJob, times: int) -> None:
        for node, _, need in job.holding:
            for name in need.keys() & self.free[node].keys():
                self.free[node][name] -= need[name] * times
        self._changed()
        self.world.wake()

    def finish(self, job: ClusterJob, outcome: Outcome) -> None:
        if self.running.pop(job.attempt.id, None) is None:
            return
        state, now = self.world.state, self.clock.now
        self._occupy(job, -1)
        if job.run is not None:
            job.run.outcome = outcome
            forwarding.ended(state, self.pool, self._concluded(self.world.end(job.run)), now)
        else:
            begun = [number for agent in job.crew for number in self.agents.pop(agent.key).fail()]
            lanes.deliver(state, [end for agent in job.crew for end in agent.unconfirmed.values()], now)
            end = End(job.attempt.id, outcome, None, now, 0 if outcome is Outcome.EXITED else None)
            pilots.ended(state, self.pool, self._concluded(end), begun, "", now)
        self._start_what_fits()

    def _concluded(self, result: End) -> End:
        """What the core makes of the wrapper's result and, if it asks, of the pool's word."""
        state, now, forward = self.world.state, self.clock.now, self.pool.forwards[result.attempt]
        reconcile.reported(self.pool, result, False, now)
        if forward.stage is Stage.REPORTED:
            native = NativeJob(id=str(result.attempt), tag="", state=NativeState.LOST)
            reconcile.listed(state, self.pool, {result.attempt: forward.stage}, {result.attempt: native}, now)
        return forward.end or result

    def _start_what_fits(self) -> None:
        too_large = set()
        for job in [each for each in self.pending.values() if each.is_eligible]:
            if job.attempt.shape not in too_large and not self._try(job):
                too_large.add(job.attempt.shape)

    def fail(self, node: str) -> None:
        self.down.add(node)
        for job in [each for each in self.running.values() if any(name == node for name, _, _ in each.holding)]:
            self.finish(job, Outcome.LOST)
        self._changed()

    def repair(self, node: str) -> None:
        self.down.discard(node)
        self._changed()
        self._start_what_fits()
