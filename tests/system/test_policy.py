"""Shares, usage and limits, and what `why`, `plan` and `check` say about them."""

import csv
import getpass
import json
import re

import pytest

from tests.system.user import LOCAL, batch_pool, pilot_pool
from tests.system.witness import Witness
from tests.testbed import wait_until

ME = getpass.getuser()
GROUPS = """
[groups.atlas]
allocation = { cpus = 3 }
[groups.atlas.higgs]
allocation = { cpus = 1 }
[groups.cms]
allocation = { cpus = 1 }
weight = 2
[groups.secret]
users = ["nobody"]
"""
ACCOUNTS = """
[groups.a]
allocation = { cpus = 3 }
accounts = { slurm = "phys" }
[groups.b]
accounts = { slurm = "chem" }
"""


def groups(anyq):
    return {row["group"]: row for row in anyq.json("shares") if row["kind"] == "group"}


def table(printed):
    """By the first cell. Columns begin or end where their heads do."""
    head, *rows = printed.splitlines()
    spans = {each[0]: each.span() for each in re.finditer(r"\S+(?: \S+)*", head)}
    found = {}
    for row in rows:
        cells = list(re.finditer(r"\S+(?: \S+)*", row))
        found[cells[0][0]] = {
            name: cell[0]
            for name, (first, last) in spans.items()
            for cell in cells
            if cell.start() < last and first < cell.end()
        }
    return found


def test_shares_and_usage_in_each_form_and_after_the_server_is_killed(make_user):
    anyq = make_user(LOCAL + '[policy]\nhalf_life = "10m"\n' + GROUPS)
    job = Witness(anyq, "--group", "atlas.higgs", "--cpus", 3, "--memory", "1G").started()
    waiting = Witness(anyq, "--group", "cms", "--cpus", 4, "--array", "1-5")
    anyq.until_running(job.id)
    figures = {name: (row["cpus"], row["borrowed_cpus"], row["waiting_tasks"]) for name, row in groups(anyq).items()}
    assert figures == {"atlas": (3, 0, 0), "atlas.higgs": (3, 2, 0), "cms": (0, 0, 5), "secret": (0, 0, 0)}
    shown = table(anyq("shares").stdout)
    assert [shown["atlas.higgs"][each] for each in ("ALLOCATION", "CORES", "BORROWED")] == ["1 core", "3", "2"]
    rows = list(csv.DictReader(anyq("shares", "--csv").stdout.splitlines()))
    assert [(row["user"], row["memory_mib"]) for row in rows if row["group"] == "atlas.higgs"] == [
        ("", "1024"),
        (ME, "1024"),
    ]
    anyq.kill_server()
    assert groups(anyq)["atlas.higgs"]["cpus"] == 3
    assert anyq.json("usage")[0]["core_hours"] > 0
    anyq("cancel", waiting.id)
    job.finish()

    (attempt,), (used,) = job.show()["attempts"], anyq.json("usage")
    hours = (attempt["ended_at"] - attempt["started_at"]) / 3600
    amounts = {"core_hours": 3 * hours, "memory_gib_hours": hours, "gpu_hours": 0}
    assert (used["group"], used["user"]) == ("atlas.higgs", ME)
    assert {name: used[name] for name in amounts} == pytest.approx(amounts, rel=0.01)
    recent = groups(anyq)["atlas"]["recent_cpus"]
    anyq.kill_server()
    assert anyq.json("usage") == [used]
    assert 0 < groups(anyq)["atlas"]["recent_cpus"] == pytest.approx(recent, rel=0.2, abs=0.001)
    (row,) = csv.DictReader(anyq("usage", "--csv", "--by", "pool").stdout.splitlines())
    assert (row["pool"], float(row["core_hours"])) == ("here", pytest.approx(3 * hours, rel=0.01))
    assert float(table(anyq("usage").stdout)["atlas.higgs"]["CORE-HOURS"]) == pytest.approx(3 * hours, abs=1e-4)
    assert anyq.json("usage", "--until", "2d") == []
    assert "is not a list of group, user" in anyq("usage", "--by", "colour", status=2).stderr


def test_the_group_that_has_used_less_goes_first_even_after_a_restart(make_site):
    anyq = make_site("[groups.a]\n[groups.b]\n[groups.c]\n")
    anyq("run", "--group", "a", "--cpus", 2, "--", "sleep", 0.5)
    blocker = Witness(anyq, "--group", "c", "--cpus", 2).started()
    anyq.kill_server()
    older = Witness(anyq, "--group", "a", "--cpus", 2, "--priority", 9)
    newer = Witness(anyq, "--group", "b", "--cpus", 2)
    assert f"Job {newer.id} is ahead of it for the same nodes, since group b has had less of its share" in older.why()
    blocker.finish()
    newer.started()
    assert older.starts() == []


@pytest.mark.parametrize(
    ("heading", "options", "whose"),
    [
        ('users."*"', (), f"user {ME}"),
        ("groups.a", ("--group", "a.b"), "group a"),
        ("queues.short", ("--queue", "short"), "queue short"),
    ],
)
def test_a_limit_holds_tasks_back_refuses_what_could_never_run_and_can_be_raised(make_user, heading, options, whose):
    config = LOCAL + f'[{heading}]\nlimits = {{ cpus = 2, time = "1h" }}\n[groups.a.b]\n'
    anyq = make_user(config)
    job = Witness(anyq, *options, "--array", "1-3").started(2)
    words = f"{whose} is using 2 cores, and its limit is 2 cores"
    assert words in job.why()
    (pool,) = anyq.json("plan", *options, "--", "true")["pools"]
    assert (pool["fits"], pool["reason"], pool["start_in_s"]) == (True, words, None)
    assert "2 cores, 1h a task" in anyq("shares").stdout
    assert job.show()["request"]["time_s"] == 3600
    for asked, most in ((("--cpus", 3), "2 cores"), (("--time", "2h"), "1h")):
        assert f"the limit of {whose} is {most}" in anyq("submit", *options, *asked, "--", "true", status=2).stderr
    anyq.kill_server()
    anyq.until_why(job.id, words)
    assert len(job.starts()) == 2
    anyq.configure(config.replace("cpus = 2", "cpus = 3"))
    anyq("server", "reload")
    job.started(3)


def test_a_limit_holds_for_short_tasks_too(make_user):
    anyq = make_user(LOCAL + '[users."*"]\nlimits = { tasks = 1 }\n')
    jobs = [anyq.sh("mkdir lock && rmdir lock", "--array", "1-100", "--memory", each) for each in ("1M", "2M")]
    assert anyq.finish(*jobs)["counts"] == {"done": 100}


def test_an_edit_cannot_get_round_a_limit(make_user):
    anyq = make_user(LOCAL + '[users."*"]\nlimits = { cpus = 2, time = "1h" }\n')
    job = anyq.sh("true", "--hold")
    for asked in (("--cpus", 3), ("--time", "2h")):
        assert f"the limit of user {ME}" in anyq("edit", job, *asked, status=2).stderr


def test_a_job_is_charged_only_to_a_group_of_its_owner(make_user):
    anyq = make_user(LOCAL + GROUPS + f'[groups.home]\nusers = ["{ME}"]\n')
    for group, words in (("atlsa", "there is no group 'atlsa'"), ("secret", f"{ME} is not in group secret")):
        said = anyq("submit", "--group", group, "--", "true", status=2).stderr
        assert f"{words}; you may use atlas, atlas.higgs, cms, home" in said
    assert anyq.json("jobs") == []
    anyq.write("job.sh", "#!/bin/sh\n#SBATCH -A cms\n")
    anyq.write("job.sub", "executable = /bin/true\naccounting_group = group_atlas.higgs\nqueue\n")
    plans = [anyq.json("plan", *each) for each in (["--", "true"], ["job.sh"], ["job.sub"])]
    assert [each["group"] for each in plans] == ["home", "cms", "atlas.higgs"]


def test_why_and_plan_tell_the_share_the_reservation_and_the_start(make_user):
    anyq = make_user(LOCAL + GROUPS)
    Witness(anyq, "--group", "cms", "--cpus", 2, "--time", "1h").started()
    wide = Witness(anyq, "--group", "atlas", "--cpus", 3, "--time", "1h")
    said = wide.why()
    assert "Group atlas, apart from its subgroups, is using no cores" in said
    assert re.search(r"It is expected to start in about (59m|1h)", said)
    long, short = (("--group", "cms", "--cpus", 2, "--time", each, "--", "true") for each in ("2h", "10m"))
    said = anyq("plan", *long).stdout
    assert "Group cms is using 2 cores, and its allocation is 1 core; this job would borrow." in said
    assert f"the room that it has is held for job {wide.id}" in said
    assert anyq.json("plan", *long)["pools"][0]["start_in_s"] == pytest.approx(7200, abs=100)
    assert anyq.json("plan", *short)["pools"][0]["start_in_s"] == 0
    behind = anyq.submit(*long)
    anyq.until_why(wide.id, "is reserved for it")
    assert f"held for job {wide.id}; only what ends within" in anyq("why", behind).stdout
    assert anyq.json("plan", *short)["pools"][0]["start_in_s"] == 0
    anyq("run", *short)


def test_check_rejects_a_guarantee_that_cannot_be_kept(make_user):
    config = LOCAL + '[groups.a]\nallocation = { cpus = 4 }\nreclaim = "10m"\n'
    anyq = make_user(config)
    assert "is valid" in anyq("check").stdout
    anyq.configure(config + '[preemption]\nby = ["allocation"]\nmin_run = "1h"\n')
    assert "groups.a.reclaim: it is 10m, but preemption.min_run" in anyq("check", status=2).stderr
    anyq.configure(config.replace("{ cpus = 4 }", "{ cpus = 5 }"))
    said = anyq("check", status=1).stdout
    assert "the groups are guaranteed 5 cores, and the pools that can keep a guarantee have 4 cores" in said


def test_a_site_replays_its_own_history(make_user):
    anyq = make_user(LOCAL + GROUPS)
    anyq.finish(anyq.sh("true", "--group", "cms", "--array", "1-6"), anyq.sh("true", "--group", "atlas", "--cpus", 4))
    anyq("check")
    history = anyq.write("history.jsonl", anyq("history").stdout)
    tasks = [json.loads(line) for line in anyq.lines(history.name)[1:]]
    assert sorted((each["group"], each["cpus"]) for each in tasks) == [("atlas", 4), *[("cms", 1)] * 6]
    assert anyq.json("simulate", history, "--config", anyq.home / "anyq.toml")["jobs"] == 7
    assert anyq.json("simulate", history, "--cpus", 4)["jobs"] == 7


@pytest.mark.parametrize("pool", [batch_pool, pilot_pool])
def test_each_group_runs_in_its_own_account(make_user, slurm, pool):
    anyq = make_user(pool("slurm", account="rest") + ACCOUNTS, slurm)
    for options in (("--group", "a"), ("--group", "b"), ()):
        Witness(anyq, *options, "--time", "1m").started()
    assert sorted(slurm.run("squeue", "-h", "-t", "R", "-o", "%a").stdout.split()) == ["chem", "phys", "rest"]
    wait_until(lambda: [row["tasks"] for row in groups(anyq).values()] == [1, 1, 1])
    assert not any(row["direct_cpus"] for row in groups(anyq).values())


def test_what_a_group_runs_directly_counts(make_user, slurm):
    anyq = make_user(batch_pool("slurm") + ACCOUNTS.replace("accounts", "limits = { cpus = 3 }\naccounts", 1), slurm)
    direct = slurm.run("sbatch", "--parsable", "-A", "phys", "-c3", "-o", "/dev/null", "--wrap", "sleep 1000").stdout
    wait_until(lambda: groups(anyq)["a"]["direct_cpus"] == 3)
    job = Witness(anyq, "--group", "a")
    said = job.why()
    assert "its allocation is 3 cores; this job would borrow" in said
    assert "group a is using 3 cores, and its limit is 3 cores" in said
    anyq("server", "stop")
    anyq.until_why(job.id, "its limit is 3 cores")
    assert job.show()["attempts"] == []
    assert [(row["group"], row["core_hours"] > 0) for row in anyq.json("usage")] == [("a", True)]
    slurm.run("scancel", direct.strip())
    assert job.finish() == ["exited"]


def test_a_forwarded_whole_node_job_is_charged_for_the_node(make_user, slurm):
    anyq = make_user(batch_pool("slurm", partitions=["short"]) + "[groups.a]\n", slurm)
    job = Witness(anyq, "--group", "a", "--whole-node").started()
    anyq.until_running(job.id)
    assert groups(anyq)["a"]["cpus"] == 4
    job.finish()
    (attempt,) = job.show()["attempts"]
    hours = (attempt["ended_at"] - attempt["started_at"]) / 3600
    assert anyq.json("usage")[0]["core_hours"] == pytest.approx(4 * hours, rel=0.01)


def test_jobs_of_a_group_that_has_been_removed_still_run(make_user):
    anyq = make_user(LOCAL + GROUPS)
    first, second = (Witness(anyq, "--group", "atlas.higgs", "--cpus", 4) for _ in range(2))
    first.started()
    anyq.configure(LOCAL + "[groups.new]\nallocation = { cpus = 1 }\n")
    anyq("server", "reload")
    assert "the job needs 4 cores" in second.why()
    assert sum(row["cpus"] for row in groups(anyq).values()) == 4
    anyq.kill_server()
    assert (first.finish(), second.finish()) == (["exited"], ["exited"])
    assert [row["group"] for row in anyq.json("usage")] == ["atlas.higgs"]


def test_a_limit_on_whole_nodes_counts_their_cores(make_user):
    anyq = make_user(LOCAL + '[users."*"]\nlimits = { cpus = 2 }\n')
    (pool,) = anyq.json("plan", "--whole-node", "--", "true")["pools"]
    assert pool["start_in_s"] is None
    assert pool["reason"] == f"it needs 4 cores, and the limit of user {ME} is 2 cores"


def test_the_sites_expressions_order_jobs_and_rank_nodes(make_site):
    anyq = make_site("[policy]\norder = 'Bribe'\nrank = 'TARGET.Machine == \"two\"'\n", ("one", "two"))
    blockers = [Witness(anyq, "--cpus", 2).started() for _ in range(2)]
    assert [each.show()["attempts"][0]["node"] for each in blockers] == ["two", "one"]
    poor, rich = (Witness(anyq, "--cpus", 2, "--set", f"Bribe={each}") for each in (1, 2))
    assert "the site's order puts it first" in poor.why()
    blockers[0].finish()
    rich.started()
    assert poor.starts() == []
    anyq.configure((anyq.home / "anyq.toml").read_text().replace("'Bribe'", "'Bribe +'"))
    assert "policy.order" in anyq("server", "reload", status=2).stderr
