"""Files as a stream, in flat memory.

A parcel is a run of entries, each a JSON line `[name, mode, size]` and that many bytes; a folder's size is -1. On the
wire it travels in frames, followed by its digest. `tarfile` would take several times as long over many small files.

A line may have a fourth item, an object with any of these:

    link      the entry is a symbolic link with this text
    original  it is a changed input, which had this digest
    output    the output that it belongs to, if that is not the innermost
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Callable, NamedTuple

from anyq.agent.routes import link_destination

CHUNK = 2**20
FOLDER = -1
MAX_HEADER_BYTES = 2**16
PARTIAL = ".anyq-partial-"  # Begins the name of a file that is still being written, and never travels.


class Entry(NamedTuple):
    name: str
    path: str
    status: os.stat_result
    extras: Mapping[str, str] = {}


class Header(NamedTuple):
    name: str
    mode: int
    size: int
    extras: Mapping[str, str]


class Damaged(OSError):
    """What arrived is not what was sent."""


class SenderFailed(OSError):
    """The other side could not read a file. The stream itself is still in step."""


def entries(name: str, path: str, link_text: Callable[[str, str], str | None] | None = None) -> Iterator[Entry]:
    """A file, or a folder and all in it, without devices and pipes.

    `link_text(name, path)` gives the text with which a link travels. If it gives None, the link is followed.
    """
    todo: list[tuple[str, str, tuple[tuple[int, int], ...]]] = [(name, path, ())]
    while todo:
        name, path, above = todo.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                if link_text and (text := link_text(name, path)):
                    yield Entry(name, path, status, {"link": text})
                    continue
                status = os.stat(path)
        except FileNotFoundError:
            if above:
                continue
            raise
        if stat.S_ISREG(status.st_mode):
            yield Entry(name, path, status)
        elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
            yield Entry(name, path, status)
            inside = (*above, identity)
            children = sorted(os.listdir(path), reverse=True)
            todo += [
                (f"{name}/{child}", f"{path}/{child}", inside) for child in children if not child.startswith(PARTIAL)
            ]


def input_entries(root: str) -> Iterator[Entry]:
    """Their names follow that of the input. A link that leads out of it is followed, as a node may not see there."""

    def link_text(name: str, path: str) -> str | None:
        if not name:
            return None
        text = os.readlink(path)
        return text if not os.path.exists(path) or leads_within(root, name[1:], text) else None

    return entries("", root, link_text)


def leads_within(root: str, name: str, text: str) -> bool:
    """Whether the link `name` in the folder `root` leads to the same file in a copy of that folder."""
    destination = link_destination(name, text)
    if destination is None:
        return False
    reached = os.path.join(root, os.path.dirname(name), text)
    return os.path.realpath(reached) == os.path.realpath(os.path.join(root, destination))


def header_of(entry: Entry) -> Header:
    mode = entry.status.st_mode
    size = entry.status.st_size if stat.S_ISREG(mode) else FOLDER if stat.S_ISDIR(mode) else 0
    return Header(entry.name, mode & 0o777, size, entry.extras)


def packed_size(entry: Entry) -> int:
    header = header_of(entry)
    return len(_line(header)) + max(0, header.size)


def _line(header: Header) -> bytes:
    extras = b"," + json.dumps(header.extras).encode() if header.extras else b""
    return b"[%s,%d,%d%s]\n" % (json.dumps(header.name).encode(), header.mode, header.size, extras)


def pack(found: Iterable[Entry], write: Callable[[bytes], object]) -> None:
    for entry in found:
        header = header_of(entry)
        if header.size <= 0:
            write(_line(header))
            continue
        with open(entry.path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size  # Another task's output may have replaced it since it was listed.
            write(_line(header._replace(size=size)))
            _read(file, size, write)


def _read(file: IO[bytes], left: int, write: Callable[[bytes], object]) -> None:
    while left:
        data = file.read(min(left, CHUNK))
        if not data:
            raise OSError(f"{file.name} shrank while it was being read")
        write(data)
        left -= len(data)


def digest_of(path: str, offset: int, size: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        _read(file, size, digest.update)
    return digest.hexdigest()


def headers(source: IO[bytes]) -> Iterator[Header]:
    """Call `extract` for each that is not a folder's, before taking the next."""
    while line := source.readline(MAX_HEADER_BYTES):
        try:
            name, mode, size, *more = json.loads(line)
            extras = {key: str(text) for key, text in dict(*more).items()}
            header = Header(str(name), int(mode) & 0o777, int(size), extras)
        except (ValueError, TypeError) as error:
            raise Damaged("a file's header is malformed") from error
        yield header


def extract(source: IO[bytes], header: Header, path: str | None) -> None:
    """Make a new file or link at `path`. With None, pass over its bytes."""
    if path and "link" in header.extras:
        os.symlink(header.extras["link"], path)
        return
    left = header.size
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL if path else os.O_WRONLY
    descriptor = os.open(path or os.devnull, flags, header.mode)
    try:
        while left > CHUNK and path and source.seekable():  # From the cache, the kernel can copy it by itself.
            copied = os.sendfile(descriptor, source.fileno(), source.tell(), left - CHUNK)
            if not copied:
                raise Damaged(f"{header.name} is cut short")
            source.seek(copied, os.SEEK_CUR)
            left -= copied
        while left > 0:
            data = source.read(min(left, CHUNK))
            if not data:
                raise Damaged(f"{header.name} is cut short")
            left -= len(data)
            while data:
                data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def send(sink: IO[bytes], found: Iterable[Entry]) -> str:
    """Return the digest. If a file cannot be read, both sides get SenderFailed."""
    digest, waiting = hashlib.sha256(), bytearray()

    def frame(data: bytes | bytearray) -> None:
        digest.update(data)
        try:
            sink.write(len(data).to_bytes(4, "big"))
            sink.write(data)
        except OSError as error:
            raise ConnectionError(str(error)) from error

    def write(data: bytes) -> None:
        if waiting and len(waiting) + len(data) > CHUNK // 4:
            frame(waiting)
            waiting.clear()
        if len(data) > CHUNK // 4:
            frame(data)
        else:
            waiting.extend(data)

    problem = None
    try:
        pack(found, write)
    except ConnectionError:
        raise
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if waiting:
        frame(waiting)
    sink.write(bytes(4) + json.dumps([digest.hexdigest(), problem]).encode() + b"\n")
    if problem:
        raise SenderFailed(problem)
    return digest.hexdigest()


class Incoming(io.RawIOBase):
    """The bytes that `send` sent. Call `finish` afterwards, even after an error, to keep the stream in step."""

    def __init__(self, source: IO[bytes]) -> None:
        self.source, self.digest, self.left, self.has_ended = source, hashlib.sha256(), 0, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def take(self, at_most: int = CHUNK) -> bytes:
        if not self.left and not self.has_ended:
            self.left = int.from_bytes(self._exactly(4), "big")
            self.has_ended = not self.left
        data = self._exactly(min(self.left, at_most))
        self.left -= len(data)
        self.digest.update(data)
        return data

    def finish(self) -> str:
        """Return the digest, if all is well."""
        while self.take():
            pass
        try:
            digest, problem = json.loads(self.source.readline(MAX_HEADER_BYTES))
        except (ValueError, TypeError) as error:
            raise ConnectionError("the stream broke off") from error
        if problem:
            raise SenderFailed(problem)
        if digest != self.digest.hexdigest():
            raise Damaged("the checksum is wrong")
        return str(digest)

    def _exactly(self, count: int) -> bytes:
        try:
            data = self.source.read(count)
        except OSError as error:
            raise ConnectionError(str(error)) from error
        if len(data) < count:
            raise ConnectionError("the stream broke off")
        return data
