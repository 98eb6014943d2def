"""The Executor as its user sees it."""

import atexit
import concurrent.futures
import secrets
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, Unpack

from anyq.client.api import Client
from anyq.errors import InputError
from anyq.executor import script
from anyq.executor.calls import Call, Packed, Packer, dumps
from anyq.executor.dispatcher import Dispatcher
from anyq.executor.foreman import Foreman
from anyq.sdk.keywords import Options

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

DEFAULT_MAX_WORKERS, MAX_WORKERS = 32, 2000
_OF_A_JOB = ("array", "key", "after", "hold")


class Executor(concurrent.futures.Executor):
    """Runs functions in workers, which are anyq tasks. The options say what each of those needs, and where."""

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        python: str | None = None,
        idle_s: float = 20,
        patience_s: float = 60,
        call_retries: int = 2,
        **options: Unpack[Options],
    ) -> None:
        max_workers = DEFAULT_MAX_WORKERS if max_workers is None else max_workers
        if not 0 < max_workers <= MAX_WORKERS:
            raise ValueError(f"max_workers must be from 1 to {MAX_WORKERS:,}")
        if not (0 < idle_s < 2**31 and patience_s > 0 and call_retries >= 0):
            raise ValueError("idle_s and patience_s must be more than 0, and call_retries at least 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        for name in options.keys() & _OF_A_JOB:
            raise InputError(f"{name}= does not apply to an executor, which submits jobs as it needs workers")
        client = Client()
        try:
            passes = client.call("PUT", f"/switchboards/{secrets.token_hex(16)}")
        finally:
            client.close()
        spec = script.job(passes["worker"], python, options)
        pickled = (dumps(initializer), dumps((tuple(initargs), {}))) if initializer else None
        self._max_workers = max_workers  # Dask and others look for this.
        self._foreman = Foreman(Client(), passes["executor"], spec, max_workers, patience_s)
        self._dispatcher = Dispatcher(
            script.setup(spec, options, pickled, idle_s), call_retries, self._foreman.bell.ring
        )
        self._packer = Packer()
        self._thread = threading.Thread(target=_serve, args=(self._dispatcher, self._foreman), daemon=True)
        _running[self._thread] = self._dispatcher
        self._thread.start()
        weakref.finalize(self, self._dispatcher.shut)

    @property
    def jobs(self) -> list[int]:
        """The ids of the jobs that it has submitted for workers."""
        return list(self._foreman.jobs)

    def submit(
        self, fn: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        """The function and its arguments are pickled at once. If they cannot be, the future has that error."""
        try:
            function = fn if isinstance(fn, Packed) else self._packer.pack(fn)
            future: Future[Value] = Call(function, dumps((args, kwargs)), self._dispatcher.note_cancel)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        self._dispatcher.add(future if isinstance(future, Call) else None)
        return future

    def map(self, fn: Callable[..., Value], *iterables: Iterable[Any], **keywords: Any) -> Iterator[Value]:
        """`chunksize` is not needed, since calls are batched by how long they take."""
        try:
            function: Any = self._packer.pack(fn)
        except Exception:
            function = fn  # Its futures will say why.
        return super().map(function, *iterables, **keywords)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._dispatcher.shut(cancel_futures)
        if wait:
            self._thread.join()

    def terminate_workers(self) -> None:
        """Shut down without waiting for calls. Those that are running raise BrokenExecutor."""
        self.shutdown(wait=False, cancel_futures=True)
        self._dispatcher.post(self._dispatcher.break_down, "its workers were terminated")
        self._thread.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Ctrl-C does not reach workers as it would a process pool's."""
        try:
            if not isinstance(error, KeyboardInterrupt):
                self.shutdown()
        finally:
            if self._thread.is_alive():
                self.terminate_workers()


_running: dict[threading.Thread, Dispatcher] = {}


def _serve(dispatcher: Dispatcher, foreman: Foreman) -> None:
    def oversee() -> None:
        foreman.run(dispatcher)
        dispatcher.post(dispatcher.stop)

    threading.Thread(target=oversee, daemon=True).start()
    dispatcher.run()
    del _running[threading.current_thread()]


@atexit.register
def _finish() -> None:
    """As with the standard executors, a program does not end before its calls, unless Ctrl-C is what ends it."""
    for thread, dispatcher in list(_running.items()):
        dispatcher.shut()
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
            dispatcher.post(dispatcher.break_down, "the program was interrupted")
        thread.join()
