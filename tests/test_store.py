import contextlib
import json
import sqlite3
from pathlib import Path

import pytest
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from anyq.core.model import Attempt, Counters, Job, Outcome, Stop, TaskState
from anyq.core.state import Outbox
from anyq.errors import AnyqError
from anyq.store import schema
from anyq.store.batch import Batch
from anyq.store.database import Deposed, Store
from anyq.store.finding import JobFilter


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


def test_letters_wait_in_order_until_they_are_delivered(tmp_path):
    store = Store(str(tmp_path / "db"))
    store.commit(Batch(letters=[("ana", 1, "a"), ("bo", 2, "b"), ("ana", 1, "c")]))
    assert (store.addressees(), store.letters("ana", 9)) == (["ana", "bo"], [(1, 1, "a"), (3, 1, "c")])
    store.commit(Batch(delivered=[(1,), (2,)]))
    assert (store.addressees(), store.letters("ana", 9)) == (["ana"], [(3, 1, "c")])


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


@contextlib.contextmanager
def store_of_version(path, version):
    engine = create_engine(f"sqlite:///{path}")
    with engine.begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(schema.__file__).with_name("migrations")))
        command.upgrade(settings, version)
        yield connection
    engine.dispose()


def store_of_version_0001(path):
    """With the rows as that release wrote them."""
    with store_of_version(path, "0001") as connection:
        for statement in (
            """INSERT INTO server VALUES ('abc', 4, '{"job":1,"attempt":4,"serial":9}')""",
            """INSERT INTO blobs VALUES ('s', '{"owner":"ana","request":{"cpus":2,"memory_mib":10}}'), ('e', '{}')""",
            """INSERT INTO specs VALUES (1, 'k', 'e', '{"name":"old"}')""",
            """INSERT INTO jobs VALUES (1, 0, 'running', '{"id":1,"name":"old","serial":0,"parts":[[9,"s"]],'
                || '"submitted_at":1.5,"queued":{"s":[3,9]}}')""",
            """INSERT INTO attempts (id, job, position, shape, pool, assigned_at, started_at, ended_at, outcome) VALUES
                (1, 1, 0, 's', 'p', 2, 3000, 4000, 'exited'), (2, 1, 1, 's', 'p', 2, 3000, NULL, NULL),
                (3, 1, 2, 's', 'p', 2, NULL, 3, 'lost')""",
        ):
            connection.exec_driver_sql(statement)


def test_a_store_of_version_0001_opens_whole(tmp_path):
    store_of_version_0001(tmp_path / "db")
    store = Store(str(tmp_path / "db"))
    job = Job(id=1, name="old", serial=0, parts=[(9, "s")], submitted_at=1.5, queued={"s": [3, 9]})
    attempts = [
        Attempt(1, 1, 0, "s", "p", None, 2, started_at=3000, ended_at=4000, outcome=Outcome.EXITED),
        Attempt(2, 1, 1, "s", "p", None, 2, started_at=3000),
        Attempt(3, 1, 2, "s", "p", None, 2, ended_at=3, outcome=Outcome.LOST),
    ]
    assert (store.instance, store.epoch, store.counters()) == ("abc", 5, Counters(1, 4, 9))
    job.owner = "ana"
    assert (store.unfinished_jobs(), store.spec(1)["name"], store.demand("s").group) == ([job], "old", "")
    assert (store.attempts_of(1, (0, 9), None), store.open_attempts()) == (attempts, attempts[1:2])
    assert sorted(row[:7] for row in store.usage(0, 9, by_hour=True)) == [
        (0, "", "ana", "p", 1200, 6000, 0),
        (1, "", "ana", "p", 800, 4000, 0),
    ]
    attempts[1].suspended_at = 5000.0
    store.commit(batch_of(job, attempts[1]))
    assert store.open_attempts() == attempts[1:2]


def test_jobs_of_version_0002_get_their_owner_and_group(tmp_path):
    demands = [{"owner": "ana", "group": "atlas.higgs"}, {"owner": "bo"}, {}]
    with store_of_version(tmp_path / "db", "0002") as connection:
        for number, demand in enumerate(demands, 1):
            record = {"id": number, "name": "ž'", "serial": 0, "parts": [[1, f"s{number}"]], "submitted_at": 1.5}
            connection.exec_driver_sql("INSERT INTO blobs VALUES (?, ?)", (f"s{number}", json.dumps(demand)))
            connection.exec_driver_sql("INSERT INTO jobs VALUES (?, 0, 'done', ?)", (number, json.dumps(record)))
    store = Store(str(tmp_path / "db"))
    found = [(job.name, job.owner, job.group) for job in store.jobs(JobFilter())]
    assert found == [("ž'", "ana", "atlas.higgs"), ("ž'", "bo", ""), ("ž'", "", "")]
    assert [job.id for job in store.jobs(JobFilter(reader="bo"))] == [2]
    assert [job.id for job in store.jobs(JobFilter(reader="bo", reader_groups=["atlas.higgs"]))] == [1, 2]
    assert [job.id for job in store.jobs(JobFilter(search="Ž"))] == [1, 2, 3]
