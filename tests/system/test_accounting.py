"""What `shares`, `history` and `drain --undo` say of the less usual cases."""

import json

from tests.system.test_policy import groups, table
from tests.system.witness import Witness
from tests.testbed import wait_until


def test_shares_counts_suspended_tasks(make_site):
    policy = '[groups.a]\npriority = 1\n[groups.b]\n[preemption]\nby = ["group"]\naction = "suspend"\n'
    anyq = make_site(policy, ("one",))
    Witness(anyq, "--group", "b", "--array", "1-2").started(2)
    assert "SUSPENDED" not in anyq("shares").stdout
    urgent = Witness(anyq, "--group", "a", "--cpus", 2).started()
    assert [groups(anyq)["b"][each] for each in ("tasks", "suspended_tasks", "waiting_tasks")] == [0, 2, 0]
    assert table(anyq("shares").stdout)["b"]["SUSPENDED"] == "2"
    urgent.finish()
    wait_until(lambda: groups(anyq)["b"]["suspended_tasks"] == 0)


def test_history_has_the_cores_that_were_held_on_all_nodes(make_site):
    anyq = make_site(agents=("one", "two"))
    for options in (("--nodes", 2), ("--nodes", 2, "--cpus", 3), ("--whole-node",)):
        anyq.finish(anyq.sh("true", *options))
    records = [json.loads(line) for line in anyq("history").stdout.splitlines()[1:]]
    assert [each["cpus"] for each in records] == [2, 4, 2]


def test_undo_tells_drained_nodes_from_others(make_site):
    anyq = make_site(agents=("one", "two"))
    assert anyq("drain", "--undo", "one").stdout == "one was not drained\n"
    anyq("drain", "one")
    assert anyq("drain", "--undo", "one", "two").stdout == "1 node may take jobs again\ntwo was not drained\n"
