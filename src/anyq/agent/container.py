"""One task's container: what it sees of the node, which processes are in it, and its removal."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from typing import Callable

from anyq.agent import gpus, processes, runtimes
from anyq.agent.environment import for_runtime, in_container
from anyq.agent.processes import Process
from anyq.agent.recipe import Json
from anyq.agent.runtimes import Mount, Wish
from anyq.agent.trees import remove_tree

CLEARING_UP_S = 10
REMOVAL_TIMEOUT_S = 30
START_ALLOWANCE_S = 3600  # For fetching and unpacking its image, before its time limit begins to count.
_PROGRAMS = "/.anyq"  # At its own path, a program of the host's could hide one of the image's.
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Container:
    """A mistake raises ValueError."""

    def __init__(self, recipe: Json, marker: bytes) -> None:
        allowed, found = recipe.get("runtimes", ()), runtimes.installed()
        runtime = next((name for name in allowed if name in found), None)
        if runtime is None:
            raise ValueError(f"its container needs {' or '.join(allowed) or 'a runtime'}, which this node lacks")
        self.recipe, self.runtime, self.program, self.marker = recipe, runtime, found[runtime], marker
        self.is_apart = runtime == "docker"  # Its processes are neither our descendants nor in our cgroup.
        self.folder = tempfile.mkdtemp(prefix="anyq-container-")
        self._environment = for_runtime(os.environ)
        self.client = 0  # The id of the runtime's first process.
        self._removal: list[str] = []
        self._spared_until = 0.0
        self._starting_until = time.monotonic() + START_ALLOWANCE_S

    def wrap(
        self, image: str, command: Json, argv: list[str], workdir: str, variables: dict[str, str], files: list[str]
    ) -> tuple[list[str], dict[str, str]]:
        """The command and environment that run `argv` inside. It is to see `files`, which anyq has written."""
        recipe = self.recipe
        if image.startswith("/"):
            os.stat(image)
        workdir = os.path.normpath(workdir)
        if os.path.realpath(workdir) == "/":
            raise ValueError("a container cannot have / as its folder; submit the job from another")
        mounts = [Mount(workdir, workdir), *(Mount(path, path, True) for path in files)]
        mounts += [Mount(folder, folder) for folder in _folders_named(recipe.get("variables", {}))]
        if command.get("own_program") and not os.path.abspath(argv[0]).startswith(f"{workdir}/"):
            mounts.append(Mount(f"{_PROGRAMS}/{os.path.basename(argv[0])}", os.path.abspath(argv[0]), True))
            argv = [mounts[-1].target, *argv[1:]]
        devices = gpus.listed(variables.get("ANYQ_GPUS", ""))
        wish = Wish(
            name=f"anyq-{self.marker.decode()}",
            image=image,
            argv=argv if argv[0] else argv[1:],
            via_entrypoint=not argv[0] or command.get("via_entrypoint", False),
            workdir=workdir,
            mounts=list({each.target: each for each in mounts}.values()),
            variables={name: value for name, value in variables.items() if _VARIABLE.fullmatch(name)},
            gpus=devices if self.runtime == "apptainer" else gpus.as_the_host_names_them(devices),
            umask=recipe.get("umask", 0o077),
            memory_mib=recipe.get("memory_mib"),
            limits=recipe.get("limits", recipe),
            folder=self.folder,
        )
        call = runtimes.call(self.runtime, wish)
        if self.runtime != "apptainer":  # The client has these under their own names, and must not obey them.
            harmless = in_container(call.variables).keys() - self._environment.keys()
            if steering := sorted(call.variables.keys() - harmless):
                raise ValueError(f"{steering[0]} must be one line of plain text to be passed to {self.runtime}")
        self._removal = call.removal
        return [self.program, *call.arguments], self._environment | call.variables | {
            "ANYQ_ATTEMPT": variables["ANYQ_ATTEMPT"]
        }

    def is_starting(self, members: Callable[[], list[Process]]) -> bool:
        """Whether the runtime is still at work on the image, and has not started the command."""
        if time.monotonic() < self._starting_until and self._has_started(members()):
            self._starting_until = 0
        return time.monotonic() < self._starting_until

    def _has_started(self, members: list[Process]) -> bool:
        if self.is_apart:  # Its processes may be hidden from us.
            with contextlib.suppress(OSError):
                return os.path.getsize(os.path.join(self.folder, runtimes.ID_FILE)) > 0
            return False
        job = b"ANYQ_JOB_ID=%d" % self.recipe["job"]  # A site may deny Apptainer a namespace of its own.
        return bool(_inside(members)) or any(processes.has_variable(member.pid, job) for member in members)

    def members(self, descendants: list[Process]) -> list[Process]:
        """Who is to be stopped, woken or killed, parents first.

        The runtime is spared while it serves the task or clears up after it: killed, it leaves its state behind, and
        woken, it may lose the task's exit status.
        """
        found = descendants + self._apart_from(descendants) if self.is_apart else descendants
        if inside := _inside(found):
            self._spared_until = time.monotonic() + CLEARING_UP_S
        elif time.monotonic() > self._spared_until or all(each.pid != self.client for each in found):
            return found
        return [each for each in found if each in inside or "T" in processes.thread_states(each.pid)]

    def inside(self, members: list[Process]) -> list[Process]:
        """Who is to hear a signal. The runtime's own processes would repeat it, or die of it."""
        return _inside(members) or members

    def _apart_from(self, descendants: list[Process]) -> list[Process]:
        alive = [each for each in processes.everyone() if not each.is_zombie]
        known = {each.pid for each in descendants}
        marked = [each for each in alive if processes.has_variable(each.pid, b"ANYQ_ATTEMPT=" + self.marker)]
        found = {*marked, *processes.descendants(alive, [each.pid for each in marked])}
        return sorted((each for each in found if each.pid not in known), key=lambda each: (each.born_s, each.pid))

    def remove(self) -> None:
        """A runtime does this itself, unless it was killed first."""
        if self._removal:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                subprocess.run(
                    [self.program, *self._removal],
                    env=self._environment,
                    cwd="/",
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=REMOVAL_TIMEOUT_S,
                )
            _end_descendants()  # Rootless Podman leaves one to hold its user namespace.
        remove_tree(self.folder)


def _end_descendants() -> None:
    for process in processes.descendants(processes.everyone(), [os.getpid()]):
        with contextlib.suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)
            if "D" not in processes.thread_states(process.pid):
                os.waitpid(process.pid, 0)


def _folders_named(variables: dict[str, str]) -> list[str]:
    """A credential is renewed by a rename, which a mount of the file alone would not follow."""
    paths = [value.removeprefix("FILE:") for value in variables.values()]
    return [os.path.dirname(path) for path in paths if path.startswith("/") and os.path.isfile(path)]


def _inside(members: list[Process]) -> list[Process]:
    """Those in the container's namespace, but for its init."""
    depth = len(_ids_of(os.getpid()))
    return [each for each in members if _ids_of(each.pid)[depth:] not in ([], ["1"])]


def _ids_of(pid: int) -> list[str]:
    """Its id in each of the nested namespaces that it is in."""
    return processes.status_of(pid).get("NSpid", "").split()
