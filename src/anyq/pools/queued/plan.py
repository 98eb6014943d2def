"""A job as equal chunks, each on a host of its own, all in one queue."""

from collections import Counter

from msgspec import Struct

from anyq.nodes import Amounts
from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.queued.hosts import Cluster, Host, Queue
from anyq.pools.shares import node_count, rank_count, share
from anyq.spec import Request

_STANDARD = ("cpus", "memory_mib", "disk_mib", "gpus")


class Plan(Struct, frozen=True, kw_only=True):
    queue: Queue
    hosts: list[Host]  # Where it may land.
    nodes: int
    ranks: int  # Of one chunk.
    chunk: Amounts  # Always has "cpus". A need that is not stated is absent.
    is_exclusive: bool

    @property
    def others(self) -> list[Host]:
        """The hosts that the system would put a chunk on, and must not."""
        allowed = {host.name for host in self.hosts}
        return [host for host in self.queue.hosts if host.name not in allowed]

    @property
    def named(self) -> Amounts:
        return {name: count for name, count in self.chunk.items() if name not in _STANDARD}


def make_plan(job: NativeRequest, cluster: Cluster) -> Plan:
    """Where the number of nodes is left open, take the fewest that hold the job."""
    request = job.request
    is_exclusive = bool(request.get("whole_node") or request.get("whole_memory"))
    stated = node_count(request)
    for queue, allowed in _choices(job, cluster):
        for nodes in [stated] if stated else range(1, min(len(allowed), rank_count(request)) + 1):
            chunk = _chunk(request, nodes)
            hosts = [host for host in allowed if holds(host, chunk)]
            if is_exclusive and hosts:  # All of a host's cores must be one number.
                sizes = Counter(host.capacity["cpus"] for host in hosts)
                chunk["cpus"] = sizes.most_common(1)[0][0]
                hosts = [host for host in hosts if host.capacity["cpus"] == chunk["cpus"]]
            if len(hosts) >= nodes:
                ranks = share(rank_count(request), nodes)
                return Plan(queue=queue, hosts=hosts, nodes=nodes, ranks=ranks, chunk=chunk, is_exclusive=is_exclusive)
    raise JobRefused("no queue has enough nodes that fit it")


def holds(host: Host, chunk: Amounts) -> bool:
    capacity = {"disk_mib": chunk.get("disk_mib", 0), **host.capacity}
    return all(capacity.get(name, 0) >= amount for name, amount in chunk.items())


def _choices(job: NativeRequest, cluster: Cluster) -> list[tuple[Queue, list[Host]]]:
    names: dict[str, set[str]] = {}
    for class_name, nodes in job.nodes.items():
        if (kind := cluster.classes.get(class_name)) and kind.queue:
            names.setdefault(kind.queue, set()).update(kind.nodes.keys() & nodes)
    gpu_type = job.request.get("gpu_type", "").lower()
    choices = [
        (queue, [h for h in queue.hosts if h.name in names[name] and (not gpu_type or gpu_type in h.gpu_types)])
        for name, queue in cluster.queues.items()
        if name in names
    ]
    return sorted(choices, key=lambda choice: (not choice[0].is_default, -len(choice[1])))


def _chunk(request: Request, nodes: int) -> Amounts:
    totals = {
        **request.get("resources", {}),
        "memory_mib": request.get("memory_mib", 0),
        "disk_mib": request.get("disk_mib", 0),
        "gpus": request.get("gpus", 0),
    }
    if request.get("memory_per") == "node" and node_count(request) is None:
        totals["memory_mib"] *= nodes
    ranks = rank_count(request)
    cpus = share(ranks, nodes) * share(request.get("cpus") or ranks, ranks)
    return {"cpus": cpus, **{name: share(total, nodes) for name, total in totals.items() if total}}
