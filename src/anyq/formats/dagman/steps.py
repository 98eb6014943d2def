"""A DAG's nodes as its files state them, and the commands that set something for a node."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.formats.htcondor.macros import full_name
from anyq.formats.submission import malformed, shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from anyq.formats.dagman.lines import Description, Line
    from anyq.spec import Node

    Setting = tuple[str, Callable[["Step"], None]]  # The node's name, and what to do to it.

_VARIABLE = re.compile(r'\s*+(\+?[A-Za-z_][\w.]*+)\s*+=\s*+"((?:[^"\\]++|\\.)*+)"', re.ASCII)


class Script:
    def __init__(self, words: list[str], where: str, streams: dict[str, str]) -> None:
        self.words, self.where, self.streams = words, where, streams


class Step:
    """`node` has what goes to the server as it is."""

    __slots__ = ("appended", "description", "folder", "node", "priority", "scripts", "subdags", "variables", "where")

    def __init__(self, name: str, description: Description | str, folder: str, where: str) -> None:
        self.node: Node = {"name": name, "first": 0}
        self.description, self.folder, self.where = description, folder, where
        self.variables: dict[str, tuple[str, str, str]] = {}  # By lower-case name: the name, its value and its place.
        self.appended: frozenset[str] = frozenset()  # Those that overrule the submit file.
        self.scripts: dict[str, Script] = {}
        self.priority = 0
        self.subdags: tuple[str, ...] = ()  # The files that DAGMan would read only when its turn comes.


def usage(line: Line, form: str) -> InputError:
    hint = "; a comment needs a line of its own" if " #" in line.rest else ""
    return malformed(line.where, f"write {form}{hint}", line.rest)


def integer(line: Line, text: str, low: int = -(2**31) + 1, high: int = 2**31 - 1) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,10}", text) or not low <= int(text) <= high:
        raise malformed(line.where, f"{shown(text)} is not a whole number from {low:,} to {high:,}", text)
    return int(text)


def _variables(line: Line) -> Setting:
    name, *more = line.rest.split(None, 1) or [""]
    text, is_appended = "".join(more), False
    if text[:6].upper() in ("APPEND", "PREPEN") and (order := re.match(r"(?i)(APPEND|PREPEND)\s+(?!=|\s)", text)):
        text, is_appended = text[order.end() :], order[1].upper() == "APPEND"
    found, done = dict[str, tuple[str, str, str]](), 0
    while done < len(text) or not found:
        if not (pair := _VARIABLE.match(text, done)):
            raise usage(line, 'VARS NODE name="value" ..., with each value in double quotes')
        key, value, done = full_name(pair[1]).lower(), pair[2], pair.end()
        if key.startswith("queue"):
            raise InputError(f"{line.where}: a variable's name cannot begin with `queue`")
        found[key] = pair[1], re.sub(r'\\(["\\])', r"\1", value) if "\\" in value else value, line.where

    def apply(step: Step) -> None:
        step.variables.update(found)
        if is_appended or step.appended:
            step.appended = step.appended.union(found) if is_appended else step.appended.difference(found)

    return name, apply


def _script(line: Line) -> Setting:
    words, streams = line.rest.split(), {}
    if words and words[0].upper() == "DEFER":
        raise InputError(f"{line.where}: anyq does not take SCRIPT DEFER; let the script itself wait, or use RETRY")
    if len(words) > 2 and words[0].upper() == "DEBUG":
        names = {"STDOUT": ["stdout"], "STDERR": ["stderr"], "ALL": ["stdout", "stderr"]}.get(words[2].upper())
        if names is None:
            raise usage(line, "SCRIPT DEBUG FILE STDOUT|STDERR|ALL PRE|POST NODE PROGRAM [ARGUMENTS]")
        words, streams = words[3:], dict.fromkeys(names, words[1])
    if words and words[0].upper() == "HOLD":
        raise InputError(f"{line.where}: anyq does not take SCRIPT HOLD; it runs only PRE and POST scripts")
    if len(words) < 3 or (kind := words[0].lower()) not in ("pre", "post"):
        raise usage(line, "SCRIPT PRE|POST NODE PROGRAM [ARGUMENTS]")
    script = Script(words[2:], line.where, streams)
    return words[1], lambda step: step.scripts.__setitem__(kind, script)


def _numbers(line: Line, form: str, keyword: str = "") -> tuple[str, str, str | None]:
    """NODE VALUE [KEYWORD VALUE]."""
    words = line.rest.split()
    if len(words) != 2 and (len(words) != 4 or words[2].upper() != keyword):
        raise usage(line, form)
    return words[0], words[1], words[3] if words[2:] else None


def _retry(line: Line) -> Setting:
    name, count, unless = _numbers(line, "RETRY NODE COUNT [UNLESS-EXIT STATUS]", "UNLESS-EXIT")
    stated = {"retries": integer(line, count, 0, 10**6)} | ({"unless_exit": integer(line, unless)} if unless else {})
    return name, lambda step: step.node.update(stated)


def _abort(line: Line) -> Setting:
    name, status, result = _numbers(line, "ABORT-DAG-ON NODE STATUS [RETURN STATUS]", "RETURN")
    stated = integer(line, status), integer(line, result, 0, 255) if result else integer(line, status)
    return name, lambda step: step.node.update({"abort_on": stated})


def _pre_skip(line: Line) -> Setting:
    name, status, _ = _numbers(line, "PRE_SKIP NODE STATUS")
    stated = integer(line, status, 1, 255)
    return name, lambda step: step.node.update({"pre_skip": stated})


def _priority(line: Line) -> Setting:
    name, value, _ = _numbers(line, "PRIORITY NODE NUMBER")
    stated = integer(line, value)
    return name, lambda step: setattr(step, "priority", stated)


def _done(line: Line) -> Setting:
    if len(words := line.rest.split()) != 1:
        raise usage(line, "DONE NODE")
    return words[0], lambda step: step.node.update({"is_done": True})


SETTINGS: dict[str, Callable[[Line], Setting]] = {
    "VARS": _variables,
    "SCRIPT": _script,
    "RETRY": _retry,
    "ABORT-DAG-ON": _abort,
    "PRE-SKIP": _pre_skip,
    "PRIORITY": _priority,
    "DONE": _done,
}
