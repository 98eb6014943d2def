"""What bsub's options ask of nodes: slots, -R's sections, -M and -gpu."""

from __future__ import annotations

import re

from anyq import written
from anyq.formats.scripts import values
from anyq.formats.scripts.needs import size_text
from anyq.formats.scripts.values import NUMBER
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.scripts.directives import Directives, Option
    from anyq.formats.scripts.needs import Needs

_SIZE = rf"(?i)({NUMBER}) ?(?:([kmgt])b?)?"
_SIZES = {"mem": "memory", "tmp": "disk"}
_GPUS = ("ngpus", "ngpus_physical", "ngpus_excl_p", "ngpus_excl_t", "ngpus_shared")
_NAME = r"[A-Za-z_]\w{0,200}"


class _Size:
    """An amount of memory or disk as it is written. Without a unit it is taken as MiB, until the site says."""

    def __init__(self, option: Option, text: str, times: int) -> None:
        found = re.fullmatch(_SIZE, text, re.ASCII)
        if not found:
            raise option.error(f"{shown(text)} is not a size; write it like 500MB or 4GB")
        self.option, self.text, self.is_bare = option, text, not found[2]
        self.each = float(found[1]) * 1024.0 ** ("kmgt".index((found[2] or "m").lower()) - 1)
        self.total = self.each * times


class Resources:
    def __init__(self, directives: Directives, needs: Needs, uses_mpi: bool) -> None:
        self._needs = needs
        self._sizes: dict[str, list[_Size]] = {"mem": [], "tmp": []}
        sections = [(option, *each) for option in directives.all("-R") for each in option.parsed(_sections)]
        self._read_slots(directives, sections, uses_mpi)
        for option, name, text in sections:
            if name == "rusage":
                self._read_usage(option, text)
            elif name == "select":
                self._read_selection(option, text)
            elif name not in ("span", "affinity"):
                needs.pass_on(option, ["-R", f"{name}[{text}]"])
        if limit := directives.last("-M"):
            self._read_limit(limit)
        for name, sizes in self._sizes.items():
            if sizes:
                self._settle(name, max(sizes, key=lambda size: size.total))
        if gpus := directives.last("-gpu"):
            self._read_gpus(gpus)

    def _read_slots(self, directives: Directives, sections: list[tuple[Option, str, str]], uses_mpi: bool) -> None:
        request = self._needs.request
        slots, cores_each, per_host = 1, 1, 0
        if option := directives.last("-n"):
            slots = option.parsed(values.count, option.value.partition(",")[0])
            if "," in option.value:
                option.note(f"has a range; anyq takes {slots}")
        for option, name, text in sections:
            if name == "affinity":
                found = re.match(r"(?i)(?:core|thread)\(([0-9]+)", text)
                cores_each = option.parsed(values.count, found[1]) if found else 1
                option.note("affinity gives the cores of each slot, and binds nothing")
            elif name == "span" and (found := re.fullmatch(r"(?i)(hosts=1|ptile=([0-9]+))", text.replace(" ", ""))):
                per_host = option.parsed(values.count, found[2]) if found[2] else slots
            elif name == "span":
                option.note(f"span[{text[:60]}] is not honoured: anyq reads hosts=1 and ptile=N")
        if per_host:
            request["nodes"] = -(-slots // per_host)
        if option := directives.last("-nnodes"):
            request |= {"nodes": option.parsed(values.count), "whole_node": True}
            slots = max(slots, request["nodes"])
        if slots > 1 and (uses_mpi or request.get("nodes", 1) > 1):
            request["ranks"] = slots
        if option := directives.last("-n", "-nnodes") or (directives.last("-R") if cores_each > 1 else None):
            self._needs.put(option, "cpus", option.parsed(values.count, str(slots * cores_each)))
        self._slots = self._needs.cpus // cores_each or 1
        self._nodes = self._needs.wanted.get("nodes") or request.get("nodes", 1)

    def _times(self, option: Option, scope: str) -> int:
        times = {"": self._nodes, "host": self._nodes, "task": self._slots, "job": 1}.get(scope.lower())
        if times is None:
            raise option.error(f"an amount is per job, host or task, and not per {shown(scope)}")
        return times

    def _read_usage(self, option: Option, text: str) -> None:
        if "||" in text:
            raise option.error("anyq cannot choose between alternative amounts")
        for term in re.findall("[^:,]+", text):
            name, _, stated = (each.strip() for each in term.partition("="))
            value, _, scope = stated.partition("/")
            key, times = name.lower(), self._times(option, scope)
            if key in _SIZES:
                self._sizes[key].append(_Size(option, value, times))
                if key == "mem" and not scope and self._slots > times and "memory_mib" not in self._needs.wanted:
                    remark = "as sites count it per task or per host: it is taken per host; or write /task after it"
                    option.note(f"mem is ambiguous, {remark}")
            elif key in ("duration", "decay", "swp"):
                option.note(f"{key} is not honoured: anyq reserves memory for the whole run, and no swap")
            elif not re.fullmatch(_NAME, name, re.ASCII) or not re.fullmatch(NUMBER, value):
                raise option.error(f"{shown(term)} is not an amount; write it like rusage[mem=4GB]")
            elif key in _GPUS:
                self._needs.put(option, "gpus", float(value) * times)
            else:
                self._needs.add_resource(option, name, float(value) * times)

    def _read_selection(self, option: Option, text: str) -> None:
        terms = [text] if "||" in text or "(" in text else text.split("&&")
        for term in filter(None, map(str.strip, terms)):
            found = re.fullmatch(rf"""({_NAME}) *(>=?|==?|!=) *['"]?([\w.-]+)['"]?""", term, re.ASCII)
            name, operator, value = (found[1].lower(), found[2], found[3]) if found else ("", "", "")
            if re.fullmatch(f"!?{_NAME}", term, re.ASCII):
                self._needs.require_feature(option, term.lstrip("!"), term[0] != "!")
            elif name in _SIZES and operator[0] == ">":
                self._sizes[name].append(_Size(option, value, self._nodes))
            elif name in _GPUS and (operator, value) in ((">", "0"), (">=", "1")):
                self._needs.put(option, "gpus", self._nodes)
            elif name == "hname" and operator[0] != ">":
                self._needs.require_hosts(option, [value], operator != "!=")
            elif name == "type" and operator[0] == "=" and value.lower() == "x86_64":
                self._needs.require(option, 'TARGET.Arch == "X86_64"')
            elif not (name == "type" and operator[0] == "=" and value.lower() in ("any", "local")):
                self._needs.pass_on(option, ["-R", f"select[{term}]"], is_needed=True)

    def _read_limit(self, option: Option) -> None:
        limit = _Size(option, option.value.removesuffix("!"), self._nodes)
        # Where a site sets no unit, limits are in KB while reservations are in MB.
        if not any(limit.is_bare and each.is_bare and limit.each >= 1000 * each.each for each in self._sizes["mem"]):
            self._sizes["mem"].append(limit)

    def _settle(self, name: str, size: _Size) -> None:
        needs, need, option = self._needs, _SIZES[name], size.option
        needs.put(option, "memory_mib" if name == "mem" else "disk_mib", size.total)
        needs.assume(option, need, name, repr(size.each) if size.is_bare else size_text(size.each))
        if size.is_bare and written.REQUEST_KEYS[need] not in needs.wanted:
            needs.attributes[written.UNITLESS + need] = repr(size.total)
            remark = f"it is in an LSF pool's memory_unit if one is set, and else MB; or write {size.text}MB or GB"
            option.note(f"{name}={size.text} is ambiguous, as it has no unit: {remark}")

    def _read_gpus(self, option: Option) -> None:
        number = self._nodes
        for term in option.value.split(":") if option.value != "-" else ():
            name, _, value = term.strip().partition("=")
            if name.lower() == "num":
                each, _, scope = value.partition("/")
                number = option.parsed(values.count, each) * self._times(option, scope)
            elif name.lower() == "gmodel" and value:
                self._needs.request["gpu_type"] = value.partition("-")[0]
            elif not value:
                raise option.error(f"{shown(term)} is not a setting; write it like num=2")
            elif name.lower() not in ("mode", "j_exclusive"):
                option.note(f"{shown(term)} is not honoured: a task gets whole GPUs, to itself")
        self._needs.put(option, "gpus", number)


def _sections(text: str) -> list[tuple[str, str]]:
    """The name and content of each. Text outside all sections is a selection."""
    if "{" in text:
        raise ValueError("anyq cannot give one job unlike nodes, or choose between alternatives")
    pieces = re.split(r"\b([A-Za-z]{1,20}) ?\[([^\[\]]*)\]", text)
    outside = " ".join(pieces[::3]).strip()
    if "[" in outside or "]" in outside:
        raise ValueError(f'{shown(text)} has a bracket out of place; quote it, as in "rusage[mem=4GB] span[hosts=1]"')
    found = [(name.lower(), content) for name, content in zip(pieces[1::3], pieces[2::3], strict=True)]
    if unknown := [
        name for name, _ in found if name not in ("select", "rusage", "span", "order", "same", "cu", "affinity")
    ]:
        raise ValueError(f"LSF has no section {shown(unknown[0])}")
    return [*found, ("select", outside)] if outside.strip("& ") else found
