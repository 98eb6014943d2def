"""One call: its pickles, its future, and how long its like have taken."""

import functools
import io
import linecache
import marshal
import pickle
import re
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import cloudpickle

from anyq.errors import AnyqError

_BARE_FRAME = re.compile(r'^  File "(.*)", line (\d+), in .*\n(?!    )', re.MULTILINE)


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a worker has sent back. Its text is the traceback there."""


class RemoteError(AnyqError):
    """Stands for an exception that pickle cannot carry."""


class WorkerLostError(AnyqError):
    """The call has ended every worker that tried it."""


class BrokenExecutorError(AnyqError, BrokenExecutor):
    """The executor can get no workers, and takes no more calls."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's own way with code drops its file's name, which tracebacks need."""

    dispatch_table: ClassVar[ChainMap[type, Any]] = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code, 2),))}, *cloudpickle.Pickler.dispatch_table.maps
    )


def dumps(thing: object) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(thing)
        return file.getvalue()


class Pace:
    """Of the calls to one function."""

    seconds: float | None = None

    def note(self, seconds: float) -> None:
        self.seconds = seconds if self.seconds is None else 0.8 * self.seconds + 0.2 * seconds


class Packed(NamedTuple):
    """A function, as it was when it was submitted."""

    pickled: bytes
    pace: Pace


class Packer:
    def __init__(self) -> None:
        self._last = b""
        self._pace_of = functools.lru_cache(10_000)(lambda _: Pace())

    def pack(self, function: Callable[..., Any]) -> Packed:
        pickled, last = dumps(function), self._last
        self._last = pickled = last if pickled == last else pickled  # One object crosses the wire once in a batch.
        return Packed(pickled, self._pace_of(_kind(function)))


def _kind(function: object) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(function, "__qualname__", None) or type(function)


class Call(Future[Any]):
    def __init__(self, function: Packed, arguments: bytes, on_cancel: Callable[[], None]) -> None:
        super().__init__()
        (self.function, self.pace), self.arguments, self._on_cancel = function, arguments, on_cancel
        self.number = 0  # Until it is first sent.
        self.cost_s = 0.0
        self.is_suspect = False  # It was with a worker that died, and goes alone from now on.
        self.deaths = 0  # Of workers that had nothing else.

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._on_cancel()
        return is_cancelled

    def begin(self) -> bool:
        """False if it was cancelled, which those who wait for it are then told."""
        return bool(self.number) or self.set_running_or_notify_cancel()

    def fail(self, error: BaseException) -> None:
        self.function = self.arguments = b""
        if self.begin():
            self.set_exception(error)

    def settle(self, pickled: bytes, story: str | None, where: str) -> None:
        self.function = self.arguments = b""
        if story is not None:
            self.set_exception(remote_exception(pickled, story, where))
            return
        try:
            value = pickle.loads(pickled)
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(value)


def remote_exception(pickled: bytes, story: str, where: str) -> BaseException:
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = None
    if not isinstance(error, BaseException):
        error = RemoteError(f"the call raised an exception that pickle cannot carry: {story.splitlines()[-1]}")
    error.__cause__ = RemoteTraceback(f"in {where}:\n{_BARE_FRAME.sub(_with_source, story).rstrip()}")
    return error  # type: ignore[no-any-return]


def _with_source(frame: re.Match[str]) -> str:
    """The node may lack the file, and a notebook's cells are in no file at all."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return frame[0] + f"    {source}\n" * bool(source)
