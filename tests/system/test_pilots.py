"""Pilots in real batch systems."""

import collections
import json
import signal
import socket
import ssl

import psutil
import pytest

from tests.system.conftest import native_queue
from tests.system.test_routing import fill, slurm_job
from tests.system.user import GATED, batch_pool, count_submissions, kill, pilot_pool
from tests.testbed import wait_until

NOTE = 'echo "$ANYQ_TASK_ID" >> starts'


def pilots_of(anyq, pool=0):
    return anyq.json("pools")[pool]["pilots"]


def agents_of(anyq, count=1):
    return wait_until(
        lambda: len(found := anyq.server()["agents"]) >= count and [psutil.Process(each["pid"]) for each in found]
    )


def test_a_submit_file_runs_in_slurm_and_htcondor_pilots_at_once(make_user, slurm, htcondor):
    anyq = make_user(pilot_pool("slurm", mode="auto") + pilot_pool("htcondor", mode="auto"), slurm, htcondor)
    count_submissions(anyq)
    anyq.write("task", '#!/bin/sh\nuntil [ -e go ]; do sleep 0.2; done\necho "$1" >> starts\n')
    anyq.write("job.sub", "executable = task\narguments = $(Process)\nqueue 5000\n")
    job = anyq.submit("job.sub")
    wait_until(lambda: all(pool["running"] for pool in anyq.json("pools")))
    anyq.write("go", "")
    attempts = anyq.finish(job)["attempts"]
    assert sorted(map(int, anyq.lines("starts"))) == list(range(5000))
    assert {(each["pool"], each["in_pilot"]) for each in attempts} == {("slurm", True), ("htcondor", True)}
    wait_until(lambda: not native_queue(slurm) and not native_queue(htcondor))
    assert len(anyq.lines("submissions")) <= 20
    pilots = wait_until(lambda: not (found := pilots_of(anyq))["running"] and found)
    assert pilots["ended"]["ran out of work"] and 0 < pilots["idle_core_hours"] < pilots["core_hours"]


@pytest.mark.parametrize("kind", ["slurm", "htcondor", "gridengine"])
def test_a_task_in_a_pilot_sees_only_its_own_job(make_user, request, kind):
    anyq = make_user(pilot_pool(kind), request.getfixturevalue(kind))
    anyq.write("job", "#!/bin/sh\n#SBATCH --mem=50M\nenv\n")
    seen = dict(line.partition("=")[::2] for line in anyq("run", "job").stdout.splitlines())
    assert (seen["SLURM_JOB_ID"], seen["SLURM_MEM_PER_NODE"], seen["ANYQ_POOL"]) == ("2000000001", "50", kind)
    assert not {"SLURM_TASK_PID", "_CONDOR_SLOT", "JOB_ID"} & seen.keys()
    assert anyq.json("show", 1)["attempts"][0]["in_pilot"]


def test_auto_forwards_what_is_long_large_lonely_or_native(make_user, slurm):
    anyq = make_user(batch_pool("slurm", mode="auto"), slurm)
    anyq.write("mpi", "#!/bin/sh\n#SBATCH -a 1-100 -t 1\nsrun true\n")
    cases = {
        "--array 1-100 --time 1m -- true": "pilot",
        "--array 1-100 --time 5h -- true": "forward",
        "--array 1-100 --cpus 12 -- true": "forward",
        "--array 1-3 -- true": "forward",
        "mpi": "forward",
    }
    assert {case: anyq.json("plan", *case.split())["pools"][0]["mode"] for case in cases} == cases


def test_pilots_are_sized_for_their_tasks_and_never_mix_accounts(make_user, slurm):
    anyq = make_user(pilot_pool("slurm"), slurm)
    fat = anyq.sh(GATED, "--array", "1-2", "--memory", "20G", "--time", "10m", "--account", "a")
    thin = anyq.sh(GATED, "--array", "1-3", "--account", "b", "--requires", 'Machine == "small2" && Memory > 4000')
    views = [anyq.until_running(fat, 2), anyq.until_running(thin, 3)]
    natives = [slurm_job(slurm, *{each["native_id"] for each in view["attempts"]}) for view in views]
    assert [(each["Account"], each["NumCPUs"]) for each in natives] == [("a", "2"), ("b", "3")]
    assert (natives[0]["MinMemoryNode"], natives[1]["NodeList"]) == ("40G", "small2")
    anyq.write("go", "")
    anyq.finish(fat, thin)


def test_the_first_pool_to_start_gets_the_work_and_the_surplus_is_withdrawn(make_user, slurm, htcondor):
    anyq = make_user(pilot_pool("slurm") + pilot_pool("htcondor"), slurm, htcondor)
    fill(slurm)
    job = anyq.sh(GATED, "--array", "1-12")
    anyq.until_running(job, 8)
    wait_until(lambda: "anyq-pilot" in slurm.run("squeue", "-t", "PD", "-o", "%j").stdout)
    anyq.write("go", "")
    assert {each["pool"] for each in anyq.finish(job)["attempts"]} == {"htcondor"}
    wait_until(lambda: len(native_queue(slurm)) == 2 and not native_queue(htcondor))


def test_a_lease_spans_nodes_and_takes_only_tasks_that_end_in_time(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    assert "ask for less" in anyq("lease", "create", "--cpus", 1000, "--time", "1h", status=2).stderr
    lease = int(anyq("lease", "create", "--cpus", 24, "--time", "2h").stdout)
    too_long = anyq.sh("true", "--lease", lease, "--time", "3h")
    job = anyq.sh(GATED, "--array", "1-30", "--lease", lease)
    attempts = anyq.until_running(job, 24)["attempts"]
    assert collections.Counter(each["node"] for each in attempts) == {"big1": 12, "big2": 12}
    (listed,) = anyq.json("lease", "list")
    assert (listed["state"], listed["busy_cpus"], listed["native_ids"]) == ("running", 24, native_queue(slurm))
    anyq.write("go", "")
    anyq.finish(job)
    assert "too little time left" in anyq("why", too_long).stdout
    anyq("lease", "release", lease)
    wait_until(lambda: anyq.json("lease", "list")[0]["state"] == "released" and not native_queue(slurm))
    assert [each["id"] for each in anyq.json("jobs")] == [too_long, job]


@pytest.mark.parametrize("how", ["scancel", "agent", "wrapper"])
def test_a_pilot_that_is_killed_mid_task(make_user, slurm, how):
    anyq = make_user(pilot_pool("slurm"), slurm)
    count_submissions(anyq)
    job = anyq.sh(GATED, "--array", "1-3")
    native_id = anyq.until_running(job, 3)["attempts"][0]["native_id"]
    (agent,) = agents_of(anyq)
    slurm.run("scancel", native_id) if how == "scancel" else kill(agent.pid if how == "agent" else agent.ppid())
    wait_until(lambda: len(anyq.lines("starts")) == 6)
    anyq.write("go", "")
    assert [each["state"] for each in anyq.finish(job)["attempts"]] == ["lost", "exited"] * 3
    assert sorted(anyq.lines("ends")) == ["1", "2", "3"]
    assert len(anyq.lines("submissions")) <= 4


def test_a_pilot_that_is_warned_drains(make_user, slurm):
    anyq = make_user(pilot_pool("slurm", max_pilots=1, pilot_cpus=2), slurm)
    job = anyq.sh(GATED, "--array", "1-4")
    first = anyq.until_running(job, 2)["attempts"][0]["native_id"]
    (agent,) = agents_of(anyq)
    agent.send_signal(signal.SIGUSR1)
    anyq.write("go", "")
    assert [each["native_id"] == first for each in anyq.finish(job)["attempts"]] == [True, True, False, False]
    assert pilots_of(anyq)["ended"]["left on a warning"] == 1


def test_restarts_of_the_server_under_load(make_user, slurm):
    anyq = make_user(pilot_pool("slurm", pilot_cpus=2, pilot_idle=10), slurm)
    count_submissions(anyq)
    job = anyq.sh(NOTE, "--array", "1-6000", "--output", "/dev/null")
    for moment in (500, 2000, 4000):
        anyq("server", "start")
        wait_until(lambda moment=moment: len(anyq.lines("starts")) >= moment)
        anyq.kill_server()
    anyq.finish(job)
    assert sorted(map(int, anyq.lines("starts"))) == list(range(1, 6001))
    assert len(anyq.lines("submissions")) <= 20


def test_results_survive_a_pilot_that_ends_while_the_server_is_away(make_user, slurm):
    anyq = make_user(pilot_pool("slurm"), slurm)
    job = anyq.sh(GATED + "; exit $ANYQ_TASK_ID", "--array", "0-1")
    anyq.until_running(job, 2)
    (agent,) = agents_of(anyq)
    anyq.kill_server()
    anyq.write("go", "")
    wait_until(lambda: len(anyq.lines("ends")) == 2 and not any(each.children() for each in agent.children()))
    slurm.run("scancel", "--me")
    wait_until(lambda: not native_queue(slurm))
    assert [each["exit_code"] for each in anyq.finish(job, status=1)["attempts"]] == [0, 1]
    assert len(anyq.lines("starts")) == 2


def test_a_status_command_that_keeps_failing_brings_no_flood(make_user, slurm):
    anyq = make_user(pilot_pool("slurm", pilot_cpus=2, poll_interval=0.02), slurm)
    count_submissions(anyq)
    anyq.shim("squeue", 'if [ -e "$work/broken" ]; then echo >> "$work/failures"; exit 1; fi; exec $real "$@"')
    anyq.until_running(anyq.sh(GATED, "--array", "1-2"), 2)
    anyq.write("broken", "")
    wait_until(lambda: anyq.lines("failures"))
    job = anyq.sh(NOTE, "--array", "3-500")
    wait_until(lambda: len(anyq.lines("failures")) > 60)  # Ten minutes' worth, at the usual interval.
    anyq.write("go", "")
    anyq.finish(1, job)
    assert sorted(map(int, anyq.lines("starts"))) == list(range(1, 501))
    assert len(anyq.lines("submissions")) == 1


@pytest.mark.parametrize("mode", ["auto", "pilot"])
def test_pilots_that_cannot_connect(make_user, slurm, mode):
    anyq = make_user(pilot_pool("slurm", mode=mode, pilot_connect_timeout=1, pilot_cpus=8, max_pilots=1), slurm)
    anyq.shim(
        "sbatch", 'for f in "$ANYQ_HOME"/state/pools/*/*/server/addresses; do echo "[]" > "$f"; done; exec $real "$@"'
    )
    job = anyq.sh(NOTE, "--array", "1-16")
    if mode == "auto":
        assert not any(each["in_pilot"] for each in anyq.finish(job)["attempts"])
        assert "forwarded instead of run in pilots" in anyq.json("pools")[0]["reason"]
        assert pilots_of(anyq)["ended"] == {"never connected": 1}
    else:
        assert "cannot reach the server" in anyq.until_why(job, "2 pilots in a row came to nothing")
        assert "never connected" in anyq("pools").stdout


def test_a_budget_is_never_exceeded(make_user, slurm):
    anyq = make_user(pilot_pool("slurm", mode="auto", budget_core_hours=0.05), slurm)
    job = anyq.sh(GATED, "--array", "1-100", "--time", "10s")
    native_id = anyq.until(job, lambda view: view["counts"].get("running"))["attempts"][0]["native_id"]
    order = next(path for path in (anyq.home / "state/pools").rglob("orders/*"))
    assert int(slurm_job(slurm, native_id)["NumCPUs"]) * json.loads(order.read_text())["recipe"]["time_s"] <= 180
    assert native_queue(slurm) == [native_id]
    assert "budget" in anyq("why", anyq.sh("true", "--time", "1h", "--cpus", 12)).stdout


def test_a_pilots_secret_is_private_and_good_for_it_alone(make_user, slurm):
    anyq = make_user(pilot_pool("slurm"), slurm)
    anyq.until_running(anyq.sh("env > env; " + GATED))
    (order,) = (anyq.home / "state/pools").rglob("orders/*")
    credentials = json.loads(order.read_text())["pilot"]["credentials"]
    (agent,) = agents_of(anyq)
    script = slurm.run("scontrol", "write", "batch_script", *native_queue(slurm), "-").stdout
    shown = repr([script, anyq.lines("env"), *((each.cmdline(), each.environ()) for each in (agent, agent.parent()))])
    assert credentials["secret"] not in shown and order.stat().st_mode & 0o077 == 0
    ((host, port),) = json.loads((order.parent.parent / "server/addresses").read_text())
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    for who in ("pilot:slurm:999", "client"):
        with context.wrap_socket(socket.create_connection((host, port))) as connection:
            connection.sendall(json.dumps({"who": who, "secret": credentials["secret"]}).encode() + b"\n")
            assert b"secret is wrong" in connection.recv(100)


def test_set_up_lines(make_user, slurm):
    anyq = make_user(None, slurm)
    anyq.configure(pilot_pool("slurm", setup=[f"export SLURM_CONF={anyq.env.pop('SLURM_CONF')}", "echo chatter"]))
    assert anyq("run", "--", "echo", "hello").stdout == "hello\n"
    anyq.configure(pilot_pool("slurm") + batch_pool("slurm", "broken", setup="echo no such module >&2; false"))
    assert "no such module" in anyq.json("server", "reload")[1]["reason"]


def test_a_task_that_ran_out_of_time_is_retried_with_more(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    job = anyq.sh(
        "echo >> tries; [ $(wc -l < tries) = 2 ] || sleep 1000", "--time", "1s", "--retries", 1, "--grow", 100
    )
    attempts = anyq.finish(job)["attempts"]
    assert [each["state"] for each in attempts] == ["timed out", "exited"]
    assert [slurm_job(slurm, each["native_id"])["TimeLimit"] for each in attempts] == ["00:01:00", "00:02:00"]
