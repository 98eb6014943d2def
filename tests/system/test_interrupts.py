"""However a command that submits is cut short, its job is cancelled or its id is shown."""

import os
import signal
import subprocess

import pytest

from tests.system.relay import Relay
from tests.system.slurm_commands import shell_of
from tests.system.user import ANYQ, running
from tests.testbed import wait_until

with_each_signal = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
CHATTY = ("--", "sh", "-c", "while :; do echo more; sleep 0.05; done")


def start(anyq, command, env=None):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return running(subprocess.Popen(command, cwd=anyq.work, env=anyq.env | (env or {}), **output))


def interrupted_before_the_receipt(anyq, command, number):
    """Its standard output and error."""
    anyq("server", "start")
    with Relay(anyq, "POST /jobs") as relay, start(anyq, command, relay.env) as process:
        wait_until(relay.has_answer.is_set)
        process.send_signal(number)
        process.send_signal(number)  # As `timeout` does.
        relay.deliver()
        printed = process.communicate()
    assert process.returncode == 128 + number
    return printed


@with_each_signal
def test_run_cancels_a_job_whose_receipt_is_still_on_its_way(anyq, number):
    assert "job 1 is cancelled" in interrupted_before_the_receipt(anyq, [ANYQ, "run", *CHATTY], number)[1]
    assert anyq.finish(1, status=1)["state"] == "cancelled"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_run_cancels_a_running_job(anyq, number):
    with running(anyq.start("run", *CHATTY)) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert "job 1 is cancelled" in process.communicate()[1]
    assert process.returncode == 128 + number
    assert anyq.finish(1, status=1)["state"] == "cancelled"


@pytest.mark.parametrize("errors", [subprocess.DEVNULL, subprocess.STDOUT], ids=["|", "2>&1 |"])
def test_run_cancels_its_job_when_the_pipe_is_closed(anyq, errors):
    with running(anyq.start("run", *CHATTY, stderr=errors)) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait() == 141
    assert anyq.finish(1, status=1)["state"] == "cancelled"


def test_run_under_nohup_outlives_a_hang_up(anyq):
    script = "echo ready; until [ -e go ]; do sleep 0.05; done; echo over"
    with running(anyq.start("run", "--", "sh", "-c", script, prefix=["nohup"])) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        anyq.write("go", "")
        assert process.stdout.read() == "over\n"
        assert process.wait() == 0


def test_run_names_its_job_when_it_fails_itself(anyq):
    with open("/dev/full", "w") as full:
        done = anyq("run", *CHATTY, stdout=full, status=None)
    assert "job 1 was submitted, and is not cancelled" in done.stderr
    assert anyq.json("show", 1)["state"] == "running"


def test_a_second_ctrl_c_stops_waiting_for_a_silent_server(anyq):
    anyq("server", "start")
    with Relay(anyq, "POST /jobs") as relay, start(anyq, [ANYQ, "run", "--", "true"], relay.env) as process:
        wait_until(relay.has_answer.is_set)
        process.send_signal(signal.SIGINT)
        assert "waiting for the server" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "may have been submitted" in process.stderr.read()
        assert process.wait() == 130


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ([ANYQ, "submit", "--hold", "--", "true"], "1\n"),
        (["sbatch", "--wait", "--hold", "--wrap", "true"], "Submitted batch job 2000000001\n"),
        (["condor_submit", "-terse", "executable=/bin/true", "hold=true", "-queue"], "2000000001.0 - 2000000001.0\n"),
    ],
)
def test_a_command_that_only_submits_prints_the_id_before_it_ends(anyq, command, shown):
    shell_of(anyq)
    output, errors = interrupted_before_the_receipt(anyq, command, signal.SIGTERM)
    assert output == shown
    assert "job 1 was submitted" in errors
    assert anyq.json("show", 1)["state"] == "held"


def test_submit_names_the_job_on_standard_error_if_its_output_is_closed(anyq):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed:
        assert "job 1 was submitted" in anyq("submit", "--", "true", stdout=closed, status=141).stderr
