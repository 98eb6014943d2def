"""The server's own revocable tokens. Only their hashes are kept."""

import asyncio
import hashlib
import hmac
import os
import secrets
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from anyq.errors import AnyqError, InputError, SignInError, UnavailableError
from anyq.server.signin.bearer import Bearer
from anyq.server.signin.person import Scope

PREFIX = "anyq_"  # Tells them from JWTs, and lets a scanner find one that has leaked.
_UNKNOWN = "the token has been revoked, has expired, or is not from this server"


class Grant(Struct, frozen=True, kw_only=True):
    user: str
    name: str
    scopes: list[Scope]
    created_at: float
    expires_at: float
    created_by: str
    parent: str | None = None  # The token that made this one.
    organisation: str = ""
    memberships: tuple[str, ...] = ()


class _Record(Struct, frozen=True):
    sha256: str  # A secret has 256 random bits, so a slow hash would add nothing.
    grant: Grant
    action: str | None = None  # The request that made it, if that had a key.


class Tokens:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = asyncio.Lock()
        self._revoked: set[str] = set()  # Refused already, but still in the file.
        try:
            self._records = msgspec.json.decode(path.read_bytes(), type=dict[str, _Record])
        except FileNotFoundError:
            self._records = {}
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(f"cannot read {path} ({error}); removing it revokes every token") from error

    def identify(self, token: str) -> Bearer:
        token_id = token.removeprefix(PREFIX).partition("_")[0]
        record = self._records.get(token_id)
        if record is None or not hmac.compare_digest(record.sha256, _hash(token)) or token_id in self._revoked:
            raise SignInError(_UNKNOWN)
        grant = record.grant
        if grant.expires_at <= time.time():
            raise SignInError(f"the token {token_id} has expired")
        return Bearer(
            user=grant.user,
            how=f"token {token_id}",
            organisation=grant.organisation,
            memberships=grant.memberships,
            asserted=grant.memberships,
            scopes=frozenset(grant.scopes),
            expires_at=grant.expires_at,
            token_id=token_id,
        )

    def grants(self) -> dict[str, Grant]:
        """Those that have not expired, by id, oldest first."""
        now = time.time()
        return {token_id: each.grant for token_id, each in self._records.items() if each.grant.expires_at > now}

    async def create(self, grant: Grant, max_per_user: int, action: str | None = None) -> tuple[str, str]:
        """Its id, and the token. A repeat of `action` replaces the first token, whose secret never arrived."""
        async with self._writing:
            kept = self._in_force()
            if action is not None:
                replaced = self._family([token_id for token_id, record in kept.items() if record.action == action])
                kept = {token_id: record for token_id, record in kept.items() if token_id not in replaced}
            if grant.parent is not None and grant.parent not in kept:  # Revoked while its request was on the way.
                raise SignInError(_UNKNOWN)
            if sum(each.grant.user == grant.user for each in kept.values()) >= max_per_user:
                raise AnyqError(
                    f"{grant.user} has as many tokens as signin.tokens.max_per_user allows ({max_per_user}); "
                    "see `anyq token list` and `anyq token revoke`"
                )
            while (token_id := secrets.token_hex(6)) in self._records:
                pass
            token = f"{PREFIX}{token_id}_{secrets.token_urlsafe(32)}"
            await self._save(kept | {token_id: _Record(_hash(token), grant, action)}, "no token was made")
        return token_id, token

    async def revoke(self, token_id: str) -> list[str]:
        """With all that stem from it, or a thief could keep access by making another. Return their ids."""
        async with self._writing:
            family = self._family([token_id])
            self._revoked.update(family)
            await self._save(self._in_force(), "the token is refused only until the server restarts: revoke it again")
        return family

    def _family(self, token_ids: list[str]) -> list[str]:
        """Those tokens, and all that stem from them."""
        family = list(token_ids)
        for token_id, grant in self.grants().items():  # Parents come first.
            if grant.parent in family:
                family.append(token_id)
        return family

    def _in_force(self) -> dict[str, _Record]:
        return {token_id: self._records[token_id] for token_id in self.grants() if token_id not in self._revoked}

    async def _save(self, records: dict[str, _Record], otherwise: str) -> None:
        try:
            await asyncio.to_thread(_write_durably, self._path, msgspec.json.encode(records))
        except OSError as error:
            raise UnavailableError(f"cannot write {self._path} ({error.strerror}), so {otherwise}") from error
        self._records, self._revoked = records, set()


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _write_durably(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    partial = path.with_suffix(".partial")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file)
    partial.replace(path)
    for folder in (path.parent, path.parent.parent):  # The first may be new.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
