"""What the routes about jobs answer. The views are checked against these types, and OpenAPI is made from them."""

from typing import Literal, NotRequired, TypedDict

from anyq.core.model import Outcome, TaskState
from anyq.server.dag_views import DagOverview
from anyq.server.lease_views import Lease
from anyq.spec import Dependency, Format


class Summary(TypedDict):
    """A job. `counts` has its tasks by state, and times are seconds since 1970.

    `with_file_notes` is how many of its attempts have `file_notes`.
    """

    id: int
    name: str
    owner: str
    group: str | None
    state: TaskState
    tasks: int
    counts: dict[TaskState, int]
    priority: int
    note: str | None
    with_file_notes: int
    submitted_at: float
    started_at: float | None
    ended_at: float | None


class Attempt(TypedDict):
    """One try at a task. `result` is what became of the task, and `abroad` the streams that are not home yet.

    `logs` is the job's own folder for output, and `logged` the streams that had left something there by its end.
    `file_notes` say where outputs were put that would have replaced others.
    """

    task: int
    dag_node: str | None
    attempt: int
    state: str
    result: TaskState | None
    pool: str
    node: str | None
    nodes: list[str]
    in_pilot: bool
    abroad: list[str]
    native_id: str | None
    exit_code: int | None
    signal: int | None
    cpu_s: float | None
    peak_memory_mib: float | None
    reason: str | None
    started_at: float | None
    ended_at: float | None
    stdout: str | None
    stderr: str | None
    logs: str
    logged: list[str]
    file_notes: list[str]


class Task(TypedDict):
    """A task by its index, with its last attempt."""

    task: int
    dag_node: str | None
    state: TaskState
    attempt: Attempt | None


class Status(Summary):
    """Of a job or, with its last `attempt`, of one task."""

    is_array: bool
    next_task: int | None
    attempt: NotRequired[Attempt | None]
    is_own: NotRequired[bool]


class Needs(TypedDict):
    """What one task asks for, over all its nodes."""

    cpus: int
    memory_mib: int | None
    disk_mib: int | None
    gpus: int
    nodes: int
    time_s: int | None
    memory_per: NotRequired[Literal["cpu", "node"]]
    gpu_type: NotRequired[str]
    resources: NotRequired[dict[str, int]]
    ranks: NotRequired[int]
    ranks_per_node: NotRequired[int]
    cpu_time_s: NotRequired[int]
    whole_node: NotRequired[bool]
    whole_memory: NotRequired[bool]


class FirstTask(TypedDict):
    index: int
    argv: list[str]
    cwd: str
    stdout: str
    stderr: str


class Understanding(TypedDict):
    """What a job's first task asks for and runs, once routes have rewritten it."""

    format: Format
    request: Needs
    requirements: str | None
    rank: str | None
    attributes: dict[str, str]
    queue: str | None
    route: str | None
    container: str | None
    nice: bool
    throttle: int | None
    first_task: FirstTask
    dag: DagOverview | None


class Detail(Summary, Understanding):
    """A job or one task, with its first attempts. `next_attempts` is the cursor of the others."""

    is_array: bool
    logs: str
    discards_output: bool
    credentials: list[str]
    preemptible: bool
    retries: int
    after: list[Dependency]
    attempts: list[Attempt]
    next_attempts: str | None


class Prospect(TypedDict):
    """What one pool would make of a job."""

    name: str
    fits: bool
    reason: str
    start_in_s: float | None
    mode: str | None
    native_script: str | None


class Plan(Understanding):
    name: str
    tasks: int
    shapes: int
    group: str | None
    queues: list[str]
    account: str | None
    pools: list[Prospect]
    expected_run_s: float | None
    standing: list[str]
    notes: list[str]
    edits: list[str]


class Why(TypedDict):
    id: int
    name: str
    state: TaskState
    counts: dict[TaskState, int]
    reasons: list[str]
    pools: list[Prospect]


class Receipt(TypedDict):
    """`is_new` is false if the job's key had been used, and `can_run` if no pool could ever run it.

    `alias` is its id as the Slurm and HTCondor commands show it.
    """

    id: int
    alias: int
    is_new: bool
    can_run: bool
    warnings: list[str]
    status: NotRequired[Status]


class Edited(TypedDict):
    """Tasks that are `running` go on as they were."""

    id: int
    running: int
    can_run: bool
    warnings: list[str]


class Acted(TypedDict):
    """`tasks` is how many the action has touched."""

    id: int
    tasks: int
    state: TaskState
    running: int
    note: str


class LeaseEvent(Lease):
    event: Literal["lease"]


class JobEvent(Summary):
    event: Literal["job"]


class TaskEvent(TypedDict):
    """An attempt has started, been suspended or resumed, or ended. `state` is now its task's."""

    event: Literal["task"]
    job: int
    task: int
    attempt: int
    state: TaskState
    outcome: Outcome | None
    pool: str
    node: str | None
    native_id: str | None
    exit_code: int | None
    signal: int | None
    started_at: float | None
    ended_at: float | None


class Mark(TypedDict):
    """All that is committed from here on will be reported. After a `gap`, earlier events have been missed."""

    event: Literal["ready", "gap"]
