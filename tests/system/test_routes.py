"""Routes and habits on a real server, and the expressions that it must survive."""

from pathlib import Path

from tests.system.conftest import native_queue
from tests.system.user import GATED, LOCAL, batch_pool
from tests.testbed import wait_until

SITE = """
[pools.disk]
kind = "local"
cpus = 4
attributes = { HostGroup = "disk" }

[routes.spare]
queues = ["spare"]
max_running = 1
edits = ["set NiceUser = true", 'set Requirements = HostGroup == "disk"']

[[habits]]
attribute = "JobFlavour"
value = "workday"
time = "10h"

[[habits]]
resource = "h_vmem"
becomes = "memory"
"""


def test_plan_why_and_shares_tell_of_the_route_that_a_job_takes(make_user):
    anyq = make_user(LOCAL + SITE)
    anyq.write("job.sub", 'executable = /bin/true\n+JobFlavour = "workday"\nqueue\n')
    options = ("--queue", "spare", "--resource", "h_vmem=64M")
    plan = anyq.json("plan", *options, "job.sub")
    assert (plan["route"], plan["request"]["time_s"], plan["request"]["memory_mib"]) == ("spare", 36000, 64)
    printed = anyq("plan", *options, "job.sub").stdout
    assert len(plan["edits"]) == 4
    assert all(each in printed for each in plan["edits"])
    job = anyq.sh(GATED, "--queue", "spare", "--array", "1-3", "--set", 'HostGroup="disk"')
    anyq.until_why(job, "route spare is using 1 task, and its limit is 1 task")
    anyq.until_running(job)
    (row,) = [each for each in anyq.json("shares") if each["route"] == "spare"]
    assert (row["tasks"], row["waiting_tasks"], row["limit_tasks"]) == (1, 2, 1)
    assert "route spare" in anyq("shares").stdout
    assert "It is nice" in anyq("why", job).stdout
    anyq.write("go", "")
    assert {each["pool"] for each in anyq.finish(job)["attempts"]} == {"disk"}


def test_slurm_gets_the_routes_partition_and_no_more_idle_jobs_than_its_cap(make_user, slurm):
    route = '[routes.wide]\nqueues = ["short"]\nmax_idle = 1\nedits = ["default RequestCpus = 16"]\n'
    anyq = make_user(batch_pool("slurm") + route, slurm)  # Slurm's own `short` has no node of that size.
    job = anyq.sh(GATED, "--queue", "short", "--array", "1-6")
    anyq.until_running(job, 2)
    anyq.until_why(job, "route wide has 1 job idle in batch pools, and its limit is 1")
    wait_until(lambda: len(native_queue(slurm)) == 3)
    assert set(slurm.run("squeue", "-h", "-o", "%P").stdout.split()) == {"long"}
    assert "1 idle" in anyq("shares").stdout
    anyq("cancel", job)


def test_init_converts_a_ces_routes_and_names_what_it_leaves_out(make_user):
    anyq, sample = make_user(None), Path(__file__).parents[1] / "routes" / "ce" / "old.conf"
    done = anyq("init", "--ce-routes", sample)
    assert "3 routes, 1 of them switched off" in done.stdout
    assert "set_PeriodicRemove" in done.stderr
    assert anyq("init", "--print", "--ce-routes", sample).stdout == (anyq.home / "anyq.toml").read_text()
    assert "no route takes this job" in anyq("submit", "--", "true", status=2).stderr


def test_hostile_expressions_are_refused_while_the_server_goes_on(make_user):
    anyq = make_user(LOCAL + "[routes.r]\nrequirements = 'Wish =?= 1'\n")
    doubling = [f"--set=A{n}=A{n + 1} + A{n + 1}" for n in range(60)] + ["--set=A60=1"]
    growing = [f"--set=A{n}=strcat(A{n + 1}, A{n + 1})" for n in range(60)] + ['--set=A60="x"']
    costly = "too much time or memory"
    hostile = [
        (["--requires", "(" * 101 + "true" + ")" * 101], "nested 101 deep; the limit is 100"),
        (["--set", "A=" + "{" * 9000 + "}" * 9000], "nested 9,000 deep; the limit is 100"),
        (["--requires", "1+" * 9000 + "1"], costly),
        (["--requires", "!" * 18000 + "true"], "is not a ClassAd expression"),
        (["--requires", "1+" * 20000 + "1"], "20,000"),
        ([*doubling, "--requires", "A0 > 0"], costly),
        ([*growing, "--set", "Wish=A0"], costly),
        (["--requires", " || ".join([f'regexp("^(a|a?)+$", "{"a" * 40}!") is true'] * 250)], costly),
    ]
    deepest, pid = anyq.sh("true", "--requires", "(" * 100 + "true" + ")" * 100), anyq.server()["pid"]
    for options, cause in hostile:
        with anyq.start("submit", *options, "--", "true") as process:
            assert anyq.server()["pid"] == pid
            said = process.communicate(timeout=100)[1]
        assert (process.returncode, cause in said) == (2, True), said[:500]
    anyq.finish(deepest, anyq.sh("true", "--requires", "Cpus > 0"))
