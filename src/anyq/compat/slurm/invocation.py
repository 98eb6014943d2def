"""What the commands' command lines have in common."""

from __future__ import annotations

import re

from anyq.agent.switches import BadSwitch, Switches
from anyq.compat.main import Verbatim
from anyq.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = "slurm 22.05.8"  # Tools choose their options by this.
COMMON = " help usage V:version "
_MAX_TASKS_NAMED = 200_000


def read(
    switches: Switches, words: list[str], arguments: str = "", in_any_order: bool = True, failure: int = 1
) -> tuple[list[tuple[str, str]], list[str]]:
    """Exits if help or the version is all that is wanted."""
    try:
        given, rest = switches.read(words, in_any_order)
    except BadSwitch as error:
        raise Verbatim(str(error), failure) from None
    for name, _ in given:
        if name in ("help", "usage", "version"):
            print(VERSION if name == "version" else switches.usage(arguments))
            raise SystemExit(0)
    return given, rest


def listed(given: list[tuple[str, str]], *names: str) -> list[str]:
    """The entries of an option that takes a list, and may be repeated. A comma in brackets parts nothing."""
    texts = [value for name, value in given if name in names]
    return [entry for text in texts for entry in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text)]


def check_clusters(options: dict[str, str], ids: list[str]) -> None:
    """Ids are unique over all pools, so with them --clusters adds nothing."""
    if options.get("clusters", "all") != "all" and not ids:
        raise InputError("anyq supports --clusters only as `all`, or together with job ids")


def target(text: str) -> dict[str, Any] | None:
    """12, 12_3 or 12_[1-4], as the server takes it. None if it is none of those."""
    found = re.fullmatch(r"([0-9]{1,18})(?:_(?:\*|([0-9]{1,9}|\[.*\])))?", text)
    if not found or not found[2]:
        return found and {"id": int(found[1])}
    from anyq.formats.arrays import Array

    try:
        array = Array(re.sub(r"%[0-9]+\]$", "]", found[2]))
    except ValueError:
        return None
    if array.count > _MAX_TASKS_NAMED:
        raise Verbatim(f"error: {text} names more than {_MAX_TASKS_NAMED:,} tasks; name the whole array, or fewer")
    return {"id": int(found[1]), "tasks": [index for indices in array.ranges for index in indices]}


def user_name(text: str) -> str | None:
    """From a name or a number. None if this host has no such account."""
    import pwd

    try:
        return (pwd.getpwuid(int(text)) if text.isdecimal() else pwd.getpwnam(text)).pw_name
    except (KeyError, OverflowError):
        return None
