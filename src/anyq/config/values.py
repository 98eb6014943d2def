"""The kinds of value in anyq.toml, and errors that name their keys."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from anyq.errors import InputError
from anyq.limits import MAX_AMOUNT
from anyq.units import parse_mib, parse_seconds

Count = Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]
Positive = Annotated[int, Meta(ge=1, le=MAX_AMOUNT)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
Table = TypeVar("Table")


class Mib(int):
    """Written as a number of MiB, or like "16G"."""


class Seconds(float):
    """Written as a number of seconds, or like "2h"."""


class Delay(float):
    """As Seconds, but it may be 0."""


def convert(table: dict[str, Any], kind: type[Table], prefix: str) -> Table:
    try:
        return msgspec.convert(table, kind, dec_hook=_quantity)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
        key = prefix + "".join(re.findall(r"`\$([^`]*)`", place)).replace("[...]", "")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem):
            known = ", ".join(keys_of(kind, key.removeprefix(prefix)))
            key, problem = f"{key}.{unknown[1]}", f"unknown key; the keys here are {known}"
        elif key in ("server.listen", "server.https.listen") or key.endswith(".server_address"):
            problem = 'expected an address, as in "10.1.2.3", "0.0.0.0:7400" or "[::1]:7400"'
        elif problem.startswith("Invalid enum value"):
            words = ", ".join(keys_of(kind, key.removeprefix(prefix)))
            problem = f"{problem.removeprefix('Invalid enum value ')} is not one of {words}"
        elif problem.startswith("Expected `object"):
            problem = "expected a table, written like { key = value } or under a [heading] of its own"
        elif "matching regex" in problem:
            problem = "a name has only letters, digits and '_', and starts with a letter"
        raise InputError(f"{key.lstrip('.')}: {problem[0].lower()}{problem[1:].replace('`', '')}") from error


def keys_of(kind: type, path: str = "") -> list[str]:
    """The keys of the table at `path`, or the words that may stand there."""
    found: Any = msgspec.inspect.type_info(kind)
    for name in [*re.findall(r"[A-Za-z_]+", path), None]:
        while not hasattr(found, "fields") and not hasattr(found, "values"):
            members = [
                each for each in getattr(found, "types", ()) if hasattr(each, "fields") or hasattr(each, "values")
            ]
            found = members[0] if members else getattr(found, "value_type", None) or found.item_type
        if name is not None:
            found = next(each.type for each in found.fields if each.name == name)
    return [each.name for each in found.fields] if hasattr(found, "fields") else [f'"{each}"' for each in found.values]


def _quantity(kind: type, value: Any) -> Any:
    try:
        amount = (parse_mib if kind is Mib else parse_seconds)(value) if isinstance(value, str) else value
    except InputError as error:
        raise ValueError(str(error)) from error

    def is_in_range(number: float) -> bool:
        return 0 < number <= MAX_AMOUNT or (number == 0 and kind is Delay)

    if isinstance(amount, bool) or not isinstance(amount, int | float) or not is_in_range(amount):
        example = '"16G"' if kind is Mib else '"30s"'
        raise ValueError(f"expected {'0 or ' * (kind is Delay)}a positive number, or text like {example}")
    return kind(amount)
