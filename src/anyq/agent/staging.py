"""Runs a task in a scratch folder: inputs are put in, and outputs appear at home only when whole."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
import tempfile
from functools import partial
from typing import Callable, NamedTuple

from anyq.agent import parcel
from anyq.agent.outputs import Outputs
from anyq.agent.placing import Author, Ending, Placement, has_same_content, stamp
from anyq.agent.recipe import Json
from anyq.agent.routes import Routes
from anyq.agent.trees import remove_tree

NEARLY_NO_BYTES = 2**16
RESERVED_BYTES = 2**14


class Result(NamedTuple):
    problem: str | None = None  # Why the attempt is broken.
    notes: str | None = None  # What its owner must be told about its files.


class Scratch:
    """On a node that sees the task's home folder."""

    def __init__(self, routes: Routes, folder: str, author: Author) -> None:
        self.routes = routes
        self.folder = folder
        self.author = author
        self._given: dict[str, os.stat_result] = {}  # The inputs by name, as the task found them.
        self._origins: dict[str, tuple[str, str]] = {}  # The path of each at home, and its stamp there.
        self._made_at_ns = os.stat(folder).st_mtime_ns

    def fill(self, executable: str | None) -> str | None:
        """Put the inputs in, and return the path of the executable's copy."""
        self._bring_in()
        if executable is None:
            return None
        name = os.path.basename(executable)
        self._add_program(name, partial(shutil.copy2, executable))
        return os.path.join(self.folder, name)

    def copy_of(self, path: str) -> str | None:
        """Where the file at this absolute path has landed, if it is among the inputs."""
        for name, origin in self.routes.inputs:
            copy = os.path.join(self.folder, name)
            as_given = os.path.normpath(origin.removeprefix(f"{self.routes.home}/"))
            is_named = path == os.path.normpath(origin) or path.endswith(os.path.join("/", as_given))
            if path.startswith("/") and is_named and os.path.isfile(copy):
                return copy
        return None

    def finish(self, outcome: str, exit_code: int | None) -> Result:
        """Send the outputs home, and remove the folder unless it has work that would be lost."""
        if outcome not in ("exited", "timed out"):
            self._release()
            return Result()
        ending = Ending.of(outcome, exit_code)
        full_disk = self._full_disk()
        try:
            outputs = Outputs(self.routes, self.folder, self._is_as_given)
            is_incomplete = ending is Ending.SUCCEEDED and bool(outputs.missing)
            notes = self._send_home(outputs.found, Ending.FAILED if is_incomplete else ending)
        except OSError as error:
            cause = f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error)
            return Result(f"cannot copy its output back ({cause}); it is kept in {self._keep()}", full_disk)
        notes = "\n".join(filter(None, (full_disk, notes))) or None
        if is_incomplete:
            return Result(
                f"it did not write {', '.join(outputs.missing)}; what it did write is in {self._keep()}", notes
            )
        self._release()
        return Result(None, notes)

    def remove(self) -> None:
        remove_tree(self.folder)

    def _release(self) -> None:
        self.remove()

    def _keep(self) -> str:
        """Beside the job's logs if it can be, since a batch system empties its temporary folders."""
        kept = os.path.join(self.author.logs, os.path.basename(self.folder))
        try:
            os.makedirs(self.author.logs, 0o700, exist_ok=True)
            try:
                os.rename(self.folder, kept)
            except OSError:
                shutil.copytree(self.folder, kept, symlinks=True)
        except OSError:
            remove_tree(kept)
            return self.folder
        self.remove()
        return kept

    def _full_disk(self) -> str | None:
        with contextlib.suppress(OSError):
            disk = os.statvfs(self.folder)
            has_no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < NEARLY_NO_BYTES
            if has_no_bytes or (disk.f_files and not disk.f_favail):
                return f"the disk of its scratch folder {self.folder} on {os.uname().nodename} was full"
        return None

    def _bring_in(self) -> None:
        for landing, root in self.routes.inputs:
            for entry in parcel.input_entries(root):
                name = os.path.normpath(landing + entry.name)
                self._origins.setdefault(name, (entry.path, stamp(entry.status)))
                self._add(name, parcel.header_of(entry), partial(_copy, entry))

    def _add(self, name: str, header: parcel.Header, write: Callable[[str], object]) -> None:
        path = os.path.join(self.folder, name)
        if not header.name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if header.size == parcel.FOLDER and (os.path.isdir(path) or not os.path.lexists(path)):
            os.makedirs(path, header.mode | 0o700, exist_ok=True)
            self._given[name] = os.lstat(path)
        elif not os.path.lexists(path):
            write(path)
            self._note_given(name)
        elif header.size == parcel.FOLDER or not _is_there_already(path, write):
            raise ValueError(f"two of its inputs differ, and both would be {name} in its scratch folder")

    def _add_program(self, name: str, write: Callable[[str], object]) -> None:
        """It wins over an input of its name, which may be a later version of a script that was captured."""
        path = os.path.join(self.folder, name)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        write(path)
        os.chmod(path, 0o755)
        self._note_given(name)

    def _note_given(self, name: str) -> None:
        path = os.path.join(self.folder, name)
        status = os.lstat(path)
        if status.st_mtime_ns >= self._made_at_ns:  # Or a write in the same tick of the clock would not show.
            os.utime(path, ns=(status.st_atime_ns, self._made_at_ns - 1), follow_symlinks=False)
            status = os.lstat(path)
        self._given[name] = status

    def _is_as_given(self, entry: parcel.Entry) -> bool:
        given, status = self._given.get(entry.name), entry.status
        if given is None or stat.S_IFMT(given.st_mode) != stat.S_IFMT(status.st_mode):
            return False
        if stat.S_ISDIR(status.st_mode) or stamp(given) == stamp(status):
            return True
        if not stat.S_ISREG(status.st_mode) or given.st_size != status.st_size:
            return False
        is_same = self._has_given_content(entry)
        return given.st_mtime_ns == status.st_mtime_ns if is_same is None else is_same

    def _has_given_content(self, entry: parcel.Entry) -> bool | None:
        """None if the original is no longer to be had."""
        if entry.name not in self._origins:
            return None
        origin, seen = self._origins[entry.name]
        origin = os.path.realpath(origin)
        return has_same_content(origin, entry.path) if _has_stamp(seen, origin) else None

    def _send_home(self, found: list[parcel.Entry], ending: Ending) -> str | None:
        placement = Placement(self.author, ending)
        try:
            for entry in found:
                origin = self._origins.get(entry.name)
                is_original = partial(_has_stamp, origin[1]) if origin else None
                if path := placement.prepare(self.routes, parcel.header_of(entry), is_original):
                    _copy(entry, path)
            placement.commit()
        finally:
            placement.discard()
        return placement.notes()


class InDepot(Scratch):
    """The server has put the inputs in the depot's cache, and will fetch the outputs and remove the folder."""

    def __init__(self, routes: Routes, staging: Json, author: Author) -> None:
        os.makedirs(staging["folder"], 0o700, exist_ok=True)
        super().__init__(routes, staging["folder"], author)
        self.parcels = staging["parcels"]
        self.program = staging.get("program")
        self._cached: dict[str, tuple[str, int, int]] = {}  # The parcel of each input, and its offset and size there.

    def _release(self) -> None:
        pass

    def _keep(self) -> str:
        """A rename works on a full disk too."""
        kept = os.path.join(os.path.dirname(os.path.dirname(self.folder)), "kept", os.path.basename(self.folder))
        try:
            os.rename(self.folder, kept)
        except OSError:
            return self.folder
        return kept

    def _bring_in(self) -> None:
        with open(
            f"{self.folder}.partial", "w"
        ) as file:  # Room for the list of outputs, should the task fill the disk.
            file.write(" " * RESERVED_BYTES)
        for landing, path in self.parcels:
            with open(path, "rb", buffering=2**18) as source:
                for header in parcel.headers(source):
                    name = os.path.normpath(landing + header.name)
                    self._cached[name] = (path, source.tell(), max(0, header.size))
                    write = partial(parcel.extract, source, header)
                    if name == self.program:
                        self._add_program(name, write)
                    else:
                        self._add(name, header, write)

    def _original_digest(self, name: str) -> str | None:
        with contextlib.suppress(OSError):
            return parcel.digest_of(*self._cached[name])
        return None

    def _has_given_content(self, entry: parcel.Entry) -> bool | None:
        original = self._original_digest(entry.name)
        return None if original is None else original == parcel.digest_of(entry.path, 0, entry.status.st_size)

    def _send_home(self, found: list[parcel.Entry], ending: Ending) -> str | None:
        listing = []
        for entry in found:
            extras = dict(entry.extras)
            if entry.name in self._cached and stat.S_ISREG(entry.status.st_mode):
                extras["original"] = self._original_digest(entry.name) or ""
            listing.append([entry.name, extras])
        if listing:
            with open(f"{self.folder}.partial", "r+") as file:
                file.write(json.dumps(listing))
                file.truncate()
            os.replace(file.name, f"{self.folder}.outputs")
        return None


def scratch_for(staging: Json, values: Json, home: str, submitted_at: float) -> Scratch:
    author = Author(values["job"], values["task"], values["logs"], submitted_at)
    routes = Routes(staging, values, staging.get("home", home))
    if "parcels" in staging:
        return InDepot(routes, staging, author)
    return Scratch(routes, tempfile.mkdtemp(prefix="anyq-scratch-"), author)


def _copy(entry: parcel.Entry, path: str) -> None:
    if "link" in entry.extras:
        os.symlink(entry.extras["link"], path)
    else:
        shutil.copy2(entry.path, path)


def _is_there_already(path: str, write: Callable[[str], object]) -> bool:
    """As when one input lies within another."""
    second = os.path.join(os.path.dirname(path), parcel.PARTIAL + os.urandom(6).hex())
    write(second)
    try:
        return has_same_content(second, path) or has_same_content(os.path.realpath(second), os.path.realpath(path))
    finally:
        os.unlink(second)


def _has_stamp(expected: str, path: str) -> bool:
    with contextlib.suppress(OSError):
        return stamp(os.lstat(path)) == expected
    return False
