"""From a Snakemake job's threads and resources to anyq's options."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from anyq.errors import InputError

if TYPE_CHECKING:
    from anyq import Options

PASSED_ON = ("pool", "queue", "group", "account", "requires", "rank", "priority", "lease", "preemptible", "nice")
_FLAGS = ("preemptible", "nice")
_MIB_PER_MB = 1e6 / 2**20
# --default-resources gives this to every rule that has no input and states no disk. Few nodes would fit.
_PLACEHOLDER_DISK_MB = 50_000
_OF_OTHER_EXECUTORS = ("slurm_", "lsf_", "sge_", "pbs_", "htcondor_", "constraint", "mpi", "tasks", "nodes", "gres")


def options(job: Any, settings: Mapping[str, object]) -> tuple["Options", list[str]]:
    """With notes on what is not passed on."""
    stated = {name: value for name, value in job.resources.items() if value is not None}
    cpus = max(1, job.threads, math.ceil(_amount(stated, "cpus_per_task")))
    memory_mb = _amount(stated, "mem_mb_per_cpu") * cpus or _amount(stated, "mem_mb")
    gpus = math.ceil(_amount(stated, "gpu") or _amount(stated, "gpus"))
    found = {
        **settings,
        "name": job.name,
        "cpus": cpus,
        "memory": _mib(memory_mb),
        "disk": _mib(_disk_mb(job)),
        "time": _amount(stated, "runtime") * 60 or None,
        "gpus": (f"{stated['gpu_model']}:{gpus}" if "gpu_model" in stated else gpus) if gpus else None,
    }
    for name, value in stated.items():
        if name.startswith("anyq_"):
            if (option := name.removeprefix("anyq_")) not in PASSED_ON:
                raise InputError(f"there is no resource {name}; there are anyq_{', anyq_'.join(PASSED_ON)}")
            found[option] = str(value).lower() not in ("0", "false", "no") if option in _FLAGS else value
    foreign = [name for name in stated if name.startswith(_OF_OTHER_EXECUTORS)]
    return cast("Options", found), [f"The anyq executor does not pass on the resource {name}." for name in foreign]


def _mib(mb: float) -> int | None:
    """To the nearest, since Snakemake has rounded a size in MiB to whole MB."""
    return max(1, round(mb * _MIB_PER_MB)) if mb else None


def _disk_mb(job: Any) -> float:
    members = job.jobs if job.is_group() else [job]
    real = [each for each in members if each.input or _amount(each.resources, "disk_mb") != _PLACEHOLDER_DISK_MB]
    return max(
        (_amount(each.resources, "disk_mb") for each in ([job] if len(real) == len(members) else real)), default=0
    )


def _amount(resources: Any, name: str) -> float:
    """0 if it is not stated, or not known before the job's inputs exist."""
    value = resources.get(name)
    try:
        return 0 if value in (None, "<TBD>") else float(value)
    except ValueError:
        raise InputError(f"the resource {name} is {value!r}, which is not a number") from None
