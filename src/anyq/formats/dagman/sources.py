"""The files that anyq has read for a node, where DAGMan would read them only when its turn comes."""

from __future__ import annotations

import os

from anyq.agent.sources import digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.dagman.forms import Form
    from anyq.formats.dagman.steps import Step
    from anyq.spec import Command


class Sources:
    def __init__(self) -> None:
        self._known: dict[tuple[Form | None, tuple[str, ...], str], dict[str, str]] = {}
        self._digests: dict[str, str | None] = {}

    def add_to(self, command: Command, step: Step, form: Form | None) -> None:
        """Make the task fail if one of them has changed by then. A script has no `form`."""
        key = form, step.subdags, command["argv"][0]
        if key not in self._known:
            paths = [*step.subdags, *(form.paths if form else ())]
            program = key[2].replace("{{", "{").replace("}}", "}")
            text = form and form.job.get("executables", {}).get(program)
            paths += [program] if text and not runs_as_it_is(program, text) else []
            for path in (each for each in paths if each not in self._digests):
                self._digests[path] = None if path.startswith(("/dev/", "/proc/")) else digest(path)
            self._known[key] = {path: found for path in paths if (found := self._digests[path])}
        if self._known[key]:
            command["sources"] = self._known[key]


def runs_as_it_is(path: str, text: str) -> bool:
    with open(path, "rb") as file:
        return os.access(path, os.X_OK) and file.read() == text.encode(errors="surrogateescape")
