"""A simulated node: it obeys and reports as the real agent does."""

import math
from collections import deque
from collections.abc import Callable

from anyq.core import lanes, pilots
from anyq.core.model import Attempt, End, Outcome, host_name
from anyq.core.outbox import AgentOrders
from anyq.nodes import NodeClass
from anyq.simulation.world import Run, World


class Agent:
    def __init__(self, world: World, pool: str, kind: NodeClass, pilot: int | None = None) -> None:
        self.world, self.clock, self.kind, self.pilot = world, world.clock, kind, pilot
        self.key = (pool, kind.name)
        self.queues: dict[str, deque[Attempt]] = {}
        self.runs: dict[int, Run] = {}
        self.unconfirmed: dict[int, End] = {}
        self.link: object | None = None  # Messages that were sent over another are lost.
        self.booted_at = self.born_at = world.clock.now - 1
        self.ends_at = math.inf
        self.on_leaving: Callable[[], object] | None = None
        self.may_leave = False

    def connect(self) -> None:
        state, now, self.link = self.world.state, self.clock.now, object()
        holdings = lanes.Holdings(
            booted_at=self.booted_at,
            running=[(number, run.started_at) for number, run in self.runs.items()],
            suspended=[number for number, run in self.runs.items() if run.stopped_at is not None],
            queued=[attempt.id for queue in self.queues.values() for attempt in queue],
            ended=list(self.unconfirmed.values()),
            life_s=self.ends_at - now if self.ends_at < math.inf else None,
            age_s=now - self.born_at,
        )
        pilot = state.attempts[self.pilot] if self.pilot else None
        if pilot:
            pilots.connected(state, pilot, host_name(self.kind.name), now)
        lanes.connected(state, self.key[0], self.kind, holdings, now, pilot)
        self.world.confirm(self.unconfirmed, holdings.ended)
        self.world.wake()

    def disconnect(self) -> None:
        self.link = None
        lanes.disconnected(self.world.state, self.key, self.clock.now)

    def fail(self) -> list[int]:
        """The node goes down with all that runs on it. Return the attempts that had begun."""
        self.disconnect()
        runs, self.runs, self.queues, self.booted_at = self.runs, {}, {}, self.clock.now + 1e-6
        for run in runs.values():
            run.outcome = Outcome.LOST
            self.world.end(run)
        return list(runs)

    def hear(self, link: object, orders: AgentOrders) -> None:
        if link is not self.link or link is None:
            return
        report, now = lanes.Report(), self.clock.now
        for attempt in orders.assign:
            (self.queues.get(attempt.shape) or self.queues.setdefault(attempt.shape, deque())).append(attempt)
        if orders.recall or orders.kill or orders.evict or orders.suspend or orders.resume:
            self._take_back(
                {*orders.recall, *orders.kill, *orders.suspend, *(each[0] for each in orders.evict)}, report
            )
            for number in orders.resume:
                if (run := self.runs.get(number)) and run.stopped_at is not None:
                    self._go_on(run, run.ends_at + now - run.stopped_at, run.outcome)
            for run in [self.runs[number] for number in orders.suspend if number in self.runs]:
                self.world.suspend(run)
                report.suspended.append(run.attempt.id)
            for number, _, grace_s in orders.evict:  # A task is taken to use all its grace.
                if run := self.runs.get(number):
                    self._go_on(run, min(now + grace_s, run.ends_at + now - (run.stopped_at or now)), Outcome.EVICTED)
            for run in [self.runs[number] for number in orders.kill if number in self.runs]:
                self._go_on(run, now, Outcome.CANCELLED)
        for shape, (count, _, _) in orders.open.items():
            for _ in range(count):
                self._continue(shape, report)
        self.may_leave |= orders.leave
        self._send(report)

    def _take_back(self, unwanted: set[int], report: lanes.Report) -> None:
        for shape, queue in self.queues.items():
            report.returned += [attempt.id for attempt in queue if attempt.id in unwanted]
            self.queues[shape] = deque(attempt for attempt in queue if attempt.id not in unwanted)

    def _go_on(self, run: Run, ends_at: float, outcome: Outcome) -> None:
        run.stopped_s += self.clock.now - (run.stopped_at or self.clock.now)
        run.ends_at, run.outcome, run.stopped_at = ends_at, outcome, None
        self.clock.at(ends_at, self._finish, run)

    def _continue(self, shape: str, report: lanes.Report, may_go_on: bool = True) -> None:
        queue = self.queues.get(shape)
        if not queue or not may_go_on:
            report.closed[shape] = report.closed.get(shape, 0) + 1
            return
        run = self.world.begin(queue.popleft())
        if not queue:
            del self.queues[shape]
        self.runs[run.attempt.id] = run
        report.started.append((run.attempt.id, run.started_at))
        self.clock.at(run.ends_at, self._finish, run)

    def _finish(self, run: Run) -> None:
        if self.runs.get(run.attempt.id) is run and run.stopped_at is None and run.ends_at <= self.clock.now:
            del self.runs[run.attempt.id]
            end = self.unconfirmed[run.attempt.id] = self.world.end(run)
            report = lanes.Report(ended=[end])
            self._continue(run.attempt.shape, report, run.outcome not in (Outcome.EVICTED, Outcome.CANCELLED))
            self._send(report)

    def _send(self, report: lanes.Report) -> None:
        self.world.carry(self._arrive, self.link, report)
        if self.may_leave and self.on_leaving and not self.runs:
            self.on_leaving()

    def _arrive(self, link: object, report: lanes.Report) -> None:
        if link is self.link and link is not None:
            lanes.reported(self.world.state, self.key, report, self.clock.now)
            self.world.confirm(self.unconfirmed, report.ended)
            if report.ended or report.closed or report.returned or report.suspended:
                self.world.wake()
