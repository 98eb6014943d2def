"""Docker, with a stand-in for its client that records how it is called. No daemon is involved."""

import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.agent.rig import state
from tests.containers.conftest import TERMS

STAND_IN = """#!/bin/sh
cd "$(dirname "$0")"
printf '%s\\n' "$@" > "$1.arguments"
[ "$1" = run ] || exit 0
for each; do case $each in --env-file=*) cp "${each#*=}" variables ;; esac; done
touch started
while [ -e stay ]; do sleep 0.05; done
"""


@pytest.fixture
def docker(make_node, tmp_path):
    (tmp_path / "docker").write_text(STAND_IN)
    (tmp_path / "docker").chmod(0o755)
    node = make_node("docker", "root", SimpleNamespace(user="root", who={}, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}))
    node.recorded = lambda name: (tmp_path / name).read_text().splitlines()
    return node


def test_it_is_told_the_user_the_limits_and_the_gpus(docker):
    docker.send(terms=TERMS | {"cgroups": False})
    docker.output_of(
        container="docker://debian:12",
        command={"argv": ["id", "-u"]},
        cpus=2,
        memory_mib=300,
        gpus=1,
        environment={"A": "b"},
    )
    arguments = docker.recorded("run.arguments")
    assert arguments[-4:] == ["--", "debian:12", "id", "-u"]
    expected = {"--rm", "--init", f"--user={os.geteuid()}:{os.getegid()}", "--security-opt=no-new-privileges"}
    assert expected | {"--memory=300m", "--cpu-shares=2048", "--pids-limit=200", '--gpus="device=0"'} <= set(arguments)
    assert {"A=b", "CUDA_VISIBLE_DEVICES=0"} <= set(docker.recorded("variables"))
    *removal, name = docker.recorded("rm.arguments")
    assert removal == ["rm", "--force"]
    assert f"--name={name}" in arguments


def test_processes_that_a_daemon_started_are_suspended_and_ended(docker, tmp_path):
    (tmp_path / "stay").touch()
    docker.assign([1], "true")
    docker.until((tmp_path / "started").exists)
    variables = dict(line.split("=", 1) for line in docker.recorded("variables"))
    with subprocess.Popen(["/bin/sleep", "300"], env=variables) as inside:
        docker.suspend(1)
        assert state(psutil.Process(inside.pid)) == psutil.STATUS_STOPPED
        docker.send(kill=[1])
        assert docker.outcome_of(1) == "cancelled"
        assert inside.wait(5) < 0
