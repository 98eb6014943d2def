"""The records that the core decides on. The store keeps Demand, Job and Attempt as they are here."""

import functools
import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from enum import StrEnum
from operator import itemgetter
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from anyq.core import ranges
from anyq.core.flow import Flow
from anyq.core.ranges import Ranges
from anyq.core.vms import CloudTerms, Vm
from anyq.nodes import Amounts
from anyq.spec import Condition, Request

Order = tuple[bool, int, int]

CREW = "/pilots"  # After a batch pool's name, it names the pool of the agents in its pilots.
QUOTA = "/quota"  # After a cloud's, that of the one node on which its VMs are tasks.
PEER = "peer:"  # Before a peer's name: its jobs' organisation, and the group of those on the nodes leased to it.


def digest_of(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


@functools.lru_cache(maxsize=1024)
def public_name(pool: str) -> str:
    return pool.removesuffix(CREW).removesuffix(QUOTA)


def host_name(node: str) -> str:
    """A host may have several agents, so their names go on after a "#"."""
    return node.partition("#")[0]


class Demand(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that decides where a task may run. Tasks with equal demands are one shape."""

    owner: str = ""
    request: Request = {}
    requirements: str | None = None
    rank: str | None = None
    attributes: dict[str, str] = {}
    pools: list[str] = []
    queues: list[str] = []
    account: str | None = None
    system: str | None = None
    system_reason: str = ""
    requeues_itself: bool = False
    software: list[str] = []
    software_here: list[str] = []
    native: dict[str, list[str]] = {}
    is_staged: bool = False
    folder: str | None = None  # If it is not staged: what a pool on another host must be seen to share.
    lease: int | None = None
    must_finish: bool = False  # It may not be rerun, and does not say how long it takes.
    growth: float | None = None  # A retry gets this many times the memory or time that it ran out of.
    is_pilot: bool = False
    group: str = ""
    queue: str | None = None  # The one of `queues` that the configuration has.
    nice: bool = False
    preemptible: bool = False
    checker: str = ""  # If it is a job of `anyq check`: who ran that.
    organisation: str = ""  # These two are verified, by the way in which its owner signed in.
    memberships: list[str] = []
    route: str | None = None
    container: str | None = None  # The image.
    flavour: str | None = None  # If it is that of a VM.

    @property
    def runs_as(self) -> str:
        return self.checker or self.owner

    @property
    def is_for_leased_nodes(self) -> bool:
        """A peer has scheduled it, so no limit, route or guarantee of ours applies."""
        return self.group.startswith(PEER)

    def text(self) -> str:
        return msgspec.json.encode(self, order="deterministic").decode()

    def total(self) -> Amounts:
        request = self.request
        amounts = {
            "cpus": request.get("cpus", 1),
            "memory_mib": request.get("memory_mib", 0),
            "disk_mib": request.get("disk_mib", 0),
            "gpus": request.get("gpus", 0),
            **request.get("resources", {}),
        }
        return {name: amount for name, amount in amounts.items() if amount}


class TaskState(StrEnum):
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    SUSPENDED = "suspended"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


FINAL_STATES = (TaskState.DONE, TaskState.FAILED, TaskState.CANCELLED)
UNFINISHED_STATES = tuple(state for state in TaskState if state not in FINAL_STATES)


class Fate(StrEnum):
    """How a pilot ended."""

    FINISHED = "ran out of work"
    NO_WORK = "found no work"
    OUT_OF_TIME = "ran out of time"
    WARNED = "left on a warning"
    PREEMPTED = "preempted"
    NEVER_CONNECTED = "never connected"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Pilot(Struct, kw_only=True, omit_defaults=True):
    """Marks a job whose tasks are pilots. It has a negative id, and is forwarded like any other."""

    pool: str
    origin: str | None = None  # The shape that it was first meant for. A lease has none.
    key: str | None = None  # Of the request for a lease.
    connected: set[int] = set()  # Attempts, of those that are not over.
    worked: set[int] = set()
    warned: set[int] = set()
    fate: Fate | None = None
    vm: Vm | None = None  # In a cloud, where nothing is forwarded.


class _NoDict(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("every job shares this one")


class _NoSet(set[int]):
    def add(self, element: int) -> NoReturn:
        raise TypeError("every job shares this one")


# Empty containers would be a third of a long queue's memory. A job gets one of its own before anything is put in.
_NO_DICT, _NO_SET = _NoDict(), _NoSet()


class Job(Struct, kw_only=True, omit_defaults=True, gc=False):
    """A task is a position from 0 up to `size`. It is in one of the range sets, in an attempt, done or failed."""

    id: int
    name: str
    serial: int  # How many tasks were submitted before it. Imitated ids follow from this.
    parts: list[tuple[int, str]]  # Where each run of like tasks stops, and its shape.
    submitted_at: float
    owner: str = ""
    group: str = ""
    credentials: Sequence[str] = ()  # The kinds that it carries.
    secrets: str = ""  # The id of the set that has the values of its secret variables.
    started_at: float | None = None
    ended_at: float | None = None
    revision: int = 0
    priority: int = 0
    nice: bool = False
    throttle: int | None = None
    retries: int = 0
    rerunnable: bool = True
    begin_at: float | None = None
    after: Sequence[tuple[int, Condition]] = ()  # Those not yet met.
    on_hold: bool = False  # All its tasks are held when they would be queued...
    to_hold: Ranges | None = None  # ...or else these are, wherever they are now.
    held_by: str = ""  # An overseer, whose hold its owner cannot undo.
    pilot: Pilot | None = None
    touched_after: int = 0  # The last attempt, of any job, before its owner last cancelled or retried tasks.
    note: str = ""  # Why anyq itself held or cancelled tasks.
    flow: Flow | None = None  # If it is a DAG.
    has_log: bool = False
    redeems: int | None = None  # A hold.

    queued: dict[str, Ranges] = {}  # By shape.
    held: Ranges = []
    cancelled: Ranges = []
    active: int = 0
    running: int = 0
    suspended: int = 0  # Of those that are running.
    displaced: int = 0  # Tasks that were preempted and have not started again.
    done: int = 0
    failed: int = 0
    has_failed_attempt: bool = False  # Then a task may find the output of its earlier attempt.
    with_file_notes: int = 0  # How many of its attempts have some.
    failures: dict[int, int] = _NO_DICT  # By position, for tasks that will be tried again.
    losses: dict[int, int] = _NO_DICT
    grown: dict[int, str] = _NO_DICT  # Their shape, if it is no longer that of their part.
    actions: dict[str, int] = _NO_DICT  # The latest that were asked for with a key, and how many tasks each touched.
    requeued: set[int] = _NO_SET  # Attempts that are being ended so that their tasks start afresh.

    @property
    def size(self) -> int:
        return self.parts[-1][0]

    @property
    def order(self) -> Order:
        return (self.nice, -self.priority, self.id)

    @property
    def is_finished(self) -> bool:
        return not (self.active or self.queued or self.held)

    @property
    def is_lease(self) -> bool:
        return self.pilot is not None and not self.pilot.origin

    @property
    def vm(self) -> Vm:
        if self.pilot is None or self.pilot.vm is None:
            raise LookupError(f"job {self.id} has no VM")
        return self.pilot.vm

    @property
    def has_letters(self) -> bool:
        """Whether files are written for its owner as it goes: an event log, or a rescue file."""
        return self.has_log or self.flow is not None

    def shapes(self) -> set[str]:
        return {shape for _, shape in self.parts}.union(self.grown.values())

    def part_at(self, position: int) -> int:
        return bisect_right(self.parts, position, key=itemgetter(0))

    def waiting_state(self, position: int) -> TaskState:
        """What becomes of a task that is to run again."""
        if self.on_hold or (self.to_hold and ranges.contains(self.to_hold, position)):
            return TaskState.HELD
        return TaskState.QUEUED

    def held_blocked(self) -> Ranges:
        """A DAG's tasks that are held although their turn has not come."""
        if self.flow is None or self.is_finished:
            return []
        if self.on_hold:
            return list(self.flow.blocked)
        if not self.flow.kept and not self.to_hold:
            return []
        free = ranges.without(self.flow.blocked, ranges.union([self.flow.kept, self.to_hold or []]))
        return ranges.without(self.flow.blocked, free)

    def idle_sets(self) -> dict[TaskState, list[Ranges]]:
        """The tasks that have no attempt and have not run to an end, by the state that users see."""
        sets = {
            TaskState.QUEUED: list(self.queued.values()),
            TaskState.HELD: [self.held],
            TaskState.CANCELLED: [self.cancelled],
        }
        if self.flow and self.is_finished:
            sets[TaskState.CANCELLED].append(self.flow.blocked)
        elif self.flow:
            held = self.held_blocked()
            sets[TaskState.HELD].append(held)
            sets[TaskState.QUEUED].append(ranges.without(self.flow.blocked, held))
        return sets

    def counts(self) -> dict[TaskState, int]:
        others = {
            TaskState.HELD: ranges.size(self.held) + ranges.size(self.held_blocked()),
            TaskState.RUNNING: self.running - self.suspended,
            TaskState.SUSPENDED: self.suspended,
            TaskState.DONE: self.done,
            TaskState.FAILED: self.failed,
            TaskState.CANCELLED: ranges.size(self.cancelled),
        }
        if self.flow and self.is_finished:
            others[TaskState.CANCELLED] += ranges.size(self.flow.blocked)
        return {TaskState.QUEUED: self.size - sum(others.values()), **others}

    def tally(self) -> dict[TaskState, int]:
        """The counts that are not 0."""
        if not (self.running or self.done or self.failed or self.held or self.cancelled or self.flow):
            return {TaskState.QUEUED: self.size}  # As most of a long queue.
        return {state: count for state, count in self.counts().items() if count}

    @property
    def state(self) -> TaskState:
        if self.running:
            return TaskState.RUNNING if self.running > self.suspended else TaskState.SUSPENDED
        if self.active or self.queued:
            return TaskState.QUEUED
        if self.held:
            return TaskState.HELD
        if self.cancelled:
            return TaskState.CANCELLED
        if self.flow and self.flow.succeeded is not None:
            return TaskState.DONE if self.flow.succeeded else TaskState.FAILED
        return TaskState.FAILED if self.failed else TaskState.DONE


class Outcome(StrEnum):
    EXITED = "exited"  # By itself, with a status or of a signal.
    BROKEN = "broken"  # It could not be started, its files could not be copied, or its status is unknown.
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"
    CANCELLED = "cancelled"
    LOST = "lost"  # Not the task's fault.
    EVICTED = "evicted"
    REQUEUED = "requeued"  # In its batch pool, by itself or by a person.
    HELD = "held"  # Its batch pool stopped it, and wants a person to act.


class Stop(StrEnum):
    """Why an attempt is being taken back. `attempts` has the precedence."""

    RECALL = "recall"  # Only if it has not started.
    HOLD = "hold"  # Only in stores of schema 0007.
    CANCEL = "cancel"
    EVICT = "evict"
    SUSPEND = "suspend"


class End(Struct, array_like=True, gc=False):
    """The report that an attempt is over."""

    attempt: int
    outcome: Outcome
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None  # 128 plus the signal, if one ended it.
    signal: int | None = None
    detail: str | None = None
    cpu_s: float | None = None  # Measured, over all its processes.
    peak_mib: float | None = None
    file_notes: str | None = None  # Lines for people, on where outputs were put that would have replaced other files.
    logged: str | None = None  # The streams that left something in the job's logs folder, separated by a space.


class Attempt(Struct, gc=False):
    """Assigned until `started_at` is set, then running until `outcome` is. One that never started leaves no record."""

    id: int
    job: int
    position: int
    shape: str
    pool: str
    node: str | None
    assigned_at: float
    native_id: str | None = None
    stop: Stop | None = None
    started_at: float | None = None
    ended_at: float | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    signal: int | None = None
    detail: str | None = None
    result: TaskState | None = None  # What became of the task.
    suspended_at: float | None = None
    suspended_s: float = 0  # Before that.
    nodes: str | None = None  # If it has several or whole ones: `holding` as JSON.
    cpu_s: float | None = None
    peak_mib: float | None = None
    file_notes: str | None = None
    logged: str | None = None

    def holding(self) -> dict[str, Amounts]:
        """What it holds, by node."""
        return msgspec.json.decode(self.nodes or "{}", type=dict[str, Amounts])

    def ran_s(self, now: float) -> float:
        if self.started_at is None:
            return 0
        ran_s = (self.suspended_at or self.ended_at or now) - self.started_at - self.suspended_s
        return ran_s if ran_s > 0 else 0  # `max` would slow every task's end.


class Ledger(Struct, omit_defaults=True):
    """What a pool has been used for, and how its pilots have fared."""

    core_s: float = 0  # Of native jobs that are over.
    pilot_core_s: float = 0  # The pilots' part of that.
    busy_core_s: float = 0  # Of the tasks in pilots.
    drained_core_s: float = 0
    preempted_core_s: float = 0
    preemptions: int = 0
    fates: dict[Fate, int] = {}
    failures: int = 0  # Of pilots, in a row.
    failed_at: float = 0
    error: str = ""  # As anybody may see it.
    own_error: tuple[str, str] | None = None  # A user, and what only they are told: what their pilot printed.
    paused_until: float = 0
    is_unreachable: bool = False  # The last failure was that of connecting...
    is_held_by_site: bool = False  # ...or a hold by the site's policy.
    money: float = 0  # For VMs that have stopped, in the period of the budget that has...
    money_at: float = 0  # ...this moment.
    money_ever: float = 0
    servers: list[str] = []  # Of a peer: it, and any through which its jobs go on. The last has their gates.


class Drain(Struct, kw_only=True, omit_defaults=True):
    """A person's order that a node be empty from `begins_at`."""

    pool: str
    node: str
    ordered_at: float
    begins_at: float
    ends_at: float | None = None
    evicts: bool = False
    reason: str = ""


class Loan(Struct, kw_only=True):
    """A node that is leased to a peer."""

    peer: str
    pool: str
    node: str
    ends_at: float


class Berth(Struct, array_like=True):
    """Room that is held for some like tasks."""

    demand: int  # Its place among the hold's.
    pool: str
    nodes: dict[str, Amounts]  # What one task has of each.
    count: int


class Hold(Struct, kw_only=True, omit_defaults=True):
    """Room that is kept for jobs that are yet to be submitted."""

    id: int = 0
    holder: str
    key: str | None = None
    made_at: float
    expires_at: float
    ended_at: float | None = None
    demands: list[Demand]
    berths: list[Berth]
    tasks: int
    redeemed: int = 0
    jobs: list[int] = []  # Those that name it and still wait...
    seen_job: int = 0  # ...among all up to this one.


class Counters(Struct):
    """The last of each number that was handed out; none is ever used twice. And the little that pools keep."""

    job: int = 0
    attempt: int = 0
    serial: int = 0
    pilot: int = 0
    ledgers: dict[str, Ledger] = {}
    drains: list[Drain] = []
    loans: list[Loan] = []
    hold: int = 0
    holds: list[Hold] = []


class PoolTerms(Struct, frozen=True, kw_only=True):
    """What the core needs to know of a pool's configuration."""

    name: str
    kind: str
    forwards: bool = False
    is_away: bool = False
    is_peer: bool = False  # Its `kind` is then that of the batch system behind it, if there is one.
    is_dedicated: bool = False  # Of a batch pool: all its work is anyq's, or in the groups' accounts.
    spans_nodes: bool = False
    has_queues: bool = False
    shares_software: bool = True
    software: tuple[str, ...] = ()
    containers: tuple[str, ...] | None = None  # The runtimes that the configuration names.
    max_jobs: int = 1000
    backlog: int = 50
    account: str | None = None
    accounts: dict[str, str] = {}  # By group.
    budget_core_s: float | None = None
    mode: str = "forward"
    max_pilots: int = 20
    pilot_cpus: int | None = None
    pilot_nodes: int = 1
    pilot_time_s: float = 3600
    pilot_idle_s: float = 20
    cloud: CloudTerms | None = None

    @property
    def is_remote(self) -> bool:
        """It is reached by SSH, or is a cloud or a peer. Agents that join by invitation are the site's own."""
        return self.is_peer or (self.is_away and self.kind != "agents")

    def account_for(self, demand: Demand) -> str | None:
        return demand.account or self.accounts.get(demand.group) or self.account
