"""The words of a directive line."""

from __future__ import annotations

import re

from anyq.errors import InputError
from anyq.formats.submission import PLACEHOLDER, unfilled

_PIECE = r"""(?s)(?P<space>[ \t\f\v]+)|\\(.?)|"((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|([^ \t\f\v"'\\#]+)"""


def words_of(line: str, where: str) -> list[str]:
    """Quotes and backslashes group, and an unquoted # ends the line even inside a word."""
    words: list[list[str]] = [[]]
    unquoted = []
    at = 0
    piece = re.compile(_PIECE)
    while at < len(line) and line[at] != "#":
        found = piece.match(line, at)
        if not found:
            raise InputError(f"{where}: a quote is not closed")
        if found["space"]:
            words.append([])
        elif found[3] or found[4]:
            words[-1].append(re.sub(r"\\(.)", r"\1", found[3] or found[4]))
        else:
            words[-1].append(found[2] or found[5] or "")
        unquoted.append(found["space"] or found[5] or '"')
        at = found.end()
    if ("<" in line or "{" in line) and (placeholder := re.search(PLACEHOLDER, "".join(unquoted))):
        raise unfilled(where, placeholder[0])
    return [word for word in map("".join, words) if word]
