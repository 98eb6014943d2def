"""Secret variables reach tasks, and nothing that outlasts them."""

import gzip
import json
import shutil

import pytest

from tests.python.programs import run_code
from tests.system.conftest import native_queue
from tests.system.slurm_commands import shell_of
from tests.system.test_remote import remote  # noqa: F401
from tests.system.user import batch_pool
from tests.testbed import wait_until

MARK = "s3cret"
SECRETS = {"BEARER_TOKEN": f"{MARK}-token", "DATABASE_URL": f"postgresql://ana:{MARK}@db/results"}
PRINT = 'echo "${BEARER_TOKEN-none} ${DATABASE_URL-none}"'
PRINTED = " ".join(SECRETS.values())


def holders(folder):
    """The files that have a secret, by the name of their folder."""
    found = []
    for path in folder.rglob("*"):
        try:
            if path.is_file() and MARK.encode() in path.read_bytes():
                found.append(path.parent.name)
        except FileNotFoundError:
            continue
    return found


def test_they_outlast_kill_9_outside_the_store_and_go_with_the_last_job(anyq):
    code = f"{PRINT} >> seen"
    jobs = [anyq.submit("--hold", "--", "sh", "-c", code, env=SECRETS) for _ in range(2)]
    run_code(anyq, f"import anyq; anyq.submit_each([['sh', '-c', {code!r}]] * 2, hold=True)", env=SECRETS)
    anyq("edit", jobs[0], "--priority", 1)
    assert holders(anyq.home) == ["secrets"]
    anyq("server", "backup", "backup")
    assert MARK.encode() not in gzip.decompress((anyq.work / "backup").read_bytes())
    assert MARK not in json.dumps([anyq.json("show", 1), anyq.json("plan", "--", "true", env=SECRETS)])

    anyq.kill_server()
    anyq("release", 1, 2, 3)
    anyq.finish(1, 2, 3)
    anyq("server", "stop")
    anyq("release", 4)
    anyq.finish(4)
    assert anyq.lines("seen") == [PRINTED] * 4
    wait_until(lambda: not holders(anyq.home))

    anyq("run", "--", "true", env=SECRETS)
    anyq("server", "stop")
    assert not holders(anyq.home)


def test_a_retry_takes_them_from_its_own_environment(anyq):
    job = anyq.submit("--", "sh", "-c", f"{PRINT} >> seen; false", env=SECRETS)
    anyq.finish(job, status=1)
    assert "not set here: DATABASE_URL;" in anyq("retry", job, env={"BEARER_TOKEN": "new"}, status=2).stderr
    anyq("retry", job, env={"BEARER_TOKEN": "new", "DATABASE_URL": ""})
    anyq.finish(job, status=1)
    run_code(anyq, f"import anyq; anyq.Job({job}).retry()", env=SECRETS)
    anyq.finish(job, status=1)
    assert anyq.lines("seen") == [PRINTED, "new none", PRINTED]


def test_scontrol_requeue_takes_them_too(anyq):
    shell = shell_of(anyq)
    shell.env = shell.env | SECRETS
    job = shell.sbatch("", f"#!/bin/sh\n{PRINT} >> seen; false\n")
    shell.until(job, "FAILED")
    shell(f"BEARER_TOKEN=new scontrol requeue {job}")
    wait_until(lambda: anyq.lines("seen") == [PRINTED, f"new {SECRETS['DATABASE_URL']}"])


def test_a_job_whose_secrets_are_lost_is_held_until_they_are_given_again(anyq):
    gate = anyq.sh("true", "--hold")
    job = anyq.submit("--after", gate, "--", "sh", "-c", f"{PRINT} > seen", env=SECRETS)
    anyq("server", "stop")
    shutil.rmtree(anyq.home / "state/secrets")
    anyq("release", gate)
    assert "the server has lost its secret variables" in anyq("why", job).stdout
    assert "not set here: BEARER_TOKEN, DATABASE_URL" in anyq("release", job, status=2).stderr
    anyq("release", job, env=SECRETS)
    anyq.finish(job)
    assert anyq.lines("seen") == [PRINTED]


def test_a_batch_pool_of_this_host_gets_them_and_keeps_none(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    done = anyq("submit", "--", "sh", "-c", f"{PRINT} > seen", env=SECRETS)
    anyq.finish(int(done.stdout))
    assert (anyq.lines("seen"), done.stderr) == ([PRINTED], "")
    wait_until(lambda: not holders(anyq.home))

    anyq("server", "start", "--in-pool", "slurm")
    wait_until(lambda: anyq.log().count("serving") >= 2)
    assert holders(anyq.home) == ["credentials"]
    wait_until(lambda: anyq("server", "stop") and not native_queue(slurm))
    assert not holders(anyq.home)


@pytest.mark.parametrize("mode", ["forward", "pilot"])
def test_a_remote_pool_gets_only_those_that_are_named(remote, slurm, mode):  # noqa: F811
    anyq = remote(("slurm", slurm), mode=mode)
    anyq.write("input", "")
    done = anyq("run", "--input", "input", "--env", "BEARER_TOKEN", "--", "sh", "-c", PRINT, env=SECRETS)
    assert done.stdout == f"{SECRETS['BEARER_TOKEN']} none\n"
    assert "secret variables are kept back from pool slurm: DATABASE_URL; `--env NAME` sends one" in done.stderr
    wait_until(lambda: not holders(anyq.there))
