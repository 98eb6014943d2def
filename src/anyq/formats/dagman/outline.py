"""The nodes of a DAG and the order among them, from its file and from those that it splices in."""

from __future__ import annotations

import os

from anyq.cycles import find_cycle
from anyq.errors import InputError
from anyq.formats.dagman.lines import Files, words
from anyq.formats.dagman.steps import SETTINGS, Step, integer, usage
from anyq.formats.submission import malformed, shown
from anyq.limits import MAX_DAG_LINKS, MAX_DAG_TASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from anyq.cycles import Edge
    from anyq.formats.dagman.lines import Description, Line
    from anyq.formats.submission import Submission

MAX_NAME_CHARS = 1000
_MAX_SETTINGS = 10_000_000  # Lines for ALL_NODES, times nodes.
_DECLARATIONS = ("JOB", "NODE", "FINAL", "SPLICE", "SUBDAG", "SUBMIT-DESCRIPTION")
_NOT_HONOURED = {
    "CONFIG": "anyq reads none of DAGMan's settings; `anyq edit --throttle` limits how many tasks run at once",
    "DOT": "anyq draws no graph",
    "NODE-STATUS-FILE": "`anyq show` has the nodes' states",
    "JOBSTATE-LOG": "`anyq show` has the nodes' history",
    "SAVE-POINT-FILE": "anyq writes a rescue file only when the DAG fails",
    "SET-JOB-ATTR": "there is no DAGMan job to set it on",
}
_REFUSED = {
    "SERVICE": "anyq does not take SERVICE nodes; submit the service as a job of its own",
    "PROVISIONER": "anyq does not take PROVISIONER nodes; its pools provide the capacity",
    "CONNECT": "anyq does not take CONNECT; join splices with PARENT and CHILD",
    "PIN-IN": "anyq does not take PIN_IN; join splices with PARENT and CHILD",
    "PIN-OUT": "anyq does not take PIN_OUT; join splices with PARENT and CHILD",
    "REJECT": "the file says REJECT, so it must not be run",
}


class _Scope:
    """One DAG file, with its includes."""

    def __init__(self, prefix: str, folder: str, above: tuple[str, ...]) -> None:
        self.prefix, self.folder, self.above = prefix, folder, above
        self.nodes: dict[str, int] = {}
        self.splices: dict[str, tuple[list[int], list[int]]] = {}  # The nodes that come first in it, and last.
        self.subdags: dict[str, range] = {}
        self.descriptions: dict[str, Description] = {}


class Outline:
    def __init__(self, submission: Submission) -> None:
        self.files = Files(submission)
        self.steps: list[Step] = []
        self.edges: list[Edge] = []
        self.children: set[int] = set()
        self.final: int | None = None
        self.limits: dict[str, int] = {}
        self.variables: dict[str, str] = {}  # Of the environment.
        self.named_variables: list[str] = []
        self._submission = submission
        self._parents: set[int] = set()
        self._edge_places: list[str] = []
        self._links = self._settings = 0

    def read(self, name: str, text: str) -> None:
        scope = _Scope("", "", (os.path.normpath(name),))
        self._read(self.files.lines(name, self.files.counted(name, text, f"{name}:1"), "", scope.above), scope)
        if not self.steps:
            raise InputError(f"{name}:1: there is no JOB line, so there is nothing to run")
        if cycle := find_cycle(len(self.steps), self.edges):
            names = [self.steps[node].node["name"] for node, _ in (*cycle, cycle[0])]
            route = " -> ".join(names if len(names) < 12 else [*names[:5], "...", *names[-5:]])
            raise InputError(f"{self._edge_places[max(edge for _, edge in cycle)]}: the nodes form a cycle: {route}")

    def _read(self, lines: list[Line], scope: _Scope) -> None:
        """A node may be spoken of before it is declared."""
        for line in lines:
            if line.keyword == "SUBMIT-DESCRIPTION":
                if line.block is None:
                    raise usage(line, "SUBMIT-DESCRIPTION NAME {, then the description, then } on a line of its own")
                scope.descriptions[line.rest.split()[0]] = line.block
        for line in lines:
            if line.keyword in ("JOB", "NODE", "FINAL"):
                self._declare(line, scope)
            elif line.keyword in ("SPLICE", "SUBDAG"):
                self._splice(line, scope)
            elif line.keyword in _REFUSED:
                raise InputError(f"{line.where}: {_REFUSED[line.keyword]}")
        for line in lines:
            if line.keyword in SETTINGS:
                self._set(line, scope, *SETTINGS[line.keyword](line))
            elif line.keyword == "PARENT":
                self._link(line, scope)
            elif line.keyword in ("CATEGORY", "MAXJOBS"):
                self._categorise(line, scope)
            elif line.keyword == "ENV":
                self._environment(line)
            elif line.keyword in _NOT_HONOURED:
                name = line.keyword.replace("-", "_")
                self._submission.note(line.where, f"{name} is not honoured: {_NOT_HONOURED[line.keyword]}")
            elif line.keyword not in _DECLARATIONS:
                whole = f"{line.keyword} {line.rest}"
                raise malformed(line.where, f"{shown(line.keyword)} is not a command of DAG files", whole)

    def _new_name(self, line: Line, name: str, scope: _Scope) -> str:
        if name in scope.nodes or name in scope.splices:
            raise InputError(f"{line.where}: there is already a node {shown(name)}")
        if name.upper() in ("PARENT", "CHILD", "ALL_NODES") or "+" in name:
            raise InputError(f"{line.where}: {shown(name)} cannot be a node's name, which has no + and is no keyword")
        if len(scope.prefix) + len(name) > MAX_NAME_CHARS:
            raise InputError(f"{line.where}: a node's name has more than {MAX_NAME_CHARS:,} characters")
        return scope.prefix + name

    def _declare(self, line: Line, scope: _Scope) -> None:
        form, stated = f"{line.keyword} NAME SUBMIT_FILE [DIR FOLDER] [NOOP] [DONE]", words(line.rest)
        if len(stated) < (1 if line.block else 2):
            raise usage(line, form)
        if len(self.steps) == MAX_DAG_TASKS:
            raise InputError(f"{line.where}: the DAG has more than {MAX_DAG_TASKS:,} nodes")
        description = line.block or scope.descriptions.get(stated[1]) or stated[1]
        step = Step(self._new_name(line, stated[0], scope), description, scope.folder, line.where)
        if options := stated[1 if line.block else 2 :]:
            step.folder, flags = _options(line, options, scope.folder, form)
            step.node.update(flags)  # type: ignore[typeddict-item]
        if line.keyword == "FINAL":
            if self.final is not None or scope.prefix:
                raise InputError(f"{line.where}: only the outermost DAG may have a FINAL node, and only one")
            self.final = len(self.steps)
        scope.nodes[stated[0]] = len(self.steps)
        self.steps.append(step)

    def _splice(self, line: Line, scope: _Scope) -> None:
        stated, form = words(line.rest), "SPLICE NAME DAG_FILE [DIR FOLDER]"
        if line.keyword == "SUBDAG":
            form = "SUBDAG EXTERNAL NAME DAG_FILE [DIR FOLDER] [NOOP] [DONE]"
            stated = stated[1:] if stated and stated[0].upper() == "EXTERNAL" else []
        if len(stated) < 2:
            raise usage(line, form)
        name, first = self._new_name(line, stated[0], scope), len(self.steps)
        folder, flags = _options(line, stated[2:], scope.folder, form)
        if flags and line.keyword == "SPLICE":
            raise usage(line, form)
        if flags:  # It does not run, so its file need not exist.
            scope.nodes[stated[0]] = first
            self.steps.append(Step(name, stated[1], folder, line.where))
            self.steps[-1].node.update(flags)  # type: ignore[typeddict-item]
            return
        if line.keyword == "SUBDAG":
            if not os.path.exists(os.path.join(self._submission.cwd, folder, stated[1])):
                raise InputError(
                    f"{line.where}: there is no file {shown(stated[1])}, and anyq does not take a SUBDAG that is "
                    "made while the DAG runs"
                )
            self._submission.note(line.where, "the SUBDAG is read now, and its nodes become this DAG's, as a SPLICE's")
        lines, above = self.files.nested(stated[1], folder, line.where, scope.above)
        self._read(lines, _Scope(f"{name}+", folder, above))
        if not (own := range(first, len(self.steps))):
            raise InputError(f"{line.where}: {shown(stated[1])} has no nodes")
        self._count_links(line, len(own))
        if line.keyword == "SUBDAG":
            scope.subdags[stated[0]] = own
            path = self._submission.absolute(os.path.join(folder, stated[1]))
            for number in own:
                self.steps[number].subdags += (path,)
        scope.splices[stated[0]] = (
            [each for each in own if each not in self.children],
            [each for each in own if each not in self._parents],
        )

    def _set(self, line: Line, scope: _Scope, name: str, apply: Callable[[Step], None]) -> None:
        if name in scope.nodes:
            apply(self.steps[scope.nodes[name]])
        elif name.upper() == "ALL_NODES":
            self._settings += len(scope.subdags)
            self._set_each(line, scope.nodes.values(), apply)
            for own in scope.subdags.values():
                self._set_subdag(line, own, apply)
        elif name in scope.subdags and line.keyword not in ("SCRIPT", "ABORT-DAG-ON"):
            self._set_subdag(line, scope.subdags[name], apply)
        elif name in scope.splices:
            raise InputError(f"{line.where}: anyq does not take {line.keyword} for a SPLICE or SUBDAG, only for a node")
        else:
            raise _unknown(line, name, scope)

    def _set_each(self, line: Line, numbers: Collection[int], apply: Callable[[Step], None]) -> None:
        self._settings += len(numbers) * (1 + line.rest.count("="))
        if self._settings > _MAX_SETTINGS:
            raise InputError(
                f"{line.where}: the lines for ALL_NODES and SUBDAGs set more than {_MAX_SETTINGS:,} things"
            )
        for number in numbers:
            if number != self.final:
                apply(self.steps[number])

    def _set_subdag(self, line: Line, own: range, apply: Callable[[Step], None]) -> None:
        """DAGMan retries a SUBDAG from its rescue file, which comes to retrying the nodes that have failed."""
        if line.keyword == "DONE":
            self._set_each(line, own, apply)
        elif line.keyword == "RETRY":
            self._set_each(line, own, lambda step: None if "retries" in step.node else apply(step))
            self._submission.note(line.where, "RETRY of a SUBDAG goes to each of its nodes that has none of its own")
        else:
            self._submission.note(line.where, f"{line.keyword} is not honoured for a SUBDAG")

    def _link(self, line: Line, scope: _Scope) -> None:
        names = line.rest.split()
        cut = next((n for n, name in enumerate(names) if name.upper() == "CHILD"), 0)
        if not 0 < cut < len(names) - 1:
            raise usage(line, "PARENT NODE... CHILD NODE...")
        parents, children = self._ends(line, scope, names[:cut], 1), self._ends(line, scope, names[cut + 1 :], 0)
        if self.final in parents or self.final in children:
            raise InputError(f"{line.where}: a FINAL node has no parents or children")
        self.edges.append((parents, children))
        self._edge_places.append(line.where)
        self._parents.update(parents)
        self.children.update(children)

    def _ends(self, line: Line, scope: _Scope, names: list[str], side: int) -> list[int]:
        found = []
        self._count_links(line, len(names))
        for name in names:
            if name in scope.nodes:
                found.append(scope.nodes[name])
            elif name in scope.splices:
                self._count_links(line, len(scope.splices[name][side]))
                found += scope.splices[name][side]
            else:
                raise _unknown(line, name, scope)
        return found

    def _count_links(self, line: Line, count: int) -> None:
        self._links += count
        if self._links > MAX_DAG_LINKS:
            raise InputError(f"{line.where}: the DAG has more than {MAX_DAG_LINKS:,} parents and children")

    def _categorise(self, line: Line, scope: _Scope) -> None:
        is_limit = line.keyword == "MAXJOBS"
        if len(stated := line.rest.split()) != 2:
            raise usage(line, "MAXJOBS CATEGORY COUNT" if is_limit else "CATEGORY NODE CATEGORY")
        name = stated[not is_limit]
        name = name if name.startswith("+") else scope.prefix + name  # With a +, splices share it.
        if len(name) > MAX_NAME_CHARS:
            raise InputError(f"{line.where}: a category's name has more than {MAX_NAME_CHARS:,} characters")
        if is_limit:
            self.limits[name] = integer(line, stated[1], 1)
        else:
            self._set(line, scope, stated[0], lambda step: step.node.update({"category": name}))

    def _environment(self, line: Line) -> None:
        """Scripts, and jobs with getenv, have all of the submitter's, so GET only names variables."""
        from anyq.formats.htcondor.values import variables

        action, *rest = line.rest.split(None, 1) or [""]
        if action.upper() not in ("GET", "SET") or not rest:
            raise usage(line, "ENV GET NAME... or ENV SET NAME=value;...")
        if action.upper() == "GET":
            self.named_variables += rest[0].split()
            return
        try:
            self.variables |= variables(rest[0])
        except ValueError as error:
            raise malformed(line.where, str(error), line.rest) from None


def _options(line: Line, options: list[str], folder: str, form: str) -> tuple[str, dict[str, bool]]:
    flags, left, base = {}, iter(options), folder
    for option in left:
        if option.upper() in ("NOOP", "DONE"):
            flags[f"is_{option.lower()}"] = True
        elif option.upper() == "DIR" and (given := next(left, "")):
            folder = os.path.join(base, given)
        else:
            raise usage(line, form)
    return folder, flags


def _unknown(line: Line, name: str, scope: _Scope) -> InputError:
    alike = next((each for each in scope.nodes if each.lower() == name.lower()), None)
    hint = f"; letter case counts, and there is {shown(alike)}" if alike else ""
    hint = "; a comment needs a line of its own" if name.startswith("#") else hint
    return malformed(line.where, f"there is no node {shown(name)}{hint}", name)
