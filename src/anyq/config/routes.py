"""The tables [routes] and [[habits]]."""

from typing import Any

from msgspec import Struct


class RouteConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Habit(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


def read_routes(tables: dict[str, Any]) -> dict[str, RouteConfig]:
    return {}
