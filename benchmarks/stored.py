"""Stores with a million tasks, written directly, since running those would take many minutes."""

import contextlib
import getpass
import time

from anyq.core.model import Attempt, Counters, Demand, Job, Outcome, TaskState
from anyq.core.state import Outbox
from anyq.paths import Paths
from anyq.store.batch import Batch
from anyq.store.database import Store
from benchmarks.harness import anyq, server

TASKS = 1_000_000
ROWS_PER_COMMIT = 50_000
FAILING = 9973  # One task in so many has failed.
NO_NODES = '[pools.lab]\nkind = "agents"\n'  # So that what waits goes on waiting.


def fill(jobs, have_ended, tasks=TASKS):
    """The store of ANYQ_HOME, whose server must be stopped, gets `tasks` in jobs of equal size."""
    size, owner, now = tasks // jobs, getpass.getuser(), time.time()
    command = {"argv": ["echo", "{task}"], "cwd": "/", "stdout": "{logs}/{task}.out", "stderr": "{logs}/{task}.err"}
    with contextlib.closing(Store(Paths().database)) as store:
        batch, outbox = Batch(), Outbox()
        shape = batch.add_blob(Demand(owner=owner).text())
        for number in range(1, jobs + 1):
            name, serial = f"sweep-{number}", (number - 1) * size
            job = Job(id=number, name=name, serial=serial, parts=[(size, shape)], submitted_at=now - 99, owner=owner)
            batch.add_spec(number, {"format": "command", "name": name, "parts": [{"count": size, "command": command}]})
            outbox.jobs[number] = job
            if have_ended:
                job.started_at, job.ended_at = now - 60, now - 30
                outbox.attempts |= {serial + each + 1: _ended(job, each) for each in range(size)}
            else:
                job.queued = {shape: [0, size]}
            if len(outbox.attempts) + len(outbox.jobs) >= ROWS_PER_COMMIT or number == jobs:
                batch.add_outbox(outbox, Counters(job=number, attempt=serial + size, serial=serial + size))
                store.commit(batch)
                batch, outbox = Batch(), Outbox()


def _ended(job, position):
    number = job.serial + position + 1
    has_failed = number % FAILING == 0
    job.failed += has_failed
    job.done += not has_failed
    return Attempt(
        *(number, job.id, position, job.parts[0][1], "lab", f"node{number % 100}", job.started_at),
        started_at=job.started_at,
        ended_at=job.ended_at,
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
