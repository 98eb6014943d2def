"""Real batch systems for tests, started with the scripts in testbed/."""

import contextlib
import functools
import glob
import importlib.util
import os
import pwd
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USER = "tbuser1"  # HTCondor lets no job belong to root.
ACCOUNTS = (USER, "tbuser2", "tbuser3")
PREFIX = Path(os.environ.get("TESTBED_PREFIX", "/opt/testbed"))
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# What each bed's `install` leaves: programs on PATH, and patterns of absolute paths.
INSTALLED = {
    "container": ["podman", "runc", "newuidmap", "busybox", f"{PREFIX}/apptainer/bin/apptainer"],
    "gridengine": [
        "qconf",
        "/usr/lib/gridengine/sge_qmaster",
        "/usr/lib/gridengine/sge_execd",
        f"{PREFIX}/loopback.so",
    ],
    "htcondor": [f"{PREFIX}/htcondor-*/version"],
    "kdc": ["krb5kdc", "kadmin.local", "kinit"],
    "postgresql": ["/usr/lib/postgresql/*/bin/postgres"],
    "slurm": ["slurmctld", "slurmd", "sbatch", "munged"],
    "sshd": ["sshd", "ssh", "ip"],
    "sudo": ["sudo"],
    "vm": ["libvirtd", "virsh", f"{PREFIX}/vm/guest.qcow2"],
}
ACCOUNTING = ["slurmdbd", "mariadbd"]
beds_are_wanted = True  # --fast turns this off.


def wait_until(condition, timeout_s=90):
    """Return the first true value of `condition()`."""
    began_at = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began_at
        assert waited_s < timeout_s, f"still false after {timeout_s} s"
        time.sleep(min(0.5, 0.05 + waited_s / 8))  # Asking takes cores from what is awaited.
    return value


def unavailable(reason):
    """Skip a test that lacks a program or a privilege, or fail it if ANYQ_REQUIRE_TESTBED is set."""
    (pytest.fail if os.environ.get("ANYQ_REQUIRE_TESTBED") else pytest.skip)(reason)


def _succeeds(*argv, **options):
    try:
        return subprocess.run(argv, cwd="/", capture_output=True, **options).returncode == 0
    except OSError:
        return False


def _identity(user):
    return {"user": user, "group": pwd.getpwnam(user).pw_gid, "extra_groups": []}


@functools.cache
def _why_no_accounts():
    if os.geteuid() != 0 or not set(ACCOUNTS) <= {account.pw_name for account in pwd.getpwall()}:
        return "needs root and the test bed's accounts: see testbed/README.md"
    if not _succeeds(sys.executable, "-c", "import anyq.spec", **_identity(USER)):
        return f"needs a Python and a checkout that {USER} can read: `.ci/run` arranges that"
    return None


def require_accounts():
    if reason := _why_no_accounts():
        unavailable(reason)


def require_programs(*names):
    for name in names:
        if not shutil.which(name, path=PATH):
            unavailable(f"needs the program {name}: see testbed/README.md")


def require_namespaces():
    """Root in a container often has no right to make them, or to mount."""
    if os.geteuid() != 0 or not _succeeds("unshare", "--mount", "--net", "--uts", "true"):
        unavailable("needs root, with the right to make namespaces")


def as_user(user=USER):
    """Keyword arguments that make `subprocess` run a command as `user`."""
    require_accounts()
    return _identity(user)


@dataclass
class Bed:
    """A running batch system. `env` is all that its client commands need."""

    folder: Path
    env: dict

    def run(self, *argv, root=False, check=True, env=None, cwd="/", **options):
        who = {} if root else as_user()
        env = {"HOME": pwd.getpwnam(USER).pw_dir, "USER": USER, "LANG": "C.UTF-8", **self.env, **(env or {})}
        done = subprocess.run(argv, env=env, cwd=cwd, capture_output=True, text=True, timeout=120, **who, **options)
        assert not check or done.returncode == 0, f"{argv}: {done.stdout}{done.stderr}"
        return done


def _is_installed(system, accounting):
    if system == "sudo" and "\nanyq-users:" not in Path("/etc/group").read_text():
        return False
    needed = INSTALLED[system] + (ACCOUNTING if accounting else [])
    return all(glob.glob(name) if name.startswith("/") else shutil.which(name, path=PATH) for name in needed)


def _host_name_is_loopback():
    try:
        return socket.gethostbyname(socket.gethostname()) == "127.0.0.1"
    except OSError:
        return False


def _require_bed(system, accounting):
    if not beds_are_wanted:
        pytest.skip("--fast starts no test bed")
    if os.geteuid() != 0 or not _is_installed(system, accounting):
        setting = "TESTBED_SACCT=1 " if system == "slurm" else ""
        unavailable(f"needs the {system} test bed: on Debian 12, as root, run `{setting}testbed/{system} install`")
    require_accounts()
    if system == "container":
        require_namespaces()
    if system == "slurm" and not _host_name_is_loopback():
        unavailable("needs /etc/hosts to map this host's name to 127.0.0.1: Slurm binds to that name")
    if system == "vm" and not importlib.util.find_spec("libvirt"):
        unavailable("needs the extra `libvirt`")


def environment(system, folder):
    """The variables that lead a system's client commands to the bed in `folder`."""
    exports = ["bash", "-c", 'eval "$("$0" env "$1")" && env -0', ROOT / "testbed" / system, folder]
    listing = subprocess.run(exports, env={"PATH": PATH}, check=True, stdout=subprocess.PIPE, text=True).stdout
    variables = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    return {name: value for name, value in variables.items() if name not in ("PWD", "SHLVL", "_")}


@contextlib.contextmanager
def started(system, local_conf="", accounting=False):
    """Start a private `system`. Without one the test is skipped, or fails if ANYQ_REQUIRE_TESTBED is set."""
    _require_bed(system, accounting)
    script = ROOT / "testbed" / system
    with shared_folder(owner="root") as folder, _ports() as port:
        (folder / "port").write_text(str(port))
        (folder / "local.conf").write_text(local_conf)
        env = {**os.environ, "PATH": PATH, "TESTBED_SACCT": "1" if accounting else ""}
        try:
            subprocess.run([script, "start", folder], env=env, check=True)
            yield Bed(folder, environment(system, folder))
        finally:
            subprocess.run([script, "stop", folder], env=env, check=True)


@contextlib.contextmanager
def _ports():
    """The first of 20 ports that no other bed has, in this test run or another."""
    for first in random.sample(range(20_000, 32_000, 20), 600):
        with contextlib.ExitStack() as reservation:
            try:
                reservation.enter_context(socket.create_server(("127.0.0.1", first + 19)))
                for port in range(first, first + 19):
                    socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield first
            return


@contextlib.contextmanager
def shared_folder(owner=USER):
    """A folder that the test bed's accounts can reach, which pytest's own are not."""
    is_ours = os.geteuid() == (0 if owner == "root" else owner)
    if not is_ours:
        require_accounts()
    folder = Path(tempfile.mkdtemp(prefix="anyq-", dir="/tmp"))
    try:
        folder.chmod(0o755)
        shutil.chown(folder, owner)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
