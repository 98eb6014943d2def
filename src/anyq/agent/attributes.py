"""What a machine says of itself, in a file that its owner keeps up to date. Only the changes go to the server."""

from __future__ import annotations

import os
import re

MAX_ATTRIBUTES = 1000
MAX_FILE_BYTES = 2**17
NAME = r"\A[A-Za-z_][A-Za-z0-9_]{0,99}\Z"
# No expressions, so that no node can make matching slow for everybody.
VALUE = (
    r"\A(?:-?(?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,20})?(?:[eE][-+]?[0-9]{1,2})?|(?i:true|false|undefined)"
    r'|"(?:[^"\\\x00-\x1f]|\\["\\]){0,4000}")\Z'
)
_RESERVED = frozenset(["cpus", "memory", "disk", "gpus", "requirements", "rank", "containerruntimes"])
_RESERVED |= {"my", "target", "other", "parent", "self", "root", "toplevel", "currenttime"}
_RESERVED |= {"true", "false", "undefined", "error", "is", "isnt"}


def is_reserved(name: str) -> bool:
    return name.lower() in _RESERVED or name.lower().startswith("anyq")


class AttributeFile:
    """Its methods raise ValueError, with words for the file's owner."""

    def __init__(self, path: str) -> None:
        self.path, self.values = os.path.abspath(path), dict[str, str]()
        self._stamp: object = None
        self.refresh()

    def refresh(self) -> dict[str, str] | None:
        """The values that have changed, or None if the names have."""
        try:
            status = os.stat(self.path)
            if (stamp := (status.st_ino, status.st_mtime_ns, status.st_size)) == self._stamp:
                return {}
            self._stamp = stamp
            with open(self.path, "rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot read {self.path}: {error.strerror}") from error
        old, self.values = self.values, self._parse(content)
        return dict(self.values.items() - old.items()) if old.keys() == self.values.keys() else None

    def _parse(self, content: bytes) -> dict[str, str]:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"{self.path} is larger than {MAX_FILE_BYTES // 1024} KiB")
        found = {}
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
        for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
            name, _, value = (each.strip() for each in line.partition("="))
            if not line.strip() or name.startswith("#"):
                continue
            if not re.match(NAME, name) or not re.match(VALUE, value):
                hint = 'a number, true, false or "text"'
                raise ValueError(f"{self.path}:{number}: write NAME = VALUE, where VALUE is {hint}")
            if is_reserved(name):
                raise ValueError(f"{self.path}:{number}: {name} cannot be set in this file")
            found[name.lower()] = (name, value)
        if len(found) > MAX_ATTRIBUTES:
            raise ValueError(f"{self.path} has more than {MAX_ATTRIBUTES:,} attributes")
        return dict(found.values())
