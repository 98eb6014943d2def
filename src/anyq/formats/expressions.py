"""Slips in ClassAd expressions that can be caught without the library, while their line is still known."""

from __future__ import annotations

import re

from anyq.formats.submission import shown
from anyq.limits import MAX_EXPRESSION_CHARS

_TOKEN = r"""(?sx)
    \s+ | //[^\n]* | /\*.*?\*/
  | (?P<string> "(?:[^"\\]|\\.)*+" )
  | (?P<number> (?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)? )
  | (?P<operator> =\?= | =!= | [=!<>]= | && | \|\| | >>>? | << | \?: | (?i:is|isnt)\b | [-+*/%<>&|^!~?:.,;=(){}\[\]] )
  | (?P<name> [A-Za-z_][A-Za-z0-9_]* | '(?:[^'\\]|\\.)*+' )
  | (?P<other> . )
"""
_CLOSING = {"(": ")", "[": "]", "{": "}"}


def tokens(text: str) -> list[tuple[str, str]]:
    """Each token's kind and text."""
    return [(found.lastgroup, found[0]) for found in re.finditer(_TOKEN, text) if found.lastgroup]


def names(text: str) -> set[str]:
    """The attributes and functions that an expression mentions, in lower case."""
    return {word.lower() for kind, word in tokens(text) if kind == "name"}


def fault(text: str) -> str | None:
    """What is surely wrong with an expression. The server's parser has the last word on the rest."""
    if len(text) > MAX_EXPRESSION_CHARS:
        return f"the expression is longer than {MAX_EXPRESSION_CHARS:,} characters"
    cause = _first_fault(text)
    return cause and f"{shown(text)} is not an expression: {cause}"


def _first_fault(text: str) -> str | None:
    brackets: list[str] = []
    after_value = False
    previous = ""
    for kind, word in tokens(text):
        if kind == "other":
            if word == "#":
                return "a comment needs a line of its own"
            return "a quote is not closed" if word in "\"'" else f"{word!r} is out of place"
        if kind != "operator":
            if after_value:
                return f"an operator is missing between {shown(previous)} and {shown(word)}"
            after_value = True
        elif word in _CLOSING:
            brackets.append(word)
            after_value = False
        elif word in _CLOSING.values():
            if not brackets or _CLOSING[brackets.pop()] != word:
                return f"{word!r} closes nothing"
            if not after_value and previous not in ("(", "[", "{", ";"):
                return f"a value is missing after {previous!r}"
            after_value = True
        elif word == "=" and "[" not in brackets:
            return "compare with ==, not ="
        elif word in (",", ";") and not brackets:
            return f"{word!r} is out of place"
        elif not after_value and word not in ("-", "+", "!", "~", ".") and (previous, word) != ("?", ":"):
            return f"a value is missing before {word!r}"
        else:
            after_value = False
        previous = word
    if brackets:
        return f"{brackets[-1]!r} is not closed"
    return None if after_value else f"a value is missing after {previous!r}"
