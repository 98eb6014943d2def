"""One user's jobs in one batch pool: their spool, and how each has ended. A personal server has one for each pool."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable

import msgspec

from anyq.core import forwarding, lanes, pilots
from anyq.core.model import CREW, Attempt, End, Outcome, Stop
from anyq.core.state import Forward, Pool, PoolOrders
from anyq.pools.adapter import NativeJob, NativeState, PoolUnreachable
from anyq.server import doubt, reconcile
from anyq.server.courier import Courier
from anyq.server.engine import forever, wait_for
from anyq.server.handover import Handover
from anyq.server.submitter import Counter, Submitter
from anyq.server.way_in import WayIn

SPOOL_EVERY_S = 0.25
MAX_FALSE_STARTS = 3
_WAITING = (NativeState.PENDING, NativeState.HELD)
_NATIVE_ID = re.compile(r"\w[\w.@#-]{0,200}", re.ASCII)


class News(msgspec.Struct):
    claims: list[tuple[int, str | None, str, float, int]]
    results: list[End | None]


class Leftovers(msgspec.Struct):
    ended: list[End]
    begun: list[int]
    printed: str


class Tenancy:
    def __init__(self, counter: Counter, handover: Handover, user: str, courier: Courier | None) -> None:
        self.handover, self.user, self.courier = handover, user, courier
        self.engine, self.name, self.place = handover.engine, handover.name, handover.place
        self.way_in = WayIn(counter.door, self.place, handover.config)
        self.submitter = Submitter(counter, handover, user, self.way_in, courier)
        self._stopping: set[int] = set()
        self._results: dict[int, End] = {}  # That wait for the pool's word, or for their files.
        self._verdicts: dict[int, End] = {}
        self._unsure_since: dict[int, float] = {}
        self._lost_strays: set[str] = set()
        self._false_starts = 0
        self._spool_due, self._ends_due = asyncio.Event(), asyncio.Event()
        self._must_sweep = True
        self._is_in_use = not self.engine.is_shared  # No deputy is started for nothing.
        steps = [self._watch_spool, self._record_ends]
        steps += [self.submitter.submit_next, self.submitter.cancel_next, self.way_in.keep_open]
        self._loops = [forever(f"pool {self.name}" + f", as {user}" * bool(user), step) for step in steps]

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def forwards(self) -> dict[int, Forward]:
        if not self.engine.is_shared:
            return self.pool.forwards
        jobs = self.engine.state.jobs
        return {
            number: each for number, each in self.pool.forwards.items() if jobs[each.attempt.job].owner == self.user
        }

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

        return carry_out

    def sweep_soon(self) -> None:
        self._must_sweep = True
        self._spool_due.set()

    def _believed(self, ends: Iterable[End], among: Iterable[int]) -> list[End]:
        if not self.engine.is_shared:
            return list(ends)
        attempts = self.engine.state.attempts
        return doubt.believable(ends, {each: attempts[each] for each in among if each in attempts}, time.time())

    async def _sweep(self) -> None:
        """Remove the orders of attempts that are no longer ours: from before a restart, or given up by a person."""
        await self.place.call("create")
        left = await self.place.call("attempts")
        stale = [each for each in left if each not in self.pool.forwards]
        await self.engine.durable()
        await self.place.call("discard", stale)
        self._stopping.update(number for number, each in self.forwards().items() if each.attempt.stop)
        self._must_sweep, self._is_in_use = False, not self.engine.is_shared

    async def _watch_spool(self) -> None:
        forwards = self.pool.forwards
        if own := self.forwards():
            self._is_in_use = True
        if any(each.attempt.job < 0 for each in own.values()):
            self.way_in.is_wanted.set()
        stopping = [forwards[each].attempt for each in self._stopping if each in forwards]
        await self.submitter.withdraw([each.id for each in stopping if each.started_at is None and each.stop])
        if self._must_sweep and self._is_in_use:
            await self._sweep()
        await self.read_spool()
        for attempt in stopping:
            if attempt.id in forwards and attempt.stop is Stop.CANCEL and attempt.started_at and attempt.native_id:
                self.submitter.cancel_soon([attempt.native_id])
                self._stopping.discard(attempt.id)
        self._stopping = {each for each in self._stopping if each in forwards and forwards[each].attempt.stop}
        await wait_for(self._spool_due, SPOOL_EVERY_S * (4 if self.courier else 1) if self.forwards() else None)

    async def read_spool(self) -> None:
        if not (forwards := self.forwards()):
            return
        unstarted = [number for number, each in forwards.items() if each.attempt.started_at is None]
        try:
            news = msgspec.convert(
                await self.place.call("news", unstarted, list(forwards.keys() - self._results.keys())), News
            )
        except (PoolUnreachable, OSError, msgspec.ValidationError) as error:
            self.pool.silent_users.update([self.user] * self.engine.is_shared)
            raise PoolUnreachable(str(error)) from error
        self.pool.silent_users.discard(self.user)
        forwards, now = self.forwards(), time.time()
        for number, native_id, node, started_at, _ in news.claims:
            if number in forwards:
                attempt, self._false_starts = forwards[number].attempt, 0
                self.submitter.has_started_one()
                started_at = doubt.moment(started_at, attempt.assigned_at, now) if self.engine.is_shared else started_at
                with self.engine.changing() as state:
                    if native_id and _NATIVE_ID.fullmatch(native_id):
                        forwarding.accepted(state, self.pool, attempt, native_id, now)
                    forwarding.started(state, self.pool, attempt, node[: doubt.MAX_TEXT_CHARS], started_at, now)
        for result in self._believed(filter(None, news.results), forwards):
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
        left = msgspec.convert(await self.place.call("leftovers", end.attempt, inside), Leftovers)
        results, begun = self._believed(left.ended, inside), [*{*left.begun} & {*inside}]
        if self.courier:
            known = {result.attempt for result in results}
            await self.courier.bring_home([End(each, Outcome.LOST) for each in begun if each not in known])
            results = await self.courier.bring_home(results)
        if end.attempt in self.pool.forwards:
            with self.engine.changing() as state:
                lanes.deliver(state, results, time.time())
                pilots.ended(
                    state,
                    self.pool,
                    end,
                    begun,
                    left.printed[: doubt.MAX_TEXT_CHARS],
                    time.time(),
                    self.way_in.tried_since,
                    self.engine.is_shared,
                )
        if self.courier:
            await self.courier.clear(inside)

    def cancel_strays(self, listing: list[NativeJob]) -> None:
        ours = set(map(self.handover.tag, self.forwards()))
        strays = [job for job in listing if job.tag not in ours]
        lost = {job.id for job in strays if job.state is NativeState.LOST}  # One in an error state may stay queued.
        self.submitter.cancel_soon([*(job.id for job in strays if job.state in _WAITING), *(lost - self._lost_strays)])
        self._lost_strays = lost

    async def reconcile(self, before: dict[int, float | None], natives: dict[int, NativeJob]) -> None:
        """`before` has the attempts that were with the pool before it was asked, and when each had started."""
        forwards, ends, stillborn = self.forwards(), [], {}
        for attempt in [forwards[number].attempt for number in before if number in forwards]:
            native = natives.get(attempt.id)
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
        printed = str(await self.place.call("log_tail", number))[: doubt.MAX_TEXT_CHARS]
        if not await self.place.call("withdraw", [number]) or number not in self.pool.forwards:
            return
        attempt = self.pool.forwards[number].attempt
        with self.engine.changing() as state:
            if native is not None and native.state is NativeState.CANCELLED and attempt.stop is None:
                attempt.stop = Stop.CANCEL
                if attempt.job < 0:  # Or another would take its place at once.
                    self.submitter.set_back(f"pilot {native.id} was cancelled in the pool")
                state.jobs[attempt.job].note = f"its job {native.id} was cancelled in pool {self.name}"
            elif attempt.native_id is not None and attempt.stop is None:
                cause = printed or (native and native.reason) or "no cause given"
                reason = f"a job ended before anyq's wrapper ran ({cause}); its nodes must share {self.place.folder}"
                self._false_starts += 1
                self.submitter.set_back(reason)
                if self._false_starts >= MAX_FALSE_STARTS:
                    forwarding.refused(state, self.pool, state.shapes[attempt.shape], reason, time.time())
        await self.submitter.withdraw([number])
