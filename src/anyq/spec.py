"""A job as it is submitted: what the readers produce, the wire carries and the store keeps.

These are TypedDicts so that the client builds them without importing anything, while the server validates them
with msgspec. Client code imports this module under TYPE_CHECKING only. An absent key means "not stated".

A `Template` is expanded with `str.format` when a task starts, so literal braces are doubled. Its fields take an
optional zero-padded width, as in `{task:04}`:

    job         anyq's id of the job
    task        the task's index
    step        the task's place among the `repeat` tasks of its variant
    alias       the job's imitated native id (Slurm's %A, HTCondor's $(Cluster))
    task_alias  an imitated native id of this task alone (Slurm's %j); the real one on a Slurm pool
    node, pool  where the task runs
    script      the path of a copy of `JobSpec.script`
    logs        the job's folder for output that names no file
    workdir     the folder that the task starts in (in `env` and `imitated` only)

In a job with a `graph`, `alias` is the node's own, and the server also fills in these:

    dag           the job's imitated id
    retry         how many of its retries the node has used
    return        for a POST script, the status of the node's job; minus the signal, if one ended it
    success       "True" if that is 0, or else "False"
    dag_status    0; 2 once a node has failed; 3 after an abort
    failed_count  how many nodes have failed
"""

from typing import Literal, NotRequired, Required, TypedDict

Template = str
Format = Literal["command", "slurm", "htcondor", "pbs", "gridengine", "lsf", "jdl", "jsdl", "dagman"]
Credential = Literal["kerberos", "token", "x509"]
Condition = Literal["done", "ended", "failed", "started"]


class Request(TypedDict, total=False):
    """What one task needs, in total over all its nodes."""

    cpus: int
    memory_mib: int
    memory_per: Literal["cpu", "node"]  # How it was stated. Per node, with `nodes` absent, each node needs it all.
    disk_mib: int
    gpus: int
    gpu_type: str
    resources: dict[str, int]  # Named counted resources, in lower case.
    nodes: int  # Absent with several ranks: a pool that can span nodes chooses how many.
    ranks: int  # Slurm's --ntasks. Each has cpus / ranks cores.
    ranks_per_node: int
    time_s: int
    cpu_time_s: int
    whole_node: bool
    whole_memory: bool


class Staging(TypedDict, total=False):
    """Run in an empty scratch folder, and copy files between it and `Command.cwd`."""

    inputs: list[Template]  # A folder with a trailing slash gives its contents.
    executable: bool  # Also copy argv[0] in, and run the copy.
    outputs: list[Template]  # Absent: every new or changed file at the top of the scratch folder.
    remaps: dict[Template, Template]  # The empty name gives the folder of all others.
    landings: dict[Template, Template]  # The names that some inputs get in the scratch folder.
    keep_paths: bool  # Relative paths keep their folders, instead of landing at the top.


class Command(TypedDict, total=False):
    argv: list[Template]  # argv[0] without a slash is looked up in the task's PATH.
    cwd: Template  # Absolute. Every other relative path starts here.
    stdin: Template  # The three streams default to /dev/null. Equal names share one open file.
    stdout: Template
    stderr: Template
    append: bool
    log: Template  # An event log in HTCondor's format, which the server appends to. See `JobSpec.has_log`.
    env: dict[str, Template]
    imitated: dict[str, Template]  # The format's variables that the real system sets itself, when the task is there.
    imitated_files: dict[str, Template]  # Likewise, the texts of files that variables name. TMPDIR is then fresh.
    staging: Staging
    sources: dict[str, str]  # Digests of the files that it was read from, by path. It fails if one has changed.
    own_program: bool  # In a container: argv[0] is the user's file, not the image's.
    via_entrypoint: bool  # In a container: argv goes to the image's entry point, as it does after an empty argv[0].


class Own(TypedDict, total=False):
    """Keys of a JobSpec that differ between the nodes of a DAG. The job's, where it has them, win."""

    container: str
    account: str
    nice: bool
    system: str
    system_reason: str
    software: list[str]
    software_here: list[str]
    native: dict[str, list[str]]


class Part(TypedDict, total=False):
    """Consecutive tasks of a job that ask for the same thing."""

    count: Required[int]
    command: Required[Command]
    variants: list[Command]  # The part's task n takes the keys of variants[n // repeat] over those of `command`.
    repeat: int  # Default 1.
    request: Request
    requirements: str  # ClassAd expressions, as text.
    rank: str
    attributes: dict[str, str]  # RequestCpus, RequestMemory, RequestDisk or RequestGpus here is evaluated once.
    own: Own
    inherits: list[str]  # The names in the job's environment that its tasks get. Absent: all.
    is_script: bool  # A DAG's PRE and POST scripts, which take no part in what the job asks for.


class Node(TypedDict, total=False):
    """A step of a DAG: its PRE script, then the tasks of its job, then its POST script. Tasks are counted from 0."""

    name: Required[str]
    first: Required[int]  # Of its job's tasks.
    count: int  # Default 1.
    pre: int
    post: int
    retries: int  # Of the whole node.
    job_retries: int  # Of each of its job's tasks.
    unless_exit: int  # A status that is not retried.
    pre_skip: int  # A status of the PRE script with which the node passes at once.
    abort_on: tuple[int, int]  # A status that ends the whole DAG, and the DAG's status then.
    category: str
    hold: bool
    is_noop: bool  # Its job counts as done when its turn comes.
    is_done: bool  # It has passed already.


class Graph(TypedDict, total=False):
    """Each task belongs to one node. Nodes are referred to by their place in `nodes`."""

    nodes: Required[list[Node]]
    edges: Required[list[tuple[list[int], list[int]]]]  # All of the first must pass before any of the second starts.
    final: int  # It runs when nothing else can, and decides whether the DAG has succeeded.
    limits: dict[str, int]  # By category: how many nodes' jobs may be under way at once.
    file: str  # The DAG file's absolute path. Rescue files are written beside it.
    log: str  # An event log for the DAG as a whole.


class Dependency(TypedDict):
    job: int | str  # anyq's id or an alias; or a pattern for the names of the owner's jobs.
    until: Condition


class Notice(TypedDict):
    """A signal for the task's first process, shortly before the time limit."""

    signal: int
    before_s: int
    for_steps: NotRequired[bool]  # For the processes that srun has started instead.


class JobSpec(TypedDict, total=False):
    format: Required[Format]
    name: Required[str]
    parts: Required[list[Part]]
    indices: list[tuple[int, int, int]]  # First, last, step: ascending and apart. Absent: from 0, one for each task.
    throttle: int
    graph: Graph
    has_log: bool  # Without this, no command's `log` is written.
    environment: dict[str, str]  # Captured, after the format's export rule. Not templates.
    named_variables: list[str]  # Those that the job asks for by name. Of its secrets, only they go to remote pools.
    secret_variables: list[str]  # The server moves secrets out of `environment`, and lists their names here.
    umask: int
    script: str
    executables: dict[str, str]  # Scripts by absolute path. If argv[0] has changed since, this text runs instead.
    priority: int  # Higher goes first.
    nice: bool
    preemptible: bool
    group: str
    container: str  # An image: a reference, a URL or an absolute path.
    credentials: list[Credential]
    retries: int
    growth: float  # A retry gets this many times the memory or time that it ran out of.
    lease: int
    redeems: int  # A hold, whose room its tasks get.
    rerunnable: bool  # Default true.
    hold: bool
    begin_at: float  # Seconds since the epoch.
    after: list[Dependency]
    singleton: bool  # Wait for earlier jobs of the same name.
    notice: Notice
    comment: str
    own_steps: bool  # It came through anyq's sbatch: it gets anyq's srun, and sees imitated ids even on a Slurm pool.
    key: str
    pools: list[str]
    queues: list[str]  # Slurm partitions.
    account: str
    system: str  # The kind of pool that the body needs...
    system_reason: str  # ...and what needs it, as in "it calls srun".
    requeues_itself: bool  # By scontrol, so on Slurm it needs a native job of its own.
    software: list[str]  # Commands that the body takes from its site: "module", "conda".
    software_here: list[str]  # Those of them that the task would find on the submitting host.
    native: dict[str, list[str]]  # By kind of pool, lines to pass on: "--qos=high", "concurrency_limits = db".


class Overrides(TypedDict, total=False):
    """Command-line options, which win over a job file."""

    request: Request
    array: str  # As Slurm writes it: "1-1000:2,2000%50".
    name: str
    output: str  # Patterns with %j, %A, %a, %x and %N.
    error: str
    requirements: str
    rank: str
    attributes: dict[str, str]
    inputs: list[str]
    fetch: list[str]
    priority: int
    nice: bool
    preemptible: bool
    group: str
    container: str  # Empty: none.
    credentials: list[Credential]
    variables: list[str]  # NAME or NAME=VALUE.
    retries: int
    growth: float
    lease: int
    redeems: int
    throttle: int  # For edits: a new job has it in `array`.
    hold: bool
    after: list[Dependency]
    key: str
    pools: list[str]
    queues: list[str]
    account: str
