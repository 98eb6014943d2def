"""JSON read one value at a time, so that a large export is never all in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from anyq.simulation.traces.source import BadTrace, Source

MAX_RECORD_CHARS = 2**26  # sacct puts all the steps of a job in its record.

_SPACE = re.compile(r"\s*")


class JsonStream:
    """Keeps `Source.line` at the start of the last value."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._decoder = json.JSONDecoder(strict=False)
        self._text, self._position, self._line = "", 0, 1

    def next_character(self) -> str:
        """It is not used up. There is none at the end."""
        while True:
            if space := _SPACE.match(self._text, self._position):
                self._advance(space.end())
            self._source.line = self._line
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position >= MAX_RECORD_CHARS:
                    cause = f"the record is not JSON, or is longer than {MAX_RECORD_CHARS:,} characters"
                    raise BadTrace(cause) from None
                if not self._read_more():
                    self._source.line += self._text.count("\n", self._position, error.pos)
                    raise BadTrace(f"the JSON is damaged or cut short ({error.msg})") from None
            except (RecursionError, ValueError):
                raise BadTrace("the record is nested too deeply, or has a number of thousands of digits") from None
            else:
                self._advance(end)
                return value

    def elements(self) -> Iterator[Any]:
        """Of the array that comes next."""
        for _ in self._items("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[Any]:
        """Of the object that comes next. The caller reads each one's value."""
        for _ in self._items("{", "}"):
            key = self.value()
            self._expect(":")
            yield key

    def _items(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.next_character() != closing:
            yield
            while self.next_character() == ",":
                self._expect(",")
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.next_character() != character:
            raise BadTrace(f"the JSON is damaged or cut short (Expecting {character!r})")
        self._position += 1

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """It doubles what is unread, so that a long record is not decoded many times."""
        unread = self._text[self._position :]
        more = self._source.read(at_least=len(unread))
        if more:
            self._text, self._position = unread + more, 0
        return bool(more)
