"""A node that lacks disk space, processes or open files hands its tasks back, and loses no result."""

import contextlib
import os
import random
import resource
import subprocess

import psutil
import pytest

from anyq.server import bundle
from tests import disks, testbed
from tests.agent.rig import READY, WAITS, Rig, state
from tests.testbed import require_accounts


@pytest.fixture
def make(zipapp):
    with contextlib.ExitStack() as stack:

        def make(folder, prefix=(), zipapp=zipapp):
            stack.callback((rig := Rig(folder, zipapp, prefix=prefix)).close)
            return rig

        yield make


@pytest.fixture
def disk(tmp_path):
    """It has the agent's own folder."""
    (tmp_path / "agent").mkdir()
    with disks.small_disk(at=tmp_path / "agent") as disk:
        yield disk


def run_all(rig, attempts, script, **options):
    """As the server does: what comes back is assigned again once the node takes tasks."""
    waiting = list(attempts)
    causes = set()
    while waiting:
        rig.returned.clear()
        rig.assign(waiting, script, slots=len(waiting), **options)
        rig.until(lambda: set(attempts) <= rig.ends.keys() | set(rig.returned))
        causes |= {report["host_busy"] for report in rig.reports}
        waiting = rig.returned.copy()
        rig.until(lambda: rig.host_busy is None)
    assert {tuple(rig.ends[attempt][1:5:3]) for attempt in attempts} == {("exited", 0)}
    return causes - {None}


@pytest.mark.parametrize("fill", ["fill", "fill_inodes"])
def test_tasks_wait_while_the_agents_disk_is_full(disk, make, tmp_path, fill):
    rig = make(tmp_path)
    rig.run(1)
    getattr(disk, fill)()
    rig.assign([2, 3], "true", shape="other", slots=2)
    rig.until(lambda: len(rig.returned) == 2 and rig.host_busy)
    assert f"the disk that holds {disk.path}/journals is full" in rig.host_busy
    rig.send(kill=[1])
    assert rig.outcome_of(1) == "cancelled"
    disk.free()
    rig.until(lambda: rig.host_busy is None)
    run_all(rig, [2, 3], "true")


def test_tasks_wait_while_their_logs_cannot_be_made(rig):
    with disks.small_disk() as disk:
        disk.fill_inodes()
        options = {"logs": f"{disk.path}/logs", "command": {"stdout": "{logs}/{task}.out"}}
        rig.assign(range(1, 41), "echo $ANYQ_TASK_ID", **options)
        rig.until(lambda: len(rig.returned) == 40)
        assert (rig.ends, rig.closed["small"]) == ({}, 1)
        assert any(f"{disk.path}/logs is full" in (report["host_busy"] or "") for report in rig.reports)
        disk.free()
        rig.until(lambda: rig.host_busy is None)
        run_all(rig, [1, 2], "echo $ANYQ_TASK_ID", **options)
        assert (disk.path / "logs/2.out").read_text() == "2\n"


def test_a_task_that_fails_on_a_full_disk_is_told_so(rig):
    with disks.small_disk() as disk:
        rig.assign([1], "cat /dev/zero", command={"stdout": f"{disk.path}/out"})
        assert rig.end_of(1)[6] == f"it ended with status 1, and the disk that holds {disk.path}/out is full"


def test_a_result_outlives_its_agent_on_a_full_disk(disk, make, tmp_path):
    rig = make(tmp_path)
    missing = "x" * 200  # Naming them takes the result past the journal's last page.
    outputs = [f"{missing}{number}" for number in range(25)]
    script = f"cd {rig.folder}; {WAITS}"
    rig.run(1, script, command={"staging": {"outputs": outputs}}, logs=str(tmp_path / "logs"))
    spawner = rig.spawner_of(1)
    disk.fill()
    rig.kill_agent()
    rig.release(1)
    rig.until(lambda: state(spawner) in (None, psutil.STATUS_ZOMBIE))
    rig.start_agent()
    assert rig.end_of(1)[1:5:3] == ["broken", 0]


def test_a_task_whose_spawner_dies_on_a_full_disk_is_guarded_later(disk, make, tmp_path):
    rig = make(tmp_path)
    rig.run(1, f"{READY}; sleep 60")
    disk.fill_inodes()
    rig.kill_spawner_of(1)
    rig.send(kill=[1])
    rig.until(lambda: rig.host_busy)
    disk.free()
    assert (rig.outcome_of(1), rig.processes(1)) == ("cancelled", [])


def test_a_low_soft_limit_on_open_files_binds_only_the_tasks(make, tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    rig = make(tmp_path, ["prlimit", f"--nofile=40:{hard}"])
    assert run_all(rig, range(1, 21), '[ "$(ulimit -Sn)" = 40 ]') == set()


def test_tasks_wait_for_open_files(make, tmp_path):
    rig = make(tmp_path, ["prlimit", "--nofile=100:100"])
    assert run_all(rig, range(1, 41), "true") == {"the limit on open files is reached (ulimit -n)"}


@pytest.fixture
def limited(make):
    """An agent under `ulimit -u 40`, with a user id that nothing else has."""
    require_accounts()
    uid = random.randrange(100_000_000, 200_000_000)
    with testbed.shared_folder("root") as folder:
        folder.chmod(0o1777)
        previous = os.umask(0)
        try:
            zipapp = bundle.build(str(folder))
            os.chmod(zipapp, 0o644)
            prefix = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "prlimit", "--nproc=40"]
            rig = make(folder, prefix, zipapp)
        finally:
            os.umask(previous)
        yield rig


def test_tasks_wait_for_processes_and_can_fork(limited):
    causes = run_all(limited, range(1, 25), "sleep 0.1 | cat")
    assert causes == {"the limit on processes is reached (ulimit -u)"}


def test_a_task_waits_when_the_users_other_work_has_taken_every_process(limited):
    run_all(limited, [1], "true")
    uid = psutil.Process(limited.agent.pid).uids().real
    with contextlib.ExitStack() as others:
        for _ in range(40):
            others.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=uid, cwd="/"))
        limited.assign([2, 3], "true", slots=2)
        limited.until(lambda: len(limited.returned) == 2)
        assert any("ulimit -u" in (report["host_busy"] or "") for report in limited.reports)
    limited.until(lambda: limited.host_busy is None)
    run_all(limited, [2, 3], "true")
