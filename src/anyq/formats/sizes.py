"""The variables by which formats tell a task its size."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.spec import Command, Request

THREAD_VARIABLES = (
    *("CUBACORES", "GOMAXPROCS", "JULIA_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS", "OMP_NUM_THREADS"),
    *("OMP_THREAD_LIMIT", "OPENBLAS_NUM_THREADS", "PYTHON_CPU_COUNT", "ROOT_MAX_THREADS", "TF_NUM_THREADS"),
)


def resize_variables(command: Command, request: Request) -> None:
    """After an edit, make those that the task has say what it now asks for."""
    cpus, nodes, ranks = request.get("cpus", 1), request.get("nodes", 1), request.get("ranks", request.get("nodes", 1))
    memory_mib, gpus = request.get("memory_mib", 0), request.get("gpus", 0)
    sizes = {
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
    }
    imitated = command.get("imitated", {})
    imitated.update({name: str(size) for name, size in sizes.items() if name in imitated})
    if "SLURM_CPUS_PER_TASK" in command.get("env", {}):
        command["env"]["SLURM_CPUS_PER_TASK"] = str(max(1, cpus // ranks))
