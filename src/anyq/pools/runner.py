"""Running a batch system's client commands."""

import asyncio
import contextlib
import os
import pwd
import re
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import IO, Any, NamedTuple, Protocol

from anyq.agent.imitations import without_imitations
from anyq.agent.shortage import NO_PROCESSES
from anyq.pools.adapter import GPU_VARIABLES, PoolUnreachable

# What the clients need to find their system and to be let in.
_SITE_VARIABLES = re.compile(r"SLURM_(CONF|CONF_SERVER|SACK_SOCKET)|CONDOR_CONFIG|PATH|LD_LIBRARY_PATH|LANG|TZ")
_SCRUBBED = re.compile(
    r"(SBATCH|SQUEUE|SINFO|SACCT|SACCTMGR|SCANCEL|SCONTROL|SRUN|SALLOC|SLURMD|SLURM(?!_JWT$))_.*"
    r"|_CONDOR_(ANCESTOR_.*|Assigned.*|JOB_(AD|IWD|PIDS)|MACHINE_AD|CHIRP_CONFIG|SCRATCH_DIR|SLOT|SLOT_NAME)|"
    + "|".join(GPU_VARIABLES)
)


class CommandMissing(PoolUnreachable):
    """The command is not installed, or this account may not run it."""


class Completed(NamedTuple):
    status: int
    stdout: str
    stderr: str


class Runner(Protocol):
    @property
    def user(self) -> str:
        """The name of the account that commands run as."""

    async def run(self, argv: Sequence[str], *, stdin: str = "", timeout_s: float | None = None) -> Completed:
        """Raises PoolUnreachable if the command cannot be started or does not end in time."""


class LocalRunner:
    """Runs commands on this host. Only root can act for an account other than its own."""

    def __init__(self, env: Mapping[str, str] | None = None, account: str | None = None, timeout_s: float = 60) -> None:
        self._timeout_s = timeout_s
        self._own_name = _own_name()
        self.user = account or self._own_name
        if env is None:
            # Slurm copies the environment into jobs, and this process's secrets are not another account's.
            is_own = self.user == self._own_name
            env = {name: value for name, value in os.environ.items() if is_own or _SITE_VARIABLES.fullmatch(name)}
        env = without_imitations(env)
        self._env = {k: v for k, v in env.items() if _SITE_VARIABLES.fullmatch(k) or not _SCRUBBED.fullmatch(k)}

    async def run(self, argv: Sequence[str], *, stdin: str = "", timeout_s: float | None = None) -> Completed:
        limit_s = self._timeout_s if timeout_s is None else timeout_s
        # Files, unlike pipes, need no pumping, and a daemon that inherits one cannot make us wait.
        with _memory_file(stdin) as source, _memory_file() as stdout, _memory_file() as stderr:
            process = self._start(argv, stdin=source, stdout=stdout, stderr=stderr)
            try:
                async with asyncio.timeout(limit_s):
                    status = await _exit_status(process)
            except TimeoutError:
                raise PoolUnreachable(f"{command_name(argv)} did not answer within {limit_s:g} s") from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
            return Completed(status, _text(stdout), _text(stderr))

    def _start(self, argv: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
        options = {"env": self._env, **self._identity(), **streams}
        try:
            # Not asyncio's subprocesses: uvloop's cannot change account.
            return subprocess.Popen(argv, cwd="/", start_new_session=True, **options)
        except (FileNotFoundError, PermissionError) as error:
            raise CommandMissing(f"cannot run {argv[0]}: {error.strerror}") from None
        except BlockingIOError:
            raise PoolUnreachable(f"cannot run {command_name(argv)}: {NO_PROCESSES}") from None
        except (OSError, ValueError) as error:
            raise PoolUnreachable(f"cannot run {argv[0]}: {error}") from None

    def _identity(self) -> dict[str, Any]:
        if self.user == self._own_name:
            return {}
        if os.geteuid() != 0:
            raise PoolUnreachable(f"only root can act for another account, and {self._own_name} is not {self.user}")
        try:
            entry = pwd.getpwnam(self.user)
        except KeyError:
            raise PoolUnreachable(f"this host has no account {self.user}") from None
        return {
            "user": entry.pw_uid,
            "group": entry.pw_gid,
            "extra_groups": os.getgrouplist(self.user, entry.pw_gid),
            "env": {**self._env, "HOME": entry.pw_dir, "USER": self.user, "LOGNAME": self.user},
        }


def command_name(argv: Sequence[str]) -> str:
    """The command to name in a message, looking past `env NAME=value`."""
    return next((word for word in argv if word != "env" and "=" not in word), argv[0])


def _own_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # Containers often run under a uid without a name.
        return str(os.geteuid())


def _memory_file(text: str = "") -> IO[bytes]:
    file = os.fdopen(os.memfd_create("anyq"), "w+b")
    file.write(text.encode(errors="surrogateescape"))
    file.seek(0)
    return file


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _exit_status(process: "subprocess.Popen[bytes]") -> "asyncio.Future[int]":
    """Wait in a thread of its own: in a shared executor, one pool's hung commands would hold up the others'."""
    status: Future[int] = Future()
    status.set_running_or_notify_cancel()

    def start() -> None:
        try:
            threading.Thread(target=lambda: status.set_result(process.wait()), daemon=True).start()
        except RuntimeError:  # The user has as many threads as `ulimit -u` allows.
            asyncio.get_running_loop().call_later(0.2, start)

    start()
    return asyncio.wrap_future(status)
