"""One user's tickets, tokens and proxies, which their jobs carry. They are in no database and no backup."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from anyq.pools.adapter import PoolUnreachable

if TYPE_CHECKING:
    from anyq.server.places import Afar, Here

NAMES = {"kerberos": "Kerberos ticket", "token": "bearer token", "x509": "X.509 proxy"}
_VARIABLES = {"kerberos": ("KRB5CCNAME", "FILE:"), "token": ("BEARER_TOKEN_FILE", ""), "x509": ("X509_USER_PROXY", "")}


class Credential(msgspec.Struct):
    content: Annotated[bytes, msgspec.Meta(min_length=1, max_length=2**20)]
    expires_at: Annotated[float, msgspec.Meta(ge=0, le=2**35)] | None = None


def variables(kinds: Iterable[str], folder: str) -> dict[str, str]:
    """How a task finds the copies in a place's folder."""
    return {_VARIABLES[kind][0]: f"{_VARIABLES[kind][1]}{folder}/credentials/{kind}" for kind in kinds}


class Wallet:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self.credentials: dict[str, Credential] = {}
        with contextlib.suppress(FileNotFoundError):
            self.credentials = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Credential])
        self.wanted_at = time.time()
        self._copies: dict[Here | Afar, dict[str, Credential]] = {}
        self._lock = asyncio.Lock()

    def good_until(self, kind: str) -> float:
        credential = self.credentials.get(kind)
        return 0 if credential is None else credential.expires_at or math.inf

    async def replace(self, credentials: dict[str, Credential]) -> None:
        async with self._lock:
            await asyncio.to_thread(self._save, credentials)
            self.credentials, self.wanted_at = credentials, time.time()

    def _save(self, credentials: dict[str, Credential]) -> None:
        self._path.parent.mkdir(0o700, exist_ok=True)
        partial = self._path.with_name(f".{self._path.name}")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(credentials))
            file.flush()
            os.fsync(file)
        partial.replace(self._path)

    async def deliver(self, place: "Here | Afar") -> None:
        """Make the copies there what we have."""
        while self._copies.get(place) is not (credentials := self.credentials):
            contents = msgspec.to_builtins({kind: each.content for kind, each in credentials.items()})
            await place.call("keep_credentials", contents)
            self._copies[place] = credentials

    async def deliver_everywhere(self, more: Iterable["Here | Afar"]) -> list[str]:
        """Return the problems. A place that is out of reach gets them with its next task, or the next time."""
        problems = []
        for place in dict.fromkeys([*more, *self._copies]):
            try:
                await self.deliver(place)
            except (PoolUnreachable, OSError, RuntimeError) as error:
                problems.append(str(error))
                self._copies.pop(place, None)
        return problems
