"""The blocks of `name = value` lines that qstat -f and pbsnodes print, in both flavours of PBS."""

import re

Record = dict[str, str]


def parse_records(listing: str, heading: str = "") -> dict[str, Record]:
    """By name. A block starts at the margin with `heading` and its name, and a tab continues a long line."""
    records: dict[str, Record] = {}
    record: Record | None = None
    for line in listing.replace("\n\t", "").split("\n"):
        if found := re.fullmatch(rf"{heading}(\S+)\s*", line):
            record = records.setdefault(found[1], {})
        elif record is not None and (found := re.fullmatch(r" +([\w.-]+) = (.*)", line)):
            record.setdefault(found[1], found[2].strip())
    records = {name: record for name, record in records.items() if record}
    if listing.strip() and not records:
        raise ValueError(f"no records: {listing[:100]}")
    return records


def members(record: Record, prefix: str) -> Record:
    return {name.removeprefix(f"{prefix}."): value for name, value in record.items() if name.startswith(f"{prefix}.")}


def items(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)


def is_true(text: str) -> bool:
    return text.lower() == "true"


def mib(text: str) -> int:
    """A bare number is bytes, and a word is eight."""
    found = re.fullmatch(r"(\d+)([kmgtp]?)([bw]?)", text.lower())
    if not found:
        return 0
    return int(found[1]) * (8 if found[3] == "w" else 1) << 10 * " kmgtp".index(found[2] or " ") >> 20
