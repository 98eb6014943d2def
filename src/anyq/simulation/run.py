"""One trace on one site: the loop that the server's engine is in production."""

import asyncio
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import astuple

from anyq.config import BatchConfig
from anyq.config.clouds import CloudConfig
from anyq.core import control, fit, inventory, leases, schedule
from anyq.core.model import Attempt, End, Job, Outcome, digest_of
from anyq.core.outbox import Outbox
from anyq.core.state import Shape, State, Verdict
from anyq.core.vms import Vm
from anyq.errors import InputError
from anyq.nodes import NodeClass
from anyq.policy import charging, guarantees, routing, terms
from anyq.policy.assessor import Assessor
from anyq.simulation import leftovers
from anyq.simulation.agent import Agent
from anyq.simulation.clock import START, Clock
from anyq.simulation.cloud import Cloud
from anyq.simulation.cluster import Cluster
from anyq.simulation.results import Result
from anyq.simulation.scenario import Scenario, Translator
from anyq.simulation.tally import Tally
from anyq.simulation.workload import PastJob, Workload
from anyq.simulation.world import Run

FIRST_TICK_S = 1  # The server looks twice a second. Here the looks thin out while nothing happens.
STUCK_AFTER_S = 30 * 86400
PROGRESS_EVERY = 32  # Steps of the clock.
_SHAPED = slice(2, None)  # The fields of a PastJob that its shape follows from.


class Simulation:
    cloud_class = Cloud

    def __init__(self, scenario: Scenario, workload: Workload, seed: int = 0) -> None:
        self.scenario, self.workload = scenario, workload
        self.clock, self.chance, self.state = Clock(), random.Random(seed), State()
        self.agents: dict[tuple[str, str], Agent] = {}
        self.clusters: dict[str, Cluster] = {}
        self.clouds: dict[str, Cloud] = {}
        self.tally = Tally(scenario)
        self.past_jobs: dict[int, PastJob] = {}  # Of the jobs that have not ended.
        self._translator, self._assessor = Translator(scenario), Assessor(scenario.config)
        self._terms = terms.site_terms(scenario.config)
        self._has_routes = bool(scenario.config.routes or scenario.config.habits)
        self._has_ads = bool(self._has_routes or scenario.config.expressions()) or any(
            map(self._terms.rules.overrides, ("rank", "may_drain"))
        )
        self._loop = asyncio.Runner()
        self._shapes: dict[tuple[Any, ...], Shape | str] = {}  # Or why there is none.
        self._offset = START - workload.jobs[0].submitted_at
        self._kept_s: dict[int, float] = {}  # What leases had run when they were saved. It is neither lost nor a wait.
        self._is_awake = False
        self._running = 0
        self._busy_at = START

    def run(self, progress: Callable[[int], object] = lambda _: None) -> Result:
        """`progress` is told how many jobs have ended or been refused."""
        try:
            self.open()
            self._play(progress)
        finally:
            if self._has_ads:
                self._loop.run(self._assessor.matcher.close())
            self._loop.close()
        for job in [self.state.jobs[number] for number in self.past_jobs if number in self.state.jobs]:
            causes = self.tally.never_ran if job.started_at is None else self.tally.never_finished
            causes[leftovers.cause(self.state, job)] += 1
        if given_up := len(self.past_jobs.keys() - self.state.jobs.keys()):
            self.tally.never_finished["were ended by the scheduler"] += given_up
        return self.tally.result(self.state, self._offset)

    def open(self) -> None:
        if self._has_ads:
            self._loop.run(self._assessor.matcher.inspect(self.scenario.config.expressions()))
        self.configure()
        for name, pool in self.scenario.config.pools.items():
            classes = self.scenario.classes[name]
            if isinstance(pool, CloudConfig):
                self.clouds[name] = self.cloud_class(self, name, pool, classes, self.agents)
                self.clouds[name].describe()
                continue
            if isinstance(pool, BatchConfig):
                cluster = self.clusters[name] = Cluster(self, name, pool, classes, self.agents)
                cluster.describe()
            else:
                own = [
                    NodeClass(
                        name=node, capacity=kind.capacity, ad=kind.ad, nodes={node: {}}, max_time_s=kind.max_time_s
                    )
                    for kind in classes
                    for node in kind.nodes
                ]
                inventory.set_classes(self.state, self.state.pools[name], own)
                for kind in own:
                    self.agents[name, kind.name] = Agent(self, name, kind)
                    self.agents[name, kind.name].connect()
            for node in dict.fromkeys(node for kind in classes for node in kind.nodes):
                self._plan_failure(name, node)
        for shortfall in guarantees.shortfalls(self.state):
            raise InputError(f"{self.scenario.name}: {shortfall}")

    def configure(self) -> None:
        inventory.configure(self.state, self.scenario.pool_terms())
        inventory.set_policy(self.state, self._terms, self.clock.now)

    def _plan_failure(self, pool: str, node: str) -> None:
        stated = self.scenario.config.pools[pool].simulate
        if stated and stated.node_fails_every:
            fails_at = self.clock.now + self.chance.expovariate(1 / stated.node_fails_every)
            if pool in self.clusters:
                self.clock.at(fails_at, self.clusters[pool].fail, node)
                self.clock.at(fails_at + stated.repair, self.clusters[pool].repair, node)
            else:
                self.clock.at(fails_at, self.agents[pool, node].fail)
                self.clock.at(fails_at + stated.repair, self.agents[pool, node].connect)
            self.clock.at(fails_at + stated.repair, self._plan_failure, pool, node)

    def _play(self, progress: Callable[[int], object]) -> None:
        clock, jobs, index, steps, tick_s = self.clock, self.workload.jobs, 0, 0, math.inf
        while index < len(jobs) or (self.state.jobs and clock.now - self._busy_at < STUCK_AFTER_S):
            arrival_at = jobs[index].submitted_at + self._offset if index < len(jobs) else math.inf
            event_at = min(arrival_at, clock.next_moment())
            tick_at = min(max(clock.now + 1e-3, schedule.next_moment(self.state)), clock.now + tick_s)
            if min(event_at, tick_at) == math.inf:
                break
            if self._running or index < len(jobs):
                self._busy_at = max(self._busy_at, min(event_at, tick_at))
            clock.advance(min(event_at, tick_at))
            while index < len(jobs) and jobs[index].submitted_at + self._offset <= clock.now:
                self.submit(jobs[index])
                index += 1
            steps += 1
            if not steps % PROGRESS_EVERY:
                progress(index - len(self.past_jobs))
            self._is_awake |= tick_at <= event_at
            while self._is_awake:
                self.cycle()
            needs_ticks = self.state.fed or (self.clusters and schedule.is_restless(self.state))
            tick_s = math.inf if not needs_ticks else 3 * min(tick_s, 3600) if tick_at < event_at else FIRST_TICK_S

    def submit(self, past: PastJob) -> None:
        state, now, key = self.state, self.clock.now, astuple(past)[_SHAPED]
        if past.is_foreign and self.clouds:
            cloud = self.clouds[self._translator.cloud_of(past)]
            cloud.host(past)
            self.tally.note_foreign(past, cloud.config, now)
            self._busy_at = max(self._busy_at, now + past.run_s)
            return
        shape = self._shapes.get(key) or self._shapes.setdefault(key, self._shape(past))
        if isinstance(shape, str):
            self.tally.never_ran[shape] += 1
            return
        shape = state.shape(shape.key, shape.demand)
        if shape.demand.is_pilot:
            self._lease(past, shape)
            return
        job = Job(id=0, serial=0, name="", parts=[(1, shape.key)], submitted_at=now, priority=past.priority)
        job.nice = shape.demand.nice
        control.submit(state, job, {}, now)
        self.past_jobs[job.id], self._is_awake = past, True

    def _lease(self, past: PastJob, shape: Shape) -> None:
        self._assess(shape)
        pool = self.state.pools[shape.demand.pools[0]]
        if not pool.has_flavours or (flavour := leases.cheapest(self.state, pool, shape)) is None:
            self.tally.never_ran["fit no pool"] += 1
            return
        job = leases.create(self.state, pool, shape.demand, flavour, Vm(flavour=flavour.name), None, self.clock.now)
        self.past_jobs[job.id], self._is_awake = past, True

    def _shape(self, past: PastJob) -> Shape | str:
        config, demand = self.scenario.config, self._translator.demand(past)
        try:
            if self._has_routes:
                demand = self._loop.run(routing.routed(config, self._assessor.matcher, demand)).demand
        except InputError:
            return "were refused by a route"
        try:
            demand = charging.charged(config, demand, demand.group)
        except InputError:
            return "asked for more than a limit allows"
        shape = self.state.shape(digest_of(demand.text()), demand)
        self._assess(shape)
        return shape if fit.reach(self.state, shape).bits else "fit no pool"

    def _assess(self, shape: Shape) -> None:
        table = self.state.nodes
        if self._has_ads:
            verdict, _ = self._loop.run(self._assessor.verdict(self.state, shape, math.inf))
        else:
            verdict = Verdict(table=table, version=table.version, matches=np.ones(len(table), np.bool_))
        inventory.matched(self.state, shape, verdict)

    def cycle(self) -> None:
        state, now, self._is_awake = self.state, self.clock.now, False
        for shape in inventory.unmatched(state, now) if inventory.may_be_unmatched(state, now) else ():
            self._assess(shape)
        first_attempt, first_pilot = state.counters.attempt, state.counters.pilot
        self.tally.note_idling(state, now)
        schedule.run(state, now)
        outbox = self.commit(state.take_outbox())
        for key, orders in outbox.agents.items():
            if agent := self.agents.get(key):
                self.carry(agent.hear, agent.link, orders)
        for name, pool_orders in outbox.pools.items():
            self.clusters[name].hear(pool_orders)
        for name in sorted(outbox.clouds):
            self.clouds[name].hear(list(outbox.jobs.values()))
        if state.questions:
            self._loop.run(self._assessor.rule(state))
            self.wake()
        if (
            state.counters.attempt - first_attempt >= schedule.most_assigned(state)
            or state.counters.pilot > first_pilot
        ):
            self.wake()

    def commit(self, outbox: Outbox) -> Outbox:
        control.committed(self.state, outbox.jobs.values())
        return outbox

    def begin(self, attempt: Attempt) -> Run:
        now, run_s = self.clock.now, self.past_jobs[attempt.job].run_s - self._kept_s.get(attempt.job, 0)
        limit_s = self.state.shapes[attempt.shape].demand.request.get("time_s", math.inf)
        self._running += 1
        return Run(attempt, now, now + min(run_s, limit_s), Outcome.EXITED if run_s <= limit_s else Outcome.TIMED_OUT)

    def suspend(self, run: Run) -> None:
        if run.stopped_at is None:
            run.stopped_at = self.clock.now
            self.tally.suspensions += 1

    def end(self, run: Run) -> End:
        now, number = self.clock.now, run.attempt.job
        self._running -= 1
        is_over = run.outcome in (Outcome.EXITED, Outcome.TIMED_OUT)
        past = self.past_jobs.pop(number) if is_over else self.past_jobs[number]
        submitted_at = past.submitted_at + self._offset + (kept_s := self._kept_s.pop(number, 0))
        if number < 0 and not is_over:
            self._kept_s[number] = kept_s + now - run.started_at
        self.tally.note(run, past, self.state.shapes[run.attempt.shape].demand, submitted_at, now)
        return run.end(now)

    def carry(self, action: Callable[..., object], *arguments: object) -> None:
        action(*arguments)

    def confirm(self, kept: dict[int, End], ends: list[End]) -> None:
        for end in ends:
            kept.pop(end.attempt, None)

    def wake(self) -> None:
        self._is_awake = True
