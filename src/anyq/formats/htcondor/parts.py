"""What submit files and DAGs have in common in making parts."""

from __future__ import annotations

from anyq.formats.htcondor.macros import NeedsTaskNumber
from anyq.formats.sizes import THREAD_VARIABLES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from anyq.formats.htcondor.macros import Macros
    from anyq.spec import Overrides, Part


class Section:
    """Some commands, which are read again only when a queue variable or number that they looked at has changed."""

    def __init__(self, read: Callable[[], Any], is_exact: bool = False) -> None:
        self.is_exact = is_exact
        self._read = read
        self._seen: dict[str, str] | None = None
        self._result: Any = None

    def result(self, macros: Macros) -> Any:
        if self._seen is None or not self._seen.items() <= macros.row.items():
            macros.start(self.is_exact)
            try:
                self._result = self._read()
            except NeedsTaskNumber:
                self.is_exact = True
                raise
            self._seen = macros.read
        return self._result


class Memo(Section):
    """A section whose few results come round again and again, as the requests of a DAG's nodes do."""

    def __init__(self, read: Callable[[], Any]) -> None:
        super().__init__(read, is_exact=True)
        self._known: dict[tuple[tuple[str, str | None], ...], Any] = {}

    def result(self, macros: Macros) -> Any:
        found = self._known.get(tuple([(key, macros.row.get(key)) for key in self._seen or ()]))
        if found is None:
            found = super().result(macros)
            self._known[tuple((self._seen or {}).items())] = found
        return found


def imitated_variables(part: Part, inherited: Container[str], overrides: Overrides) -> dict[str, str]:
    variables = {"BATCH_SYSTEM": "HTCondor", "_CONDOR_JOB_IWD": "{workdir}"}
    if "staging" in part["command"] or overrides.get("inputs") or overrides.get("fetch"):
        variables |= dict.fromkeys(("_CONDOR_SCRATCH_DIR", "TMPDIR", "TMP", "TEMP"), "{workdir}")
    cpus = overrides.get("request", {}).get("cpus") or part["request"].get("cpus")
    if cpus or "RequestCpus" not in part.get("attributes", ()):
        variables |= dict.fromkeys((name for name in THREAD_VARIABLES if name not in inherited), str(cpus or 1))
    return variables


def only(keys: list[str], command: Any) -> Any:
    return {key: command[key] for key in keys}
