"""Gives a task's outputs their names at home. Where two contents want one name, both survive and a note says so.

The node does this if it sees the home folder, and otherwise the server.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import fcntl
import itertools
import json
import os
import stat
import time
from collections.abc import Iterator
from typing import Callable, NamedTuple

from anyq.agent.parcel import CHUNK, FOLDER, PARTIAL, Header
from anyq.agent.routes import Routes

MAX_NOTES = 5
MAX_NAME_BYTES = 255
LOCK_WAIT_S = 1.0
OWN_STREAMS = ("/dev/std", "/dev/fd/", "/proc/self/")  # Here they would lead to the server's log.
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EXDEV, errno.EACCES)


class Ending(str, enum.Enum):
    SUCCEEDED = "succeeded"
    TIMED_OUT = "timed out"
    FAILED = "failed"

    @classmethod
    def of(cls, outcome: str, exit_code: int | None) -> Ending:
        if outcome == "exited" and exit_code == 0:
            return cls.SUCCEEDED
        return cls.TIMED_OUT if outcome == "timed out" else cls.FAILED


class Author(NamedTuple):
    """The task whose outputs these are."""

    job: int
    task: int
    logs: str
    submitted_at: float


class _Output(NamedTuple):
    target: str
    is_original: Callable[[str], bool] | None = None  # For a changed input: is this file what the task was given?
    is_remapped: bool = False
    is_stream: bool = False


class _Collision(NamedTuple):
    cause: str
    yields_name: bool = False  # The file that is here gets another name, instead of the task's.


class Placement:
    """Each file is written to the path that `prepare` gives. None takes its name before `commit`."""

    def __init__(self, author: Author, ending: Ending) -> None:
        self.author = author
        self.ending = ending
        self.written: list[str] = []
        self._notes: list[str] = []
        self._label = f"anyq-{author.job}.{author.task}"
        self._prefix = f"{PARTIAL}{os.urandom(6).hex()}-"
        self._temporaries: list[str] = []
        self._partials: dict[str, _Output] = {}
        self._folders: dict[str, str] = {}  # Where the contents of each go.
        # What this task's attempts have put here: by path, its stamp and whether that attempt succeeded.
        self._record = os.path.join(author.logs, f".outputs-{author.task}")
        self._earlier: dict[str, tuple[str, bool]] = {}
        self._placed: dict[str, tuple[str, bool]] = {}

    def prepare(self, routes: Routes, header: Header, is_original: Callable[[str], bool] | None) -> str | None:
        """Return the path at which to write this output, or None if there is nothing to write."""
        target = routes.target(header.name, header.size == FOLDER, header.extras.get("output"))
        if target is None:
            raise ValueError(f"{header.name!r} is not among its outputs")
        if header.size == FOLDER:
            self._folder(target, header.mode)
            return None
        text = header.extras.get("link")
        if text is not None and not _leads_to(routes.link_target(header.name, text), target, text):
            self._notes.append(f"the link {_shown(target)} was left out: {_shown(text)} is not among the job's files")
            return None
        return self._partial_for(_Output(target, is_original, routes.is_remapped(header.name)))

    def prepare_stream(self, target: str) -> str | None:
        """The same for standard output or error. A link is written through, as it is by a task on this host."""
        if target.startswith(OWN_STREAMS):
            return None
        path = os.path.realpath(target) if os.path.islink(target) else target
        return self._partial_for(_Output(path, is_stream=True))

    def temporary_beside(self, target: str) -> str | None:
        """A free path in the folder of `target`. None if that is a device such as /dev/null, which takes nothing."""
        with contextlib.suppress(OSError):
            if stat.S_ISCHR(os.stat(target).st_mode):
                return None
        parent = os.path.dirname(target)
        folder = self._folder(parent, 0o700 if parent == self.author.logs else 0o777)
        self._temporaries.append(os.path.join(folder, f"{self._prefix}{len(self._temporaries)}"))
        return self._temporaries[-1]

    def commit(self) -> None:
        if not self._partials:
            return
        with contextlib.suppress(OSError, ValueError), open(self._record) as file:
            self._earlier = {path: (seen, is_good) for path, (seen, is_good) in json.load(file).items()}
        try:
            for partial, output in self._partials.items():
                self._place(partial, output)
        finally:
            self._save_record()

    def discard(self) -> None:
        """Remove what has not taken a name. Call it last, whatever has happened."""
        for path in self._temporaries:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def notes(self) -> str | None:
        lines = self._notes[:MAX_NOTES]
        if more := len(self._notes) - len(lines):
            lines.append(f"and {more:,} more; the copies have {self._label} in their names")
        return "\n".join(lines) or None

    def _partial_for(self, output: _Output) -> str | None:
        if partial := self.temporary_beside(output.target):
            target = os.path.join(os.path.dirname(partial), os.path.basename(output.target))
            self._partials[partial] = output._replace(target=target)
        return partial

    def _folder(self, path: str, mode: int = 0o777) -> str:
        """Make a folder, and return its path. That is another if a file has the name."""
        path = path.rstrip("/") or "/"
        if path not in self._folders:
            self._folders[path] = path if os.path.isdir(path) else self._new_folder(path, mode)
        return self._folders[path]

    def _new_folder(self, path: str, mode: int) -> str:
        wanted = os.path.join(self._folder(os.path.dirname(path)), os.path.basename(path))
        made = next(name for name in itertools.chain([wanted], _beside(wanted, self._label)) if _made(name, mode))
        if made != wanted:
            self._notes.append(f"{_shown(wanted)} is not a folder; the task's folder is {_shown(made)}")
        return made

    def _place(self, partial: str, output: _Output) -> None:
        target = output.target
        if _take_free_name(partial, target):
            self._remember(target)
            return
        with _locked(target) as is_locked:
            collision = self._collision(partial, output) if is_locked else _Collision("is in use")
            if collision is None:
                _keep_private(partial, target)
                os.replace(partial, target)
            elif has_same_content(partial, target):
                return
            elif collision.yields_name:
                kept = _move_beside(target, target, f"before-{self._label}")
                self._notes.append(f"{_shown(target)} {collision.cause}; its earlier content is in {_shown(kept)}")
                self.written.append(kept)
                if not _take_free_name(partial, target):
                    self._set_aside(partial, target, "was written at the same moment")
                    return
            else:
                self._set_aside(partial, target, collision.cause)
                return
            self._remember(target)

    def _set_aside(self, partial: str, target: str, cause: str) -> None:
        copy = _move_beside(partial, target, self._label)
        self._notes.append(f"{_shown(target)} {cause}; the task's version is {_shown(copy)}")
        self.written.append(copy)

    def _collision(self, partial: str, output: _Output) -> _Collision | None:
        """Why what has the name now must not be replaced."""
        status = os.lstat(output.target)
        if cause := _protection(status, partial):
            return _Collision(cause)
        seen, was_good = self._earlier.get(output.target, ("", False))
        is_own = seen == stamp(status)
        if output.is_stream:  # `anyq logs` reads it by its name.
            if is_own or not status.st_size or self._is_log(output.target) or not self._is_new(status, partial):
                return None
            return _Collision("was written after the job was submitted", yields_name=True)
        if is_own and not was_good:
            return None
        is_original = output.is_original is not None and output.is_original(output.target)
        if not is_own and not is_original:
            if output.is_original is not None and not output.is_remapped:
                return _Collision("is not the file that the task was given")
            if self._is_new(status, partial):
                return _Collision("was written after the job was submitted")
        if self.ending is Ending.SUCCEEDED:
            return None
        if self.ending is Ending.TIMED_OUT and is_original:  # A checkpoint, from which the next run must go on.
            return _Collision("was changed by a task that timed out", yields_name=True)
        return _Collision("is not replaced by a task that failed")

    def _is_new(self, status: os.stat_result, partial: str) -> bool:
        """Whether it has changed since the job was submitted. In doubt, it has."""
        own = os.lstat(partial)
        os.utime(partial, ns=(own.st_atime_ns, own.st_mtime_ns), follow_symlinks=False)  # To read its disk's clock.
        lag_s = max(0, int(time.time() - os.lstat(partial).st_ctime))
        rounding_s = 0 if status.st_ctime_ns % 10**9 else 1  # Lustre keeps whole seconds.
        return status.st_ctime + lag_s + rounding_s >= self.author.submitted_at

    def _is_log(self, path: str) -> bool:
        return os.path.dirname(path) == self.author.logs

    def _remember(self, target: str) -> None:
        self.written.append(target)
        if not self._is_log(target):
            self._placed[target] = (stamp(os.lstat(target)), self.ending is Ending.SUCCEEDED)

    def _save_record(self) -> None:
        """Without it, a retry would only put its files beside these."""
        if self._placed and self.author.logs:
            with contextlib.suppress(OSError):
                os.makedirs(self.author.logs, 0o700, exist_ok=True)
                with open(self._record, "w") as file:
                    file.write(json.dumps(self._earlier | self._placed))


def stamp(status: os.stat_result) -> str:
    """It changes whenever the file does."""
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def has_same_content(first: str, second: str) -> bool:
    """Of two regular files, or two links."""
    one, other = os.lstat(first), os.lstat(second)
    if stat.S_ISLNK(one.st_mode) and stat.S_ISLNK(other.st_mode):
        return os.readlink(first) == os.readlink(second)
    if not (stat.S_ISREG(one.st_mode) and stat.S_ISREG(other.st_mode) and one.st_size == other.st_size):
        return False
    with contextlib.suppress(PermissionError), open(first, "rb") as left, open(second, "rb") as right:
        return all(chunk == right.read(CHUNK) for chunk in iter(lambda: left.read(CHUNK), b""))
    return False


def _leads_to(place: str | None, link: str, text: str) -> bool:
    return place is not None and os.path.realpath(os.path.join(os.path.dirname(link), text)) == os.path.realpath(place)


def _keep_private(partial: str, target: str) -> None:
    """Those who could not read a file must not be able to read what replaces it."""
    new, old = os.lstat(partial), os.lstat(target)
    added = new.st_mode & ~old.st_mode & (stat.S_IROTH | stat.S_IWOTH | stat.S_IRGRP | stat.S_IWGRP)
    if added and stat.S_ISREG(new.st_mode):
        with contextlib.suppress(PermissionError):  # Some file systems have no modes.
            os.chmod(partial, stat.S_IMODE(new.st_mode) & ~added)


def _protection(status: os.stat_result, partial: str) -> str | None:
    """What keeps it from being replaced, whatever its age."""
    if stat.S_ISLNK(status.st_mode):
        return None if os.path.islink(partial) else "is a link"
    if not stat.S_ISREG(status.st_mode):
        return "is a folder" if stat.S_ISDIR(status.st_mode) else "is not a regular file"
    if not status.st_mode & stat.S_IWUSR:
        return "is read-only"
    return "is not a link" if os.path.islink(partial) else None


@contextlib.contextmanager
def _locked(path: str) -> Iterator[bool]:
    """Keep two tasks from each replacing one old file. Yield False if something else holds its lock."""
    give_up_at = time.monotonic() + LOCK_WAIT_S
    while True:
        with contextlib.ExitStack() as stack:
            is_locked = True
            try:
                if stat.S_ISREG(os.lstat(path).st_mode):
                    access = os.O_WRONLY if os.access(path, os.W_OK) else os.O_RDONLY  # NFS locks only the first.
                    descriptor = os.open(path, access | os.O_NOFOLLOW | os.O_NONBLOCK)
                    stack.callback(os.close, descriptor)
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_locked = os.path.samestat(os.fstat(descriptor), os.lstat(path))
            except BlockingIOError:
                is_locked = False
            except OSError:  # It cannot be opened, or its file system has no locks.
                pass
            if is_locked or time.monotonic() > give_up_at:
                yield is_locked
                return
        time.sleep(0.01)


def _take_free_name(source: str, name: str) -> bool:
    """Rename, unless something has the name."""
    try:
        os.link(source, name, follow_symlinks=False)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.lexists(name):
            return False
        os.rename(source, name)
    else:
        os.unlink(source)
    return True


def _move_beside(source: str, target: str, label: str) -> str:
    """A copy that is there already will do: after a crash, the same outputs come again."""
    return next(
        name for name in _beside(target, label) if _take_free_name(source, name) or has_same_content(source, name)
    )


def _beside(path: str, label: str) -> Iterator[str]:
    """The label comes last, so that `*.csv` finds no copy."""
    folder, name = os.path.split(path)
    for number in itertools.count(1):
        suffix = f".{label}" if number == 1 else f".{label}-{number}"
        yield os.path.join(folder, os.fsdecode(os.fsencode(name)[: MAX_NAME_BYTES - len(suffix)]) + suffix)


def _made(folder: str, mode: int) -> bool:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, mode | 0o700)
    return os.path.isdir(folder)


def _shown(path: str) -> str:
    return path if path.isprintable() else ascii(path)
