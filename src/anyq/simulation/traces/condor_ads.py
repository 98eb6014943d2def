"""The ads that condor_history prints, as plain values by lower-case name. Nothing is evaluated."""

import re
from collections.abc import Collection, Iterator

from anyq.simulation.traces.json_stream import JsonStream
from anyq.simulation.traces.source import BadTrace, Source

Ad = dict[str, object]  # An expression is there as None.

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_BANNERS = ("***", "--")  # After each ad in a history file, and above the answer of another schedd.


def long_ads(source: Source, wanted: Collection[str]) -> Iterator[Ad]:
    """Read `-long`. While the caller has an ad, `Source.line` is that ad's first."""
    ad: Ad = {}
    first_line = 0
    for line in source.lines():
        attribute, equals, text = line.partition("=")
        key = attribute.strip().lower()
        if equals and not key.startswith(_BANNERS):
            first_line = first_line or source.line
            if key == "qdate" and key in ad:
                raise BadTrace("a job has a second QDate: there must be a blank line between jobs")
            if key in wanted:
                ad[key] = _literal(text.strip())
        elif key and not key.startswith(_BANNERS):
            raise BadTrace(f"{line!r:.60} is not of the form Name = value")
        elif first_line:
            last_line, source.line = source.line, first_line
            yield ad
            ad, first_line, source.line = {}, 0, last_line
    if first_line:
        source.line = first_line
        yield ad


def json_ads(source: Source, wanted: Collection[str]) -> Iterator[Ad]:
    """Read `-json` or `-jsonl`."""
    stream = JsonStream(source)
    while character := stream.next_character():
        for ad in stream.elements() if character == "[" else [stream.value()]:
            if not isinstance(ad, dict):
                raise BadTrace(f"{ad!r:.60} is not a job's ad")
            yield {key: _json_literal(value) for attribute, value in ad.items() if (key := attribute.lower()) in wanted}


def _json_literal(value: object) -> object:
    if isinstance(value, str) and value.startswith("/Expr(") and value.endswith(")/"):
        return _literal(value[len("/Expr(") : -len(")/")])
    return value


def _literal(text: str) -> object:
    if _NUMBER.fullmatch(text):
        return float(text)
    if found := _STRING.fullmatch(text):
        return found[1].replace('\\"', '"')
    return {"true": True, "false": False}.get(text.lower())
