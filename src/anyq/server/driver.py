"""Runs one batch pool. Its loops share nothing with another pool's, so one that hangs delays only itself."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from anyq.agent.spool import Spool
from anyq.config import BatchConfig
from anyq.core import fit, forwarding
from anyq.core.model import Attempt, Demand, End, Stop
from anyq.core.state import Pool, PoolOrders
from anyq.matching import ads
from anyq.pools.adapter import Adapter, JobRefused, NativeJob, NativeRequest, NativeState, PoolFull, PoolUnreachable
from anyq.server import reconcile
from anyq.server.engine import Engine, forever, log, wait_for

Result = TypeVar("Result")
Nodes = dict[str, list[str]]

SPOOL_EVERY_S = 0.25
DESCRIBE_EVERY_S = 600
IDLE_SURVEY_EVERY_S = 600
CANCEL_EVERY_S = 1.0
CANCELS_PER_CALL = 500
MAX_FALSE_STARTS = 3
_WAITING = (NativeState.PENDING, NativeState.HELD)


class Driver:
    def __init__(self, engine: Engine, name: str, config: BatchConfig, adapter: Adapter, bundle: str) -> None:
        self.engine, self.name, self.config, self.adapter, self.bundle = engine, name, config, adapter, bundle
        self.spool = Spool(f"{engine.paths.state}/pools/{name}/{engine.store.instance}")
        self.described_at = float("-inf")
        self.is_idle = False  # No survey is due unless somebody wants one.
        self.surveyed = asyncio.Event()
        self._unsent: asyncio.Queue[tuple[Attempt, Nodes, bool]] = asyncio.Queue()
        self._sending: set[int] = set()  # Not yet with the pool, so their absence there means nothing.
        self._stopping: set[int] = set()
        self._results: dict[int, End] = {}  # That wait for the pool's word.
        self._unsure_since: dict[int, float] = {}
        self._to_cancel: dict[str, None] = {}
        self._false_starts = 0
        self._spool_due, self._survey_due, self._cancel_due = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._files = ThreadPoolExecutor(1, f"spool-{name}")
        self._loops: list[asyncio.Task[None]] = []
        self._has_recovered = False

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def start(self) -> None:
        steps = (self._survey, self._submit, self._watch_spool, self._cancel)
        self._loops = [forever(f"{self.name}{step.__name__}", step) for step in steps]

    def stop(self) -> None:
        for loop in self._loops:
            loop.cancel()
        self._files.shutdown(wait=False)

    def tag(self, attempt: int) -> str:
        return f"{tag_prefix(self.engine.store.instance, self.name)}{attempt}"

    def nodes_of(self, rows: list[int]) -> Nodes:
        nodes: Nodes = {}
        for row in rows:
            if node := self.engine.state.nodes.nodes[row]:
                nodes.setdefault(node.kind.name, []).append(node.name)
        return nodes

    def native_request(self, attempt: int, name: str, demand: Demand, nodes: Nodes) -> NativeRequest:
        is_native = ads.is_native(demand, self.config.site_ad()) and not self.config.requirements
        return NativeRequest(
            tag=self.tag(attempt),
            name=name,
            argv=[sys.executable, "-I", "-S", self.bundle, "forwarded", self.spool.folder, str(attempt)],
            folder=self.spool.folder,
            log=self.spool.path("logs", attempt),
            request=demand.request,
            nodes=nodes,
            requirements=demand.requirements if is_native else None,
            rank=demand.rank if is_native else None,
            attributes=demand.attributes,
            account=demand.account or self.config.account,
            extra=[*demand.native.get(self.config.kind, ()), *self.config.options],
        )

    def prepare(self, orders: PoolOrders) -> Callable[[], None]:
        sending = [(attempt, self.nodes_of(rows), False) for attempt, rows in orders.submit]
        sending += [(attempt, self.nodes_of(rows), True) for attempt, rows in orders.update]
        self._sending.update(attempt.id for attempt, _ in orders.submit)

        def carry_out() -> None:
            for each in sending:
                self._unsent.put_nowait(each)
            self._stopping.update(attempt.id for attempt in orders.stop)
            self._spool_due.set()
            self._survey_due.set()

        return carry_out

    def want_survey(self) -> None:
        """One comes at once, unless the last was within the interval."""
        self._survey_due.set()

    async def _in_spool(self, call: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._files, call, *arguments)

    async def _submit(self) -> None:
        attempt, nodes, is_update = await self._unsent.get()
        try:
            if attempt.id not in self.pool.forwards or attempt.stop is not None or attempt.started_at is not None:
                return
            if not is_update and (self.pool.problem is not None or time.time() < self.pool.paused_until):
                await self._withdraw([attempt.id])
                return
            pace = asyncio.create_task(asyncio.sleep(1 / self.config.submits_per_second))
            await self._hand_over(attempt, nodes, is_update)
        finally:
            self._sending.discard(attempt.id)
        await pace

    async def _hand_over(self, attempt: Attempt, nodes: Nodes, is_update: bool) -> None:
        job, shape = self.engine.state.jobs[attempt.job], self.engine.state.shapes[attempt.shape]
        request = self.native_request(attempt.id, job.name, shape.demand, nodes)
        book = self.engine.cookbook(job)
        part = book.part_at(attempt.position)
        order = {
            "instance": self.engine.store.instance,
            "pool": self.name,
            "recipe": book.recipe(part, self.config.kind),
            "task": book.task(part, attempt.position, attempt.id),
            "passed_variables": self.adapter.passed_variables,
            "id_variable": self.adapter.id_variable,
            "node_variable": self.adapter.node_variable,
        }
        try:
            await self._in_spool(self.spool.create)
            if is_update and attempt.native_id:
                await self.adapter.update(attempt.native_id, request)
            await self._in_spool(self._place_order, attempt, order)
            if not is_update:
                self._accepted(attempt, await self.adapter.submit(request))
        except (JobRefused, PoolFull, PoolUnreachable, OSError) as error:
            log.warning("pool %s did not take attempt %d: %s", self.name, attempt.id, error)
            if not is_update:
                with self.engine.changing() as state:
                    if isinstance(error, JobRefused):
                        forwarding.refused(state, self.pool, shape, str(error), time.time())
                    else:
                        forwarding.set_back(self.pool, str(error), time.time())
            await self._withdraw([attempt.id])

    def _place_order(self, attempt: Attempt, order: dict[str, Any]) -> None:
        """This runs in turn with `discard`, so that no order outlives its claim."""
        if attempt.id in self.engine.state.attempts:
            self.spool.write("orders", attempt.id, order)

    def _accepted(self, attempt: Attempt, native_id: str) -> None:
        if attempt.id in self.pool.forwards:
            with self.engine.changing() as state:
                forwarding.accepted(state, self.pool, attempt, native_id)
        elif attempt.started_at is None:
            self._cancel_soon([native_id])
        elif attempt.native_id is None:  # It has run and ended before the pool's answer came.
            attempt.native_id = native_id
            with self.engine.changing() as state:
                state.outbox.attempts[attempt.id] = attempt

    async def _withdraw(self, numbers: Collection[int]) -> list[Attempt]:
        """Close the gate on attempts, and requeue those that had not passed it."""
        won = await self._in_spool(self.spool.withdraw, numbers) if numbers else []
        attempts = [self.pool.forwards[number].attempt for number in won if number in self.pool.forwards]
        if attempts:
            with self.engine.changing() as state:
                for attempt in attempts:
                    forwarding.withdrawn(state, self.pool, attempt, time.time())
            await self._let_go(attempts)
            self._cancel_soon([attempt.native_id for attempt in attempts if attempt.native_id])
        return attempts

    async def _let_go(self, attempts: list[Attempt]) -> None:
        """The spool is the only record of these attempts until their end is committed."""
        for attempt in attempts:
            self._results.pop(attempt.id, None)
            self._unsure_since.pop(attempt.id, None)
        await self.engine.durable()
        await self._in_spool(self.spool.discard, [attempt.id for attempt in attempts])

    async def _watch_spool(self) -> None:
        if not self._has_recovered:
            await self._in_spool(self.spool.create)
            left = await self._in_spool(self.spool.attempts)
            await self.engine.durable()
            await self._in_spool(self.spool.discard, [each for each in left if each not in self.pool.forwards])
            self._stopping.update(number for number, each in self.pool.forwards.items() if each.attempt.stop)
            self._has_recovered = True
        forwards = self.pool.forwards
        stopping = [forwards[each].attempt for each in self._stopping if each in forwards]
        await self._withdraw([each.id for each in stopping if each.started_at is None and each.stop])
        await self._read_spool()
        for attempt in stopping:
            if attempt.id in forwards and attempt.stop is Stop.CANCEL and attempt.started_at and attempt.native_id:
                self._cancel_soon([attempt.native_id])
                self._stopping.discard(attempt.id)
        self._stopping = {each for each in self._stopping if each in forwards and forwards[each].attempt.stop}
        await wait_for(self._spool_due, SPOOL_EVERY_S if forwards else None)

    async def _read_spool(self) -> None:
        forwards = self.pool.forwards
        if not forwards:
            return
        unstarted = [number for number, each in forwards.items() if each.attempt.started_at is None]
        news = await self._in_spool(self.spool.news, unstarted, forwards.keys() - self._results.keys())
        for number, native_id, node, started_at, _ in news["claims"]:
            if number in forwards:
                self._false_starts = 0
                with self.engine.changing() as state:
                    if native_id:
                        forwarding.accepted(state, self.pool, forwards[number].attempt, native_id)
                    forwarding.started(state, self.pool, forwards[number].attempt, node, started_at, time.time())
        for result in msgspec.convert([each for each in news["results"] if each], list[End]):
            if result.attempt in forwards and forwards[result.attempt].attempt.started_at is not None:
                self._results[result.attempt] = result
        await self._end(
            [
                result
                for number, result in self._results.items()
                if number in forwards
                and (forwards[number].attempt.stop is Stop.CANCEL or not reconcile.needs_the_pools_word(result))
            ]
        )

    async def _end(self, ends: list[End]) -> None:
        ends = [end for end in ends if end.attempt in self.pool.forwards]
        if ends:
            attempts = [self.pool.forwards[end.attempt].attempt for end in ends]
            with self.engine.changing() as state:
                for attempt, end in zip(attempts, ends, strict=True):
                    forwarding.ended(state, self.pool, reconcile.as_meant(end, attempt.stop), time.time())
            await self._let_go(attempts)

    async def _survey(self) -> None:
        self._survey_due.clear()
        try:
            await self._look()
        except PoolUnreachable as error:
            if self.pool.problem != str(error):
                log.warning("pool %s does not answer: %s", self.name, error)
            self.pool.problem = str(error)
        finally:
            self.engine.wake()
            self.surveyed.set()
            self.surveyed = asyncio.Event()
        await asyncio.sleep(self.config.poll_interval)
        if not self.pool.forwards and not self.is_wanted():
            self.is_idle = True
            await wait_for(self._survey_due, IDLE_SURVEY_EVERY_S)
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
            if number not in self._sending
        }
        description = None
        if time.monotonic() - self.described_at > DESCRIBE_EVERY_S:
            description = await self.adapter.describe()
        listing = await self.adapter.survey()
        free = await self.adapter.free()
        with self.engine.changing() as state:
            if description is not None:
                self.described_at = time.monotonic()
                wanted = self.config.partitions
                classes = [kind for kind in description.classes if not wanted or kind.queue in wanted]
                forwarding.described(state, self.pool, classes, description.max_jobs)
            if not self.pool.classes or (not self.config.partitions and free.keys() - self.pool.rows_by_name.keys()):
                self.described_at = min(self.described_at, time.monotonic() - DESCRIBE_EVERY_S * 0.9)
            forwarding.surveyed(state, self.pool, free, time.time())
        await self._read_spool()
        await self._reconcile(before, listing)

    async def _reconcile(self, before: dict[int, float | None], listing: list[NativeJob]) -> None:
        """`before` has the attempts that were with the pool before it was asked, and when each had started."""
        forwards = self.pool.forwards
        by_tag = {job.tag: job for job in listing}
        ours = {self.tag(number) for number in forwards}
        self._cancel_soon([job.id for job in listing if job.tag not in ours and job.state in _WAITING])
        attempts = [forwards[number].attempt for number in before if number in forwards]
        if missing := [each.native_id for each in attempts if each.native_id and self.tag(each.id) not in by_tag]:
            with contextlib.suppress(PoolUnreachable):  # The listing has said that they are gone; this only adds how.
                by_id = {job.id: job for job in await self.adapter.history(missing)}
                by_tag = {
                    self.tag(each.id): by_id[each.native_id] for each in attempts if each.native_id in by_id
                } | by_tag
        ends, stillborn = [], {}
        for attempt in [each for each in attempts if each.id in forwards]:
            native = by_tag.get(self.tag(attempt.id))
            if native is not None:
                self._accepted(attempt, native.id)
                forwards[attempt.id].reason, forwards[attempt.id].start_at = native.reason, native.start_at
            if attempt.started_at is None:
                if native is None or native.state not in (*_WAITING, NativeState.RUNNING):
                    stillborn[attempt.id] = native
            elif before[attempt.id] is not None or (native is not None and native.state not in _WAITING):
                ends.append(self._conclude(attempt, native))
        await self._end([end for end in ends if end])
        for number, native in stillborn.items():
            await self._bury(number, native)

    def _conclude(self, attempt: Attempt, native: NativeJob | None) -> End | None:
        result = self._results.get(attempt.id)
        if result is None and native is not None and native.state is NativeState.RUNNING:
            self._unsure_since.pop(attempt.id, None)
            if attempt.stop is Stop.CANCEL:
                self._cancel_soon([native.id])
            return None
        waited_s = time.monotonic() - self._unsure_since.setdefault(attempt.id, time.monotonic())
        return reconcile.conclude(attempt.id, result, native, waited_s)

    async def _bury(self, number: int, native: NativeJob | None) -> None:
        """The pool is done with a job that we have not seen pass the gate."""
        printed = await self._in_spool(self.spool.log_tail, number)
        if not await self._in_spool(self.spool.withdraw, [number]) or number not in self.pool.forwards:
            return
        attempt = self.pool.forwards[number].attempt
        with self.engine.changing() as state:
            if native is not None and native.state is NativeState.CANCELLED and attempt.stop is None:
                attempt.stop = Stop.CANCEL
                state.jobs[attempt.job].note = f"its job {native.id} was cancelled in pool {self.name}"
            elif attempt.native_id is not None and attempt.stop is None:
                cause = printed or (native and native.reason) or "no cause given"
                reason = f"a job ended before anyq's wrapper ran ({cause}); its nodes must share {self.spool.folder}"
                self._false_starts += 1
                forwarding.set_back(self.pool, reason, time.time())
                if self._false_starts >= MAX_FALSE_STARTS:
                    forwarding.refused(state, self.pool, state.shapes[attempt.shape], reason, time.time())
        await self._withdraw([number])

    def _cancel_soon(self, ids: list[str]) -> None:
        if ids:
            self._to_cancel.update(dict.fromkeys(ids))
            self._cancel_due.set()
            self._survey_due.set()

    async def _cancel(self) -> None:
        """A failure needs no retry here: the next survey finds what is still there."""
        if not self._to_cancel:
            await wait_for(self._cancel_due, None)
        ids = list(self._to_cancel)[:CANCELS_PER_CALL]
        if ids:
            for each in ids:
                del self._to_cancel[each]
            with contextlib.suppress(PoolUnreachable):
                await self.adapter.cancel(ids)
            await asyncio.sleep(CANCEL_EVERY_S)


def tag_prefix(instance: str, pool: str) -> str:
    """Two pools may be the same cluster, and must not take each other's jobs for strays."""
    return f"anyq-{instance}-{pool.encode().hex() if not pool.isalnum() else pool}-"
