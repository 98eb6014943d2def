import contextlib
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from anyq.core.model import Attempt, Counters, Job, Outcome, Stop, TaskState
from anyq.core.state import Outbox
from anyq.errors import AnyqError
from anyq.store import schema
from anyq.store.database import Batch, Deposed, Store


def batch_of(job, *attempts):
    batch = Batch()
    batch.add_outbox(Outbox(jobs={job.id: job}, attempts={each.id: each for each in attempts}), Counters(1, 2, 9))
    return batch


JOB = Job(id=1, name="a'; --", serial=0, parts=[(9, "s")], submitted_at=1.5, queued={"s": [2, 9]}, failures={3: 1})


def test_the_migrations_make_todays_schema(tmp_path):
    Store(str(tmp_path / "db")).close()
    with create_engine(f"sqlite:///{tmp_path}/db").connect() as connection:
        context = MigrationContext.configure(connection)
        assert (context.get_current_revision(), compare_metadata(context, schema.metadata)) == (schema.VERSION, [])
    assert tuple(schema.attempts.c.keys()) == Attempt.__struct_fields__


def test_what_is_committed_comes_back_whole(tmp_path):
    path = str(tmp_path / "a?b%20 ž")
    attempts = [
        Attempt(1, 1, 0, "s", "p", "n", 2.0, "7.0", None, 3.0, 4.0, Outcome.EXITED, 137, 9, "ž", TaskState.FAILED),
        Attempt(2, 1, 1, "s", "p", None, 2.0, stop=Stop.HOLD),
    ]
    spec = {"format": "command", "name": "\udce9", "parts": [], "key": "k", "environment": {"A": "\udcff"}}
    batch = batch_of(JOB, *attempts)
    batch.add_spec(1, spec)
    with contextlib.closing(Store(path)) as first:
        first.commit(batch)
    store = Store(path)
    assert (store.unfinished_jobs(), store.spec(1), store.job_with_key("k")) == ([JOB], spec, 1)
    assert (store.attempts_of(1, (0, 9), None), store.open_attempts()) == (attempts, attempts[1:])
    assert (store.counters(), store.epoch) == (Counters(1, 2, 9), 2)


def test_an_earlier_epoch_cannot_commit(tmp_path):
    old, new = Store(str(tmp_path / "db")), Store(str(tmp_path / "db"))
    with pytest.raises(Deposed):
        old.commit(batch_of(JOB))
    assert new.job(1) is None


def test_a_store_from_a_newer_release_is_left_alone(tmp_path):
    Store(str(tmp_path / "db")).close()
    with sqlite3.connect(tmp_path / "db") as raw:
        raw.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(AnyqError, match="newer anyq"):
        Store(str(tmp_path / "db"))
    assert raw.execute("SELECT epoch FROM server").fetchall() == [(1,)]
