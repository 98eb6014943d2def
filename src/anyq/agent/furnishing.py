"""The host files and the temporary folder that a task's own batch system would have made for it."""

from __future__ import annotations

import os
import tempfile

from anyq.agent.recipe import Json
from anyq.agent.trees import remove_tree


class Furnishing:
    def __init__(self) -> None:
        self.files: list[str] = []
        self._folder: str | None = None

    def provide(self, command: Json, values: Json, in_container: bool) -> dict[bytes, bytes]:
        """Return the variables that name them. A container has a temporary folder of its own."""
        if "imitated_files" not in command:
            return {}
        folder = self._folder = tempfile.mkdtemp(prefix="anyq-task-")
        variables = {}
        for number, (name, text) in enumerate(command["imitated_files"].items()):
            path = variables[name] = os.path.join(folder, f"hosts-{number}")
            with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
                file.write(text.format_map(values))
            self.files.append(path)
        if not in_container:
            variables["TMPDIR"] = os.path.join(folder, "tmp")
            os.mkdir(variables["TMPDIR"], 0o700)
        return {os.fsencode(name): os.fsencode(path) for name, path in variables.items()}

    def remove(self) -> None:
        if self._folder:
            remove_tree(self._folder)
        self._folder, self.files = None, []
