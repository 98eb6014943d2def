"""JSDL's Resources and POSIX limits. Sizes are in bytes, and times in seconds."""

from __future__ import annotations

import math
import re

from anyq.adtext import quote
from anyq.formats.overrides import all_of
from anyq.formats.scripts.needs import on_hosts
from anyq.formats.submission import shown
from anyq.limits import MAX_AMOUNT, MAX_EXPRESSION_CHARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.jsdl.tree import Element
    from anyq.spec import Part, Request

_MIB = 2**20
_ARCHES = {"x86": "X86_64", "x86_32": "X86_64", "x86_64": "X86_64", "arm": "aarch64", "powerpc": "ppc64le"}


def read_needs(resources: Element, application: Element) -> Part:
    request = _sizes(resources, application)
    part: Part = {"count": 1, "command": {}, "request": request}
    if (element := resources.one("ExclusiveExecution")) and flag(element, element.text):
        request["whole_node"] = True
    if clauses := _conditions(resources):
        part["requirements"] = all_of(*clauses)
        if len(part["requirements"]) > MAX_EXPRESSION_CHARS:
            raise resources.error("the conditions on the nodes are too long")
    return part


def flag(element: Element, text: str) -> bool:
    if text.strip().lower() not in ("true", "false", "1", "0"):
        raise element.error(f"{shown(text)} is neither true nor false")
    return text.strip().lower() in ("true", "1")


def _sizes(resources: Element, application: Element) -> Request:
    def stated(name: str, pick_most: bool = False, parent: Element = resources) -> int:
        element = parent.one(name)
        return _amount(element, pick_most) if element else 0

    nodes, each, total = stated("TotalResourceCount"), stated("IndividualCPUCount"), stated("TotalCPUCount")
    if each and total and not nodes:
        nodes = -(-total // each)
    times = nodes or 1
    memory = max(stated("IndividualPhysicalMemory") * times, stated("TotalPhysicalMemory"))
    memory = max(memory, stated("MemoryLimit", True, application))
    virtual = max(stated("IndividualVirtualMemory") * times, stated("TotalVirtualMemory"))
    virtual = max(virtual, stated("VirtualMemoryLimit", True, application))
    disk = max(stated("IndividualDiskSpace") * times, stated("TotalDiskSpace"))
    disk += sum(stated("DiskSpace", parent=system) for system in resources.all("FileSystem"))
    cpu_times = (stated("IndividualCPUTime", True) * times, stated("TotalCPUTime", True))
    totals = {
        "nodes": nodes,
        "cpus": max(each * times, total, nodes),
        "memory_mib": -(-(memory or virtual) // _MIB),
        "disk_mib": -(-disk // _MIB),
        "time_s": stated("WallTimeLimit", True, application),
        "cpu_time_s": min(filter(None, (*cpu_times, stated("CPUTimeLimit", True, application))), default=0),
    }
    if max(totals.values()) > MAX_AMOUNT:
        raise resources.error("an amount is too large")
    if 0 < (memory or virtual) < _MIB:
        resources.note(f"asks for {memory or virtual:,} bytes of memory, since JSDL's unit is the byte")
    request: Request = {key: amount for key, amount in totals.items() if amount}  # type: ignore[assignment]
    return request


def _amount(element: Element, is_limit: bool) -> int:
    """One whole number out of a range value: the greatest for a time, and for a size the least that is stated."""
    spans = _spans(element)
    if is_limit:
        return max(low if high is None else high for low, high in spans)
    is_count = element.name.lower().endswith("count")
    return min(low or (1 if is_count else high or 0) for low, high in spans)


def _spans(element: Element) -> list[tuple[int, int | None]]:
    """The whole numbers that each alternative allows, from the least to the greatest."""
    spans: list[tuple[int, int | None]] = []
    for each in element.all("Exact", "LowerBoundedRange", "UpperBoundedRange", "Range") or [element]:
        if each.key == "range":
            lower, upper = each.one("LowerBound"), each.one("UpperBound")
        elif each.key in ("lowerboundedrange", "upperboundedrange"):
            lower, upper = (each, None) if each.key[0] == "l" else (None, each)
        else:
            exact = math.ceil(_number(each))
            spans.append((exact, exact))
            continue
        low = 0 if lower is None else math.floor(_number(lower)) + 1 if _excludes(lower) else math.ceil(_number(lower))
        high = None
        if upper is not None and upper.text.upper().lstrip("+") != "INF":
            high = math.ceil(_number(upper)) - 1 if _excludes(upper) else math.floor(_number(upper))
        if high is not None and high < low:
            raise each.error("no whole number lies in this range")
        spans.append((low, high))
    return spans


def _excludes(bound: Element) -> bool:
    return flag(bound, bound.attributes.get("exclusivebound", "false"))


def _number(element: Element) -> float:
    if not re.fullmatch(r"\+?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,2})?", element.text):
        raise element.error(f"{shown(element.text)} is not a number from 0 up; sizes are bytes, and times seconds")
    return float(element.text)


def _conditions(resources: Element) -> list[str]:
    clauses = []
    hosts: list[str] = []
    for element in resources.all("CandidateHosts", "CandidateHost"):  # Published examples have the second.
        hosts += filter(None, [each.text for each in element.all("HostName")] or [element.text])
    if hosts:
        clauses.append(on_hosts(hosts))
    if (arch := resources.one("CPUArchitecture")) and (name := arch.text_of("CPUArchitectureName").lower()):
        clauses.append(f"TARGET.Arch == {quote(_ARCHES.get(name, name))}")
    system = resources.one("OperatingSystem")
    if (kind := system and system.one("OperatingSystemType")) and (name := kind.text_of("OperatingSystemName")):
        clauses.append(f"TARGET.OpSys == {quote(name.upper())}")
    return clauses
