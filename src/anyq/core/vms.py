"""The records of virtual machines. The store keeps a Vm inside its job's."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

EndAction = Literal["save", "stop", "destroy"]
Period = Literal["day", "month", "ever"]
Kind = Literal["allocated", "borrowed"]


class CloudTerms(Struct, frozen=True, kw_only=True):
    """What the core needs to know of a cloud pool's configuration."""

    needs_opt_in: bool = False
    has_image: bool = True  # For agents' VMs.
    max_instances: int = 10
    cpus: int | None = None
    memory_mib: int | None = None
    prices: dict[str, float] = {}  # Of an hour, by flavour.
    budget: float | None = None
    period: Period = "month"
    outage_s: float = 0  # For so long, the budget holds although nobody can stop a lease.
    boot_s: float = 600
    max_time_s: float = 86400
    burst_after_s: float = 10
    group: str | None = None  # Whose the VMs are that anyq did not make.


class Cause(StrEnum):
    """Why a lease must stop."""

    TERM = "its borrowed term is over"
    TIME = "the time that it asked for is over"
    RECLAIM = "the capacity that it borrowed is wanted back"
    DRAIN = "its pool is being drained"
    BUDGET = "its pool's budget is spent"


class News(Struct, frozen=True):
    """For a lease's holder."""

    event: str
    at: float
    text: str
    ends_at: float | None = None


class Vm(Struct, kw_only=True, omit_defaults=True):
    flavour: str
    price: float = 0  # Of an hour, when it last started.
    asked_at: float | None = None  # From then on it may exist.
    native_id: str | None = None
    launch: int = 0  # How many earlier VMs of this lease the cloud found no room for.
    address: str | None = None
    is_up: bool = False  # It has been seen to run in its present attempt...
    has_run: bool = False  # ...or in any.
    is_doomed: bool = False  # It is to be deleted, with its disk.
    funded_until: float = 0
    due_at: float | None = None  # When it must stop, once it has had notice.
    # The rest concerns leases.
    name: str | None = None
    image: str | None = None
    ssh_key: str | None = None
    user_data: str = ""
    on_end: EndAction = "save"
    time_s: int | None = None  # That its holder asked for...
    time_ends_at: float | None = None  # ...from its first start or its renewal.
    term_ends_at: float | None = None  # While it is borrowed.
    cause: Cause | None = None
    is_leaving: bool = False  # Its notice has run out.
    rest: Literal["saved", "stopped", "failed"] | None = None
    has_lapsed: bool = False  # It may not borrow again until it is renewed.
    ran_s: float = 0  # In attempts that are over.
    untold: list[News] = []


class Condition(StrEnum):
    CHANGING = "changing"
    RUNNING = "running"
    SAVED = "saved"
    STOPPED = "stopped"
    FAILED = "failed"
    GONE = "gone"


class Sighting(Struct, frozen=True, kw_only=True):
    """A VM in its cloud's listing."""

    id: str
    condition: Condition
    job: int | None = None  # That its tag names, if it is ours.
    is_foreign: bool = False  # No anyq made it.
    cpus: int = 0
    memory_mib: int = 0
    gpus: int = 0
    address: str | None = None
    reason: str = ""
    lacked_room: bool = False  # The cloud took the order, then found no room for it. It never ran, and never will.

    @property
    def holds_cores(self) -> bool:
        return self.condition not in (Condition.SAVED, Condition.STOPPED, Condition.GONE)


class Action(StrEnum):
    CREATE = "create"
    SAVE = "save"
    STOP = "stop"
    RESUME = "resume"
    DELETE = "delete"
    TELL = "tell"


class Step(Struct, frozen=True):
    """One call to a cloud."""

    action: Action
    job: int
    native_id: str = ""
    terms: tuple[Kind, float | None] | None = None  # A lease's kind and end, for its guest to read.


class Answer(StrEnum):
    TAKEN = "taken"
    UNKNOWN = "unknown"
    THROTTLED = "throttled"
    FULL = "full"
    REFUSED = "refused"


class Lag(Struct, frozen=True):
    """Of a cloud."""

    settle_s: float = 0  # For so long, a listing may not show a call's effect.
    recreate_s: float = 0  # For so long, to repeat a call that may have made a VM could make a second.


class Track(Struct):
    """How our dealings with one VM stand. A restart forgets this."""

    heard_at: float  # From its agent, or else when we began to wait for that.
    is_busy: bool = False
    answered_at: float = 0
    changed_at: float = 0  # When a call last may have changed its condition.
    action: Action | None = None
    tries: int = 0  # Of that action, in a row.
    was_taken: bool = False  # The last of those.
    is_unmade: bool = False  # The cloud has turned down every call that could have made it.
    missing_since: float | None = None
    told: tuple[Kind, float | None] | None = None
