"""Queue instances, each one queue on one host, as `qstat -F -xml` lists them."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

from msgspec import Struct

from anyq.nodes import Amounts
from anyq.pools.gridengine.complexes import Complex, Settings, complex_for, mib
from anyq.pools.queued.hosts import GPU_TYPE_NAMES, Host, gpu_types, seconds

Complexes = Mapping[str, Complex]


class Instance(Struct, frozen=True, kw_only=True):
    queue: str
    host: str
    slots: int
    is_open: bool
    values: Settings  # Of a consumable, what is left.

    def max_time_s(self, complexes: Complexes) -> int | None:
        limits = (complex_for("time_s", complexes, "h_rt"), "h_rt", "s_rt")
        return min(filter(None, (seconds(self.values.get(name, "")) for name in limits)), default=None)

    def has_consumables(self, complexes: Complexes) -> bool:
        return any(name != "slots" for name in self._consumables(complexes)) or self.slots > self._left("slots")

    def free(self, complexes: Complexes) -> Amounts:
        amounts = {"cpus": self.slots, "memory_mib": mib(self.values.get("mem_free", "")) or 0, "gpus": 0}
        return amounts | _least(self._consumables(complexes), complexes)

    def as_host(self, complexes: Complexes, configured: list[Settings]) -> Host:
        """`configured` has the consumables' totals at each level: the cluster, the host and the queue."""
        totals = self._consumables(complexes) | {"slots": self.slots}
        for name, left in totals.items():
            stated = [complexes[name].amount(level[name]) for level in configured if name in level]
            limits = [amount for amount in stated if amount is not None] + ([left] if name == "slots" else [])
            totals[name] = min(limits, default=left)
        capacity = {"memory_mib": mib(self.values.get("mem_total", "")) or 0, "gpus": 0} | _least(totals, complexes)
        known = [complexes[name] for name in self.values if name in complexes]
        flags = (each.name for each in known if each.type == "BOOL" and each.consumable == "NO")
        return Host(
            name=self.host,
            platform=self.values.get("arch", ""),
            capacity=capacity,
            reserves_memory="memory_mib" in _least(totals, complexes),
            features=frozenset(name for name in flags if complexes[name].amount(self.values[name])) - {"rerun"},
            gpu_types=gpu_types(next((self.values[name] for name in GPU_TYPE_NAMES if name in self.values), "")),
            resources=frozenset(each.name for each in known if each.name in totals or not each.amount_name),
        )

    def _left(self, name: str) -> float:
        return float(self.values.get(name, 0))

    def _consumables(self, complexes: Complexes) -> dict[str, int]:
        counted = (each for name in self.values if (each := complexes.get(name)) and each.amount_name)
        return {each.name: left for each in counted if (left := each.amount(self.values[each.name])) is not None}


def parse_instances(listing: str) -> list[Instance]:
    """Those that take batch jobs."""
    instances = []
    for element in document(listing).iter("Queue-List"):
        queue, host = element.findtext("name", "").split("@")
        if "B" in element.findtext("qtype", ""):
            values = {each.attrib["name"]: each.text or "" for each in element.iter("resource")}
            slots, is_open = int(element.findtext("slots_total", "")), not element.findtext("state")
            instances.append(Instance(queue=queue, host=host, slots=slots, is_open=is_open, values=values))
    return instances


def document(listing: str) -> ElementTree.Element:
    # qstat passes on users' control characters, and one such job must not spoil everybody's listing.
    root = ElementTree.fromstring(re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "?", listing))
    if root.tag != "job_info":
        raise ValueError(f"not a listing: {listing[:100]}")
    return root


def _least(by_complex: dict[str, int], complexes: Complexes) -> Amounts:
    """A site may count memory under several names."""
    amounts: Amounts = {}
    for name, amount in by_complex.items():
        if key := complexes[name].amount_name:
            amounts[key] = min(amount, amounts.get(key, amount))
    return amounts
