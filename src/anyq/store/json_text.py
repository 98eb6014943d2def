"""JSON for users' text. msgspec is quick, but only the standard library carries bytes that are not UTF-8."""

import json
from typing import Any

import msgspec


def encode(content: object) -> bytes:
    """On one line, with a space after each comma and colon."""
    try:
        return msgspec.json.format(msgspec.json.encode(content), indent=0)
    except (UnicodeEncodeError, TypeError):
        return json.dumps(content).encode()


def decode(text: bytes | str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.DecodeError):
        return json.loads(text)
