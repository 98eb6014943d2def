"""JDL text as records. gLite's is a ClassAd; DIRAC's also has bare strings and dotted names."""

from __future__ import annotations

import re
from bisect import bisect_left

from anyq.errors import InputError
from anyq.formats.submission import PLACEHOLDER, malformed, require_text, shown, unfilled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.submission import Submission

    Record = dict[str, "Value"]  # By name in lower case.

MAX_DEPTH = 20
MAX_ATTRIBUTES = 1000
_COMMENT = r"\#[^\n]*+|(?<!:)//[^\n]*+|/\*.*?(?:\*/|\Z)"
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_GAP = re.compile(rf"(?s)(?:\s++|{_COMMENT})*")
_NAME = re.compile(r"([A-Za-z_][\w.]{0,200})\s*+=(?!=)", re.ASCII)
_PIECE = re.compile(rf'(?s)(?P<string>{_STRING})|(?P<gap>\s++|{_COMMENT})|[^\s"#/;,()\[\]{{}}]++|.')
_DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


class Source:
    """A file, in which offsets become lines only when there is something to report."""

    def __init__(self, name: str, text: str, submission: Submission) -> None:
        self.name, self.text, self.submission = name, text, submission
        self.noted: set[str] = set()
        self._line_ends: list[int] | None = None

    def place(self, offset: int) -> str:
        if self._line_ends is None:
            self._line_ends = [found.start() for found in re.finditer("\n", self.text)]
        return f"{self.name}:{bisect_left(self._line_ends, offset) + 1}"


class Value:
    """A string or a bare expression has `text`, a list `items`, and a record `fields`."""

    __slots__ = ("fields", "is_string", "items", "name", "offset", "source", "text")

    def __init__(self, source: Source, name: str, offset: int) -> None:
        self.source, self.name, self.offset = source, name, offset
        self.text, self.is_string = "", False
        self.items: list[Value] | None = None
        self.fields: Record | None = None

    @property
    def where(self) -> str:
        return self.source.place(self.offset)

    def error(self, cause: str) -> InputError:
        return malformed(self.where, f"{self.name}: {cause}", self.text)

    def note(self, predicate: str) -> None:
        """Once for a file, however many of its nodes it is true of."""
        sentence = f"{self.name} {predicate}"
        if sentence not in self.source.noted:
            self.source.noted.add(sentence)
            self.source.submission.note(self.where, sentence)

    def string(self) -> str:
        if self.items is not None and len(self.items) == 1:
            return self.items[0].string()
        if self.items is not None or self.fields is not None:
            raise self.error("it takes one value, not a list or a record")
        return self.text

    def strings(self) -> list[str]:
        """One value stands for a list of it, and a list inside a list for its items."""
        if self.items is None:
            return [text] if (text := self.string()) else []
        return [text for item in self.items for text in item.strings()]

    def texts(self) -> list[str]:
        """All that it holds outside records, whatever its shape."""
        return [self.text] if self.items is None else [text for item in self.items for text in item.texts()]

    def number(self) -> float:
        """Generators put numbers in quotes."""
        if not re.fullmatch(r"[-+]?[0-9]{1,15}(?:\.[0-9]{0,15})?", text := self.string().strip()):
            raise self.error(f"{shown(text)} is not a number")
        return float(text) if "." in text else int(text)

    def count(self, least: int = 1) -> int:
        number = self.number()
        if number % 1 or not least <= number < 2**31:
            raise self.error(f"{shown(self.string())} is not a whole number from {least} to {2**31 - 1:,}")
        return int(number)

    def flag(self) -> bool:
        if (text := self.string().lower()) not in ("true", "false", "yes", "no", "y", "n", "1", "0"):
            raise self.error(f"{shown(text)} is neither true nor false")
        return text[0] in "ty1"


def parse(name: str, text: str, submission: Submission) -> Value:
    """The file's one record, with or without its brackets."""
    require_text(name, text)
    return _Parser(Source(name, text, submission)).file()


class _Parser:
    def __init__(self, source: Source) -> None:
        self._source, self._text, self._at = source, source.text, 0

    def file(self) -> Value:
        self._skip()
        record = Value(self._source, "the job", self._at)
        record.fields = self._fields("]" if self._takes("[") else "", 0)
        self._takes(";")
        if self._at < len(self._text):
            raise self._error("this follows the job's closing ]; several jobs go in a collection's Nodes")
        return record

    def _fields(self, closing: str, depth: int) -> Record:
        fields: Record = {}
        opened_at = max(0, self._at - 1)
        while not (self._takes(closing) if closing else self._at == len(self._text)):
            if self._takes(";"):
                continue
            if self._at == len(self._text):
                raise InputError(f"{self._source.place(opened_at)}: a [ is not closed")
            found = _NAME.match(self._text, self._at)
            if not found:
                raise self._error('this is not an attribute; write it like Name = "value";')
            self._at = found.end()
            value = self._value(found[1], ";]", depth)
            if found[1].lower() in fields:
                value.note("is given twice, which is ambiguous; the last one counts")
            fields[found[1].lower()] = value
            if len(fields) > MAX_ATTRIBUTES:
                raise value.error(f"there are more than {MAX_ATTRIBUTES:,} attributes")
            if self._text[self._at : self._at + 1] not in (";", closing, ""):
                raise value.error("a ; is missing after it")
        return fields

    def _value(self, name: str, ends: str, depth: int) -> Value:
        self._skip()
        value = Value(self._source, name, self._at)
        if depth > MAX_DEPTH:
            raise value.error(f"lists and records nest more than {MAX_DEPTH} deep")
        if self._takes("["):
            value.fields = self._fields("]", depth + 1)
        elif self._takes("{"):
            value.items = []
            while not self._takes("}"):
                value.items.append(self._value(name, ",};]", depth + 1))
                if not self._takes(",") and not self._text.startswith("}", self._at):
                    raise value.items[-1].error("a comma or the list's closing } is missing after this")
        else:
            self._scalar(value, ends)
        return value

    def _scalar(self, value: Value, ends: str) -> None:
        pieces, kinds, depth = [], [], 0
        while (found := _PIECE.match(self._text, self._at)) and not (depth <= 0 and found[0] in ends):
            piece = found[0]
            if piece == '"':
                raise value.error("a quote is not closed on its line")
            self._at = found.end()
            if found["gap"] and "\n" in piece and _NAME.match(self._text, self._at):
                raise value.error("a ; is missing after it")
            depth += _DEPTH.get(piece, 0)
            pieces.append(" " if found["gap"] else piece)
            kinds += [] if found["gap"] else [found.lastgroup]
        value.text = "".join(pieces).strip()
        if not kinds:
            raise value.error("a value is missing")
        if depth:
            raise value.error("its brackets do not pair up")
        if kinds == ["string"]:
            value.is_string, value.text = True, value.text[1:-1]
            if "\\" in value.text:
                value.text = re.sub(r"\\\n|\\(\W)", r"\1", value.text)
        elif kinds[:2] == ["string", "string"] or (
            kinds[0] == "string" and _NAME.match(value.text.split('"')[2].strip())
        ):
            raise value.error(f"a {ends[0]} is missing after it")
        elif re.search("[\u201c\u201d]", value.text) and "string" not in kinds:
            raise value.error("its quotes are not plain ones")
        if value.text[:1] in ("<", "{") and re.fullmatch(PLACEHOLDER, value.text):
            raise unfilled(value.where, value.text)

    def _takes(self, character: str) -> bool:
        if not self._text.startswith(character, self._at):
            return False
        self._at += 1
        self._skip()
        return True

    def _skip(self) -> None:
        self._at = found.end() if (found := _GAP.match(self._text, self._at)) else self._at

    def _error(self, cause: str) -> InputError:
        line = self._text[self._at : self._at + 200].partition("\n")[0]
        return malformed(self._source.place(self._at), f"{shown(line)}: {cause}", line)
