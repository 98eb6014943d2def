"""HTCondor's configuration files: settings, and the macros in them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from anyq.errors import InputError

MAX_EXPANDED_CHARS = 1_000_000
MAX_MACRO_DEPTH = 50
_ASSIGNMENT = re.compile(r"([\w.]+)\s*(@?=)\s*(.*)", re.DOTALL)
_MACRO = re.compile(r"(?<!\$)\$\(([\w.]+)(?::((?:[^()]|\([^()]*\))*))?\)")
_CONDITIONAL = re.compile(r"(if|elif|else|endif)\b(?!\s*=)\s*(.*)", re.IGNORECASE)
TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Unconvertible(Exception):
    """Its text says why anyq has nothing that means the same."""


class Setting(Struct):
    name: str
    value: str
    where: str


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and with continued lines joined. Each has the number of its first."""
    pending, first = "", 0
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line.startswith("#"):
            first = first if pending else number
            pending += line.removesuffix("\\")
            if pending and not line.endswith("\\"):
                yield first, pending.strip()
                pending = ""
    if pending:
        yield first, pending.strip()


def assignment(line: str) -> tuple[str, str] | None:
    found = _ASSIGNMENT.fullmatch(line)
    return (found[1], found[3]) if found and found[2] == "=" else None


def with_earlier(name: str, value: str, earlier: str | None) -> str:
    """A setting that mentions itself means its earlier value."""

    def meant(found: re.Match[str]) -> str:
        return found[0] if found[1].lower() != name.lower() else (found[2] or "") if earlier is None else earlier

    return _MACRO.sub(meant, value)[: MAX_EXPANDED_CHARS + 1]


class Settings:
    def __init__(self) -> None:
        self.by_name: dict[str, Setting] = {}  # In lower case.
        self.used: set[str] = set()
        self.notes: list[str] = []

    def get(self, name: str) -> Setting | None:
        self.used.add(name.lower())
        found = self.by_name.get(name.lower())
        return found if found and found.value else None

    def expanded(self, text: str, local: Mapping[str, str] | None = None, depth: int = 0) -> str:
        """$(MY.attribute) is left, since it differs from job to job."""
        size = len(text)

        def meant(found: re.Match[str]) -> str:
            nonlocal size
            name = found[1].lower()
            if name.startswith("my."):
                return found[0]
            self.used.add(name)
            stated = self.by_name.get(name)
            value = (local or {}).get(name, stated.value if stated else found[2])
            if value is None:
                raise Unconvertible(f"$({found[1]}) is not set in these files")
            if depth == MAX_MACRO_DEPTH:
                raise Unconvertible(f"$({found[1]}) is defined by itself")
            value = self.expanded(value or found[2] or "", local, depth + 1)
            if (size := size + len(value)) > MAX_EXPANDED_CHARS:
                raise Unconvertible(f"$({found[1]}) is too long")
            return value

        return _MACRO.sub(meant, text)

    def holds(self, condition: str, local: Mapping[str, str] | None = None) -> bool:
        """Of an `if` that is the same for all jobs."""
        plain = self.expanded(condition, local).strip().lower()
        is_negated, plain = plain.startswith("!"), plain.removeprefix("!").strip()
        if found := re.fullmatch(r"defined\s+(\w+)", plain):
            return bool((local or {}).get(found[1]) or self.get(found[1])) != is_negated
        if plain not in TRUTHS:
            raise Unconvertible(f"`if {condition}` cannot be decided here")
        return TRUTHS[plain] != is_negated

    def read(self, path: str) -> None:
        try:
            text = Path(path).read_text("utf-8-sig")
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: it is not UTF-8 text; save it as UTF-8") from error
        lines, branches = lines_of(text), Branches(self)
        for number, line in lines:
            where = f"{path}, line {number}"
            try:
                if branches.follow(line):
                    continue
            except Unconvertible as error:
                advice = "convert what `condor_ce_config_val -summary` prints instead"
                raise InputError(f"{where}: {error}; {advice}") from error
            if found := _ASSIGNMENT.fullmatch(line):
                name, value = found[1], found[3] if found[2] == "=" else _block(lines, found[3], where)
                if branches.is_taken:
                    earlier = self.by_name.get(name.lower())
                    value = with_earlier(name, value, earlier.value if earlier else None)
                    self.by_name[name.lower()] = Setting(name, value, where)
            elif not re.match(r"(?i)@?(use|include|warning|error)\b.*:", line):
                raise InputError(f"{where}: {line!r:.100} is not a setting, like NAME = VALUE or NAME @=end")
            elif branches.is_taken:
                self.notes.append(f"{where}: `{line}` is not followed; name any file that has routes")
        if branches.is_open:
            raise InputError(f"{path}: an `if` has no `endif`")


def _block(lines: Iterator[tuple[int, str]], tag: str, where: str) -> str:
    body: list[str] = []
    for _, line in lines:
        if line.split("#")[0].strip() == f"@{tag}":
            return "\n".join(body)
        body.append(line)
    raise InputError(f"{where}: no line @{tag} ends this setting")


class Branches:
    """Where we are among `if`, `elif`, `else` and `endif`."""

    def __init__(self, settings: Settings, local: Mapping[str, str] | None = None) -> None:
        self._settings, self._local = settings, local
        self._open: list[str] = []  # Each is "taken", "waiting", "over" or "unknown".

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    @property
    def is_taken(self) -> bool:
        return all(each == "taken" for each in self._open)

    @property
    def is_unknown(self) -> bool:
        return "unknown" in self._open

    def follow(self, line: str) -> bool:
        """Say whether the line is one of the four. If it raises, the rest of that `if` is unknown."""
        if not (found := _CONDITIONAL.fullmatch(line)):
            return False
        word = found[1].lower()
        if word == "if":
            self._open.append("waiting" if self.is_taken else "over")
        elif not self._open:
            raise Unconvertible(f"`{word}` has no `if`")
        if word == "endif":
            self._open.pop()
        elif self._open[-1] == "taken":
            self._open[-1] = "over"
        elif self._open[-1] == "waiting":
            self._open[-1] = "unknown"
            self._open[-1] = "taken" if word == "else" or self._settings.holds(found[2], self._local) else "waiting"
        return True
