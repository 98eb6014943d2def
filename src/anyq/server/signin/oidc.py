"""Accepts JWT access tokens, by the WLCG Common JWT Profile or as plain OpenID Connect providers issue them."""

import re
import time
from typing import Annotated

import msgspec
from joserfc import jws
from joserfc.errors import JoseError
from msgspec import Meta, Struct, field

from anyq.config.signin import IssuerConfig
from anyq.errors import SignInError
from anyq.server.signin.bearer import Bearer
from anyq.server.signin.issuer_keys import IssuerKeys
from anyq.server.signin.person import Scope

ALGORITHMS = [family + bits for family in ("RS", "ES", "PS") for bits in ("256", "384", "512")]
CLOCK_SKEW_S = 60  # At the start of a token's life. The profile wants no grace at its end.
COMPUTE_SCOPES: dict[str, Scope] = {
    "compute.read": "read",
    "compute.create": "create",
    "compute.modify": "modify",
    "compute.cancel": "cancel",
}
_REGISTRY = jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
_MALFORMED = (JoseError, ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError)


class _Header(Struct):
    alg: str
    kid: str = ""


class _Claims(Struct, kw_only=True):
    iss: str
    sub: Annotated[str, Meta(pattern=r"^[ -~]{1,255}\Z")]
    aud: str | list[str]
    exp: float
    iat: float
    nbf: float = 0
    jti: str = ""
    scope: str = ""
    version: str = field(default="", name="wlcg.ver")
    wlcg_groups: list[str] = field(default_factory=list, name="wlcg.groups")
    groups: object = None  # The WLCG profile has us ignore it, whatever it holds.


class Issuers:
    def __init__(self, configs: list[IssuerConfig], before: "Issuers | None") -> None:
        self._configs = {config.url: config for config in configs}
        self._keys: dict[str, IssuerKeys] = {
            config.url: IssuerKeys(config, before._keys.get(config.url) if before else None) for config in configs
        }

    async def identify(self, token: str) -> Bearer:
        claims = await self._verified(token)
        issuer = self._configs[claims.iss]
        _check(claims, issuer)
        memberships = _memberships(claims, issuer)
        by_group = (issuer.groups[group] for group in memberships if group in issuer.groups)
        named = issuer.subjects.get(claims.sub) or next(by_group, None)
        if not (account := named or issuer.account) or claims.sub in issuer.banned_subjects:
            raise SignInError(f"the subject {claims.sub!r} of {issuer.url} has no account here")
        asserted = claims.scope.split(" ")
        scopes = [COMPUTE_SCOPES[each] for each in asserted if each in COMPUTE_SCOPES]
        # A token with any capability, even for storage, allows only what it lists.
        if named and not any(each.startswith(("compute.", "storage.")) for each in asserted):
            scopes = list(issuer.default_scopes)
        return Bearer(
            user=account,
            how=f"oidc {issuer.url} {claims.sub}",
            organisation=issuer.organisation,
            memberships=memberships,
            asserted=memberships,
            scopes=frozenset(scopes),
            expires_at=claims.exp,
        )

    async def _verified(self, token: str) -> _Claims:
        try:
            signed = jws.extract_compact(token.encode(), registry=_REGISTRY)
            header = msgspec.convert(signed.headers(), _Header)
            claims = msgspec.json.decode(signed.payload, type=_Claims)
        except msgspec.ValidationError as error:
            raise SignInError(f"the token is malformed: {str(error).replace('`', '')}") from error
        except _MALFORMED as error:
            raise SignInError("the token is neither a JWT nor one of this server's") from error
        if claims.iss not in self._configs:
            raise SignInError(f"the token's issuer, {claims.iss[:200]!r}, is not trusted here")
        if header.alg not in ALGORITHMS:
            raise SignInError(f"the token's algorithm, {header.alg[:20]!r}, is not one of {', '.join(ALGORITHMS)}")
        if not header.kid:
            raise SignInError("the token does not name its key (kid)")
        key = await self._keys[claims.iss].find(header.kid)
        try:
            is_genuine = jws.validate_compact(signed, key, registry=_REGISTRY)
        except _MALFORMED:
            is_genuine = False
        if not is_genuine:
            raise SignInError("the token's signature is wrong")
        return claims


def _check(claims: _Claims, issuer: IssuerConfig) -> None:
    now = time.time()
    if claims.exp <= now:
        raise SignInError("the token has expired")
    if max(claims.nbf, claims.iat) > now + CLOCK_SKEW_S:
        raise SignInError("the token is not valid yet")
    if not set([claims.aud] if isinstance(claims.aud, str) else claims.aud) & set(issuer.audiences):
        raise SignInError(f"the token is for another audience; this server is {' or '.join(issuer.audiences)}")
    if issuer.profile == "wlcg":
        if not re.fullmatch(r"1\.[0-9]+", claims.version) or not claims.jti:
            raise SignInError("the token does not follow the WLCG profile: it needs a jti, and a wlcg.ver of 1.x")
        if any(each.startswith("storage.") and ":/" not in each for each in claims.scope.split(" ")):
            raise SignInError("the token does not follow the WLCG profile: a storage scope has no path")


def _memberships(claims: _Claims, issuer: IssuerConfig) -> tuple[str, ...]:
    """Always /ORGANISATION or beneath it. Being in a group says nothing about its parent."""
    if issuer.profile == "wlcg":
        return tuple(filter(issuer.speaks_for, claims.wlcg_groups))
    names = claims.groups if isinstance(claims.groups, list) else []
    return tuple(f"/{issuer.organisation}/{name.removeprefix('/')}" for name in names if isinstance(name, str))
