"""Runs one batch pool, and keeps the core's picture of it true.

Its loops share nothing with another pool's, so one that hangs delays only itself.
"""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from anyq.config import BatchConfig
from anyq.core import fit, forwarding, pilots, reconcile, usage
from anyq.core.forward_states import Stage
from anyq.core.model import Attempt
from anyq.core.native import NativeJob
from anyq.core.outbox import PoolOrders
from anyq.core.state import Forward, Pool
from anyq.nodes import Amounts
from anyq.pools import registry
from anyq.pools.adapter import Adapter, PoolUnreachable
from anyq.server import places
from anyq.server.courier import Courier
from anyq.server.door import Door
from anyq.server.engine import Engine, log
from anyq.server.handover import Handover, tag_prefix
from anyq.server.homes import Homes
from anyq.server.loops import forever, wait_for
from anyq.server.ssh import NeedsLogin, Ssh
from anyq.server.submitter import Counter
from anyq.server.tenancy import Tenancy

PATIENCE_S = 3
DESCRIBE_EVERY_S = 600
IDLE_SURVEY_EVERY_S = 600
DIRECT_SURVEY_EVERY_S = 60  # While it has none of our jobs, but may have our groups' own.


class Driver:
    handover_kind, courier_kind = Handover, Courier

    def __init__(
        self,
        engine: Engine,
        name: str,
        config: BatchConfig,
        bundle: str,
        door: Door,
        homes: Homes,
        on_news: Callable[[str], None],
        group_of: Callable[[str], str],
    ) -> None:
        """`on_news` is told when the pool's nodes, or the folders that it shares, turn out otherwise."""
        self.engine, self.name, self.config, self.on_news, self.group_of = engine, name, config, on_news, group_of
        self.homes, instance = homes, engine.store.instance
        self.ssh = Ssh(name, config.ssh, config.ssh_options, engine.paths.state) if config.ssh else None
        self._folder = f"{config.folder}/{instance}/{name}"
        self.place = self._own_place(bundle)
        self.adapter = self._adapter()
        self.handover = self.handover_kind(engine, name, config, self.adapter, self.place)
        self.tenancies: dict[str, Tenancy] = {}
        self.described_at = float("-inf")
        self.is_idle = False  # No survey is due unless somebody wants one.
        self.surveyed, self._survey_due = asyncio.Event(), asyncio.Event()
        self._counter = Counter(door, config.submits_per_second, self.want_survey)
        self._errands: dict[Tenancy, asyncio.Task[None]] = {}
        if name in engine.state.pools:  # Its settings have changed, so what was wrong may be right now.
            self.pool.problem, self.pool.paused_until, self.pool.paused_users = None, 0, {}
        self._loop = forever(f"pool {name}", self._survey)
        if not engine.is_shared:
            self.tenancy("")

    def _own_place(self, bundle: str) -> places.Here | places.Afar:
        local_folder = f"{self.engine.paths.state}/pools/{self.name}/{self.engine.store.instance}"
        return places.of_pool(self.config, self.ssh, local_folder, self._folder, bundle)

    def _place_of(self, user: str) -> places.Afar:
        """With a connection of their own, since sshd allows one only ten sessions."""
        config, folder = self.config, f"{self.engine.paths.state}/{user}"
        ssh = Ssh(self.name, config.ssh, config.ssh_options, folder) if config.ssh else None
        return places.of_deputy(user, self._folder, config.command_timeout, config.deputy, ssh, self.place.runner)

    def _adapter(self) -> Adapter:
        config, prefix = self.config, tag_prefix(self.engine.store.instance, self.name)
        spelling = registry.Spelling(config.resource_names, config.memory_unit)
        return registry.make_adapter(config.kind, self.place.runner, prefix, self.engine.is_shared, spelling)

    @property
    def pool(self) -> Pool:
        return self.engine.state.pools[self.name]

    def tenancy(self, user: str) -> Tenancy:
        user, config = user * self.engine.is_shared, self.config
        if user not in self.tenancies:
            place, courier = self._place_of(user) if self.engine.is_shared else self.place, None
            if config.is_away and isinstance(place, places.Afar):
                on_news, home = partial(self.on_news, "folders"), self.homes.of(user)
                courier = self.courier_kind(self.engine, place, home, not config.shares_software, on_news)
            handover = self.handover_kind(self.engine, self.name, config, self.adapter, place)
            self.tenancies[user] = Tenancy(self._counter, handover, user, courier)
        return self.tenancies[user]

    def _tenancy_of(self, attempt: Attempt) -> Tenancy:
        return self.tenancy(self.engine.shape(attempt.shape).demand.runs_as)

    def stop(self) -> None:
        for task in (self._loop, *self._errands.values()):
            task.cancel()
        for tenancy in self.tenancies.values():
            tenancy.stop()
        self.place.close()

    def prepare(self, orders: PoolOrders) -> Callable[[], None]:
        own = defaultdict(
            PoolOrders, {each: PoolOrders(sweep=True) for each in self.tenancies.values() if orders.sweep}
        )
        for entry in orders.submit:
            own[self._tenancy_of(entry[0])].submit.append(entry)
        for entry in orders.update:
            own[self._tenancy_of(entry[0])].update.append(entry)
        for attempt in orders.stop:
            own[self._tenancy_of(attempt)].stop.append(attempt)
        for removal in orders.remove:
            own[self._tenancy_of(removal.attempt)].remove.append(removal)
        actions = [tenancy.prepare(each) for tenancy, each in own.items()]

        def carry_out() -> None:
            for action in actions:
                action()
            self._survey_due.set()

        return carry_out

    async def withdraw_pilots(self) -> None:
        """Before the server stops: pilots that have no task would wait for nobody."""
        with self.engine.changing() as state:
            self.pool.paused_until, self.pool.pause_reason = math.inf, "the server is stopping"
            idle = pilots.withdraw_idle(state, self.pool)
        for tenancy in {self._tenancy_of(attempt) for attempt in idle}:
            with contextlib.suppress(PoolUnreachable, OSError):
                await tenancy.submitter.settled()
                await tenancy.withdraw()
                await self.engine.durable()
                await tenancy.canceller.cancel_due()

    def want_survey(self) -> None:
        """One comes at once, unless the last was within the interval."""
        self._survey_due.set()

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
        has_jobs = self.pool.forwards or any(tenancy.canceller.unwanted for tenancy in self.tenancies.values())
        if not has_jobs and not self.pool.needs_a_person and not self.is_wanted():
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
        for forward in self.pool.forwards.values():  # After a restart, this makes their tenancies.
            self._tenancy_of(forward.attempt)
        description = None
        if time.monotonic() - self.described_at > DESCRIBE_EVERY_S:
            description = await self.adapter.describe()
        before = reconcile.stages_before_survey(self.pool)
        known = {forward.attempt.native_id for forward in self.pool.forwards.values() if forward.attempt.native_id}
        known.update(*(tenancy.canceller.unwanted for tenancy in self.tenancies.values()))
        listing = await self.adapter.survey(known)
        free = await self.adapter.free()
        direct: dict[tuple[str, str], list[Amounts]] = {}
        if accounts := set(self.pool.terms.accounts.values()):
            for job in await self.adapter.direct_jobs(accounts, known):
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
        await self._reconcile(before, known, listing)
        for tenancy in self.tenancies.values():  # A job that was turned away may have left its log.
            if not tenancy.forwards() or description is not None:
                tenancy.sweep_soon()

    async def _reconcile(self, before: dict[int, Stage], known: set[str], listing: list[NativeJob]) -> None:
        """Anybody can put our tag on a job, so one counts only if its user is the attempt's owner."""
        own: dict[Tenancy, list[NativeJob]] = {each: [] for each in self.tenancies.values()}
        for job in listing:
            if tenancy := self.tenancies.get(job.user if self.engine.is_shared else ""):
                own[tenancy].append(job)
        tenancies = await self._each({tenancy: tenancy.read_spool for tenancy in own})
        natives: dict[int, NativeJob] = {}
        unlisted: dict[Tenancy, dict[int, Forward]] = {}
        for tenancy in tenancies:
            forwards = tenancy.forwards()
            found = reconcile.identify(forwards, own[tenancy], tenancy.marks)
            taken = {native.id for native in found.values()}
            tenancy.canceller.review(known, [job for job in own[tenancy] if job.id not in taken], tenancy.marks)
            natives |= found
            unlisted[tenancy] = {
                number: forward
                for number, forward in forwards.items()
                if number in before and number not in found and forward.stage is not Stage.CONCLUDED
            }
        natives |= await self._history(unlisted)
        if heard := {number: before[number] for each in tenancies for number in each.forwards() if number in before}:
            with self.engine.changing() as state:
                reconcile.listed(state, self.pool, heard, natives, time.time())
        for tenancy in tenancies:
            tenancy.wake()

    async def _history(self, unlisted: dict[Tenancy, dict[int, Forward]]) -> dict[int, NativeJob]:
        """By attempt, how the pool says that these ended. Nothing, if it cannot be asked."""
        ids = {forward.attempt.native_id or "" for forwards in unlisted.values() for forward in forwards.values()}
        ids.discard("")
        ended: list[NativeJob] = []
        with contextlib.suppress(PoolUnreachable):
            ended = await self.adapter.history(ids) if ids else []
        found: dict[int, NativeJob] = {}
        for tenancy, forwards in unlisted.items():
            own = [job for job in ended if not self.engine.is_shared or job.user in ("", tenancy.user)]
            found |= reconcile.identify(forwards, own, tenancy.marks)
        return found

    async def _each(self, errands: Mapping[Tenancy, Callable[[], Coroutine[Any, Any, None]]]) -> list[Tenancy]:
        """Return those that got done. Users can stop their deputies, so none of those is awaited for long."""
        if not self.engine.is_shared:
            for errand in errands.values():
                await errand()
            return list(errands)
        begun = {each: asyncio.create_task(errand()) for each, errand in errands.items() if each not in self._errands}
        self._errands |= begun
        for tenancy, task in begun.items():
            task.add_done_callback(partial(self._errand_over, tenancy))
        done = (await asyncio.wait(begun.values(), timeout=PATIENCE_S))[0] if begun else set()
        return [each for each, task in begun.items() if task in done and not task.cancelled() and not task.exception()]

    def _errand_over(self, tenancy: Tenancy, task: asyncio.Task[None]) -> None:
        del self._errands[tenancy]
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, PoolUnreachable):
            log.error("pool %s, as %s: %r", self.name, tenancy.user, error)
