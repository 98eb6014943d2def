"""`anyq logs` prints what was written, or says why it cannot."""

import base64
import contextlib
import os
import shutil

import pytest

from anyq.client.api import Client
from anyq.errors import NotFoundError
from tests.system.test_remote import cut, remote  # noqa: F401 - It is a fixture.
from tests.system.user import running
from tests.testbed import wait_until

COUNTING = 'echo >> tries; n=$(wc -l < tries); echo "out $n"; echo "err $n" >&2; [ $n = 3 ]'


def test_silence_and_waiting_are_not_errors(anyq):
    quiet = anyq.sh("true")
    waiting = anyq.sh("echo", "--hold")
    anyq.finish(quiet)
    done = anyq("logs", quiet)
    assert (done.stdout, done.stderr) == ("", "")
    assert "has not started" in anyq("logs", waiting).stderr


def test_a_logs_folder_that_is_gone_is_an_error(anyq):
    job = anyq.sh("echo hello")
    shutil.rmtree(anyq.finish(job)["logs"])
    assert "is not there" in anyq("logs", job, status=1).stderr


@pytest.mark.parametrize("where", ["local", "forward", "pilot"])
def test_a_log_that_was_deleted_is_told_from_one_that_was_empty(request, make_user, where):
    if where == "local":
        anyq = make_user()
    else:
        anyq = request.getfixturevalue("remote")(("slurm", request.getfixturevalue("slurm")), mode=where)
    anyq.write("data", "")
    job = anyq.sh('[ "$ANYQ_TASK_ID" = 1 ] || echo hello', "--array", "1-2", "--input", "data")
    path = anyq.finish(job)["attempts"][1]["stdout"]
    os.unlink(path)
    assert anyq("logs", job, status=1).stderr == f"anyq: 1.2: {path} is not there\n"


def test_one_missing_file_among_many_is_named_and_the_others_are_printed(anyq, monkeypatch):
    job = anyq.sh('echo "$ANYQ_TASK_ID"', "--array", "1-3", "--output", "out.%a")
    attempts = anyq.finish(job)["attempts"]
    (anyq.work / "out.2").unlink()
    done = anyq("logs", job, status=1)
    assert (done.stdout, done.stderr) == ("1\n3\n", f"anyq: 1.2: {anyq.work}/out.2 is not there\n")
    monkeypatch.setenv("ANYQ_HOME", anyq.env["ANYQ_HOME"])
    with contextlib.closing(Client()) as client:  # As a client on another host reads it.

        def read(attempt):
            query = {"task": attempt["task"], "attempt": attempt["attempt"], "stream": "stdout"}
            return base64.b64decode(client.call("GET", f"/jobs/{job}/output", **query))

        assert read(attempts[0]) == b"1\n"
        with pytest.raises(NotFoundError, match="is not there"):
            read(attempts[1])


def test_following_a_task_whose_output_is_missing_ends_in_an_error(anyq):
    job = anyq.sh("rm out; touch removed; until [ -e go ]; do sleep 0.05; done", "--output", "out")
    wait_until((anyq.work / "removed").exists)
    with running(anyq.start("logs", "--follow", job)) as process:
        assert "out is not there; the task goes on" in process.stderr.readline()
        anyq.write("go", "")
        assert "out is not there" in process.stderr.read()
        assert process.wait() == 1


def test_output_behind_a_broken_connection_is_an_error_and_a_quiet_task_there_is_not(remote, slurm):  # noqa: F811
    anyq = remote(("slurm", slurm), mode="forward")
    anyq.write("data", "")
    quiet = anyq.sh("true", "--input", "data")
    job = anyq.sh("echo hello; sleep 600", "--input", "data")
    anyq.finish(quiet)
    assert anyq("logs", quiet).stdout == ""
    wait_until(lambda: anyq("logs", job).stdout == "hello\n")
    anyq.shim("ssh", "echo no route to host >&2; exit 255")
    cut(anyq)
    assert "pool slurm, which is out of reach" in anyq("logs", job, status=1).stderr


@pytest.mark.parametrize("options", [(), ("--output", "out", "--error", "err")], ids=["default files", "named files"])
def test_all_attempts_are_printed_oldest_first(anyq, options):
    job = anyq.sh(COUNTING, "--retries", 2, *options)
    anyq.finish(job)
    assert anyq("logs", job).stdout == "out 3\n"
    done = anyq("logs", "--all-attempts", job)
    assert done.stdout == "out 1\nout 2\nout 3\n"
    lines = done.stderr.splitlines()
    assert lines[1::2] == ["err 1", "err 2", "err 3"]
    assert [line.partition(":")[0] for line in lines[::2]] == [f"==> 1.0, attempt {number}" for number in (1, 2, 3)]


def test_run_wait_and_show_say_where_a_colliding_output_is(anyq):
    anyq.write("data", "")
    done = anyq("run", "--array", "1-30", "--input", "data", "--", "sh", "-c", 'echo "$ANYQ_TASK_ID" > result')
    kept = {str(path) for path in anyq.work.glob("result?*")}
    assert len(kept) == 29
    for printed in (done.stderr, anyq("wait", 1).stderr, anyq("show", 1).stdout):
        assert len(kept.intersection(printed.split())) == 10
        assert "anyq show --all 1" in printed
    assert kept <= set(anyq("show", "--all", 1).stdout.split())
