"""The folder through which the server and a pool's forwarded jobs deal with each other.

    orders/N   what attempt N is to run
    claims/N   the gate: a symbolic link, which only one party can make, even over NFS
    results/N  how it ended
    requeued/VARIABLE=ID  the order of the attempt that a requeued native job is to run next
    probes/N   a question to its wrapper, which answers by renaming it to N.alive
    logs/N     what the wrapper itself printed
    scripts/N  its copies of scripts
    pilots/N   if it is a pilot, its agents' journals
    server/    where pilots find the server
    credentials/  those that its user's jobs carry

The job and the server's withdrawal compete for the claim, so an attempt runs at most once, and never after it was
withdrawn, however often the pool starts it.
"""

from __future__ import annotations

import base64
import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anyq.agent import journal
from anyq.agent.recipe import Json
from anyq.agent.shortage import DISK_ERRORS

WITHDRAWN = "withdrawn"
ASK, CANCEL = "ask", "cancel"  # What a probe says.
RESULT_BYTES = 4096
TURNED_AWAY = 213  # The exit status of a job that did not pass the gate.
_FILES_OF_AN_ATTEMPT = (
    ("orders", ".partial"),
    ("orders", ""),
    ("results", ".partial"),
    ("results", ""),
    ("probes", ""),
    ("probes", ".alive"),
    ("logs", ""),
    ("claims", ""),
)


class Spool:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, kind: str, attempt: int | str) -> str:
        return os.path.join(self.folder, kind, str(attempt))

    def create(self) -> None:
        for kind in ("orders", "claims", "results", "logs", "scripts", "pilots", "server", "requeued", "probes"):
            os.makedirs(os.path.join(self.folder, kind), 0o700, exist_ok=True)

    def write(self, kind: str, attempt: int | str, content: Any) -> None:
        self.draft(kind, attempt, content)
        os.replace(self.path(kind, f"{attempt}.partial"), self.path(kind, attempt))

    def draft(self, kind: str, attempt: int | str, content: Any) -> None:
        partial = self.path(kind, f"{attempt}.partial")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:  # It may have room reserved.
            json.dump(content, file)
            file.truncate()
            os.fsync(file.fileno())

    def reserve_result(self, attempt: int) -> None:
        """So that the result can be written although the task has filled the disk."""
        self.draft("results", attempt, " " * (RESULT_BYTES - 2))

    def write_result(self, attempt: int, end: list[Any], is_doubtful: bool) -> None:
        """It is doubtful if the pool may have had a hand in the ending."""
        self.write("results", attempt, {"doubtful": end} if is_doubtful else end)

    def read_result(self, attempt: int) -> tuple[list[Any] | None, bool]:
        """With whether it is doubtful. One that is damaged counts as none, and the pool's word is taken instead."""
        try:
            result = self.read("results", attempt)
        except (OSError, ValueError):
            return None, False
        return (result["doubtful"], True) if isinstance(result, dict) else (result, False)

    def publish(self, kind: str, attempt: int) -> None:
        """Put a draft in force, unless the attempt has been discarded since."""
        with contextlib.suppress(FileNotFoundError):
            os.replace(self.path(kind, f"{attempt}.partial"), self.path(kind, attempt))

    def read(self, kind: str, attempt: int | str) -> Any:
        """None if there is none."""
        try:
            with open(self.path(kind, attempt)) as file:
                return json.load(file)
        except FileNotFoundError:
            return None

    def claim(self, attempt: int, claimant: str) -> bool:
        """NFS may report a link that was made as one that exists already, so we go by what it says."""
        with contextlib.suppress(FileExistsError):
            os.symlink(claimant, self.path("claims", attempt))
        return os.readlink(self.path("claims", attempt)) == claimant

    def claimant(self, attempt: int) -> str | None:
        return _target(self.path("claims", attempt))

    def withdraw(self, attempts: Iterable[int]) -> list[int]:
        """Return those that have not started, and now never will. On a full disk, some must be tried again."""
        withdrawn = []
        for attempt in attempts:
            with _unless_full():
                if self.claim(attempt, WITHDRAWN):
                    withdrawn.append(attempt)
        return withdrawn

    def pass_on(self, id_variable: str | None, native_id: str, attempt: int) -> None:
        """Let the requeued native job run this attempt when its pool starts it again."""
        _replace_link(f"../orders/{attempt}", self.path("requeued", f"{id_variable}={native_id}"))

    def passed_to(self, environment: Mapping[str, str]) -> int | None:
        """The attempt for the native job that has this environment."""
        for name in self._names("requeued"):
            variable, _, native_id = name.partition("=")
            if environment.get(variable) == native_id and (order := _target(self.path("requeued", name))):
                return int(os.path.basename(order))
        return None

    def probe(self, attempts: list[int], to_cancel: list[int]) -> list[int]:
        """Ask these attempts' wrappers for a sign of life, and return those that have answered since the last call."""
        os.makedirs(os.path.join(self.folder, "probes"), 0o700, exist_ok=True)
        names = set(self._names("probes"))
        alive = [attempt for attempt in attempts if f"{attempt}.alive" in names]
        for attempt in alive:
            os.unlink(self.path("probes", f"{attempt}.alive"))
        for attempt in attempts:
            if attempt in to_cancel or str(attempt) not in names:
                with _unless_full():
                    _replace_link(CANCEL if attempt in to_cancel else ASK, self.path("probes", attempt))
        return alive

    def answer_probe(self, attempt: int) -> str | None:
        """Return what it said, if there was one."""
        if question := _target(self.path("probes", attempt)):
            with contextlib.suppress(OSError):
                os.replace(self.path("probes", attempt), self.path("probes", f"{attempt}.alive"))
        return question

    def news(self, unstarted: Iterable[int], unfinished: Iterable[int]) -> Json:
        """Claims of `unstarted` and results of `unfinished` attempts, at the cost of two listings."""
        results, claims = set(self._names("results")), set(self._names("claims"))
        claimants = [self.claimant(attempt) for attempt in unstarted if str(attempt) in claims]
        found = [self.read_result(attempt) for attempt in unfinished if str(attempt) in results]
        return {
            "claims": [json.loads(claimant) for claimant in claimants if claimant and claimant != WITHDRAWN],
            "results": [end for end, _ in found if end],
            "doubtful": [end[0] for end, is_doubtful in found if end and is_doubtful],
        }

    def _names(self, kind: str) -> list[str]:
        try:
            return os.listdir(os.path.join(self.folder, kind))
        except FileNotFoundError:
            return []

    def keep_credentials(self, contents: dict[str, str]) -> None:
        """These, which are in base64, and no others."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        os.makedirs(folder := os.path.join(self.folder, "credentials"), 0o700, exist_ok=True)
        for kind, content in contents.items():
            descriptor, partial = tempfile.mkstemp(prefix=".", dir=folder)
            with open(descriptor, "wb") as file:
                file.write(base64.b64decode(content))
            os.replace(partial, self.path("credentials", kind))
        for kind in {name for name in os.listdir(folder) if not name.startswith(".")} - contents.keys():
            os.unlink(self.path("credentials", kind))

    def log_tail(self, attempt: int) -> str:
        with contextlib.suppress(OSError), open(self.path("logs", attempt), errors="replace") as file:
            return "".join(file.readlines()[-3:]).strip()[-500:]
        return ""

    def leftovers(self, attempt: int, wanted: list[int]) -> Json:
        """What the agents of a pilot that is over have journalled about `wanted` attempts."""
        pattern = os.path.join(glob.escape(self.path("pilots", attempt)), "*", "journals", "*")
        histories, among = [journal.read(path) for path in glob.glob(pattern)] if wanted else [], set(wanted)
        return {
            "ended": [end for history in histories for end in history.ended if end[0] in among],
            "begun": [history.begun.attempts[0] for history in histories if history.begun],
            "printed": self.log_tail(attempt),
        }

    def attempts(self) -> list[int]:
        names = {name.partition(".")[0] for kind in ("orders", "claims", "logs") for name in self._names(kind)}
        return sorted(int(name) for name in names if name.isdigit())

    def discard(self, attempts: Iterable[int]) -> None:
        """The order goes first: a job that takes the claim afterwards finds nothing to run."""
        for attempt in attempts:
            for kind, suffix in _FILES_OF_AN_ATTEMPT:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path(kind, f"{attempt}{suffix}"))
            for kind in ("scripts", "pilots"):
                shutil.rmtree(self.path(kind, attempt), ignore_errors=True)
        for name in self._names("requeued"):
            if not os.path.exists(self.path("requeued", name)):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path("requeued", name))


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_ERRORS:
            raise


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)
    except FileNotFoundError:
        return None


def _replace_link(target: str, link: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(link)
    os.symlink(target, link)
