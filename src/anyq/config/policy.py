"""The tables that state a site's policy."""

import re
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from anyq.config.values import Count, Delay, Mib, Seconds, convert, keys_of
from anyq.errors import InputError
from anyq.nodes import Amounts

GROUP_NAME = re.compile(r"[\w-]{1,64}")
MAX_GROUP_DEPTH = 10


class Allocation(Struct, kw_only=True, forbid_unknown_fields=True):
    cpus: Count | None = None
    memory: Mib | None = None
    gpus: Count | None = None

    def amounts(self) -> Amounts:
        stated = {"cpus": self.cpus, "memory_mib": self.memory, "gpus": self.gpus}
        return {name: int(amount) for name, amount in stated.items() if amount is not None}


class Limits(Allocation, kw_only=True):
    tasks: Count | None = None
    time: Seconds | None = None

    def amounts(self) -> Amounts:
        return super().amounts() | ({} if self.tasks is None else {"tasks": self.tasks})


class QueueConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    limits: Limits = field(default_factory=Limits)


class UserConfig(QueueConfig, kw_only=True):
    weight: Annotated[float, Meta(ge=1e-6, le=1e9)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None


class GroupConfig(UserConfig, kw_only=True):
    """What a subgroup does not state of `users`, `accounts`, `reclaim` and `priority`, it has from its parent."""

    allocation: Allocation = field(default_factory=Allocation)
    users: list[str | int] | None = None
    managers: list[str] = []
    accounts: dict[str, str] = {}
    reclaim: Seconds | None = None
    whole_node_evicts: Literal["nothing", "other groups", "everything"] = "nothing"


_GROUP_KEYS = keys_of(GroupConfig)


class PolicyConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    rules: str = "default"
    options: dict[str, Any] = {}
    half_life: Seconds = Seconds(86400)
    reclaim: Seconds | None = None
    order: str | None = None
    rank: str | None = None
    hold_time: Seconds = Seconds(300)
    hold_share: Annotated[float, Meta(ge=0, le=1)] = 0.25


class PreemptionConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    by: list[Literal["allocation", "nice", "group", "user", "priority"]] = []
    when: str | None = None
    min_run: Delay = Delay(0)
    signal: str | int = "TERM"
    grace: Delay = Delay(30)
    action: Literal["requeue", "suspend"] = "requeue"


class LeasesConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    term: Seconds = Seconds(30 * 3600)
    notice: Delay | None = None
    save_time: Delay | None = None
    hook: list[Annotated[str, Meta(min_length=1)]] = []


class DrainConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    requirements: str | None = None
    max_nodes: Count | None = None
    keep: Delay = Delay(4 * 3600)


def read_users(tables: dict[str, Any]) -> dict[str, UserConfig]:
    """What a user's table does not state, it has from [users."*"]."""
    users = {name: convert(table, UserConfig, f"users.{name}") for name, table in tables.items()}
    everyone = users.get("*", UserConfig())
    return {
        name: replace(everyone, **_stated(user) | {"limits": replace(everyone.limits, **_stated(user.limits))})
        for name, user in users.items()
    }


def _stated(table: Struct) -> dict[str, Any]:
    return {key: value for key, value in asdict(table).items() if value is not None}


def _is_subgroup(key: str, value: object) -> bool:
    """Not a misspelt key, such as `alocation`, whose table holds nothing that a group's would."""
    if key in _GROUP_KEYS or not isinstance(value, dict):
        return False
    return not (value and get_close_matches(key.lower(), _GROUP_KEYS)) or any(
        each in _GROUP_KEYS or isinstance(value[each], dict) for each in value
    )


def read_groups(tables: dict[str, Any]) -> dict[str, GroupConfig]:
    """[groups.a.b] and [groups."a.b"] are the same subgroup."""
    found, todo = dict[str, GroupConfig](), list(tables.items())
    for name, table in todo:
        steps = name.split(".")
        if not isinstance(table, dict):
            raise InputError(f"groups.{name}: expected a table; write each group under a heading like [groups.NAME]")
        if not all(map(GROUP_NAME.fullmatch, steps)) or len(steps) > MAX_GROUP_DEPTH:
            raise InputError(
                f"groups.{name}: a group's name has only letters, digits, '_' and '-', "
                f"and subgroups go {MAX_GROUP_DEPTH} deep at most"
            )
        if name in found:
            raise InputError(f"groups.{name}: it is there twice")
        children = {key: each for key, each in table.items() if _is_subgroup(key, each)}
        todo += [(f"{name}.{key}", each) for key, each in children.items()]
        own = {key: each for key, each in table.items() if key not in children}
        found[name] = convert(own, GroupConfig, f"groups.{name}")
    groups: dict[str, GroupConfig] = {}
    for name in found:
        parent = GroupConfig()
        for depth in range(1, name.count(".") + 2):
            each = ".".join(name.split(".")[:depth])
            parent = groups.get(each) or groups.setdefault(each, _inheriting(found.get(each) or GroupConfig(), parent))
    return groups


def _inheriting(group: GroupConfig, parent: GroupConfig) -> GroupConfig:
    group.users = parent.users if group.users is None else list(map(str, group.users))
    group.accounts, group.reclaim = parent.accounts | group.accounts, group.reclaim or parent.reclaim
    group.priority = parent.priority if group.priority is None else group.priority
    return group
