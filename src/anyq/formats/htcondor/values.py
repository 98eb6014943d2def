"""The values of submit commands. Each parser raises ValueError with the cause."""

from __future__ import annotations

import re

from anyq.formats.expressions import fault
from anyq.formats.htcondor.arithmetic import number
from anyq.formats.submission import PLACEHOLDER, shown
from anyq.limits import MAX_AMOUNT

KIB, MIB = 2**10, 2**20


def filled(text: str) -> str:
    """Any text but a template's placeholder."""
    if text[0] in "<{" and re.fullmatch(PLACEHOLDER, text):
        raise ValueError("it is not filled in")
    return text


def boolean(text: str) -> bool:
    value = {"t": 1, "yes": 1, "f": 0, "no": 0}.get(text.lower(), number(text))
    if value is None:
        raise ValueError(f"{shown(text)} is neither true nor false{_comment_hint(text)}")
    return bool(value)


def integer(text: str) -> int:
    value = number(text)
    if value is None or abs(value) >= 2**31:
        raise ValueError(f"{shown(text)} is not a whole number below 2^31{_comment_hint(text)}")
    return int(value)


def natural(text: str) -> int:
    if (value := integer(text)) < 0:
        raise ValueError(f"{shown(text)} is negative")
    return value


def expression(text: str) -> str:
    if cause := fault(text):
        raise ValueError(cause)
    return text


def amount(text: str, unit_bytes: int = 0) -> int | str:
    """A count or, given the unit of a bare number, a size in MiB. What is not constant stays an expression."""
    size = re.fullmatch(r"(?i)([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*([kmgt])b?", text, re.ASCII)
    value = number(text)
    if size and unit_bytes:
        value = float(size[1]) * KIB ** ("kmgt".index(size[2].lower()) + 1) / MIB
    elif value is not None and unit_bytes:
        value = value * unit_bytes / MIB
    elif value is None:
        if re.fullmatch(r'"[^"]*"|\{.*\}|[0-9.,]+\s*[A-Za-z]*', text):
            example = "a size; write it like 512MB or 1.5GB" if unit_bytes else "a number"
            raise ValueError(f"{shown(text)} is not {example}")
        return expression(text)
    if not 0 <= value <= MAX_AMOUNT:
        raise ValueError(f"{shown(text)} is {'negative' if value < 0 else 'too large'}")
    return -int(-value // 1)


def arguments(text: str) -> list[str]:
    if filled(text).startswith('"'):
        return _quoted_words(text)
    if '"' in text.replace('\\"', ""):
        raise ValueError(
            """a double quote is out of place; to group words, write arguments = "one 'two words'" in this form"""
        )
    return re.findall(r"[^ \t\n]+", text.replace('\\"', '"'))


def variables(text: str) -> dict[str, str]:
    entries = _quoted_words(text) if text.startswith('"') else [entry.lstrip() for entry in re.split("[;\n]", text)]
    found = {}
    for entry in filter(None, entries):
        name, equals, value = entry.partition("=")
        if not name or not equals:
            raise ValueError(f"{shown(entry)} is not NAME=value")
        found[name] = value
    return found


def _quoted_words(text: str) -> list[str]:
    """The new syntax: all in double quotes, with single quotes to group, and either doubled to stand for itself."""
    whole = re.match(r'"((?:[^"]++|"")*+)"', text)
    if not whole:
        raise ValueError("the double quote is not closed")
    if whole.end() < len(text):
        rest = text[whole.end() :].strip()
        raise ValueError(f'{shown(rest)} follows the closing double quote{_comment_hint(rest)}; "" stands for one')
    inside = whole[1].replace('""', '"')
    if inside.count("'") % 2:
        raise ValueError("a single quote is not closed")
    words: list[str] = re.findall(r"(?:[^' \t\n]++|'[^']*+')++", inside)
    if "'" not in inside:
        return words
    return [re.sub(r"'((?:[^']++|'')*+)'", lambda found: found[1].replace("''", "'"), word) for word in words]


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def local_path(text: str) -> str:
    if "://" in text and re.match(r"[A-Za-z][\w+.-]*://", text):
        raise ValueError(f"anyq cannot transfer a URL, such as {shown(text)}")
    return filled(text)


def paths(text: str) -> list[str]:
    entries = unquoted(text).replace("\n", ",").split(",")
    return [local_path(entry.strip()) for entry in entries if entry.strip()]


def remaps(text: str) -> dict[str, str]:
    found = {}
    for entry in re.split(r"(?<!\\);", unquoted(text)):
        if entry.strip():
            sides = [re.sub(r"\\([;=])", r"\1", side).strip() for side in re.split(r"(?<!\\)=", entry, maxsplit=1)]
            if len(sides) != 2 or not all(sides):
                raise ValueError(f"{shown(entry.strip())} is not `name = new name`")
            found[sides[0]] = local_path(sides[1])
    return found


def _comment_hint(text: str) -> str:
    return " (a comment needs a line of its own)" if "#" in text else ""
