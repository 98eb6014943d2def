"""The lines of a submit file: definitions, conditions, includes and queue statements."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.formats.htcondor.arithmetic import number
from anyq.formats.htcondor.items import Queue, output_of, read_queue
from anyq.formats.submission import malformed, require_text, shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from anyq.formats.htcondor.macros import Macros

    Lines = Iterator[tuple[str, str]]  # Each line's text and place.
    Definition = tuple[str, str, str]  # A name, its value and its place.

DEFINITION = r"(?s)(\+?[A-Za-z0-9_.]+)\s*(@?=)\s*(.*)"
_VERSION = (25, 0, 0)  # Of the language, for `if version >= ...`.
_MAX_INCLUDE_DEPTH = 20
_MAX_INCLUDES = 1000
_MAX_INCLUDED_CHARS = 2**24


class Statements:
    """Defines macros as it goes, so each queue statement must be dealt with before the next is asked for."""

    def __init__(self, macros: Macros, appended: Sequence[Definition] = ()) -> None:
        self._macros, self._appended = macros, appended
        self._includes = self._included_chars = 0

    def append(self) -> None:
        """Define what overrules the file."""
        for definition in self._appended:
            self._macros.define(*definition)
        self._appended = ()

    def queues(self, name: str, text: str, depth: int = 0, first_line: int = 1) -> Iterator[Queue]:
        require_text(name, text)
        lines = ((line, f"{name}:{number}") for number, line in enumerate(text.split("\n"), first_line))
        branches: list[_Branch] = []
        definition = re.compile(DEFINITION, re.ASCII)
        for line, where in _joined(lines):
            is_live = not branches or branches[-1].is_live
            if found := definition.fullmatch(line):
                value = _block(found[3], lines, where) if found[2] == "@=" else found[3]
                if is_live:
                    self._macros.define(found[1], value, where)
                continue
            keyword, rest = re.split(r"\s+|(?=[:(!])|$", line, maxsplit=1)
            keyword = keyword.lower()
            if keyword in ("if", "elif", "else", "endif"):
                self._branch(keyword, rest, where, branches)
            elif not is_live:
                continue
            elif keyword == "queue":
                self.append()
                yield read_queue(rest, where, lines, self._macros)
            elif keyword == "include" and ":" in rest:
                yield from self._include(rest, where, depth)
            elif keyword in ("error", "warning") and rest.startswith(":"):
                message = self._macros.line(rest[1:], where)
                if keyword == "error":
                    raise InputError(f"{where}: {message}")
                self._macros.submission.note(where, message)
            elif keyword == "use" and ":" in rest:
                raise InputError(f"{where}: anyq cannot read `use`, whose templates are in HTCondor's configuration")
            else:
                raise malformed(where, f"{shown(line)} is neither `name = value` nor a statement", line)
        if branches:
            raise InputError(f"{branches[-1].where}: this `if` has no `endif`")

    def _branch(self, keyword: str, condition: str, where: str, branches: list[_Branch]) -> None:
        if keyword == "if":
            branches.append(_Branch(where, is_settled=bool(branches) and not branches[-1].is_live))
        elif not branches or (branches[-1].has_else and keyword != "endif"):
            raise InputError(f"{where}: this `{keyword}` has no `if`")
        if keyword in ("else", "endif") and condition and not condition.startswith("#"):
            raise InputError(f"{where}: nothing may follow `{keyword}`")
        if keyword == "endif":
            branches.pop()
            return
        branch = branches[-1]
        branch.has_else = keyword == "else"
        branch.is_live = not branch.is_settled and (branch.has_else or self._holds(condition, where))
        branch.is_settled |= branch.is_live

    def _holds(self, condition: str, where: str) -> bool:
        is_negated = condition.startswith("!")
        text = self._macros.line(condition.removeprefix("!"), where)
        keyword, _, rest = " ".join(text.split()).lower().partition(" ")
        version = re.fullmatch(r"version\s*([<>]=?|[=!]=)\s*([0-9]{1,4}(?:\.[0-9]{1,4}){0,2})", text.lower())
        if keyword == "defined":
            # What a macro expanded to may be any text; a name is defined if its value is not empty.
            is_name = "$" not in condition and rest != ""
            self._macros.used.add(rest)
            value: float | None = bool(self._macros.table.get(rest, ("",))[0] if is_name else rest)
        elif version:
            wanted = tuple(map(int, version[2].split(".")))
            ours = _VERSION[: len(wanted)]
            value = number(f"{(ours > wanted) - (ours < wanted)} {version[1]} 0")
        else:
            value = {"": False, "yes": True, "no": False}.get(text.lower(), number(text))
        if value is None:
            raise malformed(where, f"{shown(text)} is not a condition; write `defined NAME`, true or false", text)
        return bool(value) != is_negated

    def _include(self, rest: str, where: str, depth: int) -> Iterator[Queue]:
        options, _, target = rest.partition(":")
        words = options.lower().split()
        target = self._macros.line(target, where)
        submission = self._macros.submission
        self._includes += 1
        if set(words) - {"ifexist", "command"} or not target:
            raise InputError(f"{where}: write `include : FILE`, `include ifexist : FILE` or `include : COMMAND |`")
        if depth >= _MAX_INCLUDE_DEPTH:
            raise InputError(f"{where}: includes are nested {_MAX_INCLUDE_DEPTH} deep; does a file include itself?")
        if self._includes > _MAX_INCLUDES or self._included_chars > _MAX_INCLUDED_CHARS:
            raise InputError(f"{where}: there are too many includes")
        if "command" in words or target.endswith("|"):
            text = output_of(target.removesuffix("|"), where, submission)
        else:
            try:
                text = submission.read(target, where)
            except InputError:
                if "ifexist" not in words:
                    raise
                return
        self._included_chars += len(text)
        yield from self.queues(target, text, depth + 1)


class _Branch:
    """An `if` that is still open. It is settled once no later branch can be taken."""

    def __init__(self, where: str, is_settled: bool) -> None:
        self.where = where
        self.is_settled = is_settled
        self.is_live = self.has_else = False


def _joined(lines: Lines) -> Lines:
    """Lines without comments, and joined where they end in a backslash."""
    for line, where in lines:
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        pieces = []
        while line.endswith("\\"):
            pieces.append(line[:-1])
            line = next(lines, ("",))[0].strip()
            if line.startswith("#"):
                line = "\\" if line.endswith("\\") else ""
        if joined := "".join([*pieces, line]).strip():
            yield joined, where


def _block(tag: str, lines: Lines, where: str) -> str:
    """The value of `name @=tag`."""
    body: list[str] = []
    for line, _ in lines:
        if line.strip() == f"@{tag}":
            return "\n".join(body)
        if not line.lstrip().startswith("#"):
            body.append(line.strip())
    raise InputError(f"{where}: no line {shown('@' + tag)} ends this value")
