"""Hosts, as `pbsnodes -a` lists them."""

import re

from msgspec import Struct

from anyq.nodes import Amounts
from anyq.pools.pbs.records import Record, is_true, items, members, mib, parse_records
from anyq.pools.queued.hosts import DISK_NAMES, GPU_TYPE_NAMES, Host, gpu_types

AMOUNT_NAMES = {"ncpus": "cpus", "mem": "memory_mib", "ngpus": "gpus", **dict.fromkeys(DISK_NAMES, "disk_mib")}

_UNAVAILABLE = re.compile(r"(?i)down|offline|unknown|stale|unresolvable|maintenance|provisioning|resv-|reserve")


class Node(Struct, frozen=True):
    host: Host
    free: Amounts | None  # None while it takes no jobs.
    selectors: frozenset[str]  # What a chunk can say to pick nodes like it: `bigmem`, or `model=rome`.
    queue: str | None = None  # The one that it is reserved for.


def parse_nodes(listing: str, is_torque: bool) -> list[Node]:
    read = _torque_node if is_torque else _openpbs_node
    return [read(name, record) for name, record in parse_records(listing).items()]


def _openpbs_node(name: str, record: Record) -> Node:
    available = members(record, "resources_available")
    capacity = {"cpus": 0, "memory_mib": 0, "gpus": 0} | _amounts(available)
    words = {
        (resource, word)
        for resource, value in available.items()
        for word in items(value)
        if resource not in ("host", "vnode") and re.fullmatch(r"(?!\d+(?i:[kmgtp]?[bw])?$)[\w.-]+", word)
    }
    features = {resource if is_true(word) else word for resource, word in words if resource != "arch"} - {"False"}
    host = Host(
        name=name,
        platform=available.get("arch", ""),
        capacity=capacity,
        features=frozenset(features),
        gpu_types=gpu_types(next((available[each] for each in GPU_TYPE_NAMES if each in available), "")),
        resources=frozenset(available),
    )
    free = _free(record, capacity, _amounts(members(record, "resources_assigned")))
    return Node(host, free, frozenset(map("=".join, words)), record.get("queue"))


def _amounts(resources: Record) -> Amounts:
    amounts: Amounts = {}
    for resource, value in resources.items():
        name = AMOUNT_NAMES.get(resource, resource.lower())
        if name.endswith("_mib"):
            amounts.setdefault(name, mib(value))
        elif value.isdigit() and resource not in ("host", "vnode"):
            amounts[name] = int(value)
    return amounts


def _torque_node(name: str, record: Record) -> Node:
    status = dict(re.findall(r"(?:^|,)(\w+)=([^,]*)", record.get("status", "")))
    capacity = {"cpus": int(record["np"]), "memory_mib": mib(status.get("physmem", ""))}
    capacity["gpus"] = int(record.get("gpus", 0))
    if "size" in status:  # Free, then total.
        capacity["disk_mib"] = mib(status["size"].rpartition(":")[2])
    properties = frozenset(items(record.get("properties", "")))
    gpus = record.get("gpu_status", "")
    host = Host(
        name=name,
        platform=f"{status.get('opsys', '')} {status.get('uname', '').rpartition(' ')[2]}".strip(),
        capacity=capacity,
        features=properties,
        gpu_types=frozenset().union(*map(gpu_types, re.findall(r"gpu_product_name=([^;,]+)", gpus))),
    )
    swap_mib = mib(status.get("totmem", "")) - capacity["memory_mib"]  # availmem includes it.
    used = {
        "cpus": _torque_cores_used(record.get("jobs", "")),
        "memory_mib": max(0, capacity["memory_mib"] + swap_mib - mib(status.get("availmem", ""))),
        "gpus": len(re.findall(r"gpu_state=(?:Exclusive|Shared)", gpus)),
    }
    return Node(host, _free(record, capacity, used), properties)


def _torque_cores_used(jobs: str) -> int:
    """Read `0/7.server, 1/7.server`, or `0-3,6/7.server` since Torque 5."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", re.sub(r"/[^,]*", "", jobs))
    return sum(int(last or first) - int(first) + 1 for first, last in spans)


def _free(record: Record, capacity: Amounts, used: Amounts) -> Amounts | None:
    if _UNAVAILABLE.search(record["state"]):
        return None
    if re.search(r"exclusive|busy", record["state"]):
        used = used | {"cpus": capacity["cpus"]}
    return {name: max(0, amount - used.get(name, 0)) for name, amount in capacity.items()}
