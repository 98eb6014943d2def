"""Takes in what a depot sends back for one task, trusting none of its names."""

import contextlib
import ctypes
import errno
import io
import itertools
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from anyq.agent import parcel
from anyq.agent.launcher import explain
from anyq.agent.placing import OWN_STREAMS, Ending, Placement
from anyq.agent.routes import Routes
from anyq.server.shipments import Shipment

MAX_SEPARATE_SYNCS = 50


class Fetched(NamedTuple):
    problem: str | None = None  # Why the attempt is broken.
    notes: str | None = None  # What its owner must be told about its files.
    logged: str | None = None  # As in an End.


class Arrival:
    """Nothing takes its name until the whole parcel is there and sound. End with `placement.discard`."""

    def __init__(self, shipment: Shipment, ending: Ending) -> None:
        self.shipment = shipment
        self.placement = Placement(shipment.author, ending)
        self._appended: dict[str, str] = {}  # By stream, where its new part is.
        self._logged: list[str] = []
        self._problem: str | None = None

    def receive(self, source: IO[bytes], on_progress: Callable[[], None]) -> None:
        """Read one parcel. This raises only if the stream is at fault."""
        incoming = parcel.Incoming(source)
        reader = io.BufferedReader(incoming, 2**16)
        try:
            try:
                for header in parcel.headers(reader):
                    on_progress()
                    path = self._path_for(header)
                    if header.size != parcel.FOLDER:
                        parcel.extract(reader, header, path)
            finally:
                incoming.finish()
        except (ConnectionError, parcel.Damaged):
            raise
        except (OSError, ValueError) as error:
            self._problem = explain(error)
            self.placement.discard()  # It may have filled the disk that the next one needs.

    def put_in_place(self) -> Fetched:
        if self._problem:
            return Fetched(self._problem)
        try:
            for stream, path in self._appended.items():
                self._append(stream, path)
                self.placement.written.append(self.shipment.streams[stream])
            self.placement.commit()
        except OSError as error:
            return Fetched(explain(error), self.placement.notes())
        return Fetched(None, self.placement.notes(), " ".join(self._logged) or None)

    def _path_for(self, header: parcel.Header) -> str | None:
        """The other side names only what the job asked for, or new files in its folder: it never chooses a place."""
        if header.name in self.shipment.streams and header.size != parcel.FOLDER and not header.extras:
            target = self.shipment.streams[header.name]
            is_log = "{logs}" in self.shipment.command[header.name]
            if is_log and header.size and header.name not in self._logged:
                self._logged.append(header.name)
            if is_log and not header.size and not os.path.exists(target):
                os.makedirs(os.path.dirname(target), 0o700, exist_ok=True)  # It tells no output from missing output.
                return None
            if not self.shipment.command.get("append") or not _can_append_to(target):
                return self.placement.prepare_stream(target)
            if path := self.placement.temporary_beside(target):
                self._appended[header.name] = path
            return path
        output = header._replace(name=os.path.normpath(header.name.removeprefix("outputs/")))
        routes = self.shipment.routes
        if routes is None or not header.name.startswith("outputs/") or not _may_write(output, routes):
            raise ValueError(f"it sent back {header.name!r}, which would land outside its outputs")
        digest = header.extras.get("original")
        is_original = None if digest is None else partial(self._is_original, routes, output.name, digest)
        return self.placement.prepare(routes, output, is_original)

    def _is_original(self, routes: Routes, name: str, digest: str, path: str) -> bool:
        """Another file may happen to have the content that the input had."""
        origins = [*routes.origins(name), *(origin for landing, origin in self.shipment.inputs if landing == name)]
        return os.path.realpath(path) in map(os.path.realpath, origins) and _has_digest(digest, path)

    def _append(self, stream: str, path: str) -> None:
        note = self.shipment.notes + stream  # After a crash the same output is fetched again, and must not go in twice.
        with open(path, "rb") as new, open(self.shipment.streams[stream], "a+b") as old:
            if not (os.path.islink(note) and _continues_with(old, int(os.readlink(note)), new)):
                os.makedirs(os.path.dirname(note), exist_ok=True)
                Path(note).unlink(missing_ok=True)
                os.symlink(str(old.seek(0, os.SEEK_END)), note)
                new.seek(0)
                shutil.copyfileobj(new, old)


def _can_append_to(path: str) -> bool:
    return not path.startswith(OWN_STREAMS) and (os.path.isfile(path) or not os.path.exists(path))


def _may_write(header: parcel.Header, routes: Routes) -> bool:
    """Not through a link that leads out of an output, or out of the job's folder and its inputs."""
    output = header.extras.get("output") or routes.output_of(header.name)
    target = routes.target(header.name, header.size == parcel.FOLDER, output)
    if output is None or target is None:
        return False
    if routes.outputs is not None:
        roots = [] if header.name == output else [routes.target(output, is_folder=True, output=output) or ""]
        folder = os.path.dirname(target)
    else:
        roots = [routes.home, *(path for _, path in routes.inputs)] if "/" in header.name else []
        folder = os.path.dirname(os.path.join(routes.home, header.name))
    return not roots or any(_is_within(folder, root) for root in roots)


def _has_digest(digest: str, path: str) -> bool:
    with contextlib.suppress(OSError):
        return parcel.digest_of(path, 0, os.path.getsize(path)) == digest
    return False


def _continues_with(file: IO[bytes], offset: int, content: IO[bytes]) -> bool:
    file.seek(offset)
    return all(file.read(len(chunk)) == chunk for chunk in iter(lambda: content.read(parcel.CHUNK), b""))


def _is_within(folder: str, root: str) -> bool:
    return (os.path.realpath(folder) + "/").startswith(os.path.realpath(root).rstrip("/") + "/")


def make_durable(paths: list[str]) -> None:
    """Before the other copy is removed. For many files, one sync of their file system is the quicker."""
    folders = {os.path.dirname(path) for path in paths}
    is_few = len(paths) <= MAX_SEPARATE_SYNCS
    if is_few:
        due = [*itertools.filterfalse(os.path.islink, paths), *folders]  # A link is stored with its folder.
    else:
        due = list({os.stat(folder).st_dev: folder for folder in folders}.values())
    for path in due:
        with contextlib.suppress(PermissionError, FileNotFoundError):  # Its mode, or its owner, may be in the way.
            descriptor = os.open(path, os.O_RDONLY)
            try:
                if is_few:
                    _sync(descriptor)
                elif ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
            finally:
                os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems cannot sync a folder.
            raise
