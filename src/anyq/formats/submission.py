"""What every reader is given, and how it reports back. A place, `where`, is written "file:line"."""

from __future__ import annotations

import os
import re
from collections import Counter

from anyq.errors import InputError
from anyq.limits import MAX_REQUEST_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from anyq.spec import Overrides

PLACEHOLDER = r"<[A-Za-z_][\w .@/:-]{0,60}>|\{\{[^{}]{1,60}\}\}|\{%[^{}]{1,200}%\}"
# These have innocent uses too, so they only explain a value that is wrong anyway.
_LIKELY_PLACEHOLDER = PLACEHOLDER + r"|(?<!\$)\{\w{0,60}\}|%\(\w{1,60}\)[sd]|@\w{1,60}@|\b__[A-Z_]{1,60}__\b"
_HEAD_CHARS = 4096
_MAX_REPEATS = 3


class Submission:
    """The user's options, folder and environment, and the notes gathered for them so far."""

    def __init__(self, overrides: Overrides, cwd: str, environ: Mapping[str, str]) -> None:
        self.overrides = overrides
        self.cwd = cwd
        self.environ = environ
        self.paths_read: list[str] = []
        self.symbols: Mapping[str, Callable[[int], str]] = {}  # In names of files, if the format has its own.
        self._notes: dict[tuple[str, str], None] = {}

    @property
    def notes(self) -> list[str]:
        """What is true of many places, such as the submit files of a generated DAG, is said once."""
        counts = Counter(sentence for _, sentence in self._notes)
        notes = []
        for where, sentence in self._notes:
            if 0 < counts[sentence] <= _MAX_REPEATS:
                notes.append(f"{where}: {sentence}")
            elif more := counts.pop(sentence, 0):
                notes.append(f"{where}: {sentence} (and in {more - 1:,} more places)")
        return notes

    def note(self, where: str, sentence: str) -> None:
        self._notes[where, sentence] = None

    def absolute(self, path: str) -> str:
        joined = os.path.join(self.cwd, path)
        # After a symbolic link, ".." does not mean what normpath takes it to.
        return os.path.realpath(joined) if ".." in path.split("/") else os.path.normpath(joined)

    def read(self, path: str, where: str = "") -> str:
        """The text of the file that is named at `where`."""
        self.paths_read.append(os.path.join(self.cwd, path))
        try:
            return read_text(self.paths_read[-1])
        except OSError as error:
            prefix = f"{where}: cannot read {shown(path)}" if where else path
            raise InputError(f"{prefix}: {error.strerror}") from None

    def user(self) -> str:
        import pwd

        try:
            return pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            return self.environ.get("USER", str(os.getuid()))


def read_text(path: str | int, limit: int = MAX_REQUEST_BYTES) -> str:
    """At most one character over `limit`. Of a binary file, only the start, which has a NUL in it."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        head = file.read(_HEAD_CHARS)
        return head if "\0" in head else head + file.read(limit + 1 - len(head))


def require_text(name: str, text: str, limit: int = MAX_REQUEST_BYTES) -> None:
    if "\0" in text:
        raise InputError(f"{place(name, text, text.index(chr(0)))}: there is a NUL character; save the file as UTF-8")
    if len(text) > limit:
        raise InputError(f"{name}:1: the file is larger than {limit >> 20} MiB")


def place(name: str, text: str, offset: int) -> str:
    line = text.count("\n", 0, offset) + 1
    return f"{name}:{line}"


def shown(text: str) -> str:
    """The user's text, quoted and cut short for a message."""
    return repr(text if len(text) <= 120 else text[:117] + "...")


def malformed(where: str, cause: str, text: str) -> InputError:
    """The error for `text`. If it looks like part of an unfilled template, that is the real cause."""
    if found := re.search(_LIKELY_PLACEHOLDER, text):
        return unfilled(where, found[0])
    if found := re.search("[\xa0\u200b\u2010-\u2015\u2018-\u201d\u2212]", text):
        cause += f"; the line has the typographic character U+{ord(found[0]):04X}, so type it again in plain ASCII"
    return InputError(f"{where}: {cause}")


def unfilled(where: str, placeholder: str) -> InputError:
    return InputError(f"{where}: {shown(placeholder)} is a template's placeholder; fill it in")
