"""Past work, as every kind of trace is read."""

from msgspec import Struct


class PastJob(Struct, kw_only=True, omit_defaults=True, gc=False):
    """One task. Amounts are totals over its nodes."""

    submitted_at: float  # When it could first have started.
    run_s: float  # Above 0. Only the simulated nodes see it.
    cpus: int = 1
    memory_mib: int = 0
    gpus: int = 0
    nodes: int | None = None  # None: as many as it takes.
    whole_node: bool = False
    time_s: int | None = None  # The limit that it asked for.
    user: str = ""
    group: str = ""  # Or its account.
    queue: str = ""
    site: str = ""
    priority: int = 0
    nice: bool = False
    preemptible: bool = False
    is_lease: bool = False  # A VM, if the site has a cloud.
    is_foreign: bool = False  # VMs that anyq did not make. If the site has a cloud, they run there as they did.


class Workload(Struct, kw_only=True):
    format: str  # "swf", "sacct", "condor_history" or "anyq".
    jobs: list[PastJob]  # By `submitted_at`, then in the trace's order. There is at least one.
    left_out: dict[str, int] = {}  # How many records, by a reason such as "never ran".
    cpus: int | None = None  # Of the machine, if the trace says.
    epoch: float | None = None  # What `submitted_at` counts from, in seconds since 1970, if that is known.
