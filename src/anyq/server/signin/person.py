"""A caller whose identity has been verified."""

from typing import Literal

from msgspec import Struct

Scope = Literal["read", "create", "modify", "cancel", "administer"]
EVERY_SCOPE: frozenset[Scope] = frozenset(("read", "create", "modify", "cancel", "administer"))


class Person(Struct, frozen=True, kw_only=True):
    user: str  # The account on this host.
    how: str  # For the audit log: "socket", "token ID", "kerberos PRINCIPAL", "oidc ISSUER SUBJECT".
    organisation: str = ""
    memberships: tuple[str, ...] = ()  # The groups that a bearer token asserts.
    scopes: frozenset[Scope] = EVERY_SCOPE  # What the credential allows. The user's role must allow it too.
    is_administrator: bool = False  # By role, with the scope.
