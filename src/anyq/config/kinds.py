"""Which table each kind of pool has."""

from typing import Any

from anyq.config.clouds import Ec2Config, LibvirtConfig, OpenStackConfig
from anyq.config.peers import PeerPoolConfig
from anyq.config.pools import POOL_NAME, AgentsConfig, BatchConfig, LocalConfig, PoolConfig
from anyq.config.values import convert
from anyq.errors import InputError

_KINDS: dict[str, type[PoolConfig]] = {"local": LocalConfig, "agents": AgentsConfig}
_KINDS |= dict.fromkeys(("slurm", "htcondor", "gridengine", "pbs", "lsf"), BatchConfig)
_KINDS |= {"libvirt": LibvirtConfig, "openstack": OpenStackConfig, "ec2": Ec2Config, "anyq": PeerPoolConfig}


def for_systems(kinds: list[str]) -> dict[str, PoolConfig]:
    """What holds when no pool is configured: this host's batch systems, or else the host itself."""
    return {kind: _KINDS[kind](kind=kind) for kind in kinds or ["local"]}


def read_pool(name: str, table: Any) -> PoolConfig:
    if not isinstance(table, dict):
        raise InputError(f"pools.{name}: expected a table; write each pool under a heading like [pools.NAME]")
    if not POOL_NAME.fullmatch(name):
        raise InputError(f"pools.{name}: a pool's name has only letters, digits, '_', '.' and '-'")
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        problem = "it is missing" if kind is None else f"{kind!r} is not known"
        raise InputError(f"pools.{name}.kind: {problem}; the kinds are {', '.join(_KINDS)}")
    return convert(table, _KINDS[kind], f"pools.{name}")
