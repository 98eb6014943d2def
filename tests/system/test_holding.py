"""A hold, as users see it."""

from tests.system.user import GATED


def test_the_nodes_of_a_running_dag_that_is_held_are_shown_as_held(anyq):
    anyq.write("node.sh", f"#!/bin/sh\ncd {anyq.work}; {GATED}\n")
    anyq.write("node.sub", "executable = node.sh\nqueue\n")
    chain = [f"JOB n{n} node.sub\n" for n in range(6)] + [f"PARENT n{n} CHILD n{n + 1}\n" for n in range(5)]
    job = anyq.submit(anyq.write("chain.dag", "".join(chain)))
    anyq.until_running(job)
    assert "5 tasks held" in anyq("hold", job).stdout
    assert anyq.json("show", job)["counts"] == anyq.json("jobs")[0]["counts"] == {"held": 5, "running": 1}
    assert anyq.json("show", f"{job}.3")["state"] == "held"
    said = anyq("why", job).stdout
    assert "Held: nodes n1, n2, n3, n4, n5." in said and "Waiting for other nodes" not in said
    anyq.write("go", "")
    assert anyq.until_state(job, "held")["counts"] == {"held": 5, "done": 1}
    assert "1 done, 5 waiting" in anyq("show", job).stdout
    assert "5 tasks released" in anyq("release", job).stdout
    anyq.finish(job)
