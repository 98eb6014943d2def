"""The [server] table."""

from typing import Annotated

from msgspec import Meta, Struct, field

from anyq.config.values import Count, Positive
from anyq.paths import SHARED_SOCKET

Address = Annotated[str, Meta(pattern=r"^([^:\s]+|\[[0-9a-fA-F:]+\](?=:))(:[0-9]{1,5})?\Z")]


class Https(Struct, kw_only=True, forbid_unknown_fields=True):
    listen: Address
    certificate: str
    key: str


class ServerConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    listen: Address | None = None
    logout_ends_processes: bool | None = None
    shared: bool = False
    socket: str = SHARED_SOCKET
    https: Https | None = None
    administrators: list[str] = []
    users: list[str] = field(default_factory=lambda: ["@anyq-users"])
    min_uid: Positive = 1000
    requests_per_second: Count = 200
