"""The [signin] table."""

from msgspec import Struct


class SignInConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    pass
