"""The scripts in testbed/ never lead a command to anything but their own bed."""

import select
import socket
import subprocess

import psutil
import pytest

from tests import testbed
from tests.system.user import kill


def script(system, verb, folder):
    return subprocess.run([testbed.ROOT / "testbed" / system, verb, folder], capture_output=True, text=True)


def recorded_pid(bed, daemon):
    return int((bed.folder / f"{daemon}.pid").read_text().split()[0])


def assert_env_fails(system, folder, reason):
    done = script(system, "env", folder)
    assert done.returncode == 1
    assert reason in done.stderr
    assert subprocess.run(["bash", "-c", 'eval "$0"', done.stdout]).returncode == 1


@pytest.mark.parametrize("system", testbed.INSTALLED)
def test_env_fails_for_a_bed_that_was_never_started(system, tmp_path):
    assert_env_fails(system, tmp_path, str(tmp_path))


@pytest.mark.parametrize(
    ("system", "daemon"),
    [("slurm", "big2"), ("gridengine", "execd"), ("sshd", "sshd"), ("kdc", "kdc"), ("vm", "libvirtd")],
)
def test_env_fails_once_a_daemon_has_died_and_works_after_another_start(system, daemon):
    with testbed.started(system) as bed:
        kill(recorded_pid(bed, daemon))
        assert_env_fails(system, bed.folder, f"{daemon} is not running")
        assert script(system, "start", bed.folder).returncode == 0
        assert testbed.environment(system, bed.folder) == bed.env


def test_env_fails_when_htcondors_master_has_no_schedd():
    with testbed.started("htcondor") as bed:
        master = psutil.Process(recorded_pid(bed, "master"))
        (schedd,) = [child for child in master.children() if child.name() == "condor_schedd"]
        bed.run("condor_off", "-fast", "-daemon", "schedd", root=True)
        testbed.wait_until(lambda: not schedd.is_running())
        assert_env_fails("htcondor", bed.folder, "schedd is not running")


def test_env_does_not_take_another_process_with_the_same_pid_for_the_daemon(tmp_path):
    (tmp_path / "sshd.pid").write_text(f"{psutil.Process().pid} 1\n")
    assert_env_fails("sshd", tmp_path, "sshd is not running")


def test_start_sends_nothing_to_a_port_that_is_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        (tmp_path / "port").write_text(str(port))
        done = script("gridengine", "start", tmp_path)
        assert done.returncode == 1
        assert "is in use" in done.stderr
        assert select.select([listener], [], [], 0)[0] == []
