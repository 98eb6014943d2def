"""What an agent says of itself, and the node that it thereby is."""

import sys
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from anyq import images
from anyq.adtext import quote
from anyq.agent import attributes
from anyq.agent.recipe import Json
from anyq.config import BatchConfig, MachineConfig, PoolConfig
from anyq.config.clouds import CloudConfig
from anyq.config.pools import Scavenge
from anyq.core import fit, lanes
from anyq.core.model import Demand, Job, host_name
from anyq.core.state import Pool, State
from anyq.errors import UnavailableError
from anyq.matching import ads
from anyq.nodes import Ad, Amounts, NodeClass

ENFORCED = "AnyqEnforced"
SHARED_MAX_PROCESSES = 4096  # For each task, with its threads, so that none can use up the machine's ids.

Attributes = Annotated[
    dict[Annotated[str, Meta(pattern=attributes.NAME)], Annotated[str, Meta(pattern=attributes.VALUE)]],
    Meta(max_length=attributes.MAX_ATTRIBUTES),
]


class Facts(Struct):
    arch: str
    release: dict[str, str]
    cpus: int
    memory_mib: int
    disk_mib: int
    gpus: list[str]
    gpu_models: list[str]
    depot: str | None = None  # Of an agent that was started by hand on another host.
    stated: dict[str, int] = {}  # On its command line.
    containers: list[str] = []  # The runtimes that work there.
    user: str | None = None  # That it runs as.
    cgroups: list[str] = []  # The controllers that it has.
    scavenges: bool = False
    attributes: Attributes = {}


class Hello(Struct):
    protocol: int
    instance: str
    pool: str
    node: str
    pid: int
    facts: Facts
    sequence: int
    holdings: lanes.Holdings
    bundle: str = ""  # The name of the file that it runs.


def terms(config: PoolConfig, hello: Hello, capacity: Amounts, is_shared: bool) -> Json:
    """What the pool's configuration asks of an agent. A pilot's cgroups are its batch system's."""
    own = config if isinstance(config, MachineConfig) else MachineConfig(kind=config.kind, cgroups=False)
    scavenge = own.scavenge or (Scavenge() if hello.facts.scavenges and own is config else None)
    protects_others = is_shared or scavenge is not None
    return {
        "cpus": capacity["cpus"],
        "memory_mib": capacity.get("memory_mib"),
        "memory_limit": config.memory_limit or ("hard" if protects_others else "soft"),
        "cgroups": own.cgroups,
        "pin": own.pin,
        "max_processes": own.max_processes or (SHARED_MAX_PROCESSES if protects_others else None),
        "scavenge": scavenge and msgspec.to_builtins(scavenge, enc_hook=float),
    }


def _enforced(facts: Facts, asked: Json) -> Ad:
    """What the agent does of what is asked."""
    has, is_hard = facts.cgroups if asked["cgroups"] else [], asked["memory_limit"] == "hard"
    features = {
        "user": facts.user == "root",
        f"{asked['memory_limit']} memory": "memory" in has,
        "sampled memory": is_hard and "memory" not in has,
        "cpu weight": "cpu" in has,
        "pinning" if "cpuset" in has else "affinity": asked["pin"],
        "process count": asked["max_processes"] and "pids" in has,
        "freezing": "freezer" in has,
        "scavenging": asked["scavenge"],
    }
    return {ENFORCED: quote(",".join(name for name, is_done in features.items() if is_done))}


def _requirements(facts: Facts, asked: Json, is_shared: bool) -> Ad:
    clauses = [f"TARGET.Owner =?= {quote(facts.user or '')}"] if is_shared and facts.user != "root" else []
    if scavenge := asked["scavenge"]:
        clauses.append("TARGET.RequestWholeNode =!= true")
        clauses += ["TARGET.ContainerImage =!= undefined"] if scavenge["containers_only"] else []
    return {"Requirements": ads.both(*clauses)} if clauses else {}


def machine(hello: Hello, config: MachineConfig, is_shared: bool) -> tuple[NodeClass, list[str]]:
    """The node as its configuration has it, and the names of its GPUs."""
    facts = hello.facts
    if isinstance(config.gpus, int):
        gpus = facts.gpus[: config.gpus] if config.gpus <= len(facts.gpus) else list(map(str, range(config.gpus)))
    else:
        gpus = facts.gpus if config.gpus is None else list(dict.fromkeys(map(str, config.gpus)))
    capacity = {
        **{name.lower(): count for name, count in config.resources.items()},
        "cpus": facts.stated.get("cpus") or config.cpus or facts.cpus,
        "memory_mib": int(facts.stated.get("memory_mib") or config.memory or facts.memory_mib),
        "disk_mib": int(config.disk or facts.disk_mib),
        "gpus": len(gpus),
    }
    asked = terms(config, hello, capacity, is_shared)
    ad = _platform(facts, config) | {"Features": quote(",".join(config.features))}
    ad |= _enforced(facts, asked) | _requirements(facts, asked, is_shared)
    ad |= {"GPUTypes": quote(config.gpu_type)} if config.gpu_type else {}
    ad |= {"Rank": config.rank} if config.rank else {}
    if facts.attributes:  # Most names and values are those of many nodes.
        stated = facts.attributes.items()
        ad = ads.overlay(ad, {sys.intern(n): sys.intern(text) for n, text in stated if not attributes.is_reserved(n)})
    return NodeClass(name=hello.node, capacity=capacity, ad=ad, nodes={hello.node: {}}), gpus


def in_pilot(
    state: State, hello: Hello, pool: Pool, config: BatchConfig, job: Job, demand: Demand, is_shared: bool
) -> tuple[NodeClass, list[str]]:
    """It has the pilot's share of the node, and the whole node's ad, which is what tasks were matched against."""
    host, capacity = host_name(hello.node), dict(fit.layout(demand, pool).piece)
    queue, short = next(iter(demand.queues), None), host.partition(".")[0]
    rows = pool.rows_by_name.get(host) or [
        row
        for name, rows in pool.rows_by_name.items()
        if name.rpartition("@")[2].partition(".")[0] == short
        for row in rows
    ]
    fits = fit.fitting(state, state.shapes[job.parts[0][1]])
    node = max(
        (state.nodes[row] for row in rows), key=lambda each: (each.kind.queue == queue, fits[each.row]), default=None
    )
    unknown = NodeClass(name=host, capacity=capacity, ad=_platform(hello.facts, config), nodes={host: {}})
    kind, name = (node.kind, node.name) if node else (unknown, host)
    return _crew_node(hello, pool, config, job, demand, is_shared, kind, name, capacity)


def in_vm(
    hello: Hello, pool: Pool, config: CloudConfig, job: Job, demand: Demand, is_shared: bool
) -> tuple[NodeClass, list[str]]:
    """It is what its flavour promised, which is what tasks were matched against, whatever its kernel keeps."""
    if (kind := next((each for each in pool.classes if each.name == job.vm.flavour), None)) is None:
        raise UnavailableError("its flavour is not known yet")  # So it is not refused, and calls again.
    return _crew_node(hello, pool, config, job, demand, is_shared, kind, kind.name, dict(kind.capacity))


def _crew_node(
    hello: Hello,
    pool: Pool,
    config: PoolConfig,
    job: Job,
    demand: Demand,
    is_shared: bool,
    kind: NodeClass,
    name: str,
    capacity: Amounts,
) -> tuple[NodeClass, list[str]]:
    gpus, queue = hello.facts.gpus[: capacity.get("gpus", 0)], next(iter(demand.queues), None)
    gpus = gpus if len(gpus) == capacity.get("gpus", 0) else list(map(str, range(capacity["gpus"])))
    ad = ads.node_ad(kind, name, pool.name, config.kind, config.site_ad(), config.requirements)
    ad |= _enforced(hello.facts, terms(config, hello, capacity, is_shared))
    lease = None if job.pilot and job.pilot.origin else -job.id
    charge = fit.charge_of(demand, pool.terms)
    return NodeClass(
        name=hello.node, capacity=capacity, ad=ad, nodes={hello.node: {}}, queue=queue, charge=charge, lease=lease
    ), gpus


def _platform(facts: Facts, config: PoolConfig) -> Ad:
    model_words = [word for model in facts.gpu_models for word in model.lower().replace("-", " ").split()]
    ad = {"Arch": quote(facts.arch), "OpSys": '"LINUX"', "GPUTypes": quote(",".join(model_words))}
    ad["ContainerRuntimes"] = quote(",".join(images.offered(facts.containers, config.containers)))
    major = facts.release.get("VERSION_ID", "").partition(".")[0]
    if not major.isdigit() or "ID" not in facts.release:
        return ad
    spellings = {"rhel": "RedHat", "centos": "CentOS", "almalinux": "AlmaLinux", "opensuse-leap": "openSUSE"}
    name = spellings.get(facts.release["ID"], facts.release["ID"].capitalize())
    return ad | {"OpSysName": quote(name), "OpSysMajorVer": str(int(major)), "OpSysAndVer": quote(name + major)}
