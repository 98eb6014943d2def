"""Containers under an agent that runs as root, switches user and enforces limits."""

import pwd
import shlex
from pathlib import Path

import pytest

from tests import testbed
from tests.agent.rig import WAITS
from tests.containers.conftest import TERMS, Store


@pytest.fixture(params=["podman root", f"podman {testbed.USER}", f"apptainer {testbed.USER}"])
def confined(request, make_node, images):
    runtime, user = request.param.split()
    store = Store(images, user)
    with testbed.shared_folder(owner="root") as wrappers:
        # A switch of user drops the variables that say where the test bed's store is.
        exports = " ".join(shlex.quote(f"{name}={value}") for name, value in store.env.items())
        (wrappers / runtime).write_text(f'#!/bin/sh\nexec env {exports} {runtime} "$@"\n')
        (wrappers / runtime).chmod(0o755)
        node = make_node(runtime, user, store, as_root={"PATH": f"{wrappers}:/usr/bin:/bin"})
        if "memory" not in node.hello["facts"]["cgroups"]:
            pytest.skip("needs a memory cgroup that it may divide")
        node.send(terms=TERMS)
        node.identity = {"user": user, "is_shared": user != "root"}
        yield node


def test_it_runs_as_the_owner_and_is_frozen_with_the_task(confined):
    confined.run(1, f"id -u; {WAITS}", memory_mib=200, **confined.identity)
    confined.suspend(1)
    for each in confined.processes(1):
        assert "anyq" in Path(f"/proc/{each.pid}/cgroup").read_text()
    confined.send(resume=[1])
    confined.release(1)
    assert (confined.end_of(1)[4], int(confined.read("out"))) == (0, pwd.getpwnam(confined.store.user).pw_uid)
    confined.assert_nothing_left(1)


def test_a_task_that_outgrows_its_memory_is_ended_and_reported(confined):
    confined.assign([1], "exec dd if=/dev/zero of=/dev/null bs=600M count=1", memory_mib=150, **confined.identity)
    assert "ran out of memory" in confined.end_of(1)[6]
    assert not confined.has("oom")
    confined.assert_nothing_left(1)
