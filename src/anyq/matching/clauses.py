"""What can be learnt from an expression's text: its `&&` clauses, and the attributes that it may read."""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct

MAX_NESTING = 100  # Brackets, one inside another.

# What is not closed runs to the end: looking again from each later opening would take quadratic time.
_TOKEN = re.compile(
    r"""
      "(?:[^"\\]|\\.)*+"? | '(?:[^'\\]|\\.)*+'?
    | //[^\n]* | /\*.*?(?:\*/|\Z)
    | [A-Za-z_]\w* | \d[\w.]*
    | && | \|\| | =[?!]= | \S
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
SCOPES = {"my", "target", "other", "parent", "self", "root", "toplevel"}
_KEYWORDS = {"true", "false", "undefined", "error", "is", "isnt"}
_COMPUTED_NAMES = {"eval", "unparse", "unresolved"}
_VOLATILE = {"time", "currenttime", "random", "formattime", "abstime", "daytime", "timezoneoffset", "userhome"}

# Most texts that differ between ads are, and read nothing.
is_literal = re.compile(r'"[^"\\]*"|[0-9.]+|true|false').fullmatch


class Reads(Struct, frozen=True):
    names: frozenset[str]  # In lower case. Too many does no harm, so every name in the text counts.
    anything: bool  # It picks attributes by names that are computed.
    volatile: bool  # It may give another value for the same ads.


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if not token[0].startswith(("//", "/*"))]


def is_one_expression(text: str) -> bool:
    """The library's parser takes `1; b = 2` for `1`."""
    depth = 0
    for token in _tokens(text):
        depth += _DEPTH.get(token[0], 0)
        if depth < 0 or (depth == 0 and token[0] == ";"):
            return False
    return depth == 0


def nesting(text: str) -> int:
    return max(accumulate(_DEPTH.get(token[0], 0) for token in _tokens(text)), default=0)


def without_comments(text: str) -> str:
    return _TOKEN.sub(lambda token: " " if token[0].startswith(("//", "/*")) else token[0], text).strip()


def aimed_at_target(text: str, mine: Collection[str]) -> str:
    """With TARGET before each bare attribute that is not one of `mine`, which are in lower case."""
    text = without_comments(text)
    tokens = _tokens(text)
    words = ["", *(token[0].lower() for token in tokens), ""]
    for index in reversed(range(len(tokens))):
        previous, word, following = words[index : index + 3]
        is_attribute = (word.isidentifier() or word[0] == "'") and word not in {*_KEYWORDS, *SCOPES, "currenttime"}
        if is_attribute and previous != "." and following != "(" and word.strip("'") not in mine:
            text = f"{text[: tokens[index].start()]}TARGET.{text[tokens[index].start() :]}"
    return text


@lru_cache(maxsize=50_000)
def reads(text: str) -> Reads:
    words = [token[0].lower() for token in _tokens(text)]
    names = {word.strip("'") for word in words if word[0].isalpha() or word[0] in "_'"}
    whole_ad = any(
        word in SCOPES and following != "." for word, following in zip(words, [*words[1:], ""], strict=False)
    )
    anything = whole_ad or not names.isdisjoint(_COMPUTED_NAMES) or any("\\" in name for name in names)
    return Reads(frozenset(names), anything, anything or not names.isdisjoint(_VOLATILE))


def attributes(text: str) -> list[str]:
    """The names that it mentions as attributes, as they are written."""
    words = [token[0] for token in _tokens(text)]
    names = [word for word, following in zip(words, [*words[1:], ""], strict=False) if following not in ("(", ".")]
    return list(dict.fromkeys(name for name in names if name.isidentifier() and name.lower() not in _KEYWORDS))


@lru_cache(maxsize=50_000)
def split(text: str) -> tuple[str, ...]:
    """Clauses that are all true exactly when the expression is."""
    tokens = _tokens(text)
    closer: dict[int, int] = {}
    opened: list[int] = []
    for index, token in enumerate(tokens):
        if _DEPTH.get(token[0]) == 1:
            opened.append(index)
        elif token[0] in _DEPTH and opened:
            closer[opened.pop()] = index
    clauses: list[str] = []
    todo = [(0, len(tokens))]
    while todo:
        first, stop = todo.pop()
        while first < stop and tokens[first][0] == "(" and closer.get(first) == stop - 1:
            first, stop = first + 1, stop - 1
        top, index = [], first
        while index < stop:
            top.append(index)
            index = closer.get(index, index) + 1
        cuts = [index for index in top if tokens[index][0] == "&&"]
        if cuts and not any(tokens[index][0] in ("||", "?") for index in top):
            todo += reversed(list(zip([first, *(cut + 1 for cut in cuts)], [*cuts, stop], strict=True)))
        else:
            clauses.append(text[tokens[first].start() : tokens[stop - 1].end()] if first < stop else "error")
    return tuple(clauses)
