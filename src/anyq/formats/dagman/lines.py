"""The commands of a DAG file, with its includes in their place."""

from __future__ import annotations

import os
import re

from anyq.errors import InputError
from anyq.formats.submission import require_text, shown
from anyq.limits import MAX_REQUEST_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from anyq.formats.submission import Submission

MAX_DEPTH = 50
MAX_FILES = 20_000
MAX_LINES = 5_000_000
_MAY_HAVE_A_BLOCK = ("JOB", "NODE", "FINAL", "SUBMIT-DESCRIPTION", "SERVICE", "PROVISIONER")


class Description:
    """The text of a submit file, or of a description inside a DAG file."""

    def __init__(self, name: str, text: str, first_line: int = 1) -> None:
        self.name, self.text, self.first_line = name, text, first_line


class Line:
    __slots__ = ("block", "keyword", "rest", "where")

    def __init__(self, keyword: str, rest: str, where: str) -> None:
        self.keyword, self.rest, self.where = keyword, rest, where
        self.block: Description | None = None


class Files:
    """Reads every file of one DAG, within limits that hold for all of them together."""

    def __init__(self, submission: Submission) -> None:
        self._submission = submission
        self._files = self._lines = self._chars = 0

    def read(self, path: str, where: str) -> str:
        whole = os.path.join(self._submission.cwd, path)
        if os.path.exists(whole) and not os.path.isfile(whole):
            raise InputError(f"{where}: {shown(path)} is not a regular file")
        return self.counted(path, self._submission.read(path, where), where)

    def counted(self, name: str, text: str, where: str) -> str:
        require_text(name, text)
        self._chars, self._lines = self._chars + len(text), self._lines + text.count("\n")
        if self._chars > MAX_REQUEST_BYTES or self._lines > MAX_LINES:
            raise InputError(
                f"{where}: the DAG's files come to more than {MAX_LINES:,} lines or {MAX_REQUEST_BYTES >> 20} MiB"
            )
        return text

    def nested(self, path: str, folder: str, where: str, above: tuple[str, ...]) -> tuple[list[Line], tuple[str, ...]]:
        """The lines of a file that the files `above` lead to, and those files with this one."""
        name = os.path.normpath(os.path.join(folder, path))
        if name in above:
            raise InputError(f"{where}: {shown(name)} takes in itself")
        self._files += 1
        if self._files > MAX_FILES:
            raise InputError(f"{where}: the DAG includes and splices files more than {MAX_FILES:,} times")
        if len(above) > MAX_DEPTH:
            raise InputError(f"{where}: files are nested more than {MAX_DEPTH} deep")
        return self.lines(name, self.read(name, where), folder, (*above, name)), (*above, name)

    def lines(self, name: str, text: str, folder: str, above: tuple[str, ...]) -> list[Line]:
        found = []
        for line in _commands(name, text):
            if line.keyword != "INCLUDE":
                found.append(line)
            elif len(paths := words(line.rest)) == 1:
                found += self.nested(paths[0], folder, line.where, above)[0]
            else:
                raise InputError(f"{line.where}: write INCLUDE FILE")
        return found


def words(text: str) -> list[str]:
    """A file's name may be in double quotes."""
    if '"' not in text:
        return text.split()
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\S+)', text)]


def _commands(name: str, text: str) -> Iterator[Line]:
    numbered = enumerate(text.split("\n"), 1)
    for number, raw in numbered:
        raw = raw.strip()
        if not raw or raw.startswith(("#", "//")):
            continue
        if raw.endswith("\\"):
            pieces = [raw]
            while pieces[-1].endswith("\\"):
                pieces[-1] = pieces[-1][:-1]
                more = next(numbered, (0, ""))[1].strip()
                pieces.append("\\" if more.startswith("#") else more)
            if not (raw := " ".join(piece.strip() for piece in pieces).strip()):
                continue
        keyword, *rest = raw.split(None, 1)
        line = Line(keyword.upper().replace("_", "-"), rest[0] if rest else "", f"{name}:{number}")
        may_open = line.keyword in _MAY_HAVE_A_BLOCK and ("{" in raw or "@=" in raw)
        if may_open and (opening := re.fullmatch(r"(\S+?)\s*(?:\{|@=(\S+))", line.rest)):
            text, options = _block(numbered, f"@{opening[2]}" if opening[2] else "}", line.where)
            line.rest, line.block = f"{opening[1]} {options}", Description(name, text, number + 1)
        yield line


def _block(numbered: Iterator[tuple[int, str]], end: str, where: str) -> tuple[str, str]:
    """The lines up to `end`, and what follows that."""
    body: list[str] = []
    for _, raw in numbered:
        first, *rest = raw.split(None, 1) or [""]
        if first == end:
            return "\n".join(body), "".join(rest)
        body.append(raw)
    raise InputError(f"{where}: no line {shown(end)} ends this description")
