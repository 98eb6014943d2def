"""What anyq asks of a batch system. Retries, pacing and reconciliation live above this interface."""

from collections.abc import Collection, Mapping
from typing import Protocol

from msgspec import Struct

from anyq.core.native import NativeJob
from anyq.nodes import Amounts, NodeClass
from anyq.spec import Request

# Through these a batch system tells a job which GPUs are its own.
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


class PoolUnreachable(Exception):
    """A command failed or timed out. Nothing is known: a submission may have gone through."""


class PoolFull(Exception):
    """The pool turned a submission down because of a limit on queued jobs. Later it may take it."""


class JobRefused(Exception):
    """The pool turned this job down, and would do so again."""


class Description(Struct, frozen=True):
    classes: list[NodeClass]
    max_jobs: int | None = None  # The pool's limit on this account's queued and running jobs, if it serves one.


class NativeRequest(Struct, frozen=True, kw_only=True):
    """One native job. It runs `argv` on its first node, and the pool reruns it only if `extra` allows that."""

    tag: str  # Letters, digits and dashes. It starts with the adapter's tag prefix.
    name: str  # The user's text.
    argv: list[str]
    folder: str  # Exists, and is shared with the nodes. The native job starts here.
    log: str  # For the output of `argv` itself, which is empty unless something is wrong.
    request: Request
    nodes: dict[str, list[str]]  # By class name, the nodes that it may land on. It must land on no other.
    requirements: str | None = None  # Already reflected in `nodes`, for systems that take ClassAds as they are.
    rank: str | None = None
    attributes: dict[str, str] = {}
    account: str | None = None
    extra: list[str] = []  # JobSpec.native for this kind of pool, then the pool's own `options`.


class DirectJob(Struct, frozen=True, kw_only=True):
    """A running job that did not come through this adapter."""

    account: str
    user: str
    amounts: Amounts  # Totals over its nodes: "cpus", and "memory_mib" and "gpus" where they are known and not 0.


class Adapter(Protocol):
    """Every coroutine raises PoolUnreachable if the pool does not answer properly: silence is not absence."""

    spans_nodes: bool
    has_queues: bool  # Whether NodeClass.queue means anything.
    passed_variables: tuple[str, ...]  # Prefixes of the variables that the system sets for a job and a task must see.
    id_variable: str | None  # The one that holds a native job's id.
    node_variable: str | None  # The one that holds its node's name, where that may differ from the host's.
    control_commands: tuple[str, ...]  # The clients by which a running job can requeue, hold or cancel itself.

    async def describe(self) -> Description:
        """The nodes that this account, or anybody if it serves everyone, may use, even those down just now."""

    async def free(self) -> Mapping[str, Amounts]:
        """What each node that takes jobs has free, by node name, in one query."""

    def script(self, job: NativeRequest) -> str:
        """The text that `submit` hands over, given the last description. Raises JobRefused if there can be none."""

    def on_every_node(self, argv: list[str], nodes: int) -> list[str]:
        """What a job of `nodes` nodes runs to start `argv` once on each, with all that the job has there.

        One copy's end does not stop the others, and the command ends with the last. The copies need not inherit its
        environment or its folder. It goes by the last description, and raises JobRefused if the system has no way.
        """

    async def submit(self, job: NativeRequest) -> str:
        """Return the native id. May raise JobRefused or PoolFull."""

    async def survey(self, known: Collection[str] = ()) -> list[NativeJob]:
        """The listed jobs that have our tag prefix or an id in `known`, in one query. An id may have been reused."""

    async def direct_jobs(self, accounts: Collection[str], known: Collection[str] = ()) -> list[DirectJob]:
        """All users' running jobs that are charged to one of `accounts` and are not in `survey(known)`, in one query.

        An account is what NativeRequest.account is passed down as, and comes back spelt as it was asked for. Each
        running task of an array is a job.
        """

    async def history(self, ids: Collection[str]) -> list[NativeJob]:
        """How jobs that have left the listing ended, whatever their tags, in one query.

        Those that the pool has forgotten are left out. The only unended states here are ERROR, for a job that was
        removed in that state or by its site's policy, and ENDING, while its record may still be on its way.
        """

    async def cancel(self, ids: Collection[str]) -> None:
        """Remove jobs that the caller knows to be ours, without listing any. One that has gone is not an error."""

    async def update(self, native_id: str, job: NativeRequest) -> None:
        """Make a pending job ask for what `job` does, keeping its place. Raises JobRefused if it cannot be done.

        The caller knows that the job is ours and has not passed the gate. No listing is made.
        """
