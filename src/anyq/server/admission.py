"""What an agent says of itself, and the node that it thereby is."""

from msgspec import Struct

from anyq.adtext import quote
from anyq.agent.recipe import Json
from anyq.config import BatchConfig, MachineConfig, PoolConfig
from anyq.core import fit, lanes
from anyq.core.model import Demand, Job, host_name
from anyq.core.state import Pool, State
from anyq.matching import ads
from anyq.nodes import Ad, NodeClass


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


class Hello(Struct):
    protocol: int
    instance: str
    pool: str
    node: str
    pid: int
    facts: Facts
    sequence: int
    holdings: lanes.Holdings


def terms(config: PoolConfig) -> Json:
    """What the pool's configuration asks of its agents."""
    return {}


def machine(hello: Hello, config: MachineConfig) -> tuple[NodeClass, list[str]]:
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
    ad = _platform(facts) | {"Features": quote(",".join(config.features))}
    ad |= {"GPUTypes": quote(config.gpu_type)} if config.gpu_type else {}
    ad |= {"Rank": config.rank} if config.rank else {}
    return NodeClass(name=hello.node, capacity=capacity, ad=ad, nodes={hello.node: {}}), gpus


def in_pilot(
    state: State, hello: Hello, pool: Pool, config: BatchConfig, job: Job, demand: Demand
) -> tuple[NodeClass, list[str]]:
    """It has the pilot's share of the node, and the whole node's ad, which is what tasks were matched against."""
    host, capacity = host_name(hello.node), dict(fit.layout(demand, pool).piece)
    gpus = hello.facts.gpus[: capacity.get("gpus", 0)]
    gpus = gpus if len(gpus) == capacity.get("gpus", 0) else list(map(str, range(capacity["gpus"])))
    queue, site = next(iter(demand.queues), None), config.site_ad()
    short = host.partition(".")[0]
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
    unknown = NodeClass(name=host, capacity=capacity, ad=_platform(hello.facts), nodes={host: {}})
    kind, name = (node.kind, node.name) if node else (unknown, host)
    ad = ads.node_ad(kind, name, pool.name, config.kind, site, config.requirements)
    lease = None if job.pilot and job.pilot.origin else -job.id
    charge = fit.charge_of(demand, pool.terms)
    return NodeClass(
        name=hello.node, capacity=capacity, ad=ad, nodes={hello.node: {}}, queue=queue, charge=charge, lease=lease
    ), gpus


def _platform(facts: Facts) -> Ad:
    model_words = [word for model in facts.gpu_models for word in model.lower().replace("-", " ").split()]
    ad = {"Arch": quote(facts.arch), "OpSys": '"LINUX"', "GPUTypes": quote(",".join(model_words))}
    ad["ContainerRuntimes"] = quote(",".join(facts.containers))
    major = facts.release.get("VERSION_ID", "").partition(".")[0]
    if not major.isdigit() or "ID" not in facts.release:
        return ad
    spellings = {"rhel": "RedHat", "centos": "CentOS", "almalinux": "AlmaLinux", "opensuse-leap": "openSUSE"}
    name = spellings.get(facts.release["ID"], facts.release["ID"].capitalize())
    return ad | {"OpSysName": quote(name), "OpSysMajorVer": str(int(major)), "OpSysAndVer": quote(name + major)}
