"""Leases: cores of a batch pool, or a virtual machine."""

import os
import time
from dataclasses import dataclass
from typing import Literal, Self, TypedDict, Unpack

from anyq.errors import AnyqError
from anyq.sdk import keywords
from anyq.sdk.connections import borrowed
from anyq.sdk.handles import deadline_for
from anyq.sdk.keywords import Duration, Names, Size
from anyq.sdk.records import LeaseStatus, read

LOOK_EVERY_S = 0.5
_OVER = ("ending", "released", "ended", "failed")


class Machine(TypedDict, total=False):
    """For a cloud pool. `ssh_key` and `user_data` are text, not paths."""

    name: str | None
    image: str | None
    flavour: str | None
    ssh_key: str | None
    user_data: str | None
    on_end: Literal["save", "stop", "destroy"] | None


class LeaseOptions(Machine, total=False):
    """Amounts are totals."""

    pool: str | None
    cpus: int | None
    memory: Size | None
    disk: Size | None
    gpus: int | str | None
    time: Duration | None
    queue: Names | None
    requires: Names | None
    account: str | None
    group: str | None


@dataclass(frozen=True)
class Lease:
    """A lease by its id. Leaving a `with` block releases it."""

    id: int

    def __int__(self) -> int:
        return self.id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def status(self) -> LeaseStatus:
        return self._call("GET")

    def wait(self, timeout: float | None = None) -> LeaseStatus:
        """Until it is running, or else raise TimeoutError."""
        deadline = deadline_for(timeout)
        while (status := self.status()).state != "running":
            if status.state in _OVER:
                raise AnyqError(f"lease {self.id} is {status.state}" + (f": {status.note}" if status.note else ""))
            if time.monotonic() >= deadline:
                raise TimeoutError(f"lease {self.id} is still {status.state}")
            time.sleep(max(0, min(LOOK_EVERY_S, deadline - time.monotonic())))
        return status

    def renew(self) -> LeaseStatus:
        return self._call("POST", "/renew")

    def release(self) -> LeaseStatus:
        """A virtual machine is deleted, with its disk."""
        return self._call("DELETE")

    def _call(self, method: str, action: str = "") -> LeaseStatus:
        with borrowed() as client:
            return read(LeaseStatus, client.call(method, f"/leases/{self.id:d}{action}"))


def lease(**options: Unpack[LeaseOptions]) -> Lease:
    """Ask for a lease. It may have to wait its turn."""
    machine = {name: value for name, value in options.items() if name in Machine.__annotations__}
    wishes = keywords.overrides({name: value for name, value in options.items() if name not in machine}, LeaseOptions)
    stated = {name: value for name, value in machine.items() if value is not None}
    with borrowed() as client:
        return Lease(client.call("POST", "/leases", {**wishes, **stated, "key": os.urandom(12).hex()})["id"])


def leases() -> list[LeaseStatus]:
    """Yours, and those that you oversee."""
    with borrowed() as client:
        return [read(LeaseStatus, each) for each in client.call("GET", "/leases")]
