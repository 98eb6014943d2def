"""The variables by which formats tell a task its size."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.spec import Command, Request

THREAD_VARIABLES = (
    *("CUBACORES", "GOMAXPROCS", "JULIA_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS", "OMP_NUM_THREADS"),
    *("OMP_THREAD_LIMIT", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT", "ROOT_MAX_THREADS", "TF_NUM_THREADS"),
)
_MAX_LISTED_SLOTS = 10_000  # More than a node has.


def resize_variables(command: Command, request: Request) -> None:
    """Make those that the task has say what it asks for, at first or after an edit."""
    cpus, nodes, ranks = request.get("cpus", 1), request.get("nodes", 1), request.get("ranks", request.get("nodes", 1))
    memory_mib, gpus = request.get("memory_mib", 0), request.get("gpus", 0)
    sizes: dict[str, int | str] = {
        **dict.fromkeys(THREAD_VARIABLES, cpus),
        **dict.fromkeys(("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE"), cpus // nodes),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), ranks),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"), -(-ranks // nodes)),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), gpus // nodes),
        "SLURM_GPUS": gpus,
        "SLURM_MEM_PER_NODE": memory_mib // nodes,
        "SLURM_MEM_PER_CPU": memory_mib // cpus,
        "SLURM_MEM_PER_GPU": memory_mib // max(gpus, 1),
        **dict.fromkeys(("NSLOTS", "PBS_NP", "LSB_DJOB_NUMPROC", "LSB_MAX_NUM_PROCESSORS"), cpus),
        **dict.fromkeys(("NCPUS", "PBS_NUM_PPN"), cpus // nodes),
        **dict.fromkeys(("NHOSTS", "PBS_NUM_NODES"), nodes),
    }
    if "imitated_files" in command:
        lists = _host_lists(cpus, ranks, command.get("imitated", {}).get("QUEUE", ""))
        sizes |= lists if nodes == 1 else dict.fromkeys(lists, "")  # Only the real system knows the other nodes.
        command["imitated_files"] = {
            name: str(sizes.get(name, text)) for name, text in command["imitated_files"].items()
        }
    imitated = command.get("imitated", {})
    imitated.update({name: str(size) for name, size in sizes.items() if name in imitated})
    if "SLURM_CPUS_PER_TASK" in command.get("env", {}):
        command["env"]["SLURM_CPUS_PER_TASK"] = str(max(1, cpus // ranks))


def _host_lists(cpus: int, ranks: int, queue: str) -> dict[str, str]:
    slots = ["{node}"] * min(cpus, _MAX_LISTED_SLOTS)
    return {
        "PBS_NODEFILE": "{node}\n" * min(ranks, _MAX_LISTED_SLOTS),
        "PE_HOSTFILE": f"{{node}} {cpus} {queue}@{{node}} UNDEFINED\n",
        "LSB_DJOB_HOSTFILE": "\n".join([*slots, ""]),
        "LSB_HOSTS": " ".join(slots),
        "LSB_MCPU_HOSTS": f"{{node}} {cpus}",
    }
