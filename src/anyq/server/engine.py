"""The loop around the core: decide, commit, and only then act."""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Protocol

from anyq import images
from anyq.agent import earlier_output
from anyq.agent.recipe import Json, Task
from anyq.core import control, forecast, schedule, usage
from anyq.core.capacity import EVERY_ROW
from anyq.core.model import FINAL_STATES, Attempt, Job, TaskState, host_name
from anyq.core.outbox import Outbox
from anyq.core.state import Shape, State
from anyq.errors import InputError, NotFoundError, UnavailableError
from anyq.paths import Paths
from anyq.server import faults, unix_accounts, wallet
from anyq.server.chronicle import Chronicle
from anyq.server.disk import SPARE_FILES, Disk
from anyq.server.loops import PAUSE_AFTER_FAILURE_S
from anyq.server.passes import Passes
from anyq.server.reader import Reader
from anyq.server.recipes import Cookbook
from anyq.server.retention_clock import RetentionClock
from anyq.server.thread_pool import ThreadPool
from anyq.spec import JobSpec
from anyq.store.backend import StoreDamaged
from anyq.store.batch import Batch
from anyq.store.database import Deposed, JobGone, Store
from anyq.store.secret_sets import SecretSets

TICK_S = 0.5
COMMITTED_AT_ONCE = 2000  # Attempts, in the middle of a pass.
RUNS_RECALLED = 5000
MAX_COOKBOOKS = 2000
_LIMITS = ("time_s", "cpu_time_s", "cpus", "memory_mib", "nodes", "whole_node", "whole_memory")

log = logging.getLogger("anyq")


class TryAgainError(UnavailableError):
    """A change was discarded through no fault of its own."""


class Outlet(Protocol):
    """A part of the server that carries out the core's orders."""

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        """Note the orders as things stand now, and return what carries them out once they are durable."""

    def restart(self) -> None:
        """The engine has a new state, fresh from the store. Drop all that came from the old one."""


class Engine:
    def __init__(self, paths: Paths, store: Store, is_owner: Callable[[], bool]) -> None:
        self.paths, self.store, self.is_owner = paths, store, is_owner
        self.on_deposed: Callable[[str], object] = lambda reason: None
        self.secret_sets = SecretSets(paths.secrets)
        self.disk = Disk(paths)
        self.retention_clock = RetentionClock(time.time())
        self.state = State()
        self.chronicle = Chronicle(self.state)
        self.is_shared = False
        self.batch = Batch()
        self.keys: dict[str, int] = {}  # Idempotency keys that are not in the store yet.
        self._keys_asked = Counter[str]()  # These stay in `keys`, since the store's answer may be from before.
        self.outlets: list[Outlet] = []
        self.stopping = asyncio.Event()
        self.has_successor = False  # Another server is about to take over from this one.
        self._awake = asyncio.Event()
        self._committing: list[asyncio.Future[None]] = []
        self._watchers: dict[int, dict[asyncio.Future[None], bool]] = {}
        self._cookbooks: dict[int, Cookbook] = {}
        self._writer = ThreadPool(1, "commit")
        self.reader = Reader(store, self._writer)
        self.passes = Passes()
        self._faults = faults.Faults()
        self._has_skipped_pass = False
        self._shapes_allowed = 1000
        self._last_commit = Outbox()
        self._chores: set[asyncio.Task[object]] = set()

    def wake(self) -> None:
        self.passes.is_due = True
        self._awake.set()

    async def durable(self) -> None:
        """Return when all that has been changed so far is committed."""
        future = asyncio.get_running_loop().create_future()
        self._committing.append(future)
        self.wake()
        await future

    async def confirm(self) -> None:
        """Return only if no other server had taken over when this was called. What was read before is then ours."""
        if self.store.backend.is_remote:
            await self.durable()
        elif not self.is_owner():
            raise UnavailableError(str(Deposed()))

    async def between_commits(self, chore: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writer, chore)

    def is_disk_full(self, thoroughly: bool = False) -> bool:
        """While the store's disk is full, the room in its log is kept for results and cancellations."""
        self.passes.is_paused = not self.store.backend.is_remote and self.disk.look(thoroughly)
        return self.passes.is_paused

    async def changed(self, job: int, timeout_s: float, only_at_end: bool) -> None:
        """Return when a change to the job has been committed, or at the timeout."""
        future = asyncio.get_running_loop().create_future()
        watchers = self._watchers.setdefault(job, {})
        watchers[future] = only_at_end
        timer = asyncio.get_running_loop().call_later(timeout_s, _resolve, future)
        try:
            await future
        finally:
            timer.cancel()
            del watchers[future]
            if not watchers:
                del self._watchers[job]

    def release_watchers(self) -> None:
        for watchers in self._watchers.values():
            for future in watchers:
                _resolve(future)

    async def fetch(self, numbers: Collection[int]) -> None:
        """Read from a remote store, off the event loop, what `job`, `cookbook` and `shape` need for these jobs."""
        if not self.store.backend.is_remote:
            return
        issued = range(1, self.state.counters.job + 1)
        await self.reader.fetch_jobs([number for number in numbers if number in issued and not self._at_hand(number)])
        jobs = [job for job in map(self._at_hand, numbers) if job and job.id > 0]
        revisions = {job.id: job.revision for job in jobs if job.id not in self._cookbooks}
        keys = {key for job in jobs for key in job.shapes() if key not in self.state.shapes}
        if not (revisions or keys):
            return
        state = self.state
        specs, demands = await asyncio.to_thread(self.store.details, revisions, keys)
        for key, demand in demands.items():
            self.state.shape(key, demand)
        for number, spec in specs.items():
            if state is self.state and (job := self._at_hand(number)) and job.revision == revisions[number]:
                self._cookbooks.setdefault(number, Cookbook(job, spec, self.logs_of(job)))

    async def job_with_key(self, key: str) -> int | None:
        """It is still true on return, so a job may be submitted with the key at once."""
        self._keys_asked[key] += 1
        try:
            stored = None if key in self.keys else await self.reader.look_up(self.store.job_with_key, key)
            return self.keys.get(key) or stored
        finally:
            self._keys_asked -= Counter([key])

    async def failed_attempts(self, job: int, spans: list[control.Span]) -> list[list[Attempt]]:
        """For each span, those that have left their task failed, and still do on return."""

        def read() -> list[list[Attempt]]:
            return [self.store.attempts_of(job, span, None, TaskState.FAILED) for span in spans]

        with self.reader.watching() as changes:
            found = await asyncio.to_thread(read)
        revised = changes.attempts.keys() | self.state.outbox.attempts.keys()
        return [[attempt for attempt in attempts if attempt.id not in revised] for attempts in found]

    def _at_hand(self, number: int) -> Job | None:
        return self.state.jobs.get(number) or self._last_commit.jobs.get(number) or self.reader.jobs.get(number)

    def job(self, number: int) -> Job:
        job = self._at_hand(number) or (self.store.job(number) if 0 < number <= self.state.counters.job else None)
        if job is None and 0 < number <= self.state.counters.job:
            raise JobGone(number)
        if job is None or number < 0:
            raise NotFoundError(f"there is no job {number}")
        return job

    def lease(self, number: int) -> Job | None:
        """One that jobs can be submitted into."""
        job = self.any_lease(number)
        if job and job.pilot and job.pilot.vm:
            raise InputError(f"lease {number} is a VM, which runs no agent; use --pool {job.pilot.pool} for a job")
        return job

    def any_lease(self, number: int) -> Job | None:
        job = self.state.jobs.get(-number) or (
            self.store.job(-number) if 0 < number <= self.state.counters.pilot else None
        )
        return job if job and job.is_lease else None

    def shape(self, key: str) -> Shape:
        return self.state.shapes.get(key) or self.state.shape(key, self.store.demand(key))

    def cookbook(self, job: Job) -> Cookbook:
        found = self._cookbooks.get(job.id)
        if found is None or found.revision != job.revision:
            found = self._cookbooks[job.id] = Cookbook(job, self.store.spec(job.id), self.logs_of(job))
        return found

    def logs_of(self, job: Job) -> str:
        if self.is_shared:
            return f"{unix_accounts.folder_of(job.owner, 'logs', self.store.instance)}/{job.id}"
        return self.paths.logs_of(job.id)

    def own_folder(self, user: str) -> str:
        """For what nodes that share this host's disks need of the user."""
        return (
            unix_accounts.folder_of(user, "own", self.store.instance) if self.is_shared else f"{self.paths.state}/own"
        )

    def forwarded_to(self, attempt: Attempt) -> str | None:
        """The kind of batch system in which the attempt is a native job."""
        pool = self.state.pools.get(attempt.pool)
        return pool.terms.kind if pool and pool.terms.forwards else None

    def recipe_and_task(self, attempt: Attempt) -> tuple[Json, Task]:
        """With the attempt's own limits, which may have grown."""
        demand, book = self.shape(attempt.shape).demand, self.cookbook(self.job(attempt.job))
        request, pool = demand.request, self.state.pools.get(attempt.pool)
        recipe, task = book.for_attempt(attempt, self.forwarded_to(attempt), request)
        if demand.container:
            recipe["runtimes"] = images.runtimes_for(demand.container, pool.terms.containers if pool else None)
        recipe |= {"user": demand.runs_as, "is_shared": self.is_shared, "container": demand.container}
        if kinds := self.job(attempt.job).credentials:
            recipe["variables"] = wallet.variables(kinds, self.own_folder(demand.runs_as))
        if set_id := self.job(attempt.job).secrets:
            names = book.secret_names(attempt.position, is_remote=pool is None or pool.terms.is_remote)
            recipe["environment"] = recipe["environment"] | self.secret_sets.values(set_id, names)
        if self.job(attempt.job).has_failed_attempt:
            recipe["keep_since"] = book.submitted_at - earlier_output.CLOCK_SKEW_S
        if attempt.nodes and len(holding := attempt.holding()) > 1:
            ranks = request.get("ranks")
            per_rank = max(1, request.get("cpus", 1) // ranks) if ranks else 1
            recipe["hosts"] = [(host_name(name), need["cpus"] // per_rank) for name, need in holding.items()]
        return recipe | {name: value for name, value in request.items() if name in _LIMITS}, task

    def recently_ended(self, job: int, position: int) -> list[Attempt]:
        """Whoever waits for a task asks about it just after its commit."""
        found = self._last_commit.attempts.values() if len(self._last_commit.attempts) < 100 else ()
        return [each for each in found if (each.job, each.position) == (job, position) and each.result in FINAL_STATES]

    def in_background(self, chore: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)
        return task

    def keep_spec(self, job: Job, spec: JobSpec) -> None:
        self.batch.add_spec(job.id, spec)
        self._cookbooks[job.id] = Cookbook(job, spec, self.logs_of(job))

    def load(self) -> None:
        """Start from what the store has, forgetting all that it does not. A job that cannot be taken up is held."""
        self.passes.abandon()
        while True:
            if self._faults.to_repair:
                self._writer.submit(self._repair).result()
            jobs = {job.id: job for job in self.store.unfinished_jobs() if job.id not in self._faults.left_out}
            try:
                self._load(jobs)
                return
            except Exception as error:
                if not (faults.may_be_a_jobs(error) and self._blame(error, jobs)):
                    raise
                log.error("a job could not be loaded", exc_info=error)

    def _repair(self) -> None:
        while self._faults.to_repair:
            number, (remedy, note) = self._faults.to_repair.popitem()
            try:
                self._commit(faults.repair(self.store, number, remedy, note))
            except Exception:  # The next remedy needs no commit.
                log.exception("job %d could not be held", number)

    def _load(self, jobs: dict[int, Job]) -> None:
        self.state, self.batch, self.keys, self._cookbooks = State(counters=self.store.counters()), Batch(), {}, {}
        self._last_commit = Outbox()
        self.reader.forget()
        attempts = [attempt for attempt in self.store.open_attempts() if attempt.job not in self._faults.left_out]
        self._load_shapes(jobs.values(), attempts)
        for outlet in self.outlets:
            outlet.restart()
        self._recall(time.time())
        self.state.graphs = {job.id: self.cookbook(job).graph(job) for job in jobs.values() if job.flow}
        control.restore(self.state, jobs.values(), attempts, time.time())
        self.chronicle = Chronicle(self.state)
        self._faults.to_hold = {number: note for number, note in self._faults.to_hold.items() if number in jobs}
        for number, note in self._faults.to_hold.items():
            control.hold(self.state, jobs[number], (0, jobs[number].size), time.time(), note)
        self.wake()

    def _load_shapes(self, jobs: Iterable[Job], attempts: Iterable[Attempt]) -> None:
        for job in jobs:
            for key in job.shapes():
                self.shape(key)
        for attempt in attempts:
            self.shape(attempt.shape)

    def _blame(self, error: Exception, jobs: Mapping[int, Job]) -> bool:
        """Say whether loading the state afresh will now hold some job."""
        if numbers := self._faults.blame(error, jobs):
            log.error("holding the jobs that keep causing an internal error", extra={"jobs": numbers[:100]})
        return bool(numbers)

    def _recall(self, now: float) -> None:
        """Fair share and run times, from the record of what has run."""
        state, hour = self.state, int(now // usage.HOUR_S)
        first_hour = hour - int(usage.HALF_LIVES_KEPT * state.books.terms.half_life_s // usage.HOUR_S) - 1
        for at, group, user, _, *amounts, moment in self.store.usage(first_hour, hour + 2, by_hour=True):
            usage.recall(state, group, user, at * usage.HOUR_S + moment / (amounts[0] or 1), amounts, now)
        for attempt in self.store.ended_attempts(state.counters.attempt - RUNS_RECALLED, 0, RUNS_RECALLED):
            try:
                forecast.learn(state, self.shape(attempt.shape), attempt.ran_s(now))
            except (LookupError, ValueError) as error:  # A finished job must not keep the server from starting.
                log.warning("the run time of attempt %d is left out of forecasts: %r", attempt.id, error)

    def _tick(self) -> None:
        self.state.nodes.stirred = EVERY_ROW
        self.wake()

    def changing(self) -> contextlib.AbstractContextManager[State]:
        """For calls into the core. One that fails halfway must not be committed."""
        self.passes.abandon()
        return self._guarded()

    def adding(self) -> contextlib.AbstractContextManager[State]:
        """The same for submitting a job, which a pass that is under way can bear."""
        if self.is_disk_full():
            raise UnavailableError(f"the job was not stored, since {self.disk.message}")
        return self._guarded()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[State]:
        try:
            yield self.state
        except Exception as error:
            self._discard(error)
            raise UnavailableError(f"the server met an internal error ({error!r}); see {self.paths.log}") from error
        self.wake()

    async def run(self) -> None:
        while True:
            await self._idle()
            waiting: list[asyncio.Future[None]] = []
            try:
                if not self._skips_pass():
                    await self._pass_until_worth_a_commit()
                if self.store.backend.is_remote:
                    await self.fetch(
                        {attempt.job for attempt in self.state.outbox.attempts.values() if not attempt.started_at}
                    )
                waiting, self._committing = self._committing, []
                await self._cycle(must_fence=bool(waiting) and self.store.backend.is_remote)
            except Exception as error:
                if isinstance(error, Deposed):
                    self.on_deposed(str(error))
                self._committing += waiting
                self._discard(error, may_be_theirs=self._has_skipped_pass)
                if isinstance(error, Deposed):
                    self.stopping.set()
                    return
                await asyncio.sleep(PAUSE_AFTER_FAILURE_S)
            else:
                for future in waiting:
                    _resolve(future)
                await asyncio.sleep(0)  # They are answered before the next pass.

    def _skips_pass(self) -> bool:
        """After an internal error, changes are committed before a pass sees them, or its failure would undo them."""
        has_changes = bool(self._committing or self.state.outbox.jobs)
        self._has_skipped_pass = has_changes and not self._has_skipped_pass and self._faults.is_recent
        return self._has_skipped_pass

    async def _idle(self) -> None:
        loop, timer = asyncio.get_running_loop(), None
        if self.passes.is_busy or (self.passes.is_due and not self.passes.delay_s(self.state)):
            self._awake.set()
        elif self.passes.is_due:
            timer = loop.call_later(self.passes.delay_s(self.state) + 0.001, self._awake.set)
        elif schedule.is_restless(self.state):
            timer = loop.call_later(TICK_S, self._tick)
        await self._awake.wait()
        self._awake.clear()
        if timer:
            timer.cancel()

    async def _pass_until_worth_a_commit(self) -> None:
        while True:
            self.passes.advance(self.state)
            if not self.passes.is_busy or self._has_enough_to_commit():
                return
            await self.passes.give_way()

    def _has_enough_to_commit(self) -> bool:
        return bool(self._committing) or len(self.state.outbox.attempts) >= COMMITTED_AT_ONCE

    async def _cycle(self, must_fence: bool) -> None:
        state = self.state
        outbox, batch, self.batch = state.take_outbox(), self.batch, Batch()
        self.reader.note_commit(outbox)
        batch.add_outbox(outbox, state.counters)
        batch.letters = self.chronicle.letters(state, outbox, time.time())
        actions = [outlet.prepare(outbox) for outlet in self.outlets]
        if batch or must_fence:
            await self._committed(batch)
        elif not self.is_owner():
            raise Deposed
        if self.state is not state:  # It was loaded while this commit was under way, and may lack it.
            self._discard(None)
            return
        self._faults.to_hold.clear()
        self.reader.note_commit(outbox)
        if batch.pruning:
            self.reader.forget()
        for action in actions:
            action()
        self._last_commit = outbox
        control.committed(state, outbox.jobs.values())
        for _, key, _, _ in batch.specs:
            if key not in self._keys_asked:
                self.keys.pop(key, None)
        for number in self._watchers.keys() & outbox.jobs.keys():
            for future, only_at_end in self._watchers[number].items():
                if not only_at_end or number not in state.jobs:
                    _resolve(future)
        self._tidy()

    async def _committed(self, batch: Batch) -> None:
        """A long pass goes on meanwhile."""
        commit = asyncio.get_running_loop().run_in_executor(self._writer, self._commit, batch)
        try:
            while self.passes.is_under_way and not commit.done() and not self._has_enough_to_commit():
                await self.passes.give_way()
                if self.passes.is_under_way and not commit.done():
                    self.passes.advance(self.state)
                    self._awake.set()  # What it has decided needs a commit of its own.
        finally:
            await commit

    def _commit(self, batch: Batch) -> None:
        if not self.is_owner():
            raise Deposed
        if self.store.backend.is_remote:
            self.store.commit(batch)
            return
        try:
            self.store.commit(batch)
        except sqlite3.OperationalError:
            if not self.disk.make_room(SPARE_FILES // 4):
                raise
            self.store.commit(batch)
        if not self.is_owner():  # It may have gone to files that our successor has left behind.
            raise Deposed

    def _tidy(self) -> None:
        if len(self._cookbooks) > MAX_COOKBOOKS:
            unsaved = {row[0] for row in self.batch.specs}
            for number in list(self._cookbooks)[: len(self._cookbooks) - MAX_COOKBOOKS // 2]:
                if number not in unsaved:
                    del self._cookbooks[number]
        if len(self.state.shapes) > self._shapes_allowed and not self.passes.is_under_way:
            self.state.forget_unused_shapes()
            self._shapes_allowed = 1000 + 2 * len(self.state.shapes)

    def _discard(self, error: Exception | None, may_be_theirs: bool = False) -> None:
        """Those who wait for a commit are told to ask again, unless the error `may_be_theirs` or is the store's."""
        cause = getattr(error, "orig", None) or error or "an internal error"
        if isinstance(error, sqlite3.OperationalError) and self.is_disk_full(thoroughly=True):
            cause = self.disk.message
        elif isinstance(error, Deposed | StoreDamaged):
            log.error("discarding what was not committed: %s", error)
        else:
            log.error("discarding what was not committed", exc_info=error)
        is_internal = error is None or faults.may_be_a_jobs(error)
        if error and is_internal and self._faults.is_repeat(error):
            self._blame(error, self.state.jobs)
        refusal = TryAgainError if is_internal and not may_be_theirs else UnavailableError
        failed, self._committing = self._committing, []
        for future in failed:
            if not future.done():
                future.set_exception(refusal(f"the change was not stored: {cause}"))
        self.load()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
