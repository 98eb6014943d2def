"""Eviction and suspension of real processes."""

import time

import pytest

from tests.system.user import GATED, is_alive, kill, pilot_pool, running
from tests.system.witness import Witness
from tests.testbed import wait_until

GROUPS = "[groups.low]\n[groups.high]\npriority = 1\n"
BY_GROUP = GROUPS + '[preemption]\nby = ["group"]\n'
SUSPENDING = BY_GROUP + 'action = "suspend"\n'
LOW, HIGH = ("--group", "low", "--cpus", 2), ("--group", "high", "--cpus", 2)

on_both = pytest.mark.parametrize("agents", [(), ("one",)], ids=["local", "agent"])


@on_both
def test_a_victim_has_its_run_time_its_notice_and_its_grace_and_runs_again(make_site, agents):
    anyq = make_site(BY_GROUP + 'min_run = 1.5\nsignal = "USR1"\ngrace = 1\n', agents)
    victim = Witness(anyq, *LOW, stubborn=True).started()
    winner = Witness(anyq, *HIGH).started()
    (notice,), (first,) = victim.notices(), victim.show()["attempts"]
    assert notice - first["started_at"] >= 1.5
    assert winner.starts()[0] - first["started_at"] >= 2.5
    assert winner.saw() == []
    assert f"job {winner.id}" in first["reason"]
    assert "had to make way" in victim.why()
    assert winner.finish() == ["exited"]
    assert victim.finish() == ["evicted", "exited"]
    assert anyq.json("pools")[0]["preemptions"] == 1


def test_a_victim_that_saves_its_work_and_exits_with_0_is_not_done(make_site):
    anyq = make_site(BY_GROUP + 'grace = "1h"\n')
    victim = anyq.sh(f"trap 'exit 0' TERM; {GATED}", *LOW)
    wait_until(lambda: anyq.lines("starts"))
    assert Witness(anyq, *HIGH).finish() == ["exited"]
    wait_until(lambda: len(anyq.lines("starts")) == 2)
    anyq.write("go", "")
    assert [each["state"] for each in anyq.finish(victim)["attempts"]] == ["evicted", "exited"]


def test_an_eviction_uses_no_retry(make_site):
    anyq = make_site(BY_GROUP)
    victim = anyq.sh(f"{GATED}; exit 3", *LOW, "--retries", 1)
    wait_until(lambda: anyq.lines("starts"))
    Witness(anyq, *HIGH).finish()
    anyq.write("go", "")
    assert [each["state"] for each in anyq.finish(victim, status=1)["attempts"]] == ["evicted", "exited", "exited"]


def test_a_victim_that_forbids_reruns_is_held(make_site):
    anyq = make_site(BY_GROUP)
    anyq.write("once", f"#!/bin/sh\n#SBATCH --no-requeue\n{GATED}\n")
    victim = anyq.submit(*LOW, "once")
    wait_until(lambda: anyq.lines("starts"))
    Witness(anyq, *HIGH).finish()
    anyq.write("go", "")
    assert anyq.json("show", victim)["state"] == "held"
    assert "evicted" in anyq("why", victim).stdout
    anyq("release", victim)
    assert anyq.finish(victim)["state"] == "done"


def test_an_eviction_goes_on_without_the_server(make_site):
    anyq = make_site(BY_GROUP + "grace = 2\n")
    victim = Witness(anyq, *LOW, stubborn=True).started()
    winner = Witness(anyq, *HIGH)
    wait_until(victim.notices)
    anyq.kill_server()
    wait_until(lambda: not any(map(is_alive, victim.pids())))
    assert winner.finish() == ["exited"]
    assert winner.saw() == []
    assert victim.finish() == ["evicted", "exited"]


def test_cancelling_cuts_a_long_grace_short(make_site):
    anyq = make_site(BY_GROUP + 'signal = "USR1"\ngrace = "1h"\n')
    victim = Witness(anyq, *LOW).started()
    winner = Witness(anyq, *HIGH)
    wait_until(victim.notices)
    assert "being evicted" in victim.why()
    assert "being cleared for it" in winner.why()
    anyq("cancel", victim.id)
    assert winner.started().saw() == []
    assert victim.show()["state"] == "cancelled"


@on_both
def test_a_suspended_task_is_stopped_outlives_the_server_and_goes_on(make_site, agents):
    anyq = make_site(SUSPENDING, agents)
    victim = Witness(anyq, *LOW, stubborn=True).started()
    winner = Witness(anyq, *HIGH).started()
    assert victim.stopped() == [True, True]
    assert [each["id"] for each in anyq.json("jobs", "--state", "suspended")] == [victim.id]
    anyq.kill_server()
    assert f"job {winner.id}" in anyq.until_why(victim.id, "is suspended in")
    assert (victim.show()["counts"], victim.stopped()) == ({"suspended": 1}, [True, True])
    winner.finish()
    anyq.until_running(victim.id)
    wait_until(lambda: not any(victim.stopped()))
    assert (victim.finish(), len(victim.starts())) == (["exited"], 1)


def test_a_suspended_task_outlives_its_agent(make_site):
    anyq = make_site(SUSPENDING)
    victim = Witness(anyq, *LOW).started()
    winner = Witness(anyq, *HIGH).started()
    kill(anyq.server()["pid"], anyq.server()["agents"][0]["pid"])
    anyq.until_why(victim.id, "is suspended in")
    assert victim.stopped() == [True]
    assert (winner.finish(), victim.finish()) == (["exited"], ["exited"])


def test_time_spent_suspended_counts_against_no_limit_and_no_account(make_site):
    anyq = make_site(SUSPENDING)
    victim = Witness(anyq, *LOW, "--time", "3s").started()
    winner = Witness(anyq, *HIGH).started()
    wait_until(lambda: time.time() > victim.starts()[0] + 3.2)
    victim.let_go()
    assert (winner.finish(), victim.finish()) == (["exited"], ["exited"])
    (attempt,), (other,) = victim.show()["attempts"], winner.show()["attempts"]
    awake_s = attempt["ended_at"] - attempt["started_at"] - (other["ended_at"] - other["started_at"])
    used = {row["group"]: row["core_hours"] * 3600 / 2 for row in anyq.json("usage")}
    assert used["low"] == pytest.approx(awake_s, abs=0.5)


def test_a_suspended_task_can_be_cancelled(make_site):
    anyq = make_site(SUSPENDING)
    victim = Witness(anyq, *LOW).started()
    winner = Witness(anyq, *HIGH).started()
    anyq("cancel", victim.id)
    anyq.until_state(victim.id, "cancelled")
    assert not any(map(is_alive, victim.pids()))
    assert (anyq.json("pools")[0]["free_cpus"], winner.finish()) == (0, ["exited"])


def test_a_nice_job_goes_last_and_gives_way_only_if_it_has_agreed_to(make_site):
    anyq = make_site()
    first = Witness(anyq, "--nice", "--cpus", 2).started()
    nice, other = Witness(anyq, "--nice", "--preemptible", "--cpus", 2), Witness(anyq, "--cpus", 2)
    assert f"Job {other.id} is ahead of it for the same nodes, since nice jobs go last" in nice.why()
    assert first.finish() == ["exited"]
    other.started()
    assert nice.starts() == []
    other.finish()
    nice.started()
    assert Witness(anyq).finish() == ["exited"]
    assert nice.finish() == ["evicted", "exited"]


def test_short_tasks_that_an_agent_has_fetched_ahead_do_not_keep_a_job_out(make_site):
    anyq = make_site('[preemption]\nby = ["nice"]\n')
    filler = anyq.sh("true", "--nice", "--array", "1-1000000", "--output", "/dev/null")
    anyq.until(filler, lambda view: view["counts"].get("done", 0) > 50)
    assert Witness(anyq, "--cpus", 2).finish() == ["exited"]
    assert anyq.json("jobs")[0]["counts"].keys() <= {"done", "running", "queued"}


@on_both
def test_an_allocation_is_lent_only_to_what_will_give_it_back(make_site, agents):
    anyq = make_site('[groups.owner]\nallocation = { cpus = 2 }\nreclaim = "1m"\n[groups.guest]\n', agents)
    endless = Witness(anyq, "--group", "guest")
    assert "it may borrow with --time 1m or less, or with --preemptible" in endless.why()
    short = Witness(anyq, "--group", "guest", "--time", "1m").started()
    willing = Witness(anyq, "--group", "guest", "--preemptible").started()
    assert [row["borrowed_cpus"] for row in anyq.json("shares") if row["kind"] == "group"] == [2, 0]
    assert Witness(anyq, "--group", "owner").finish() == ["exited"]
    assert (willing.finish(), short.finish(), endless.starts()) == (["evicted", "exited"], ["exited"], [])


def test_an_expression_chooses_the_victims(make_site):
    anyq = make_site("[preemption]\nwhen = 'MY.Urgent && TARGET.Spare'\n")
    spare, other = Witness(anyq, "--set", "Spare=true").started(), Witness(anyq).started()
    assert Witness(anyq, "--set", "Urgent=true").finish() == ["exited"]
    assert (spare.finish(), other.finish()) == (["evicted", "exited"], ["exited"])


def test_a_reload_that_ends_preemption_leaves_nothing_suspended_for_ever(make_site):
    anyq = make_site(SUSPENDING)
    victim = Witness(anyq, *LOW).started()
    winner = Witness(anyq, *HIGH).started()
    anyq.configure((anyq.home / "anyq.toml").read_text().replace(SUSPENDING, ""))
    anyq("server", "reload")
    assert (winner.finish(), victim.finish()) == (["exited"], ["exited"])


def test_run_follows_a_task_through_its_eviction(make_site):
    anyq = make_site(BY_GROUP)
    with running(anyq.start("run", *LOW, "--", "sh", "-c", f"echo begun; {GATED}; echo ended; exit 7")) as process:
        assert process.stdout.readline() == "begun\n"
        Witness(anyq, *HIGH).finish()
        anyq.write("go", "")
        assert (process.stdout.read(), process.wait()) == ("begun\nended\n", 7)
        assert "again" in process.stderr.read()


@pytest.mark.parametrize(("action", "ends"), [("requeue", ["evicted", "exited"]), ("suspend", ["exited"])])
def test_a_task_is_preempted_inside_a_pilot(make_user, slurm, action, ends):
    pool = pilot_pool("slurm", partitions=["short"], pilot_cpus=2, max_pilots=1)
    anyq = make_user(pool + f'[preemption]\nby = ["priority"]\naction = "{action}"\n', slurm)
    victim = Witness(anyq, "--cpus", 2, "--time", "5m").started()
    assert Witness(anyq, "--cpus", 2, "--time", "5m", "--priority", 1).started().finish() == ["exited"]
    assert victim.finish() == ends


def test_a_job_that_was_held_while_it_was_being_evicted_stays_held(make_site):
    anyq = make_site(BY_GROUP + 'signal = "USR1"\ngrace = "1h"\n')
    victim = Witness(anyq, *LOW).started()
    winner = Witness(anyq, *HIGH)
    wait_until(victim.notices)
    anyq("hold", victim.id)
    victim.let_go()
    winner.finish()
    assert victim.show()["state"] == "held"


def test_an_edit_of_its_group_lets_a_waiting_job_evict(make_site):
    anyq = make_site(BY_GROUP)
    victim, winner = Witness(anyq, *LOW).started(), Witness(anyq, *LOW)
    anyq("edit", winner.id, "--group", "high")
    assert (winner.started().finish(), victim.finish()) == (["exited"], ["evicted", "exited"])
    assert [row["group"] for row in anyq.json("usage")] == ["high", "low"]


def test_the_files_of_an_evicted_task_are_staged_afresh(make_site):
    anyq = make_site(BY_GROUP)
    anyq.write("in", "data\n")
    code = f"cat in >> out; cd {anyq.work}; {GATED}"
    victim = anyq.sh(code, *LOW, "--input", "in", "--fetch", "out")
    wait_until(lambda: anyq.lines("starts"))
    winner = Witness(anyq, *HIGH).started()
    assert anyq.lines("out") == []
    anyq.write("go", "")
    winner.finish()
    assert (len(anyq.finish(victim)["attempts"]), anyq.lines("out")) == (2, ["data"])


def test_a_job_is_not_left_suspended_by_one_that_was_cancelled(make_site):
    anyq = make_site(SUSPENDING)
    victim = Witness(anyq, *LOW).started()
    for _ in range(3):
        anyq("cancel", anyq.sh("sleep 1000", *HIGH))
    assert victim.finish() == ["exited"]
