"""What the routes about availability, sets of jobs and holds take and answer."""

from typing import Annotated, Literal, Required, TypedDict

from msgspec import Meta

from anyq.nodes import Ad, Amounts
from anyq.spec import JobSpec

MAX_ASKS = 200


class Free(TypedDict):
    """In all. `nodes` are those that are empty."""

    cpus: int
    memory_mib: int
    gpus: int
    nodes: int


class Later(TypedDict):
    """What is free after `in_s` if nothing else starts: as past run times suggest, and by time limits alone."""

    in_s: int
    expected: Free
    certain: Free


class NodeGroup(TypedDict):
    """Like nodes. `ad` has the ClassAd expressions that they share, and `varying` names the attributes that differ."""

    name: str
    queue: str | None
    count: int
    up: int
    leased: int
    capacity: Amounts
    ad: Ad
    varying: list[str]
    max_time_s: int | None
    max_nodes: int
    held_cpus: int
    free: Free
    later: list[Later]


class PoolAvailability(TypedDict):
    """`jobs_left` is how many more native jobs a batch pool takes."""

    name: str
    problem: str | None
    can_hold: bool
    jobs_left: int | None
    core_hours_left: float | None
    classes: list[NodeGroup]


class Limit(TypedDict):
    """`most`, `used` and `left` are by resource. If it `is_shared`, all its users together have that much."""

    kind: Literal["user", "group", "queue", "route"]
    name: str
    is_shared: bool
    most: Amounts
    used: Amounts
    left: Amounts
    max_time_s: float | None
    allocation: Amounts


class HoldTerms(TypedDict):
    """For the caller. `cpus_left` is null if nothing but the limits bounds it."""

    longest_s: float
    cpus_left: int | None


class Availability(TypedDict):
    """`as_of` is when the pools' figures were taken. `group` is that of the caller's jobs, unless they name another."""

    as_of: float
    pools: list[PoolAvailability]
    group: str | None
    limits: list[Limit]
    holds: HoldTerms


class Ask(TypedDict, total=False):
    """`copies` of a job, for the caller or for another `user`."""

    job: Required[JobSpec]
    copies: Annotated[int, Meta(ge=1, le=10**6)]
    user: Annotated[str, Meta(pattern=r"^[\w.@$-]+$", max_length=256)]


class Asks(TypedDict):
    """Each gets what those before it leave."""

    jobs: Annotated[list[Ask], Meta(min_length=1, max_length=MAX_ASKS)]


class HoldWishes(Asks, total=False):
    """Asking again with the same `key` gives the same hold."""

    for_s: Annotated[float, Meta(gt=0, le=10**9)]
    key: Annotated[str, Meta(pattern=r"^[ -~]+$", max_length=200)]


class Verdict(TypedDict):
    """`pools` says where how many start now, and `reason` why the next does not.

    Only the first job of the set that falls short has `next_start_in_s`.
    """

    name: str
    user: str
    group: str | None
    tasks: int
    start_now: int
    pools: dict[str, int]
    reason: str | None
    next_start_in_s: float | None


class SetPlan(TypedDict):
    """`tasks` counts those that could run at once, throttles considered."""

    all_start_now: bool
    tasks: int
    start_now: int
    jobs: list[Verdict]


class HoldView(TypedDict):
    """`cpus` and `nodes` are what it still holds, and `users` whom it is for."""

    id: int
    holder: str
    users: list[str]
    made_at: float
    expires_at: float
    tasks: int
    redeemed: int
    cpus: int
    nodes: int
