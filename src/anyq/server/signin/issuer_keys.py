"""An issuer's public keys: from a file, or by OpenID Connect discovery."""

import asyncio
import contextlib
import logging
import math
import ssl
import time
from pathlib import Path
from typing import Any, TypeVar

import httpx
import msgspec
from joserfc.errors import JoseError
from joserfc.jwk import ECKey, RSAKey

from anyq.config.signin import IssuerConfig
from anyq.errors import InputError, SignInError

REFRESH_S = 3600  # The WLCG profile allows one to six hours...
EXPIRY_S = 2 * 86400  # ...and recommends this for an issuer that cannot be reached.
RETRY_S = 60  # Anybody can send a token with an unknown key id.
FETCH_TIMEOUT_S = 10
MAX_DOCUMENT_BYTES = 2**20
MIN_RSA_BITS = 2048

Key = RSAKey | ECKey
Document = TypeVar("Document")
log = logging.getLogger("anyq")


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class IssuerKeys:
    def __init__(self, config: IssuerConfig, before: "IssuerKeys | None") -> None:
        """The keys from `before` a reload serve if they cannot be fetched again."""
        self._config = config
        self._keys: dict[str, Key] = {}
        self._fetched_at = self._tried_at = -math.inf
        self._refreshing: asyncio.Task[None] | None = None
        self._is_due, self._is_failing = not config.keys_file, False
        try:
            if config.keys_file:
                self._keys, self._fetched_at = _parse(Path(config.keys_file).read_bytes()), time.monotonic()
            else:
                self._tls = ssl.create_default_context(cafile=config.ca_file)
                if before is not None and not before._config.keys_file:
                    self._keys, self._fetched_at = before._keys, before._fetched_at
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", error)
            raise InputError(f"signin.issuers: {config.keys_file or config.ca_file}: {problem}") from error

    async def find(self, key_id: str) -> Key:
        now = time.monotonic()
        if now - self._fetched_at > EXPIRY_S:
            self._keys = {}
        is_wanted = self._is_due or key_id not in self._keys or now - self._fetched_at > REFRESH_S
        if is_wanted and now - self._tried_at >= RETRY_S:
            self._tried_at, self._refreshing = now, asyncio.create_task(self._refresh())
        # A key that is due may have been withdrawn, so wait for the answer, unless the issuer is known to be down.
        if is_wanted and self._refreshing is not None and not (self._is_failing and key_id in self._keys):
            await asyncio.shield(self._refreshing)
        if not self._keys:
            raise SignInError(f"the server cannot get the keys of {self._config.url} just now; its log says why")
        if key_id not in self._keys:
            raise SignInError(f"the token is signed with a key that {self._config.url} does not publish")
        return self._keys[key_id]

    async def _refresh(self) -> None:
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                file = self._config.keys_file
                content = await (asyncio.to_thread(Path(file).read_bytes) if file else self._discover())
            self._keys, self._fetched_at = _parse(content), time.monotonic()
            self._is_due = self._is_failing = False
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            self._is_failing = True
            log.warning("cannot get the keys of %s: %s", self._config.url, str(error) or type(error).__name__)

    async def _discover(self) -> bytes:
        url, well_known = httpx.URL(self._config.url), "/.well-known/openid-configuration"
        path = url.path.rstrip("/")
        async with httpx.AsyncClient(verify=self._tls, timeout=FETCH_TIMEOUT_S) as client:
            try:
                document = await _get(client, url.copy_with(path=path + well_known))
            except httpx.HTTPStatusError:
                if not path:
                    raise
                document = await _get(client, url.copy_with(path=well_known + path))  # RFC 8414's order.
            discovery = _read(document, _Discovery)
            if discovery.issuer != self._config.url:
                raise ValueError(f"it calls itself {discovery.issuer!r}")
            return await _get(client, httpx.URL(discovery.jwks_uri))


async def _get(client: httpx.AsyncClient, url: httpx.URL) -> bytes:
    """Redirects are not followed."""
    if url.scheme != "https":
        raise ValueError(f"{url} is not HTTPS")
    content = b""
    async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response:
        async for chunk in response.raise_for_status().aiter_raw():
            if len(content := content + chunk) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"{url} is larger than {MAX_DOCUMENT_BYTES} bytes")
    return content


def _read(content: bytes, kind: type[Document]) -> Document:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not the JSON document that was expected ({error})") from error


def _parse(content: bytes) -> dict[str, Key]:
    """Keys that we cannot or will not use are passed over, as RFC 7517 asks."""
    keys: dict[str, Key] = {}
    for entry in _read(content, _KeySet).keys:
        with contextlib.suppress(JoseError, ValueError, TypeError, KeyError):
            if entry.get("use", "sig") != "sig":
                continue
            if entry["kty"] == "EC":
                keys[entry["kid"]] = ECKey.import_key(entry)
            elif entry["kty"] == "RSA" and (key := RSAKey.import_key(entry)).public_key.key_size >= MIN_RSA_BITS:
                keys[entry["kid"]] = key
    if not keys:
        raise ValueError(f"it has no signing key with a kid that is EC, or RSA of {MIN_RSA_BITS} bits or more")
    return keys
