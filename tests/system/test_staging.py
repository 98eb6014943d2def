"""Files that come home, as a user meets them; and one job's trouble with its files among other jobs."""

import os
import shlex
import shutil

import pytest

from tests import disks
from tests.system.service import DEPUTY, SERVER
from tests.system.test_remote import remote  # noqa: F401
from tests.system.user import pilot_pool
from tests.testbed import wait_until


@pytest.fixture(params=["local", "remote"])
def user(request, make_user):
    if request.param == "local":
        return make_user()
    return request.getfixturevalue("remote")(("slurm", request.getfixturevalue("slurm")), pilot_idle=60, pilot_cpus=4)


@pytest.fixture(params=["forward", "pilot"])
def afar(request, remote, slurm):  # noqa: F811
    return remote(("slurm", slurm), mode=request.param, pilot_idle=60, pilot_cpus=8)


def run(anyq, code, *options, status=0):
    return anyq("run", *options, "--", "sh", "-c", code, status=status)


def test_what_comes_home_destroys_nothing(user):
    user.mkdir(user.work / "ckpt")
    for name in ("ckpt/1", "ckpt/2"):
        user.write(name, "old\n")
    run(user, "echo new > ckpt/$ANYQ_TASK_ID", "--array", "1-2", "--input", "ckpt", "--fetch", "ckpt")
    assert user.lines("ckpt/1") + user.lines("ckpt/2") == ["new", "new"]

    said = run(user, "echo $ANYQ_TASK_ID > out", "--array", "1-2", "--fetch", "out").stderr
    (copy,) = user.work.glob("out.anyq-2.*")
    assert sorted(user.lines("out") + user.lines(copy.name)) == ["1", "2"]
    for text in (said, user("wait", 2).stderr, user("show", 2).stdout):
        assert str(copy) in text

    assert "anyq-3" not in run(user, "echo good > out", "--fetch", "out").stderr
    assert "out.anyq-4.0" in run(user, "echo partial > out; exit 3", "--fetch", "out", status=3).stderr
    assert user.lines("out") + user.lines("out.anyq-4.0") == ["good", "partial"]


def test_fetch_takes_wildcards_and_symbols(user):
    code = 'touch "o$ANYQ_TASK_ID" "$ANYQ_TASK_ID.dat" other'
    run(user, code, "--array", "1-2", "--fetch", "o%a", "--fetch", "*.dat")
    assert sorted(os.listdir(user.work)) == ["1.dat", "2.dat", "o1", "o2"]


def test_two_inputs_with_one_name_are_refused(anyq):
    paths = [anyq.mkdir(anyq.root / folder) / "x" for folder in "ab"]
    for path in paths:
        path.write_text(str(path))
    said = run(anyq, "true", "--input", "../a/x", "--input", "../b/x", status=2).stderr
    assert all(str(path) in said for path in paths)


def test_a_scratch_folder_with_a_read_only_part_is_removed(user):
    scratch = run(user, "mkdir -p a/b; touch a/b/c x; chmod 0 a/b; chmod 500 a .; pwd", "--fetch", "x").stdout
    wait_until(lambda: not os.path.exists(scratch.strip()))


@pytest.mark.parametrize("afar", ["forward"], indirect=True)  # Other tests have pilots.
def test_a_hung_mount_under_inputs_holds_up_no_other_job(afar):
    check_hung_inputs(afar)


def test_an_array_whose_input_hangs_makes_way_for_later_jobs(remote, slurm):  # noqa: F811
    anyq = remote(("slurm", slurm), pilot_idle=60, pilot_cpus=2, max_pilots=1)
    with disks.hanging_mount() as mount:
        (mount.backing / "in").touch()
        array = anyq.sh("true", "--hold", "--array", "1-6", "--input", mount.path / "in")
        mount.hang()
        anyq("release", array)
        wait_until(mount.waiting)
        run(anyq, "touch out", "--fetch", "out")
        assert f"{mount.path}/in' does not answer" in anyq("why", array).stdout
        mount.release()
        view = anyq.finish(array)
        assert (len(view["attempts"]), view["note"]) == (6, None)


def check_hung_inputs(afar):
    afar.write("in", "fine\n")
    with disks.hanging_mount() as mount:
        (mount.backing / "in").write_text("late\n")
        jobs = [afar.sh("cat in", "--hold", "--input", mount.path / "in") for _ in range(3)]
        mount.hang()
        afar("release", *jobs)
        wait_until(lambda: mount.waiting() >= 3)
        assert run(afar, "cat in", "--input", "in").stdout == "fine\n"
        afar("cancel", jobs[0])
        afar.until_state(jobs[0], "cancelled")
        mount.release()
        assert len(afar.finish(*jobs[1:])["attempts"]) == 1
        assert afar("logs", jobs[1]).stdout == "late\n"


def test_a_hung_mount_under_outputs_holds_up_no_other_job(afar):
    go = afar.there / "meet/go"
    with disks.hanging_mount(at=afar.mkdir(afar.work / "hung")) as mount:
        code = f"until [ -e {go} ]; do sleep 0.1; done; mkdir hung; echo late > hung/$ANYQ_JOB_ID"
        jobs = [afar.sh(code, "--fetch", "hung") for _ in range(3)]
        for job in jobs:
            afar.until_running(job)
        mount.hang()
        go.touch()
        wait_until(lambda: mount.waiting() >= 3)
        afar("cancel", jobs[0])
        run(afar, "echo fine > out", "--fetch", "out")
        assert afar.lines("out") == ["fine"]
        afar.until_state(jobs[0], "cancelled")
        assert [path.read_text() for path in afar.there.glob("*/slurm/kept/*/hung/*")] == ["late\n"]
        mount.release()
        afar.finish(*jobs[1:])
        wait_until(lambda: sorted(os.listdir(mount.backing)) == [str(job) for job in jobs[1:]])


def test_the_upload_of_a_cancelled_job_stops(afar):
    with open(afar.work / "huge", "wb") as file:
        file.truncate(2**40)
    with disks.small_disk("64M", at=afar.there):  # An upload that went on would fill no real disk.
        job = afar.sh("true", "--input", "huge")
        wait_until(lambda: list(afar.there.glob("*/slurm/cache/.*")))
        afar("cancel", job)
        wait_until(lambda: not list(afar.there.glob("*/slurm/cache/.*")))
        afar.until_state(job, "cancelled")


def test_a_full_remote_disk_is_named(remote, slurm):  # noqa: F811
    anyq = remote(("slurm", slurm), pilot_idle=60)
    with disks.small_disk("8M", at=anyq.there):
        (anyq.work / "large").write_bytes(bytes(2**24))
        said = run(anyq, "true", "--input", "large", status=1).stderr
        assert str(anyq.there) in said and "is full" in said
        said = run(anyq, "echo 1 > out; cat /dev/zero > filler", "--fetch", "out", status=1).stderr
        assert "was full" in said
        assert anyq.lines("out") == ["1"]
        wait_until(lambda: not list(anyq.there.glob("*/slurm/work/*")))
        run(anyq, "echo 2 > out", "--fetch", "out")
        assert anyq.lines("out") == ["2"]


def test_a_hung_mount_holds_up_no_other_job_of_a_shared_servers_user(make_service, slurm, sshd):
    """Their deputy reads the files, and tells the server whether it gets on."""
    site = make_service("", sshd)
    key = shutil.copy(sshd.folder / "user", site.server.work / "key")
    shutil.chown(key, SERVER)
    there = site.folder / "there"
    there.mkdir()
    there.chmod(0o1777)
    exports = slurm.env | {"ANYQ_HOME": site.server.env["ANYQ_HOME"]}
    pool = pilot_pool(
        "slurm",
        ssh="cluster",
        ssh_options=["-F", sshd.env["TESTBED_SSH_CONFIG"], "-i", str(key)],
        setup=[f"export {name}={shlex.quote(value)}" for name, value in exports.items()],
        deputy=DEPUTY,
        folder=f"{there}/{{user}}",
        relay_listen="127.0.0.1",
        pilot_cpus=8,
    )
    site.configure(pool)
    site.start()
    check_hung_inputs(site.ana)


def test_tasks_wait_for_a_pilots_disk_that_something_else_has_filled(remote, slurm):  # noqa: F811
    anyq = remote(("slurm", slurm), pilot_idle=120, pilot_cpus=4)
    anyq.write("in", "new\n")
    with disks.small_disk("8M", at=anyq.there) as disk:
        run(anyq, "touch first", "--fetch", "first")
        wait_until(lambda: not list(anyq.there.glob("*/slurm/work/*")))
        disk.fill()
        jobs = [anyq.sh("cp in out", "--input", "in"), anyq.sh("touch other", "--fetch", "other")]
        wait_until(lambda: "is full" in anyq.log())
        disk.free()
        anyq.finish(*jobs)
        assert anyq.lines("out") == ["new"]
