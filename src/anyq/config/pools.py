"""The tables under [pools]."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from anyq.adtext import quote
from anyq.config.values import Count, Delay, Mib, Name, Positive, Seconds
from anyq.nodes import Ad

POOL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Expression(Struct, forbid_unknown_fields=True):
    expr: str


Attributes = dict[Name, bool | int | float | str | list[str] | Expression]


class SimulatedNodes(Struct, kw_only=True, forbid_unknown_fields=True):
    nodes: Annotated[int, Meta(ge=1, le=10**6)] = 1
    cpus: Positive | None = None
    memory: Mib | None = None
    gpus: Count = 0
    partition: str | None = None
    max_time: Seconds | None = None
    attributes: Attributes = {}

    def ad(self) -> Ad:
        return {name: _expression(value) for name, value in self.attributes.items()}


class Simulated(SimulatedNodes, kw_only=True):
    """What `anyq simulate` takes a pool to be like. The server ignores it."""

    more: list[SimulatedNodes] = []
    queue_delay: Delay = Delay(0)
    node_fails_every: Seconds | None = None
    repair: Seconds = Seconds(600)


class Scavenge(Struct, kw_only=True, forbid_unknown_fields=True):
    """When tasks give way to a machine's own work."""

    max_load: Annotated[float, Meta(ge=0, le=1)] = 0.5
    max_pressure: Annotated[float, Meta(ge=0, le=100)] = 10
    min_free_memory: Mib | None = None
    suspend_after: Delay = Delay(5)
    evict_after: Delay = Delay(600)
    resume_after: Delay = Delay(60)
    containers_only: bool = False


class PoolConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    kind: str
    attributes: Attributes = {}
    simulate: Simulated | None = None
    requirements: str | None = None
    software: list[str] = []
    containers: list[Literal["podman", "docker", "apptainer"]] | None = None
    disconnect_grace: Seconds | None = None
    memory_limit: Literal["hard", "soft"] | None = None

    @property
    def is_away(self) -> bool:
        """Whether its nodes may have other disks and software than this host."""
        return False

    def site_ad(self) -> Ad:
        return {name: _expression(value) for name, value in self.attributes.items()}

    def _stated_runtimes(self) -> Ad:
        """For pools whose nodes are matched before any agent has looked at them."""
        return {} if self.containers is None else {"ContainerRuntimes": quote(",".join(self.containers))}

    def expressions(self) -> Ad:
        """Every expression that the site wrote, by key."""
        found = {f"attributes.{name}": text for name, text in self.site_ad().items()}
        return found | ({"requirements": self.requirements} if self.requirements is not None else {})


class MachineConfig(PoolConfig, kw_only=True):
    cpus: Positive | None = None
    memory: Mib | None = None
    disk: Mib | None = None
    gpus: Annotated[int, Meta(ge=0, le=1024)] | list[str | int] | None = None
    gpu_type: str | None = None
    resources: dict[Name, Count] = {}
    features: list[str] = []
    rank: str | None = None
    cgroups: bool = True
    pin: bool = False
    max_processes: Annotated[int, Meta(ge=1, le=4_000_000)] | None = None
    scavenge: Scavenge | None = None

    def expressions(self) -> Ad:
        return super().expressions() | ({"rank": self.rank} if self.rank is not None else {})


class LocalConfig(MachineConfig, kw_only=True):
    pass


class AgentsConfig(MachineConfig, kw_only=True):
    shares_software: bool = False

    @property
    def is_away(self) -> bool:
        return True


class BatchConfig(PoolConfig, kw_only=True):
    mode: Literal["forward", "pilot", "auto"] = "auto"
    account: str | None = None
    dedicated: bool = False
    partitions: list[str] = []
    options: list[str] = []
    max_jobs: Positive = 1000
    backlog: Count = 50
    poll_interval: Seconds = Seconds(10)
    command_timeout: Seconds = Seconds(60)
    submits_per_second: Annotated[float, Meta(gt=0)] = 10
    budget_core_hours: Annotated[float, Meta(ge=0)] | None = None
    max_pilots: Positive = 20
    pilot_cpus: Positive | None = None
    pilot_nodes: Positive = 1
    pilot_time: Seconds = Seconds(3600)
    pilot_idle: Seconds = Seconds(20)
    pilot_connect_timeout: Seconds = Seconds(45)
    ssh: Annotated[str, Meta(min_length=1)] | None = None
    ssh_options: list[str] = []
    setup: list[str] | str = []
    python: str | None = None
    folder: str = "~/.anyq"
    shares_software: bool = False
    relay_listen: str | None = None
    deputy: str | None = None
    resource_names: dict[Name, Name] = {}
    memory_unit: Literal["KB", "MB", "GB", "TB"] | None = None

    @property
    def is_away(self) -> bool:
        return self.ssh is not None

    def site_ad(self) -> Ad:
        return self._stated_runtimes() | super().site_ad()

    @property
    def setup_lines(self) -> list[str]:
        return [self.setup] if isinstance(self.setup, str) else self.setup


def _expression(value: bool | int | float | str | list[str] | Expression) -> str:
    if isinstance(value, Expression):
        return value.expr
    if isinstance(value, list):
        return "{" + ", ".join(map(quote, value)) + "}"
    return quote(value) if isinstance(value, str) else str(value).lower()
