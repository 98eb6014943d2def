"""Work in the background that outlasts its own failures."""

import asyncio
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
