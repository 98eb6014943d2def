"""The submitter's environment, as a task may inherit it."""

from __future__ import annotations

from anyq.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

    from anyq.spec import JobSpec

_JOB_PREFIXES = ("SLURM_", "SLURMD_", "PBS_", "LSB_", "SGE_O_", "SGE_TASK_", "SGE_STD", "_CONDOR_ANCESTOR_")
_JOB_VARIABLES = frozenset(
    (
        *("ANYQ_JOB_ID", "ANYQ_TASK_ID", "ANYQ_POOL", "ANYQ_ATTEMPT"),
        "ANYQ_TOKEN",  # The submitter's way in, which would be stored and handed to the job.
        *("_CONDOR_SCRATCH_DIR", "_CONDOR_SLOT", "_CONDOR_SLOT_NAME", "_CONDOR_JOB_AD", "_CONDOR_MACHINE_AD"),
        *("_CONDOR_JOB_IWD", "_CONDOR_JOB_PIDS", "_CONDOR_WRAPPER_ERROR_FILE", "_CONDOR_CHIRP_CONFIG", "_CONDOR_BIN"),
        *("_CONDOR_CREDS", "_CONDOR_PROCNO", "_CONDOR_NPROCS", "_CONDOR_REMOTE_SPOOL_DIR", "_CONDOR_AssignedGPUs"),
        *("_CHIRP_DELAYED_UPDATE_PREFIX", "SGE_JOB_SPOOL_DIR", "SGE_CWD_PATH", "SGE_ACCOUNT", "SGE_BINDING"),
        *("LS_SUBCWD", "LS_EXECCWD", "LS_JOBPID"),
    )
)
# These tell the client commands where their system is, and belong to no job.
_CLIENT_SETTINGS = frozenset(
    (
        *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_TIME_FORMAT", "SLURM_MPI_TYPE"),
        *("SLURM_HOME", "SLURM_ROOT", "PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER", "PBS_EXEC", "PBS_HOME"),
        *("LSB_DEFAULTQUEUE", "LSB_DEFAULTPROJECT"),
    )
)
_JOB_MARKERS = ("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_SCRATCH_DIR", "ANYQ_JOB_ID")
# Outside a job, these are the user's own choice.
_GRANTED = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "BATCH_SYSTEM")
_GRID_ENGINE = ("JOB_ID", "JOB_NAME", "JOB_SCRIPT", "NSLOTS", "NHOSTS", "NQUEUES", "PE", "PE_HOSTFILE", "QUEUE")
# These stand for the environment of a fresh login, module system included.
_LOGIN_VARIABLES = (
    *("HOME", "USER", "LOGNAME", "SHELL", "MODULEPATH", "MODULESHOME", "MODULES_CMD", "LMOD_CMD", "LMOD_DIR"),
    *("LMOD_PKG", "LMOD_ROOT", "BASH_FUNC_module%%", "BASH_FUNC_ml%%", "BASH_FUNC__module_raw%%"),
)
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"


def of_a_login(environ: Mapping[str, str]) -> dict[str, str]:
    """For formats that do not export the submitter's environment."""
    return {"PATH": _LOGIN_PATH} | {name: environ[name] for name in _LOGIN_VARIABLES if name in environ}


def name_variables(job: JobSpec, names: Iterable[str]) -> None:
    """Record that the job asks for these by name, so that they reach remote pools even if they are secrets."""
    if named := {*job.get("named_variables", ()), *names}:
        job["named_variables"] = sorted(named)


def set_variables(job: JobSpec, entries: Iterable[str], environ: Mapping[str, str]) -> None:
    """Give every task the variables of `--env`, whatever the job's format exports or sets."""
    given = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name:
            raise InputError("--env: write NAME or NAME=VALUE")
        if not equals and name not in environ:
            raise InputError(f"--env: the variable {name} is not set here")
        given[name] = value if equals else environ[name]
    if not given:
        return
    job["environment"] = job.get("environment", {}) | given
    name_variables(job, given)
    for part in job["parts"]:
        if "inherits" in part:
            part["inherits"] = sorted({*part["inherits"], *given})
        for command in (part["command"], *part.get("variants", ())):
            if "env" in command:
                command["env"] = {name: value for name, value in command["env"].items() if name not in given}


def captured(environ: Mapping[str, str]) -> dict[str, str]:
    """All of `environ`, but for what describes the batch job or task that the submitter is itself running in."""
    dropped = set(_JOB_VARIABLES)
    in_grid_engine = "SGE_TASK_ID" in environ or "SGE_JOB_SPOOL_DIR" in environ
    if in_grid_engine:
        dropped.update(_GRID_ENGINE)
    if in_grid_engine or any(marker in environ for marker in _JOB_MARKERS):
        dropped.update(_GRANTED)
    if scratch := environ.get("_CONDOR_SCRATCH_DIR"):  # It is gone when that job ends.
        dropped.update(name for name in ("TMPDIR", "TMP", "TEMP") if environ.get(name, "").startswith(scratch))
    return {
        name: value
        for name, value in environ.items()
        if name in _CLIENT_SETTINGS or not (name in dropped or name.startswith(_JOB_PREFIXES))
    }
