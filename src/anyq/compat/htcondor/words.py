"""Command lines as HTCondor's tools read them: one or two dashes, and any long enough start of an option's name."""

from __future__ import annotations

import re

from anyq.compat.main import Verbatim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Json = dict[str, Any]


class Words:
    def __init__(self, words: list[str], usage: str, unknown: str) -> None:
        """`unknown` is the complaint about an option, which stands for {}."""
        self._left, self._usage, self._unknown = words[::-1], usage, unknown
        self.word = ""

    def __iter__(self) -> Iterator[str]:
        while self._left:
            self.word = self._left.pop()
            if self.means("help", 2) or self.word == "-h":
                print(self._usage)
                raise SystemExit(0)
            yield self.word

    @property
    def is_option(self) -> bool:
        return self.word.startswith("-") and self.word != "-"

    def means(self, name: str, least: int = 1) -> bool:
        stated = self.word.lstrip("-").partition(":")[0].lower()
        return self.is_option and len(stated) >= least and name.startswith(stated)

    def value(self) -> str:
        if not self._left:
            raise Verbatim(f"ERROR: {self.word} requires another argument")
        return self._left.pop()

    def expression(self) -> str:
        """An empty one, as from an unset variable, must not mean every job."""
        if not (text := self.value()).strip():
            raise Verbatim(f"ERROR: the expression after {self.word} is empty")
        return text

    def count(self, is_signed: bool = False) -> int:
        if not re.fullmatch("[-+]?" * is_signed + "[0-9]{1,9}", text := self.value()):
            raise Verbatim(f"ERROR: {self.word} requires a whole number")
        return int(text)

    def values(self) -> list[str]:
        """Up to the next option."""
        found = [self.value()]
        while self._left and not self._left[-1].startswith("-"):
            found.append(self._left.pop())
        return found

    def rest(self) -> list[str]:
        found, self._left = self._left[::-1], []
        return found

    def refusal(self, complaint: str | None = None) -> Verbatim:
        return Verbatim(f"{complaint or self._unknown.format(self.word)}\n{self._usage}")


def selected_by(word: str) -> Json:
    """A cluster, a job or a user, as the server takes it."""
    if found := re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18})?)?", word):
        return {"ids": [(int(found[1]), int(found[2]) if found[2] else None)]}
    return {"owners": [word.partition("@")[0]]}
