"""A simulated cloud, what the server's driver would tell the core of it, and the holders of its leases.

A VM boots in the pool's `queue_delay`, and a save takes half of `leases.save_time`. A holder renews whenever that is
allowed, and releases the lease once its VM has run for as long as it did in the trace.
"""

import contextlib
import math
from collections.abc import Callable

from msgspec import Struct

from anyq.config.clouds import CloudConfig
from anyq.core import fit, lanes, leases, quota, sightings
from anyq.core.model import CREW, Attempt, Fate, Job, Outcome
from anyq.core.state import Pool
from anyq.core.vms import Action, Answer, Cause, Condition, Lag, Sighting, Step
from anyq.errors import AnyqError
from anyq.matching import ads
from anyq.nodes import NodeClass
from anyq.simulation.agent import Agent
from anyq.simulation.workload import PastJob
from anyq.simulation.world import Run, World


class Machine(Struct):
    job: int
    flavour: NodeClass
    condition: Condition = Condition.CHANGING
    run: Run | None = None  # Of a lease.
    agent: Agent | None = None

    def sighting(self) -> Sighting:
        size = self.flavour.capacity
        return Sighting(
            id=str(self.job),
            condition=self.condition,
            job=self.job,
            cpus=size["cpus"],
            memory_mib=size["memory_mib"],
        )


def _is_steady(job: Job) -> bool:
    return not job.vm.is_doomed and (not job.active or (job.vm.is_up and not job.vm.is_leaving))


class Cloud:
    lag = Lag()

    def __init__(
        self,
        world: World,
        name: str,
        config: CloudConfig,
        flavours: list[NodeClass],
        agents: dict[tuple[str, str], Agent],
    ) -> None:
        self.world, self.clock, self.name, self.config, self.agents = world, world.clock, name, config, agents
        self.flavours = {each.name: each for each in flavours}
        self.machines: dict[int, Machine] = {}
        self._foreign: list[Sighting] = []
        self._survey_at = math.inf

    @property
    def pool(self) -> Pool:
        return self.world.state.pools[self.name]

    def describe(self) -> None:
        quota.described(self.world.state, self.pool, list(self.flavours.values()), self.clock.now)
        self._look_again()

    def hear(self, jobs: list[Job]) -> None:
        """These have changed."""
        for job in jobs:
            is_ending = job.is_lease and (job.vm.cause is Cause.TERM or (job.on_hold and job.vm.has_lapsed))
            if is_ending and job.id in self.pool.pilots:
                with contextlib.suppress(AnyqError):
                    leases.check_renewal(self.world.state, job, self.clock.now)
                    leases.renew(self.world.state, job, self.clock.now)
                    self.world.wake()
        self._want_survey()

    def _want_survey(self, after_s: float = 1) -> None:
        if (at := self.clock.now + after_s) < self._survey_at:
            self._survey_at = at
            self.clock.at(at, self._survey_if_due)

    def _survey_if_due(self) -> None:
        if self.clock.now >= self._survey_at:
            self.survey()

    def listing(self) -> list[Sighting]:
        return [each.sighting() for each in self.machines.values()] + self._foreign

    def host(self, past: PastJob) -> None:
        """VMs that anyq did not make. They wait for nothing."""
        found = Sighting(
            id="",
            condition=Condition.RUNNING,
            is_foreign=True,
            cpus=past.cpus,
            memory_mib=past.memory_mib,
            gpus=past.gpus,
        )
        self._foreign.append(found)
        self._look_again()
        self.clock.at(self.clock.now + past.run_s, self._foreign.remove, found)
        self.clock.at(self.clock.now + past.run_s + 1, self._look_again)  # By then, the next record may have begun.

    def _look_again(self) -> None:
        self.survey()
        self.world.wake()

    def survey(self) -> None:
        state, now, self._survey_at = self.world.state, self.clock.now, math.inf
        outside = self.pool.outside
        for step in sightings.surveyed(state, self.pool, self.listing(), (), self.lag, now, now):
            self.call(step)
        if not all(_is_steady(job) or self._will_tell(job) for job in self.pool.pilots.values()):
            self._want_survey(self.config.poll_interval)
        if state.outbox.jobs or self.pool.outside != outside:
            self.world.wake()

    def _will_tell(self, job: Job) -> bool:
        """A machine that is changing asks for a survey when it is done."""
        machine = self.machines.get(job.id)
        is_changing = machine is not None and machine.condition is Condition.CHANGING
        return job.is_finished or (is_changing and not job.vm.is_doomed and not self.lag.settle_s)

    def call(self, step: Step) -> None:
        self.reply(step, *self.answer(step))

    def reply(self, step: Step, answer: Answer, text: str) -> None:
        sightings.answered(self.world.state, self.pool, step, answer, text, self.clock.now)
        self.world.wake()
        if answer is not Answer.TAKEN:
            self._want_survey()
        elif step.action is not Action.TELL and self.lag.settle_s:
            self._want_survey(self.config.poll_interval)

    def answer(self, step: Step) -> tuple[Answer, str]:
        self.take(step)
        return Answer.TAKEN, str(step.job)

    def take(self, step: Step) -> None:
        state, machine = self.world.state, self.machines.get(step.job)
        boot_s = self.config.simulate.queue_delay if self.config.simulate else 0
        if machine is None:
            if step.action is Action.CREATE:
                machine = self.machines[step.job] = Machine(step.job, self.flavours[state.jobs[step.job].vm.flavour])
                self._change(machine, boot_s, self._boot)
        elif step.action is Action.RESUME and machine.condition is Condition.SAVED:
            self._change(machine, boot_s, self._boot)
        elif step.action in (Action.SAVE, Action.STOP) and machine.condition is Condition.RUNNING:
            self._halt(machine)
            self._change(machine, state.books.terms.leases.save_s / 2, self._rest)
        elif step.action is Action.DELETE:
            self._halt(self.machines.pop(step.job))
            self._want_survey()

    def _change(self, machine: Machine, after_s: float, change: Callable[[Machine], None]) -> None:
        def complete() -> None:
            if self.machines.get(machine.job) is machine:
                change(machine)
                self._want_survey()

        machine.condition = Condition.CHANGING
        self.clock.at(self.clock.now + after_s, complete)

    def _rest(self, machine: Machine) -> None:
        machine.condition = Condition.SAVED

    def _boot(self, machine: Machine) -> None:
        machine.condition, job = Condition.RUNNING, self.world.state.jobs.get(machine.job)
        if job is None or job.vm.is_doomed or (attempt := quota.attempt_of(self.world.state, job)) is None:
            return
        if not job.is_lease:
            self._start_agent(machine, attempt)
        else:
            run = machine.run = self.world.begin(attempt)
            self.clock.at(run.ends_at, self._release, machine, run)

    def _release(self, machine: Machine, run: Run) -> None:
        if machine.run is run:
            machine.run = None
            self.world.end(run)
            state = self.world.state
            leases.doom(state, state.jobs[machine.job], Fate.CANCELLED, "it was released", self.clock.now)
            self.world.wake()

    def _start_agent(self, machine: Machine, attempt: Attempt) -> None:
        config, flavour, name = self.config, machine.flavour, f"vm{-attempt.job}#{attempt.id}"
        ad = ads.node_ad(flavour, flavour.name, self.name, config.kind, config.site_ad(), config.requirements)
        charge = fit.charge_of(self.world.state.shapes[attempt.shape].demand, self.pool.terms)
        own = NodeClass(name=name, capacity=flavour.capacity, ad=ad, nodes={name: {}}, charge=charge)
        machine.agent = self.agents[self.name + CREW, name] = Agent(self.world, self.name + CREW, own, attempt.id)
        machine.agent.connect()

    def _halt(self, machine: Machine) -> None:
        if machine.run:
            machine.run.outcome = Outcome.EVICTED
            self.world.end(machine.run)
            machine.run = None
        if machine.agent:
            self.agents.pop(machine.agent.key).fail()
            lanes.deliver(self.world.state, list(machine.agent.unconfirmed.values()), self.clock.now)
