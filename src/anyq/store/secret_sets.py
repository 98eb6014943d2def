"""The values of jobs' secret variables. They are files beside the store, so no database or backup has them."""

import contextlib
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from anyq.store import json_text

_Content = tuple[str, frozenset[tuple[str, str]]]


class SecretSets:
    """Jobs of one owner with equal secrets share a set. Its id is random: from a digest, one could guess a password."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._sets: dict[str, tuple[str, dict[str, str]]] = {}
        self._ids: dict[_Content, str] = {}
        for path in self._folder.glob("*"):
            try:
                owner, values = json_text.decode(path.read_bytes())
            except ValueError:  # A crash cut it short, before any job could refer to it.
                path.unlink()
            else:
                self._remember(path.name, owner, values)

    def ids(self) -> list[str]:
        return list(self._sets)

    def __contains__(self, set_id: str) -> bool:
        return set_id in self._sets

    def find(self, owner: str, values: dict[str, str]) -> str | None:
        return self._ids.get(_content(owner, values))

    def values(self, set_id: str, names: Iterable[str]) -> dict[str, str]:
        """Those of `names` that the set has, if it is still there."""
        _, values = self._sets.get(set_id, ("", {}))
        return {name: values[name] for name in names if name in values}

    def stored_bytes(self, owner: str) -> int:
        own = [values for user, values in list(self._sets.values()) if user == owner]
        return sum(len(json_text.encode(values)) for values in own)

    def add(self, owner: str, values: dict[str, str]) -> str:
        """Return the set's id once it is on the disk. One thread at a time may add or remove."""
        if found := self.find(owner, values):
            return found
        if not self._folder.exists():
            self._folder.mkdir(0o700)
            _sync(self._folder.parent)
        path = self._folder / secrets.token_hex(12)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(json_text.encode([owner, values]))
                file.flush()
                os.fsync(file)
            _sync(self._folder)
        except OSError:
            with contextlib.suppress(OSError):
                path.unlink()
            raise
        self._remember(path.name, owner, values)
        return path.name

    def remove(self, set_ids: Iterable[str]) -> None:
        for set_id in set_ids:
            (self._folder / set_id).unlink(missing_ok=True)
            self._ids.pop(_content(*self._sets.pop(set_id)), None)

    def _remember(self, set_id: str, owner: str, values: dict[str, str]) -> None:
        self._sets[set_id] = (owner, values)
        self._ids[_content(owner, values)] = set_id


def _content(owner: str, values: dict[str, str]) -> _Content:
    return owner, frozenset(values.items())


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
