"""The configured pools at work: a driver for each batch pool, and an agent for each local one."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from anyq import config as configuration
from anyq.agent.processes import boot_id
from anyq.agent.recipe import Json
from anyq.agent.relay import Stream
from anyq.clouds import registry as clouds
from anyq.config import AgentsConfig, BatchConfig, Config, LocalConfig
from anyq.config.clouds import CloudConfig
from anyq.config.peers import PeerPoolConfig
from anyq.core import inventory, usage
from anyq.core.model import Attempt, public_name
from anyq.core.outbox import Outbox
from anyq.core.terms import SiteTerms
from anyq.errors import AnyqError, InputError
from anyq.policy import charging, terms
from anyq.policy.assessor import Assessor
from anyq.pools import registry
from anyq.pools.runner import LocalRunner
from anyq.server import bundle, logs, sharing
from anyq.server.agents import Agents
from anyq.server.cloud_driver import CloudDriver
from anyq.server.courier import Courier
from anyq.server.door import Caller, Door, join
from anyq.server.driver import Driver
from anyq.server.eligibility import Eligibility
from anyq.server.engine import Engine, log
from anyq.server.herald import Herald
from anyq.server.homes import Homes
from anyq.server.local_agents import LocalAgents
from anyq.server.loops import forever, wait_for
from anyq.server.peers.driver import PeerDriver
from anyq.server.secret_keeper import SecretKeeper
from anyq.server.signin.checks import SignIn
from anyq.server.storage_limit import StorageLimit
from anyq.server.verdicts import Verdicts

SETTLE_S = 5.0
AGENT_RESTART_S = 1.0


class Site:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.assessor, self.terms = Assessor(Config({})), SiteTerms()
        self.config_stamp: tuple[int, int] | None = None
        self.owner = LocalRunner().user
        self.host = os.uname().nodename
        self.bundle = bundle.build(engine.paths.state)
        self.matcher = self.assessor.matcher
        self.agents = Agents(engine, self)
        self.door = Door(engine.paths, self._receive)
        self.homes = Homes(engine)
        self.signin = SignIn(engine.paths)
        self.drivers: dict[str, Driver] = {}
        self.clouds: dict[str, CloudDriver] = {}
        self.herald = Herald(engine, lambda: self.config)
        self.verdicts = Verdicts(self)
        self.secret_keeper = SecretKeeper(engine)
        self.eligibility = Eligibility(engine, lambda: self.config)
        self.storage = StorageLimit(engine, lambda: self.config)
        self.loops: list[asyncio.Task[None]] = []
        self._local_agents = LocalAgents(engine, self.bundle)
        self._agents_changed = asyncio.Event()
        self._looked_for_wants_at = 0.0
        engine.outlets += [self.agents, self]

    @property
    def config(self) -> Config:
        return self.assessor.config

    async def read_config(self) -> tuple[Config, SiteTerms]:
        """Validate the whole file, expressions included, and change nothing."""
        path = self.engine.paths.config
        config = configuration.read(path)
        config.pools = config.pools or configuration.for_systems(await registry.detect(LocalRunner()))
        try:
            sharing.prepare(config, self.engine.paths)
            for pool in [each for each in config.pools.values() if isinstance(each, CloudConfig)]:
                clouds.require_library(pool.kind)
            if written := config.expressions():
                await self.matcher.inspect(written)
            return config, terms.site_terms(config)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    async def start(self) -> None:
        await self.matcher.start()
        self.config_stamp = self._stamp()
        self.assessor.config, self.terms = await self.read_config()
        logs.set_up(self.config)
        self.engine.is_shared = self.config.server.shared
        if self.engine.is_shared:
            Path(self.engine.paths.shared_mark).touch()
        self.signin.configure(self.config.signin)
        self.engine.load()
        self.secret_keeper.hold_jobs_without_secrets()
        self.eligibility.review()
        self.loops.append(forever("secret variables", self.secret_keeper.remove_unused))
        if self.engine.is_shared:
            self.loops.append(forever("users", self.eligibility.follow_accounts))
            self.loops.append(forever("users' storage", self.storage.hold_repeating_jobs))
        self.loops += [forever("local agents", self._keep_agents), forever("matching", self.verdicts.keep_matched)]

    async def stop(self) -> None:
        for loop in self.loops:
            loop.cancel()
        for driver in self.drivers.values():
            driver.stop()
        for cloud in self.clouds.values():
            cloud.stop()
        self.herald.stop()
        self.agents.restart()
        self.door.close()
        self.homes.close()
        await self.matcher.close()
        self.secret_keeper.stop()

    async def reload(self) -> None:
        stamp, (config, site_terms) = self._stamp(), await self.read_config()
        await self.eligibility.look_up_owners()
        sharing.check_reload(self.config.server, config.server)
        old = self.config.pools
        replaced = {name for name in old if name not in config.pools or config.pools[name].kind != old[name].kind}
        if busy := sorted(replaced & {public_name(attempt.pool) for attempt in self.engine.state.attempts.values()}):
            raise AnyqError(f"pool {busy[0]} still has tasks, so it cannot be removed; wait for them or cancel them")
        for pool in [each for each in self.engine.state.clouds if each.name in replaced and each.pilots]:
            raise AnyqError(f"pool {pool.name} still has VMs, so it cannot be removed; release its leases")
        self.signin.configure(config.signin)
        changed = {
            name
            for name in old
            if name in replaced or old[name] != replace(config.pools[name], simulate=old[name].simulate)
        }
        if config.server.listen != self.config.server.listen:
            changed |= self.drivers.keys()
            self.door.close()
        self.assessor.config, self.terms, self.config_stamp = config, site_terms, stamp
        self.agents.hang_up(changed.__contains__)
        with self.engine.changing() as state:
            for pool in [each for each in state.pools.values() if each.public_name in replaced]:
                usage.found_running(state, pool, {}, time.time())
            inventory.configure(state, [pool.terms for pool in state.public_pools() if pool.name not in replaced])
            for name in changed - replaced:
                state.pools[name].is_described = False
                state.nodes.changed_in[state.pools[name].rows] = state.nodes.version
            for ledger in state.counters.ledgers.values():  # A person has seen to it, so pilots get a fresh chance.
                ledger.failures, ledger.paused_until, ledger.is_unreachable = 0, 0, False
            self._apply(changed)
        self.eligibility.review()
        logs.set_up(config)

    def config_has_changed(self) -> bool:
        return self._stamp() != self.config_stamp

    def _stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            status = os.stat(self.engine.paths.config)
            return (status.st_mtime_ns, status.st_size)
        return None

    def restart(self) -> None:
        self.herald.stop()
        self._apply({*self.drivers, *self.clouds})

    def _apply(self, changed: set[str]) -> None:
        for name in changed & self.drivers.keys():
            self.drivers.pop(name).stop()
        for name in changed & self.clouds.keys():
            self.clouds.pop(name).stop()
        for name, pool in self.config.pools.items():
            if isinstance(pool, CloudConfig) and name not in self.clouds:
                self.clouds[name] = CloudDriver(self.engine, name, pool, self.door, self.owner)
            if isinstance(pool, BatchConfig) and name not in self.drivers:
                self.drivers[name] = (PeerDriver if isinstance(pool, PeerPoolConfig) else Driver)(
                    self.engine,
                    name,
                    pool,
                    self.bundle,
                    self.door,
                    self.homes,
                    partial(self._driver_has_news, name),
                    partial(self._group_in, name),
                )
        self.door.listen = self.config.server.listen
        adapters = {name: driver.adapter for name, driver in self.drivers.items()}
        inventory.configure(
            self.engine.state, [terms.pool_terms(self.config, name, adapters.get(name)) for name in self.config.pools]
        )
        inventory.set_policy(self.engine.state, self.terms, time.time())
        self.engine.state.settling_until = time.time() + SETTLE_S
        self._agents_changed.set()

    def _group_in(self, pool: str, account: str) -> str:
        return charging.group_of_account(self.config, account, pool) or ""

    def prepare(self, outbox: Outbox) -> Callable[[], None]:
        actions = [self.drivers[name].prepare(orders) for name, orders in outbox.pools.items() if name in self.drivers]
        if outbox.clouds:
            actions += [self.clouds[name].want_survey for name in outbox.clouds & self.clouds.keys()]
            actions.append(partial(self.herald.hear, list(outbox.jobs.values())))
        now = time.time()
        if self.engine.state.questions or inventory.may_be_unmatched(self.engine.state, now):
            self.verdicts.are_due.set()
        if abs(now - self._looked_for_wants_at) > 0.4:
            self._looked_for_wants_at = now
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

    async def probed(self, user: str) -> None:
        """Give questions about shared folders a moment to be answered."""
        couriers = {self.courier_of(name, user) for name in self.drivers} | {
            each.courier for key, each in self.agents.connections.items() if key[0] in self.config.pools
        }
        await asyncio.gather(*(courier.probed(SETTLE_S) for courier in couriers if courier))

    async def _keep_agents(self) -> None:
        pools = self.config.pools
        local = [name for name, pool in pools.items() if isinstance(pool, LocalConfig)]
        missing = [name for name in local if (name, self.host) not in self.agents.connections]
        self._local_agents.start(missing)
        self.agents.expire()
        self.agents.forget_departed()
        if any(isinstance(pool, AgentsConfig) for pool in pools.values()):
            await self._open_door()
        has_timer = missing or self.agents.departed or any(pool.disconnect_grace for pool in pools.values())
        await wait_for(self._agents_changed, AGENT_RESTART_S if has_timer else None)

    async def _open_door(self) -> None:
        try:
            await self.door.open()
        except AnyqError as error:
            log.error("%s", error)

    def knocked(self) -> None:
        self.engine.in_background(self._open_door())

    async def _receive(self, caller: Caller, stream: Stream) -> None:
        if caller.who == "client":
            await join(stream, await self.door.to_api())
        else:
            await self.agents.serve(caller, stream)

    def agents_changed(self) -> None:
        self._agents_changed.set()

    def sharing_changed(self) -> None:
        self.engine.state.nodes.version += 1
        self.engine.wake()

    def _driver_has_news(self, pool: str, about: str) -> None:
        if about == "folders":
            self.sharing_changed()
        else:  # Its pilots have their nodes' ads.
            self.agents.hang_up(pool.__eq__)

    def courier_of(self, pool: str, user: str) -> Courier | None:
        driver = self.drivers.get(pool)
        return driver.tenancy(user).courier if driver and driver.config.is_away else None

    def courier_for(self, attempt: Attempt) -> Courier | None:
        connection = self.agents.connections.get((attempt.pool, attempt.node or ""))
        return (
            connection.courier
            if connection
            else self.courier_of(public_name(attempt.pool), self.engine.job(attempt.job).owner)
        )

    async def invitation(self, name: str | None) -> Json:
        open_pools = [each for each, pool in self.config.pools.items() if isinstance(pool, AgentsConfig)]
        if name not in open_pools and (name is not None or len(open_pools) != 1):
            hint = (
                f"name one of {', '.join(open_pools)} with --pool" if open_pools else "add one to anyq.toml and reload"
            )
            raise InputError(f'agents join a pool of kind = "agents"; {hint}')
        name = name or open_pools[0]
        credentials = self.door.credentials(f"agent:{name}:{os.urandom(4).hex()}")
        whereabouts: Json = {"addresses": [await self.door.open()], "home": [boot_id(), self.bundle]}
        whereabouts |= {"is_shared": self.engine.is_shared, "owner": self.owner}
        return credentials | whereabouts | {"instance": self.engine.store.instance, "pool": name}

    def login(self, name: str) -> Json:
        if name not in self.drivers or (ssh := self.drivers[name].ssh) is None:
            raise InputError(f"there is no pool {name!r} that is reached by ssh")
        return {"host": self.host, "argv": ssh.login_command()}
