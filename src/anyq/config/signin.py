"""The [signin] table."""

import re
from typing import Literal

from msgspec import Struct, field

from anyq.config.values import Count, Seconds

DAY_S = 86400


class TokensConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    default_life: Seconds = Seconds(30 * DAY_S)
    max_life: Seconds = Seconds(365 * DAY_S)
    max_per_user: Count = 20


class KerberosConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    keytab: str
    realms: list[str] = []  # In these, NAME@REALM is the account NAME.
    principals: dict[str, str] = {}
    organisation: str = ""

    def __post_init__(self) -> None:
        if not self.realms and not self.principals:
            raise ValueError("list realms or principals, or nobody can sign in")
        for principal in self.principals:
            if "@" not in principal:
                raise ValueError(f'the principal {principal!r} needs its realm, as in "{principal}@EXAMPLE.ORG"')


class IssuerConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    url: str
    audiences: list[str]
    organisation: str
    profile: Literal["wlcg", "oidc"] = "wlcg"
    keys_file: str | None = None
    ca_file: str | None = None
    subjects: dict[str, str] = {}
    groups: dict[str, str] = {}
    account: str | None = None  # For everybody else.
    banned_subjects: list[str] = []
    default_scopes: list[Literal["read", "create", "modify", "cancel"]] = []

    def __post_init__(self) -> None:
        if not re.fullmatch(r"https://[^\s/?#@]+(/[^\s?#]*)?", self.url):
            raise ValueError(f"the url must be like https://HOST[/PATH], exactly as in tokens' iss, not {self.url!r}")
        if not self.audiences or not all(self.audiences):
            raise ValueError('list the audiences that mean this server, as in ["https://anyq.example.org"]')
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", self.organisation):
            raise ValueError("the organisation's name has only letters, digits, '_', '.' and '-'")
        if not (self.subjects or self.groups or self.account):
            raise ValueError("give subjects, groups or an account, or nobody can sign in")
        for group in self.groups:
            if not self.speaks_for(group):
                raise ValueError(f"the group {group!r} is not /{self.organisation} or beneath it")

    def speaks_for(self, group: str) -> bool:
        """One organisation's issuer must not admit its users to another's groups."""
        return f"{group}/".startswith(f"/{self.organisation}/")


class SignInConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    tokens: TokensConfig = field(default_factory=TokensConfig)
    kerberos: KerberosConfig | None = None
    issuers: list[IssuerConfig] = []

    def __post_init__(self) -> None:
        urls = [issuer.url for issuer in self.issuers]
        if twice := [url for url in urls if urls.count(url) > 1]:
            raise ValueError(f"the issuer {twice[0]} is listed twice")
