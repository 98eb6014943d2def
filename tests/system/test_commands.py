"""The commands, on this machine's pool."""

import contextlib
import os
import pty
import signal

import pytest

from tests.databases import sqlite_only
from tests.system.user import GATED, LOCAL
from tests.testbed import wait_until


def test_the_first_command_needs_no_configuration(make_user):
    anyq = make_user(None)
    done = anyq("run", "--", "sh", "-c", "echo out; echo err >&2; exit 3", status=3)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    assert [(pool["name"], pool["cpus"]) for pool in anyq.json("pools")] == [("local", len(os.sched_getaffinity(0)))]
    assert (anyq.home / "state").stat().st_mode & 0o077 == 0


def test_without_anyq_home_the_xdg_folders_serve(anyq):
    env = {"ANYQ_HOME": "", "XDG_STATE_HOME": str(anyq.root / ("long" * 40))}
    anyq("init", env=env)
    try:
        anyq("run", "--", "true", env=env)
    finally:
        anyq("server", "stop", env=env)
    assert (anyq.root / ".config/anyq/anyq.toml").exists()
    assert (anyq.root / ("long" * 40) / "anyq/anyq.db").exists()


def test_submit_prints_only_the_id_and_a_key_gives_one_job(anyq):
    racers = [anyq.start("submit", "--key", "k", "--", "sh", "-c", "echo >> starts") for _ in range(4)]
    assert [racer.communicate() for racer in racers] == [("1\n", "")] * 4
    anyq.finish(1)
    anyq("server", "stop")
    assert anyq.submit("--key", "k", "--", "true") == 1
    assert len(anyq.lines("starts")) == len(anyq.json("jobs")) == 1


def test_a_task_gets_the_environment_folder_and_umask_of_its_submission(anyq):
    anyq("server", "start", env={"ONLY_SERVER": "1"})
    code = 'echo "$ANYQ_JOB_ID $ANYQ_TASK_ID $ANYQ_POOL $MINE ${ONLY_SERVER-no} $(pwd) $(umask)"; yes | true'
    done = anyq("run", "--array", 7, "--", "sh", "-c", code, env={"MINE": "caf\udce9 {job}"}, umask=0o027)
    assert done.stdout == f"1 7 here caf\udce9 {{job}} no {anyq.work} 0027\n"
    assert done.stderr == ""  # As SIGPIPE is not ignored.


def test_a_throttle_limits_running_tasks(anyq):
    job = anyq.sh(GATED, "--array", "10-20:2%2")
    assert anyq.until_running(job, 2)["counts"] == {"queued": 4, "running": 2}
    assert "throttle lets only 2 tasks" in anyq("why", job).stdout
    anyq("edit", job, "--throttle", 3)
    anyq.until_running(job, 3)
    anyq.write("go", "")
    assert [attempt["task"] for attempt in anyq.finish(job)["attempts"]] == [10, 12, 14, 16, 18, 20]


def test_priority_then_age_orders_jobs_and_nice_goes_last(anyq):
    anyq.until_running(anyq.sh(GATED, "--cpus", 4))
    options = {"nice": ["--nice", "--priority", 9], "old": [], "young": [], "urgent": ["--priority", 5], "edited": []}
    jobs = [anyq.sh(f"echo {name} >> order", "--cpus", 4, *each) for name, each in options.items()]
    anyq("edit", jobs[-1], "--priority", 7)
    assert "since that job has a higher priority. 2 other jobs are ahead too." in anyq("why", jobs[2]).stdout
    anyq.write("go", "")
    anyq.finish(*jobs)
    assert anyq.lines("order") == ["edited", "urgent", "old", "young", "nice"]


def test_dependencies(anyq):
    parent = anyq.sh(GATED + "; test -e fixed")
    child = anyq.sh("echo child >> order", "--after", parent)
    grandchild = anyq.sh("echo grandchild >> order", "--after", child)
    always = anyq.sh("true", "--after", f"{parent}:ended")
    rescue = anyq.sh("true", "--after", f"{parent}:failed")
    anyq.finish(anyq.sh("true", "--after", f"{parent}:started"))
    assert f"waits for job {parent} to succeed" in anyq("why", child).stdout
    anyq.kill_server()
    anyq.write("go", "")
    anyq.finish(always, rescue)
    assert anyq.finish(child, grandchild, status=1)["state"] == "cancelled"
    assert f"depends on job {parent}, which ended as failed" in anyq("why", child).stdout
    anyq.write("fixed", "")
    anyq("retry", parent, child, grandchild)
    anyq.finish(grandchild)
    assert anyq.lines("order") == ["child", "grandchild"]
    assert "no such job" in anyq("submit", "--after", 99, "--", "true", status=2).stderr


def test_retries_and_retry(anyq):
    job = anyq.sh(
        'echo >> "n$ANYQ_TASK_ID"; test "$(wc -l < "n$ANYQ_TASK_ID")" -ge "$ANYQ_TASK_ID"',
        "--array",
        "1-4",
        "--retries",
        1,
    )
    assert anyq.finish(job, status=1)["counts"] == {"done": 2, "failed": 2}
    assert "Task 1.3 and 1 other failed: it exited with status 1" in anyq("why", job).stdout
    anyq("wait", f"{job}.2")
    anyq("retry", f"{job}.3")
    assert anyq.finish(job, status=1)["counts"] == {"done": 3, "failed": 1}
    anyq("retry", job)
    assert anyq.finish(job)["counts"] == {"done": 4}
    assert [len(anyq.lines(f"n{task}")) for task in (1, 2, 3, 4)] == [1, 2, 3, 4]
    anyq("retry", job, status=1)


def test_hold_release_and_cancel_of_jobs_and_tasks(anyq):
    job = anyq.sh(GATED, "--array", "1-10")
    anyq.until_running(job, 4)
    assert "6 tasks held; 4 running will finish" in anyq("hold", job).stdout
    anyq("cancel", f"{job}.1", f"{job}.9")
    anyq("wait", f"{job}.1", status=1)
    anyq.write("go", "")
    view = anyq.until(job, lambda view: view["state"] == "held")
    assert view["counts"] == {"held": 5, "done": 3, "cancelled": 2}
    assert "timed out" in anyq("wait", "--timeout", 0.1, job, status=1).stderr
    anyq("release", f"{job}.5")
    anyq("wait", f"{job}.5")
    anyq("release", job)
    assert anyq.finish(job, status=1)["counts"] == {"done": 8, "cancelled": 2}
    assert sorted(map(int, anyq.lines("ends"))) == [2, 3, 4, 5, 6, 7, 8, 10]


def test_a_million_short_tasks_can_be_held_and_cancelled_without_losing_count(anyq):
    job = anyq.sh('echo "$ANYQ_TASK_ID" >> starts', "--array", "1-1000000", "--output", "/dev/null")
    wait_until(lambda: len(anyq.lines("starts")) > 1000)
    anyq("hold", job)
    done = anyq.until(job, lambda view: view["state"] == "held")["counts"]["done"]
    assert len(set(anyq.lines("starts"))) == len(anyq.lines("starts")) == done
    anyq("cancel", job)
    assert anyq.finish(job, status=1)["counts"] == {"done": done, "cancelled": 1_000_000 - done}


def test_tasks_fetched_ahead_do_not_wait_behind_a_long_one(anyq):
    job = anyq.sh(f'if [ "$ANYQ_TASK_ID" = 300 ]; then {GATED}; fi', "--array", "1-900", "--output", "/dev/null")
    anyq.until(job, lambda view: view["counts"] == {"done": 899, "running": 1})
    anyq("cancel", f"{job}.300")
    assert anyq.finish(job, status=1)["counts"] == {"done": 899, "cancelled": 1}


def test_resources_are_partitioned_and_gpus_are_named(make_user):
    anyq = make_user(LOCAL + 'gpus = ["a", "b", "c"]\ndisk = "10G"\nresources = { Licence = 1 }\n')
    for options, at_once in [("--memory 1500M", 2), ("--disk 3G", 3), ("--resource licence=1", 1), ("--whole-node", 1)]:
        job = anyq.sh(GATED, "--array", "1-4", *options.split())
        anyq.until_running(job, at_once)
        assert "it is busy" in anyq("why", job).stdout
        anyq("cancel", job)
        assert len(anyq.finish(job, status=1)["attempts"]) == at_once
    jobs = [anyq.sh(f'echo "<$CUDA_VISIBLE_DEVICES>" >> gpus; {GATED}', "--gpus", count) for count in (2, 1, 0)]
    wait_until(lambda: len(anyq.lines("gpus")) == 3)
    assert sorted(anyq.lines("gpus")) == ["<>", "<a,b>", "<c>"]
    anyq.write("go", "")
    anyq.finish(*jobs)


def test_requirements_and_rank_on_both_sides(make_user):
    anyq = make_user(
        '[pools.slow]\nkind = "local"\ncpus = 1\nattributes = { Speed = 1, Site = "a" }\nrank = "TARGET.Urgency"\n'
        '[pools.fast]\nkind = "local"\ncpus = 1\nattributes = { Speed = 2 }\nrequirements = \'Project =?= "x"\'\n'
    )

    def pool(*options):
        return anyq("run", *options, "--", "sh", "-c", "echo $ANYQ_POOL").stdout.strip()

    assert pool("--rank", "Speed", "--set", 'Project="x"') == "fast"
    assert pool("--rank=-Speed", "--set", 'Project="x"') == pool("--rank", "Speed") == "slow"
    assert pool("--requires", "Speed > 1", "--set", 'Project="x"') == "fast"
    said = anyq("run", "--requires", 'Speed > 1 && OpSys == "LINUX"', "--", "true", status=1).stderr
    assert "slow: `Speed > 1` is not true (Speed is 1)" in said
    assert 'fast: the node\'s requirement `Project =?= "x"` is not met' in said
    anyq.until_running(anyq.sh(GATED))
    jobs = [anyq.sh(f"echo {urgency} >> order", "--set", f"Urgency={urgency}") for urgency in (1, 3, 2)]
    anyq.write("go", "")
    anyq.finish(*jobs)
    assert anyq.lines("order") == ["3", "2", "1"]


def test_a_job_that_can_never_run_is_told_so_and_can_be_edited(anyq):
    done = anyq("submit", "--memory", "128G", "--", "true")
    assert done.stdout == "1\n"
    assert "needs 128 GiB of memory; the largest node has 4 GiB" in done.stderr
    assert "the largest node has 4 GiB" in anyq("why", 1).stdout
    plan = anyq.json("plan", "--memory", "128G", "--time", "1h", "--", "a", "b c")
    assert plan["request"].items() >= {"cpus": 1, "memory_mib": 131072, "gpus": 0, "nodes": 1, "time_s": 3600}.items()
    assert (plan["format"], plan["tasks"], plan["first_task"]["argv"]) == ("command", 1, ["a", "b c"])
    assert [pool["fits"] for pool in plan["pools"]] == [False]
    anyq("edit", 1, "--memory", "1G")
    anyq.finish(1)
    assert len(anyq.json("jobs")) == 1


def test_an_edit_changes_what_a_script_is_told_of_its_size(anyq):
    anyq.write("job", "#!/bin/sh\n#SBATCH -c 16 --mem=1G -H -o out\necho $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE\n")
    anyq("edit", anyq.submit("job"), "--cpus", 2, "--memory", "2G")
    anyq("release", 1)
    anyq.finish(1)
    assert anyq.lines("out") == ["2 2048"]


@pytest.mark.parametrize(
    "expression",
    [
        "size(" + 'regexps("(.*)", ' * 40 + '"xx"' + ', "\\\\1\\\\1\\\\1")' * 40 + ") > 0",
        "[a0 = 1; " + "".join(f"a{n + 1} = a{n} + a{n}; " for n in range(60)) + "].a60 > 0",
    ],
    ids=["memory", "time"],
)
def test_an_expression_that_overwhelms_the_library_is_refused(anyq, expression):
    anyq.expects_errors = True
    pid = anyq.json("server", "start")["pid"]
    assert "too much time or memory" in anyq("submit", "--requires", expression, "--", "true", status=2).stderr
    anyq("run", "--requires", "Cpus > 1", "--", "true")
    assert (anyq.server()["pid"], len(anyq.json("jobs"))) == (pid, 1)


def test_bad_input_names_its_cause_and_submits_nothing(anyq):
    anyq.write("bad.sh", "#!/bin/sh\n#SBATCH --mem=lots\n")
    for arguments, words in {
        ("--time", "30", "--", "true"): "ambiguous",
        ("--cpus", "0", "--", "true"): "from 1 up",
        ("--requires", "Memory 2", "--", "true"): "Memory",
        ("--set", "a b=1", "--", "true"): "not an attribute name",
        ("--set", "Owner=1", "--", "true"): "cannot be set",
        ("--pool", "nowhere", "--", "true"): "the pools are here",
        ("--array", "1-99999999", "--", "true"): "10,000,000",
        ("bad.sh",): "bad.sh:2",
        ("missing.sh",): "missing.sh",
        ("echo", "hello"): "put -- before it",
        (): "name a job file",
    }.items():
        assert words in anyq("submit", *arguments, status=2).stderr
    assert anyq.json("jobs") == []
    assert "there is no job 5" in anyq("show", 5, status=1).stderr
    anyq("show", "x", status=2)


def test_a_task_that_cannot_start_says_why(anyq):
    assert anyq("run", "--", "nonesuch", status=127).stderr == "anyq: nonesuch: command not found\n"
    anyq.write("script", "#!/nowhere/python\n")
    assert "#! line is missing" in anyq("run", "script", status=127).stderr
    assert "/proc/none" in anyq("run", "--output", "/proc/none/out", "--", "true", status=1).stderr


def test_logs(anyq):
    job = anyq.sh(f'echo "first $ANYQ_TASK_ID"; {GATED}; echo "last $ANYQ_TASK_ID" >&2', "--array", "1-2")
    with anyq.start("logs", "-f", job) as follower:
        assert follower.stdout.readline() == "first 1\n"
        anyq.write("go", "")
        assert follower.communicate() == ("first 2\n", "last 1\nlast 2\n")
    assert anyq("logs", job).stdout == "first 1\nfirst 2\n"
    assert anyq("logs", f"{job}.2").stdout == "first 2\n"
    anyq("run", "--array", "3-4", "--output", "new/%A-%a.txt", "--", "sh", "-c", "echo a; echo b >&2")
    assert anyq.lines("new/2-4.txt") == ["a", "b"]


def test_a_name_cannot_disturb_a_listing(anyq):
    anyq.sh("true", "--name", "a\n\x1b[2Jb")
    assert "a\\n\\x1b[2Jb" in anyq("jobs").stdout
    assert anyq.json("jobs")[0]["name"] == "a\n\x1b[2Jb"


def test_an_array_has_a_progress_bar_on_a_terminal(anyq):
    ours, theirs = pty.openpty()
    with anyq.start("run", "--array", "1-25", "--", "true", stderr=theirs, env={"TERM": "xterm"}) as process:
        os.close(theirs)
        drawn = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                drawn += more
    assert process.returncode == 0
    assert "━" in drawn.decode() and "25/25" in drawn.decode()


def test_interrupting_run_cancels_the_job(anyq):
    with anyq.start("run", "--", "sh", "-c", "echo ready; sleep 1000") as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert anyq.finish(1, status=1)["state"] == "cancelled"


def test_a_bad_reload_leaves_the_configuration_in_force(anyq):
    job = anyq.sh(GATED, "--array", "1-6")
    anyq.until_running(job, 4)
    for config, words in {
        LOCAL + "cpu = 2\n": "pools.here.cpu: unknown key",
        LOCAL + 'requirements = "a b"\n': "pools.here.requirements is not a ClassAd expression",
    }.items():
        anyq.configure(config)
        assert words in anyq("server", "reload", status=2).stderr
        assert words in anyq("check", status=2).stderr
    assert "anyq server reload" in anyq("submit", "--", "true").stderr
    anyq.configure(LOCAL.replace("here", "there"))
    assert "pool here still has tasks" in anyq("server", "reload", status=1).stderr
    assert [pool["cpus"] for pool in anyq.json("pools")] == [4]
    anyq.configure(LOCAL.replace("cpus = 4", "cpus = 6"))
    anyq("server", "reload")
    anyq.until_running(job, 6)
    anyq.write("go", "")
    anyq.finish(job)
    assert sorted(anyq.lines("starts")) == list("123456")


def test_a_bad_configuration_stops_the_first_command(make_user):
    anyq = make_user('[pools.a]\nkind = "slrum"\n')
    assert "pools.a.kind: 'slrum' is not known" in anyq("submit", "--", "true", status=2).stderr
    assert anyq.json("server", "status", status=1)["running"] is False


def test_init_and_check(make_user):
    anyq = make_user(None)
    anyq("init")
    assert "exists already" in anyq("init", status=1).stderr
    assert [(pool["name"], pool["ok"]) for pool in anyq.json("check")["pools"]] == [("local", True)]


@sqlite_only
def test_the_server_in_the_foreground(anyq):
    with anyq.start("server", "start", "--foreground") as server:
        assert wait_until(lambda: anyq.json("server", "status", status=None)["pid"]) == server.pid
        assert "running already" in anyq("server", "start", "--foreground", status=1).stderr
        server.terminate()
        server.communicate()
    assert server.returncode == 0
    wait_until(lambda: not anyq.processes())


def test_a_script_that_is_run_as_a_command_needs_its_software_too(anyq):
    anyq.write("work.sh", "#!/bin/bash\nmodule load gcc\n")
    for command in (["./work.sh"], ["bash", "work.sh"]):
        assert "uses `module`" in anyq("run", "--", *command, status=1).stderr


def test_running_an_impossible_job_by_its_key_does_not_hang(anyq):
    anyq.submit("--key", "k", "--memory", "1T", "--", "true")
    assert "no pool can run" in anyq("run", "--key", "k", "--memory", "1T", "--", "true", status=1).stderr


def test_output_is_neither_overwritten_by_other_tasks_nor_kept_when_empty(anyq):
    anyq("run", "--array", "1-9", "--output", "all", "--", "sh", "-c", "echo $ANYQ_TASK_ID")
    assert sorted(anyq.lines("all")) == list("123456789")
    anyq("run", "--array", "1-9", "--", "true")
    assert not list((anyq.home / "state/logs").rglob("*.*"))


def test_time_in_suspension_does_not_count(anyq):
    job = anyq.sh(f"echo $PPID > parent; {GATED}", "--time", "4s")
    parent = int(wait_until(lambda: anyq.lines("parent"))[0])
    os.kill(parent, signal.SIGSTOP)
    anyq.finish(anyq.sh("sleep 100", "--time", "5s"), status=1)
    os.kill(parent, signal.SIGCONT)
    anyq("jobs")
    anyq.write("go", "")
    anyq.finish(job)
