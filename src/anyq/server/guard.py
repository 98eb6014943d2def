"""Stands before every route: who is calling, whether they may call that, and whether they call too often."""

import os
import time
from typing import Any

from litestar.connection import ASGIConnection
from litestar.datastructures import Headers
from litestar.handlers import BaseRouteHandler
from msgspec.structs import replace

from anyq.errors import ForbiddenError, SignInError, TooManyRequestsError
from anyq.limits import MAX_REQUEST_BYTES
from anyq.policy import charging
from anyq.server import rights, unix_accounts
from anyq.server.signin.person import Person
from anyq.server.site import Site

BURST_S = 10  # A caller may use this many seconds' worth of requests at once.
MAX_CALLERS = 10_000
MAX_AT_ONCE = 500  # Of one user's requests. Most of those wait for jobs.
SMALL_BYTES, MAX_BYTES_EACH, MAX_BYTES = 2**17, MAX_REQUEST_BYTES + 2**25, 2**30
BY_SOCKET = "uid"  # In place of a client's address; its port is then the uid.


def require_scope(person: Person, scope: str) -> None:
    if scope not in person.scopes:
        raise ForbiddenError(f"your token does not have the scope {scope!r}")


class Guard:
    def __init__(self, site: Site) -> None:
        self.site = site
        self._owner = Person(user=site.owner, how="socket", is_administrator=True)
        self._booked_until: dict[str, float] = {}
        self._under_way: dict[str, list[int]] = {}  # By user, the sizes of their requests.

    async def check(self, connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
        scope, (address, uid) = connection.scope, connection.scope["client"] or ("", -1)
        self.site.engine.passes.note_request()
        if not (is_public := handler.opt.get("is_public")) and _is_from_another_site(connection.headers):
            raise ForbiddenError("another site's page may not call this server")
        if not self.site.engine.is_shared:
            if (address, uid) != (BY_SOCKET, os.geteuid()):
                raise ForbiddenError(f"this is {self.site.owner}'s personal server")
            scope["user"] = self._owner
            return
        if is_public:  # The page's own files, since it is the page that asks for a token.
            self.charge(_stranger(address, uid))
            return
        person = scope["user"] = await self._identify(address, uid, connection.headers.get("authorization"))
        self._under_way.setdefault(person.user, []).append(size := _size(connection.headers))
        self.charge(person.user)
        if len(own := self._under_way[person.user]) > MAX_AT_ONCE:
            raise TooManyRequestsError(f"you have over {MAX_AT_ONCE} requests under way")
        if size > SMALL_BYTES and (sum(own) > MAX_BYTES_EACH or sum(map(sum, self._under_way.values())) > MAX_BYTES):
            raise TooManyRequestsError("too many large requests are under way")
        needed = handler.opt.get("scope", "administer")  # None if the route itself sees to it.
        if needed:
            require_scope(person, needed)
        if needed == "administer" and not person.is_administrator:
            raise ForbiddenError("only an administrator may do that")

    async def identify_again(self, connection: ASGIConnection[Any, Person, Any, Any]) -> Person:
        """For a request that lasts. A Kerberos proof is good only once, so it stands for as long as the request."""
        if not self.site.engine.is_shared or connection.user.how.startswith("kerberos"):
            return connection.user
        address, uid = connection.scope["client"] or ("", -1)
        return await self._identify(address, uid, connection.headers.get("authorization"))

    async def _identify(self, address: str, uid: int, authorization: str | None) -> Person:
        settings = self.site.config.server
        is_by_socket = authorization is None and address == BY_SOCKET
        if is_by_socket:
            account = await unix_accounts.fresh(uid)
            if account is None:
                raise SignInError(f"uid {uid} has no account on the server's host")
            person = Person(user=account.name, how="socket")
        else:
            self.charge(stranger := _stranger(address, uid), 0)
            try:
                person = await self.site.signin.identify(authorization or "")
            except SignInError:
                self.charge(stranger, 10)
                raise
            account = await unix_accounts.fresh(person.user)
            if account is None or not unix_accounts.may_own_jobs(account, settings.min_uid):
                raise SignInError(f"{person.user} is not an ordinary account on the server's host")
        person = replace(person, memberships=(*person.memberships, *account.groups))
        names = charging.names_of(person.user, person.memberships)
        has_role = account.uid in (0, os.geteuid()) or not names.isdisjoint(settings.administrators)
        if not (is_by_socket or has_role or self._is_admitted(person)):
            raise ForbiddenError(f"{person.user} is not among this server's users, managers or administrators")
        return replace(person, is_administrator=has_role and "administer" in person.scopes)

    def _is_admitted(self, person: Person) -> bool:
        config = self.site.config
        return rights.may_own_jobs(config, person.user) or bool(rights.managed_groups(config, person))

    def charge(self, caller: str, requests: float = 1) -> None:
        rate, now = self.site.config.server.requests_per_second, time.monotonic()
        if not rate:
            return
        booked_until = max(now, self._booked_until.get(caller, now))
        if booked_until > now + BURST_S:
            raise TooManyRequestsError(f"too many requests; the limit is {rate:,} a second")
        if len(self._booked_until) > MAX_CALLERS:
            self._booked_until = {name: until for name, until in self._booked_until.items() if until > now}
        self._booked_until[caller] = booked_until + requests / rate

    def penalise(self, user: str, seconds: float) -> None:
        """For a request that has kept others waiting."""
        self._booked_until[user] = max(time.monotonic(), self._booked_until.get(user, 0)) + seconds

    def leave(self, user: str, headers: Headers) -> None:
        self._under_way[user].remove(_size(headers))


def _stranger(address: str, uid: int) -> str:
    return f"from {address}" if address != BY_SOCKET else f"from uid {uid}"


def _is_from_another_site(headers: Headers) -> bool:
    """A browser that is set up for Kerberos signs in by itself, whichever page makes the request."""
    origin = headers.get("origin")
    is_foreign = origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()
    return is_foreign or headers.get("sec-fetch-site", "none") not in ("same-origin", "none")


def _size(headers: Headers) -> int:
    """The most that the server will read of its body."""
    stated = headers.get("content-length") or (MAX_REQUEST_BYTES if "transfer-encoding" in headers else 0)
    return min(int(stated), MAX_REQUEST_BYTES)
