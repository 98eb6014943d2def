"""A file system that is slow or does not answer, or a pipe that nobody reads, is one task's trouble."""

import os

import psutil
import pytest

from tests import disks
from tests.agent.rig import READY, state


@pytest.fixture
def mount(rig):
    with disks.hanging_mount() as mount:
        yield mount


def staged(*inputs):
    return {"staging": {"inputs": [str(path) for path in inputs], "outputs": []}}


def test_time_limits_and_cancelling_hold_on_a_hung_mount(rig, mount):
    program = mount.backing / "program"
    program.write_text(f"#!/bin/sh\ntouch {rig.folder}/ran\n")
    program.chmod(0o755)
    rig.run(20, command={"stderr": str(mount.path / "errors")})
    spawner = rig.spawner_of(20)
    mount.hang()
    commands = [
        {"cwd": str(mount.path)},
        {"stdout": str(mount.path / "out")},
        {"argv": [str(mount.path / "program")]},
        staged(mount.path / "program"),
    ]
    for number, command in enumerate(commands):
        rig.assign([number + 1], "touch ran", shape=f"limited {number}", command=command, time_s=1)
        rig.assign([number + 11], "touch ran", shape=f"unlimited {number}", command=command)
    rig.until(lambda: mount.waiting() >= 8)
    rig.send(kill=[11, 12, 13, 14, 20])
    rig.assign([30], "true", shape="other")
    assert rig.outcome_of(30) == "exited"

    assert [rig.outcome_of(attempt) for attempt in (11, 12, 13, 14, 20)] == ["cancelled"] * 5
    assert [rig.outcome_of(attempt) for attempt in (1, 2, 3, 4)] == ["timed out"] * 4
    assert "file system that does not answer" in rig.ends[1][6]
    mount.release()
    agent = psutil.Process(rig.agent.pid)
    rig.until(lambda: state(spawner) is None and len(agent.children(recursive=True)) <= 1 and not mount.waiting())
    assert not rig.has("ran")
    assert not (mount.backing / "ran").exists()


def test_a_short_task_on_a_hung_mount_holds_up_none_beside_it(rig, mount):
    for number in range(1, 61):
        (rig.folder / f"in.{number}").symlink_to(mount.path / "input" if number == 4 else os.devnull)
    (mount.backing / "input").touch()
    mount.hang()
    rig.assign(range(1, 61), "echo $ANYQ_TASK_ID >> ran", command={"stdin": "in.{task}"})
    rig.until(lambda: mount.waiting() and len(rig.ends) == 3)
    rig.send(open={"small": [1, 0, False]})
    rig.until(lambda: len(rig.ends) == 59)
    mount.release()
    assert rig.outcome_of(4) == "exited"
    assert sorted(map(int, (rig.folder / "ran").read_text().split())) == list(range(1, 61))
    assert sum(len(report["ended"]) for report in rig.reports) == 60


def test_a_task_that_outlasts_sigkill_still_ends(rig, mount):
    """A call that the file system has taken, and does not answer, cannot be killed."""
    (mount.backing / "inner").mkdir()
    with disks.hanging_mount(at=mount.backing / "inner") as inner:
        inner.hang()
        rig.assign([1], f"[ -e {mount.path}/inner/file ]; touch ran")
        rig.until(inner.waiting)
        (shell,) = rig.processes(1)
        rig.send(evict=[[1, 15, 0]])
        assert (rig.outcome_of(1), state(shell)) == ("evicted", psutil.STATUS_DISK_SLEEP)
        rig.assign([2], "true")
        assert rig.outcome_of(2) == "exited"
    rig.until(lambda: state(shell) in (None, psutil.STATUS_ZOMBIE))
    assert not rig.has("ran")


def test_copying_inputs_does_not_count_against_the_time_limit(rig, mount):
    (mount.backing / "input").touch()
    mount.hang()
    rig.assign([1], "sleep 0.2", command=staged(mount.path / "input"), time_s=2)
    rig.until(mount.waiting)
    rig.assign([2], "sleep 60", shape="clock", time_s=2)
    assert rig.outcome_of(2) == "timed out"
    mount.release()
    assert rig.end_of(1)[1:5:3] == ["exited", 0]


def test_a_task_is_cancelled_while_its_inputs_are_copied(rig, mount):
    (mount.backing / "input").touch()
    mount.hang()
    rig.assign([1], f"touch {rig.folder}/ran", command=staged(mount.path / "input"))
    rig.until(mount.waiting)
    rig.send(kill=[1])
    rig.catch_up()
    mount.release()
    assert rig.end_of(1)[1:5:3] == ["cancelled", None]
    assert not rig.has("ran")


def test_a_task_whose_errors_nobody_reads_any_more_can_be_cancelled(rig):
    os.mkfifo(rig.folder / "pipe")
    reader = os.open(rig.folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    rig.run(1, f"{READY}; sleep 60", command={"stderr": "pipe"})
    os.close(reader)
    rig.send(kill=[1])
    assert rig.end_of(1)[1:6:4] == ["cancelled", 15]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_pipe_without_a_reader_is_named(rig, stream):
    os.mkfifo(rig.folder / "pipe")
    rig.assign([1], "true", command={stream: "pipe"})
    assert rig.outcome_of(1) == "broken"
    assert "pipe: it is a named pipe that nothing reads" in rig.ends[1][6]
