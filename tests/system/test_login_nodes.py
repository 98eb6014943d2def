"""A home that several hosts share. A host here is a namespace with another host name."""

import os
import socket
import subprocess

import pytest

from anyq.paths import DEAD_S
from anyq.server.logout import ends_with_login
from tests.system.conftest import native_queue
from tests.system.user import GATED, LOCAL, batch_pool, is_alive, kill
from tests.testbed import wait_until

HERE = os.uname().nodename
LISTEN = '[server]\nlisten = "127.0.0.1"\n'


@pytest.fixture
def elsewhere():
    prefix = ["unshare", "--uts", "--map-current-user", "--keep-caps", "sh", "-c", 'hostname other && exec "$@"', "-"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a namespace with its own host name")
    return {"prefix": prefix}


def test_a_command_on_another_host_reaches_the_live_server(make_user, elsewhere):
    anyq = make_user(LISTEN + LOCAL)
    pid = anyq.json("server", "start")["pid"]
    assert anyq("run", "--", "echo", "hi", **elsewhere).stdout == "hi\n"
    assert anyq.json("server", "status", **elsewhere)["pid"] == pid
    assert "running already" in anyq("server", "start", "--foreground", status=1, **elsewhere).stderr
    assert anyq.log().count("serving") == anyq.log().count("listening") == 1
    anyq("server", "stop", **elsewhere)
    assert anyq.json("server", "start", **elsewhere)["host"] == "other"


def test_a_live_server_that_cannot_be_reached_is_left_alone(make_user, elsewhere):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        anyq = make_user(f'[server]\nlisten = "127.0.0.1:{taken.getsockname()[1]}"\n' + LOCAL)
        anyq("server", "start")
        assert f"the server runs on {HERE}, and cannot be reached" in anyq("jobs", status=1, **elsewhere).stderr
    assert anyq.log().count("serving") == 1


def test_a_command_takes_over_from_a_dead_server(make_user, elsewhere):
    anyq = make_user(LISTEN + LOCAL)
    job = anyq.sh(GATED)
    anyq.until_running(job)
    wait_until(lambda: kill(*(process.pid for process in anyq.processes())) or not anyq.processes())
    heartbeat = anyq.home / "state/heartbeat"
    os.utime(heartbeat, (0, heartbeat.stat().st_mtime - DEAD_S + 3))
    racers = [anyq.start("submit", "--", "true", **elsewhere) for _ in range(3)]
    assert sorted(int(racer.communicate()[0]) for racer in racers) == [2, 3, 4]
    assert (anyq.log().count("serving"), anyq.server()["host"]) == (2, "other")
    anyq.write("go", "")
    assert "out of contact" in anyq("why", job).stdout
    assert len(anyq.lines("starts")) == 1
    anyq("retry", "--force", job)
    assert [attempt["node"] for attempt in anyq.finish(job)["attempts"]] == [HERE, "other"]


def test_a_server_that_has_been_succeeded_stops(anyq):
    pid = anyq.json("server", "start")["pid"]
    (anyq.home / "state/new").symlink_to("other")
    (anyq.home / "state/new").replace(anyq.home / "state/owner")
    wait_until(lambda: not is_alive(pid))
    assert os.readlink(anyq.home / "state/owner") == "other"


def test_the_server_as_a_batch_job_that_renews_itself(make_user, slurm):
    anyq = make_user("[server]\nlogout_ends_processes = true\n" + batch_pool("slurm"), slurm)
    assert "anyq server start --in-pool slurm" in anyq("submit", "--", "sh", "-c", GATED).stderr
    anyq("server", "start", "--in-pool", "slurm", "--time", 10)
    wait_until(lambda: anyq.log().count("serving") >= 3)
    assert anyq("submit", "--", "true").stderr == ""
    anyq.write("go", "")
    anyq.finish(1, 2)
    assert len(anyq.lines("starts")) == 1
    wait_until(lambda: anyq("server", "stop") and not native_queue(slurm))
    assert not anyq.json("server", "status", status=1)["running"]


@pytest.mark.parametrize(
    ("settings", "cgroup", "expected"),
    [
        ("KillUserProcesses=yes\nKillExcludeUsers=", "0::/user.slice/user-5.slice/session-3.scope", True),
        ("KillUserProcesses=yes\nKillExcludeUsers=", "0::/user.slice/user-5.slice/user@5.service/a.scope", False),
        ("#KillUserProcesses=yes", "0::/user.slice/user-5.slice/session-3.scope", False),
    ],
)
def test_whether_logging_out_ends_the_server(tmp_path, settings, cgroup, expected):
    for path, text in {
        "etc/systemd/logind.conf.d/a.conf": f"[Login]\n{settings}\n",
        "proc/self/cgroup": cgroup,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert ends_with_login(str(tmp_path)) is expected
