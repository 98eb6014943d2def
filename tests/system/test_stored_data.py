"""What becomes of the store at a stop, and when it is lost, old or damaged, or the clock is wrong."""

import contextlib
import shutil
import sqlite3

import pytest

from tests import databases
from tests.databases import sqlite_only
from tests.system.injected import inject
from tests.system.user import GATED, LOCAL
from tests.testbed import wait_until


def replace_store(anyq, content):
    for path in anyq.home.glob("state/anyq.db*"):
        path.unlink()
    if content is not None:
        (anyq.home / "state/anyq.db").write_bytes(content)


@sqlite_only
def test_after_a_stop_the_one_file_has_everything(anyq, tmp_path):
    for _ in range(3):
        anyq.sh("true", "--hold")
        anyq("jobs")  # It is read in another thread, on a connection of its own.
    anyq("server", "stop")
    shutil.copy(anyq.home / "state/anyq.db", tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "anyq.db")) as copy:
        assert copy.execute("SELECT count(*) FROM jobs").fetchall() == [(3,)]
    assert not (anyq.home / "state/anyq.db-wal").exists()


@sqlite_only
def test_a_store_that_is_lost_or_damaged_is_refused_until_it_is_recovered(anyq):
    anyq.finish(first := anyq.sh("echo first"))
    anyq("server", "stop")
    assert "nothing to recover" in anyq("server", "recover", status=1).stderr
    whole = (anyq.home / "state/anyq.db").read_bytes()
    losses = [
        (None, "is missing"),
        (b"", "is empty"),
        (b"rubbish" * 1000, "is damaged"),
        (whole.replace(b'{"job":', b'{"job"?'), "is damaged"),
        (whole[:8192] + bytes(len(whole) - 8192), "is damaged"),
    ]
    for content, fault in losses:
        replace_store(anyq, content)
        said = anyq("submit", "--", "true", status=1).stderr
        assert f"anyq.db {fault}" in said and "anyq server restore" in said and "anyq server recover" in said

    assert anyq.json("server", "recover")["next_job"] == first + 1
    anyq.finish(second := anyq.sh("echo second"))
    assert second == first + 1
    assert {path.read_text() for path in anyq.home.glob(f"state/logs/{first}/*")} - {""} == {"first\n"}
    assert [path.read_bytes() for path in anyq.home.glob("state/replaced-*/anyq.db")] == [losses[-1][0]]


@sqlite_only
@pytest.mark.parametrize("has_record", [True, False])
def test_an_old_copy_of_the_store_runs_nothing_again(anyq, has_record):
    job = anyq.sh(GATED, "--after", anyq.sh("true", "--hold"))
    anyq("server", "stop")
    anyq("server", "start")
    anyq("server", "stop")
    old = (anyq.home / "state/anyq.db").read_bytes()
    anyq.write("go", "")
    anyq("release", 1)
    anyq.finish(job, late := anyq.sh("echo late"))
    anyq("server", "stop")
    replace_store(anyq, old)
    if not has_record:  # As in the state folder of an earlier release.
        (anyq.home / "state/store-record").unlink(missing_ok=True)
    assert "lacks the latest changes" in anyq("jobs", status=1).stderr

    assert anyq.json("server", "recover")["held"] == [1, job]
    anyq.finish(new := anyq.sh("true"))
    assert new > late
    assert (anyq.json("show", job)["state"], anyq.lines("starts")) == ("held", ["0"])


def test_a_database_that_has_gone_back_in_time_is_refused_until_it_is_recovered(make_user, postgresql):
    anyq = make_user(None)
    anyq.store = databases.create(postgresql)
    anyq.configure(LOCAL)
    job = anyq.sh("true", "--hold")
    anyq("server", "stop")
    databases.run(anyq.store, "UPDATE server SET commits = commits - 1")
    assert "lacks the latest changes" in anyq("jobs", status=1).stderr
    assert "held 1 job" in anyq("server", "recover").stdout
    assert anyq.sh("true") == job + 1


def test_a_start_with_the_clock_far_ahead_prunes_nothing(anyq):
    anyq.finish(job := anyq.sh("true"))
    anyq("server", "stop")
    ahead = f"""
import pathlib, sys, time
real = time.time
time.time = lambda: real() + 100 * 86400
if "anyq.server.detached" in sys.orig_argv:
    from anyq.server import retention
    prune = retention.prune
    async def noted(*arguments):
        await prune(*arguments)
        pathlib.Path("{anyq.work}/pruned").touch()
    retention.prune = noted
"""
    inject(anyq, ahead)
    for _ in range(2):  # What the first of them has stored must not mislead the second.
        anyq.sh("true", "--hold")
        wait_until((anyq.work / "pruned").exists)
        assert anyq.json("show", job)["state"] == "done"
        anyq("server", "stop")
        (anyq.work / "pruned").unlink()

    anyq.configure(LOCAL + "[upkeep]\nkeep_history = 1\n")
    assert "no longer on record" in wait_until(lambda: anyq("show", job, status=None).stderr)
