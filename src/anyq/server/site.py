"""The configured pools at work: a driver for each batch pool, an agent for each local one, and their verdicts."""

import asyncio
import contextlib
import os
import pwd
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from anyq import config as configuration
from anyq.config import BatchConfig, Config, LocalConfig, PoolConfig
from anyq.core import fit, inventory
from anyq.core.capacity import Node
from anyq.core.model import PoolTerms
from anyq.core.state import Outbox, Shape, Verdict
from anyq.errors import AnyqError, InputError
from anyq.matching import ads
from anyq.matching.columns import NodeGroup
from anyq.matching.matcher import ExpressionTooCostly, Matcher
from anyq.matching.messages import Clause
from anyq.nodes import Ad, NodeClass
from anyq.pools import registry
from anyq.pools.adapter import JobRefused
from anyq.pools.runner import LocalRunner
from anyq.server import bundle
from anyq.server.agents import Agents
from anyq.server.driver import Driver, tag_prefix
from anyq.server.engine import Engine, forever, log, wait_for

SETTLE_S = 5.0
VOLATILE_VERDICT_S = 5.0
AGENT_RESTART_S = 1.0


class Site:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.config = Config({})
        self.config_stamp: tuple[int, int] | None = None
        self.owner = _user_name()
        self.host = os.uname().nodename
        self.bundle = bundle.build(engine.paths.state)
        self.matcher = Matcher(self._group_nodes)
        self.agents = Agents(engine, lambda name: self.config.pools.get(name))
        self.drivers: dict[str, Driver] = {}
        self._local_agents: dict[str, subprocess.Popen[bytes]] = {}
        self._agents_changed, self._matching_due = asyncio.Event(), asyncio.Event()
        self.agents.on_change = self._agents_changed.set
        self._loops: list[asyncio.Task[None]] = []
        engine.outlets += [self.agents, self]

    async def read_config(self) -> Config:
        """Validate the whole file, expressions included, and change nothing."""
        path = self.engine.paths.config
        config = configuration.read(path)
        if not config.pools:
            return configuration.for_systems(await registry.detect(LocalRunner()))
        written = {
            f"pools.{name}.{key}": text
            for name, pool in config.pools.items()
            for key, text in pool.expressions().items()
        }
        try:
            if written:
                await self.matcher.inspect(written)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        return config

    async def start(self) -> None:
        await self.matcher.start()
        self.config_stamp = self._stamp()
        self.config = await self.read_config()
        self.engine.load()
        self._loops = [forever("local agents", self._keep_agents), forever("matching", self._keep_matched)]

    async def stop(self) -> None:
        for loop in self._loops:
            loop.cancel()
        for driver in self.drivers.values():
            driver.stop()
        self.agents.restart()
        await self.matcher.close()

    async def reload(self) -> None:
        stamp, config = self._stamp(), await self.read_config()
        old = self.config.pools
        replaced = {name for name in old if name not in config.pools or config.pools[name].kind != old[name].kind}
        if busy := sorted(replaced & {attempt.pool for attempt in self.engine.state.attempts.values()}):
            raise AnyqError(f"pool {busy[0]} still has tasks, so it cannot be removed; wait for them or cancel them")
        changed = {name for name in old if old[name] != config.pools.get(name)}
        self.config, self.config_stamp = config, stamp
        self.agents.hang_up(changed.__contains__)
        with self.engine.changing() as state:
            inventory.configure(state, [pool.terms for name, pool in state.pools.items() if name not in replaced])
            for name in changed - replaced:
                state.pools[name].is_described = False
                state.nodes.changed_in[state.pools[name].rows] = state.nodes.version
            self._apply(changed)

    def config_has_changed(self) -> bool:
        return self._stamp() != self.config_stamp

    def _stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(self.engine.paths.config)
            return (status.st_mtime_ns, status.st_size)
        return None

    def restart(self) -> None:
        self._apply(set(self.drivers))

    def _apply(self, changed: set[str]) -> None:
        for name in changed & self.drivers.keys():
            self.drivers.pop(name).stop()
        for name, pool in self.config.pools.items():
            if isinstance(pool, BatchConfig) and name not in self.drivers:
                runner = LocalRunner(timeout_s=pool.command_timeout)
                adapter = registry.make_adapter(pool.kind, runner, tag_prefix(self.engine.store.instance, name))
                self.drivers[name] = Driver(self.engine, name, pool, adapter, self.bundle)
                self.drivers[name].start()
        inventory.configure(self.engine.state, [self._terms(name, pool) for name, pool in self.config.pools.items()])
        self.engine.state.settling_until = time.time() + SETTLE_S
        self._agents_changed.set()

    def _terms(self, name: str, pool: PoolConfig) -> PoolTerms:
        terms = PoolTerms(name=name, kind=pool.kind, software=tuple(pool.software))
        if not isinstance(pool, BatchConfig):
            return terms
        return replace(
            terms,
            forwards=True,
            spans_nodes=self.drivers[name].adapter.spans_nodes,
            has_queues=pool.kind == "slurm",
            max_jobs=pool.max_jobs,
            backlog=pool.backlog,
        )

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        actions = [self.drivers[name].prepare(orders) for name, orders in outbox.pools.items() if name in self.drivers]
        if inventory.unmatched(self.engine.state, time.time()):
            self._matching_due.set()
        for driver in self.drivers.values():
            if driver.is_idle and driver.is_wanted():
                driver.want_survey()

        def carry_out() -> None:
            for action in actions:
                action()

        return carry_out

    async def settled(self) -> None:
        """Give pools that have only just been configured a moment to answer."""
        while inventory.is_settling(self.engine.state, time.time()):
            await asyncio.sleep(0.02)

    async def refresh(self) -> None:
        """Bring idle pools' figures up to date, without waiting long for one that hangs."""
        await self.settled()
        idle = [driver for driver in self.drivers.values() if driver.is_idle]
        for driver in idle:
            driver.want_survey()
        await asyncio.gather(*(wait_for(driver.surveyed, 3) for driver in idle))

    async def assess(self, shape: Shape, explain: bool = False) -> list[Clause]:
        """Give the shape its verdict, and return the clauses that rule nodes out if asked to."""
        state = self.engine.state
        answer, version = await self.matcher.match(state.nodes, ads.job_ad(shape.demand), explain)
        if state is not self.engine.state:
            return []
        rank, node_rank = (np.frombuffer(each) if each else None for each in (answer.rank, answer.node_rank))
        verdict = Verdict(
            table=state.nodes,
            version=version,
            matches=np.frombuffer(answer.matches, np.bool_),
            rank=rank,
            node_rank=node_rank,
            expires_at=time.time() + VOLATILE_VERDICT_S if answer.is_volatile else None,
        )
        inventory.matched(shape, verdict)
        for name in self.drivers:
            try:
                self.native_script(shape, name, "job")
            except JobRefused as error:
                verdict.refusals[name] = str(error)
        fit.reconsider(shape)
        return answer.clauses

    def native_script(self, shape: Shape, pool: str, name: str) -> str | None:
        state, driver = self.engine.state, self.drivers.get(pool)
        rows = state.pools[pool].rows[fit.fitting(state, shape)[state.pools[pool].rows]]
        if driver is None or not len(rows):
            return None
        return driver.adapter.script(driver.native_request(0, name, shape.demand, driver.nodes_of(rows.tolist())))

    async def _keep_matched(self) -> None:
        await wait_for(self._matching_due, None)
        for shape in inventory.unmatched(self.engine.state, time.time()):
            try:
                await self.assess(shape)
            except ExpressionTooCostly as error:
                with self.engine.changing() as state:
                    inventory.unmatchable(state, shape, str(error), time.time())
            self.engine.wake()

    def class_ad(self, name: str, kind: NodeClass) -> Ad:
        pool = self.config.pools[name]
        return ads.class_ad(kind, name, pool.kind, pool.site_ad(), pool.requirements)

    def _group_nodes(self, nodes: list[Node]) -> list[NodeGroup]:
        groups: dict[int, NodeGroup] = {}
        site_ads = {name: pool.site_ad() for name, pool in self.config.pools.items()}
        for node in nodes:
            pool, site = self.config.pools[node.pool], site_ads[node.pool]
            if id(node.kind) not in groups:
                groups[id(node.kind)] = NodeGroup(self.class_ad(node.pool, node.kind), {})
            groups[id(node.kind)].rows[node.row] = ads.node_differences(node.kind, node.name, site, pool.requirements)
        return list(groups.values())

    async def _keep_agents(self) -> None:
        """Start an agent for each local pool that has none. It gives way if an earlier one is still alive."""
        missing = [
            name
            for name, pool in self.config.pools.items()
            if isinstance(pool, LocalConfig) and (name, self.host) not in self.agents.connections
        ]
        for name in missing:
            earlier = self._local_agents.get(name)
            if earlier is None or earlier.poll() is not None:
                if earlier is not None and earlier.returncode > 0:
                    self.engine.state.pools[name].problem = f"its agent does not start; see {self.engine.paths.log}"
                self._local_agents[name] = self._start_agent(name)
        await wait_for(self._agents_changed, AGENT_RESTART_S if missing else None)

    def _start_agent(self, pool: str) -> subprocess.Popen[bytes]:
        log.info("starting the agent of pool %s", pool)
        state, instance = self.engine.paths.state, self.engine.store.instance
        arguments = [f"{state}/agents.sock", f"{state}/agents/{instance}/{self.host}/{pool}", instance, pool, self.host]
        command = [sys.executable, "-I", "-S", self.bundle, "agent", *arguments]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd="/", start_new_session=True)


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # As in a container that was given a bare user id.
        return str(os.geteuid())
