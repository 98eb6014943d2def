"""One user's jobs in one batch pool: it tells the core what their spool says. A personal server has one a pool."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable

import msgspec

from anyq.core import forwarding, reconcile
from anyq.core.forward_states import AT_GATE, WITHOUT_GATE, Stage
from anyq.core.model import End, Stop
from anyq.core.outbox import PoolOrders
from anyq.core.state import Forward, Pool
from anyq.pools.adapter import PoolUnreachable
from anyq.server import doubt
from anyq.server.canceller import Canceller
from anyq.server.collector import Collector
from anyq.server.courier import Courier
from anyq.server.handover import Handover, tag_prefix
from anyq.server.loops import forever, wait_for
from anyq.server.submitter import Counter, Submitter
from anyq.server.way_in import WayIn

SPOOL_EVERY_S = 0.25
REMOTE_SPOOL_EVERY_S = 1.0
PROBE_EVERY_S = 5.0
_NATIVE_ID = re.compile(r"\w[\w.@#-]{0,200}", re.ASCII)


class News(msgspec.Struct):
    claims: list[tuple[int, str | None, str, float, int]]
    results: list[End]
    doubtful: list[int]


class Tenancy:
    def __init__(self, counter: Counter, handover: Handover, user: str, courier: Courier | None) -> None:
        self.handover, self.user, self.courier = handover, user, courier
        self.engine, self.name, self.place = handover.engine, handover.name, handover.place
        self.way_in = WayIn(counter.door, self.place, handover.config)
        self.canceller = Canceller(self.engine, handover.acting_adapter, counter.cancellations, counter.want_survey)
        self.submitter = Submitter(counter, handover, user, self.way_in, courier, self.canceller)
        self._collector = Collector(handover, self.way_in, courier)
        self._spool_due, self._withdrawals_due = asyncio.Event(), asyncio.Event()
        self._probed_at = float("-inf")
        self._must_sweep = True
        self._had_jobs = False
        self._is_in_use = not self.engine.is_shared  # No deputy is started for nothing.
        steps = [self._watch_spool, self._keep_withdrawing, self.canceller.cancel_next, self.way_in.keep_open]
        name = f"pool {self.name}, as {user}" if user else f"pool {self.name}"
        self._loops = [forever(name, step) for step in steps]

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    @property
    def marks(self) -> reconcile.Marks:
        return reconcile.Marks(tag_prefix(self.engine.store.instance, self.name), self.place.folder)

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
        self.submitter.stop()
        self._collector.stop()
        self.place.close()

    def prepare(self, orders: PoolOrders) -> Callable[[], None]:
        send = self.submitter.prepare(orders)

        def carry_out() -> None:
            send()
            for removal in orders.remove:
                self.canceller.remove(removal.native_id, removal.attempt.id, removal.is_id_current)
            self._must_sweep |= orders.sweep
            self.wake()

        return carry_out

    def wake(self) -> None:
        self._spool_due.set()
        self._withdrawals_due.set()

    def sweep_soon(self) -> None:
        self._must_sweep = True
        self._spool_due.set()

    async def _sweep(self) -> None:
        """Remove the orders of attempts that are no longer ours: from before a restart, or given up by a person."""
        self._must_sweep = False  # A wish that comes meanwhile needs a sweep of its own.
        try:
            await self.place.call("create")
            left = await self.place.call("attempts")
            stale = [each for each in left if each not in self.pool.forwards]
            await self.engine.durable()
            await self.place.call("discard", stale)
        except Exception:
            self._must_sweep = True
            raise
        self._is_in_use = self._must_sweep or not self.engine.is_shared

    async def _watch_spool(self) -> None:
        if own := self.forwards():
            self._is_in_use = True
        self._must_sweep |= self._had_jobs and not own  # A job that was requeued or turned away has left its log.
        self._had_jobs = bool(own)
        if any(each.attempt.job < 0 for each in own.values()):
            self.way_in.is_wanted.set()
        await self.read_spool()
        self._collector.collect(self.forwards())
        if self._must_sweep and self._is_in_use:
            await self._sweep()
        if time.monotonic() - self._probed_at > PROBE_EVERY_S:
            await self._probe()
        interval_s = REMOTE_SPOOL_EVERY_S if self.courier else SPOOL_EVERY_S
        await wait_for(self._spool_due, interval_s if self.forwards() else None)

    async def read_spool(self) -> None:
        if not (forwards := self.forwards()):
            return
        unstarted = [number for number, forward in forwards.items() if forward.stage in AT_GATE]
        running = [number for number, forward in forwards.items() if forward.stage in (Stage.RUNNING, Stage.REPORTED)]
        try:
            news = msgspec.convert(await self.place.call("news", unstarted, unstarted + running), News)
        except (PoolUnreachable, OSError, msgspec.ValidationError) as error:
            if self.engine.is_shared:
                self.pool.silent_users.add(self.user)
            raise PoolUnreachable(str(error)) from error
        self.pool.silent_users.discard(self.user)
        forwards, now, doubtful = self.forwards(), time.time(), set(news.doubtful)
        for number, native_id, node, started_at, _ in news.claims:
            if number in forwards and forwards[number].stage in AT_GATE:
                attempt = forwards[number].attempt
                started_at = doubt.moment(started_at, attempt.assigned_at, now) if self.engine.is_shared else started_at
                with self.engine.changing() as state:
                    if native_id and _NATIVE_ID.fullmatch(native_id):
                        forwarding.accepted(state, self.pool, attempt, native_id, now)
                    forwarding.started(state, self.pool, attempt, node[: doubt.MAX_TEXT_CHARS], started_at, now)
        for result in self._believed(news.results, forwards):
            reconcile.reported(self.pool, result, result.attempt in doubtful, now)

    def _believed(self, ends: Iterable[End], forwards: dict[int, Forward]) -> list[End]:
        if not self.engine.is_shared:
            return list(ends)
        return doubt.believable(ends, {number: forward.attempt for number, forward in forwards.items()}, time.time())

    async def _probe(self) -> None:
        """Reach through the spool the wrappers of jobs that the pool does not show."""
        stops = {
            number: forward.attempt.stop
            for number, forward in self.forwards().items()
            if reconcile.needs_probe(self.pool, forward)
        }
        if stops:
            self._probed_at = time.monotonic()
            to_cancel = [number for number, stop in stops.items() if stop is Stop.CANCEL]
            alive = msgspec.convert(await self.place.call("probe", list(stops), to_cancel), list[int])
            reconcile.answered(self.pool, stops.keys() & alive, time.time())

    async def _keep_withdrawing(self) -> None:
        is_any_left = await self.withdraw()
        await wait_for(self._withdrawals_due, PROBE_EVERY_S if is_any_left else None)

    async def withdraw(self) -> bool:
        """Take back the attempts that the core no longer wants here, and say whether any is left."""
        due = [forward for forward in self.forwards().values() if forwarding.is_to_be_withdrawn(forward)]
        self._requeue({forward.attempt.id: "" for forward in due if forward.stage in WITHOUT_GATE})
        gated = {forward.attempt.id: forward for forward in due if forward.stage in AT_GATE}
        if not gated:
            return False
        dropped = [number for number, forward in gated.items() if forward.stage is Stage.DROPPED]
        printed = {number: str(await self.place.call("log_tail", number)) for number in dropped}
        closed = gated.keys() & await self.place.call("withdraw", list(gated))
        self._requeue({number: printed.get(number, "")[: doubt.MAX_TEXT_CHARS] for number in sorted(closed)})
        await self.engine.durable()  # Until then, the spool is the only record of these attempts.
        await self.place.call("discard", sorted(closed))
        return len(closed) < len(gated)

    def _requeue(self, printed: dict[int, str]) -> None:
        """`printed` has, by attempt, the end of its native job's own output."""
        for number, text in printed.items():
            forward = self.pool.forwards.get(number)
            if forward is not None and forward.attempt.started_at is None:
                with self.engine.changing() as state:
                    if forward.stage is Stage.DROPPED:
                        forwarding.dropped(state, self.pool, forward, self.user, text, self.place.folder, time.time())
                    forwarding.withdrawn(state, self.pool, forward.attempt, time.time())
