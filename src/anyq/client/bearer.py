"""Finds the user's bearer tokens."""

from __future__ import annotations

import base64
import json
import os
import re

from anyq.errors import InputError

MAX_TOKEN_BYTES = 32 * 1024


def header(token: str, source: str) -> str:
    token = token.strip()
    if len(token) > MAX_TOKEN_BYTES or not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token):  # RFC 6750, 2.1.
        raise InputError(f"{source} does not hold a token")
    return f"Bearer {token}"


def read(path: str) -> str:
    """Empty if there is no such file."""
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read(MAX_TOKEN_BYTES + 1).strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except OSError as error:
        raise InputError(f"cannot read the token in {path}: {error.strerror}") from error


def discover() -> tuple[str, str] | None:
    """A token and where it was, by WLCG Bearer Token Discovery."""
    if token := os.environ.get("BEARER_TOKEN", "").strip():
        return token, "BEARER_TOKEN"
    if (path := os.environ.get("BEARER_TOKEN_FILE")) and (token := read(path)):
        return token, path
    path = os.path.join(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"bt_u{os.geteuid()}")
    if _is_ours(path) and (token := read(path)):
        return token, path
    return None


def _is_ours(path: str) -> bool:
    """Whoever planted a token in /tmp would have our jobs, with their environments, submitted as theirs."""
    try:
        return os.lstat(path).st_uid == os.geteuid()
    except OSError:
        return False


def unverified_claims(token: str) -> dict[str, object]:
    """Empty if it is not a JWT."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (IndexError, ValueError, RecursionError):
        return {}
    return claims if isinstance(claims, dict) else {}
