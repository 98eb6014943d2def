"""Other anyq servers: as pools of this one, and under [peers] as its users."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from anyq.config.pools import POOL_NAME, BatchConfig
from anyq.config.server import Address
from anyq.config.values import Positive, convert
from anyq.errors import InputError

Depth = Literal["totals", "queues", "classes"]

_OF_BATCH_SYSTEMS = ("ssh", "ssh_options", "deputy", "options", "partitions", "resource_names", "memory_unit")


class PeerPoolConfig(BatchConfig, kw_only=True):
    invitation: str
    server_address: Address | None = None
    depth: Depth = "classes"
    queue: Annotated[str, Meta(min_length=1)] | None = None
    system: Literal["slurm", "htcondor", "gridengine", "pbs", "lsf"] | None = None
    leased: bool = False
    mode: Literal["forward", "pilot", "auto"] = "forward"

    def __post_init__(self) -> None:
        for key in [each for each in _OF_BATCH_SYSTEMS if getattr(self, each)]:
            raise ValueError(f"{key} is for batch systems, and means nothing to a pool of kind anyq")
        if self.folder != BatchConfig(kind=self.kind).folder:
            raise ValueError("the peer chooses the folder; remove `folder`")
        if not os.path.isabs(self.invitation):
            raise ValueError("the invitation must be the absolute path of a file from `anyq peer invite`")
        if self.depth != "classes" and (self.leased or self.mode != "forward"):
            raise ValueError('leased nodes and pilots need depth = "classes"')
        if self.leased and self.system:
            raise ValueError("leased nodes are in no batch system; remove `system`")
        if self.leased:  # Jobs wait here for them, in this server's order.
            self.backlog = 0

    @property
    def is_away(self) -> bool:
        return True


class PeerConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    users: list[str] = []  # Who have the same name on both sides.
    rename: dict[str, str] = {}
    onward: list[str] = []  # Pools of kind anyq to which its jobs may be passed on.
    max_jobs: Positive = 10_000
    generation: Positive = 1  # Another number voids its invitation.

    def __post_init__(self) -> None:
        if not self.users and not self.rename:
            raise ValueError('say whom it may act for, as in users = ["ana"] or rename = { bo = "bob" }')
        if "root" in (*self.users, *self.rename.values()):
            raise ValueError("a peer never acts as root")


def read_peers(tables: dict[str, Any], pools: Mapping[str, object]) -> dict[str, PeerConfig]:
    for name in [each for each in tables if not POOL_NAME.fullmatch(each)]:
        raise InputError(f"peers.{name}: a peer's name has only letters, digits, '_', '.' and '-'")
    peers = {name: convert(table, PeerConfig, f"peers.{name}") for name, table in tables.items()}
    for name, peer in peers.items():
        for pool in [each for each in peer.onward if not isinstance(pools.get(each), PeerPoolConfig)]:
            raise InputError(f'peers.{name}.onward: there is no pool {pool!r} of kind "anyq"')
    return peers
