"""A job that keeps causing an internal error is held, and the others go on."""

import pytest

from tests.system.injected import inject
from tests.system.user import GATED, LOCAL

# Makes a function of the server fail for the job named `poison`, until the file `mended` exists.
FAULT = """
import os, sys
if "anyq.server.detached" in sys.orig_argv:
    import anyq.server.main
    from anyq import core, server, store
    from anyq.core.model import Attempt, Job
    real = {function}
    def faulty(*arguments):
        is_meant = {condition}
        if is_meant and not os.path.exists("{work}/mended"):
            raise ZeroDivisionError("injected")
        return real(*arguments)
    {function} = faulty
"""


def break_function(anyq, function, condition):
    anyq.expects_errors = True
    inject(anyq, FAULT.format(function=function, condition=condition, work=anyq.work))


def assert_held_for_the_error(anyq, job):
    anyq.until_state(job, "held")
    assert "internal error (ZeroDivisionError)" in anyq("why", job).stdout


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        ("core.tasks.assign", "arguments[1].name == 'poison'"),
        ("core.rules.Rules.delay_s", "arguments[1].request.get('cpus') == 2"),
        ("server.recipes.Cookbook.for_attempt", "arguments[0].spec['name'] == 'poison'"),
        ("store.finding.line_of", "arguments[0].name == 'poison' and arguments[0].active"),
    ],
    ids=["pass", "rules", "orders", "commit"],
)
def test_the_job_at_fault_is_held_and_runs_once_the_fault_is_mended(anyq, function, condition):
    break_function(anyq, function, condition)
    anyq.until_running(running := anyq.sh(GATED))
    poison = anyq.sh("echo >> poison-runs", "--name", "poison", "--cpus", 2)
    anyq.finish(anyq.sh("true"))
    assert_held_for_the_error(anyq, poison)

    anyq.write("go", "")
    anyq.write("mended", "")
    anyq("release", poison)
    anyq.finish(running, poison)
    assert (anyq.lines("starts"), anyq.lines("poison-runs")) == (["0"], [""])


@pytest.mark.parametrize(
    ("function", "condition", "survives"),
    [
        ("core.tasks.offer", "arguments[1].name == 'poison' and arguments[1].queued", True),
        ("core.lanes.set_adrift", "arguments[1].job == 1", False),
    ],
    ids=["waiting tasks", "running task"],
)
def test_a_job_that_cannot_be_loaded_keeps_no_server_from_starting(anyq, function, condition, survives):
    anyq.configure(LOCAL.replace("cpus = 4", "cpus = 2"))
    anyq.until_running(poison := anyq.sh(GATED, "--name", "poison", "--array", "1-2%1"))
    anyq.until_running(other := anyq.sh("until [ -e go ]; do sleep 0.05; done"))
    anyq("server", "stop")
    break_function(anyq, function, condition)

    anyq("server", "start")
    anyq.write("go", "")
    assert len(anyq.finish(other)["attempts"]) == 1
    assert_held_for_the_error(anyq, poison)
    assert anyq.json("show", poison)["counts"] == ({"done": 1, "held": 1} if survives else {"held": 2})
    anyq("cancel", poison)
    anyq.until_state(poison, "cancelled")
