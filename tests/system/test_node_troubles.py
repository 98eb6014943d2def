"""A node's full disk and low limits, and the output of earlier attempts, as a user meets them."""

import pytest

from tests import disks
from tests.system.test_remote import remote  # noqa: F401
from tests.system.user import LOCAL, batch_pool

FAILS_TWICE = 'echo >> "$TRIES"; n=$(wc -l < "$TRIES"); echo "out $n"; echo "err $n" >&2; [ "$n" = 3 ]'


def test_tasks_wait_while_the_state_folder_has_no_inodes(make_user):
    anyq = make_user(LOCAL)
    (anyq.home / "state").mkdir(0o700)
    with disks.small_disk(size="64M", at=anyq.home / "state") as disk:
        anyq("run", "--", "true")
        job = anyq.sh("echo $ANYQ_TASK_ID", "--array", "1-200", "--hold")
        disk.fill_inodes()
        anyq("release", job)
        anyq.until_why(job, "is full")
        disk.free()
        assert anyq.finish(job)["counts"] == {"done": 200}
        anyq("server", "stop")


def test_tasks_keep_a_low_soft_limit_on_open_files_and_none_fails(make_user):
    anyq = make_user(LOCAL.replace("cpus = 4", "cpus = 40"))
    options = ["--array", "1-40", "--", "sh", "-c", '[ "$(ulimit -Sn)" = 100 ]']
    view = anyq.finish(anyq.submit(*options, prefix=["prlimit", "--nofile=100:"]))
    assert {attempt["state"] for attempt in view["attempts"]} == {"exited"}


def test_a_hung_mount_under_the_first_commands_folder_holds_up_no_forwarded_job(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    with disks.hanging_mount() as mount:
        anyq("server", "start", cwd=mount.path, env=dict.fromkeys(("PWD", "OLDPWD"), str(mount.path)))
        mount.hang()
        anyq.finish(anyq.sh("true"))


def assert_every_attempt_is_kept(anyq, job):
    anyq.finish(job)
    last = anyq("logs", job)
    assert last.stdout + last.stderr == "out 3\nerr 3\n"
    every = anyq("logs", "--all-attempts", job)
    lines = (every.stdout + every.stderr).splitlines()
    assert [line for line in lines if line.startswith("out")] == ["out 1", "out 2", "out 3"]
    assert [line for line in lines if line.startswith("err")] == ["err 1", "err 2", "err 3"]


@pytest.mark.parametrize("on_each_pool", ["local", "slurm"], indirect=True)
def test_retries_keep_the_output_of_earlier_attempts(on_each_pool):
    anyq = on_each_pool
    anyq.env["TRIES"] = str(anyq.work / "tries")
    assert_every_attempt_is_kept(anyq, anyq.sh(FAILS_TWICE, "--retries", 2))


def test_a_retry_by_hand_keeps_them_and_leaves_a_named_file_as_ever(anyq):
    anyq.env["TRIES"] = str(anyq.work / "tries")
    job = anyq.sh(FAILS_TWICE, "--retries", 1, "--output", "out", "--error", "err")
    anyq.finish(job, status=1)
    anyq("retry", job)
    assert_every_attempt_is_kept(anyq, job)
    assert (anyq.lines("out"), anyq.lines("err")) == (["out 3"], ["err 3"])
    assert {path.name for path in anyq.work.iterdir()} == {"out", "err", "tries"}


@pytest.mark.parametrize(("mode", "options"), [("forward", ["--output", "out"]), ("pilot", [])])
def test_staged_tasks_on_a_remote_pool_keep_them_too(remote, slurm, mode, options):  # noqa: F811
    anyq = remote(("slurm", slurm), mode=mode)
    anyq.env["TRIES"] = f"{anyq.env['MEET']}/tries"
    anyq.write("input", "")
    assert_every_attempt_is_kept(anyq, anyq.sh(FAILS_TWICE, "--retries", 2, "--input", "input", *options))
    assert anyq.lines("out") == (["out 3", "err 3"] if options else [])
