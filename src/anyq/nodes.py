"""Capacity as pools publish it."""

from msgspec import Struct

Ad = dict[str, str]  # ClassAd attribute names, and their expressions as text.
Amounts = dict[str, int]  # "cpus", "memory_mib", "disk_mib", "gpus", and named resources in lower case.


class NodeClass(Struct, frozen=True, kw_only=True):
    """The nodes of a pool that are alike."""

    name: str
    capacity: Amounts  # Of one node. Without "disk_mib", the pool does not say and nothing is promised.
    ad: Ad  # What they share, as it is when they are empty. `full_ad` adds what follows from the other fields.
    nodes: dict[str, Ad]  # Each node's name, and its differences from `ad`. A node may be in several queues.
    queue: str | None = None
    is_default: bool = True  # Whether a job that names no queue would go here natively.
    max_time_s: int | None = None
    max_nodes: int | None = None
    reserves_memory: bool = True  # If not, a request only makes a job wait until that much is unused.
    charge: str | None = None  # On a pilot: the account and native options that its tasks must have too.
    lease: int | None = None
