"""anyq.toml, read whole."""

import tomllib
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from anyq.config.kinds import for_systems, read_pool
from anyq.config.peers import PeerConfig, read_peers
from anyq.config.policy import (
    DrainConfig,
    GroupConfig,
    LeasesConfig,
    PolicyConfig,
    PreemptionConfig,
    QueueConfig,
    UserConfig,
    read_groups,
    read_users,
)
from anyq.config.pools import AgentsConfig, BatchConfig, LocalConfig, MachineConfig, PoolConfig
from anyq.config.routes import Habit, RouteConfig, check_habits, read_routes
from anyq.config.server import ServerConfig
from anyq.config.signin import SignInConfig
from anyq.config.upkeep import UpkeepConfig
from anyq.config.values import convert
from anyq.errors import InputError
from anyq.nodes import Ad

__all__ = ["AgentsConfig", "BatchConfig", "Config", "LocalConfig", "MachineConfig", "PoolConfig", "for_systems", "read"]


class Config(Struct):
    pools: dict[str, PoolConfig]
    server: ServerConfig = field(default_factory=ServerConfig)
    groups: dict[str, GroupConfig] = {}  # Parents first.
    users: dict[str, UserConfig] = {}
    queues: dict[str, QueueConfig] = {}
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    preemption: PreemptionConfig = field(default_factory=PreemptionConfig)
    drain: DrainConfig = field(default_factory=DrainConfig)
    leases: LeasesConfig = field(default_factory=LeasesConfig)
    routes: dict[str, RouteConfig] = {}
    peers: dict[str, PeerConfig] = {}
    habits: list[Habit] = []
    signin: SignInConfig = field(default_factory=SignInConfig)
    upkeep: UpkeepConfig = field(default_factory=UpkeepConfig)

    def expressions(self) -> Ad:
        """Every expression that the site wrote, by key."""
        found: dict[str, str | None] = {
            f"pools.{name}.{key}": text for name, pool in self.pools.items() for key, text in pool.expressions().items()
        }
        found |= {"policy.order": self.policy.order, "policy.rank": self.policy.rank}
        found |= {"preemption.when": self.preemption.when, "drain.requirements": self.drain.requirements}
        for name, route in self.routes.items():
            found |= {f"routes.{name}.{key}": text for key, text in route.expressions().items()}
        for number, habit in enumerate(self.habits):
            found |= {f"habits[{number}].{key}": text for key, text in habit.expressions().items()}
        return {key: text for key, text in found.items() if text is not None}


class _File(Struct, forbid_unknown_fields=True):
    pools: dict[str, Any] = {}
    groups: dict[str, Any] = {}
    users: dict[str, Any] = {}
    queues: dict[str, Any] = {}
    server: ServerConfig = field(default_factory=ServerConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    preemption: PreemptionConfig = field(default_factory=PreemptionConfig)
    drain: DrainConfig = field(default_factory=DrainConfig)
    leases: LeasesConfig = field(default_factory=LeasesConfig)
    routes: dict[str, Any] = {}
    peers: dict[str, Any] = {}
    habits: list[Habit] = []
    signin: SignInConfig = field(default_factory=SignInConfig)
    upkeep: UpkeepConfig = field(default_factory=UpkeepConfig)


def read(path: str) -> Config:
    """A file that is absent has no pools."""
    try:
        file = convert(tomllib.loads(Path(path).read_text("utf-8-sig")), _File, "")
        pools = {name: read_pool(name, table) for name, table in file.pools.items()}
        users = read_users(file.users)
        queues = {name: convert(table, QueueConfig, f"queues.{name}") for name, table in file.queues.items()}
        routes = read_routes(file.routes)
        queues = {name: QueueConfig() for route in routes.values() for name in route.named_queues()} | queues
        check_habits(file.habits)
        tables: dict[str, Any] = {"pools": pools, "groups": read_groups(file.groups), "users": users, "queues": queues}
        tables |= {"routes": routes, "peers": read_peers(file.peers, pools)}
        return Config(**asdict(file) | tables)
    except FileNotFoundError:
        return Config({})
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: it is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
