"""From #SBATCH lines and SBATCH_* variables to one value for each option."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.formats.body import is_shell
from anyq.formats.detect import header
from anyq.formats.slurm.options import MEMORY_OPTIONS, SHORT, SYNONYMS, VALUE_RULE, VARIABLES
from anyq.formats.submission import malformed, shown
from anyq.formats.words import words_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import TypeVar

    from anyq.formats.submission import Submission

    T = TypeVar("T")

_OTHER_SYSTEMS = ("#PBS", "#BSUB", "#$ -", "#SLURM ")


class Directives:
    """Options by long name. The last setting wins, a variable wins over the script, and `given` over all."""

    def __init__(self, name: str, text: str, submission: Submission, given: Sequence[tuple[str, str]] = ()) -> None:
        self.values: dict[str, str] = {}
        self.places: dict[str, str] = {}
        self._submission = submission
        lines = header(text).split("\n")
        words = (
            (word, f"{name}:{number}")
            for number, line in enumerate(lines, 1)
            if line.startswith("#SBATCH")
            for word in words_of(line.removeprefix("#SBATCH"), f"{name}:{number}")
        )
        self._read_options(words)
        self._require_one_memory_option()
        self._read_variables()
        if any(option in MEMORY_OPTIONS for option, _ in given):
            self._forget_memory()
        for option, value in given:
            self._set(option, value, "command line")
        self._require_one_memory_option()
        self._note_ignored_header(name, lines)
        self._note_late_directives(name, text, len(header(text)))

    def __contains__(self, option: str) -> bool:
        return option in self.values

    def get(self, option: str, parse: Callable[[str], T]) -> T | None:
        """The option's value, if it has one. A ValueError from `parse` is reported with the option's line."""
        if option not in self.values:
            return None
        try:
            return parse(self.values[option])
        except ValueError as error:
            raise self.error(option, str(error)) from None

    def error(self, option: str, cause: str) -> InputError:
        value = self.values[option]
        if "$" in value:
            cause += "; variables are not expanded in directives"
        return malformed(self.places[option], f"--{option}: {cause}", value)

    def note(self, option: str, predicate: str) -> None:
        self._submission.note(self.places[option], f"--{option} {predicate}")

    def _require_one_memory_option(self) -> None:
        memory = [option for option in self.values if option in MEMORY_OPTIONS]
        if len(memory) > 1:
            raise self.error(memory[1], f"it cannot be combined with --{memory[0]}")

    def _forget_memory(self) -> None:
        for option in MEMORY_OPTIONS:
            self.values.pop(option, None)

    def _set(self, option: str, value: str, where: str) -> None:
        option = SYNONYMS.get(option, option)
        self.values.pop({"requeue": "no-requeue", "no-requeue": "requeue"}.get(option, option), None)
        self.values[option], self.places[option] = value, where

    def _read_options(self, words: Iterator[tuple[str, str]]) -> None:
        """All the lines make one argument list, which is read as by getopt_long."""
        for word, where in words:
            if word.lower() in ("hetjob", "packjob") or word == ":":
                raise InputError(f"{where}: anyq cannot run heterogeneous jobs")
            if word.startswith("--") and word != "--":
                prefix, equals, value = word[2:].partition("=")
                option = _long_option(prefix, where)
                if equals and not VALUE_RULE[option]:
                    raise InputError(f"{where}: --{option} takes no value")
                needs_word = VALUE_RULE[option] == "=" and not equals
                self._set(option, _next_value(option, words, where) if needs_word else value, where)
            elif word.startswith("-") and word.strip("-"):
                self._read_short_options(word, words, where)
            else:
                cause = f"{shown(word)} is not an option; quote a value that has spaces, and start a comment with #"
                raise malformed(where, cause, word)

    def _read_short_options(self, word: str, words: Iterator[tuple[str, str]], where: str) -> None:
        for end, letter in enumerate(word[1:], 2):
            if letter not in SHORT:
                raise malformed(where, f"sbatch has no option {shown('-' + letter)}", word)
            option, value = SHORT[letter], word[end:]
            if VALUE_RULE[option] == "=" and not value:
                value = _next_value(option, words, where)
            self._set(option, value if VALUE_RULE[option] else "", where)
            if VALUE_RULE[option]:
                return

    def _read_variables(self) -> None:
        environ = self._submission.environ
        for variable, option in VARIABLES.items():
            value = environ.get(variable)
            if value is None or (VALUE_RULE[option] == "=" and not value):
                continue
            if not VALUE_RULE[option] or option == "requeue":
                if value.lower() not in ("", "yes") and not (value.isdecimal() and value.strip("0")):
                    continue
                value = ""
            if option in MEMORY_OPTIONS:
                self._forget_memory()
            self._set(option, value, f"${variable}")

    def _note_ignored_header(self, name: str, lines: list[str]) -> None:
        others = set() if "ignore-pbs" in self else set(_OTHER_SYSTEMS)
        for number, line in enumerate(lines, 1):
            where = f"{name}:{number}"
            if line.startswith(("#DW ", "#BB ", "#BB_LUA ")):
                raise InputError(f"{where}: anyq cannot pass on burst buffer lines; put them in a file for --bbf")
            if line[:1].isspace() and line.lstrip().startswith("#SBATCH"):
                self._submission.note(where, "this directive is indented, so it is ignored, as it is by sbatch")
            for prefix in [prefix for prefix in others if line.startswith(prefix)]:
                others.remove(prefix)
                self._submission.note(where, f"{prefix.rstrip(' -')} lines are ignored; only #SBATCH lines are read")

    def _note_late_directives(self, name: str, text: str, start: int) -> None:
        if text.find("#SBATCH", start) < 0:
            return
        if is_shell(text):
            from anyq.formats.shell import Script

            offsets = Script(text).comments
        else:
            offsets = [found.start() for found in re.finditer("(?m)^#", text)]
        line, counted = 1, 0
        for offset in offsets:
            if offset >= start and text.startswith("#SBATCH", offset):
                line, counted = line + text.count("\n", counted, offset), offset
                remark = "this directive follows a command, so it is ignored, as it is by sbatch"
                self._submission.note(f"{name}:{line}", remark)


def _long_option(prefix: str, where: str) -> str:
    if prefix in VALUE_RULE:
        return prefix
    matches = sorted(option for option in VALUE_RULE if option.startswith(prefix))
    if len(matches) == 1:
        return matches[0]
    if matches and prefix:
        raise InputError(f"{where}: --{prefix} is ambiguous: it could be --{', --'.join(matches)}")
    import difflib

    close = difflib.get_close_matches(prefix[:40].lower(), VALUE_RULE, n=1)
    hint = f"; did you mean --{close[0]}?" if close else ""
    raise malformed(where, f"sbatch has no option {shown('--' + prefix)}{hint}", prefix)


def _next_value(option: str, words: Iterator[tuple[str, str]], where: str) -> str:
    value, value_place = next(words, ("", where))
    # sbatch would swallow the next line's option as the value, and so lose it.
    if not value or (value_place != where and value.startswith("-")):
        raise InputError(f"{where}: --{option} needs a value")
    return value
