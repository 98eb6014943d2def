"""How far a DAG has come. It is part of the job's record."""

from msgspec import Struct

from anyq.core.ranges import Ranges


class Flow(Struct, kw_only=True, omit_defaults=True):
    """A node has passed when all its tasks are in `done`."""

    blocked: Ranges = []  # Tasks whose turn has not come. In a finished job, those whose turn never came.
    kept: Ranges = []  # Those of them that are to be held when it comes.
    done: Ranges = []  # Also tasks that were skipped, or that a POST script forgave.
    failed: Ranges = []
    failed_nodes: Ranges = []
    tries: dict[int, int] = {}  # By node: how many of its retries it has used.
    returns: dict[int, int] = {}  # By node: how its job failed, until its POST script has spoken.
    aborted_by: int | None = None  # A node.
    succeeded: bool | None = None  # The word of the final node, or of an abort, which overrules the tasks'.
