"""Files as a stream, in flat memory.

A parcel is a run of entries, each a JSON line `[name, mode, size]` and that many bytes; a folder's size is -1. On the
wire it travels in frames, followed by its digest. `tarfile` would take several times as long over many small files.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Any, Callable

CHUNK = 2**20
FOLDER = -1
MAX_HEADER_BYTES = 2**16

Entry = tuple[str, str, os.stat_result]  # Name, path and status.


class Damaged(OSError):
    """What arrived is not what was sent."""


class SenderFailed(OSError):
    """The other side could not read a file. The stream itself is still in step."""


def entries(name: str, path: str) -> Iterator[Entry]:
    """A file, or a folder and all in it. Links are followed, and devices, pipes and broken links left out."""
    todo: list[tuple[str, str, tuple[tuple[int, int], ...]]] = [(name, path, ())]
    while todo:
        name, path, above = todo.pop()
        try:
            status = os.stat(path)
        except FileNotFoundError:
            if above:
                continue
            raise
        if stat.S_ISREG(status.st_mode):
            yield name, path, status
        elif stat.S_ISDIR(status.st_mode) and (identity := (status.st_dev, status.st_ino)) not in above:
            yield name, path, status
            inside = (*above, identity)
            todo += [(f"{name}/{each}", f"{path}/{each}", inside) for each in sorted(os.listdir(path), reverse=True)]


def header(name: str, status: os.stat_result) -> bytes:
    size = FOLDER if stat.S_ISDIR(status.st_mode) else status.st_size
    return b"[%s,%d,%d]\n" % (json.dumps(name).encode(), status.st_mode & 0o777, size)


def pack(found: Iterable[Entry], write: Callable[[bytes], object]) -> None:
    for name, path, status in found:
        write(header(name, status))
        left = status.st_size if stat.S_ISREG(status.st_mode) else 0
        if left:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                while left and (data := os.read(descriptor, min(left, CHUNK))):
                    write(data)
                    left -= len(data)
            finally:
                os.close(descriptor)
            if left:
                raise OSError(f"{path} shrank while it was being read")


def unpack(source: IO[bytes], path_for: Callable[[str, int], str | None]) -> None:
    """`path_for(name, size)` says where each entry goes, or that it goes nowhere."""
    while line := source.readline(MAX_HEADER_BYTES):
        try:
            name, mode, left = json.loads(line)
            mode, left = int(mode) & 0o777, int(left)
        except (ValueError, TypeError) as error:
            raise Damaged("a file's header is malformed") from error
        path = path_for(str(name), left)
        if left == FOLDER:
            if path is not None:
                os.makedirs(path, mode | 0o700, exist_ok=True)
            continue
        descriptor = os.open(path or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        try:
            while left > CHUNK and path and source.seekable():  # From the cache, the kernel can copy it by itself.
                copied = os.sendfile(descriptor, source.fileno(), source.tell(), left - CHUNK)
                if not copied:
                    raise Damaged(f"{name} is cut short")
                source.seek(copied, os.SEEK_CUR)
                left -= copied
            while left > 0:
                data = source.read(min(left, CHUNK))
                if not data:
                    raise Damaged(f"{name} is cut short")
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
