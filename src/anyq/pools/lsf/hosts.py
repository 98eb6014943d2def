"""Hosts, from what bhosts and lshosts each know of them."""

import re

from anyq.nodes import Amounts
from anyq.pools.lsf.tables import Row, count, mib
from anyq.pools.queued.hosts import Host, gpu_types

BHOSTS_FIELDS = "host_name status max njobs ngpus ngpus_alloc"
LSHOSTS_FIELDS = "HOST_NAME type ncpus maxmem maxtmp RESOURCES"


def build_hosts(batch: list[Row], static: list[Row], gpu_listing: str, shared_listing: str) -> dict[str, Host]:
    """The listings are those of `lshosts -gpu -w` and `bhosts -s`."""
    facts = {row["host_name"]: row for row in static}
    models, shared = _gpu_models(gpu_listing), _shared_resources(shared_listing)
    hosts = {}
    for row in batch:
        name = row["host_name"]
        if fact := facts.get(name):
            named = {resource: total for resource, total, places in shared if name in places or "ALL" in places}
            capacity = {resource.lower(): total for resource, total in named.items()}
            capacity["cpus"] = count(row["max"]) or count(fact["ncpus"])
            capacity |= {"memory_mib": mib(fact["maxmem"]), "gpus": count(row["ngpus"])}
            if disk_mib := mib(fact["maxtmp"]):
                capacity["disk_mib"] = disk_mib
            hosts[name] = Host(
                name=name,
                platform=fact["type"],
                capacity=capacity,
                features=frozenset(re.findall(r"\w[\w.-]*", fact["resources"])),
                gpu_types=models.get(name, frozenset()),
                resources=frozenset(named),
            )
    return hosts


def free_amounts(row: Row, host: Host) -> Amounts | None:
    """bhosts counts slots and GPUs only. None for a host that takes no jobs."""
    if row["status"] not in ("ok", "closed_Full", "closed_Excl", "closed_Busy"):
        return None
    cpus = host.capacity["cpus"] - count(row["njobs"]) if row["status"] == "ok" else 0
    return host.capacity | {"cpus": max(0, cpus), "gpus": max(0, host.capacity["gpus"] - count(row["ngpus_alloc"]))}


def _gpu_models(listing: str) -> dict[str, frozenset[str]]:
    """A host is named only on the line of its first GPU."""
    models: dict[str, frozenset[str]] = {}
    host = ""
    for name, model in re.findall(r"(?m)^(\S*) +\d+ +(\S+)", listing):
        host = name or host
        models[host] = models.get(host, frozenset()) | gpu_types(model)
    return models


def _shared_resources(listing: str) -> list[tuple[str, int, set[str]]]:
    """The column TOTAL has what is not reserved. A long list of hosts goes on in indented lines."""
    rows = re.findall(r"(?m)^(\w+) +([\d.]+) +([\d.]+|-) +(.*(?:\n +\S.*)*)", listing)
    return [(name, count(left) + count(reserved), set(places.split())) for name, left, reserved, places in rows]
