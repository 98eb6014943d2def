"""Which container runtimes a node has, and how each is told to run a task."""

from __future__ import annotations

import os
import shutil
from typing import NamedTuple

from anyq.agent.recipe import Json

_NAMES = ("podman", "apptainer", "docker")
ID_FILE = "id"  # In `Wish.folder`. Docker fills it once it has the image and has made the container.
_MAX_LINE_BYTES = 60_000  # Both Podman and Docker read a file of variables with a buffer of 64 KiB.


class Mount(NamedTuple):
    target: str
    source: str
    is_read_only: bool = False


class Wish(NamedTuple):
    """What is to run, in terms that suit every runtime."""

    name: str
    image: str
    argv: list[str]
    via_entrypoint: bool
    workdir: str
    mounts: list[Mount]
    variables: dict[str, str]
    gpus: list[str]
    umask: int
    memory_mib: int | None  # As requested.
    limits: Json  # What holds for the task's other processes: `cpus`, `memory_mib`, `cores` and `processes`.
    folder: str  # Private, and removed afterwards.


class Call(NamedTuple):
    """Values of variables are never among the arguments, which every user of the node can read."""

    arguments: list[str]
    variables: dict[str, str]
    removal: list[str]  # The arguments that remove the container, should its client be killed.


def installed() -> dict[str, str]:
    """The program of each. None is run, since that could be slow or wake a daemon."""
    path = os.pathsep.join(filter(os.path.isabs, [*os.get_exec_path(), "/usr/local/bin", "/usr/bin"]))
    return {name: program for name in _NAMES if (program := shutil.which(name, path=path))}


def call(runtime: str, wish: Wish) -> Call:
    return {"podman": _podman, "apptainer": _apptainer, "docker": _docker}[runtime](wish)


def _apptainer(wish: Wish) -> Call:
    is_plain = "://" not in wish.image and not wish.image.startswith("/")
    arguments = [
        *("--silent", "run" if wish.via_entrypoint else "exec", "--containall", "--no-eval"),
        *("--workdir", wish.folder, "--pwd", wish.workdir, *_mounts(wish), *(["--nv"] if wish.gpus else [])),
        *("--", f"docker://{wish.image}" if is_plain else wish.image, *wish.argv),
    ]
    return Call(arguments, {f"APPTAINERENV_{name}": value for name, value in wish.variables.items()}, [])


def _podman(wish: Wish) -> Call:
    # With systemd as its manager, Podman would move the container out of the task's cgroup.
    first = ["--cgroup-manager=cgroupfs", "--log-level=error"]
    options = ["--quiet", f"--umask={wish.umask:04o}", *_podman_cgroup()]
    options += ["--userns=keep-id", "--group-add=keep-groups"] if os.geteuid() else ["--pids-limit=0"]
    options += [f"--device=nvidia.com/gpu={each}" for each in wish.gpus]
    arguments, variables = _run(wish, options)
    return Call([*first, *arguments], variables, [*first, "rm", "--force", "--ignore", "--time=0", wish.name])


def _podman_cgroup() -> list[str]:
    """Keep the container in our cgroup, or beneath it. Only crun can be told to leave cgroups alone."""
    if not os.path.exists("/sys/fs/cgroup/cgroup.controllers"):  # Version 1, where only root's Podman makes one.
        return ["--cgroups=no-conmon", *([] if os.geteuid() else ["--cgroup-parent=."])]
    if crun := shutil.which("crun"):
        return [f"--runtime={crun}", "--cgroups=disabled"]
    with open("/proc/self/cgroup") as file:
        own = next(line[3:].rstrip("\n") for line in file if line.startswith("0::"))
    if not os.access(f"/sys/fs/cgroup{own}", os.W_OK):
        return ["--cgroups=no-conmon"]
    return ["--cgroups=no-conmon", f"--cgroup-parent={os.path.join(own, 'container') if os.geteuid() else own}"]


def _docker(wish: Wish) -> Call:
    """Its daemon starts the container, which therefore inherits neither our groups nor our limits."""
    options = [f"--group-add={group}" for group in os.getgroups()]
    options.append(f"--cidfile={os.path.join(wish.folder, ID_FILE)}")
    options.append(f"--cpu-shares={1024 * min(wish.limits.get('cpus', 1), 256)}")
    if memory_mib := wish.limits.get("memory_mib") or wish.memory_mib:  # Nothing else would bound it.
        options += [f"--memory={memory_mib}m", f"--memory-swap={memory_mib}m"]
    if cores := wish.limits.get("cores"):
        options.append(f"--cpuset-cpus={','.join(map(str, cores))}")
    if most := wish.limits.get("processes"):
        options.append(f"--pids-limit={most}")
    options += [f'--gpus="device={",".join(wish.gpus)}"'] if wish.gpus else []
    return Call(*_run(wish, options), ["rm", "--force", wish.name])


def _run(wish: Wish, own_options: list[str]) -> tuple[list[str], dict[str, str]]:
    """What Podman and Docker have in common."""
    variables = {"HOME": "/tmp", **wish.variables}
    if not wish.gpus:  # CUDA's images ask for all of them.
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    else:  # Only these are there, and CUDA counts them from 0.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(wish.gpus))))
    awkward = {name: value for name, value in variables.items() if not _suits_a_line(value)}
    listing = os.path.join(wish.folder, "variables")
    with open(os.open(listing, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.writelines(f"{name}={value}\n" for name, value in variables.items() if name not in awkward)
    arguments = [
        *("run", "--rm", "--init", "--interactive", f"--name={wish.name}", "--log-driver=none", "--network=host"),
        *(f"--user={os.geteuid()}:{os.getegid()}", "--security-opt=no-new-privileges", "--security-opt=label=disable"),
        *(f"--workdir={wish.workdir}", *_mounts(wish), f"--env-file={listing}", *(f"--env={name}" for name in awkward)),
        *([f"--shm-size={wish.memory_mib}m"] if wish.memory_mib else []),
        *([] if wish.via_entrypoint else ["--entrypoint="]),
        *(*own_options, "--", wish.image.removeprefix("docker://"), *wish.argv),
    ]
    return arguments, awkward


def _suits_a_line(value: str) -> bool:
    return value.isprintable() and len(value.encode()) < _MAX_LINE_BYTES


def _mounts(wish: Wish) -> list[str]:
    """All three read the option as a row of CSV, so a quoted path can add no field."""

    def quoted(field: str) -> str:
        return '"' + field.replace('"', '""') + '"'

    return [
        f"--mount=type=bind,{quoted('source=' + source)},{quoted('target=' + target)}{',ro' if is_read_only else ''}"
        for target, source, is_read_only in sorted(wish.mounts)
    ]
