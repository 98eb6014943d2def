"""A shared server behind HTTPS, and the choice of a credential for it."""

from __future__ import annotations

import base64
import os
import re
import ssl
import time

from anyq.agent.dial import Unanswered, Whereabouts
from anyq.client import bearer
from anyq.client.http import Connection
from anyq.client.named import NamedServer
from anyq.errors import AnyqError, InputError, SignInError
from anyq.paths import OUTAGE_S, Paths

CONNECT_TIMEOUT_S = 20
TAKE_OVER_S = 10
ANY_AUDIENCE = "https://wlcg.cern.ch/jwt/v1/any"
SPNEGO = "1.3.6.1.5.5.2"


class RemoteServer(NamedServer):
    is_remote = True

    def __init__(self, url: str, paths: Paths) -> None:
        found = re.fullmatch(r"https://((?:[\w-]{1,63}\.?)++|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?", url.lower(), re.ASCII)
        if not found or not 0 < int(found[2] or 443) < 2**16:
            raise InputError(f"ANYQ_SERVER is {url!r}: write https://HOST[:PORT], with nothing after it")
        self._host, self._port = found[1].strip("[]"), int(found[2] or 443)
        self._authority = found[1] + f":{self._port}" * (self._port != 443)
        super().__init__(f"https://{self._authority}")
        self._audiences = [self.address, f"https://{found[1]}:{self._port}", f"{found[1]}:{self._port}", ANY_AUDIENCE]
        # A file for each server, so that a mistyped ANYQ_SERVER is given nothing.
        self._token_file = os.path.join(os.path.dirname(paths.config), "tokens", self._authority)
        self._discovered: str | None = None  # If that is what was sent last.
        self._refusals: dict[str, str] = {}

    def connect(self) -> Connection:
        authorities = os.environ.get("ANYQ_CA_FILE") or None
        try:
            context = ssl.create_default_context(cafile=authorities)
        except OSError as error:
            raise InputError(f"ANYQ_CA_FILE: cannot read certificates from {authorities}: {error.strerror}") from error
        where = Whereabouts([(self._host, self._port)], context)
        self.patience_s = TAKE_OVER_S * where.has_several_hosts()
        try:
            connection = where.connect(CONNECT_TIMEOUT_S)
        except ConnectionError as error:
            for problem in where.problems.values():
                if isinstance(problem, ssl.SSLCertVerificationError):
                    raise AnyqError(
                        f"the certificate of {self.address} cannot be trusted: {problem.verify_message.rstrip('.')}. "
                        "If your site has its own authority, set ANYQ_CA_FILE to that authority's certificate."
                    ) from problem
                if isinstance(problem, Unanswered):
                    self.patience_s = OUTAGE_S
            raise (error if self.patience_s else list(where.problems.values())[-1]) from None
        peer = connection.getpeername()
        return Connection(connection, self._authority, lambda: where.has_several_hosts() and where.has_left(peer))

    def authorization(self) -> str:
        """Looked up anew each time: tokens are renewed in their files, and a Kerberos proof is good only once."""
        self._discovered = None
        if given := super().authorization() or self._from_file():
            return given
        passed_over = ""
        if discovered := bearer.discover():
            token, source = discovered
            if not (objection := self._refusals.get(token) or self._objection(token)):
                self._discovered = token
                return bearer.header(token, source)
            passed_over = f"; the token in {source} {objection}"
        try:
            return self._negotiate()
        except SignInError as error:
            raise SignInError(
                f"nothing to sign in to {self.address} with: no token is in ANYQ_TOKEN or {self._token_file}"
                f"{passed_over}; {error}"
            ) from error

    def has_another_way(self, refusal: str) -> bool:
        """A token that happens to lie about must not shut out a user who has a Kerberos ticket."""
        if self._discovered:
            self._refusals[self._discovered] = f"was refused ({refusal})"
        return bool(self._discovered)

    def _from_file(self) -> str | None:
        if not (token := bearer.read(self._token_file)):
            return None
        if os.stat(self._token_file).st_mode & 0o077:
            raise InputError(f"others may read the token in {self._token_file}; run `chmod 600` on it")
        return bearer.header(token, self._token_file)

    def _objection(self, token: str) -> str | None:
        """A server could use a token that is meant for another. So we judge by its address, not by what it says."""
        claims = bearer.unverified_claims(token)
        audience, expires_at = claims.get("aud"), claims.get("exp")
        ours = [*self._audiences, *os.environ.get("ANYQ_AUDIENCE", "").split()]
        if not any(each in ours for each in (audience if isinstance(audience, list) else [audience])):
            return f"is not meant for this server (its audience is {audience!r}; see ANYQ_AUDIENCE)"
        return "has expired" if isinstance(expires_at, int | float) and expires_at < time.time() else None

    def _negotiate(self) -> str:
        """TLS has shown who the server is, so one leg is enough. The ticket is not delegated."""
        try:
            import gssapi
            from gssapi.raw.misc import GSSError
        except ImportError as error:
            raise SignInError("Kerberos needs `pip install 'anyq[kerberos]'`") from error
        try:
            context = gssapi.SecurityContext(
                name=gssapi.Name(f"HTTP@{self._host}", gssapi.NameType.hostbased_service),
                mech=gssapi.OID.from_int_seq(SPNEGO),
                flags=gssapi.RequirementFlag.integrity,
                usage="initiate",
            )
            return "Negotiate " + base64.b64encode(context.step() or b"").decode()
        except GSSError as error:
            raise SignInError(f"Kerberos says: {'; '.join(error.get_all_statuses(error.min_code, False))}") from error
