"""The server as a batch job that renews itself, for hosts that end lingering processes.

Halfway through its time it submits its successor, which takes over when it starts. A server that finds no such job in
the pool submits one too, so a broken chain mends with the next command.
"""

import asyncio
import contextlib
import json
import os
import sys
import time
from pathlib import Path

from anyq import secret_variables
from anyq.agent.recipe import Json
from anyq.config import BatchConfig
from anyq.core.model import Demand
from anyq.core.native import UNENDED, NativeState
from anyq.errors import AnyqError, InputError
from anyq.formats.environment import captured
from anyq.pools import registry
from anyq.pools.adapter import Adapter, JobRefused, NativeRequest, PoolFull, PoolUnreachable
from anyq.server.desk import Desk
from anyq.server.engine import log
from anyq.server.handover import tag_prefix
from anyq.server.loops import wait_for

CHECK_EVERY_S = 300
MEMORY_MIB = 1024
MY_TAG = "ANYQ_RESIDENT"  # In the environment of a server that is such a job: its tag.


def _secrets_path(residence: str) -> Path:
    return Path(residence).with_name("credentials") / ".server.json"


def secrets_of(residence: str) -> dict[str, str]:
    """The secret variables of the wish at this path."""
    path = _secrets_path(residence)
    return json.loads(path.read_text()) if path.exists() else {}


class Residence:
    def __init__(self, desk: Desk) -> None:
        self.desk, self.site, self.paths = desk, desk.site, desk.engine.paths
        self.tag = os.environ.get(MY_TAG)
        self._started_at = time.monotonic()
        self._lock = asyncio.Lock()
        if os.path.exists(self.paths.residence) and not _secrets_path(self.paths.residence).exists():
            with contextlib.suppress(OSError, ValueError):  # An earlier release kept them in the wish itself.
                self._save(json.loads(Path(self.paths.residence).read_text()))

    async def move_in(self, pool: str, time_s: int) -> str:
        config = self.site.config.pools.get(pool)
        if self.desk.engine.is_shared:
            raise InputError("a shared server stays on its host")
        if not isinstance(config, BatchConfig) or config.is_away:
            raise InputError(f"{pool} is not a batch pool of this host")
        await self._cancel_successors()
        self._save({"pool": pool, "time_s": time_s, "id": os.urandom(4).hex(), "environment": captured(os.environ)})
        try:
            return await self._renew()
        except (JobRefused, PoolFull, PoolUnreachable) as error:
            self._forget()
            raise AnyqError(f"pool {pool} does not take the server's job: {error}") from error

    async def move_out(self) -> None:
        await self._cancel_successors()
        self._forget()

    def _save(self, wish: Json) -> None:
        """The next server may need the secrets, as for a cloud's login. They lie with the carried credentials."""
        plain, secrets = secret_variables.split(wish["environment"])
        path = _secrets_path(self.paths.residence)
        path.parent.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
        path.write_text(json.dumps(secrets))
        Path(self.paths.residence).write_text(json.dumps(wish | {"environment": plain}))

    def _forget(self) -> None:
        Path(self.paths.residence).unlink(missing_ok=True)
        _secrets_path(self.paths.residence).unlink(missing_ok=True)

    async def _cancel_successors(self) -> None:
        """One that we fail to cancel finds that the file no longer names it, and exits."""
        with contextlib.suppress(FileNotFoundError, PoolUnreachable, KeyError):
            adapter = self._adapter(json.loads(Path(self.paths.residence).read_text())["pool"])
            await adapter.cancel([job.id for job in await adapter.survey() if job.state is NativeState.PENDING])

    async def keep(self) -> None:
        wait_s: float = CHECK_EVERY_S
        if self.tag and not os.path.exists(self.paths.residence):  # It was stopped while this job was taking over.
            self.desk.engine.stopping.set()
        with contextlib.suppress(FileNotFoundError):
            time_s = json.loads(Path(self.paths.residence).read_text())["time_s"]
            early_s = self._started_at + time_s / 2 - time.monotonic() if self.tag else 0
            wait_s = min(early_s, 2) if early_s > 0 else min(wait_s, time_s / 4)
            if early_s <= 0:
                try:
                    await self._renew()
                except (JobRefused, PoolFull, KeyError) as error:
                    log.warning("cannot submit the server's next job: %r", error)
        await wait_for(asyncio.Event(), wait_s)

    def _prefix(self) -> str:
        return tag_prefix(self.desk.engine.store.instance + "s", "server")

    def _adapter(self, pool: str) -> Adapter:
        driver = self.site.drivers[pool]
        return registry.make_adapter(driver.config.kind, driver.place.runner, self._prefix())

    async def _renew(self) -> str:
        async with self._lock:
            wish = json.loads(Path(self.paths.residence).read_text())
            pool, adapter = wish["pool"], self._adapter(wish["pool"])
            prefix = f"{self._prefix()}{wish['id']}-"
            for job in await adapter.survey():
                if job.tag.startswith(prefix) and job.tag != self.tag and job.state in UNENDED[:2]:
                    return job.id
            await self.site.settled()
            await adapter.describe()
            request = {"cpus": 1, "memory_mib": MEMORY_MIB, "time_s": wish["time_s"]}
            demand = Demand(owner=self.site.owner, pools=[pool], request=request)  # type: ignore[arg-type]
            shape, handover = await self.desk.shape(demand), self.site.drivers[pool].handover
            nodes = handover.nodes_of(self.site.verdicts.rows_for(shape, pool))
            if not nodes:
                raise JobRefused("no node allows a job of that length")
            tag = f"{prefix}{os.urandom(4).hex()}"
            native = NativeRequest(
                tag=tag,
                name="anyq-server",
                argv=[sys.executable, "-P", "-m", "anyq.cli.resident", self.paths.residence, wish["id"], tag],
                folder=self.paths.state,
                log=self.paths.log,
                request=demand.request,
                nodes=nodes,
                account=handover.config.account,
                extra=handover.config.options,
            )
            return await adapter.submit(native)
