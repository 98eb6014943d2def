"""PBS's -l options: `select` chunks, Torque's `nodes`, and job-wide resources."""

from __future__ import annotations

import re

from anyq.adtext import quote
from anyq.formats.scripts import values
from anyq.formats.scripts.needs import size_text
from anyq.formats.scripts.values import NUMBER
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.scripts.directives import Option
    from anyq.formats.scripts.needs import Needs

_SIZE = rf"(?i)({NUMBER})([kmgtp]?)([bw]?)"
_DISKS = ("file", "jobfs", "scratch", "scratch_local", "scratch_ssd", "local_scratch", "tmpspace", "disk")
_GPU_TYPES = ("gpu_type", "gputype", "gpu_model", "gpumodel", "gpu_card")
_PASSED_ON = ("pcput", "nice", "min_walltime", "soft_walltime", "software", "qos", "naccesspolicy")
_GPU_MODES = ("default", "shared", "exclusive", "exclusive_process", "exclusive_thread", "reseterr")
_PLACES = ("free", "pack", "scatter", "vscatter", "shared", "excl", "exclhost")


class Resources:
    def __init__(self, options: list[Option], needs: Needs) -> None:
        self.starts_here = False
        self.threads: int | None = None
        self.is_torque = False
        self._needs = needs
        self._given = {
            name.lower(): (option, name, value)
            for option in options
            for name, value in option.parsed(values.assignments)
        }
        layouts = [name for name in ("select", "nodes", "procs") if name in self._given]
        if len(layouts) > 1:
            cause = f"{layouts[0]} and {layouts[1]} both give the job's size, which is ambiguous; keep one"
            raise self._given[layouts[1]][0].error(cause)
        # Sizes per core follow the cores, and the placement follows the chunks.
        for key in sorted(self._given, key=lambda key: (key not in layouts, key != "ncpus")):
            self._read(key, *self._given[key])

    def _read(self, key: str, option: Option, name: str, value: str | None) -> None:
        needs = self._needs
        if key == "wd":
            self.starts_here = option.parsed(values.yes, value or "y")
        elif not value:
            if key in ("select", "nodes", "procs", "ncpus", "mem", "walltime") or value is not None:
                raise option.error(f"{name} needs a value")
            needs.add_site_resource(option, name, ["-l", name], "true")
        elif key in ("select", "nodes"):
            self._read_chunks(option, value, is_select=key == "select")
        elif key in ("procs", "ncpus"):
            needs.put(option, "cpus", option.parsed(values.count, value))
            if key == "procs":
                self.is_torque, needs.request["ranks"] = True, needs.request["cpus"]
        elif key in ("walltime", "max_walltime", "cput"):
            needs.put(option, "cpu_time_s" if key == "cput" else "time_s", option.parsed(seconds, value))
        elif key in ("mem", "pmem", "vmem", "pvmem"):
            self._read_memory(key, option, value)
        elif key in _DISKS:
            needs.put(option, "disk_mib", _size(option, name, value))
        elif key in ("ngpus", "gpus"):
            needs.put(option, "gpus", option.parsed(_count_from_0, value))
        elif key == "place":
            self._read_place(option, value.lower())
        elif key == "naccesspolicy" and value.lower() in ("shared", "singlejob", "singletask"):
            self._read_place(option, "shared" if value.lower() == "shared" else "excl")
        elif key == "host":
            needs.require_hosts(option, value.split("+"))
        elif key == "feature":
            for feature in value.split(":"):
                needs.require_feature(option, feature)
        elif key in _PASSED_ON:
            needs.pass_on(option, ["-l", f"{name}={value}"])
        else:
            needs.add_site_resource(option, name, ["-l", f"{name}={value}"], _expression(option, name, value))

    def _read_memory(self, key: str, option: Option, value: str) -> None:
        mib = _size(option, key, value)
        if "vmem" in key and ("memory_mib" in self._needs.request or self._given.keys() & {"mem", "pmem"}):
            self._needs.pass_on(option, ["-l", f"{key}={value}"])
        else:
            self._needs.put(option, "memory_mib", mib * (self._needs.cpus if key[0] == "p" else 1))

    def _read_place(self, option: Option, value: str) -> None:
        request = self._needs.request
        for word in value.split(":"):
            if word.startswith("group="):
                option.note(f"place={shown(word)} is not honoured: anyq chooses the nodes itself")
            elif word not in _PLACES:
                raise option.error(f"{shown(word)} is not a placement; write it like scatter:excl")
            elif word.startswith("excl"):
                request["whole_node"] = True
            elif word == "pack" and "nodes" in request:
                request["nodes"] = 1
                request.pop("ranks_per_node", None)

    def _read_chunks(self, option: Option, text: str, is_select: bool) -> None:
        """Each chunk is a node. Unlike ones all get the size of the largest, since a task's nodes are alike."""
        needs, self.is_torque = self._needs, not is_select
        nodes, chunks, hosts = 0, [], []
        for chunk in text.split("+"):
            terms = chunk.split(":")
            if terms[0].isdigit() or not terms[0]:
                nodes += option.parsed(values.count, terms.pop(0))
            else:
                nodes += 1
                if not is_select and "=" not in terms[0]:
                    terms[0] = f"host={terms[0]}"
            amounts, named = self._read_chunk(option, terms, is_select)
            chunks.append(amounts)
            hosts += named
        if any(each != chunks[0] for each in chunks):
            option.note("has unlike chunks; each gets what the largest asks for")
        largest: dict[str, float] = {"ncpus": 1}
        for amounts in chunks:
            largest |= {key: max(number, largest.get(key, 0)) for key, number in amounts.items()}
        if hosts:
            needs.require_hosts(option, hosts)
        needs.request["nodes"] = nodes
        cpus, ranks = int(largest.pop("ncpus")), int(largest.pop("mpiprocs", 1))
        if ranks > 1 and cpus % ranks:
            option.note(f"has {ranks} ranks on {cpus} core(s); each rank gets a whole number of cores")
            cpus += -cpus % ranks
        needs.put(option, "cpus", option.parsed(values.count, str(cpus * nodes)))
        if ranks > 1:
            needs.request |= {"ranks": ranks * nodes, "ranks_per_node": ranks}
        self.threads = int(largest.pop("ompthreads", 0)) or (cpus // ranks if ranks > 1 and is_select else None)
        for key, number in largest.items():
            if key in ("mem", *_DISKS):
                needs.put(option, "memory_mib" if key == "mem" else "disk_mib", number * nodes)
            elif key in ("ngpus", "gpus"):
                needs.put(option, "gpus", number * nodes)
            else:
                needs.add_resource(option, key, number * nodes)

    def _read_chunk(self, option: Option, terms: list[str], is_select: bool) -> tuple[dict[str, float], list[str]]:
        """Its amounts, and the hosts that it names."""
        amounts: dict[str, float] = {}
        hosts = []
        for term in terms:
            name, equals, value = term.partition("=")
            key = name.lower()
            if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) or (not value and (equals or is_select)):
                raise option.error(f"{shown(term)} is not a resource of a chunk; write it like 2:ncpus=4:mem=8gb")
            if key in ("walltime", "cput", "place"):
                raise option.error(f"{key} belongs to the whole job, so put a comma before it, not a colon")
            if not equals:
                if not (key in _GPU_MODES and "gpus" in amounts):  # A task has its GPUs to itself in any mode.
                    self._needs.require_feature(option, name)
            elif key in ("host", "vnode"):
                hosts.append(value)
            elif key in _GPU_TYPES:
                self._needs.request["gpu_type"] = value
            elif key == "ppn":
                amounts["ncpus"] = amounts["mpiprocs"] = option.parsed(values.count, value)
            elif key == "vmem":
                amounts.setdefault("mem", _size(option, name, value))
            elif key in ("mem", *_DISKS):
                amounts[key] = _size(option, name, value)
            elif key in ("ncpus", "mpiprocs", "ompthreads", "ngpus", "gpus") or value.isdigit():
                amounts[key] = option.parsed(_count_from_0, value)
            elif re.fullmatch(_SIZE, value):
                amounts[key] = _size(option, name, value)
            elif value.lower() in ("true", "false"):
                self._needs.require_feature(option, name, value.lower() == "true")
            elif not (key == "arch" and value.lower() == "linux"):
                self._needs.require_feature(option, value)
        return amounts, hosts


def seconds(text: str) -> float:
    if not re.fullmatch(r"(?:[0-9]{1,9}:){0,3}[0-9]{1,9}(?:\.[0-9]{1,6})?", text):
        raise ValueError(f"{shown(text)} is not a time; write SECONDS, MM:SS or H:MM:SS")
    fields = reversed(text.split(":"))
    return sum(float(field) * unit for field, unit in zip(fields, (1, 60, 3600, 86400), strict=False))


def _size(option: Option, name: str, text: str) -> float:
    """In MiB."""
    found = re.fullmatch(_SIZE, text, re.ASCII)
    if not found:
        raise option.error(f"{shown(text)} is not a size; write it like 500mb or 4gb")
    if not found[2] and not found[3] and 0 < float(found[1]) < 2**20:
        option.note(f"{name}={text} has no unit, so it is bytes, as in PBS; write {text}mb if that is meant")
    word = 8 if found[3].lower() == "w" else 1
    return float(found[1]) * word * 1024.0 ** (" kmgtp".index(found[2].lower() or " ") - 2)


def _count_from_0(text: str) -> int:
    return values.count(text, least=0)


def _expression(option: Option, name: str, value: str) -> str:
    """A site resource's value, as a habit reads one."""
    if re.fullmatch(NUMBER, value):
        return repr(float(value))
    if re.fullmatch(_SIZE, value, re.ASCII):
        return size_text(_size(option, name, value))
    return quote(f"{option.parsed(seconds, value):.0f}s" if re.fullmatch("[0-9]+(:[0-9]+)+", value) else value[:1000])
