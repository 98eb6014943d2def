"""A trace's text, from a file or standard input, compressed or not."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

MAX_LINE_CHARS = 2**20
MAX_EXPANSION = 250  # Only text that repeats itself word for word shrinks further.

_CHUNK_CHARS = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_HARMLESS_CHARS = 2**22


class BadTrace(Exception):
    """The cause alone. `Source.line` says where."""


class Source:
    def __init__(self, file: IO[bytes]) -> None:
        magic = file.read(len(_GZIP_MAGIC))
        self._stored = _Rewound(magic, file)
        stream = io.BufferedReader(self._stored)
        unpacked = gzip.GzipFile(fileobj=stream) if magic == _GZIP_MAGIC else stream
        self._text = io.TextIOWrapper(unpacked, encoding="utf-8-sig", errors="surrogateescape")
        self._chars = 0
        self._ahead = ""
        self.line = 0  # The one being read. 0 when a fault would be the whole file's.

    def opening(self) -> str:
        """The start of the text, from its first word on. It is not used up."""
        self._ahead = self.read()
        return self._ahead.lstrip()

    def read(self, at_least: int = 0) -> str:
        """Some more text, or nothing at the end."""
        if self._ahead:
            ahead, self._ahead = self._ahead, ""
            return ahead
        try:
            chunk = self._text.read(max(at_least, _CHUNK_CHARS))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.line = 0
            cause = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
            raise BadTrace(f"its gzip data {cause}; copy or compress it again") from None
        self._chars += len(chunk)
        if self._chars > max(_HARMLESS_CHARS, MAX_EXPANSION * self._stored.count):
            self.line = 0
            raise BadTrace(f"it expands to over {MAX_EXPANSION} times its size; if that is right, unpack it first")
        return chunk

    def lines(self) -> Iterator[str]:
        """Without their ends."""
        rest = ""
        while chunk := self.read():
            *whole, rest = (rest + chunk).split("\n")
            # A chunk is shorter than the limit, so only a line that began before it can be too long.
            if len(whole[0] if whole else rest) > MAX_LINE_CHARS:
                self.line += 1
                raise BadTrace(f"the line is longer than {MAX_LINE_CHARS:,} characters")
            for self.line, text in enumerate(whole, self.line + 1):  # noqa: B020
                yield text
        if rest:
            self.line += 1
            yield rest


@contextlib.contextmanager
def opened(path: str) -> Iterator[Source]:
    if path == "-":
        yield Source(sys.stdin.buffer)
    else:
        with open(path, "rb") as file:
            yield Source(file)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, first: bytes, rest: IO[bytes]) -> None:
        self._first, self._rest = first, rest
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._first = self._first or self._rest.read(len(buffer)), b""
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)
