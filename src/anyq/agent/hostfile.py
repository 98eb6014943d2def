"""Tells a task that has several nodes which they are."""

from __future__ import annotations

import contextlib
import os

from anyq.agent.recipe import Json, Site

VARIABLES = ("ANYQ_HOSTFILE", "ANYQ_NODELIST")
_SLURM_LISTS = ("SLURM_JOB_NODELIST", "SLURM_NODELIST")


def publish(site: Site, attempt: int, hosts: list[tuple[str, int]], imitated: Json) -> dict[str, str]:
    """Write the file, with a line for each slot, and return the task's variables."""
    os.makedirs(site.folder, exist_ok=True)
    path = _path(site, attempt)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
        file.writelines(f"{name}\n" * slots for name, slots in hosts)
    names = ",".join(dict.fromkeys(name for name, _ in hosts))
    return {"ANYQ_HOSTFILE": path, "ANYQ_NODELIST": names} | {name: names for name in _SLURM_LISTS if name in imitated}


def remove(site: Site, attempt: int) -> None:
    with contextlib.suppress(OSError):
        os.unlink(_path(site, attempt))


def _path(site: Site, attempt: int) -> str:
    return os.path.join(site.folder, f"hosts-{attempt}")
