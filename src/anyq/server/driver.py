"""Runs one batch pool, and keeps the core's picture of it true.

Its loops share nothing with another pool's, so one that hangs delays only itself.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

import msgspec

from anyq.config import BatchConfig
from anyq.core import fit, forwarding, lanes, pilots, usage
from anyq.core.model import CREW, Attempt, End, Outcome, Stop
from anyq.core.state import Pool, PoolOrders
from anyq.nodes import Amounts
from anyq.pools import registry
from anyq.pools.adapter import NativeJob, NativeState, PoolUnreachable
from anyq.server import places, reconcile
from anyq.server.courier import Courier
from anyq.server.door import Door
from anyq.server.engine import Engine, forever, log, wait_for
from anyq.server.handover import Handover, tag_prefix
from anyq.server.ssh import NeedsLogin, Ssh
from anyq.server.submitter import Submitter
from anyq.server.way_in import WayIn

SPOOL_EVERY_S = 0.25
DESCRIBE_EVERY_S = 600
IDLE_SURVEY_EVERY_S = 600
DIRECT_SURVEY_EVERY_S = 60  # While it has none of our jobs, but may have our groups' own.
MAX_FALSE_STARTS = 3
_WAITING = (NativeState.PENDING, NativeState.HELD)


class Driver:
    def __init__(
        self,
        engine: Engine,
        name: str,
        config: BatchConfig,
        bundle: str,
        door: Door,
        on_news: Callable[[str], None],
        group_of: Callable[[str], str],
    ) -> None:
        """`on_news` is told when the pool's nodes, or the folders that it shares, turn out otherwise."""
        self.engine, self.name, self.config, self.on_news, self.group_of = engine, name, config, on_news, group_of
        instance = engine.store.instance
        self.ssh = Ssh(name, config.ssh, config.ssh_options, engine.paths.state) if config.ssh else None
        folders = (f"{engine.paths.state}/pools/{name}/{instance}", f"{config.folder}/{instance}/{name}")
        self.place = places.of_pool(config, self.ssh, *folders, bundle)
        self.adapter = registry.make_adapter(config.kind, self.place.runner, tag_prefix(instance, name))
        self.handover = Handover(engine, name, config, self.adapter, self.place)
        self.way_in = WayIn(door, self.place, config)
        self.courier = None
        if config.is_away and isinstance(self.place, places.Afar):
            self.courier = Courier(engine, self.place, not config.shares_software, lambda: on_news("folders"))
        self.submitter = Submitter(self.handover, door, self.way_in, self.courier, self.want_survey)
        self.described_at = float("-inf")
        self.is_idle = False  # No survey is due unless somebody wants one.
        self.surveyed = asyncio.Event()
        self._stopping: set[int] = set()
        self._results: dict[int, End] = {}  # That wait for the pool's word, or for their files.
        self._verdicts: dict[int, End] = {}
        self._unsure_since: dict[int, float] = {}
        self._lost_strays: set[str] = set()
        self._false_starts = 0
        self._spool_due, self._survey_due, self._ends_due = (asyncio.Event() for _ in range(3))
        self._loops: list[asyncio.Task[None]] = []
        self._must_sweep = True

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def start(self) -> None:
        steps = [self._survey, self._watch_spool, self._record_ends]
        steps += [self.submitter.submit_next, self.submitter.cancel_next, self.way_in.keep_open]
        self._loops = [forever(f"pool {self.name}", step) for step in steps]

    def stop(self) -> None:
        for loop in self._loops:
            loop.cancel()
        self.place.close()

    def prepare(self, orders: PoolOrders) -> Callable[[], None]:
        send = self.submitter.prepare(orders)

        def carry_out() -> None:
            send()
            self._stopping.update(attempt.id for attempt in orders.stop)
            self._must_sweep |= orders.sweep
            self._spool_due.set()
            self._survey_due.set()

        return carry_out

    def want_survey(self) -> None:
        """One comes at once, unless the last was within the interval."""
        self._survey_due.set()

    async def _sweep(self) -> None:
        """Remove the orders of attempts that are no longer ours: from before a restart, or given up by a person."""
        await self.place.call("create")
        left = await self.place.call("attempts")
        stale = [each for each in left if each not in self.pool.forwards]
        await self.engine.durable()
        await self.place.call("discard", stale)
        self._stopping.update(number for number, each in self.pool.forwards.items() if each.attempt.stop)
        self._must_sweep = False

    async def _watch_spool(self) -> None:
        forwards = self.pool.forwards
        if self.pool.pilots:
            self.way_in.is_wanted.set()
        stopping = [forwards[each].attempt for each in self._stopping if each in forwards]
        await self.submitter.withdraw([each.id for each in stopping if each.started_at is None and each.stop])
        if self._must_sweep:
            await self._sweep()
        await self._read_spool()
        for attempt in stopping:
            if attempt.id in forwards and attempt.stop is Stop.CANCEL and attempt.started_at and attempt.native_id:
                self.submitter.cancel_soon([attempt.native_id])
                self._stopping.discard(attempt.id)
        self._stopping = {each for each in self._stopping if each in forwards and forwards[each].attempt.stop}
        await wait_for(self._spool_due, SPOOL_EVERY_S * (4 if self.ssh else 1) if forwards else None)

    async def _read_spool(self) -> None:
        forwards = self.pool.forwards
        if not forwards:
            return
        unstarted = [number for number, each in forwards.items() if each.attempt.started_at is None]
        news = await self.place.call("news", unstarted, list(forwards.keys() - self._results.keys()))
        for number, native_id, node, started_at, _ in news["claims"]:
            if number in forwards:
                self._false_starts = 0
                with self.engine.changing() as state:
                    if native_id:
                        forwarding.accepted(state, self.pool, forwards[number].attempt, native_id, time.time())
                    forwarding.started(state, self.pool, forwards[number].attempt, node, started_at, time.time())
        for result in msgspec.convert([each for each in news["results"] if each], list[End]):
            if result.attempt in forwards and forwards[result.attempt].attempt.started_at is not None:
                self._results[result.attempt] = result
        self._decide(
            result
            for number, result in self._results.items()
            if number in forwards
            and (forwards[number].attempt.stop is Stop.CANCEL or not reconcile.needs_the_pools_word(result))
        )

    def _decide(self, ends: Iterable[End]) -> None:
        self._verdicts = {end.attempt: end for end in ends} | self._verdicts
        if self._verdicts:
            self._ends_due.set()

    async def _record_ends(self) -> None:
        """Apart from the other loops, since it may have files to fetch."""
        self._verdicts = {number: end for number, end in self._verdicts.items() if number in self.pool.forwards}
        if not self._verdicts:
            await wait_for(self._ends_due, None)
            return
        attempts = {number: self.pool.forwards[number].attempt for number in self._verdicts}
        ends = [reconcile.as_meant(end, attempts[number].stop) for number, end in self._verdicts.items()]
        for end in [end for end in ends if attempts[end.attempt].job < 0]:
            await self._record_pilot(end)
        ends = [end for end in ends if attempts[end.attempt].job > 0]
        for end in await self.courier.bring_home(ends) if self.courier else ends:
            if end.attempt in self.pool.forwards:
                with self.engine.changing() as state:
                    forwarding.ended(state, self.pool, end, time.time())
        for number in attempts:
            for notes in (self._results, self._verdicts, self._unsure_since):
                notes.pop(number, None)
        await self.submitter.let_go(list(attempts.values()))
        if self.courier:
            await self.courier.clear()

    async def _record_pilot(self, end: End) -> None:
        """First the results that its agents could not deliver."""
        suffix, crew = f"#{end.attempt}", self.name + CREW
        inside = [
            each.id
            for each in self.engine.state.attempts.values()
            if each.pool == crew and (each.node or "").endswith(suffix)
        ]
        left = await self.place.call("leftovers", end.attempt, inside)
        results = msgspec.convert(left["ended"], list[End])
        if self.courier:
            known = {result.attempt for result in results}
            await self.courier.bring_home([End(each, Outcome.LOST) for each in left["begun"] if each not in known])
            results = await self.courier.bring_home(results)
        if end.attempt in self.pool.forwards:
            with self.engine.changing() as state:
                lanes.deliver(state, results, time.time())
                pilots.ended(
                    state, self.pool, end, left["begun"], left["printed"], time.time(), self.way_in.tried_since
                )
        if self.courier:
            await self.courier.clear(inside)

    async def _survey(self) -> None:
        self._survey_due.clear()
        try:
            await self._look()
        except (PoolUnreachable, OSError) as error:
            if self.pool.problem != str(error):
                log.warning("pool %s does not answer: %s", self.name, error)
            self.pool.problem, self.pool.needs_a_person = str(error), isinstance(error, NeedsLogin)
        finally:
            self.engine.wake()
            self.surveyed.set()
            self.surveyed = asyncio.Event()
        await asyncio.sleep(self.config.poll_interval)
        if not self.pool.forwards and not self.pool.needs_a_person and not self.is_wanted():
            self.is_idle = True
            await wait_for(self._survey_due, DIRECT_SURVEY_EVERY_S if self.pool.terms.accounts else IDLE_SURVEY_EVERY_S)
            self.is_idle = False

    def is_wanted(self) -> bool:
        state, pool = self.engine.state, self.pool
        shapes = [
            *state.waiting.values(),
            *(state.shapes[key] for each in state.pools.values() for key in each.pending),
        ]
        return any(not pool.is_described or fit.fitting(state, shape)[pool.rows].any() for shape in shapes)

    async def _look(self) -> None:
        before = {
            number: each.attempt.started_at
            for number, each in self.pool.forwards.items()
            if number not in self.submitter.sending
        }
        description = None
        if time.monotonic() - self.described_at > DESCRIBE_EVERY_S:
            description = await self.adapter.describe()
        listing = await self.adapter.survey()
        free = await self.adapter.free()
        direct: dict[tuple[str, str], list[Amounts]] = {}
        for job in (
            await self.adapter.direct_jobs(set(accounts.values())) if (accounts := self.pool.terms.accounts) else ()
        ):
            direct.setdefault((self.group_of(job.account), job.user), []).append(job.amounts)
        with self.engine.changing() as state:
            usage.found_running(state, self.pool, direct, time.time())
            if description is not None:
                self.described_at = time.monotonic()
                wanted = self.config.partitions
                classes = [kind for kind in description.classes if not wanted or kind.queue in wanted]
                is_news = classes != self.pool.classes
                forwarding.described(state, self.pool, classes, description.max_jobs)
                if is_news:
                    self.on_news("nodes")
            if not self.pool.classes or (not self.config.partitions and free.keys() - self.pool.rows_by_name.keys()):
                self.described_at = min(self.described_at, time.monotonic() - DESCRIBE_EVERY_S * 0.9)
            forwarding.surveyed(state, self.pool, free, time.time())
        await self._read_spool()
        await self._reconcile(before, listing)
        if not self.pool.forwards or description is not None:  # A job that was turned away may have left its log.
            self._must_sweep = True
            self._spool_due.set()

    async def _reconcile(self, before: dict[int, float | None], listing: list[NativeJob]) -> None:
        """`before` has the attempts that were with the pool before it was asked, and when each had started."""
        forwards = self.pool.forwards
        by_tag = {job.tag: job for job in listing}
        ours = {self.handover.tag(number) for number in forwards}
        strays = [job for job in listing if job.tag not in ours]
        lost = {job.id for job in strays if job.state is NativeState.LOST}  # One in an error state may stay queued.
        self.submitter.cancel_soon([*(job.id for job in strays if job.state in _WAITING), *(lost - self._lost_strays)])
        self._lost_strays = lost
        attempts = [forwards[number].attempt for number in before if number in forwards]
        if missing := [
            each.native_id for each in attempts if each.native_id and self.handover.tag(each.id) not in by_tag
        ]:
            with contextlib.suppress(PoolUnreachable):  # The listing has said that they are gone; this only adds how.
                by_id = {job.id: job for job in await self.adapter.history(missing)}
                by_tag = {
                    self.handover.tag(each.id): by_id[each.native_id] for each in attempts if each.native_id in by_id
                } | by_tag
        ends, stillborn = [], {}
        for attempt in [each for each in attempts if each.id in forwards]:
            native = by_tag.get(self.handover.tag(attempt.id))
            if native is not None:
                self.submitter.accepted(attempt, native.id)
                forwards[attempt.id].reason, forwards[attempt.id].start_at = native.reason, native.start_at
            if attempt.started_at is None:
                if native is None or native.state not in (*_WAITING, NativeState.RUNNING):
                    stillborn[attempt.id] = native
            elif before[attempt.id] is not None or (native is not None and native.state not in _WAITING):
                ends.append(self._conclude(attempt, native))
        self._decide(end for end in ends if end)
        for number, native in stillborn.items():
            await self._bury(number, native)

    def _conclude(self, attempt: Attempt, native: NativeJob | None) -> End | None:
        result = self._results.get(attempt.id)
        if result is None and native is not None and native.state is NativeState.RUNNING:
            self._unsure_since.pop(attempt.id, None)
            if attempt.stop is Stop.CANCEL:
                self.submitter.cancel_soon([native.id])
            return None
        waited_s = time.monotonic() - self._unsure_since.setdefault(attempt.id, time.monotonic())
        return reconcile.conclude(attempt.id, result, native, waited_s)

    async def _bury(self, number: int, native: NativeJob | None) -> None:
        """The pool is done with a job that we have not seen pass the gate."""
        printed = await self.place.call("log_tail", number)
        if not await self.place.call("withdraw", [number]) or number not in self.pool.forwards:
            return
        attempt = self.pool.forwards[number].attempt
        with self.engine.changing() as state:
            if native is not None and native.state is NativeState.CANCELLED and attempt.stop is None:
                attempt.stop = Stop.CANCEL
                if attempt.job < 0:  # Or another would take its place at once.
                    forwarding.set_back(self.pool, f"pilot {native.id} was cancelled in the pool", time.time())
                state.jobs[attempt.job].note = f"its job {native.id} was cancelled in pool {self.name}"
            elif attempt.native_id is not None and attempt.stop is None:
                cause = printed or (native and native.reason) or "no cause given"
                reason = f"a job ended before anyq's wrapper ran ({cause}); its nodes must share {self.place.folder}"
                self._false_starts += 1
                forwarding.set_back(self.pool, reason, time.time())
                if self._false_starts >= MAX_FALSE_STARTS:
                    forwarding.refused(state, self.pool, state.shapes[attempt.shape], reason, time.time())
        await self.submitter.withdraw([number])
