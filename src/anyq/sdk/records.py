"""The server's answers as objects. Times are seconds since 1970."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from anyq.client.api import FINAL_STATES
from anyq.spec import Request

State = Literal["queued", "held", "running", "suspended", "done", "failed", "cancelled"]
Record = TypeVar("Record")


def read(kind: type[Record], answer: Mapping[str, Any], **changes: object) -> Record:
    """Fields that a newer server has added are passed over."""
    return kind(**{each.name: answer.get(each.name) for each in fields(kind)} | changes)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One try at a task. `stdout` and `stderr` are paths, and `reason` says why it did not succeed."""

    task: int
    dag_node: str | None
    attempt: int
    state: str
    result: State | None
    pool: str
    node: str | None
    native_id: str | None
    exit_code: int | None
    signal: int | None
    reason: str | None
    cpu_s: float | None
    peak_memory_mib: float | None
    started_at: float | None
    ended_at: float | None
    stdout: str | None
    stderr: str | None
    file_notes: list[str]  # Where outputs were put that would have replaced other files.


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A job, with its tasks counted by state."""

    id: int
    name: str
    owner: str
    group: str | None
    state: State
    tasks: int
    counts: dict[State, int]
    priority: int
    note: str | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES


@dataclass(frozen=True, kw_only=True)
class Status(Summary):
    """That of one task, or of a job of one task, has its last attempt."""

    attempt: Attempt | None

    @property
    def exit_code(self) -> int | None:
        return self.attempt.exit_code if self.attempt else None


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """What one pool would make of a job."""

    name: str
    fits: bool
    reason: str | None
    start_in_s: float | None
    mode: str | None
    native_script: str | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`request` and `argv` are its first task's."""

    format: str
    name: str
    tasks: int
    request: Request
    argv: list[str]
    group: str | None
    pools: list[Prospect]
    notes: list[str]

    @property
    def fits(self) -> bool:
        return any(pool.fits for pool in self.pools)


@dataclass(frozen=True, kw_only=True)
class LeaseStatus:
    """Also the event of a change to it. `notice` says why it is about to end."""

    id: int
    name: str | None
    owner: str
    group: str | None
    pool: str
    type: Literal["vm", "batch"]
    kind: Literal["allocated", "borrowed"]
    state: str
    ends_at: float | None
    notice: str | None
    note: str | None
    cpus: int
    memory_mib: int | None
    gpus: int
    native_ids: list[str]
    flavour: str | None
    image: str | None
    address: str | None
    connected_cpus: int | None
    busy_cpus: int | None


@dataclass(frozen=True, kw_only=True)
class JobEvent(Summary):
    """A job is new, or has changed."""


@dataclass(frozen=True, kw_only=True)
class TaskEvent:
    """An attempt has started, been suspended or resumed, or ended. `state` is now its task's."""

    job: int
    task: int
    attempt: int
    state: State
    outcome: str | None
    pool: str
    node: str | None
    native_id: str | None
    exit_code: int | None
    signal: int | None
    started_at: float | None
    ended_at: float | None


@dataclass(frozen=True)
class Gap:
    """Events have been missed, as when the server was restarted. Ask for the present state."""


Event = JobEvent | TaskEvent | LeaseStatus | Gap
