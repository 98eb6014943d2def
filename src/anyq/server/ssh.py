"""One shared connection to a login node, through the system's OpenSSH, so that the user's own settings apply."""

import asyncio
import hashlib
import os
import re
import subprocess
import time

from anyq.pools.adapter import PoolUnreachable
from anyq.pools.runner import LocalRunner

RETRY_LOGIN_S = 1800  # Sites ban hosts that keep failing to log in.
_NEEDS_A_PERSON = re.compile(
    r"Permission denied|Host key verification|Too many authentication|IDENTIFICATION HAS CHANGED"
)
_MASTER = (
    "ControlMaster=auto",
    "ControlPersist=24h",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=3",
    "ConnectTimeout=30",
)


class Ssh:
    def __init__(self, pool: str, host: str, options: list[str], state_folder: str) -> None:
        self.pool, self.host, self.options = pool, host, options
        self.socket_name = hashlib.sha256(ascii((state_folder, host, options)).encode()).hexdigest()[:16]
        self._folder = f"/tmp/anyq-ssh-{os.geteuid()}"  # A socket's path must be short, and not on NFS.
        self._own = ["-o", f"ControlPath={self._folder}/{self.socket_name}"]
        self._control = self._own
        self._runner, self._lock = LocalRunner(timeout_s=90), asyncio.Lock()
        self._refusal: tuple[float, str] | None = None

    def _command(self, *options: str) -> list[str]:
        return ["ssh", *options, *self.options, "--", self.host]

    def user(self) -> str:
        try:
            settings = subprocess.run(self._command("-G"), capture_output=True, text=True, timeout=10).stdout
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return next(iter(re.findall(r"(?m)^user (.*)$", settings)), "")

    def login_command(self, *options: str) -> list[str]:
        """It leaves the shared connection behind, which outlives the server: a restart needs no second factor."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        status = os.lstat(self._folder)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PoolUnreachable(f"{self._folder} must be a folder that only you can enter")
        return [*self._command(*options, *self._own, *(f"-o{each}" for each in _MASTER), "-T"), "true"]

    async def session(self, remote_command: str) -> list[str]:
        """A command that uses the shared connection, and can make none of its own."""
        async with self._lock:
            await self._connect()
        settings = (
            "ControlMaster=no",
            "ProxyCommand=false",
            "BatchMode=yes",
            "ClearAllForwardings=yes",
            "RemoteCommand=none",
        )
        return [*self._command(*self._control, *(f"-o{each}" for each in settings), "-T", "-x"), remote_command]

    async def _connect(self) -> None:
        for control in (self._own, []):  # The user may have a shared connection of their own.
            if (await self._runner.run(self._command(*control, "-O", "check"))).status == 0:
                self._control, self._refusal = control, None
                return
        if self._refusal is None or time.monotonic() > self._refusal[0] + RETRY_LOGIN_S:
            done = await self._runner.run(self.login_command("-oBatchMode=yes"))
            if done.status == 0:
                self._control, self._refusal = self._own, None
                return
            words = done.stderr.strip().splitlines() or [f"status {done.status}"]
            if not _NEEDS_A_PERSON.search(done.stderr):
                raise PoolUnreachable(f"ssh {self.host}: {words[-1]}")
            self._refusal = (time.monotonic(), words[-1])
        raise NeedsLogin(f"ssh needs you: run `anyq login {self.pool}` ({self._refusal[1]})")


class NeedsLogin(PoolUnreachable):
    """Only a person can open the connection again."""
