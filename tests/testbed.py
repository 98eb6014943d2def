"""Real batch systems for tests, started with the scripts in testbed/."""

import contextlib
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


def as_user(user=USER):
    """Keyword arguments that make `subprocess` run a command as `user`."""
    return {"user": user, "group": pwd.getpwnam(user).pw_gid, "extra_groups": []}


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


def _obstacle(system, accounting):
    prefix = Path(os.environ.get("TESTBED_PREFIX", "/opt/testbed"))
    installed = {
        "slurm": shutil.which("slurmctld"),
        "htcondor": any(prefix.glob("htcondor-*/version")),
        "gridengine": shutil.which("qconf") and (prefix / "loopback.so").exists(),
        "kdc": shutil.which("krb5kdc", path="/usr/sbin"),
        "postgresql": any(Path("/usr/lib/postgresql").glob("*/bin/postgres")),
        "sudo": shutil.which("sudo") and "anyq-users:" in Path("/etc/group").read_text(),
        "sshd": os.path.exists("/usr/sbin/sshd") and shutil.which("ssh"),
        "vm": (prefix / "vm/guest.qcow2").exists(),
    }[system]
    if os.geteuid() != 0 or not installed or (accounting and not shutil.which("slurmdbd")):
        return f"needs a real {system}: on Debian 12, as root, run `TESTBED_SACCT=1 testbed/{system} install`"
    try:
        subprocess.run([sys.executable, "-c", "import anyq.spec"], cwd="/", check=True, **as_user())
    except (OSError, KeyError, subprocess.CalledProcessError):
        return f"needs a Python and a checkout that {USER} can read: `.ci/run` arranges that"
    return None


@contextlib.contextmanager
def started(system, local_conf="", accounting=False):
    """Start a private `system`. Without one the test is skipped, or fails if ANYQ_REQUIRE_TESTBED is set."""
    if obstacle := _obstacle(system, accounting):
        unavailable(obstacle)
    script = ROOT / "testbed" / system
    with shared_folder(owner="root") as folder, _ports() as port:
        (folder / "port").write_text(str(port))
        (folder / "local.conf").write_text(local_conf)
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        options = {"env": {**os.environ, **env, "TESTBED_SACCT": "1" if accounting else ""}, "check": True}
        try:
            subprocess.run([script, "start", folder], **options)
            exports = ["bash", "-c", 'eval "$("$0" env "$1")" && env -0', script, folder]
            listing = subprocess.run(exports, env=env, check=True, capture_output=True, text=True).stdout
            variables = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
            yield Bed(folder, {name: value for name, value in variables.items() if name not in ("PWD", "SHLVL", "_")})
        finally:
            subprocess.run([script, "stop", folder], **options)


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
    folder = Path(tempfile.mkdtemp(prefix="anyq-", dir="/tmp"))
    try:
        folder.chmod(0o755)
        shutil.chown(folder, owner)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
