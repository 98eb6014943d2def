"""Agents that are started by hand."""

import os
import shutil
import signal
import socket
import subprocess

import pytest

from tests import testbed
from tests.system.user import AGENTS, GATED, agent, running
from tests.testbed import wait_until


def test_an_agent_joins_works_and_leaves_when_interrupted(make_user):
    anyq = make_user(AGENTS)
    assert "no agent is connected" in anyq("submit", "--array", "1-3", "--", "sh", "-c", GATED).stderr
    with agent(anyq, "one") as process:
        anyq.until_running(1, 2)
        process.send_signal(signal.SIGINT)
        anyq.write("go", "")
        assert process.wait() == 0
    assert anyq.json("show", 1)["counts"] == {"done": 2, "queued": 1}
    wait_until(lambda: not anyq.json("nodes"))


@pytest.mark.parametrize("grace", [False, True])
def test_an_agent_that_is_cut_off(make_user, grace):
    """The server stops, and comes back on another port: that is as good as a broken network."""
    anyq = make_user(AGENTS + "disconnect_grace = 1\n" * grace)
    job = anyq.sh(GATED)
    with agent(anyq, "one"):
        anyq.until_running(job)
        port = (anyq.home / "state/keys/port").read_text()
        with socket.create_server(("127.0.0.1", 0)) as spare:
            other_port = spare.getsockname()[1]
        anyq.configure((AGENTS + "disconnect_grace = 1\n" * grace).replace("127.0.0.1", f"127.0.0.1:{other_port}"))
        anyq("server", "stop")
        with agent(anyq, "two"):
            anyq.until_why(job, "out of contact")
            anyq("run", "--", "true")
            assert len(anyq.lines("starts")) == 1
            if grace:
                wait_until(lambda: len(anyq.lines("starts")) == 2)
            anyq.write("go", "")
            wait_until(lambda: anyq.lines("ends"))
            if not grace:
                anyq.configure(AGENTS.replace("127.0.0.1", f"127.0.0.1:{port}"))
                anyq("server", "stop")
            attempts = anyq.finish(job)["attempts"]
    assert [(each["node"], each["state"]) for each in attempts] == (
        [("one", "lost"), ("two", "exited")] if grace else [("one", "exited")]
    )
    assert len(anyq.lines("ends")) == 1


def test_a_node_that_fails_everything_is_quarantined_but_not_for_a_broken_job(make_user):
    anyq = make_user(AGENTS)
    anyq.write("job", '#!/bin/sh\n#SBATCH -o /dev/null\n[ "$SLURMD_NODENAME" != "$1" ] && [ "$1" != all ]\n')
    with agent(anyq, "good"), agent(anyq, "bad"):
        wait_until(lambda: len(anyq.json("nodes")) == 2)
        view = anyq.finish(anyq.submit("--array", "1-100", "job", "all"), status=1)
        assert (view["counts"], len(view["attempts"]), anyq.json("pools")[0]["quarantined"]) == (
            {"failed": 100},
            100,
            {},
        )
        assert anyq.finish(anyq.submit("--array", "1-500", "job", "bad"))["counts"] == {"done": 500}
        assert "of jobs that work elsewhere" in anyq.json("pools")[0]["quarantined"]["bad"]


def test_the_one_file_agent_on_a_bare_python_3_9_with_files_staged(make_user):
    python = os.environ.get("ANYQ_OLD_PYTHON") or shutil.which("python3.9")
    if not python or subprocess.run([python, "-c", ""], capture_output=True).returncode:
        testbed.unavailable("needs Python 3.9 in ANYQ_OLD_PYTHON")
    anyq = make_user(AGENTS)
    anyq("token", "lab.pyz")
    assert (anyq.work / "lab.pyz").stat().st_mode & 0o077 == 0
    (hidden,) = (anyq.home / "state").glob("agent-*.pyz")
    hidden.rename(hidden.with_suffix(".hidden"))  # By this file an agent knows that it is on the server's machine.
    command = [python, "-I", "-S", "lab.pyz", "--folder", str(anyq.root / "far"), "--hours", "1"]
    with running(subprocess.Popen(command, cwd=anyq.work, env=anyq.env | {"HOME": "/far"})):
        anyq.write("in", "data\n")
        done = anyq("run", "--input", "in", "--time", "1m", "--", "sh", "-c", "cp in out; echo $HOME; pwd")
        assert done.stdout.startswith(f"/far\n{anyq.root}/far/")
        assert anyq.lines("out") == ["data"]
        assert anyq("run", "--", "pwd").stdout == f"{anyq.work}\n"
        job = anyq.sh("true", "--time", "2h")
        anyq.finish(anyq.sh("true"))
        assert anyq.json("show", job)["state"] == "queued"
