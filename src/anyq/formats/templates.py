"""Text and file-name patterns as the Templates of anyq.spec."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping


def literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def from_pattern(pattern: str, symbols: Mapping[str, Callable[[int], str]]) -> str:
    """Translate a name such as `out-%4a.txt`. `symbols` gives each letter's template at a width; others stay."""
    if "\\" in pattern:  # Slurm's way to turn the symbols off.
        return literal(re.sub(r"\\(\\?)", r"\1", pattern))
    if "%" not in pattern:
        return literal(pattern)

    def replace(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        return symbols[found[2]](min(int(found[1] or 0), 10)) if found[2] in symbols else found[0]

    return re.sub(r"%%|%([0-9]{0,9})([A-Za-z])", replace, literal(pattern))


def number_field(name: str) -> Callable[[int], str]:
    return lambda width: f"{{{name}:0{width}}}" if width else f"{{{name}}}"


def anyq_symbols(name: str, is_array: bool) -> dict[str, Callable[[int], str]]:
    """The symbols of --output and --error, for formats that have none of their own."""
    job = number_field("job")
    return {
        "A": job,
        "a": number_field("task"),
        "j": (lambda width: job(width) + ".{task}") if is_array else job,
        "x": lambda _: literal(name),
        "N": lambda _: "{node}",
    }
