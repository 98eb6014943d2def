"""The [upkeep] table."""

from msgspec import Struct


class UpkeepConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    pass
