"""Work in the background that outlasts its own failures."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from anyq.errors import UnavailableError
from anyq.pools.adapter import PoolUnreachable

PAUSE_AFTER_FAILURE_S = 1.0

log = logging.getLogger("anyq")


async def until_done(name: str, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Repeat `step` until it returns. A failure is logged, and the same one only once."""
    last_problem = None
    while True:
        try:
            return await step()
        except (PoolUnreachable, OSError, UnavailableError) as error:
            if str(error) != last_problem:
                log.warning("%s: %s", name, error)
            last_problem = str(error)
            await asyncio.sleep(2 * PAUSE_AFTER_FAILURE_S)
        except Exception:
            log.exception("%s failed", name)
            await asyncio.sleep(PAUSE_AFTER_FAILURE_S)


def forever(name: str, step: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
    """Repeat `step`. A failure is logged, and ends only that turn."""

    async def repeat() -> None:
        while True:
            await until_done(name, step)

    return asyncio.create_task(repeat(), name=name)


async def wait_for(event: asyncio.Event, timeout_s: float | None) -> None:
    """Until the event is set or the time is up; then clear it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()
