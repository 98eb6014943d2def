"""Real file systems in trouble: one that is full, and one that does not answer. Both need the right to mount."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from tests import testbed
from tests.testbed import wait_until


@contextlib.contextmanager
def _mounted(kind, path, options):
    done = subprocess.run(["mount", "-t", kind, "-o", options, kind, path], capture_output=True, text=True)
    if done.returncode != 0:
        testbed.unavailable(f"needs the right to mount {kind}: {done.stderr.splitlines()[0]}")
    try:
        yield
    finally:
        _unmount(path)


def _unmount(path):
    """Detach the mount even if it is in use, and without asking its file system anything."""
    subprocess.run(["umount", "--lazy", "--no-canonicalize", path], check=True)


@contextlib.contextmanager
def _mount_point(at):
    if at is not None:
        yield Path(at)
        return
    with testbed.shared_folder("root") as folder:
        yield folder


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


class SmallDisk:
    """A tmpfs at `path`. When it is full, a file can still grow to the end of its last 4 KiB page."""

    def __init__(self, path):
        self.path = path
        self._filler = path / ".filler"

    def fill(self):
        """Take every free byte."""
        self._filler.mkdir(exist_ok=True)
        with open(self._filler / "bytes", "ab", buffering=0) as file, _until_full():
            while True:
                file.write(bytes(1 << 20))

    def fill_inodes(self):
        """Take every free inode."""
        self._filler.mkdir(exist_ok=True)
        with _until_full():
            for number in itertools.count():
                (self._filler / str(number)).touch()

    def free(self):
        """Give back what `fill` and `fill_inodes` took."""
        shutil.rmtree(self._filler)


@contextlib.contextmanager
def small_disk(size="16M", inodes=2000, *, at=None):
    """Mount a `SmallDisk` on a new folder that all can write, or on the empty folder `at`, with its owner and mode."""
    testbed.require_namespaces()
    with _mount_point(at) as path:
        folder = path.stat()
        mode = 0o1777 if at is None else folder.st_mode & 0o7777
        options = f"size={size},nr_inodes={inodes},mode={mode:o},uid={folder.st_uid},gid={folder.st_gid}"
        with _mounted("tmpfs", path, options):
            yield SmallDisk(path)


class HangingMount:
    """A FUSE mount at `path` of the ordinary folder `backing`, which can be read and written while the mount hangs.

    As on a hard NFS mount, a process that waits for it ends only on a fatal signal.
    """

    def __init__(self, path, backing, daemon, connection):
        self.path = path
        self.backing = backing
        self._daemon = daemon
        self._connection = connection

    def hang(self):
        """From now on every call on `path` or beneath it blocks, also in the test's own process."""
        self._daemon.suspend()
        wait_until(lambda: self._daemon.status() == psutil.STATUS_STOPPED)

    def release(self):
        self._daemon.resume()

    def waiting(self):
        """The number of calls that the mount has not answered."""
        return int((self._connection / "waiting").read_text())


@contextlib.contextmanager
def hanging_mount(*, at=None):
    """Mount a `HangingMount` that all can write on a new folder, or on the empty folder `at`. It answers at first."""
    testbed.require_namespaces()
    testbed.require_programs("bindfs")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        testbed.unavailable("needs /dev/fuse")
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(_mount_point(at))
        backing = stack.enter_context(testbed.shared_folder("root"))
        backing.chmod(0o1777)
        connections = stack.enter_context(testbed.shared_folder("root"))
        stack.enter_context(_mounted("fusectl", connections, "ro"))

        # The kernel must cache nothing, or some calls would not hang. A killed test run takes the daemon with it.
        uncached = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
        command = ["setpriv", "--pdeathsig", "KILL", "bindfs", "-f", "-o", uncached, backing, path]
        daemon = stack.enter_context(psutil.Popen(command, stdin=subprocess.DEVNULL))
        stack.callback(daemon.kill)  # This fails any call that still waits.
        wait_until(lambda: path.is_mount() or daemon.poll() is not None)
        assert path.is_mount(), "bindfs could not mount"
        stack.callback(_unmount, path)
        stack.callback(daemon.resume)
        yield HangingMount(path, backing, daemon, connections / str(os.minor(path.stat().st_dev)))
