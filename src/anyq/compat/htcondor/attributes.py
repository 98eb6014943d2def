"""condor_q's output for programs: -af, -format, -long and -json. An ad's values are ClassAd expressions, as text."""

from __future__ import annotations

import json
import re

from anyq.compat.main import Verbatim
from anyq.printable import masked

TYPE_CHECKING = False
if TYPE_CHECKING:
    Ad = dict[str, str]

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CONVERSION = r"%%|%([-+ 0#]*[0-9]{0,3}(?:\.[0-9]{1,3})?)l*([difgsvV])"


def require_names(names: list[str]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise Verbatim(f"Error: anyq's condor_q prints attributes, and not expressions such as {name}")
    return names


def _unescaped(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        return chr(int(found[1], 8)) if found[1] else _ESCAPES.get(found[2], found[2])

    return re.sub(r"\\(?:([0-3][0-7]{2})|(.))", character, text)


def _value(text: str) -> object:
    """An expression that is not a constant stays text, in a list."""
    if re.fullmatch(r'"(?:[^"\\]|\\.)*+"', text):
        return _unescaped(text[1:-1])
    if re.fullmatch(r"-?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?|true|false", text.lower()):
        return json.loads(text.lower())
    return [text]


def plain(text: str) -> str:
    return value if isinstance(value := _value(text), str) else text


def _shown(text: str, as_expression: bool) -> str:
    """An expression may have been written over several lines."""
    if not as_expression:
        return masked(plain(text))
    return text if text.isprintable() else masked(re.sub(r"[\t\n\r]", " ", text))


def _picked(ad: Ad, names: list[str]) -> list[str]:
    lowered = {name.lower(): text for name, text in ad.items()}
    return [lowered.get(name.lower(), "undefined") for name in names]


def autoformat(ads: list[Ad], names: list[str], options: str) -> str:
    if unknown := set(options) - set("jlhVr,tng"):
        raise Verbatim(f"Error: anyq's condor_q does not take -af:{min(unknown)}")
    rows = []
    for ad in ads:
        cells = [_shown(text, as_expression="V" in options or "r" in options) for text in _picked(ad, names)]
        cells = [f"{name} = {cell}" for name, cell in zip(names, cells, strict=True)] if "l" in options else cells
        job = ("ID = " if "l" in options else "") + f"{ad['ClusterId']}.{ad['ProcId']}"
        rows.append([job] * ("j" in options) + cells)
    if "h" in options and rows:
        rows.insert(0, [" ID"] * ("j" in options) + names)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows = [list(map(str.ljust, row, widths)) for row in rows]
    between = "," * ("," in options) + ("\n" if "n" in options else "\t" if "t" in options else " ")
    return "".join("\n" * ("g" in options) + between.join(row) + "\n" for row in rows)


def formatted(ads: list[Ad], formats: list[tuple[str, str]]) -> str:
    """An attribute that a job lacks prints nothing, not even the format's own text."""
    pieces = []
    for ad in ads:
        for (pattern, _), text in zip(formats, _picked(ad, [name for _, name in formats]), strict=True):
            if text != "undefined":
                pieces.append(re.sub(_CONVERSION, lambda found, t=text: _converted(found, t), _unescaped(pattern)))  # type: ignore[misc]
    return "".join(pieces)


def _converted(found: re.Match[str], text: str) -> str:
    if found[0] == "%%":
        return "%"
    value = _value(text)
    if found[2] in "difg":
        return f"%{found[1]}{found[2]}" % value if isinstance(value, int | float) else ""
    return f"%{found[1]}s" % _shown(text, as_expression=found[2] == "V")


def _sorted(ad: Ad, wanted: list[str]) -> list[tuple[str, str]]:
    lowered = {name.lower() for name in wanted}
    kept = [pair for pair in ad.items() if not wanted or pair[0].lower() in lowered]
    return sorted(kept, key=lambda pair: pair[0].lower())


def long(ads: list[Ad], wanted: list[str]) -> str:
    lines = []
    for ad in ads:
        lines += [_shown(f"{name} = {text}", as_expression=True) + "\n" for name, text in _sorted(ad, wanted)]
        lines.append("\n")
    return "".join(lines)


def as_json(ads: list[Ad], wanted: list[str]) -> str:
    def stated(text: str) -> object:
        return f"/Expr({text})/" if isinstance(value := _value(text), list) else value

    objects = [json.dumps({name: stated(text) for name, text in _sorted(ad, wanted)}, indent=2) for ad in ads]
    return "[\n" + "\n,\n".join(objects) + "\n]\n" if objects else ""
