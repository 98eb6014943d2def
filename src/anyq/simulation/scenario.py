"""The site that a trace is tried on, and the jobs that the trace's records are to it."""

import asyncio
from collections import Counter
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from anyq import config as configuration
from anyq.adtext import quote
from anyq.agent import facts
from anyq.clouds.cloud import Flavour
from anyq.config import BatchConfig, Config, LocalConfig, MachineConfig, PoolConfig
from anyq.config.clouds import CloudConfig, LibvirtConfig
from anyq.config.pools import Simulated, SimulatedNodes
from anyq.core.model import Demand, PoolTerms
from anyq.errors import InputError
from anyq.nodes import NodeClass
from anyq.policy import charging, flavours, terms
from anyq.pools import registry
from anyq.pools.adapter import PoolUnreachable
from anyq.pools.runner import LocalRunner
from anyq.simulation.workload import PastJob, Workload
from anyq.spec import Request
from anyq.units import counted


class Scenario(Struct):
    name: str
    config: Config
    classes: dict[str, list[NodeClass]]
    only_cores: bool = False  # Jobs need nothing else, and any will do.
    pools_of_sites: dict[str, str] = {}

    def pool_terms(self) -> list[PoolTerms]:
        adapters = {
            name: registry.make_adapter(pool.kind, LocalRunner(), "simulated-")
            for name, pool in self.config.pools.items()
            if isinstance(pool, BatchConfig)
        }
        return [terms.pool_terms(self.config, name, adapters.get(name)) for name in self.config.pools]

    def under(self, rules: str) -> "Scenario":
        """Rules that ignore allocations cannot guarantee them."""
        config = replace(self.config, policy=replace(self.config.policy, rules=rules))
        if rules in ("easy", "fifo"):
            config.groups = {name: replace(group, reclaim=None) for name, group in config.groups.items()}
            config.policy.reclaim = None
        return replace(self, config=config)


def of_cores(cpus: int) -> Scenario:
    config = Config({"cores": LocalConfig(kind="local", cpus=cpus)})
    return Scenario(counted(cpus, "core"), config, {"cores": [_cores("cores", cpus)]}, only_cores=True)


def of_sites(cpus: int, workload: Workload) -> Scenario:
    """Each site of the trace keeps its own jobs, and has cores in proportion to their work."""
    work, widest = Counter[str](), Counter[str]()
    for job in workload.jobs:
        work[job.site] += int(job.run_s * job.cpus)
        widest[job.site] = max(widest[job.site], job.cpus)
    sizes = {site: max(widest[site], round(cpus * done / (work.total() or 1))) for site, done in work.items()}
    names = {site: f"site{number}" for number, site in enumerate(sizes)}
    config = Config({names[site]: LocalConfig(kind="local", cpus=size) for site, size in sizes.items()})
    classes = {names[site]: [_cores(names[site], size)] for site, size in sizes.items()}
    return Scenario(counted(len(sizes), "site"), config, classes, True, names)


def _cores(name: str, cpus: int) -> NodeClass:
    return NodeClass(name=name, capacity={"cpus": cpus}, ad={}, nodes={name: {}})


def of_file(path: str) -> Scenario:
    if not Path(path).is_file():
        raise InputError(f"{path}: there is no such file")
    config = configuration.read(path)
    try:
        if not config.pools:
            raise InputError("it has no pools; add one, or give --cpus instead")
        terms.site_terms(config)
        classes = {name: _classes(name, pool) for name, pool in config.pools.items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    sites = {name.removeprefix("site").lstrip("-_"): name for name in config.pools} | {
        name: name for name in config.pools
    }
    return Scenario(Path(path).name, config, classes, False, {site: name for site, name in sites.items() if site})


def _classes(name: str, pool: PoolConfig) -> list[NodeClass]:
    stated = pool.simulate or Simulated()
    if isinstance(pool, CloudConfig):
        return [flavours.node_class(each) for each in _flavours(name, pool, stated)]
    if isinstance(pool, BatchConfig) and stated.cpus is None and not stated.more:
        return _discovered(name, pool)
    sets = [stated] * (stated.cpus is not None or not stated.more) + stated.more
    return [_class(name, f"{name}-{n}" if len(sets) > 1 else name, pool, each) for n, each in enumerate(sets)]


def _flavours(name: str, pool: CloudConfig, stated: Simulated) -> list[Flavour]:
    """No cloud is asked."""
    if isinstance(pool, LibvirtConfig):
        sizes = {each: SimulatedNodes(cpus=size.cpus, memory=size.memory) for each, size in pool.flavours.items()}
    else:
        sets = [stated] * (stated.cpus is not None) + stated.more
        names = pool.flavour_names or [f"flavour-{number + 1}" for number in range(len(sets))]
        if not sets or len(sets) != len(names) or not all(each.cpus and each.memory for each in sets):
            raise InputError(
                f"pools.{name}.simulate: give the size of each of its flavours, in their order, as in "
                'simulate = { cpus = 2, memory = "8G", more = [{ cpus = 8, memory = "32G" }] }'
            )
        sizes = dict(zip(names, sets, strict=True))
    return [
        Flavour(
            name=each,
            cpus=size.cpus or 1,
            memory_mib=int(size.memory or 0),
            gpus=size.gpus,
            price_per_hour=pool.prices.get(each, 0),
        )
        for each, size in sizes.items()
    ]


def _class(pool_name: str, name: str, pool: PoolConfig, stated: SimulatedNodes) -> NodeClass:
    """Memory that nobody states is no obstacle."""
    cpus, memory_mib, gpus, ad, resources = stated.cpus, stated.memory, stated.gpus, stated.ad(), dict[str, int]()
    if isinstance(pool, MachineConfig):
        cpus = cpus or pool.cpus or (facts.describe()["cpus"] if isinstance(pool, LocalConfig) else None)
        memory_mib, gpus = (
            memory_mib or pool.memory,
            gpus or (len(pool.gpus) if isinstance(pool.gpus, list) else pool.gpus or 0),
        )
        ad = {"Features": quote(",".join(pool.features))} | ({"Rank": pool.rank} if pool.rank else {}) | ad
        resources = {each.lower(): count for each, count in pool.resources.items()}
    if cpus is None:
        raise InputError(f"pools.{pool_name}.simulate: say what its nodes are like, as in {_EXAMPLE}")
    return NodeClass(
        name=name,
        capacity=resources | {"cpus": cpus, "gpus": gpus} | ({"memory_mib": int(memory_mib)} if memory_mib else {}),
        ad={"Arch": '"X86_64"', "OpSys": '"LINUX"'} | ad,
        nodes={f"{name}-{number}": {} for number in range(stated.nodes)},
        queue=stated.partition,
        max_time_s=None if stated.max_time is None else int(stated.max_time),
    )


_EXAMPLE = 'simulate = { nodes = 100, cpus = 8, memory = "16G" }'


def _discovered(name: str, pool: BatchConfig) -> list[NodeClass]:
    try:
        if pool.is_away:
            raise PoolUnreachable("it is on another host")
        classes = asyncio.run(registry.make_adapter(pool.kind, LocalRunner(), "simulated-").describe()).classes
    except PoolUnreachable as error:
        raise InputError(
            f"pools.{name}: its nodes cannot be looked up ({error}); say what they are like, as in {_EXAMPLE}"
        ) from error
    return [kind for kind in classes if not pool.partitions or kind.queue in pool.partitions]


class Translator:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.config = scenario, scenario.config
        classes = [kind for each in scenario.classes.values() for kind in each]
        self.clouds = [name for name, pool in self.config.pools.items() if isinstance(pool, CloudConfig)]
        self.widest = max((kind.capacity["cpus"] for kind in classes), default=0)
        self.has_memory = all("memory_mib" in kind.capacity for kind in classes)
        self.queues = {kind.queue for kind in classes} | self.config.queues.keys()
        self.queues |= {habit.partition for habit in self.config.habits}

    def cloud_of(self, job: PastJob) -> str:
        pool = self.scenario.pools_of_sites.get(job.site)
        return pool if pool in self.clouds else self.clouds[0]

    def demand(self, job: PastJob) -> Demand:
        """As it is submitted, in the group that the server would choose."""
        config, request = self.config, Request(cpus=job.cpus)
        if job.time_s:
            request["time_s"] = job.time_s
        if not self.scenario.only_cores:
            stated = {"memory_mib": job.memory_mib * self.has_memory, "gpus": job.gpus, "whole_node": job.whole_node}
            stated |= (
                {"nodes": job.nodes or 0} if (job.nodes or 0) > 1 else {"ranks": job.cpus * (job.cpus > self.widest)}
            )
            request |= {name: amount for name, amount in stated.items() if amount}  # type: ignore[typeddict-item]
        is_lease = job.is_lease and bool(self.clouds)
        pool = self.cloud_of(job) if is_lease else self.scenario.pools_of_sites.get(job.site)
        demand = Demand(
            owner=job.user,
            request=request,
            pools=[pool] if pool else [],
            queues=[job.queue] if job.queue in self.queues else [],
            nice=job.nice,
            preemptible=job.preemptible,
            is_staged=True,
            is_pilot=is_lease,
        )
        named = next((each for each in (job.group, job.group.removeprefix("group_")) if each in config.groups), None)
        group = named or charging.group_of_account(config, job.group) or charging.home_group(config, job.user)
        return replace(demand, group=group)
