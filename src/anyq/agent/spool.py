"""The folder through which the server and a pool's forwarded jobs deal with each other.

    orders/N   what attempt N is to run
    claims/N   the gate: a symbolic link, which only one party can make, even over NFS
    results/N  how it ended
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
from collections.abc import Iterable
from typing import Any

from anyq.agent import journal
from anyq.agent.recipe import Json

WITHDRAWN = "withdrawn"
TURNED_AWAY = 213  # The exit status of a job that did not pass the gate.


class Spool:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, kind: str, attempt: int | str) -> str:
        return os.path.join(self.folder, kind, str(attempt))

    def create(self) -> None:
        for kind in ("orders", "claims", "results", "logs", "scripts", "pilots", "server"):
            os.makedirs(os.path.join(self.folder, kind), 0o700, exist_ok=True)

    def write(self, kind: str, attempt: int | str, content: Any) -> None:
        self.draft(kind, attempt, content)
        os.replace(self.path(kind, f"{attempt}.partial"), self.path(kind, attempt))

    def draft(self, kind: str, attempt: int | str, content: Any) -> None:
        partial = self.path(kind, f"{attempt}.partial")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(content, file)
            file.flush()
            os.fsync(file.fileno())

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

    def withdraw(self, attempts: Iterable[int]) -> list[int]:
        """Return those that have not started, and now never will."""
        return [attempt for attempt in attempts if self.claim(attempt, WITHDRAWN)]

    def news(self, unstarted: Iterable[int], unfinished: Iterable[int]) -> Json:
        """Claims of `unstarted` and results of `unfinished` attempts, at the cost of two listings."""
        results, claims = (set(os.listdir(os.path.join(self.folder, kind))) for kind in ("results", "claims"))
        claimants = [os.readlink(self.path("claims", each)) for each in unstarted if str(each) in claims]
        return {
            "claims": [json.loads(claimant) for claimant in claimants if claimant != WITHDRAWN],
            "results": [self.read("results", each) for each in unfinished if str(each) in results],
        }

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
        names = {name for kind in ("orders", "claims", "logs") for name in os.listdir(os.path.join(self.folder, kind))}
        return sorted(int(name) for name in names if name.isdigit())

    def discard(self, attempts: Iterable[int]) -> None:
        """The order goes first: a job that takes the claim afterwards finds nothing to run."""
        for attempt in attempts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path("orders", f"{attempt}.partial"))
            for kind in ("orders", "results", "logs", "claims"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path(kind, attempt))
            for kind in ("scripts", "pilots"):
                shutil.rmtree(self.path(kind, attempt), ignore_errors=True)
