"""The needs that a JDL job states as lower bounds inside its Requirements."""

from __future__ import annotations

import math
from collections import Counter

from anyq.formats.expressions import tokens
from anyq.formats.htcondor.arithmetic import number
from anyq.formats.submission import shown
from anyq.limits import MAX_AMOUNT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from anyq.formats.jdl.syntax import Record, Value
    from anyq.spec import Request

# By GLUE name: the need that a lower bound on it states, and that need's units in one of its own.
_NEEDS: dict[str, tuple[Literal["cpu_time_s", "time_s", "memory_mib"], int]] = {
    "gluecepolicymaxcputime": ("cpu_time_s", 60),
    "gluecepolicymaxwallclocktime": ("time_s", 60),
    "gluehostmainmemoryramsize": ("memory_mib", 1),
    "gluehostmainmemoryvirtualsize": ("memory_mib", 1),
}
_MAX_DEPTH = 20
_MAX_USES = 4  # Of one attribute, so that those which refer to each other cannot multiply.


def pass_down(value: Value, text: str, fields: Record, request: Request) -> None:
    """A site runs a job in a queue that allows enough, and would still cut it off at that queue's default."""
    for words in _operands(_with_own_attributes(text, fields), "&&"):
        if _NEEDS.keys().isdisjoint(words):
            continue
        bounds = {_bound(each) for each in _operands(words, "||")}
        if len(bounds) == 2:  # Ganga also accepts a site that publishes 0, for no limit.
            bounds -= {(bound[0], 0) for bound in bounds if bound and bound[1] > 0}
        if len(bounds) > 1 or not (bound := bounds.pop()):
            value.note("has a time or memory that is no plain lower bound, so it chooses nodes and is not asked for")
            continue
        key, scale = _NEEDS[bound[0]]
        if not bound[1] * scale <= MAX_AMOUNT:
            raise value.error(f"{shown(str(bound[1]))} is too large")
        if bound[1] > 0:
            request[key] = max(math.ceil(bound[1] * scale), request.get(key, 0))


def _with_own_attributes(text: str, fields: Record) -> list[str]:
    """Its words in lower case, with the job's numbers and expressions in place of their names, and without scopes."""
    words, uses = _words(text), Counter[str]()
    for _ in range(_MAX_DEPTH):
        earlier, words = words, []
        for word in earlier:
            own = fields.get(word)
            if own and own.text and not own.is_string and uses[word] < _MAX_USES:
                uses[word] += 1
                words += ["(", *_words(own.text), ")"]
            else:
                words.append(word)
        if words == earlier:
            break
    return [word.removeprefix("target.") for word in words]


def _words(text: str) -> list[str]:
    """One of the node's attributes is a single word that begins with `target.`."""
    words: list[str] = []
    for _, word in tokens(text):
        if words[-2:] in (["target", "."], ["other", "."]):
            words[-2:] = [f"target.{word.lower()}"]
        elif words[-2:] in (["my", "."], ["self", "."]):
            words[-2:] = [word.lower()]
        else:
            words.append(word.lower())
    return words


def _bound(words: list[str]) -> tuple[str, float] | None:
    """The GLUE name and the constant of a comparison such as `name > 30` or `30 <= name`."""
    if len(words) > 2 and words[0] in _NEEDS and words[1] in (">", ">=", "=="):
        name, rest = words[0], words[2:]
    elif len(words) > 2 and words[-1] in _NEEDS and words[-2] in ("<", "<=", "=="):
        name, rest = words[-1], words[:-2]
    else:
        return None
    constant = None if "?" in rest else number(" ".join(rest))
    return None if constant is None or isinstance(constant, bool) else (name, constant)


def _operands(words: list[str], operator: str) -> list[list[str]]:
    """Those of a chain of && or of ||. Past a few levels of brackets, what is left stays whole."""
    operands = [words]
    for _ in range(_MAX_DEPTH):
        whole, operands = operands, [part for each in operands for part in _split_once(each, operator)]
        if operands == whole:
            break
    return operands


def _split_once(words: list[str], operator: str) -> list[list[str]]:
    depth, top = 0, []
    for at, word in enumerate(words):
        depth -= word in (")", "]", "}")
        top += [] if depth else [at]
        depth += word in ("(", "[", "{")
    if len(top) == 2 and words[0] == "(":
        return [words[1:-1]]
    if any(words[at] in ("||", "?") and words[at] != operator for at in top):
        return [words]
    cuts = [-1, *(at for at in top if words[at] == operator), len(words)]
    return [words[cuts[n] + 1 : cuts[n + 1]] for n in range(len(cuts) - 1)]
