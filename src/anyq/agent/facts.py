"""What this machine is and has."""

from __future__ import annotations

import contextlib
import os
import pwd
import shutil
import tempfile

from anyq.agent import gpus, runtimes
from anyq.agent.recipe import Json


def describe() -> Json:
    machine = os.uname().machine
    devices = gpus.available()
    return {
        "arch": "X86_64" if machine == "x86_64" else machine,
        "release": _release(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20,
        "disk_mib": _temporary_bytes() // 2**30 * 1024,
        "gpus": devices,
        "gpu_models": gpus.models() if devices else [],
        "user": _user(),
        "containers": list(runtimes.installed()),
    }


def _temporary_bytes() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except FileNotFoundError:  # It finds no folder that it can write in, as when the disk is full.
        return 0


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
