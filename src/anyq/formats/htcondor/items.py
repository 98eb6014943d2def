"""A queue statement: its count, its variables and the items that they take."""

from __future__ import annotations

import os
import re

from anyq.errors import InputError
from anyq.formats.htcondor.arithmetic import number
from anyq.formats.submission import malformed, read_text, require_text, shown
from anyq.limits import MAX_REQUEST_BYTES, MAX_TASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from anyq.formats.htcondor.macros import Macros
    from anyq.formats.submission import Submission

_SLICE = r"\[\s*(-?[0-9]{1,9})?\s*(?::\s*(-?[0-9]{1,9})?\s*(?::\s*([0-9]{1,9})?\s*)?)?\](?=\s|\(|$)"


class Queue:
    def __init__(self, where: str, count: int, variables: list[str], items: list[tuple[int, str]]) -> None:
        self.where = where
        self.count = count  # Of tasks for each item.
        self.variables = variables  # In lower case. A bare count has none, and one empty item.
        self.items = items  # Each with its place in the list before slicing.

    def values(self, item: str) -> dict[str, str]:
        """The last variable takes the rest of the row, and those that get nothing are empty."""
        wanted = len(self.variables)
        if wanted < 2:
            return dict.fromkeys(self.variables, item)
        if "\x1f" in item:  # The unit separator lets a row's fields have commas and spaces.
            fields = [field.strip() for field in item.split("\x1f")]
        else:
            fields = re.split(r"[, \t][ \t]*", item, maxsplit=wanted - 1)
        return dict(zip(self.variables, fields + [""] * wanted, strict=False))


def read_queue(text: str, where: str, lines: Iterator[tuple[str, str]], macros: Macros) -> Queue:
    """Read what follows the word `queue`. An inline list takes further `lines`."""
    keyword = re.search(r"(?i)(?:^|(?<=\s))(in|from|matching)(?=[\s(\[]|$)", text)
    if not keyword:
        return Queue(where, _count(macros.line(text, where), where), [], [(0, "")])
    count, variables = _count_and_variables(macros.line(text[: keyword.start()], where), where)
    source, rest = keyword[1].lower(), text[keyword.end() :].strip()
    kind = re.match(r"(?i)(files|dirs|any)(?=[\s(\[]|$)", rest) if source == "matching" else None
    rest = rest[kind.end() :].strip() if kind else rest
    if not rest.startswith("("):
        rest = macros.line(rest, where)
    cut = re.match(_SLICE, rest)
    rest = rest[cut.end() :].strip() if cut else rest
    if rest.startswith("("):
        rows = _inline_rows(rest[1:], where, lines)
    elif not rest:
        raise InputError(f"{where}: nothing follows `{source}`")
    else:
        rows = _rows_from(rest, where, macros.submission) if source == "from" else [rest]
    if source != "from":
        rows = " ".join(rows).replace(",", " ").split()
    if source == "matching":
        patterns = [macros.line(pattern, where) for pattern in rows]
        rows = _matches(patterns, kind[1].lower() if kind else "any", macros.submission.cwd)
    items = list(enumerate(row for row in rows if row))
    if cut:
        start, stop, step = (int(bound) if bound else None for bound in cut.groups())
        items = items[start : stop : step or 1]
    return Queue(where, count, variables or ["item"], items)


def _count(text: str, where: str) -> int:
    value = number(text or "1")
    if value is None or value < 0 or value != int(value):
        hint = "; a comment needs a line of its own" if "#" in text else ""
        raise malformed(where, f"{shown(text)} is not a number of jobs{hint}", text)
    if value > MAX_TASKS:
        raise InputError(f"{where}: this is more than {MAX_TASKS:,} tasks")
    return int(value)


def _count_and_variables(text: str, where: str) -> tuple[int, list[str]]:
    words = text.replace(",", " ").split()
    first = len(words)
    while first and re.fullmatch(r"[A-Za-z_][\w.]*", words[first - 1], re.ASCII):
        first -= 1
    return _count(" ".join(words[:first]), where), [word.lower() for word in words[first:]]


def _inline_rows(first: str, where: str, lines: Iterator[tuple[str, str]]) -> list[str]:
    if first.endswith(")"):
        return [first[:-1].strip()]
    rows = [first.strip()]
    for line, _ in lines:
        row = line.strip()
        if row.startswith(")"):
            return rows
        if not row.startswith("#"):
            rows.append(row)
    raise InputError(f"{where}: the list has no closing bracket, which must start a line of its own")


def _rows_from(source: str, where: str, submission: Submission) -> list[str]:
    if source.endswith("|"):
        text = output_of(source[:-1], where, submission)
    else:
        text = submission.read("/dev/stdin" if source == "-" else source, where)
    require_text(source, text)
    return [row.strip(" \t") for row in text.split("\n")]


def output_of(command: str, where: str, submission: Submission) -> str:
    import subprocess

    try:
        child = subprocess.Popen(
            command,
            shell=True,
            cwd=submission.cwd,
            env=submission.environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except OSError as error:
        raise InputError(f"{where}: cannot run {shown(command.strip())}: {error.strerror}") from None
    with child:  # Leaving closes the pipe, which ends a command that would print for ever.
        text = read_text(os.dup(child.stdout.fileno())) if child.stdout else ""
        if "\0" in text or len(text) > MAX_REQUEST_BYTES:
            raise InputError(f"{where}: what {shown(command.strip())} prints is too long, or is not text")
    if child.returncode:
        raise InputError(f"{where}: {shown(command.strip())} failed with status {child.returncode}")
    return text


def _matches(patterns: list[str], kind: str, cwd: str) -> list[str]:
    import glob

    found: dict[str, None] = {}
    for pattern in patterns:
        for path in sorted(glob.glob(pattern, root_dir=cwd)):
            is_folder = os.path.isdir(os.path.join(cwd, path))
            if kind == "any" or is_folder == (kind == "dirs"):
                found[os.path.join(path, "") if is_folder else path] = None
    return list(found)
