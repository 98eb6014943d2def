"""The forms of output that LSF's commands share."""

import json
import re

Row = dict[str, str]


def parse_rows(listing: str) -> list[Row]:
    """Read `-o FIELDS -json`, with the fields' names in lower case."""
    document = json.loads(listing[max(0, listing.find("{")) :], strict=False)
    return [{name.lower(): str(value).strip() for name, value in row.items()} for row in document["RECORDS"]]


def count(text: str) -> int:
    """A dash stands for nothing."""
    return int(float(text)) if re.fullmatch(r"\d+(\.\d*)?", text) else 0


def mib(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d*)?) ?([KMGTP]?)B?", text)
    return int(float(found[1]) * 1024.0 ** ("KMGTP".index(found[2] or "M") - 1)) if found else 0
