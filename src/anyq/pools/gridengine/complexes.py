"""The resources that a site has defined, and qconf's way of printing settings."""

import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from anyq.pools.adapter import PoolUnreachable
from anyq.pools.queued.hosts import DISK_NAMES

Settings = dict[str, str]

_AMOUNT_NAMES = {
    "slots": "cpus",
    **dict.fromkeys(("gpu", "gpus", "ngpus", "num_gpus", "cuda", "nvidia_gpu"), "gpus"),
    **dict.fromkeys(("h_vmem", "h_data", "h_rss", "m_mem_free", "mem_free", "virtual_free"), "memory_mib"),
    **dict.fromkeys(("mem", "memory", "ram", "ram_free", "mfree"), "memory_mib"),
    **dict.fromkeys(DISK_NAMES, "disk_mib"),
}
_NEEDS = {"memory": "memory_mib", "disk": "disk_mib", "time": "time_s", "cpu_time": "cpu_time_s"}
_BYTES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Complex(Struct, frozen=True):
    name: str
    shortcut: str
    type: str
    relation: str
    requestable: str
    consumable: str
    stated_need: str | None = None  # What the configuration says it stands for. Empty if another stands for its own.

    @property
    def amount_name(self) -> str | None:
        """What anyq calls it, if jobs use it up."""
        if self.consumable == "NO" or self.requestable == "NO" or self.type in ("BOOL", "TIME"):
            return None
        name = _AMOUNT_NAMES.get(self.name.lower(), self.name.lower()) if self.stated_need is None else self.stated_need
        return name if name and name.endswith("_mib") == (self.type == "MEMORY") else None

    def amount(self, text: str, times: int = 1) -> int | None:
        return _number(text, 2**20 if self.type == "MEMORY" else 1, times)


def parse_complexes(listing: str) -> dict[str, Complex]:
    """Read `qconf -sc`."""
    rows = (line.split() for line in listing.splitlines() if line.strip() and not line.startswith("#"))
    complexes = {row[0]: Complex(*row[:6]) for row in rows}
    if "slots" not in complexes:
        raise ValueError("no list of complexes")
    return complexes


def with_stated_needs(complexes: dict[str, Complex], resource_names: Mapping[str, str]) -> dict[str, Complex]:
    """A complex that the configuration names for a need is the only one for it."""
    by_spelling = {each.shortcut: each for each in complexes.values()} | complexes
    stated: dict[str, Complex] = {}
    for key, name in resource_names.items():
        need, found = _NEEDS.get(key, key.lower()), by_spelling.get(name)
        if found is None:
            raise PoolUnreachable(f"resource_names.{key}: Grid Engine has no complex {name}; see qconf -sc")
        if need == "cpus" or found.name in (*stated, "slots"):
            raise PoolUnreachable(f"resource_names.{key}: cores are always slots, and a complex stands for one thing")
        found = stated[found.name] = replace(found, stated_need=need)
        limit_type = {"time_s": "TIME", "cpu_time_s": "TIME", "memory_mib": "MEMORY"}.get(need)
        if found.requestable == "NO" or not (found.type == limit_type if limit_type else found.amount_name):
            kind = f"of type {limit_type}" if limit_type else f"a consumable {'size' if key == 'disk' else 'number'}"
            raise PoolUnreachable(f"resource_names.{key}: the complex {name} must be requestable, and {kind}")
    needs = {each.stated_need for each in stated.values()}
    others = {name: replace(each, stated_need="") for name, each in complexes.items() if each.amount_name in needs}
    return complexes | others | stated


def complex_for(need: str, complexes: Mapping[str, Complex], usual: str) -> str:
    return next((name for name, each in complexes.items() if each.stated_need == need), usual)


def parse_settings(listing: str) -> Settings:
    return dict(re.findall(r"(?m)^(\w+)[ \t]+(.*?)\s*$", re.sub(r"\s*\\\n\s*", " ", listing)))


def complex_values(settings: Settings) -> Settings:
    """Without a queue's exceptions for some hosts, which follow in brackets."""
    return dict(re.findall(r"([\w.-]+)=([^,\s]+)", settings.get("complex_values", "").partition("[")[0]))


def mib(text: str) -> int | None:
    return _number(text, 2**20)


def _number(text: str, unit: int, times: int = 1) -> int | None:
    found = re.match(r"(-?\d+(?:\.\d*)?)([kmgtKMGT]?)", text)
    if not found:
        return None
    value = float(found[1]) * _BYTES[found[2]] * times / unit
    # qstat rounds sizes, so the nearest is the best guess. Of a count, only whole ones are of use.
    return max(0, round(value) if unit > 1 and "." in found[1] else int(value + 0.001))
