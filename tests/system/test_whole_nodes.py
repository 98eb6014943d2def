"""Jobs that take a whole node, or several nodes."""

import re
import signal

import pytest

from tests.system.user import GATED, LOCAL, is_alive, kill, pilot_pool
from tests.system.witness import Witness
from tests.testbed import wait_until

GROUPS = '[preemption]\ngrace = 1\n[groups.other]\n[groups.bench]\nwhole_node_evicts = "{}"\n'
BENCHMARK = ("--whole-node", "--group", "bench")


def test_it_waits_for_what_a_finished_task_left_behind_and_keeps_others_out(make_site):
    anyq = make_site()
    earlier = Witness(anyq, stubborn=True).started()
    benchmark = Witness(anyq, "--whole-node")
    anyq.until_why(benchmark.id, "reserved for it")
    earlier.leave_child_behind()
    assert "it needs a whole node, and none is empty" in benchmark.why()
    earlier.finish()
    assert benchmark.started().saw() == []
    later = Witness(anyq)
    assert "none is free" in later.why()
    benchmark.finish()
    assert later.started().saw() == []


@pytest.mark.parametrize("agents", [(), ("one",)], ids=["local", "agent"])
def test_it_evicts_other_groups_and_waits_for_its_own(make_site, agents):
    anyq = make_site(GROUPS.format("other groups"), agents)
    theirs = Witness(anyq, "--group", "other", stubborn=True).started()
    ours = Witness(anyq, "--group", "bench").started()
    benchmark = Witness(anyq, *BENCHMARK)
    assert "none is empty" in benchmark.why()
    assert ours.finish() == ["exited"]
    assert benchmark.started().saw() == []
    assert (len(theirs.starts()), len(theirs.notices())) == (1, 1)
    benchmark.finish()
    assert theirs.started(2).show()["attempts"][0]["state"] == "evicted"


def test_it_evicts_everything_even_what_is_suspended(make_site):
    policy = GROUPS.format("everything").replace("grace", 'by = ["priority"]\naction = "suspend"\ngrace')
    anyq = make_site(policy)
    asleep = Witness(anyq, "--group", "other", stubborn=True).started()
    ours = Witness(anyq, "--group", "bench", stubborn=True).started()
    awake = Witness(anyq, "--group", "other", "--priority", 1).started()
    assert asleep.stopped() == [True, True]
    assert Witness(anyq, *BENCHMARK).started().saw() == []
    for each in (asleep, ours, awake):
        assert [attempt["state"] for attempt in each.show()["attempts"]] == ["evicted"]


def test_it_waits_for_a_task_whose_agent_and_server_were_killed(make_site):
    anyq = make_site()
    earlier = Witness(anyq, stubborn=True).started()
    benchmark = Witness(anyq, "--whole-node")
    kill(anyq.server()["pid"], anyq.server()["agents"][0]["pid"])
    anyq.until_why(benchmark.id, "reserved for it")
    earlier.leave_child_behind()
    assert benchmark.show()["state"] == "queued"
    earlier.let_go()
    assert benchmark.started().saw() == []


def test_a_machine_that_two_pools_share_is_whole_in_neither(make_user):
    anyq = make_user(LOCAL + LOCAL.replace("here", "also"))
    pools = anyq.json("plan", "--whole-node", "--", "true")["pools"]
    assert [(each["fits"], "is shared by pools also, here" in each["reason"]) for each in pools] == [(False, True)] * 2


def test_it_never_starts_in_a_pilot_that_has_part_of_a_node(make_user, slurm):
    anyq = make_user(pilot_pool("slurm", partitions=["short"], pilot_cpus=2, pilot_idle=60), slurm)
    assert anyq.finish(anyq.sh("true", "--time", "1m"))["attempts"][0]["in_pilot"]
    (partial,) = slurm.run("squeue", "-h", "-o", "%N").stdout.split()
    benchmark = Witness(anyq, "--whole-node", "--time", "1m").started()
    node = anyq.until_running(benchmark.id)["attempts"][0]["node"]
    assert (node != partial, slurm.run("squeue", "-h", "-w", node, "-o", "%C").stdout.split()) == (True, ["4"])


def test_a_job_of_two_nodes_takes_both_or_neither_and_has_a_host_file(make_site):
    anyq = make_site(agents=("one", "two"))
    earlier = Witness(anyq).started()
    wide = anyq.sh(f'sort "$ANYQ_HOSTFILE" > hosts; echo "$ANYQ_NODELIST" > list; {GATED}', "--nodes", 2, "--cpus", 4)
    assert re.search("Nodes (one, two|two, one) are reserved for it", anyq.until_why(wide, "reserved"))
    assert (anyq.json("pools")[0]["free_cpus"], anyq.lines("starts")) == (3, [])
    earlier.finish()
    wait_until(lambda: anyq.lines("starts"))
    assert anyq.lines("hosts") == ["one", "one", "two", "two"]
    assert sorted(anyq.lines("list")[0].split(",")) == ["one", "two"]
    anyq.kill_server()
    later = Witness(anyq)
    wait_until(lambda: len(anyq.server()["agents"]) == 2)
    assert (anyq.json("pools")[0]["free_cpus"], later.starts()) == (0, [])
    anyq.write("go", "")
    (attempt,) = anyq.finish(wide)["attempts"]
    assert (sorted(attempt["nodes"]), len(anyq.lines("starts"))) == (["one", "two"], 1)
    assert "one,two" in anyq("show", wide).stdout.replace("two,one", "one,two")
    later.finish()
    assert anyq.json("pools")[0]["free_cpus"] == 4


def test_a_job_of_two_whole_nodes_waits_for_the_processes_on_both(make_site):
    anyq = make_site(GROUPS.format("other groups"), ("one", "two"))
    victims = [Witness(anyq, "--group", "other", "--cpus", 2, stubborn=each).started() for each in (False, True)]
    benchmark = Witness(anyq, *BENCHMARK, "--nodes", 2).started()
    assert benchmark.saw() == []
    assert not any(is_alive(pid) for each in victims for pid in each.pids())


def test_a_job_of_more_nodes_than_there_are_is_told_so(make_site):
    anyq = make_site(agents=("one",))
    (pool,) = anyq.json("plan", "--nodes", 2, "--", "true")["pools"]
    assert (pool["fits"], "2 nodes" in pool["reason"]) == (False, True)


@pytest.mark.parametrize("which", [0, 1], ids=["first", "second"])
def test_draining_either_node_evicts_a_job_of_two(make_site, which):
    anyq = make_site(agents=("one", "two"))
    wide = Witness(anyq, "--nodes", 2, "--cpus", 2).started()
    node = anyq.until_running(wide.id)["attempts"][0]["nodes"][which]
    anyq("drain", node, "--evict")
    anyq.until_state(wide.id, "queued")
    assert not any(map(is_alive, wide.pids()))
    assert "it needs 2 nodes, and all but 1 are down, drained" in wide.why()
    anyq("drain", "--undo", node)
    assert wide.finish() == ["evicted", "exited"]


def test_a_second_node_whose_agent_has_left_is_forgotten_when_the_job_ends(make_site):
    anyq = make_site(agents=("one", "two"))
    wide = Witness(anyq, "--nodes", 2, "--cpus", 2).started()
    second = anyq.agents[anyq.until_running(wide.id)["attempts"][0]["nodes"][1]]
    second.send_signal(signal.SIGINT)
    assert second.wait(30) == 0
    assert wide.finish() == ["exited"]
    wait_until(lambda: anyq.json("pools")[0]["cpus"] == 2)
