"""The partitions that an account may use, and their node classes."""

import re
from collections.abc import Collection, Iterator

from msgspec import Struct

from anyq.adtext import quote
from anyq.nodes import NodeClass
from anyq.pools.slurm.accounting import Rights
from anyq.pools.slurm.nodes import Node, listed, records

Partition = dict[str, str]  # As scontrol shows it.


class Cluster(Struct, frozen=True):
    partitions: dict[str, Partition]
    nodes: dict[str, Node]
    classes: dict[str, NodeClass]


def build_cluster(listing: str, nodes: list[Node], user: str, groups: Collection[str], rights: Rights) -> Cluster:
    """`listing` is what `scontrol --oneliner show partitions` prints. No groups and no rights stand for anybody's."""
    partitions = {
        row["PartitionName"]: row for row in records(listing, "PartitionName") if _may_use(row, user, groups, rights)
    }
    members: dict[str, list[Node]] = {name: [] for name in partitions}
    for node in nodes:
        for name in members.keys() & node.partitions:
            members[name].append(node)
    classes = {each.name: each for name, row in partitions.items() for each in _classes(row, members[name])}
    return Cluster(partitions, {node.name: node for node in nodes}, classes)


def _may_use(partition: Partition, user: str, groups: Collection[str], rights: Rights) -> bool:
    def allows(key: str, held: Collection[str]) -> bool:
        allowed = partition.get(key, "ALL")
        return allowed == "ALL" or not held or any(name in held for name in listed(allowed))

    def denies(key: str, held: frozenset[str]) -> bool:
        return bool(held) and held <= set(listed(partition.get(key, "")))

    if partition["State"] not in ("UP", "DOWN") or partition.get("ReqResv") == "YES":
        return False  # One that is DOWN still queues jobs.
    if user == "root":
        return partition.get("DisableRootJobs") != "YES"
    return (
        partition.get("RootOnly") != "YES"
        and allows("AllowGroups", groups)
        and allows("AllowAccounts", rights.accounts | rights.parent_accounts)
        and allows("AllowQos", rights.qos)
        and not denies("DenyAccounts", rights.accounts)
        and not denies("DenyQos", rights.qos)
    )


def _classes(partition: Partition, nodes: list[Node]) -> Iterator[NodeClass]:
    name = partition["PartitionName"]
    kinds: dict[object, list[Node]] = {}
    for node in nodes:
        kinds.setdefault((node.arch, node.features, node.gres, *node.capacity.items()), []).append(node)
    for alike in kinds.values():
        node = alike[0]
        capacity = dict(node.capacity)
        for amount, key in (("cpus", "MaxCPUsPerNode"), ("memory_mib", "MaxMemPerNode")):
            capacity[amount] = min(capacity[amount], _limit(partition, key) or capacity[amount])
        gpu_types = sorted({gres.type.lower() for gres in node.gres if gres.name == "gpu" and gres.type})
        strings = {
            "Arch": node.arch,
            "OpSys": "LINUX",
            "Partition": name,
            "Features": ",".join(node.features),
            "GPUTypes": ",".join(gpu_types),
        }
        yield NodeClass(
            name=name if len(kinds) == 1 else f"{name}/{node.name}",
            capacity=capacity,
            ad={attribute: quote(text) for attribute, text in strings.items()},
            nodes={each.name: {} for each in alike},
            queue=name,
            is_default=partition.get("Default") == "YES",
            max_time_s=_seconds(partition["MaxTime"]),
            max_nodes=_limit(partition, "MaxNodes"),
        )


def _limit(partition: Partition, key: str) -> int | None:
    value = partition.get(key, "")
    return int(value) if value.isdigit() else None


def _seconds(text: str) -> int | None:
    found = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)
    if not found:
        return None
    days, hours, minutes, seconds = (int(field or 0) for field in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
