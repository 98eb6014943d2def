"""Runs a task in a scratch folder: inputs are copied in, and outputs appear at home only when whole."""

from __future__ import annotations

import os
import shutil
import tempfile

from anyq.agent.recipe import Json


class Scratch:
    def __init__(self, staging: Json, values: Json, home: str) -> None:
        self.home = home
        self.keep_paths = staging.get("keep_paths", False)
        self.inputs = [name.format_map(values) for name in staging.get("inputs", ())]
        self.outputs = [name.format_map(values) for name in staging["outputs"]] if "outputs" in staging else None
        self.remaps = {a.format_map(values): b.format_map(values) for a, b in staging.get("remaps", {}).items()}
        self.folder = tempfile.mkdtemp(prefix="anyq-scratch-")
        self.before: dict[str, tuple[int, int]] = {}

    def fill(self, executable: str | None) -> str | None:
        """Copy the inputs in, and return the path of the executable's copy."""
        for name in self.inputs:
            _copy(os.path.join(self.home, name), os.path.join(self.folder, self._landing(name)))
        if executable is not None:
            copy = os.path.join(self.folder, os.path.basename(executable))
            _copy(executable, copy)
            os.chmod(copy, 0o755)
            executable = copy
        self.before = self._files()
        return executable

    def bring_back(self) -> list[str]:
        """Copy the outputs home, and return those that were promised but are not there."""
        names = self.outputs
        if names is None:
            names = [name for name, stamp in self._files().items() if self.before.get(name) != stamp]
        missing = [name for name in names if not os.path.exists(os.path.join(self.folder, name))]
        for name in names:
            if name not in missing:
                landing = self._landing(name)
                target = os.path.join(self.home, self.remaps.get(name, self.remaps.get(landing, landing)))
                _copy(os.path.join(self.folder, name), target)
        return missing

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _landing(self, name: str) -> str:
        plain = os.path.normpath(name)
        if self.keep_paths and not os.path.isabs(plain) and plain.split("/")[0] != "..":
            return plain
        return os.path.basename(name)

    def _files(self) -> dict[str, tuple[int, int]]:
        with os.scandir(self.folder) as entries:
            return {each.name: (each.stat().st_mtime_ns, each.stat().st_size) for each in entries if each.is_file()}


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
