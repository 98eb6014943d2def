"""Sizes and durations as people type and read them on the command line and in anyq.toml."""

import re

from anyq.errors import InputError

_MIB_PER_UNIT = {"k": 1 / 1024, "m": 1, "": 1, "g": 1024, "t": 1024**2}
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(\d{1,15}(?:\.\d{0,15})?)"


def parse_mib(text: str) -> int:
    """Read 512, 512M, 1.5G or 2GiB. Every unit is binary, and a bare number is MiB."""
    found = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(?:i?b)?)?", text.strip().lower(), re.ASCII)
    if not found:
        raise InputError(f"{text!r} is not a size; write it like 512M, 4G or 1.5T")
    return -int(-float(found[1]) * _MIB_PER_UNIT[found[2] or ""] // 1)


def parse_seconds(text: str) -> int:
    """Read 90s, 1h30m, 2d, H:MM:SS or D-HH[:MM[:SS]]. Forms that batch systems disagree on are refused."""
    plain = text.strip().lower()
    clock = re.fullmatch(r"(\d{1,6})-(\d{1,6})(?::(\d\d?))?(?::(\d\d?))?|()(\d{1,6}):(\d\d?):(\d\d?)", plain, re.ASCII)
    if clock:
        fields = clock.groups()[:4] if clock[1] else clock.groups()[4:]
        return sum(int(field or 0) * unit for field, unit in zip(fields, _SECONDS_PER_UNIT.values(), strict=True))
    term = _NUMBER + r"\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
    if re.fullmatch(f"(?:{term})+", plain, re.ASCII):
        return -int(-sum(float(n) * _SECONDS_PER_UNIT[unit[0]] for n, unit in re.findall(term, plain)) // 1)
    if re.fullmatch(r"\d+(:\d+)?", plain):
        raise InputError(f"the time {text!r} is ambiguous: give a unit (30s, 30m, 2h) or write H:MM:SS")
    raise InputError(f"{text!r} is not a time; write it like 90s, 30m, 1h30m, 2d or H:MM:SS")


def show_mib(mib: float) -> str:
    for unit, size in (("TiB", 1024**2), ("GiB", 1024)):
        if mib >= size:
            return f"{mib / size:.4g} {unit}"
    return f"{mib:.0f} MiB"


def show_seconds(seconds: float) -> str:
    """The two largest units, as in "2h 5m"."""
    left = round(seconds)
    terms = []
    for unit, size in _SECONDS_PER_UNIT.items():
        count, left = divmod(left, size)
        if count:
            terms.append(f"{count}{unit}")
    return " ".join(terms[:2]) or "0s"


def show_amount(resource: str, count: int) -> str:
    if resource.endswith("_mib"):
        return f"{show_mib(count)} of {resource.removesuffix('_mib')}"
    noun = {"cpus": "core", "gpus": "GPU", "tasks": "task"}.get(resource)
    return counted(count, noun) if noun else f"{count} {resource}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
