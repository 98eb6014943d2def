"""Puts one user's attempts into one batch pool, at the pace that the pool allows."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from anyq.agent.recipe import Json
from anyq.core import control, forwarding
from anyq.core.forward_states import WITHOUT_GATE, Stage
from anyq.core.model import Attempt, Stop
from anyq.core.outbox import PoolOrders
from anyq.core.state import Forward, Pool
from anyq.errors import UnavailableError
from anyq.pools.adapter import JobRefused, PoolFull, PoolUnreachable
from anyq.server import faults
from anyq.server.canceller import Canceller
from anyq.server.channel import NoDepot
from anyq.server.courier import Courier
from anyq.server.door import Door
from anyq.server.engine import log
from anyq.server.handover import Handover, Nodes
from anyq.server.pace import Pace
from anyq.server.way_in import WayIn

CANCEL_EVERY_S = 1.0
WAY_IN_WAIT_S = 10
SLOW_COPY_S = 1.0


class Counter:
    """What all who submit to one pool have in common."""

    def __init__(self, door: Door, submits_per_second: float, want_survey: Callable[[], None]) -> None:
        self.door, self.want_survey = door, want_survey
        self.submissions, self.cancellations = Pace(1 / submits_per_second), Pace(CANCEL_EVERY_S)


class Submitter:
    """Jobs' inputs are sent side by side, so that a slow one holds up no other. Submissions go one at a time."""

    def __init__(
        self,
        counter: Counter,
        handover: Handover,
        user: str,
        way_in: WayIn,
        courier: Courier | None,
        canceller: Canceller,
    ) -> None:
        self.counter, self.handover, self.user = counter, handover, user
        self.way_in, self.courier, self.canceller = way_in, courier, canceller
        self.engine, self.name, self.place = handover.engine, handover.name, handover.place
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()
        self._copying = weakref.WeakValueDictionary[int, asyncio.Lock]()  # By job.

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def settled(self) -> None:
        """Return when no submission is under way."""
        async with self._turn:
            pass

    def prepare(self, orders: PoolOrders) -> Callable[[], None]:
        work = [(self._submit, attempt, self.handover.nodes_of(rows)) for attempt, rows in orders.submit]
        work += [(self._update, attempt, self.handover.nodes_of(rows)) for attempt, rows in orders.update]

        def send() -> None:
            for step, attempt, nodes in work:
                if forward := self.pool.forwards.get(attempt.id):
                    task = asyncio.create_task(self._guarded(step(forward, nodes), attempt.job))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)

        return send

    async def _guarded(self, step: Coroutine[Any, Any, None], number: int) -> None:
        try:
            await step
        except UnavailableError as error:
            log.warning("pool %s: %s", self.name, error)
        except Exception as error:  # It would happen again at every try.
            log.exception("job %d cannot be sent to pool %s", number, self.name)
            if job := self.engine.state.jobs.get(number):
                with self.engine.changing() as state:
                    control.hold(state, job, (0, job.size), time.time(), faults.note_for(error))

    async def _submit(self, forward: Forward, nodes: Nodes) -> None:
        attempt, is_sent = forward.attempt, False
        try:
            order = await self._order(forward) if self._is_due(forward) else None
            async with self._turn:
                if order is not None and self._is_due(forward):
                    await self.counter.submissions.turn()
                    is_sent = await self._hand_over(forward, nodes, order)
        except (JobRefused, PoolFull, PoolUnreachable, OSError) as error:
            log.warning("pool %s did not take attempt %d: %s", self.name, attempt.id, error)
            self._note_failure(attempt, error)
        finally:
            if not is_sent and self._is_current(forward):
                with self.engine.changing() as state:
                    forwarding.submission_failed(state, self.pool, forward, self.user)

    def _is_current(self, forward: Forward) -> bool:
        """Not if it is over, or the engine has loaded its state afresh."""
        return self.engine.state.attempts.get(forward.attempt.id) is forward.attempt

    def _is_due(self, forward: Forward) -> bool:
        is_open = self.pool.problem is None and time.time() >= forwarding.paused_until(self.pool, self.user)
        return is_open and forward.stage in WITHOUT_GATE and forward.attempt.stop is None

    async def _order(self, forward: Forward) -> Json | None:
        """None if the attempt is no longer wanted."""
        attempt = forward.attempt
        if attempt.job < 0:
            self.way_in.is_wanted.set()
            with contextlib.suppress(TimeoutError):  # If it stays shut, the pilot will say so.
                await asyncio.wait_for(self.way_in.is_open.wait(), WAY_IN_WAIT_S)
        await self.place.call("create")
        timer = asyncio.get_running_loop().call_later(SLOW_COPY_S, self._note_slow_copy, forward)
        try:
            lock = self._copying.setdefault(attempt.job, asyncio.Lock())
            async with lock:
                if forward.stage is Stage.CLOSED or attempt.stop is not None:
                    return None
                return await self.handover.order(attempt, self.courier, self.counter.door)
        finally:
            timer.cancel()

    def _note_slow_copy(self, forward: Forward) -> None:
        if forward.stage is Stage.UNSENT and self._is_current(forward):
            with self.engine.changing():
                forwarding.slow_to_copy(self.pool, forward)

    async def _hand_over(self, forward: Forward, nodes: Nodes, order: Json) -> bool:
        """Say whether the pool has the attempt now."""
        attempt = forward.attempt
        if not self._is_due(forward):
            return False
        request = self.handover.request_for(attempt, nodes)
        # A successor withdraws an attempt and then discards its order. So one that we write later meets no job.
        await self.place.call("write", "orders", attempt.id, order)
        await self.engine.confirm()
        if forward.stage not in WITHOUT_GATE or attempt.stop is not None:
            await self.place.call("discard", [attempt.id])
            return False
        forwarding.submission_begun(forward)
        if attempt.native_id:
            await self.place.call("pass_on", self.handover.adapter.id_variable, attempt.native_id, attempt.id)
            self._accepted(forward, attempt.native_id)
        else:
            self._accepted(forward, await self.handover.acting_adapter().submit(request))
        return True

    def _accepted(self, forward: Forward, native_id: str) -> None:
        attempt = forward.attempt
        if forward.stage is not Stage.CLOSED:
            with self.engine.changing() as state:
                forwarding.submitted(state, self.pool, forward, native_id, time.time())
        elif attempt.started_at is None:
            self.canceller.remove(native_id, attempt.id, is_id_current=True)
        elif attempt.native_id is None:  # It has run and ended before the pool's answer came.
            attempt.native_id = native_id
            with self.engine.changing() as state:
                state.outbox.attempts[attempt.id] = attempt

    def _note_failure(self, attempt: Attempt, error: Exception) -> None:
        with self.engine.changing() as state:
            is_refusal = isinstance(error, JobRefused) or (self.engine.is_shared and isinstance(error, NoDepot))
            if not is_refusal:
                forwarding.set_back(self.pool, str(error), time.time(), self.user)
            elif attempt.shape in state.shapes:
                forwarding.refused(state, self.pool, state.shapes[attempt.shape], str(error), time.time())

    async def _update(self, forward: Forward, nodes: Nodes) -> None:
        attempt, is_updated = forward.attempt, False
        try:
            order = await self._order(forward) if forward.stage is Stage.SUBMITTED else None
            async with self._turn:
                await self.counter.submissions.turn()
                if order is None or forward.stage is not Stage.SUBMITTED or attempt.stop or not attempt.native_id:
                    return
                await self.handover.acting_adapter().update(
                    attempt.native_id, self.handover.request_for(attempt, nodes)
                )
                # A successor discards a draft before the order. So one that we write later is never put in force.
                await self.place.call("draft", "orders", attempt.id, order)
                await self.engine.confirm()
                await self.place.call("publish", "orders", attempt.id)
                if not self._is_current(forward):  # Withdrawn meanwhile, so its claim may be gone already.
                    await self.place.call("discard", [attempt.id])
                is_updated = True
        except (JobRefused, PoolFull, PoolUnreachable, OSError) as error:
            log.warning("pool %s did not take the edit of attempt %d: %s", self.name, attempt.id, error)
        finally:
            if not is_updated and self._is_current(forward) and attempt.started_at is None:
                with self.engine.changing() as state:
                    forwarding.stop(state, attempt, Stop.RECALL)
