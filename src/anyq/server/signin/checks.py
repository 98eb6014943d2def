"""From an Authorization header to a person."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from litestar.types import ControllerRouterHandler

from anyq.config.signin import KerberosConfig, SignInConfig
from anyq.errors import InputError, SignInError
from anyq.paths import Paths
from anyq.server.signin import tokens
from anyq.server.signin.person import Person
from anyq.server.signin.token_routes import TokenRoutes

if TYPE_CHECKING:  # A personal server starts sooner without their libraries.
    from anyq.server.signin.kerberos import Kerberos
    from anyq.server.signin.oidc import Issuers

MAX_HEADER_CHARS = 2**16  # Active Directory's largest tickets take 64,000.


class SignIn:
    def __init__(self, paths: Paths) -> None:
        self.paths = paths
        self._keys = Path(paths.state, "keys")
        self._tokens = tokens.Tokens(self._keys / "tokens.json")
        self._token_routes = TokenRoutes(self._tokens)
        self._kerberos: Kerberos | None = None
        self._issuers: Issuers | None = None

    def configure(self, config: SignInConfig) -> None:
        """Raises InputError, and changes nothing, if the table cannot be used."""
        kerberos, issuers = self._acceptor(config.kerberos) if config.kerberos else None, None
        if config.issuers:
            from anyq.server.signin.oidc import Issuers

            issuers = Issuers(config.issuers, self._issuers)
        self._kerberos, self._issuers = kerberos, issuers
        self._token_routes.config = config.tokens if os.path.exists(self.paths.shared_mark) else None

    def _acceptor(self, config: KerberosConfig) -> "Kerberos":
        try:
            from anyq.server.signin.kerberos import Kerberos
        except ImportError as error:
            raise InputError(f"signin.kerberos needs `pip install 'anyq[kerberos]'` ({error})") from error
        return Kerberos(config, self._keys / "kerberos-replays")

    def challenges(self) -> list[str]:
        """For the WWW-Authenticate headers of a 401."""
        return ["Negotiate"] * bool(self._kerberos) + ['Bearer realm="anyq"']

    async def identify(self, authorization: str) -> Person:
        """Raises SignInError."""
        if len(authorization) > MAX_HEADER_CHARS or not authorization.isascii():
            raise SignInError(f"the Authorization header must be ASCII, of {MAX_HEADER_CHARS:,} characters at most")
        scheme, _, proof = authorization.partition(" ")
        scheme, proof = scheme.lower(), proof.strip()
        if scheme == "bearer" and proof.startswith(tokens.PREFIX):
            return self._tokens.identify(proof)
        if scheme == "bearer" and proof:
            if self._issuers is None:
                raise SignInError("this server trusts no token issuer; it takes tokens from `anyq token create`")
            return await self._issuers.identify(proof)
        if scheme == "negotiate" and proof and self._kerberos:
            return await self._kerberos.identify(proof)
        ways = ["a token from `anyq token create`"]
        ways += ["a Kerberos ticket"] * bool(self._kerberos) + ["your organisation's token"] * bool(self._issuers)
        raise SignInError(f"sign in with {' or '.join(ways)}")

    def routes(self) -> list[ControllerRouterHandler]:
        return self._token_routes.handlers()
