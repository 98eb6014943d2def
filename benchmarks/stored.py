"""Stores with a million tasks, written directly, since running those would take many minutes."""

import contextlib
import getpass
import time
from typing import NamedTuple

from anyq.core.model import Attempt, Counters, Demand, Job, Outcome, TaskState
from anyq.core.outbox import Outbox
from anyq.paths import Paths
from anyq.store.batch import Batch
from anyq.store.database import Store
from benchmarks.harness import anyq, server

TASKS = 1_000_000
ROWS_PER_COMMIT = 50_000
FAILING = 9973  # One task in so many has failed.
NO_NODES = '[pools.lab]\nkind = "agents"\n'  # So that what waits goes on waiting.
COMMAND = {"argv": ["echo", "{task}"], "cwd": "/", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}


class Lot(NamedTuple):
    """Jobs that are alike. The first `ended` tasks of each have run, and the others wait."""

    jobs: int
    size: int
    ended: int
    demand: Demand


def fill(jobs, have_ended, tasks=TASKS):
    """The store gets `tasks` in jobs of equal size."""
    fill_with([Lot(jobs, tasks // jobs, tasks // jobs * have_ended, Demand(owner=getpass.getuser()))])


def fill_with(lots):
    """The store of ANYQ_HOME, which must be empty, and whose server must be stopped."""
    counters, batch, outbox, now = Counters(), Batch(), Outbox(), time.time()
    with contextlib.closing(Store(Paths().database)) as store:
        for lot in lots:
            shape = batch.add_blob(lot.demand.text())
            spec = {"format": "command", "pools": lot.demand.pools, "parts": [{"count": lot.size, "command": COMMAND}]}
            for _ in range(lot.jobs):
                job = _job(lot, shape, counters, now)
                batch.add_spec(job.id, spec | {"name": job.name})
                outbox.attempts |= {job.serial + each + 1: _ended(job, each, now) for each in range(lot.ended)}
                outbox.jobs[job.id] = job
                if len(outbox.attempts) + len(outbox.jobs) >= ROWS_PER_COMMIT:
                    batch.add_outbox(outbox, counters)
                    store.commit(batch)
                    batch, outbox = Batch(), Outbox()
        batch.add_outbox(outbox, counters)
        store.commit(batch)


def _job(lot, shape, counters, now):
    counters.job += 1
    name, parts = f"sweep-{counters.job}", [(lot.size, shape)]
    job = Job(id=counters.job, name=name, serial=counters.serial, parts=parts, submitted_at=now - 99)
    counters.serial = counters.attempt = job.serial + lot.size
    job.owner, job.group, job.started_at = lot.demand.owner, lot.demand.group, now - 60 if lot.ended else None
    if lot.ended < lot.size:
        job.queued = {shape: [lot.ended, lot.size]}
    else:
        job.ended_at = now - 30
    return job


def _ended(job, position, now):
    number = job.serial + position + 1
    has_failed = number % FAILING == 0
    job.failed += has_failed
    job.done += not has_failed
    return Attempt(
        *(number, job.id, position, job.parts[0][1], "lab", f"node{number % 100}", job.started_at),
        started_at=job.started_at,
        ended_at=now - 30,
        outcome=Outcome.EXITED,
        exit_code=int(has_failed),
        result=TaskState.FAILED if has_failed else TaskState.DONE,
    )


@contextlib.contextmanager
def filled_server(jobs, have_ended):
    with server(NO_NODES) as home:
        anyq("server", "stop")
        fill(jobs, have_ended)
        anyq("server", "start")
        yield home
