"""The server when a task has filled the disk of its state folder."""

import pytest

from tests import disks
from tests.databases import sqlite_only
from tests.system.user import LOCAL, batch_pool
from tests.testbed import wait_until

pytestmark = sqlite_only

# Each goes on trying, and so takes at once whatever is freed.
FILLERS = {
    "space": "while :; do head -c 1000000 /dev/zero >> $DISK/hoard/bytes 2> /dev/null || touch full; done",
    "inodes": "n=0; while :; do n=$((n + 1)); true 2> /dev/null > $DISK/hoard/$n || touch full; done",
}


@pytest.fixture
def disk(anyq):
    with disks.small_disk("32M", inodes=300, at=anyq.mkdir(anyq.home / "state")) as small:
        (small.path / "hoard").mkdir()
        anyq.env["DISK"] = str(small.path)
        yield small
        anyq.leave()


@pytest.mark.parametrize("lack", FILLERS)
def test_the_server_restarts_and_cancels_the_task_that_fills_its_disk(anyq, disk, lack):
    anyq.configure(LOCAL.replace("cpus = 4", "cpus = 1"))
    anyq.until_running(filler := anyq.sh(f"until [ -e go ]; do sleep 0.05; done; {FILLERS[lack]}"))
    waiting = anyq.sh("touch ran")
    anyq.write("go", "")
    wait_until((anyq.work / "full").exists)
    assert "the disk is full" in anyq("submit", "--", "true", status=1).stderr
    assert "the disk is full" in anyq("why", waiting).stdout

    anyq("server", "stop")
    assert "the disk is full" in anyq.json("server", "start")["problem"]
    anyq("cancel", filler)
    anyq.until_state(filler, "cancelled")

    for path in (disk.path / "hoard").iterdir():
        path.unlink()
    anyq.finish(waiting)
    assert (anyq.server()["problem"], (anyq.work / "ran").exists()) == (None, True)


def test_a_first_start_on_a_full_disk_says_so(anyq, disk):
    (disk.path / "server.log").touch()
    disk.fill()
    assert "the disk is full" in anyq("server", "start", status=1).stderr
    disk.free()
    anyq.finish(anyq.sh("true"))


@pytest.mark.parametrize("lack", FILLERS)
def test_forwarded_jobs_leave_their_pool_when_they_are_cancelled(make_user, slurm, lack):
    anyq = make_user(batch_pool("slurm"), slurm)
    with disks.small_disk("32M", inodes=300, at=anyq.mkdir(anyq.home / "state")) as disk:
        anyq.until_running(started := anyq.sh("sleep 600"))
        anyq.shim("sbatch", 'exec $real --hold "$@"')
        pending = anyq.sh("true")
        wait_until(lambda: len(slurm.run("squeue", "-h").stdout.splitlines()) == 2)
        if lack == "space":
            disk.fill()
        else:
            disk.fill_inodes()
        anyq("cancel", started, pending)
        wait_until(lambda: not slurm.run("squeue", "-h", "--states=RUNNING,PENDING").stdout)
        disk.free()
        for job in (started, pending):
            anyq.until_state(job, "cancelled")
        anyq.leave()
