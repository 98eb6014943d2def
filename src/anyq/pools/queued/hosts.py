"""Hosts and queues, and the node classes that they make."""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from anyq.adtext import quote
from anyq.nodes import Amounts, NodeClass

# No system has a standard name for these, so they are the ones that sites commonly choose.
GPU_TYPE_NAMES = ("gpu_type", "gputype", "gpu_model", "gpumodel", "gpu_card")
DISK_NAMES = ("scratch_local", "local_scratch", "scratch", "tmpspace", "tmpfs", "tmp_free", "disk")

_ARCHES = {"aarch64": r"aarch64|arm64|arm8", "ppc64le": r"ppc64(le|el)", "ppc64": r"ppc64"}


class Host(Struct, frozen=True, kw_only=True):
    name: str
    platform: str  # In the system's own words. Empty if it does not say, as while the host is down.
    capacity: Amounts
    reserves_memory: bool = True
    features: frozenset[str] = frozenset()
    gpu_types: frozenset[str] = frozenset()
    resources: frozenset[str] = frozenset()  # What a job can ask of it, as the system spells it.

    @property
    def is_linux(self) -> bool:
        return not re.match(r"(?i)win|nt(x|ia)|sol|sun|aix|ibmaix|hp|darwin|mac|\w*bsd", self.platform)

    @property
    def arch(self) -> str:
        """As HTCondor spells it."""
        return next((arch for arch, words in _ARCHES.items() if re.search(words, self.platform.lower())), "X86_64")


class Queue(Struct, frozen=True, kw_only=True):
    name: str
    hosts: list[Host]  # All that its jobs could land on, even those that anyq cannot use.
    is_default: bool = True
    max_time_s: int | None = None
    max_nodes: int | None = None


class Cluster:
    def __init__(self, queues: list[Queue], max_jobs: int | None) -> None:
        self.queues = {queue.name: replace(queue, hosts=_with_memory(queue.hosts)) for queue in queues}
        self.classes = {each.name: each for queue in self.queues.values() for each in _classes(queue)}
        self.max_jobs = max_jobs


def gpu_types(model: str) -> frozenset[str]:
    """A model's name and its words, so that "a100" finds an "NVIDIAA100_SXM4_80GB"."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"nvidia|tesla|geforce|quadro", " ", model.lower()))
    return frozenset({*words, *re.findall(r"^[\w.-]+$", model.lower())})


def seconds(text: str) -> int | None:
    """Read `[[[days:]hours:]minutes:]seconds`. Anything else is no limit."""
    if not re.fullmatch(r"\d+(:\d+){0,3}", text):
        return None
    return sum(int(field) * unit for field, unit in zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False))


def clock(total_s: int) -> str:
    minutes, rest_s = divmod(max(1, total_s), 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest_s:02}"


def _with_memory(hosts: list[Host]) -> list[Host]:
    """A host that is down does not tell its memory. It is taken to have that of one like it."""
    known = {(h.capacity["cpus"], h.features): h for h in hosts if h.capacity["memory_mib"] and h.is_linux}

    def completed(host: Host) -> Host:
        twin = known.get((host.capacity["cpus"], host.features))
        if host.capacity["memory_mib"] or twin is None:
            return host
        capacity = host.capacity | {"memory_mib": twin.capacity["memory_mib"]}
        return replace(host, platform=twin.platform, capacity=capacity, resources=twin.resources)

    return [completed(host) for host in hosts]


def _classes(queue: Queue) -> Iterator[NodeClass]:
    kinds: dict[object, list[Host]] = {}
    for host in queue.hosts:
        if host.is_linux and host.capacity["cpus"]:
            kinds.setdefault((host.arch, host.features, host.gpu_types, *sorted(host.capacity.items())), []).append(
                host
            )
    for first, *others in kinds.values():
        ad = {"Arch": quote(first.arch), "OpSys": quote("LINUX"), "Partition": quote(queue.name)}
        for attribute, words in (("Features", first.features), ("GPUTypes", first.gpu_types)):
            ad[attribute] = quote(",".join(sorted(words)))
        yield NodeClass(
            name=f"{queue.name}/{first.name}" if len(kinds) > 1 else queue.name,
            queue=queue.name,
            nodes={host.name: {} for host in (first, *others)},
            capacity=first.capacity,
            reserves_memory=first.reserves_memory,
            ad=ad,
            max_nodes=queue.max_nodes,
            max_time_s=queue.max_time_s,
            is_default=queue.is_default,
        )
