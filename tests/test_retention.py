"""Pruning, on a real engine and store."""

import asyncio
import contextlib
import os
import time

import pytest
from msgspec.structs import replace

from anyq.config.upkeep import UpkeepConfig
from anyq.core.model import Attempt, Counters, Job, Outcome, Pilot
from anyq.core.outbox import Outbox
from anyq.paths import Paths
from anyq.server import retention
from anyq.server.engine import Engine
from anyq.store.batch import Batch
from anyq.store.database import JobGone, Store
from anyq.store.finding import JobFilter
from anyq.store.pruning import ROWS_PER_COMMIT, Pruning

LONG_AGO = 1000.0


@pytest.fixture
def store(place, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYQ_HOME", str(tmp_path))
    Paths().create()
    with contextlib.closing(Store(place)) as opened:
        yield opened


def add(store, number, tasks=1, shape=None, **fields):
    """A job with a shape and an environment of its own. It ended long ago, unless `fields` say otherwise."""
    batch = Batch()
    shape = batch.add_blob(shape or f'{{"owner":"user{number}"}}')
    job = Job(id=number, name="n", serial=number * 10**4, parts=[(tasks, shape)], submitted_at=1, ended_at=LONG_AGO)
    job = replace(job, **fields)
    ids = range(abs(number) * 10**4, abs(number) * 10**4 + tasks)
    ended = {each: Attempt(each, number, 0, shape, "p", "n", 1, ended_at=2, outcome=Outcome.EXITED) for each in ids}
    batch.add_outbox(Outbox(jobs={number: job}, attempts=ended), Counters(job=10**6))
    batch.add_spec(number, {"key": f"k{number}", "environment": {"A": str(number) * 1000}})
    store.commit(batch)
    return job


def prune(store):
    async def run():
        engine = Engine(Paths(), store, lambda: True)
        engine.load()
        cycles = asyncio.create_task(engine.run())
        try:
            return await retention.prune(engine, UpkeepConfig())
        finally:
            cycles.cancel()

    return asyncio.run(run())


@pytest.mark.parametrize("place", ["sqlite"], indirect=True)
def test_the_file_stops_growing(store, place):
    sizes = []
    for turn in range(6):
        for number in range(turn * 100 + 1, turn * 100 + 101):
            add(store, number, tasks=20)
        full_bytes = store.used_bytes()
        assert prune(store) == 100
        assert store.used_bytes() < full_bytes / 4
        store._writer.run(lambda writer: writer.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all())
        sizes.append(os.path.getsize(place))
    assert sizes[-1] <= sizes[1] * 1.1


def test_only_old_finished_jobs_that_nothing_needs_go(store):
    add(store, 1, shape='{"owner":"shared"}')
    parent, recent = add(store, 2), add(store, 3, shape='{"owner":"shared"}', ended_at=time.time())
    lease, _ = (add(store, number, pilot=Pilot(pool="p")) for number in (-7, -8))
    waiting = add(store, 4, shape='{"lease":7}', ended_at=None, held=[0, 1], after=[(2, "done")])
    assert prune(store) == 2
    assert [store.job(number) for number in (1, 2, 3, 4)] == [None, parent, recent, waiting]
    assert (store.leases(), store.job_with_key("k1"), store.attempts_of(1, (0, 9), None)) == ([lease], None, [])
    assert (store.demand(recent.parts[0][1]).owner, store.spec(3)["environment"]) == ("shared", {"A": "3" * 1000})
    assert (store.unused_blobs(), store.job_with_serial(10**4), store.job_with_serial(2 * 10**4).id) == ([], None, 2)
    with pytest.raises(JobGone):
        store.spec(1)


def test_a_shape_that_a_task_has_grown_into_stays(store):
    store.commit(Batch(counters="{}", blobs={"grown": "{}", "idle": "{}"}))
    add(store, 1, grown={0: "grown"}, note="\0")
    assert store.unused_blobs() == ["idle"]


def test_a_large_array_goes_a_little_at_a_time_and_is_hidden_meanwhile(store):
    add(store, 1, tasks=3 * ROWS_PER_COMMIT)
    store.commit(Batch(counters="{}", pruning=Pruning(to_mark=[1], ended_before=time.time(), to_delete=[1])))
    assert len(store.attempts_of(1, (0, 1), None)) == 2 * ROWS_PER_COMMIT
    assert (store.job(1), store.jobs(JobFilter()), store.ended_attempts(0, 0, 10)) == (None, [], [])
    assert (prune(store), store.attempts_of(1, (0, 1), None)) == (1, [])  # As after a crash halfway.


def test_a_job_that_is_retried_as_it_is_marked_stays_whole(store):
    job = add(store, 1)
    store.commit(Batch(counters="{}", pruning=Pruning(to_mark=[1], ended_before=time.time())))
    retried, batch = replace(job, ended_at=None, held=[0, 1]), Batch()
    batch.add_outbox(Outbox(jobs={1: retried}), Counters())
    batch.pruning = Pruning(to_mark=[1], ended_before=time.time(), to_delete=[1])
    store.commit(batch)
    assert (store.job(1), store.spec(1)["key"], len(store.attempts_of(1, (0, 1), None))) == (retried, "k1", 1)


def test_a_blob_that_is_used_again_while_it_is_being_pruned_stays(store):
    add(store, 1, shape='{"owner":"ana"}')
    store.commit(Batch(counters="{}", pruning=Pruning(to_mark=[1], ended_before=time.time(), to_delete=[1])))
    with store.watching_blobs():
        unused = store.unused_blobs()
        assert len(unused) == 2
        job = add(store, 2, shape='{"owner":"ana"}')
        store.commit(Batch(counters="{}", pruning=Pruning(blobs=unused)))
    assert (store.demand(job.parts[0][1]).owner, store.unused_blobs()) == ("ana", [])
