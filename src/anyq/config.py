"""anyq.toml: its keys, and errors that name them."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from anyq.adtext import quote
from anyq.errors import InputError
from anyq.limits import MAX_AMOUNT
from anyq.nodes import Ad
from anyq.units import parse_mib, parse_seconds

Count = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
Table = TypeVar("Table")

POOL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class Mib(int):
    """Written as a number of MiB, or like "16G"."""


class Seconds(float):
    """Written as a number of seconds, or like "2h"."""


class Expression(Struct, forbid_unknown_fields=True):
    expr: str


class PoolConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    kind: str
    attributes: dict[Name, bool | int | float | str | list[str] | Expression] = {}
    requirements: str | None = None
    software: list[str] = []
    disconnect_grace: Seconds | None = None

    @property
    def is_away(self) -> bool:
        """Whether its nodes may have other disks and software than this host."""
        return False

    def site_ad(self) -> Ad:
        return {name: _expression(value) for name, value in self.attributes.items()}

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

    @property
    def is_away(self) -> bool:
        return self.ssh is not None

    @property
    def setup_lines(self) -> list[str]:
        return [self.setup] if isinstance(self.setup, str) else self.setup


class ServerConfig(Struct, forbid_unknown_fields=True):
    listen: Annotated[str, Meta(pattern=r"^([^:\s]+|\[[0-9a-fA-F:]+\](?=:))(:[0-9]{1,5})?\Z")] | None = None
    logout_ends_processes: bool | None = None


_KINDS: dict[str, type[PoolConfig]] = {"local": LocalConfig, "agents": AgentsConfig}
_KINDS |= dict.fromkeys(("slurm", "htcondor", "gridengine", "pbs", "lsf"), BatchConfig)


class Config(Struct):
    pools: dict[str, PoolConfig]
    server: ServerConfig = field(default_factory=ServerConfig)


class _File(Struct, forbid_unknown_fields=True):
    pools: dict[str, Any] = {}
    server: dict[str, Any] = {}


def read(path: str) -> Config:
    """A file that is absent has no pools."""
    try:
        document = _convert(tomllib.loads(Path(path).read_text("utf-8-sig")), _File, "")
        pools = {name: _pool(name, table) for name, table in document.pools.items()}
        return Config(pools, _convert(document.server, ServerConfig, "server"))
    except FileNotFoundError:
        return Config({})
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: it is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error


def for_systems(kinds: list[str]) -> dict[str, PoolConfig]:
    """What holds when no pool is configured: this host's batch systems, or else the host itself."""
    return {kind: _KINDS[kind](kind=kind) for kind in kinds or ["local"]}


def _pool(name: str, table: Any) -> PoolConfig:
    if not isinstance(table, dict):
        raise InputError(f"pools.{name}: expected a table; write each pool under a heading like [pools.NAME]")
    if not POOL_NAME.fullmatch(name):
        raise InputError(f"pools.{name}: a pool's name has only letters, digits, '_', '.' and '-'")
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        problem = "it is missing" if kind is None else f"{kind!r} is not known"
        raise InputError(f"pools.{name}.kind: {problem}; the kinds are {', '.join(_KINDS)}")
    return _convert(table, _KINDS[kind], f"pools.{name}")


def _convert(table: dict[str, Any], kind: type[Table], prefix: str) -> Table:
    try:
        return msgspec.convert(table, kind, dec_hook=_quantity)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        key = prefix + "".join(re.findall(r"`\$([^`]*)`", place)).replace("[...]", "")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            known = "expr" if place else ", ".join(each.name for each in msgspec.structs.fields(kind))  # type: ignore[arg-type]
            key, problem = f"{key}.{unknown[1]}", f"unknown key; the keys here are {known}"
        elif key == "server.listen":
            problem = 'expected an address, as in "10.1.2.3", "0.0.0.0:7400" or "[::1]:7400"'
        elif "matching regex" in problem:
            problem = "a name has only letters, digits and '_', and starts with a letter"
        raise InputError(f"{key.lstrip('.')}: {problem[0].lower()}{problem[1:].replace('`', '')}") from error


def _quantity(kind: type, value: Any) -> Any:
    try:
        amount = (parse_mib if kind is Mib else parse_seconds)(value) if isinstance(value, str) else value
    except InputError as error:
        raise ValueError(str(error)) from error
    if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 < amount <= MAX_AMOUNT:
        raise ValueError("expected a positive number, or text like " + ('"16G"' if kind is Mib else '"30s"'))
    return kind(amount)


def _expression(value: bool | int | float | str | list[str] | Expression) -> str:
    if isinstance(value, Expression):
        return value.expr
    if isinstance(value, list):
        return "{" + ", ".join(map(quote, value)) + "}"
    return quote(value) if isinstance(value, str) else str(value).lower()
