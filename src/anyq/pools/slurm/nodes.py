"""Nodes, as `scontrol --oneliner --details show nodes` lists them."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from anyq import hostlist
from anyq.nodes import Amounts

_ARCHES = {"x86_64": "X86_64", "i686": "INTEL"}  # HTCondor spells the others as uname does.
_UNAVAILABLE = re.compile(r"DOWN\b(?<!_DOWN)|DRAIN|FAIL|MAINT|RESERVED|NOT_RESPONDING|INVAL|UNKNOWN|REBOOT|\*")


class Gres(Struct, frozen=True):
    name: str
    type: str
    count: int

    @property
    def amount_name(self) -> str:
        return "gpus" if self.name == "gpu" else self.name.lower()


class Node(Struct, frozen=True, kw_only=True):
    name: str
    arch: str
    features: tuple[str, ...]
    gres: tuple[Gres, ...]
    partitions: tuple[str, ...]
    capacity: Amounts
    free: Amounts | None  # None while it takes no jobs.


def records(listing: str, first_key: str) -> Iterator[dict[str, str]]:
    """The `Key=value` lines of `scontrol --oneliner`. Free text comes last on a line, so a key's first value counts."""
    for line in listing.split("\n"):
        if line.startswith(f"{first_key}="):
            yield dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", line)))


def listed(value: str) -> tuple[str, ...]:
    return () if value in ("", "(null)", "N/A") else tuple(value.split(","))


def parse_nodes(listing: str) -> list[Node]:
    rows = [row for row in records(listing, "NodeName") if "FUTURE" not in row["State"]]
    if not rows and "No nodes" not in listing and "FUTURE" not in listing:
        raise ValueError("no list of nodes")
    # A node tells its architecture only once it has been up.
    arches = Counter(row["Arch"] for row in rows if "Arch" in row)
    usual_arch = max(arches, key=arches.__getitem__, default="x86_64")
    return [_node(row, row.get("Arch", usual_arch)) for row in rows]


def _node(row: dict[str, str], arch: str) -> Node:
    gres = _parse_gres(row.get("Gres", ""))
    capacity = {
        "cpus": _usable_cpus(row),
        "memory_mib": int(row["RealMemory"]) - int(row.get("MemSpecLimit", 0)),
        "gpus": 0,
        **_amounts(gres),
    }
    if disk_mib := int(row.get("TmpDisk", 0)):
        capacity["disk_mib"] = disk_mib
    used = {
        "cpus": int(row["CPUAlloc"]),
        "memory_mib": int(row["AllocMem"]),
        **_amounts(_parse_gres(row.get("GresUsed", ""))),
    }
    free = {name: max(0, amount - used.get(name, 0)) for name, amount in capacity.items()}
    return Node(
        name=row["NodeName"],
        arch=_ARCHES.get(arch, arch),
        features=tuple(sorted(listed(row.get("AvailableFeatures", "")))),
        gres=gres,
        partitions=listed(row.get("Partitions", "")),
        capacity=capacity,
        free=None if _UNAVAILABLE.search(row["State"]) else free,
    )


def _usable_cpus(row: dict[str, str]) -> int:
    if "CPUEfctv" in row:  # Since 22.05.
        return int(row["CPUEfctv"])
    if reserved := listed(row.get("CPUSpecList", "")):
        return int(row["CPUTot"]) - len(hostlist.expand(f"[{','.join(reserved)}]"))
    return int(row["CPUTot"]) - int(row.get("CoreSpecCount", 0)) * int(row.get("ThreadsPerCore", 1))


def _parse_gres(text: str) -> tuple[Gres, ...]:
    """Read the likes of `gpu:a100:2(S:0-1),bandwidth:no_consume:4G`."""
    found = []
    for term in listed(re.sub(r"\([^)]*\)", "", text)):
        name, *rest = (part for part in term.split(":") if part != "no_consume")
        count = 1
        if rest and (number := re.fullmatch(r"(\d+)([KMGTP]?)", rest[-1])):
            count = int(number[1]) * 1024 ** " KMGTP".index(number[2] or " ")
            rest.pop()
        found.append(Gres(name, "".join(rest[:1]), count))
    return tuple(found)


def _amounts(gres: tuple[Gres, ...]) -> Amounts:
    amounts: Amounts = {}
    for each in gres:
        amounts[each.amount_name] = amounts.get(each.amount_name, 0) + each.count
    return amounts
