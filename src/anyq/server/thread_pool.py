"""Threads under `ulimit -u`, which counts them, and which the user's tasks may reach at any moment."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from threading import Event


class ThreadPool(ThreadPoolExecutor):
    """It starts `ready` threads at once. If another cannot be started later, the work waits for one of those."""

    def __init__(self, most: int | None, name: str, ready: int = 1) -> None:
        super().__init__(most, name)
        all_started = Event()
        try:
            for _ in range(ready):
                self.submit(all_started.wait)
        finally:
            all_started.set()

    def _adjust_thread_count(self) -> None:
        """The work is queued by now, so an error here would report as failed what is still going to run."""
        with contextlib.suppress(RuntimeError) if self._threads else contextlib.nullcontext():
            super()._adjust_thread_count()


def load_numpy() -> None:
    """Without the thread for each core that its OpenBLAS would start. The server does no linear algebra."""
    variable = "OPENBLAS_NUM_THREADS"
    users_own = os.environ.get(variable)
    os.environ[variable] = "1"
    import_module("numpy")
    if users_own is None:
        del os.environ[variable]
    else:
        os.environ[variable] = users_own
