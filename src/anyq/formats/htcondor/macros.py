"""The one namespace of a submit file's commands, macros and queue variables, and its expansion.

Numbers that only the running task knows expand to *marks*: a Template's field between two NULs, which no text has.
"""

from __future__ import annotations

import os
import re
import time

from anyq.errors import InputError
from anyq.formats.submission import malformed, shown
from anyq.limits import MAX_REQUEST_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    from anyq.formats.submission import Submission

    T = TypeVar("T")
    Piece = (
        str | tuple[str, str]
    )  # Text, or a call: the function, which is "" for a macro, and what is in its brackets.

TASK_MARK, STEP_MARK, CLUSTER_MARK = "\0task\0", "\0step\0", "\0alias\0"
MAX_VALUE_CHARS = 2**20
_MAX_DEPTH = 64
_MAX_REFERENCES = 5000
MAX_WORK = 2 * MAX_REQUEST_BYTES  # In characters, over all tasks.
_WORK_PER_PIECE = 32
_NAME = re.compile(r"[A-Za-z0-9_.+/]+")
_CALL = re.compile(
    r"\$\$\(|\$(ENV|INT|REAL|STRING|EVAL|CHOICE|SUBSTR|RANDOM_CHOICE|RANDOM_INTEGER|BASENAME|DIRNAME|F[a-z]{0,20}|)\(|[()]"
)
_NUMBERS = {"process": "process", "procid": "process", "step": "step", "row": "row", "itemindex": "row"}
_CLOCK = {"year": "%Y", "month": "%m", "day": "%d"}


class NeedsTaskNumber(Exception):
    """A mark ended up where a template cannot serve, so this must be expanded again for each task."""


class Macros:
    """ValueError, raised anywhere below `get`, is reported with the line of the command that was being read."""

    def __init__(self, name: str, submission: Submission) -> None:
        self.submission = submission
        self.table: dict[str, tuple[str, str, str]] = {}  # By lower-case name: the text, its place, the name as typed.
        self.used: set[str] = set()
        self.row: dict[str, str] = {}  # Queue variables, and under keys that start with "#" the task's numbers.
        self.read: dict[str, str] = {}  # The entries of `row` that were looked at since `start`.
        self.is_exact = False  # Whether $(Process) and $(Step) are numbers, not marks.
        self.where = f"{name}:1"
        self._expanded: dict[str, str] = {}
        self._active: list[str] = []
        self._parsed: dict[str, list[Piece]] = {}
        self.budget = MAX_WORK
        self._built_in = {
            **dict.fromkeys(("cluster", "clusterid"), CLUSTER_MARK),
            **dict.fromkeys(("item", "node"), ""),
            "jobid": "$(Cluster).$(Process)",
            "submit_file": name,
            "submit_time": str(int(time.time())),
            "arch": os.uname().machine.upper().replace("AARCH", "aarch"),
            "opsys": "LINUX",
            "islinux": "1",
            "iswindows": "0",
        }

    def define(self, name: str, text: str, where: str) -> None:
        name = full_name(name)
        key = name.lower()
        if key.startswith("my.") and not key[3:].isidentifier():
            raise InputError(f"{where}: {shown(name[3:])} cannot be the name of an attribute")
        if "$(" in text and key in text.lower():  # `a = $(a) 2` appends.
            earlier = self.table.get(key, ("",))[0]
            own = rf"(?i)(?<!\$)\$\({re.escape(key)}(?::([^()]*))?\)"
            if len(re.findall(own, text)) * len(earlier) > MAX_VALUE_CHARS:
                raise InputError(f"{where}: {name} grows to more than {MAX_VALUE_CHARS:,} characters")
            text = re.sub(own, lambda found: earlier or found[1] or "", text)
        self.table[key] = text, where, name

    def start(self, is_exact: bool) -> None:
        """Forget what was expanded, since the table or the row may have changed."""
        self.is_exact, self.read = is_exact, {}
        self._expanded.clear()
        self._active.clear()

    def get(self, parse: Callable[[str], T], *keys: str) -> T | None:
        """Parse the first of these commands, a name and its synonyms, that has a value."""
        for key in keys:
            if key in self.row or key in self.table:
                _, where, name = self.table.get(key) or ("", self.row["#where"], key)
                self.where, text = where, ""
                try:
                    if text := (self.value(key) or "").strip():
                        return parse(text)
                except ValueError as error:
                    raise malformed(where, f"{name}: {error}".replace("\\x00", "%"), text) from None
        return None

    def line(self, text: str, where: str) -> str:
        """Expand part of a statement."""
        self.start(is_exact=True)
        self.where = where
        try:
            return self.concrete(self.expand(text)).strip()
        except ValueError as error:
            raise malformed(where, str(error), text) from None

    def value(self, key: str) -> str | None:
        """A macro, expanded. None if it is not defined."""
        if key in self._expanded:
            return self._expanded[key]
        if key in self.row:
            text = self.read[key] = self.row[key]
        elif key in self.table:
            text = self.table[key][0]
            self.used.add(key)
        elif key in _NUMBERS:
            return self.task_number(_NUMBERS[key])
        elif key in self._built_in:
            text = self._built_in[key]
        else:
            return time.strftime(_CLOCK[key]) if key in _CLOCK else "$" if key == "dollar" else None
        if "$" in text:
            if key in self._active:
                raise ValueError(f"$({key}) is defined in terms of itself")
            text = self._expanded[key] = self.expand(text, key)
        return text

    def task_number(self, name: str) -> str:
        key = f"#{name}" if self.is_exact or name == "row" else f"#{name} mark"
        self.read[key] = self.row.get(key, "0")
        return self.read[key]

    def expand(self, text: str, key: str = "") -> str:
        if "$" not in text:
            return text
        if len(self._active) > _MAX_DEPTH:
            raise ValueError(f"macros are nested more than {_MAX_DEPTH} deep")
        if text not in self._parsed:
            self._parsed[text] = _pieces(text)
        self._active.append(key)
        expanded, size = [], 0
        for piece in self._parsed[text]:
            expanded.append(piece if isinstance(piece, str) else self._call(*piece))
            size += len(expanded[-1])
            if size > MAX_VALUE_CHARS:
                raise ValueError(f"it expands to more than {MAX_VALUE_CHARS:,} characters")
        self._active.pop()
        self.budget -= size + _WORK_PER_PIECE * len(expanded)
        if self.budget < 0:
            raise ValueError("the file expands to more than can be submitted")
        return "".join(expanded)

    def concrete(self, text: str) -> str:
        """`text`, which must have no marks."""
        if "\0" not in text:
            return text
        if "\0alias" in text:
            raise ValueError("$(Cluster) cannot be used here, since a job gets its id after its file is read")
        raise NeedsTaskNumber

    def note(self, sentence: str) -> None:
        self.submission.note(self.where, sentence)

    def note_if_unused(self, key: str) -> None:
        if key not in self.used:
            _, where, name = self.table[key]
            self.submission.note(where, f"{name} has no effect: anyq knows no such command, and nothing uses it")

    def _call(self, function: str, inside: str) -> str:
        if function:
            from anyq.formats.htcondor.functions import call

            return call(self, function, inside)
        name, colon, default = inside.partition(":")
        if "$" in name:
            name, colon, default = _split_default(inside)
            name = self.concrete(self.expand(name))
        if not _NAME.fullmatch(name):
            return f"$({name}{colon}{self.expand(default)})"
        value = self.value(name.lower())
        if value is None and not colon:
            self.note(f"$({name}) is not defined, so it is empty")
        return value or self.expand(default)


def full_name(name: str) -> str:
    return "MY." + name[1:] if name.startswith("+") else name


def _pieces(text: str) -> list[Piece]:
    pieces: list[Piece] = []
    done = depth = 0
    opening = None
    for found in _CALL.finditer(text):
        if not opening:
            if found[0][0] == "$":
                opening, depth = found, 1
        elif found[0] != ")":
            depth += 1
        elif not (depth := depth - 1):
            function = "$" if opening[1] is None else opening[1]
            pieces += [text[done : opening.start()], (function, text[opening.end() : found.start()])]
            done, opening = found.end(), None
            if len(pieces) > 2 * _MAX_REFERENCES:
                raise ValueError(f"a value refers to macros more than {_MAX_REFERENCES:,} times")
    if opening and opening[0] != "$(":
        raise ValueError(f"{shown(text[opening.start() :])} has no closing bracket")
    return [piece for piece in (*pieces, text[done:]) if piece]


def _split_default(inside: str) -> tuple[str, str, str]:
    """Split at the first colon that is in no inner bracket."""
    depth = 0
    for found in re.finditer("[():]", inside):
        if found[0] == ":" and not depth:
            return inside[: found.start()], ":", inside[found.end() :]
        depth += (found[0] == "(") - (found[0] == ")")
    return inside, "", ""


def template(text: str) -> str:
    """Text with marks, as a Template."""
    text = text.replace("{", "{{").replace("}", "}}")
    if "\0" not in text:
        return text
    pieces = text.split("\0")
    pieces[1::2] = [f"{{{field}}}" for field in pieces[1::2]]
    return "".join(pieces)
