"""Where a task's files go: from its home folder to its scratch folder, and back."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator

from anyq.agent.recipe import Json


class Routes:
    """A *name* is a normalised path that starts in the scratch folder. An *output* is one that the job asks for."""

    def __init__(self, staging: Json, values: Json, home: str) -> None:
        self.home = home
        self.keep_paths = staging.get("keep_paths", False)
        self._remaps = {a.format_map(values): b.format_map(values) for a, b in staging.get("remaps", {}).items()}
        self._landings: dict[str, str] = {
            a.format_map(values): b.format_map(values) for a, b in staging.get("landings", {}).items()
        }
        given = [path.format_map(values) for path in staging.get("inputs", ())]
        # The name of each, and its path at home.
        self.inputs = [(os.path.normpath(self._landing(path)), os.path.join(home, path)) for path in given]
        self.outputs: dict[str, str] | None = None  # By name, as the job wrote them.
        if "outputs" in staging:
            asked = [path.format_map(values) for path in staging["outputs"]]
            self.outputs = {os.path.normpath(path): path for path in asked}
        self._patterns = [name for name in self.outputs or () if is_pattern(name)]

    def output_of(self, name: str) -> str | None:
        """The innermost output that holds this name. None if the job has not asked for it."""
        if self.outputs is None:
            return name if _is_inside(name) and (self.keep_paths or "/" not in name) else None
        return next((folder for folder in _upwards(name) if self._is_output(folder)), None)

    def target(self, name: str, is_folder: bool = False, output: str | None = None) -> str | None:
        """Where it belongs at home, if anywhere. `output` chooses among outputs that lie one within another."""
        output = output or self.output_of(name)
        if output is None or output not in _upwards(name) or not self._is_output(output):
            return None
        written = self._as_written(output)
        usual = os.path.join(self._remaps.get("", ""), self._landing(written))  # "" stands for all without a remap.
        root = os.path.join(self.home, self._remap(output) or usual)
        if name != output or is_folder:
            return _below(root, output, name)
        if root.endswith("/") or (written in self._remaps and os.path.isdir(root)):
            return os.path.join(root, os.path.basename(name))
        return root

    def is_remapped(self, name: str) -> bool:
        """Whether the job has chosen a place for this very output."""
        output = self.output_of(name)
        return output is not None and self._remap(output) is not None

    def origins(self, name: str) -> list[str]:
        """Where at home it may have been copied from."""
        above = set(_upwards(name))
        return [os.path.normpath(_below(path, landing, name)) for landing, path in self.inputs if landing in above]

    def link_target(self, name: str, text: str) -> str | None:
        """The place at home that this link must lead to, or None if it cannot come home as a link.

        It can if it leads to another of the job's files, and the two lie at home as they do in the scratch folder.
        """
        other, target = link_destination(name, text), self.target(name)
        if other is None or target is None:
            return None
        places = [self.target(other, is_folder=True)]
        # Or files that come back into this output later would be written into an input.
        if self.outputs is None or name != self.output_of(name):
            places += self.origins(other)
        reached = os.path.normpath(os.path.join(os.path.dirname(target), text))
        return next((place for place in places if place and os.path.normpath(place) == reached), None)

    def _is_output(self, name: str) -> bool:
        if self.outputs is None:
            return self.output_of(name) == name
        return name in self.outputs or any(_matches(name, pattern) for pattern in self._patterns)

    def _as_written(self, output: str) -> str:
        return (self.outputs or {}).get(output, output)

    def _remap(self, output: str) -> str | None:
        written = self._as_written(output)
        landing = self._landing(written)
        remap: str | None = self._remaps.get(written) or (self._remaps.get(landing) if landing else None)
        return remap

    def _landing(self, path: str) -> str:
        if path in self._landings:
            return self._landings[path]
        plain = os.path.normpath(path)
        if self.keep_paths and (plain == "." or _is_inside(plain)):
            return plain
        base = os.path.basename(path)
        return "" if base == ".." else base


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def link_destination(name: str, text: str) -> str | None:
    """The name that a relative link leads to. None if it leads out, or if other links could change the answer."""
    steps = [step for step in text.split("/") if step not in ("", ".")]
    if text.startswith("/") or ".." in steps[steps.count("..") :]:
        return None
    destination = os.path.normpath(os.path.join(os.path.dirname(name), text))
    return destination if destination == "." or _is_inside(destination) else None


def _is_inside(name: str) -> bool:
    return name.partition("/")[0] not in ("", ".", "..")


def _upwards(name: str) -> Iterator[str]:
    """The name, and each folder that it is in."""
    is_inside = _is_inside(name)
    yield name
    while "/" in name[1:] and os.path.basename(name) != "..":
        name = os.path.dirname(name)
        yield name
    if is_inside:
        yield "."


def _below(root: str, folder: str, name: str) -> str:
    """Where `name` is when `folder` is at `root`."""
    if name == folder:
        return root
    return os.path.join(root, name if folder == "." else name[len(folder) + 1 :])


def _matches(name: str, pattern: str) -> bool:
    """As in a shell: a wildcard takes no slash and no leading dot."""
    steps, wanted = name.split("/"), pattern.split("/")
    return len(steps) == len(wanted) and all(map(_step_matches, steps, wanted))


def _step_matches(step: str, pattern: str) -> bool:
    if step in ("", ".", ".."):
        return step == pattern
    return fnmatch.fnmatchcase(step, pattern) and (pattern.startswith(".") or not step.startswith("."))
