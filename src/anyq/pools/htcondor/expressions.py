"""ClassAd text as a submit file takes it: on one line, in the old string syntax, and safe from macro expansion."""

import re

from anyq.pools.adapter import JobRefused
from anyq.pools.text import octal

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
MACRO = re.compile(r"\$\w*\(")  # $(x), $$(x), $ENV(x) and the like.

_TOKEN = re.compile(
    r"""
      "(?P<string>(?:[^"\\]|\\.)*)"
    | '(?P<name>[A-Za-z_]\w*)'
    | (?P<space>(?:\s|//[^\n]*|/\*.*?\*/)+)
    | (?P<open>[(\[{]) | (?P<close>[)\]}])
    | (?P<plain>[\w.,;:?=<>!&|^~+*%-]+|/(?!\*))
    | .
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPES = {b"a": b"\a", b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}


def submit_expression(text: str) -> str:
    """Rewrite token by token, without parsing. Its brackets balance, so that it cannot reach out of a pair of ours."""
    pieces = []
    depth = 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        depth += (kind == "open") - (kind == "close")
        if kind is None or depth < 0:
            raise JobRefused(f"HTCondor cannot take the {token[0]!r} in the expression {text!r:.200}")
        pieces.append(
            submit_string(_unescape(token[kind])) if kind == "string" else " " if kind == "space" else token[kind]
        )
    rewritten = "".join(pieces).strip()
    if depth or not rewritten:
        raise JobRefused(f"the expression {text!r:.200} is incomplete")
    return rewritten


def submit_string(value: str) -> str:
    """An expression whose value is the string `value`."""
    if "\0" in value:
        raise JobRefused("a ClassAd string cannot hold a NUL character")
    if value.isprintable() and not MACRO.search(value) and not re.search(r'"|\\$', value):
        return f'"{value}"'
    # The old syntax has no escapes, but eval() reads the new one.
    escaped = octal(value, keep=r"[A-Za-z0-9 _./:=,+@-]")
    return f'eval("\\"{escaped}\\"")'


def _unescape(literal: str) -> str:
    def replace(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8)]) if escape[1] else _ESCAPES.get(escape[2], escape[2])

    raw = literal.encode(errors="surrogateescape")
    return re.sub(rb"(?s)\\(?:([0-3][0-7]{2}|[0-7]{1,2})|(.))", replace, raw).decode(errors="surrogateescape")
