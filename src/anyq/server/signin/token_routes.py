"""Who may create, list and revoke which tokens."""

import time
from typing import Annotated, TypedDict, get_args

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery
from litestar.types import ControllerRouterHandler
from msgspec import Meta, Struct

from anyq.config.signin import TokensConfig
from anyq.errors import ForbiddenError, InputError, NotFoundError
from anyq.server import repeats, unix_accounts
from anyq.server.signin.bearer import Bearer
from anyq.server.signin.person import Person, Scope
from anyq.server.signin.tokens import Grant, Tokens
from anyq.server.web import AnyRequest, Reply, body, note, reply
from anyq.units import show_seconds

MAX_NAME_CHARS = 100


class TokenWish(Struct, forbid_unknown_fields=True):
    user: Annotated[str, Meta(max_length=256)] | None = None
    scopes: Annotated[list[Scope], Meta(min_length=1)] | None = None
    life_s: Annotated[float, Meta(gt=0, le=2**62)] | None = None
    name: str = ""


class Token(TypedDict):
    id: str
    user: str
    name: str
    scopes: list[Scope]
    created_at: float
    expires_at: float
    created_by: str


class NewToken(Token):
    """`token` is the secret, which is never shown again."""

    token: str


class Revoked(TypedDict):
    """The ids of the token, and of those that were made with it."""

    revoked: list[str]


class TokenRoutes:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self.config: TokensConfig | None = None  # None on a personal server.

    def handlers(self) -> list[ControllerRouterHandler]:
        @post("/tokens", opt={"scope": "create", "takes": TokenWish, "gives": NewToken})
        async def create_token(request: AnyRequest, key: repeats.RequestKey = None) -> Reply:
            """Create a token for a shared server. It allows no more than your own sign-in does."""
            config = self._shared_config()
            grant = await _grant(await body(request, TokenWish), request.user, config)
            action = repeats.action_id(key, request.user.user, request.user.how)
            token_id, token = await self._tokens.create(grant, config.max_per_user, action)
            note(request, token=token_id, token_user=grant.user, scopes=grant.scopes)
            return reply({**_view(token_id, grant), "token": token}, headers={"Cache-Control": "no-store"})

        @get("/tokens", opt={"scope": "read", "gives": list[Token]})
        async def list_tokens(request: AnyRequest, everyone: FromQuery[bool] = False) -> Reply:
            """List your tokens, without their secrets."""
            self._shared_config()
            if everyone and not request.user.is_administrator:
                raise ForbiddenError("only an administrator may list other users' tokens")
            grants = self._tokens.grants().items()
            return reply([_view(key, grant) for key, grant in grants if everyone or grant.user == request.user.user])

        @delete("/tokens/{token:str}", status_code=200, opt={"scope": "cancel", "gives": Revoked})
        async def revoke_token(request: AnyRequest, token: FromPath[str]) -> Reply:
            """Revoke a token, by its id."""
            self._shared_config()
            grant = self._tokens.grants().get(token)
            if grant is None or not (grant.user == request.user.user or request.user.is_administrator):
                raise NotFoundError("you have no token with that id; see `anyq token list`")
            revoked = await self._tokens.revoke(token)
            note(request, revoked=revoked)
            return reply({"revoked": revoked})

        return [create_token, list_tokens, revoke_token]

    def _shared_config(self) -> TokensConfig:
        if self.config is None:
            raise InputError("this is a personal server, which refuses everyone else, so it has no sign-in tokens")
        return self.config


async def _grant(wish: TokenWish, caller: Person, config: TokensConfig) -> Grant:
    """Never more than the caller's own credential allows."""
    user = caller.user if wish.user is None else wish.user
    if user != caller.user and not caller.is_administrator:
        raise ForbiddenError("only an administrator may create a token for another user")
    account = await unix_accounts.fresh(user)
    if account is None or not unix_accounts.may_own_jobs(account, min_uid=1):
        raise InputError(f"{user!r} is not an ordinary account on the server's host; name one with --user")
    if len(wish.name) > MAX_NAME_CHARS or not wish.name.isprintable():
        raise InputError(f"a token's name has at most {MAX_NAME_CHARS} characters, all printable")
    scopes = set(wish.scopes or caller.scopes - {"administer"})
    if lacking := scopes - caller.scopes:
        raise ForbiddenError(f"your token does not have the scope {min(lacking)!r}, so it cannot give it")
    if "administer" in scopes and not caller.is_administrator:
        raise ForbiddenError("only an administrator may give the scope 'administer'")
    now, bearer = time.time(), caller if isinstance(caller, Bearer) else None
    latest = min(now + config.max_life, bearer.expires_at) if bearer else now + config.max_life
    if wish.life_s and wish.life_s > config.max_life:
        raise InputError(f"a token may last {show_seconds(config.max_life)} at most (signin.tokens.max_life)")
    if wish.life_s and now + wish.life_s > latest:
        raise ForbiddenError(f"your own token ends in {show_seconds(latest - now)}, so a new one cannot last longer")
    return Grant(
        user=account.name,
        name=wish.name,
        scopes=[scope for scope in get_args(Scope) if scope in scopes],
        created_at=now,
        expires_at=min(now + (wish.life_s or config.default_life), latest),
        created_by=f"{caller.user} by {caller.how}",
        parent=bearer.token_id if bearer else None,
        organisation=caller.organisation if user == caller.user else "",
        memberships=bearer.asserted if bearer and user == caller.user else (),
    )


def _view(token_id: str, grant: Grant) -> Token:
    return {
        "id": token_id,
        "user": grant.user,
        "name": grant.name,
        "scopes": grant.scopes,
        "created_at": grant.created_at,
        "expires_at": grant.expires_at,
        "created_by": grant.created_by,
    }
