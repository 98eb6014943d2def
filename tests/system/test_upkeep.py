"""Backups, retention, the log and a full disk, as an administrator meets them."""

import contextlib
import errno
import functools
import io
import json
import os
import shutil
import sqlite3
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests import databases, testbed
from tests.databases import sqlite_only
from tests.system.user import GATED, LOCAL, batch_pool, running
from tests.testbed import wait_until

ONE_CORE = LOCAL.replace("cpus = 4", "cpus = 1")


def epoch(anyq):
    if anyq.store:
        return databases.run(anyq.store, "SELECT epoch FROM server")[0][0]
    with contextlib.closing(sqlite3.connect(anyq.home / "state/anyq.db")) as store:
        return store.execute("SELECT epoch FROM server").fetchone()[0]


def test_a_backup_is_private_and_has_the_keys_but_no_credentials(anyq):
    anyq.until_running(job := anyq.sh(GATED))
    for name in ("keys/secret", "credentials/1/ticket"):
        (anyq.home / "state" / name).parent.mkdir(parents=True, exist_ok=True)
        (anyq.home / "state" / name).write_bytes(os.urandom(3 * 2**20))
    for _ in range(2):
        assert "wrote b.tgz" in anyq("server", "backup", "b.tgz").stdout
    assert (anyq.work / "b.tgz").stat().st_mode & 0o777 == 0o600
    with tarfile.open(anyq.work / "b.tgz") as archive:
        assert set(archive.getnames()) == {"manifest.json", "anyq.db", "anyq.toml", "keys/secret"}
        assert archive.extractfile("keys/secret").read() == (anyq.home / "state/keys/secret").read_bytes()
    assert "stop it before" in anyq("server", "restore", "b.tgz", status=1).stderr
    assert "cannot write no/b" in anyq("server", "backup", "no/b", status=2).stderr
    assert "needs a FILE" in anyq("server", "backup", status=2).stderr
    anyq.write("go", "")
    anyq.finish(job)


@pytest.mark.parametrize("pool", ["local", "slurm"])
def test_what_ran_since_the_backup_does_not_run_again_unasked(make_user, request, pool):
    anyq = make_user(ONE_CORE) if pool == "local" else make_user(batch_pool(pool), request.getfixturevalue(pool))
    anyq.finish(early := anyq.sh("true"))
    anyq.until_running(array := anyq.sh(GATED, "--array", "0-2%1"))
    anyq("server", "backup", "b")
    anyq.write("go", "")
    anyq.finish(array, late := anyq.sh("true"))
    anyq("server", "stop")
    anyq("server", "start")
    wait_until(lambda: not any(anyq.home.glob("state/agents/*/*/*/journals/[!.]*")))  # They would tell what has run.
    anyq("server", "stop")
    epoch_before = epoch(anyq)

    restored = anyq.json("server", "restore", "b")
    assert (restored["held"], restored["next_job"]) == ([array], late + 1)
    assert (Path(restored["kept"]) / "anyq.db").exists()
    anyq.finish(early)
    anyq.finish(new := anyq.sh("true"))
    assert new == late + 1
    assert "restored from a backup" in anyq.until_why(array, "held")
    assert "no longer on record" in anyq("show", late, status=1).stderr
    assert anyq.lines("starts") == ["0", "1", "2"]
    if pool == "local":
        anyq.until_state(array, "held")
        anyq("release", array)
        anyq.finish(array)
        assert sorted(anyq.lines("starts")[3:]) == ["0", "1", "2"]
    anyq("server", "stop")
    assert epoch(anyq) > epoch_before


def test_only_an_administrator_gets_a_shared_servers_backup(make_service):
    service = make_service().start()
    assert "administrator" in service.ana("server", "backup", "b", status=1).stderr
    assert not list(service.ana.work.iterdir())
    service.root("server", "backup", "b")
    assert "as its account" in service.root("server", "restore", "b", status=2).stderr
    service.server("server", "stop")
    with open(service.root.work / "b") as file:
        service.server("server", "restore", "-", stdin=file)
    service.start()


def test_a_task_that_runs_through_a_restore_is_taken_up(anyq):
    anyq.until_running(job := anyq.sh(GATED))
    anyq("server", "backup", "b")
    anyq("server", "stop")
    with open(anyq.work / "b") as file:
        assert "held 1 job whose tasks may have run" in anyq("server", "restore", "-", stdin=file).stdout
    anyq.write("go", "")
    assert (len(anyq.finish(job)["attempts"]), anyq.lines("starts")) == (1, ["0"])


@pytest.mark.parametrize("loss", ["folder", "damage"])
@sqlite_only
def test_after_losing_the_store_no_number_comes_back(anyq, loss):
    anyq.finish(anyq.sh("true"))
    anyq("server", "backup", "b")
    anyq.finish(late := anyq.sh("true"))
    anyq("server", "stop")
    if loss == "folder":
        shutil.rmtree(anyq.home)
    else:
        for path in anyq.home.glob("state/anyq.db*"):
            path.write_text("rubbish" * 1000)
    anyq("server", "restore", "b")
    assert (anyq.home / "anyq.toml").read_text() == LOCAL
    anyq.finish(1, new := anyq.sh("true"))
    assert new > late + 1000


def test_a_file_that_is_no_whole_backup_changes_nothing(anyq):
    anyq.finish(job := anyq.sh("true"))
    anyq("server", "backup", "b")
    anyq("server", "stop")
    whole, stray = (anyq.work / "b").read_bytes(), io.BytesIO()
    with tarfile.open(fileobj=stray, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("keys/../../stray"))
    for content in (b"", b"text", whole[:-5], whole[:-8] + bytes(8), stray.getvalue()):
        (anyq.work / "bad").write_bytes(content)
        assert "is damaged, or is not a backup" in anyq("server", "restore", "bad", status=2).stderr
    assert "too low" in anyq("server", "restore", "b", "--last-job", 0, status=2).stderr
    assert not list(anyq.home.glob("state/re*")) + list(anyq.home.rglob("stray"))
    anyq.finish(job)


def test_old_jobs_go_and_their_usage_and_output_stay(anyq):
    anyq.finish(old := anyq.sh("echo result"))
    held = anyq.sh(GATED, "--after", gated := anyq.sh(GATED))
    anyq.configure(LOCAL + "[upkeep]\nkeep_history = 1\n")
    anyq("server", "reload")
    assert "upkeep.keep_history" in wait_until(lambda: anyq("show", old, status=None).stderr)
    assert [job["id"] for job in anyq.json("jobs")] == [gated, held]
    assert list((anyq.home / "state/logs" / str(old)).iterdir())

    anyq.configure(LOCAL + "[upkeep]\nkeep_history = 1\nremove_output = true\n")
    anyq("server", "reload")
    anyq.write("go", "")
    last = anyq.sh("echo result; touch ran")
    wait_until(lambda: not anyq.json("jobs"))
    wait_until(lambda: not (anyq.home / "state/logs" / str(last)).exists())
    assert ((anyq.work / "ran").exists(), anyq.lines("ends")) == (True, ["0", "0"])
    anyq("server", "stop")
    assert anyq.json("usage")[0]["core_hours"] > 0
    assert anyq.sh("true") == last + 1


def test_a_reload_switches_the_log_to_json(anyq):
    anyq("server", "start")
    anyq.configure(LOCAL + '[upkeep]\nlog_format = "json"\n')
    anyq("server", "reload")
    anyq("server", "stop")
    assert json.loads(anyq.log().splitlines()[-1])["message"] == "stopped"


@pytest.fixture
def small_disk(anyq):
    """The state folder as a tmpfs of its own, which only `anyq`'s commands see. Yields its path for us."""
    testbed.require_namespaces()
    state = anyq.mkdir(anyq.home / "state")
    mounting = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs -o size=16m none "$0"; echo; exec cat', state]
    with running(subprocess.Popen(mounting, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) as holder:
        assert holder.stdout.readline()
        entering = ["nsenter", f"--target={holder.pid}", "--mount", f"--wd={anyq.work}"]
        anyq.start = functools.partial(anyq.start, prefix=entering)
        yield Path(f"/proc/{holder.pid}/root{state}")


def fill(path):
    with open(path, "ab", buffering=0) as file, pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        while True:
            file.write(bytes(4096))


@sqlite_only
def test_a_full_disk_refuses_new_work_and_loses_none(anyq, small_disk):
    anyq.configure(ONE_CORE)
    first = anyq.sh(GATED)
    anyq.until_running(first)
    waiting = anyq.sh(GATED, "--array", "1-3")
    pid = anyq.server()["pid"]
    fill(small_disk / "filler")
    said = anyq("submit", "--", "touch", "refused", status=1).stderr
    assert "was not stored" in said and "disk is full" in said
    assert "is free" in anyq("server", "backup", "b", status=1).stderr
    anyq.write("go", "")
    wait_until(lambda: anyq.lines("ends"))
    assert [job["id"] for job in anyq.json("jobs")] == [first, waiting]

    (small_disk / "filler").unlink()
    anyq.finish(first, waiting)
    assert sorted(anyq.lines("starts")) == sorted(anyq.lines("ends")) == ["0", "1", "2", "3"]
    assert (anyq.server()["pid"], (anyq.work / "refused").exists()) == (pid, False)
