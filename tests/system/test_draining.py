"""Nodes that are drained by hand, or for a wide job."""

import time

from tests.system.user import agent, batch_pool
from tests.system.witness import Witness
from tests.testbed import wait_until


def drains(anyq):
    return [(each["node"], each["state"], each["running"]) for each in anyq.json("drain")]


def node_of(anyq, *options):
    return anyq.finish(anyq.sh("true", *options))["attempts"][0]["node"]


def test_a_drained_node_finishes_its_work_and_takes_no_more_until_that_is_undone(make_site):
    anyq = make_site(agents=("one",))
    earlier = Witness(anyq).started()
    anyq.until_running(earlier.id)
    assert "new disk" in anyq("drain", "one", "--reason", "new disk").stdout
    assert drains(anyq) == [("one", "draining", 1)]
    later = Witness(anyq)
    assert "drained" in later.why()
    assert "drained: one" in anyq("nodes").stdout
    assert earlier.finish() == ["exited"]
    anyq.kill_server()
    assert drains(anyq) == [("one", "drained", 0)]
    anyq.agents["one"].terminate()
    anyq.agents["one"].wait()
    with agent(anyq, "one"):
        wait_until(lambda: anyq.server()["agents"])
        assert "all its nodes are drained" in anyq("check").stdout
        assert later.show()["attempts"] == []
        assert anyq("drain", "--undo", "one").stdout == "1 node may take jobs again\n"
        assert (later.finish(), drains(anyq)) == (["exited"], [])
    assert anyq.json("pools")[0]["drained_core_hours"] > 0


def test_evicted_work_moves_to_another_node(make_site):
    anyq = make_site(agents=("one", "two"))
    job = Witness(anyq).started()
    node = anyq.until_running(job.id)["attempts"][0]["node"]
    anyq("drain", node, "--evict")
    assert job.started(2).finish() == ["evicted", "exited"]
    first, second = job.show()["attempts"]
    assert ("its node was drained" in first["reason"], second["node"] != node) == (True, True)


def test_only_what_ends_in_time_starts_before_a_window(make_site):
    anyq = make_site(agents=("one",))
    anyq("drain", "one", "--at", "1h", "--for", "2h")
    anyq.kill_server()
    assert drains(anyq) == [("one", "planned", 0)]
    long = Witness(anyq, "--time", "2h")
    assert node_of(anyq, "--time", "30m") == "one"
    said = long.why()
    assert "it might not end before the maintenance at" in said
    assert "expected to start in about 3h" in said or "expected to start in about 2h 59m" in said
    anyq("drain", "--undo", "one")
    assert long.finish() == ["exited"]


def test_a_window_ends_by_itself(make_site):
    anyq = make_site(agents=("one",))
    (window,) = anyq.json("drain", "one", "--for", "2s")
    assert Witness(anyq).started().starts()[0] >= window["ends_at"]
    assert drains(anyq) == []


def test_a_window_begins_by_itself(make_site):
    anyq = make_site("[preemption]\ngrace = 1\n", ("one",))
    job = Witness(anyq, stubborn=True).started()
    (window,) = anyq.json("drain", "one", "--at", "2s", "--evict")
    wait_until(job.notices)
    assert window["begins_at"] - 1 <= job.notices()[0]
    wait_until(lambda: drains(anyq) == [("one", "drained", 0)])
    assert job.show()["state"] == "queued"


def test_mistakes_drain_nothing(make_site):
    anyq = make_site(agents=("n1",))
    yesterday = time.strftime("%Y-%m-%d %H:%M", time.localtime(time.time() - 86400))
    for arguments, status, words in (
        (["n[1-2]"], 1, "there is no node n2; the nodes are n1"),
        (["n1", "--pool", "lap"], 2, "the pools are lab"),
        (["n1", "--at", yesterday], 2, "that time has passed"),
        (["n1", "--at", yesterday, "--for", "1h"], 2, "that window is over"),
        (["--evict"], 2, "name the nodes"),
    ):
        assert words in anyq("drain", *arguments, status=status).stderr
    assert drains(anyq) == []


def test_forwarded_jobs_keep_off_a_drained_node_but_are_not_evicted(make_user, slurm):
    anyq = make_user(batch_pool("slurm", partitions=["short"]), slurm)
    job = Witness(anyq).started()
    node = anyq.until_running(job.id)["attempts"][0]["node"]
    assert "1 forwarded task will run on" in anyq("drain", node, "--evict").stderr
    assert drains(anyq) == [(node, "draining", 1)]
    assert node_of(anyq) != node
    assert job.finish() == ["exited"]


def test_a_wide_job_has_only_an_allowed_node_drained_and_is_not_overtaken_there(make_site):
    anyq = make_site("[drain]\nrequirements = 'Machine == \"two\"'\n", ("one", "two"))
    narrow = {}
    for name in ("one", "two"):
        narrow[name] = Witness(anyq, "--requires", f'Machine == "{name}"', "--time", "1h").started()
    wide = Witness(anyq, "--cpus", 2, "--time", "1m")
    stream = Witness(anyq, "--array", "1-5", "--time", "10h").started()
    anyq.until_why(wide.id, "Node two is reserved for it")
    assert [each["node"] for each in stream.show()["attempts"]] == ["one"]
    assert anyq.finish(anyq.sh("true", "--time", "1m"))["attempts"][0]["node"] == "two"
    narrow["two"].finish()
    assert anyq.until_running(wide.id)["attempts"][0]["node"] == "two"
    assert anyq.json("pools")[0]["drained_core_hours"] > 0
