"""Ads as HTCondor's clients print them with `-json`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from anyq.adtext import quote

JsonAd = dict[str, Any]

_BETWEEN_ADS = re.compile(r"[\s,\[\]]*")


def parse_ads(listing: str) -> Iterator[JsonAd]:
    """One at a time, so that a large pool is never all in memory. For no ads the clients print nothing."""
    if listing.strip() and not listing.rstrip().endswith("]"):
        raise ValueError(f"not a whole list: {listing[-100:]}")
    decoder = json.JSONDecoder(strict=False)
    position = 0
    while (gap := _BETWEEN_ADS.match(listing, position)) and gap.end() < len(listing):
        ad, position = decoder.raw_decode(listing, gap.end())
        if not isinstance(ad, dict):
            raise ValueError(f"not an ad: {ad}")
        yield ad


def lowered(ad: JsonAd) -> JsonAd:
    """For looking attributes up, since their names have no case."""
    return {name.lower(): value for name, value in ad.items()}


def expression(value: object) -> str:
    """A JSON value as ClassAd text."""
    match value:
        case None:
            return "undefined"
        case str() if value.startswith("/Expr(") and value.endswith(")/"):
            return value[len("/Expr(") : -len(")/")]
        case str():
            return quote(value)
        case list():
            return "{" + ", ".join(map(expression, value)) + "}"
        case dict():
            return "[" + "; ".join(f"{name} = {expression(inner)}" for name, inner in sorted(value.items())) + "]"
    return json.dumps(value)
