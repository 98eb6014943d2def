"""Keeps the store bounded, by pruning jobs that ended longer ago than `upkeep.keep_history`."""

import asyncio
import shutil
import time

from anyq.config.upkeep import UpkeepConfig
from anyq.core.state import State
from anyq.server.engine import Engine, log
from anyq.store.pruning import Pruning

JOBS_PER_COMMIT = 50
BLOBS_PER_COMMIT = 50
_BEFORE_ANY_JOB = -(2**62)


async def prune(engine: Engine, config: UpkeepConfig) -> int:
    """Return how many jobs went. The searching is in threads, and each commit gets only a little to delete."""
    store, after = engine.store, _BEFORE_ANY_JOB
    ended_before = min(time.time(), engine.retention_clock.now()) - config.keep_history
    while expired := await asyncio.to_thread(store.expired_jobs, ended_before, after, 10 * JOBS_PER_COMMIT):
        after, needed = expired[-1], _needed(engine.state)
        await _commit(engine, Pruning(to_mark=[job for job in expired if job not in needed], ended_before=ended_before))
    await engine.durable()  # After this, no change is under way that could bring a marked job back.
    gone: set[int] = set()
    while marked := await asyncio.to_thread(store.marked_jobs, JOBS_PER_COMMIT):
        if config.remove_output and not engine.is_shared:
            for job in set(marked) - gone:
                await asyncio.to_thread(shutil.rmtree, engine.paths.logs_of(job), ignore_errors=True)
        gone.update(marked)
        await _commit(engine, Pruning(to_delete=marked))
    if gone:
        with store.watching_blobs():
            await engine.durable()  # A commit that was under way is not watched, so the search must see it.
            unused = await asyncio.to_thread(store.unused_blobs)
            for first in range(0, len(unused), BLOBS_PER_COMMIT):
                await _commit(engine, Pruning(blobs=unused[first : first + BLOBS_PER_COMMIT]))
        log.info("pruned old jobs", extra={"jobs": len(gone), "blobs": len(unused)})
    return len(gone)


def _needed(state: State) -> set[int]:
    """The jobs and leases that unfinished jobs refer to."""
    parents = {parent for job in state.jobs.values() for parent, _ in job.after}
    demands = (state.shapes[key].demand for job in state.jobs.values() for key in job.shapes() if key in state.shapes)
    return parents | {-demand.lease for demand in demands if demand.lease}


async def _commit(engine: Engine, pruning: Pruning) -> None:
    engine.batch.pruning = pruning
    await engine.durable()
