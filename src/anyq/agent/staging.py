"""Runs a task in a scratch folder: inputs are put in, and outputs appear at home only when whole."""

from __future__ import annotations

import json
import os
import shutil
import tempfile

from anyq.agent import parcel
from anyq.agent.recipe import Json


class Routes:
    """Where a task's files go, both ways."""

    def __init__(self, staging: Json, values: Json, home: str) -> None:
        self.home, self.logs = home, values["logs"]
        self.keep_paths = staging.get("keep_paths", False)
        self.inputs = [name.format_map(values) for name in staging.get("inputs", ())]
        self.outputs = [name.format_map(values) for name in staging["outputs"]] if "outputs" in staging else None
        self.remaps = {a.format_map(values): b.format_map(values) for a, b in staging.get("remaps", {}).items()}
        self.landings: dict[str, str] = {
            a.format_map(values): b.format_map(values) for a, b in staging.get("landings", {}).items()
        }

    def landing(self, name: str) -> str:
        if name in self.landings:
            return self.landings[name]
        plain = os.path.normpath(name)
        if self.keep_paths and not os.path.isabs(plain) and plain.split("/")[0] != "..":
            return plain
        return os.path.basename(name)

    def target(self, output: str) -> str:
        landing = self.landing(output)
        usual = os.path.join(self.remaps.get("", ""), landing)  # The empty name stands for all that have no remap.
        return os.path.join(self.home, self.remaps.get(output, self.remaps.get(landing, usual)))


class Scratch:
    """On a node that sees the task's home folder."""

    def __init__(self, routes: Routes, folder: str) -> None:
        self.routes, self.folder = routes, folder
        self.before: dict[str, tuple[int, int]] = {}

    def fill(self, executable: str | None) -> str | None:
        """Put the inputs in, and return the path of the executable's copy."""
        self._bring_in()
        if executable is not None:
            copy = os.path.join(self.folder, os.path.basename(executable))
            _copy(executable, copy)
            os.chmod(copy, 0o755)
            executable = copy
        self.before = self._files() if self.routes.outputs is None else {}
        return executable

    def copy_of(self, path: str) -> str | None:
        """Where the file at this absolute path has landed, if it is among the inputs."""
        for name in self.routes.inputs:
            copy = os.path.join(self.folder, self.routes.landing(name))
            if (
                path.startswith("/")
                and path.endswith(os.path.join("/", os.path.normpath(name)))
                and os.path.isfile(copy)
            ):
                return copy
        return None

    def bring_back(self) -> list[str]:
        """Send the outputs home, and return those that were promised but are not there."""
        names = self.routes.outputs
        if names is None:
            names = [name for name, stamp in self._files().items() if self.before.get(name) != stamp]
        missing = [name for name in names if not os.path.exists(os.path.join(self.folder, name))]
        self._send_home([name for name in names if name not in missing])
        return missing

    def keep(self) -> str:
        """Beside the job's logs if it can be, since a batch system empties its temporary folders."""
        try:
            os.makedirs(self.routes.logs, 0o700, exist_ok=True)
            return str(shutil.move(self.folder, self.routes.logs))
        except OSError:
            return self.folder

    def finish(self) -> None:
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _bring_in(self) -> None:
        for name in self.routes.inputs:
            _copy(os.path.join(self.routes.home, name), os.path.join(self.folder, self.routes.landing(name)))

    def _send_home(self, names: list[str]) -> None:
        for name in names:
            _copy(os.path.join(self.folder, name), self.routes.target(name))

    def _files(self) -> dict[str, tuple[int, int]]:
        """HTCondor's own rule looks only at the top."""
        found, folders = {}, [""]
        for folder in folders:
            with os.scandir(os.path.join(self.folder, folder)) as entries:
                for each in entries:
                    if each.is_file():
                        found[folder + each.name] = (each.stat().st_mtime_ns, each.stat().st_size)
                    elif self.routes.keep_paths and each.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}{each.name}/")
        return found


class InDepot(Scratch):
    """The server has put the inputs in the depot's cache, and will fetch the outputs and remove the folder."""

    def __init__(self, routes: Routes, folder: str, staging: Json) -> None:
        super().__init__(routes, folder)
        self.parcels, self.program = staging["parcels"], staging.get("program")

    def keep(self) -> str:
        kept = os.path.join(os.path.dirname(os.path.dirname(self.folder)), "kept", os.path.basename(self.folder))
        shutil.copytree(self.folder, kept, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        return kept

    def finish(self) -> None:
        pass

    def _bring_in(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        for landing, path in self.parcels:
            root = os.path.normpath(os.path.join(self.folder, landing))
            os.makedirs(os.path.dirname(root), exist_ok=True)
            with open(path, "rb", buffering=2**18) as source:
                parcel.unpack(source, lambda name, _: root + name)  # noqa: B023
        if self.program:
            os.chmod(os.path.join(self.folder, self.program), 0o755)

    def _send_home(self, names: list[str]) -> None:
        if names:
            with open(f"{self.folder}.outputs", "w") as file:
                json.dump(names, file)


def scratch_for(staging: Json, values: Json, home: str) -> Scratch:
    routes = Routes(staging, values, home)
    if "parcels" in staging:
        return InDepot(routes, staging["folder"], staging)
    return Scratch(routes, tempfile.mkdtemp(prefix="anyq-scratch-"))


def _copy(source: str, target: str) -> None:
    if os.path.isdir(source):
        shutil.copytree(source, target, copy_function=_copy_file, dirs_exist_ok=True)
    else:
        _copy_file(source, target)


def _copy_file(source: str, target: str) -> None:
    if target.endswith("/") or os.path.isdir(target):
        target = os.path.join(target, os.path.basename(source))
    if os.path.exists(target) and not os.path.isfile(target):
        return  # Remapped to a device such as /dev/null, which a rename would replace.
    os.stat(source)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    descriptor, partial = tempfile.mkstemp(prefix=".anyq-", dir=os.path.dirname(target))
    os.close(descriptor)
    try:
        shutil.copy2(source, partial)
        os.replace(partial, target)
    except OSError:
        os.unlink(partial)
        raise
