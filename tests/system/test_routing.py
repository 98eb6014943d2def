"""Forwarding to real Slurm and HTCondor."""

import collections
import contextlib

import pytest

from tests import testbed
from tests.system.conftest import native_queue
from tests.system.user import GATED, LOCAL, batch_pool
from tests.testbed import wait_until


def slurm_job(slurm, native_id):
    return dict(word.partition("=")[::2] for word in slurm.run("scontrol", "show", "job", native_id).stdout.split())


def pending_id(anyq, job):
    view = anyq.until(job, lambda view: view["attempts"] and view["attempts"][0]["native_id"])
    return view["attempts"][0]["native_id"]


def fill(slurm):
    """Somebody else's work takes every node."""
    for partition in ("short", "long"):
        slurm.run(
            "sbatch", "-p", partition, "-N2", "--exclusive", "-J", "other", "-o", "/dev/null", "--wrap", "sleep 1000"
        )
    wait_until(lambda: slurm.run("squeue", "-h", "-t", "R", "-o", "%j").stdout.split() == ["other"] * 2)


@contextlib.contextmanager
def partitions_down(slurm):
    """Nodes look free, yet nothing starts."""
    try:
        for name in ("short", "long"):
            slurm.run("scontrol", "update", f"PartitionName={name}", "State=DOWN", root=True)
        yield
    finally:
        for name in ("short", "long"):
            slurm.run("scontrol", "update", f"PartitionName={name}", "State=UP", root=True)


def test_a_sweep_over_three_pools(make_user, slurm, htcondor):
    anyq = make_user(LOCAL + batch_pool("slurm") + batch_pool("htcondor"), slurm, htcondor)
    anyq.write(
        "sweep",
        f"#!/bin/sh\n#SBATCH -a 1-60 -o out.%a\n{GATED}\n"
        'echo "$SLURM_ARRAY_TASK_ID $1"\nexit $((ANYQ_TASK_ID % 7 == 0))\n',
    )
    job = anyq.submit("sweep", "it's $ž")
    anyq.until(job, lambda view: len({each["pool"] for each in view["attempts"] if each["started_at"]}) == 3)
    anyq.write("go", "")
    attempts = anyq.finish(job, status=1)["attempts"]
    assert [(each["task"], each["exit_code"]) for each in attempts] == [(n, int(n % 7 == 0)) for n in range(1, 61)]
    assert sorted(map(int, anyq.lines("starts"))) == list(range(1, 61))
    assert all(anyq.lines(f"out.{n}") == [f"{n} it's $ž"] for n in range(1, 61))
    wait_until(lambda: not native_queue(slurm) and not native_queue(htcondor))
    wait_until(lambda: not [path for path in (anyq.home / "state/pools").rglob("*") if not path.is_dir()])


def test_a_login_node_defaults_to_its_batch_systems(make_user, slurm, htcondor):
    anyq = make_user(None, slurm, htcondor)
    assert [pool["name"] for pool in anyq.json("pools")] == ["slurm", "htcondor"]
    anyq("init")
    assert [(pool["name"], pool["ok"]) for pool in anyq.json("check")["pools"]] == [("slurm", True), ("htcondor", True)]
    found = [(each["pool"], each["count"], each["cpus"], each["memory_mib"]) for each in anyq.json("nodes")]
    assert sorted(found) == [("htcondor", 1, 8, 16384), ("slurm", 2, 4, 4096), ("slurm", 2, 16, 65536)]


def test_needs_choose_the_pool_and_its_nodes(make_user, slurm, htcondor):
    anyq = make_user(LOCAL + batch_pool("slurm", account="phys") + batch_pool("htcondor"), slurm, htcondor)
    wishes = [
        "--memory 32G --time 90s",
        "--cpus 12",
        '--requires Machine=="big2"',
        "--pool slurm --time 2h",
        "--pool slurm --rank Cpus",
    ]
    for wish in wishes:
        (attempt,) = anyq.finish(anyq.sh("true", *wish.split()))["attempts"]
        assert attempt["node"] in (["big2"] if "big2" in wish else ["big1", "big2"]), wish
    native = slurm_job(slurm, anyq.json("show", 1)["attempts"][0]["native_id"])
    assert (native["MinMemoryNode"], native["TimeLimit"], native["Account"]) == ("32G", "00:02:00", "phys")
    plan = anyq.json("plan", "--memory", "8G", "--", "true")["pools"]
    assert [pool["fits"] for pool in plan] == [False, True, True]
    assert "--mem=8192M" in plan[1]["native_script"] and "request_memory = 8192M" in plan[2]["native_script"]
    assert (
        "needs 128 GiB of memory; the largest node has 64 GiB"
        in anyq("submit", "--memory", "128G", "--", "true").stderr
    )


def test_a_job_that_needs_slurm_goes_only_there(make_user, slurm, htcondor):
    anyq = make_user(LOCAL + batch_pool("slurm") + batch_pool("htcondor"), slurm, htcondor)
    anyq.write(
        "mpi", "#!/bin/sh\n#SBATCH -N 2 --ntasks-per-node=2 -C small\nsrun sh -c 'echo $SLURMD_NODENAME $MINE'\n"
    )
    assert [pool["fits"] for pool in anyq.json("plan", "mpi")["pools"]] == [False, True, False]
    assert sorted(anyq("run", "mpi", env={"MINE": "x"}).stdout.splitlines()) == ["small1 x"] * 2 + ["small2 x"] * 2
    anyq.write("wide", "#!/bin/sh\n#SBATCH -n 20 --mem-per-cpu=100\necho $SLURM_MEM_PER_CPU; srun echo rank\n")
    assert anyq("run", "wide").stdout.split() == ["100"] + ["rank"] * 20
    assert "needs 3 nodes" in anyq("run", "--nodes", 3, "mpi", status=1).stderr


def test_a_full_cluster_gets_a_bounded_backlog_and_edits_reach_it(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    fill(slurm)
    job = anyq.sh(GATED, "--array", "1-1000", "--time", "30m", "--memory", "100M")
    native_id = pending_id(anyq, job)
    anyq.until_why(job, "which says: ")
    wait_until(lambda: len(native_queue(slurm)) == 2 + 4)
    assert len(anyq.json("show", job)["attempts"]) == 4
    anyq("edit", job, "--time", "10m", "--memory", "200M")
    wait_until(lambda: slurm_job(slurm, native_id)["MinMemoryNode"] == "200M")
    assert (slurm_job(slurm, native_id)["TimeLimit"], slurm_job(slurm, native_id)["JobState"]) == (
        "00:10:00",
        "PENDING",
    )
    anyq("edit", job, "--time", "5h")
    wait_until(lambda: slurm.run("squeue", "-h", "-t", "PD", "-o", "%l,%P").stdout.split() == ["5:00:00,long"] * 4)
    anyq("hold", job)
    wait_until(lambda: len(native_queue(slurm)) == 2)
    assert anyq.json("show", job)["counts"] == {"held": 1000}


@pytest.mark.parametrize("cluster", ["full", "stalled"])
def test_a_pending_job_moves_to_a_pool_that_can_start_it(make_user, slurm, cluster):
    anyq = make_user(LOCAL + batch_pool("slurm"), slurm)
    with partitions_down(slurm) if cluster == "stalled" else contextlib.nullcontext(fill(slurm)):
        anyq.until_running(anyq.sh(GATED, "--cpus", 4, "--pool", "here"))
        job = anyq.sh("echo $ANYQ_POOL >> pools")
        native_id = pending_id(anyq, job)
        anyq.write("go", "")
        assert [attempt["pool"] for attempt in anyq.finish(job)["attempts"]] == ["here"]
        wait_until(lambda: slurm_job(slurm, native_id)["JobState"] == "CANCELLED")
    assert anyq.lines("pools") == ["here"]


@pytest.mark.parametrize("fault", ["exec sleep 1000", "echo Unable to contact slurm controller >&2; exit 1"])
def test_a_pool_that_hangs_or_is_down_delays_only_itself(make_user, slurm, htcondor, fault):
    anyq = make_user(LOCAL + batch_pool("slurm", command_timeout=5) + batch_pool("htcondor"), slurm, htcondor)
    for command in ("sbatch", "squeue", "scontrol", "scancel"):
        anyq.shim(command, f'if [ -e "$work/broken" ]; then {fault}; fi; exec $real "$@"')
    running = anyq.sh(GATED, "--pool", "slurm")
    anyq.until_running(running)
    anyq.write("broken", "")
    waiting = anyq.sh("echo >> once", "--pool", "slurm")
    anyq.finish(anyq.sh("true", "--pool", "htcondor"), anyq.sh("true", "--array", "1-20"))
    wait_until(lambda: anyq.json("pools")[1]["state"] == "down")
    assert anyq.json("show", running)["state"] == "running"
    (anyq.work / "broken").unlink()
    anyq.write("go", "")
    anyq.finish(running, waiting)
    assert len(anyq.lines("starts")) == len(anyq.lines("once")) == 1


def test_what_others_do_to_a_forwarded_job(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    stranger = slurm.run("sbatch", "--parsable", "-H", "--comment=anyq-0-slurm-1", "--wrap", "true").stdout.strip()
    cancelled, lost = anyq.sh(GATED, "--retries", 3), anyq.sh(GATED)
    wait_until(lambda: len(anyq.lines("starts")) == 2)
    slurm.run("scancel", pending_id(anyq, cancelled))
    assert anyq.finish(cancelled, status=1)["state"] == "cancelled"
    node = anyq.until_running(lost)["attempts"][0]["node"]
    slurm.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test", root=True)
    try:
        anyq.until(lost, lambda view: view["attempts"][0]["state"] == "lost")
    finally:
        slurm.run("scontrol", "update", f"NodeName={node}", "State=RESUME", root=True, check=False)
    anyq.write("go", "")
    assert [attempt["state"] for attempt in anyq.finish(lost)["attempts"]] == ["lost", "exited"]
    assert slurm_job(slurm, stranger)["JobState"] == "PENDING"


def test_a_job_that_the_pool_refuses_is_held_with_its_words(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    anyq.write("job", "#!/bin/sh\n#SBATCH --reservation=nonesuch -a 1-50\n")
    assert "reservation is invalid" in anyq("run", "job", status=1).stderr
    assert anyq.until(1, lambda view: not view["attempts"])["counts"] == {"held": 50}
    anyq("run", "--", "true")


def test_one_status_query_an_interval_whatever_the_number_of_jobs(make_user, slurm):
    anyq = make_user(batch_pool("slurm", poll_interval="1h"), slurm)
    for command in ("sbatch", "squeue", "sacct", "sinfo", "scancel"):
        anyq.shim(command, f'echo {command} >> "$work/calls"; exec $real "$@"')
    anyq("run", "--array", "1-30", "--", "true")
    assert collections.Counter(anyq.lines("calls")) == {"squeue": 1, "sbatch": 30}


@pytest.mark.parametrize("accounting", [False, True])
def test_results_outlive_the_pools_memory(make_user, accounting):
    with testbed.started("slurm", "MinJobAge=2\n", accounting) as slurm:
        anyq = make_user(batch_pool("slurm"), slurm)
        job = anyq.sh(GATED + "; [ $ANYQ_TASK_ID = 9 ] && kill -9 $$; exit $ANYQ_TASK_ID", "--array", "0,9,200")
        anyq.until_running(job, 3)
        anyq("server", "stop")
        anyq.write("go", "")
        wait_until(lambda: not slurm.run("squeue", "-h", "-t", "all").stdout, 150)
        attempts = anyq.finish(job, status=1)["attempts"]
        assert [(each["exit_code"], each["signal"]) for each in attempts] == [(0, None), (137, 9), (200, None)]


def test_force_cannot_make_a_pending_task_run_twice_or_after_its_cancellation(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    for command in ("squeue", "scancel"):
        anyq.shim(command, '[ ! -e "$work/broken" ] && exec $real "$@"')
    fill(slurm)
    jobs = [anyq.sh("echo $ANYQ_JOB_ID >> starts") for _ in range(2)]
    for job in jobs:
        pending_id(anyq, job)
    anyq.write("broken", "")
    wait_until(lambda: anyq.json("pools")[0]["state"] == "down")
    anyq("cancel", "--force", jobs[0])
    anyq("retry", "--force", jobs[1], status=1)
    assert anyq.finish(jobs[0], status=1)["attempts"] == []
    slurm.run("scancel", "--name", "other")
    wait_until(lambda: not native_queue(slurm))
    assert len(anyq.finish(jobs[1])["attempts"]) == 1
    assert anyq.lines("starts") == [str(jobs[1])]


def test_what_a_pool_cannot_honour_is_said(make_user, slurm):
    anyq = make_user(LOCAL + batch_pool("slurm"), slurm)
    assert "disk is not tracked in slurm" in anyq("run", "--pool", "slurm", "--disk", "1G", "--", "true").stderr
    assert "no pool has a partition typo; it may run in here" in anyq("run", "--queue", "typo", "--", "true").stderr


def test_a_task_gets_what_its_pool_sets_for_the_job_and_nothing_of_the_servers(make_user, htcondor):
    with testbed.shared_folder() as folder:
        (folder / "prolog").write_text("#!/bin/sh\necho export TMPDIR=/var/tmp; echo export LOCAL_SCRATCH=/s\n")
        (folder / "prolog").chmod(0o755)
        with testbed.started("slurm", f"TaskProlog={folder}/prolog\n") as slurm:
            anyq = make_user(batch_pool("slurm") + batch_pool("htcondor"), slurm, htcondor)
            anyq("server", "start", env={"SERVERS": "1"})
            code = "echo $TMPDIR $LOCAL_SCRATCH $SERVERS $CUDA_VISIBLE_DEVICES"
            done = anyq(
                "run", "--pool", "slurm", "--", "sh", "-c", code, env={"TMPDIR": "/tmp", "CUDA_VISIBLE_DEVICES": "7"}
            )
            assert done.stdout == "/var/tmp /s\n"
            anyq.write("job.sub", "executable = /usr/bin/env\nrequest_cpus = 2\noutput = out\nqueue\n")
            assert "OMP_NUM_THREADS=2" in anyq("run", "--pool", "htcondor", "job.sub").stdout.split()
