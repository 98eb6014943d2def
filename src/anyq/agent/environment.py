"""A task's environment on a node, or in a container, that has its own software and its own home."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
from collections.abc import Mapping

# They describe a machine or a login, so only the node's own can be right.
_OF_A_HOST = re.compile(
    r"\w*PATH|HOME|USER|LOGNAME|SHELL|HOSTNAME|HOST|OLDPWD|TMP|TMPDIR|TEMP|DISPLAY|MAIL|LD_\w+|XDG_\w+|SSH_\w+|DBUS_\w+"
    r"|KRB5\w+|X509_\w+|BASH_FUNC_.*|BASH_ENV|ENV|_*(LMOD|Module|MODULE|LMFILES|CONDA|MAMBA|CE_)\w*|LOADEDMODULES"
    r"|VIRTUAL_ENV\w*|PYTHONHOME|JAVA_HOME|CUDA_HOME|SCRATCH|WORK|SLURM_CONF|CONDOR_CONFIG|SGE_(ROOT|CELL|\w+_PORT)"
)
# The pilot's own, which would make a task take the whole pilot for itself.
_OF_A_BATCH_JOB = re.compile(
    r"SLURM(?!_CONF$)D?_\w+|SRUN_\w+|PMIX?_\w+|PBS_\w+|LSB_\w+|LS_\w+|_CONDOR_\w+|BATCH_SYSTEM|ENVIRONMENT|ANYQ_\w+"
    r"|SGE_(?!ROOT$|CELL$|\w+_PORT$)\w+|JOB_(ID|NAME|SCRIPT)|NSLOTS|NHOSTS|NQUEUES|NCPUS|PE|PE_HOSTFILE|QUEUE|REQUEST"
    r"|REQNAME|RESTARTED|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|\w+_(NUM|MAX)_THREADS|OMP_THREAD_LIMIT|GOMAXPROCS"
    r"|CUBACORES|PYTHON_CPU_COUNT"
)
# They name files of a host, or steer a runtime.
_OUTSIDE_A_CONTAINER = re.compile(
    r"CONTAINERS?_\w+|DOCKER_\w+|PODMAN_\w+|APPTAINER\w*|SINGULARITY\w*|SSL_CERT_\w+|\w+_CA_BUNDLE|TERMINFO\w*|SHLVL|_"
    r"|BEARER_TOKEN_FILE|\w+_VISIBLE_DEVICES"
)


def abroad(captured: Mapping[str, str], here: Mapping[str, str]) -> dict[str, str]:
    own = _of_the_account() | _of_the_node(here)  # HTCondor starts a job without the former.
    return own | {name: value for name, value in captured.items() if not _OF_A_HOST.fullmatch(name)}


def in_container(variables: Mapping[str, str]) -> dict[str, str]:
    """What is laid over the image's own variables."""
    return {
        name: value
        for name, value in variables.items()
        if not (_OF_A_HOST.fullmatch(name) or _OUTSIDE_A_CONTAINER.fullmatch(name))
    }


def for_runtime(here: Mapping[str, str]) -> dict[str, str]:
    """The node's, not the job's. After a switch of user, it still names the folders of the agent's account."""
    own = _of_the_node(here)
    folders = [name for name in own if re.fullmatch(r"HOME|XDG_\w+_(HOME|DIR)", name)]
    for name in folders:
        with contextlib.suppress(OSError):
            if os.stat(own[name]).st_uid == os.geteuid():
                continue
        del own[name]
    return {"PATH": os.defpath} | own | _of_the_account() | {name: own[name] for name in folders if name in own}


def _of_the_node(here: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in here.items() if not _OF_A_BATCH_JOB.fullmatch(name)}


def _of_the_account() -> dict[str, str]:
    try:
        account = pwd.getpwuid(os.geteuid())
    except KeyError:
        return {}
    return {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
