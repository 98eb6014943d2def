"""Holds a shared server's jobs whose owners may no longer run them, and releases those whose owners may again."""

import asyncio
import time
from collections.abc import Callable

from anyq.config import Config
from anyq.core import control, ranges
from anyq.core.model import Demand, Job
from anyq.core.state import State
from anyq.errors import AnyqError
from anyq.server import rights, unix_accounts
from anyq.server.engine import Engine

BY_CONFIGURATION = "the configuration"  # As a job's `held_by`. No account has such a name.


class Eligibility:
    def __init__(self, engine: Engine, config: Callable[[], Config]) -> None:
        self.engine = engine
        self._config = config
        self._may_have_held_jobs = True

    async def follow_accounts(self) -> None:
        """Unix groups change without a reload."""
        await asyncio.sleep(unix_accounts.KEPT_S)
        await self.look_up_owners()
        self.review()

    async def look_up_owners(self) -> None:
        if self.engine.is_shared:
            for user in {shape.demand.runs_as for shape in self.engine.state.shapes.values()}:
                await unix_accounts.afresh(user)

    def review(self) -> None:
        if not self.engine.is_shared:
            return
        objections = self._objections()
        if not objections and not self._may_have_held_jobs:
            return
        self._may_have_held_jobs = bool(objections)
        now = time.time()
        for job in list(self.engine.state.jobs.values()):
            if job.is_finished or (job.pilot and not job.is_lease):  # A pilot ends when it finds no work.
                continue
            objection = objections.get(job.parts[0][1])
            if job.pilot and not job.pilot.vm:
                if objection:
                    self._cancel_waiting_pilots(job, objection, now)
            elif objection and _could_start(self.engine.state, job):
                with self.engine.changing() as state:
                    _hold(state, job, objection, now)
            elif not objection and job.held_by == BY_CONFIGURATION:
                with self.engine.changing() as state:
                    job.held_by = ""
                    control.release(state, job, (0, job.size), now)

    def _cancel_waiting_pilots(self, job: Job, objection: str, now: float) -> None:
        """Of a lease in a batch pool, which cannot be held."""
        attempts = self.engine.state.attempts_of.get(job.id, {}).values()
        staying = ranges.of(attempt.position for attempt in attempts if attempt.started_at or attempt.stop)
        if job.queued or ranges.size(staying) < len(attempts):
            with self.engine.changing() as state:
                for span in ranges.spans(ranges.without([0, job.size], staying)):
                    control.cancel(state, job, span, now)
                job.note = objection

    def _objections(self) -> dict[str, str]:
        """By shape."""
        found = {}
        by_identity: dict[tuple[str, ...], str | None] = {}
        for key, shape in self.engine.state.shapes.items():
            identity = _identity(shape.demand)
            if identity not in by_identity:
                by_identity[identity] = _objection(self._config(), shape.demand)
            if objection := by_identity[identity]:
                found[key] = objection
        return found


def _objection(config: Config, demand: Demand) -> str | None:
    try:
        rights.check_eligible(config, demand)
    except AnyqError as error:
        return str(error)
    return None


def _identity(demand: Demand) -> tuple[str, ...]:
    return (demand.runs_as, demand.group, demand.organisation, *demand.memberships)


def _could_start(state: State, job: Job) -> bool:
    if job.pilot and job.pilot.vm:
        is_booting = any(attempt.started_at is None for attempt in state.attempts_of.get(job.id, {}).values())
        return not is_booting and (job.vm.has_lapsed or not job.on_hold)
    return not job.on_hold


def _hold(state: State, job: Job, objection: str, now: float) -> None:
    if job.pilot and job.pilot.vm:
        job.vm.has_lapsed = False  # Or it would resume by itself.
    is_held_by_a_person = job.held_by or control.held_tasks(state, job, (0, job.size))
    if not is_held_by_a_person:  # Releasing it all would undo that.
        job.held_by = BY_CONFIGURATION
    control.hold(state, job, (0, job.size), now, objection)
