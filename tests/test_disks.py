"""The helpers in disks.py cause the faults that other tests rely on, and leave nothing behind."""

import subprocess
from pathlib import Path

import pytest

from tests import disks
from tests.testbed import wait_until


def is_mounted(path):
    return f" {path} " in Path("/proc/self/mounts").read_text()


@pytest.mark.parametrize("fill", [disks.SmallDisk.fill, disks.SmallDisk.fill_inodes])
def test_a_small_disk_is_full_until_it_is_freed(fill):
    with disks.small_disk("1M", inodes=50) as disk:
        fill(disk)
        with pytest.raises(OSError, match="No space left"):
            (disk.path / "file").write_text("x")
        disk.free()
        (disk.path / "file").write_text("x")
    assert not is_mounted(disk.path)


def test_a_hung_mount_answers_when_it_is_released():
    with disks.hanging_mount() as mount:
        (mount.path / "file").write_text("old")
        mount.hang()
        reader = subprocess.Popen(["cat", mount.path / "file"], stdout=subprocess.PIPE)
        wait_until(mount.waiting)
        (mount.backing / "file").write_text("new")
        mount.release()
        assert reader.communicate()[0] == b"new"


def test_a_mount_that_is_left_hanging_is_removed_and_blocks_nobody(tmp_path):
    with disks.hanging_mount(at=tmp_path) as mount:
        mount.hang()
        reader = subprocess.Popen(["ls", mount.path])
        wait_until(mount.waiting)
    wait_until(lambda: reader.poll() is not None)
    assert not is_mounted(tmp_path)
