"""A task's environment on a node that has its own software and its own home."""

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


def abroad(captured: Mapping[str, str], here: Mapping[str, str]) -> dict[str, str]:
    own = {name: value for name, value in here.items() if not _OF_A_BATCH_JOB.fullmatch(name)}
    with contextlib.suppress(KeyError):  # HTCondor starts a job without these.
        account = pwd.getpwuid(os.geteuid())
        own = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name} | own
    return own | {name: value for name, value in captured.items() if not _OF_A_HOST.fullmatch(name)}
