"""Grid Engine's -pe, -l and -q options. Most complexes are a site's own, so only their common names are read."""

from __future__ import annotations

import re
import signal

from anyq.adtext import quote
from anyq.formats.scripts import values
from anyq.formats.scripts.needs import matching, on_hosts, size_text
from anyq.formats.scripts.values import NUMBER
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.scripts.directives import Option
    from anyq.formats.scripts.needs import Needs
    from anyq.spec import JobSpec

_SIZE = rf"({NUMBER})(?:([kmgtKMGT])[bB]?)?"
_LIMITS = ("h_vmem", "s_vmem", "h_data", "s_data", "h_rss", "s_rss", "mem_per_core")  # Always for each slot.
_MEMORIES = (
    *(*_LIMITS, "m_mem_free", "mem_free", "mf", "virtual_free", "vf"),
    *("mem", "memory", "ram", "ram_free", "mfree", "rmem", "tmem", "mem_req"),
)
_DISKS = ("scratch", "scratch_local", "local_scratch", "tmpspace", "tmpfs", "tmp_free", "disk")
_GPUS = ("gpu", "gpus", "ngpus", "num_gpus", "cuda", "nvidia_gpu")
_GPU_TYPES = ("gpu_type", "gputype", "gpu_model", "gpumodel", "gpu_card")
_PASSED_ON = ("h_core", "s_core", "h_fsize", "s_fsize", "h_stack", "s_stack", "s_cpu")
_ARCHES = {"amd64": "X86_64", "arm64": "aarch64"}
_ONE_NODE = r"(?i)smp|omp(?!i)|openmp|thread|shm|share|serial|local|node|cores|multi"
_PATTERNS = r"!?\(?[\w.*?|-]+\)?"


def read_slots(option: Option, needs: Needs, uses_mpi: bool) -> None:
    name, text = option.values[0], option.values[1]
    found = re.fullmatch("(?=.*[0-9])([0-9]*)(-?)([0-9]*)", text)
    if not found or len(option.values) > 2 or (found[3] and not found[2]):
        raise option.error(f"{shown(text)} is not a number of slots; write it like -pe smp 4")
    slots = option.parsed(values.count, found[1] or "1")
    if found[2]:
        option.note(f"has a range of slots; anyq takes {slots}")
    needs.put(option, "cpus", slots)
    if uses_mpi and slots > 1:
        needs.request["ranks"] = slots
    if uses_mpi and re.search(_ONE_NODE, name):
        needs.request["nodes"] = 1
    elif slots > 1 and not re.search(_ONE_NODE, name):
        where = "may be on any nodes, since the script starts MPI" if uses_mpi else "are on one node; or give --nodes"
        option.note(f"{shown(name)} is ambiguous, as only its site knows how it spreads slots: they {where}")


def read_resources(options: list[Option], needs: Needs, job: JobSpec) -> None:
    given = {
        name.lower(): (option, name, value)
        for option in options
        for name, value in option.parsed(values.assignments, re.sub(r"\s+", ",", option.value))
    }
    for key, (option, name, value) in given.items():
        if value == "":
            raise option.error(f"{name} needs a value")
        if not _read_known(key, option, value, needs):
            _read_unknown(option, name, value, needs)
    if "s_rt" in given:  # It only warns, where there is a hard limit too.
        option, _, value = given["s_rt"]
        soft_s = option.parsed(seconds, value or "")
        if soft_s < needs.request.get("time_s", 0):
            job["notice"] = {"signal": int(signal.SIGUSR1), "before_s": needs.request["time_s"] - soft_s}
        elif "time_s" not in needs.request:
            needs.put(option, "time_s", soft_s)


def _read_known(key: str, option: Option, value: str | None, needs: Needs) -> bool:
    text = value or ""
    if key in ("h_rt", "d_rt", "h_cpu"):
        limit_s = option.parsed(seconds, text)
        needs.put(option, "cpu_time_s" if key == "h_cpu" else "time_s", limit_s * (needs.cpus if key == "h_cpu" else 1))
    elif key in _MEMORIES:
        mib = _size(option, key, text)
        needs.put(option, "memory_mib", mib * needs.cpus)
        needs.assume(option, "memory", key, size_text(mib))
        if needs.cpus > 1 and key not in _LIMITS and "memory_mib" not in needs.wanted:
            option.note(f"{key} is ambiguous, as sites count it per slot or per job: it is taken per slot")
    elif key in _DISKS:
        mib = _size(option, key, text)
        needs.put(option, "disk_mib", mib)
        needs.assume(option, "disk", key, size_text(mib))
    elif key in _GPUS and re.fullmatch(f"(?i){NUMBER}|true|", text):
        number = 1.0 if text.lower() in ("", "true") else float(text)
        needs.put(option, "gpus", round(number * needs.cpus, 2) if number % 1 else number)
        needs.assume(option, "gpus", key, repr(number))
        if needs.cpus > 1 and not number % 1 and "gpus" not in needs.wanted:
            option.note(f"{key} is ambiguous, as sites count it per slot or per job: it is taken per job")
    elif key in _GPU_TYPES and value:
        needs.request["gpu_type"] = value
    elif key in ("exclusive", "excl"):
        if option.parsed(values.yes, text or "y"):
            needs.request["whole_node"] = True
    elif key in ("hostname", "h") and re.fullmatch(_PATTERNS, text):
        needs.require_hosts(option, text.strip("!()").split("|"), is_wanted=text[0] != "!")
    elif key in ("arch", "a") and (found := re.fullmatch(r"(?i)(?:lx\d*-|\*)(amd64|arm64)\*?", text)):
        needs.require(option, f"TARGET.Arch == {quote(_ARCHES[found[1].lower()])}")
    elif key in _PASSED_ON and value:
        needs.pass_on(option, ["-l", f"{key}={value}"])
    else:
        return key == "s_rt"
    return True


def _read_unknown(option: Option, name: str, value: str | None, needs: Needs) -> None:
    if value is None or value.lower() == "true":
        needs.add_site_resource(option, name, ["-l", f"{name}=true"], "true")
    elif re.fullmatch(NUMBER, value) and name.lower() not in ("num_proc", "p", "m_core", "m_socket", "m_thread"):
        needs.add_resource(option, name, float(value))
    else:
        meaning = quote(value[:1000])  # As a habit reads one.
        if re.fullmatch(_SIZE, value) and not value[-1].isdigit():
            meaning = size_text(_size(option, name, value))
        elif re.fullmatch("[0-9]*:[0-9]*:[0-9]*", value):
            meaning = quote(f"{option.parsed(seconds, value)}s")
        needs.add_site_resource(option, name, ["-l", f"{name}={value}"], meaning)


def read_queues(options: list[Option], needs: Needs) -> list[str]:
    """Several -q options add up. Returns the queues, where plain names can say which they are."""
    entries = [
        entry.partition("@")[::2]
        for option in options
        for entry in re.findall(r"[^,\s]+", option.parsed(values.site_name))
    ]
    if not entries:
        return []
    option = options[-1]
    queues = list(dict.fromkeys(queue or "*" for queue, _ in entries))
    hosts = list(dict.fromkeys(host or "*" for _, host in entries))
    if groups := [host for host in hosts if host.startswith("@")]:
        if len(hosts) > len(groups):
            raise option.error("anyq cannot combine host groups with other hosts")
        text = "|".join(groups)
        needs.add_site_resource(option, "hostname", ["-l", f"hostname={text}"], quote(text[:1000]))
    elif "*" not in hosts:
        needs.require(option, on_hosts(hosts))
    if len(queues) > 1 and len(hosts) > 1:
        option.note("pairs queues with hosts; anyq takes any of those queues on any of those hosts")
    if not any(re.search("[*?]", queue) for queue in queues):
        return queues
    if "*" not in queues:  # Like a queue's name, this binds the job only where there are queues.
        needs.require(option, f"isUndefined(TARGET.Partition) || {matching('Partition', queues)}")
    return []


def seconds(text: str) -> int:
    """0 means no limit."""
    if text.lower() == "infinity":
        return 0
    if re.fullmatch("[0-9]*:[0-9]*", text):
        raise ValueError(f"the time {shown(text)} is ambiguous: it may be H:MM or MM:SS; write H:MM:SS or seconds")
    if not re.fullmatch("[0-9]{1,12}|[0-9]{0,9}:[0-9]{0,9}:[0-9]{0,9}", text):
        raise ValueError(f"{shown(text)} is not a time; write H:MM:SS or seconds")
    return sum(int(field or 0) * unit for field, unit in zip(reversed(text.split(":")), (1, 60, 3600), strict=False))


def _size(option: Option, name: str, text: str) -> float:
    """In MiB. A capital letter is a power of 1024, and a small one of 1000."""
    if text.lower() == "infinity":
        return 0
    found = re.fullmatch(_SIZE, text)
    if not found:
        raise option.error(f"{name}: {shown(text)} is not a size; write it like 500M or 4G")
    unit = found[2] or " "
    if not found[2] and 0 < float(found[1]) < 2**20:
        option.note(f"{name}={text} has no unit, so it is bytes, as in Grid Engine; write {text}M if that is meant")
    return float(found[1]) * (1024.0 if unit.isupper() else 1000.0) ** " kmgt".index(unit.lower()) / 2**20
