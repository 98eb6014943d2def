"""Puts one user's attempts into one batch pool and takes them out again, at the pace that the pool allows."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection

from anyq.core import forwarding
from anyq.core.model import Attempt
from anyq.core.state import Pool, PoolOrders
from anyq.pools import registry
from anyq.pools.adapter import Adapter, JobRefused, PoolFull, PoolUnreachable
from anyq.server.channel import NoDepot
from anyq.server.courier import Courier
from anyq.server.door import Door
from anyq.server.engine import log, wait_for
from anyq.server.handover import Handover, Nodes
from anyq.server.pace import Pace
from anyq.server.way_in import WayIn

CANCEL_EVERY_S = 1.0
CANCELS_PER_CALL = 500
WAY_IN_WAIT_S = 10


class Counter:
    """What all who submit to one pool have in common."""

    def __init__(self, door: Door, submits_per_second: float, want_survey: Callable[[], None]) -> None:
        self.door, self.want_survey = door, want_survey
        self.submissions, self.cancellations = Pace(1 / submits_per_second), Pace(CANCEL_EVERY_S)


class Submitter:
    def __init__(self, counter: Counter, handover: Handover, user: str, way_in: WayIn, courier: Courier | None) -> None:
        self.counter, self.handover, self.user, self.way_in, self.courier = counter, handover, user, way_in, courier
        self.engine, self.name, self.place = handover.engine, handover.name, handover.place
        self.sending: set[int] = set()  # Not yet with the pool, so their absence there means nothing.
        self._orderless: set[int] = set()  # Nothing there could run them, so they need no gate.
        self._unsent: asyncio.Queue[tuple[Attempt, Nodes, bool]] = asyncio.Queue()
        self._to_cancel: dict[str, None] = {}
        self._cancel_due, self._setbacks = asyncio.Event(), 0

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    @property
    def adapter(self) -> Adapter:
        adapter = self.handover.adapter
        return registry.acting(adapter, self.place.runner) if self.engine.is_shared else adapter

    def set_back(self, reason: str) -> None:
        """One user's trouble must not pause the pool for the others."""
        now = time.time()
        if not self.engine.is_shared:
            forwarding.set_back(self.pool, reason, now)
        elif now >= self._paused_until():
            self._setbacks += 1
            self.pool.paused_users[self.user] = (
                now + min(forwarding.MAX_PAUSE_S, 2 ** min(self._setbacks, 10)),
                reason,
            )

    def has_started_one(self) -> None:
        self._setbacks = 0

    def _paused_until(self) -> float:
        return max(self.pool.paused_until, self.pool.paused_users.get(self.user, (0,))[0])

    def prepare(self, orders: PoolOrders) -> Callable[[], None]:
        sending = [(attempt, self.handover.nodes_of(rows), False) for attempt, rows in orders.submit]
        sending += [(attempt, self.handover.nodes_of(rows), True) for attempt, rows in orders.update]
        self.sending.update(attempt.id for attempt, _ in orders.submit)
        self._orderless.update(attempt.id for attempt, _ in orders.submit)

        def send() -> None:
            for each in sending:
                self._unsent.put_nowait(each)

        return send

    async def submit_next(self) -> None:
        attempt, nodes, is_update = await self._unsent.get()
        try:
            if attempt.id not in self.pool.forwards or attempt.stop is not None or attempt.started_at is not None:
                return
            if not is_update and (self.pool.problem is not None or time.time() < self._paused_until()):
                await self.withdraw([attempt.id])
                return
            await self.counter.submissions.turn()
            if attempt.id in self.pool.forwards and attempt.stop is None:
                await self._hand_over(attempt, nodes, is_update)
        finally:
            self.sending.discard(attempt.id)

    async def _hand_over(self, attempt: Attempt, nodes: Nodes, is_update: bool) -> None:
        job, shape = self.engine.state.jobs[attempt.job], self.engine.state.shapes[attempt.shape]
        try:
            await self.place.call("create")
            if job.pilot:
                self.way_in.is_wanted.set()
                with contextlib.suppress(TimeoutError):  # If it stays shut, the pilot will say so.
                    await asyncio.wait_for(self.way_in.is_open.wait(), WAY_IN_WAIT_S)
            if attempt.id not in self.pool.forwards:
                return
            request = self.handover.request(attempt.id, job.name, shape.demand, nodes)
            order = await self.handover.order(attempt, self.courier, self.counter.door)
            if is_update and attempt.native_id:
                await self.adapter.update(attempt.native_id, request)
            if attempt.id not in self.pool.forwards:
                return
            self._orderless.discard(attempt.id)
            # A successor withdraws an attempt and then discards its order, draft first. So one that we drafted in
            # our own time is gone by then, and one that we draft later is never put where a job would find it.
            await self.place.call("draft" if is_update else "write", "orders", attempt.id, order)
            await self.engine.confirm()
            if is_update:
                await self.place.call("publish", "orders", attempt.id)
            if attempt.id not in self.pool.forwards:  # Withdrawn meanwhile, so its claim may be gone already.
                await self.place.call("discard", [attempt.id])
            elif not is_update:
                self.accepted(attempt, await self.adapter.submit(request))
        except (JobRefused, PoolFull, PoolUnreachable, OSError) as error:
            log.warning("pool %s did not take attempt %d: %s", self.name, attempt.id, error)
            if not is_update:
                with self.engine.changing() as state:
                    if self.engine.is_shared:  # If it cannot be withdrawn, it must not make the pool seem to hang.
                        self.pool.unsent.discard(attempt.id)
                    if isinstance(error, JobRefused) or (self.engine.is_shared and isinstance(error, NoDepot)):
                        forwarding.refused(state, self.pool, shape, str(error), time.time())
                    else:
                        self.set_back(str(error))
            await self.withdraw([attempt.id])

    def accepted(self, attempt: Attempt, native_id: str) -> None:
        if attempt.id in self.pool.forwards:
            with self.engine.changing() as state:
                forwarding.accepted(state, self.pool, attempt, native_id, time.time())
        elif attempt.started_at is None:
            self.cancel_soon([native_id])
        elif attempt.native_id is None:  # It has run and ended before the pool's answer came.
            attempt.native_id = native_id
            with self.engine.changing() as state:
                state.outbox.attempts[attempt.id] = attempt

    async def withdraw(self, numbers: Collection[int]) -> None:
        """Close the gate on attempts, and requeue those that had not passed it."""
        placed = [number for number in numbers if number not in self._orderless]
        self._requeue([number for number in numbers if number in self._orderless])
        if placed and (attempts := self._requeue([*{*await self.place.call("withdraw", placed)} & {*placed}])):
            await self.let_go(attempts)
            self.cancel_soon([attempt.native_id for attempt in attempts if attempt.native_id])

    def _requeue(self, numbers: list[int]) -> list[Attempt]:
        self._orderless.difference_update(numbers)
        attempts = [self.pool.forwards[number].attempt for number in numbers if number in self.pool.forwards]
        for attempt in attempts:
            with self.engine.changing() as state:
                forwarding.withdrawn(state, self.pool, attempt, time.time())
        return attempts

    async def let_go(self, attempts: list[Attempt]) -> None:
        """The spool is the only record of these attempts until their end is committed."""
        await self.engine.durable()
        await self.place.call("discard", [attempt.id for attempt in attempts])

    def cancel_soon(self, ids: list[str]) -> None:
        if ids:
            self._to_cancel.update(dict.fromkeys(ids))
            self._cancel_due.set()
            self.counter.want_survey()

    async def cancel_next(self) -> None:
        """A failure needs no retry here: the next survey finds what is still there."""
        if not self._to_cancel:
            await wait_for(self._cancel_due, None)
        if self._to_cancel:
            await self.counter.cancellations.turn()
            ids = list(self._to_cancel)[:CANCELS_PER_CALL]
            await self.engine.confirm()  # A successor's jobs would look like strays.
            for each in ids:
                self._to_cancel.pop(each, None)
            with contextlib.suppress(PoolUnreachable):
                await self.adapter.cancel(ids)
