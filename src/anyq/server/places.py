"""Where a pool's commands run and its files lie: in this process's own reach, or at the far end of channels."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from anyq.agent.parcel import SenderFailed
from anyq.agent.spool import Spool
from anyq.config import BatchConfig
from anyq.pools.adapter import PoolUnreachable
from anyq.pools.runner import Completed, LocalRunner, Runner, command_name
from anyq.server import doubt
from anyq.server.channel import Channel, DepotError
from anyq.server.ssh import Ssh
from anyq.server.thread_pool import ThreadPool
from anyq.server.threads import in_own_thread

Result = TypeVar("Result")

MAX_CHANNELS = 4  # With the relay's, two pools stay within the 10 sessions that sshd allows a connection.
DEPUTY_IDLE_S = 120
_FOR_DEPUTIES = re.compile(
    r"SLURM_(CONF|CONF_SERVER|SACK_SOCKET)|CONDOR_CONFIG|SGE_(ROOT|CELL|CLUSTER_NAME|QMASTER_PORT|EXECD_PORT)"
    r"|PBS_(DEFAULT|SERVER|CONF_FILE)|LSF_(ENVDIR|SERVERDIR|LIBDIR|BINDIR)|PATH|LD_LIBRARY_PATH|LANG|TZ"
)


class Here:
    def __init__(self, folder: str, bundle: str, runner: Runner | None = None) -> None:
        self.folder, self.python, self.bundle, self.runner = folder, sys.executable, bundle, runner or LocalRunner()
        self._spool, self._thread = Spool(folder), ThreadPool(1, "spool")

    async def call(self, method: str, *arguments: Any) -> Any:
        """In a thread of this pool's own, since its file system may hang."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, getattr(self._spool, method), *arguments)

    def close(self) -> None:
        self._thread.shutdown(wait=False)


class Afar:
    """Its calls raise PoolUnreachable when the way there fails, and DepotError when the call does."""

    def __init__(
        self, connect: Callable[[], Awaitable[Channel]], timeout_s: float, user: str = "", folder: str = ""
    ) -> None:
        self.connect, self.timeout_s, self.user = connect, timeout_s, user
        self.folder, self.python, self.bundle = folder, "", ""
        self.runner: Runner = self
        self._idle: list[Channel] = []
        self._busy: set[Channel] = set()
        self._turns = asyncio.Semaphore(MAX_CHANNELS)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self.converse(lambda channel: channel.call(method, *arguments))

    async def run(self, argv: Sequence[str], *, stdin: str = "", timeout_s: float | None = None) -> Completed:
        limit_s = timeout_s or self.timeout_s
        try:
            done = await self.converse(lambda channel: channel.call("run", list(argv), stdin, limit_s), limit_s + 15)
        except DepotError as error:
            raise PoolUnreachable(f"cannot run {error}; does the pool need `setup` lines?") from error
        if done is None:
            raise PoolUnreachable(f"{command_name(argv)} did not answer within {limit_s:g} s")
        return Completed(*done)

    async def converse(self, talk: Callable[[Channel], Result], silence_s: float | None = None) -> Result:
        async with self.borrowed(silence_s) as channel:
            return await in_own_thread(talk, channel)

    @contextlib.asynccontextmanager
    async def borrowed(self, silence_s: float | None = None) -> AsyncIterator[Channel]:
        async with self._turns, self.opened(silence_s) as channel:
            yield channel

    @contextlib.asynccontextmanager
    async def opened(self, silence_s: float | None = None) -> AsyncIterator[Channel]:
        """A channel that does not count towards MAX_CHANNELS."""
        channel = self._idle.pop() if self._idle else await self.new_channel()
        is_good = False
        self._busy.add(channel)
        try:
            channel.socket.settimeout(silence_s or self.timeout_s)
            yield channel
            is_good = True
        except (DepotError, SenderFailed):
            is_good = True
            raise
        except OSError as error:
            self._close_idle()
            raise PoolUnreachable(f"the connection failed: {error}") from error
        finally:
            self._busy.discard(channel)
            if is_good and len(self._idle) < MAX_CHANNELS:
                self._idle.append(channel)
            else:
                channel.close()
            self._used()

    def _used(self) -> None:
        """Its channels stay open."""

    async def new_channel(self) -> Channel:
        try:
            channel = await self.connect()
            facts = await in_own_thread(channel.call, "facts")
        except OSError as error:
            raise PoolUnreachable(f"the connection failed: {error}") from error
        self.folder, self.python, self.bundle = facts["folder"], facts["python"], facts["bundle"]
        return channel

    def close(self) -> None:
        self._idle += self._busy
        self._close_idle()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


class Deputy(Afar):
    """A place that is reached as another user. Its processes end when they have been idle for a while."""

    _retirement: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def opened(self, silence_s: float | None = None) -> AsyncIterator[Channel]:
        try:
            async with super().opened(silence_s) as channel:
                yield channel
        except (KeyError, TypeError, RecursionError) as error:
            raise PoolUnreachable(f"the deputy of {self.user} talks nonsense") from error

    async def call(self, method: str, *arguments: Any) -> Any:
        return doubt.storable(await super().call(method, *arguments))

    async def run(self, argv: Sequence[str], *, stdin: str = "", timeout_s: float | None = None) -> Completed:
        return Completed(*doubt.storable(list(await super().run(argv, stdin=stdin, timeout_s=timeout_s))))

    def _used(self) -> None:
        if self._retirement:
            self._retirement.cancel()
        self._retirement = asyncio.get_running_loop().call_later(DEPUTY_IDLE_S, self._close_idle)


def of_deputy(
    user: str,
    folder: str,
    timeout_s: float,
    program: str | None = None,
    ssh: Ssh | None = None,
    ours: Runner | None = None,
) -> Deputy:
    """It gets those variables of `ours` by which a batch system's commands find their system."""
    program = program or ("anyq-deputy" if ssh else os.path.join(sysconfig.get_path("scripts"), "anyq-deputy"))
    sudo = ["sudo", "--non-interactive", f"--user={user}", "--", program]

    async def connect() -> Channel:
        listing = (await ours.run(["env", "-0"])).stdout if ours else ""
        variables = (entry.partition("=") for entry in listing.split("\0"))
        wishes = {
            "folder": folder,
            "environment": {name: text for name, _, text in variables if _FOR_DEPUTIES.fullmatch(name)},
        }
        argv = await ssh.session(f"exec {shlex.join(sudo)}") if ssh else sudo
        return await in_own_thread(Channel.through, argv, json.dumps(wishes) + "\n", b"", timeout_s, f"act as {user}")

    return Deputy(connect, timeout_s, user, folder)


def of_pool(config: BatchConfig, ssh: Ssh | None, local_folder: str, remote_folder: str, bundle: str) -> Here | Afar:
    """Set-up lines need a shell to live in, even on this host."""
    runner = LocalRunner(timeout_s=config.command_timeout)
    if ssh is None and not config.setup_lines:
        return Here(local_folder, bundle, runner)
    python, folder = (
        (config.python or "python3", remote_folder) if ssh else (config.python or sys.executable, local_folder)
    )

    async def connect() -> Channel:
        shell = await ssh.session("exec /bin/bash -l -s") if ssh else ["/bin/bash", "-l", "-s"]
        return await in_own_thread(
            Channel.through_shell, shell, config.setup_lines, python, folder, bundle, config.command_timeout
        )

    return Afar(connect, config.command_timeout, ssh.user() if ssh else runner.user)
