"""Which GPUs this process may use, and what the host calls them."""

from __future__ import annotations

import functools
import glob
import os
import subprocess

_BATCH_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_QUERY_TIMEOUT_S = 20


def available() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return listed(os.environ["CUDA_VISIBLE_DEVICES"])
    return [str(number) for number in range(len(glob.glob("/dev/nvidia[0-9]*")))]


def listed(variable: str) -> list[str]:
    """Those in a value of CUDA_VISIBLE_DEVICES."""
    return [name for name in variable.split(",") if name not in ("", "-1", "NoDevFiles")]


def models() -> list[str]:
    try:
        return sorted(set(_query("name")))
    except ValueError:
        return []


def as_the_host_names_them(gpus: list[str]) -> list[str]:
    """A batch job whose devices are constrained counts its GPUs from 0, as does nvidia-smi within it.

    Podman and Docker would take those numbers for the host's, so they get UUIDs. Raises ValueError.
    """
    if not any(name in os.environ for name in _BATCH_JOB_VARIABLES):
        return gpus
    return [_uuid_of(gpu) if gpu.isdigit() else gpu for gpu in gpus]


def _uuid_of(index: str) -> str:
    uuids = dict(line.replace(" ", "").partition(",")[::2] for line in _query("index,uuid"))
    if not uuids.get(index):
        raise ValueError(f"nvidia-smi does not list GPU {index} of this batch job")
    return uuids[index]


@functools.cache
def _query(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_QUERY_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        raise ValueError(
            f"nvidia-smi is needed to tell which GPUs are this batch job's, and failed: {error}"
        ) from error
    return done.stdout.splitlines()
