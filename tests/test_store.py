import contextlib
import json
import random
from pathlib import Path

import psycopg
import pytest
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from msgspec.structs import replace
from sqlalchemy import create_engine

from anyq.core.model import Attempt, Counters, Job, Outcome, Stop, TaskState
from anyq.core.outbox import Outbox
from anyq.errors import AnyqError
from anyq.store import copying, schema
from anyq.store.backend import backend_at
from anyq.store.batch import Batch
from anyq.store.database import Deposed, Store
from anyq.store.finding import JobFilter
from tests import databases


def batch_of(job, *attempts):
    batch = Batch()
    batch.add_outbox(Outbox(jobs={job.id: job}, attempts={each.id: each for each in attempts}), Counters(1, 2, 9))
    return batch


JOB = Job(id=1, name="a'; --", serial=0, parts=[(9, "s")], submitted_at=1.5, queued={"s": [2, 9]}, failures={3: 1})


def test_the_migrations_make_todays_schema(place):
    Store(place).close()
    with backend_at(place).engine.connect() as connection:
        context = MigrationContext.configure(connection)
        differences = [(change, thing.name) for change, thing in compare_metadata(context, schema.metadata)]
        in_postgresql = [("add_index", "specs_by_key")] * (connection.dialect.name == "postgresql")
        assert (context.get_current_revision(), differences) == (schema.VERSION, in_postgresql)
    assert tuple(schema.attempts.c.keys()) == Attempt.__struct_fields__


def test_what_is_committed_comes_back_whole(place):
    attempts = [
        Attempt(1, 1, 0, "s", "p", "n", 2.0, "7.0", None, 3.0, 4.0, Outcome.EXITED, 137, 9, "ž", TaskState.FAILED),
        Attempt(2, 1, 1, "s", "p", None, 2.0, stop=Stop.HOLD),
    ]
    spec = {"format": "command", "name": "\udce9", "parts": [], "key": "k", "environment": {"A": "\udcff"}}
    batch = batch_of(JOB, *attempts)
    batch.add_spec(1, spec)
    with contextlib.closing(Store(place)) as first:
        first.commit(batch)
    store = Store(place)
    assert (store.unfinished_jobs(), store.spec(1), store.job_with_key("k")) == ([JOB], spec, 1)
    assert (store.attempts_of(1, (0, 9), None), store.open_attempts()) == (attempts, attempts[1:])
    assert (store.counters(), store.epoch) == (Counters(1, 2, 9), 2)


def test_many_rows_are_written_changed_and_dropped_in_one_commit(place):
    store, count = Store(place), 2 * 256 + 64 + 7
    attempts = [Attempt(n + 1, 1, n, "s", "p", f"n{n}", 2.0, stop=Stop.HOLD if n % 2 else None) for n in range(count)]
    store.commit(batch_of(JOB, *attempts))
    assert store.open_attempts() == attempts
    kept = [replace(each, stop=None if each.stop else Stop.RECALL) for each in attempts[:300]]
    batch = batch_of(JOB, *kept)
    batch.dropped = [(each.id,) for each in attempts[300:]]
    store.commit(batch)
    assert store.open_attempts() == kept


def test_lines_are_paged_and_follow_their_jobs(place):
    store = Store(place)
    for number in (3, 1, 2):
        store.commit(batch_of(replace(JOB, id=number, name='"],' * 20)))
    store.commit(batch_of(replace(JOB, id=2, done=2, started_at=2.25)))
    (first, more), last = store.job_lines(JobFilter(), 0, 2), store.job_lines(JobFilter(), 3, 2)
    assert sorted(json.loads(first)) == [
        [1, ('"],' * 20)[:40], "", "queued", 9, None, 1, None, None],
        [2, JOB.name, "", "queued", 9, {"queued": 7, "done": 2}, 1, 2.25, None],
    ]
    assert (more, json.loads(last[0])[0][0], last[1]) == (3, 3, None)
    assert (store.job_lines(JobFilter(owner="nobody"), 0, 2), store.job_ids(JobFilter(), 2, 9)) == (
        ("[]", None),
        [2, 3],
    )


def test_letters_wait_in_order_until_they_are_delivered(place):
    store = Store(place)
    store.commit(Batch(letters=[("ana", 1, "a"), ("bo", 2, "b"), ("ana", 1, "c")]))
    assert (store.addressees(), store.letters("ana", 9)) == (["ana", "bo"], [(1, 1, "a"), (3, 1, "c")])
    store.commit(Batch(delivered=[(1,), (2,)]))
    assert (store.addressees(), store.letters("ana", 9)) == (["ana"], [(3, 1, "c")])


def test_odd_values_fail_no_commit_and_no_search(place):
    store, key = Store(place), "".join(map(chr, random.Random(1).sample(range(0x20000, 0x2A000), 1000)))
    names = ["a\0b", "a\\u0000b", "100%s", "Ž_"]
    for number, name in enumerate(names, 1):
        job = replace(JOB, id=number, name=name, group="atlas.higgs", ended_at=float(number))
        job.queued, job.done = {}, job.size
        batch = batch_of(job, Attempt(number, number, 0, "s", "p", None, 2, exit_code=2**40, detail="\0"))
        batch.add_spec(number, {"key": f"{number}{key}"})
        store.commit(batch)

    def found(**wanted):
        return [job.id for job in store.jobs(JobFilter(**wanted))]

    assert [found(name=name) for name in names[1:]] == [[2], [3], [4]]
    assert (found(search="%"), found(search="ž_"), found(ended_since=2.5)) == ([3], [4], [3, 4])
    assert (found(group="atlas"), found(group="atl"), store.job(1).name) == ([1, 2, 3, 4], [], "a\0b")
    assert (store.job_with_key(f"2{key}"), store.open_attempts()[0].exit_code) == (2, 2**40)
    batch.add_spec(5, {"key": f"1{key}"})
    with pytest.raises(Exception, match=r"specs.key|specs_by_key"):
        store.commit(batch)
    store.commit(batch_of(JOB))


def test_a_snapshot_does_not_see_later_commits(place):
    store = Store(place)
    with store.snapshot():
        assert store.job(1) is None
        store.commit(batch_of(JOB))
        assert store.job(1) is None
    assert store.job(1) == JOB


def test_an_earlier_epoch_cannot_commit(place):
    old, new = Store(place), Store(place)
    with pytest.raises(Deposed, match="another server"):
        old.commit(batch_of(JOB))
    assert new.job(1) is None


def test_a_store_from_a_newer_release_is_left_alone(place):
    Store(place).close()
    with backend_at(place).engine.connect() as raw:
        raw.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        with pytest.raises(AnyqError, match="newer anyq"):
            Store(place)
        assert raw.exec_driver_sql("SELECT epoch FROM server").all() == [(1,)]


@pytest.fixture
def url(postgresql):
    return databases.create(postgresql)


def test_a_server_that_froze_in_a_commit_holds_up_no_successor(url, monkeypatch):
    old, successors = Store(url), []
    monkeypatch.setattr(old, "_write", lambda *_: successors or successors.append(Store(url)))
    with pytest.raises(Deposed, match="another server"):
        old.commit(batch_of(JOB))
    assert (successors[0].epoch, successors[0].counters()) == (2, Counters())


@pytest.mark.parametrize("takes_place", [False, True])
def test_a_commit_whose_answer_is_lost_counts_once(url, monkeypatch, takes_place):
    store, real = Store(url), psycopg.Connection.commit

    def cut_off(connection):
        monkeypatch.undo()
        if takes_place:
            real(connection)
        connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    monkeypatch.setattr(psycopg.Connection, "commit", cut_off)
    for _ in range(2):
        store.commit(Batch(usage=[(1, "g", "u", "p", 5.0, 0, 0, 0)]))
    assert [row[4] for row in store.usage(0, 9, by_hour=False)] == [10]


def test_a_database_that_has_lost_a_commit_is_not_written_to(url):
    store = Store(url)
    store.commit(batch_of(JOB))
    databases.run(url, "UPDATE server SET commits = 0")
    with pytest.raises(Deposed, match="was it restored"):
        store.commit(batch_of(JOB))


def test_a_copy_that_differs_is_undone(url, tmp_path, monkeypatch):
    source, target = Store(str(tmp_path / "db")), backend_at(url)
    source.commit(batch_of(JOB, Attempt(1, 1, 0, "s", "p", None, 0.1, detail="\0\t\\N\n", cpu_s=-0.0)))
    source.commit(Batch(counters="{}", letters=[("ana", 1, "a")]))
    assert copying.copy(source.backend, target)["attempts"] == 1
    fill = target.fill
    monkeypatch.setattr(target, "fill", lambda into, table, rows: fill(into, table, list(rows)[table.name == "jobs" :]))
    with pytest.raises(AnyqError, match=r"table jobs .* differs"):
        copying.copy(source.backend, target)
    moved = Store(url)
    moved.commit(Batch(counters="{}", letters=[("ana", 1, "b")]))
    assert (moved.instance, moved.job(1), moved.letters("ana", 9)) == (source.instance, JOB, [(1, 1, "a"), (2, 1, "b")])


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
    assert store.job_lines(JobFilter(), 0, 9)[0].startswith('[[1,"old",')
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
