"""From lines such as `#PBS -q long` to a list of options."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.formats.detect import DIRECTIVE, header
from anyq.formats.submission import malformed, shown
from anyq.formats.words import words_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from typing import TypeVar

    from anyq.formats.submission import Submission

    T = TypeVar("T")

MAX_OPTIONS = 10_000


class Syntax:
    """One system's way of writing directives, and what becomes of the options that its reader does not read."""

    prefix: str
    system: str
    flags: tuple[str, ...]  # Options without a value.
    valued: tuple[str, ...]  # Options with one...
    pairs: tuple[str, ...] = ()  # ...with two...
    open_ended: tuple[str, ...] = ()  # ...and with all the words up to the next option.
    attaches_values = True  # As in -lwalltime=5.
    obeys_indented = False
    obeys_late = False  # After the first command.
    continues_lines = False
    has_spaced_prefix = False  # As in "# BSUB", which people also write to turn a line off.
    passed_on: tuple[str, ...]
    restricting: tuple[str, ...] = ()
    not_honoured: Mapping[str, str]  # With the reasons.
    refused: Mapping[str, str]


class Option:
    def __init__(self, name: str, values: list[str], where: str, submission: Submission) -> None:
        self.name, self.values, self.where = name, values, where
        self.value = " ".join(values)
        self._submission = submission

    def parsed(self, parse: Callable[[str], T], text: str | None = None) -> T:
        """Its value, or `text` out of it. A ValueError from `parse` is reported with the option's line."""
        try:
            return parse(self.value if text is None else text)
        except ValueError as error:
            raise self.error(str(error)) from None

    def error(self, cause: str) -> InputError:
        if "$" in self.value:
            cause += "; variables are not expanded in directives"
        return malformed(self.where, f"{self.name}: {cause}", self.value)

    def note(self, predicate: str) -> None:
        self._submission.note(self.where, f"{self.name} {predicate}")


class Directives:
    def __init__(self, name: str, text: str, syntax: Syntax, submission: Submission) -> None:
        self.options: list[Option] = []
        self._syntax, self._submission = syntax, submission
        self._arity = {
            option: count
            for count, options in ((0, syntax.flags), (1, syntax.valued), (2, syntax.pairs), (-1, syntax.open_ended))
            for option in options
        }
        for line, where in self._lines(name, text):
            self._read_line(words_of(line, where), where)
        self._note_other_systems(name, header(text))

    def all(self, *names: str) -> list[Option]:
        return [option for option in self.options if option.name in names]

    def last(self, *names: str) -> Option | None:
        """Of options that set one thing, the last wins."""
        return next((option for option in reversed(self.options) if option.name in names), None)

    def get(self, name: str, parse: Callable[[str], T]) -> T | None:
        option = self.last(name)
        return option.parsed(parse) if option else None

    def _lines(self, name: str, text: str) -> Iterator[tuple[str, str]]:
        syntax = self._syntax
        directive = re.compile(rf"(?ai)([ \t]*){re.escape(syntax.prefix)}(?!\w)[ \t]*(.*)")
        lines = enumerate(text.split("\n"), 1)
        is_late = False
        for number, line in lines:
            where = f"{name}:{number}"
            found = directive.match(line)
            if not found:
                if syntax.has_spaced_prefix and re.match(rf"[ \t]*#[ \t]+{syntax.prefix[1:]}[ \t]+-[A-Za-z]", line):
                    remark = f"some versions of {syntax.system} obey it, but to anyq it is a comment"
                    self._submission.note(where, f"a directive with a space after its # is ambiguous: {remark}")
                is_late |= line.lstrip()[:1] not in ("", "#")
                continue
            # Without the dash, #$ starts all sorts of comments.
            if not re.match("-[A-Za-z@]", found[2]) and (is_late or found[1] or syntax.prefix == "#$"):
                if re.match("[\u2010-\u2015\u2212][A-Za-z]", found[2]):
                    raise malformed(where, "an option starts with a dash", found[2])
                continue
            if (found[1] and not syntax.obeys_indented) or (is_late and not syntax.obeys_late):
                cause = "follows a command" if is_late and not syntax.obeys_late else "is indented"
                self._submission.note(where, f"this directive {cause}, so it is ignored")
                continue
            if is_late:
                self._submission.note(where, f"this directive follows a command, and {syntax.system} obeys it even so")
            pieces = [found[2]]
            while syntax.continues_lines and pieces[-1].endswith("\\"):
                pieces[-1:] = [pieces[-1][:-1], next(lines, (0, ""))[1]]
                if repeated := directive.match(pieces[-1]):
                    pieces[-1] = " " + repeated[2]
            yield "".join(pieces), where

    def _read_line(self, words: list[str], where: str) -> None:
        words.reverse()
        while words:
            name, values = self._split(words.pop(), where)
            count = self._arity[name]
            while words and len(values) != count and words[-1] not in self._arity:
                values.append(words.pop())
            if len(values) < abs(count):
                raise InputError(f"{where}: {name} needs {'two values' if count == 2 else 'a value'}")
            while values and values[-1].endswith(",") and words and words[-1][0] != "-":  # As in -l a=1, b=2
                values.append(words.pop())
            if len(self.options) == MAX_OPTIONS:
                raise InputError(f"{where}: there are more than {MAX_OPTIONS:,} options")
            self.options.append(Option(name, ["".join(values)] if count == 1 else values, where, self._submission))

    def _split(self, word: str, where: str) -> tuple[str, list[str]]:
        """The option that the word starts with, and a value that is attached to it."""
        if not word.startswith("-"):
            cause = f"{shown(word)} is not an option; quote a value that has spaces, and start a comment with #"
            raise malformed(where, cause, word)
        if word in self._arity:
            return word, []
        if len(word) > 3 or not self._syntax.attaches_values:  # Single letters differ by their case alone.
            for name in self._arity:
                if len(name) > 2 and name.lower() == word.lower():
                    return name, []
        if self._syntax.attaches_values:
            # A word of small letters is more likely a long option that is misspelt than a letter with its value.
            has_long_options = any(len(name) > 2 for name in self._arity)
            if self._arity.get(word[:2]) == 1 and not (has_long_options and re.fullmatch("-[a-z_]+", word)):
                return word[:2], [word[2:]]
        raise malformed(where, f"anyq knows no {self._syntax.system} option {shown(word)}", word)

    def _note_other_systems(self, name: str, head: str) -> None:
        own = self._syntax.prefix
        seen = {own}
        for found in re.finditer(rf"(?aim)^[ \t]*{DIRECTIVE}", head):
            if (prefix := found[1].upper()) not in seen:
                seen.add(prefix)
                line = head.count("\n", 0, found.start()) + 1
                remark = f"the script is ambiguous: it has {prefix} lines too, and only its {own} lines are read"
                self._submission.note(f"{name}:{line}", remark)
