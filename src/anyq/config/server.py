"""The [server] table."""

from typing import Annotated

from msgspec import Meta, Struct, field

from anyq.config.values import Count, Mib, Positive
from anyq.paths import SHARED_SOCKET

Address = Annotated[str, Meta(pattern=r"^([^:\s]+|\[[0-9a-fA-F:]+\](?=:))(:[0-9]{1,5})?\Z")]
HostName = Annotated[str, Meta(pattern=r"^([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?\Z")]


class Https(Struct, kw_only=True, forbid_unknown_fields=True):
    listen: Address
    certificate: str
    key: str


class ServerConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    listen: Address | None = None
    name: HostName | None = None
    store: str | None = None
    logout_ends_processes: bool | None = None
    shared: bool = False
    socket: str = SHARED_SOCKET
    https: Https | None = None
    administrators: list[str] = []
    users: list[str] = field(default_factory=lambda: ["@anyq-users"])
    min_uid: Positive = 1000
    requests_per_second: Count = 200
    storage_per_user: Mib = Mib(4096)

    def __post_init__(self) -> None:
        if self.store is not None and not self.store.startswith(("postgresql://", "postgres://")):
            raise ValueError("write `store` as postgresql://USER@HOST/DATABASE, or leave it out for SQLite")
        if self.name is not None and ":" not in (self.listen or ""):
            raise ValueError('with `name`, every host must use one port, so state it: listen = "0.0.0.0:7440"')
