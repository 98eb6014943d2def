"""Writing sbatch scripts, and changing what a queued one asks for."""

import re
from string import digits

from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.shares import node_count, rank_count, share
from anyq.pools.slurm.cluster import Cluster
from anyq.pools.slurm.placement import placement
from anyq.pools.text import is_plain_path, label, launcher, one_line
from anyq.spec import Request
from anyq.written import NEEDS_CPU_TIME

Options = dict[str, str | None]  # sbatch's long options, without their dashes. None for one that takes no value.

_SHORT = {
    "a": "array", "A": "account", "c": "cpus-per-task", "C": "constraint", "D": "chdir", "e": "error", "G": "gpus",
    "H": "hold", "J": "job-name", "L": "licenses", "M": "clusters", "n": "ntasks", "N": "nodes", "o": "output",
    "p": "partition", "q": "qos", "t": "time", "w": "nodelist", "W": "wait", "x": "exclude",
}  # fmt: skip
# With these there would not be exactly one job, on this cluster, that runs our command once.
_FORBIDDEN = {"array", "wrap", "wait", "test-only", "clusters", "cluster", "error"}
_LISTS = {"exclude", "gres"}
_UPDATE_FIELDS = {
    "job-name": "JobName", "partition": "Partition", "constraint": "Features", "exclude": "ExcNodeList",
    "time": "TimeLimit", "mem": "MinMemoryNode", "mem-per-cpu": "MinMemoryCPU", "tmp": "MinTmpDiskNode",
    "gres": "Gres", "account": "Account",
}  # fmt: skip


def write_script(job: NativeRequest, cluster: Cluster) -> str:
    directives = (_directive(name, value) for name, value in _options(job, cluster).items())
    return "\n".join(["#!/bin/sh", *directives, launcher(job), ""])


def update_fields(submitted_script: str, job: NativeRequest, cluster: Cluster) -> list[str]:
    """The arguments of `scontrol update` that make a job submitted with that script ask for what `job` does."""
    submitted = {found[1]: found[0] for found in re.finditer(r"(?m)^#SBATCH --([\w-]+).*", submitted_script)}
    options = {"constraint": "", "exclude": "", **_options(job, cluster)}
    is_one_rank = rank_count(job.request) == 1
    for name in sorted((submitted.keys() | options.keys()) - ({"cpus-per-task"} if is_one_rank else set())):
        is_unchanged = name in options and submitted.get(name) == _directive(name, options[name])
        if name in ("comment", "output"):  # These end with an attempt's number, and a requeued job keeps its first.
            is_unchanged = submitted.get(name, "").rstrip(digits) == _directive(name, options[name]).rstrip(digits)
        if not is_unchanged and not (name in options and name in _UPDATE_FIELDS):
            raise JobRefused(f"Slurm cannot change --{name} of a queued job")
    fields = {field: options[name] for name, field in _UPDATE_FIELDS.items() if name in options}
    for field in fields.keys() & ("MinMemoryNode", "MinMemoryCPU", "MinTmpDiskNode"):
        fields[field] = str(fields[field]).removesuffix("M")  # scontrol takes no unit.
    if is_one_rank:  # Slurm derived the first two at submission, and does not derive them again.
        fields |= dict.fromkeys(("NumCPUs", "MinCPUsNode", "CPUsPerTask"), str(job.request.get("cpus") or 1))
    return [f"{field}={value}" for field, value in fields.items()]


def _options(job: NativeRequest, cluster: Cluster) -> Options:
    extra = _parse_extra(job.extra)
    request = job.request
    own: Options = {
        "job-name": label(job.name),
        "comment": job.tag,
        "no-requeue": None,
        "chdir": job.folder if is_plain_path(job.folder) else "/",
        "output": job.log if is_plain_path(job.log) else "/dev/null",
        "open-mode": "append",
        **placement(job, cluster, node_count(request) or request["ranks"], may_constrain="constraint" not in extra),
        **_shape(request),
        **_per_node(request, cluster),
    }
    # Slurm has no CPU time. A job that needs some, as opposed to limiting it, must not get a shorter default time.
    needed_s = request.get("cpu_time_s") if NEEDS_CPU_TIME in job.attributes and "time" not in extra else None
    if (time_s := request.get("time_s", needed_s)) is not None:
        hours, minutes = divmod(max(1, share(time_s, 60)), 60)  # Slurm counts whole minutes; 0 is no limit.
        own["time"] = f"{hours:02}:{minutes:02}:00"
    if "requeue" in extra:  # The requeued job then runs the task's next attempt.
        del own["no-requeue"]
    if job.account:
        own["account"] = job.account
    for name, value in extra.items():
        if name in _LISTS and name in own:
            own[name] = f"{own[name]},{value}"
        elif name in _FORBIDDEN or own.get(name, value) != value:
            raise JobRefused(f"the option --{name} cannot be passed on to Slurm: it conflicts with anyq's own")
    return extra | own  # Ours come last, so that an abbreviated option cannot override them.


def _shape(request: Request) -> Options:
    stated = {
        "nodes": request.get("nodes"),
        "ntasks": request.get("ranks"),
        "ntasks-per-node": request.get("ranks_per_node"),
    }
    options: Options = {name: str(count) for name, count in stated.items() if count}
    cpus, ranks = request.get("cpus", 0), rank_count(request)
    if cpus > ranks:  # One core for each rank goes without saying.
        options["cpus-per-task"] = str(share(cpus, ranks))
    if request.get("whole_node"):
        options["exclusive"] = None
    return options


def _per_node(request: Request, cluster: Cluster) -> Options:
    """Slurm takes these for each node. Where it chooses how many there are, each must have the whole amount."""
    nodes = node_count(request)
    options: Options = {}
    if request.get("whole_memory"):
        options["mem"] = "0"
    elif (memory_mib := request.get("memory_mib")) and request.get("memory_per", "node" if nodes else "cpu") == "node":
        options["mem"] = f"{share(memory_mib, nodes or 1)}M"
    elif memory_mib:
        ranks = rank_count(request)
        options["mem-per-cpu"] = f"{share(memory_mib, ranks * share(request.get('cpus') or ranks, ranks))}M"
    if disk_mib := request.get("disk_mib"):
        options["tmp"] = f"{share(disk_mib, nodes or 1)}M"

    gres = [
        f"{_spelling(name, cluster)}:{share(count, nodes or 1)}"
        for name, count in request.get("resources", {}).items()
        if count
    ]
    if gpus := request.get("gpus"):
        kind = f"{_spelling(request['gpu_type'], cluster)}:" if request.get("gpu_type") else ""
        if nodes and gpus % nodes == 0:
            gres.insert(0, f"gpu:{kind}{gpus // nodes}")
        else:
            options["gpus"] = f"{kind}{gpus}"
    if gres:
        options["gres"] = ",".join(gres)
    return options


def _spelling(word: str, cluster: Cluster) -> str:
    """A gres's name or type as the site writes it."""
    for node in cluster.nodes.values():
        for gres in node.gres:
            for spelt in (gres.name, gres.type):
                if spelt.lower() == word.lower():
                    return spelt
    raise JobRefused(f"no node has a resource or a type of GPU called {word!r}")


def _parse_extra(lines: list[str]) -> Options:
    """Each line is one option, and all that follows its name is its value."""
    options: Options = {}
    for line in lines:
        if found := re.fullmatch(r"--([a-z][a-z0-9-]*)(?:(?:=| +)(.*))?", line, re.DOTALL):
            options[found[1]] = found[2]
        elif (found := re.fullmatch(r"-(\w) *(.*)", line, re.DOTALL)) and found[1] in _SHORT:
            options[_SHORT[found[1]]] = found[2] or None
        else:
            raise JobRefused(f"{line!r:.100} cannot be passed on to Slurm: write one option, as --name=value")
    return options


def _directive(name: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w/.,:=+@&|\[\]-]+", one_line(value, f"Slurm's --{name}"), re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"
