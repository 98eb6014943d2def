"""What the routes about pools, groups and the server answer. The tests hold real answers against these types."""

from typing import Literal, NotRequired, TypedDict


class Pilots(TypedDict):
    """`ended` counts them by how they ended."""

    pending: int
    running: int
    ended: dict[str, int]
    core_hours: float
    idle_core_hours: float
    last_error: str | None


class Cloud(TypedDict):
    instances: int
    max_instances: int
    foreign_instances: int
    spent: float
    budget: float | None
    needs_opt_in: bool
    takes_jobs: NotRequired[bool]


class Pool(TypedDict):
    """`running` and `pending` count tasks. What is optional is for batch pools and clouds."""

    name: str
    kind: str
    state: Literal["up", "down", "paused", "unknown"]
    reason: str | None
    nodes: int
    cpus: int
    free_cpus: int
    memory_mib: int
    free_memory_mib: int
    gpus: int
    free_gpus: int
    running: int
    pending: int
    usual_wait_s: float | None
    quarantined: dict[str, str]
    drained: list[str]
    drained_core_hours: float
    preempted_core_hours: float
    preemptions: int
    mode: NotRequired[str]
    used_core_hours: NotRequired[float]
    budget_core_hours: NotRequired[float | None]
    pilots: NotRequired[Pilots]
    cloud: NotRequired[Cloud]


NodeClass = TypedDict(
    "NodeClass",
    {
        "pool": str,
        "class": str,
        "count": int,
        "up": int,
        "nodes": list[str],
        "quarantined": list[str],
        "drained": list[str],
        "cpus": int,
        "memory_mib": int | None,
        "disk_mib": int | None,
        "gpus": int,
        "resources": dict[str, int],
        "free_cpus": int,
        "max_time_s": float | None,
        "enforced": list[str],
        "host_busy": str | None,
        "attributes": dict[str, str],
    },
)


class Share(TypedDict):
    """What a group, a member of one, or a limited user, queue or route holds, is promised and may have."""

    kind: Literal["group", "member", "user", "queue", "route"]
    group: str | None
    user: str | None
    queue: str | None
    route: str | None
    weight: float | None
    priority: int | None
    allocation_cpus: float | None
    allocation_memory_mib: float | None
    allocation_gpus: float | None
    reclaim_s: float | None
    cpus: int | None
    memory_mib: int | None
    gpus: int | None
    tasks: int | None
    borrowed_cpus: float | None
    direct_cpus: int | None
    vm_cpus: int | None
    recent_cpus: float | None
    waiting_tasks: int | None
    suspended_tasks: int | None
    idle_jobs: int | None
    limit_idle_jobs: int | None
    limit_cpus: float | None
    limit_memory_mib: float | None
    limit_gpus: float | None
    limit_tasks: float | None
    limit_time_s: float | None


class Use(TypedDict):
    """With the columns that were asked for."""

    group: NotRequired[str]
    user: NotRequired[str]
    pool: NotRequired[str]
    day: NotRequired[str]
    core_hours: float
    memory_gib_hours: float
    gpu_hours: float


class Run(TypedDict, total=False):
    """An attempt that ran its course, as `anyq simulate` reads it."""

    submitted_at: float
    run_s: float
    cpus: int
    memory_mib: int
    gpus: int
    nodes: int
    whole_node: bool
    time_s: int
    user: str
    group: str
    queue: str
    priority: int
    nice: bool
    preemptible: bool
    site: str
    is_lease: bool
    is_foreign: bool


class History(TypedDict):
    """`next` is the `after` of the following page, and null on the last. An earlier one may be empty."""

    tasks: list[Run]
    next: int | None


class Drain(TypedDict):
    pool: str
    node: str
    state: Literal["planned", "draining", "drained", "undone"]
    ordered_at: float
    begins_at: float
    ends_at: float | None
    evicts: bool
    reason: str
    running: int
    forwarded: int


class Agent(TypedDict):
    pool: str
    node: str
    pid: int | None


class Server(TypedDict):
    """`user` is who the server takes the caller for."""

    running: bool
    pid: int
    host: str
    version: str
    user: str
    may_own_jobs: bool
    shared: bool
    started_at: float
    config: str | None
    state: str
    store: str
    standbys: list[str]
    problem: str | None  # Why it takes no jobs and starts no tasks.
    agents: list[Agent]


class Moved(TypedDict):
    native_id: str


class Login(TypedDict):
    host: str
    argv: list[str]


class Carried(TypedDict):
    """A credential that the server keeps, and the jobs that carry it."""

    kind: str
    expires_at: float | None
    jobs: list[int]


class Warnings(TypedDict):
    warnings: list[str]
