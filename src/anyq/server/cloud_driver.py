"""Runs one cloud pool: it shows the core each listing, and makes the calls that the core then wants."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from anyq.clouds import registry
from anyq.clouds.cloud import CloudError, CloudFull, CloudRefused, CloudThrottled, Terms, Vm, VmRequest, VmState
from anyq.config.clouds import CloudConfig
from anyq.core import quota, sightings
from anyq.core.model import Fate, Job, digest_of
from anyq.core.state import Pool
from anyq.core.vms import Action, Answer, Condition, Lag, Sighting, Step
from anyq.errors import AnyqError
from anyq.policy import flavours
from anyq.server import boot_data
from anyq.server.door import Door
from anyq.server.engine import Engine, log
from anyq.server.loops import forever, wait_for
from anyq.server.thread_pool import ThreadPool

Result = TypeVar("Result")

CALLS_AT_ONCE = 8
DESCRIBE_EVERY_S = 3600
IDLE_SURVEY_EVERY_S = 60
LEAST_GAP_S = 1  # Between surveys, however much there is to do.
THROTTLED_S = 5

_CONDITIONS = {
    VmState.RUNNING: Condition.RUNNING,
    VmState.SAVED: Condition.SAVED,
    VmState.STOPPED: Condition.STOPPED,
    VmState.FAILED: Condition.FAILED,
    VmState.GONE: Condition.GONE,
}
_ANSWERS = {
    CloudThrottled: Answer.THROTTLED,
    CloudFull: Answer.FULL,
    CloudRefused: Answer.REFUSED,
    AnyqError: Answer.REFUSED,
}


class CloudDriver:
    def __init__(self, engine: Engine, name: str, config: CloudConfig, door: Door, owner: str) -> None:
        """`owner` runs the tasks of a personal server."""
        self.engine, self.name, self.config, self.door, self.owner = engine, name, config, door, owner
        self.prefix = f"anyq-{engine.store.instance}-{digest_of(name)[:8]}-"
        self.cloud = registry.make_cloud(config, self.prefix)
        self._lag = Lag(self.cloud.settle_s, self.cloud.recreate_s)
        self._described_at = float("-inf")
        self._next_call_at = 0.0
        self._survey_due = asyncio.Event()
        self._threads = ThreadPool(CALLS_AT_ONCE, f"cloud {name}")
        self._calls: set[asyncio.Task[None]] = set()
        self._loop = forever(f"pool {name}", self._survey)

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def stop(self) -> None:
        for task in (self._loop, *self._calls):
            task.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self.name in self.engine.state.pools:
            self.pool.tracks = {}

    def want_survey(self) -> None:
        self._survey_due.set()

    async def _survey(self) -> None:
        self._survey_due.clear()
        interval_s = self.config.poll_interval
        gap_s = min(interval_s, LEAST_GAP_S)
        try:
            await self._look()
        except CloudThrottled as error:
            gap_s = max(interval_s, error.retry_after_s or THROTTLED_S)
        except CloudError as error:
            if self.pool.problem != str(error):
                log.warning("pool %s does not answer: %s", self.name, error)
            self.pool.problem, gap_s = str(error), interval_s
        await asyncio.sleep(gap_s)
        is_idle = not (self.pool.pilots or self.pool.problem or self.config.group or self.config.cpus)
        await wait_for(self._survey_due, max(0, max(interval_s, IDLE_SURVEY_EVERY_S * is_idle) - gap_s))

    async def _look(self) -> None:
        offered = None
        if time.monotonic() - self._described_at > DESCRIBE_EVERY_S:
            offered = await asyncio.to_thread(self.cloud.flavours)
        asked_at = time.time()
        listing = await asyncio.to_thread(self.cloud.survey)
        found = [self._sighting(each) for each in listing]
        over = {seen.job for vm, seen in zip(listing, found, strict=True) if seen.job and self._is_over(vm, seen.job)}
        with self.engine.changing() as state:
            if offered is not None:  # Only with a listing, so that nothing starts before we know what runs.
                quota.described(state, self.pool, list(map(flavours.node_class, offered)), time.time())
                self._described_at = time.monotonic()
            steps = sightings.surveyed(state, self.pool, found, over, self._lag, asked_at, time.time())
        if steps:
            await self.engine.durable()
        for step in steps:
            self._calls.add(task := asyncio.create_task(self._take(step)))
            task.add_done_callback(self._calls.discard)
        if any(not job.is_lease for job in self.pool.pilots.values()) and self.door.address is None:
            await self.door.open()  # Agents that outlived the last server are calling.

    def _tag(self, job: Job) -> str:
        return f"{self.prefix}{'lease' if job.is_lease else 'agent'}-{-job.id}"

    def _sighting(self, vm: Vm) -> Sighting:
        ours = re.fullmatch(rf"{self.prefix}(?:lease|agent)-([1-9][0-9]{{0,17}})", vm.tag)
        return Sighting(
            id=vm.id,
            condition=_CONDITIONS.get(vm.state, Condition.CHANGING),
            job=-int(ours[1]) if ours else None,
            is_foreign=not vm.tag and not vm.is_anyqs,
            cpus=vm.cpus,
            memory_mib=vm.memory_mib,
            gpus=vm.gpus,
            address=vm.address,
            reason=vm.reason,
            lacked_room=vm.lacked_room,
        )

    def _is_over(self, vm: Vm, number: int) -> bool:
        """A lease's disk goes only if the store says that it should: not after a backup is restored, say."""
        if number in self.engine.state.jobs:
            return False
        if vm.tag.startswith(f"{self.prefix}agent-"):
            return True
        job = self.engine.store.job(number)
        if not job or not job.pilot or not job.pilot.vm:
            return False
        return job.pilot.fate is not Fate.PREEMPTED or job.vm.on_end == "destroy"

    async def _take(self, step: Step) -> None:
        try:
            answer, text = Answer.TAKEN, await self._call(await self._errand(step)) or ""
        except Exception as error:
            answer = next((each for kind, each in _ANSWERS.items() if isinstance(error, kind)), Answer.UNKNOWN)
            text, is_expected = str(error), isinstance(error, CloudError | AnyqError)
            log.warning(
                "pool %s: cannot %s VM %d: %s", self.name, step.action, -step.job, error, exc_info=not is_expected
            )
            if isinstance(error, CloudThrottled):
                self._next_call_at = max(self._next_call_at, time.monotonic() + (error.retry_after_s or THROTTLED_S))
        with self.engine.changing() as state:
            sightings.answered(state, self.pool, step, answer, text, time.time())
        self.want_survey()

    async def _call(self, errand: Callable[[], Result]) -> Result:
        turn_at = max(self._next_call_at, time.monotonic())
        self._next_call_at = turn_at + 1 / self.config.calls_per_second
        await asyncio.sleep(turn_at - time.monotonic())
        await self.engine.confirm()
        return await asyncio.get_running_loop().run_in_executor(self._threads, errand)

    async def _errand(self, step: Step) -> Callable[[], str | None]:
        cloud, terms = self.cloud, step.terms and Terms(kind=step.terms[0], ends_at=step.terms[1])
        if step.action is Action.CREATE:
            return partial(cloud.create, await self._request(self.pool.pilots[step.job]), terms)
        if step.action is Action.TELL and terms:
            return partial(cloud.tell, step.native_id, terms)
        calls = {
            Action.SAVE: cloud.save,
            Action.STOP: cloud.stop,
            Action.RESUME: cloud.resume,
            Action.DELETE: cloud.delete,
        }
        return partial(calls[step.action], step.native_id)

    async def _request(self, job: Job) -> VmRequest:
        vm, tag, state = job.vm, self._tag(job), self.engine.state
        if job.is_lease:
            return VmRequest(
                tag=tag,
                image=vm.image or "",
                flavour=vm.flavour,
                ssh_key=vm.ssh_key,
                user_data=vm.user_data,
                savable=vm.on_end == "save",
                launch=vm.launch,
            )
        (attempt,) = state.attempts_of[job.id].values()
        invitation = self.door.credentials(f"pilot:{self.name}:{attempt.id}") | {
            "instance": self.engine.store.instance,
            "pool": self.name,
            "name": f"vm{-job.id}#{attempt.id}",
            "owner": job.owner if self.engine.is_shared else self.owner,
            "life_s": state.shapes[attempt.shape].demand.request["time_s"],
        }
        user_data = boot_data.for_agent(self.config, invitation, await self.door.open())
        image = self.config.image_for(None)
        return VmRequest(
            tag=tag, image=image, flavour=vm.flavour, user_data=user_data, spot=self.config.spot, disposable=True
        )
