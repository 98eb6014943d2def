"""Finds what a task has made or changed in its scratch folder, among what its job asks for."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from typing import Callable

from anyq.agent import parcel
from anyq.agent.routes import Routes, is_pattern


class Outputs:
    def __init__(self, routes: Routes, folder: str, is_as_given: Callable[[parcel.Entry], bool]) -> None:
        """`is_as_given` tells an input that the task has not changed."""
        self._routes = routes
        self._folder = folder
        self._is_as_given = is_as_given
        self.missing: list[str] = []  # That the job asks for by name.
        self.found: list[parcel.Entry] = []
        targets = set()
        for output in self._present():
            for entry in self._entries(output):
                target = routes.target(entry.name, stat.S_ISDIR(entry.status.st_mode), entry.extras.get("output"))
                if target is not None and (entry.name, target) not in targets and self._is_due(entry, target):
                    targets.add((entry.name, target))
                    self.found.append(entry)

    def _present(self) -> list[str]:
        if self._routes.outputs is None:
            names = sorted(os.listdir(self._folder))
            if self._routes.keep_paths:
                return names
            return [name for name in names if not os.path.isdir(self._path(name))]  # HTCondor looks only at the top.
        present = []
        for output, written in self._routes.outputs.items():
            names = self._matching(output)
            if not names:
                self.missing.append(written)
            present += names
        return present

    def _matching(self, output: str) -> list[str]:
        if os.path.exists(self._path(output)):
            return [output]
        if not is_pattern(output):
            return []
        paths = glob.glob(os.path.join(glob.escape(self._folder), output))
        return sorted(path.removeprefix(f"{self._folder}/") for path in paths)

    def _entries(self, output: str) -> Iterator[parcel.Entry]:
        for entry in parcel.entries(output, self._path(output), self._link_text):
            name = os.path.normpath(entry.name)
            if self._routes.outputs is None or self._routes.output_of(name) == output:
                yield entry._replace(name=name)
            else:
                yield entry._replace(name=name, extras={**entry.extras, "output": output})

    def _is_due(self, entry: parcel.Entry, target: str) -> bool:
        if not self._is_as_given(entry):
            return True
        # A job that remaps an input to another place wants a copy there.
        return self._routes.is_remapped(entry.name) and os.path.normpath(target) not in self._routes.origins(entry.name)

    def _link_text(self, name: str, path: str) -> str | None:
        """None for a link that would lead nowhere at home, so that its content comes instead."""
        name = os.path.normpath(name)
        text = os.readlink(path)
        if self._is_as_given(parcel.Entry(name, path, os.lstat(path), {"link": text})):
            return text
        for root in (self._folder, os.path.realpath(self._folder)):
            if text.startswith(f"{root}/"):
                text = os.path.relpath(text, os.path.join(root, os.path.dirname(name)))
        if self._routes.link_target(name, text) and parcel.leads_within(self._folder, name, text):
            return text
        if os.path.isfile(path):
            return None
        # A folder elsewhere may be huge, so it comes only if the job asks for it.
        return None if os.path.isdir(path) and self._routes.outputs is not None else text

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)
