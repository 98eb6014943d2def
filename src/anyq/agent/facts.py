"""What this machine is and has."""

from __future__ import annotations

import contextlib
import glob
import os
import pwd
import shutil
import subprocess
import tempfile

from anyq.agent import runtimes
from anyq.agent.recipe import Json


def describe() -> Json:
    machine = os.uname().machine
    gpus = _gpus()
    return {
        "arch": "X86_64" if machine == "x86_64" else machine,
        "release": _release(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20,
        "disk_mib": shutil.disk_usage(tempfile.gettempdir()).free // 2**30 * 1024,
        "gpus": gpus,
        "gpu_models": _gpu_models() if gpus else [],
        "user": _user(),
        "containers": list(runtimes.installed()),
    }


def _user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _release() -> dict[str, str]:
    with contextlib.suppress(OSError), open("/etc/os-release") as file:
        pairs = (line.strip().partition("=") for line in file)
        return {name: value.strip("\"'") for name, _, value in pairs if name in ("ID", "VERSION_ID")}
    return {}


def _gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [each for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if each not in ("", "-1", "NoDevFiles")]
    return [str(number) for number in range(len(glob.glob("/dev/nvidia[0-9]*")))]


def _gpu_models() -> list[str]:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return sorted(set(subprocess.run(query, capture_output=True, text=True, timeout=20).stdout.splitlines()))
    return []
