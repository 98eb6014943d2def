"""A later attempt keeps what the one before it printed."""

import os
from pathlib import Path

import pytest

from anyq.agent import earlier_output


@pytest.fixture
def attempt(rig):
    """Runs an attempt of task 0, and gives what is then kept of each earlier one's standard output."""
    logs = str(rig.folder / "logs")

    def run(number, script, stdout, **command):
        command = {"argv": ["/bin/sh", "-c", script], "cwd": str(rig.folder), "stdout": stdout, **command}
        recipe = {"job": 1, "alias": 1, "logs": logs, "command": command, "environment": {}, "keep_since": 1000}
        rig.send(recipes={"key": recipe}, assign=[["s", "key", [[number, 0, 0, 0, None]]]], open={"s": [1, 0, False]})
        rig.end_of(number)
        kept = {
            earlier: earlier_output.find(logs, 0, "stdout", stdout, earlier, earlier + 1) for earlier in range(number)
        }
        return {earlier: Path(path).read_bytes() for earlier, path in kept.items() if path}

    return run


@pytest.mark.parametrize("stdout", ["{logs}/0.out", "named"])
def test_each_attempt_has_its_own_output(attempt, rig, stdout):
    attempt(1, "echo one", stdout)
    attempt(2, "true", stdout)
    attempt(3, "echo three", stdout)
    attempt(4, "echo never", stdout, refusal="it must not start")
    assert attempt(5, "echo five", stdout) == {1: b"one\n", 3: b"three\n"}
    assert (rig.folder / stdout.format(logs="logs")).read_text() == "five\n"


def test_a_named_file_stays_the_same_file(attempt, rig):
    (rig.folder / "link").symlink_to("target")
    attempt(1, "echo one", "link")
    inode = (rig.folder / "target").stat().st_ino
    assert attempt(2, "echo two", "link") == {1: b"one\n"}
    assert ((rig.folder / "target").stat().st_ino, (rig.folder / "target").read_text()) == (inode, "two\n")


def test_a_large_file_is_kept_beside_itself(attempt, rig):
    size = earlier_output.MAX_COPIED_BYTES + 1
    attempt(1, f"truncate -s {size} out", "out")
    assert len(attempt(2, "echo two", "out")[1]) == size
    (aside,) = rig.folder.glob("out.before-2.*")
    assert (aside.stat().st_size, (rig.folder / "out").read_text()) == (size, "two\n")


def test_a_file_from_before_the_job_or_one_that_is_appended_to_is_not_copied(attempt, rig):
    (rig.folder / "out").write_text("another job's\n")
    os.utime(rig.folder / "out", (0, 0))
    assert attempt(1, "echo one", "out") == {}
    assert attempt(2, "echo two", "out", append=True) == {}
    assert (rig.folder / "out").read_text() == "one\ntwo\n"
