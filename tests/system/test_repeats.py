"""A request whose answer is lost is sent again, and takes effect once."""

import asyncio
import contextlib
import subprocess
import time

import pytest

from anyq.server.signin.tokens import Grant, Tokens
from tests.system.relay import Relay
from tests.system.slurm_commands import shell_of
from tests.system.user import ANYQ, running
from tests.testbed import wait_until

with_and_without_restart = pytest.mark.parametrize("restarts", [False, True], ids=["same server", "next server"])


@contextlib.contextmanager
def losing_its_answer(anyq, request, command, restarts):
    """The body runs after the request has been carried out, and before it is repeated."""
    with Relay(anyq, request) as relay:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with running(subprocess.Popen(command, env=anyq.env | relay.env, **output)) as process:
            wait_until(relay.has_answer.is_set)
            yield process
            if restarts:
                anyq.kill_server()
                anyq("server", "start")
                wait_until(lambda: anyq.server()["agents"])
            relay.lose()
            process.said = process.communicate()[0]
            assert process.returncode == 0, process.said


@with_and_without_restart
def test_a_signal_arrives_once(anyq, restarts):
    shell = shell_of(anyq)
    traps = "trap 'echo USR1 >> heard' USR1; trap 'echo USR2 >> heard' USR2"
    job = shell.sbatch("", f"#!/bin/sh\n{traps}\necho ready > heard\nwhile :; do sleep 0.05; done\n")
    shell.until(job, "RUNNING")
    wait_until(lambda: anyq.lines("heard"))
    with losing_its_answer(anyq, "POST /imitated/actions", ["scancel", "-b", "-s", "USR1", job], restarts):
        wait_until(lambda: "USR1" in anyq.lines("heard"))
    shell(f"scancel -b -s USR2 {job}")
    wait_until(lambda: "USR2" in anyq.lines("heard"))
    assert anyq.lines("heard") == ["ready", "USR1", "USR2"]


@with_and_without_restart
def test_a_requeue_spares_the_attempt_that_it_led_to(anyq, restarts):
    shell = shell_of(anyq)
    job = shell.sbatch("--wrap 'echo >> starts; until [ -e go ]; do sleep 0.05; done'")
    shell.until(job, "RUNNING")
    wait_until(lambda: anyq.lines("starts"))
    with losing_its_answer(anyq, "POST /imitated/actions", ["scontrol", "requeue", job], restarts):
        anyq.until(1, lambda view: len(view["attempts"]) == 2 and view["state"] == "running")
    anyq.write("go", "")
    assert len(anyq.finish(1)["attempts"]) == 2


@pytest.mark.parametrize(("route", "ids"), [("/jobs/1/actions", ["1"]), ("/job-actions", ["1.0", "1.1"])])
def test_a_retry_runs_a_failing_task_once_more_even_across_a_restart(anyq, route, ids):
    job = anyq.sh("echo >> starts; exit 1", "--array", "0-1")
    anyq.finish(job, status=1)
    with losing_its_answer(anyq, f"POST {route}", [ANYQ, "retry", *ids], restarts=True) as command:
        anyq.finish(job, status=1)
    assert command.said.count("queued again") == len(ids)
    anyq.finish(job, status=1)
    assert len(anyq.lines("starts")) == 4


def test_a_release_does_not_undo_a_later_hold(anyq):
    job = anyq.sh("true", "--hold", "--cpus", 99)
    with losing_its_answer(anyq, "POST /jobs/1/actions", [ANYQ, "release", "1"], restarts=False):
        anyq("hold", job)
    assert anyq.json("show", job)["state"] == "held"


def test_a_stop_does_not_reach_the_next_server(anyq):
    anyq("server", "start")
    with losing_its_answer(anyq, "POST /server/stop", [ANYQ, "server", "stop"], restarts=False):
        wait_until(lambda: not (anyq.home / "state/owner").is_symlink())
        successor = anyq.json("server", "start")["pid"]
    assert anyq.server()["pid"] == successor


def test_a_repeated_token_replaces_the_one_that_never_arrived(tmp_path):
    now = time.time()
    grant = Grant(user="ana", name="", scopes=["read"], created_at=now, expires_at=now + 600, created_by="ana")
    other, _ = asyncio.run(Tokens(tmp_path / "tokens").create(grant, 2, "another request"))
    asyncio.run(Tokens(tmp_path / "tokens").create(grant, 2, "this request"))
    restarted = Tokens(tmp_path / "tokens")
    repeated, secret = asyncio.run(restarted.create(grant, 2, "this request"))
    assert list(restarted.grants()) == [other, repeated]
    assert restarted.identify(secret).user == "ana"


def test_a_token_is_made_and_revoked_once(make_service):
    site = make_service().start()
    create = [ANYQ, "token", "create", "--user", site.ana.account]
    with losing_its_answer(site.server, "POST /tokens", create, restarts=False):
        assert len(site.ana.json("token", "list")) == 1
    (token,) = site.ana.json("token", "list")
    (site.server.root / "relay.sock").unlink()
    with losing_its_answer(site.server, "DELETE /tokens", [ANYQ, "token", "revoke", token["id"]], restarts=False):
        assert not site.ana.json("token", "list")
