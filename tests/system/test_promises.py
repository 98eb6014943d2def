"""Whatever is killed, nothing is lost and nothing runs twice."""

import os
import random
import resource

import psutil
import pytest

from tests.databases import sqlite_only
from tests.system.user import GATED, LOCAL, batch_pool, is_alive, kill
from tests.testbed import wait_until

NOTE_START = 'echo "$ANYQ_JOB_ID.$ANYQ_TASK_ID" >> starts'


def agent_of(anyq):
    return psutil.Process(wait_until(lambda: anyq.server()["agents"])[0]["pid"])


def test_killing_the_server_stops_no_task_and_loses_no_result(on_each_pool):
    anyq = on_each_pool
    job = anyq.sh(GATED + "; exit $ANYQ_TASK_ID", "--array", "0-2")
    wait_until(lambda: len(anyq.lines("starts")) == 3)
    anyq.kill_server()
    anyq.write("go", "")
    wait_until(lambda: len(anyq.lines("ends")) == 3)
    assert [attempt["exit_code"] for attempt in anyq.finish(job, status=1)["attempts"]] == [0, 1, 2]
    assert len(anyq.lines("starts")) == 3


@pytest.mark.parametrize("seed", [1, 2])
def test_random_kills_of_the_server_and_agent_under_load(anyq, seed):
    chance = random.Random(seed)
    jobs = [anyq.sh(NOTE_START, "--array", "1-5000", "--output", "/dev/null")]
    for turn in range(1, 7):
        anyq("server", "start")
        submitter = anyq.start("submit", "--priority", 1, "--", "sh", "-c", NOTE_START)
        moment = turn * 600 + chance.randrange(600)
        wait_until(lambda moment=moment: len(anyq.lines("starts")) >= moment)
        victims = {"server": [anyq.server()["pid"]], "agent": [agent_of(anyq).pid]}
        kill(*chance.choice([victims["server"], victims["agent"], victims["server"] + victims["agent"]]))
        jobs.append(int(submitter.communicate()[0]))
    anyq.finish(*jobs)
    expected = [f"1.{task}" for task in range(1, 5001)] + [f"{job}.0" for job in range(2, 8)]
    assert sorted(anyq.lines("starts")) == sorted(expected)


def test_random_kills_of_the_server_over_three_pools(make_user, slurm, htcondor):
    anyq = make_user(
        LOCAL.replace("cpus = 4", "cpus = 1") + batch_pool("slurm") + batch_pool("htcondor"), slurm, htcondor
    )
    chance = random.Random(3)
    jobs = [
        anyq.sh(NOTE_START, "--array", "1-30", "--pool", pools) for pools in ("slurm", "htcondor", "slurm,htcondor")
    ]
    for moment in sorted(chance.sample(range(1, 85), 6)):
        anyq("server", "start")
        wait_until(lambda moment=moment: len(anyq.lines("starts")) >= moment or len(anyq.lines("starts")) == 90)
        anyq.kill_server()
    anyq.finish(*jobs)
    assert sorted(anyq.lines("starts")) == sorted(f"{job}.{task}" for job in jobs for task in range(1, 31))


@pytest.mark.parametrize("pool", ["slurm", "htcondor"])
@pytest.mark.parametrize("accepted", ["before", "after"])
def test_a_kill_around_the_pools_acceptance(make_user, request, pool, accepted):
    """The pool accepts the job just before the kill, or only after the next server has given up on it."""
    bed = request.getfixturevalue(pool)
    anyq = make_user(batch_pool(pool), bed)
    command = {"slurm": "sbatch", "htcondor": "condor_submit"}[pool]
    late = 'kill -9 $PPID; until [ -s "$work/starts" ]; do sleep 0.05; done; $real "$@"'
    first = {"before": '$real "$@"; kill -9 $PPID', "after": late}[accepted]
    anyq.shim(command, f'if mkdir "$work/once" 2>/dev/null; then {first}; echo > "$work/accepted"; else $real "$@"; fi')
    pid = anyq.json("server", "start")["pid"]
    job = anyq.sh(NOTE_START)
    wait_until(lambda: not is_alive(pid))
    assert len(anyq.finish(job)["attempts"]) == 1
    wait_until(lambda: anyq.lines("accepted"))
    listing = {"slurm": ("squeue", "-h"), "htcondor": ("condor_q", "-af", "ClusterId")}[pool]
    wait_until(lambda: not bed.run(*listing).stdout)
    assert anyq.lines("starts") == ["1.0"]


@pytest.mark.parametrize("victims", ["agent", "spawners", "both"])
def test_killing_the_agent_doubles_nothing(anyq, victims):
    job = anyq.sh(GATED + "; exit $((ANYQ_TASK_ID == 2))", "--array", "1-6")
    wait_until(lambda: len(anyq.lines("starts")) == 4)
    agent = agent_of(anyq)
    spawners = [child.pid for child in agent.children()]
    kill(*{"agent": [agent.pid], "spawners": spawners, "both": [agent.pid, *spawners]}[victims])
    if victims != "spawners":
        wait_until(lambda: agent_of(anyq).pid != agent.pid)
    if victims != "agent":
        wait_until(lambda: sum(each.num_fds() > 7 for each in agent_of(anyq).children() if is_alive(each.pid)) == 4)
    anyq("cancel", f"{job}.3")
    anyq("wait", f"{job}.3", status=1)
    anyq.write("go", "")
    attempts = anyq.finish(job, status=1)["attempts"]
    assert sorted(anyq.lines("starts")) == list("123456")
    assert sorted(anyq.lines("ends")) == list("12456")
    if victims == "agent" or tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15):
        assert [attempt["exit_code"] for attempt in attempts] == [0, 1, 143, 0, 0, 0]


def test_a_task_that_dies_with_everything_is_requeued_or_held(anyq):
    anyq.write("once", f"#!/bin/sh\n#SBATCH --no-requeue\n{GATED}\n")
    plain, once = anyq.sh(GATED), anyq.submit("once")
    wait_until(lambda: len(anyq.lines("starts")) == 2)
    wait_until(lambda: kill(*(process.pid for process in anyq.processes())) or not anyq.processes())
    anyq.write("go", "")
    assert [attempt["state"] for attempt in anyq.finish(plain)["attempts"]] == ["lost", "exited"]
    assert "forbids reruns" in anyq.until(once, lambda view: view["state"] == "held")["note"]


def test_first_commands_at_once_start_one_server(anyq):
    racers = [anyq.start("submit", "--", "true") for _ in range(5)]
    assert sorted(int(racer.communicate()[0]) for racer in racers) == [1, 2, 3, 4, 5]
    assert anyq.log().count("serving") == 1


@sqlite_only
def test_a_failed_commit_refuses_the_job_and_loses_no_other(anyq):
    anyq.expects_errors = True
    job = anyq.sh(GATED)
    anyq.until_running(job)
    pid, limits = anyq.server()["pid"], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, limits[1]))  # The log is past that, so no write to it succeeds.
    assert "was not stored" in anyq("submit", "--", "sh", "-c", NOTE_START, status=1).stderr
    anyq.write("go", "")
    wait_until(lambda: anyq.lines("ends"))
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    anyq.finish(job)
    assert (anyq.lines("starts"), len(anyq.json("jobs")), anyq.server()["pid"]) == (["0"], 1, pid)
