"""Threads for calls on users' files, whose file system may hang."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

START_AGAIN_S = 0.2


def in_own_thread(call: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
    """A call that never returns takes no thread from a pool, and does not keep the server from exiting."""
    future: Future[Result] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    def start() -> None:
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # The user has as many threads as `ulimit -u` allows.
            if not future.cancelled():
                asyncio.get_running_loop().call_later(START_AGAIN_S, start)

    start()
    return asyncio.wrap_future(future)
