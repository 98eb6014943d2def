"""Routes in the simulator, which runs the server's core."""

import pytest

from tests.simulation.sites import HOUR, Watched, jobs, nodes, played

ROUTE = "[routes.guests]\nrequirements = 'Owner != \"host\"'\n"


def test_the_running_cap_is_shared_by_all_users_and_pools_and_holds_nobody_else_back():
    guests, host = jobs(6, user="a") + jobs(6, user="b"), jobs(5, at=1, user="host")
    run = played(nodes(1, 4) + nodes(1, 4, "other") + ROUTE + "max_running = 3", guests, host)
    assert sorted(run.starts(guests)) == [hour * HOUR for hour in range(4) for _ in range(3)]
    assert set(run.starts(host)) == {1}


class Pending(Watched):
    most = 0

    def cycle(self):
        super().cycle()
        waiting = [each for pool in self.state.batch_pools for each in pool.forwards.values()]
        idle = [each for each in waiting if each.attempt.started_at is None and each.claim.demand.route]
        self.most = max(self.most, len(idle))


@pytest.mark.parametrize("mode", ["forward", "pilot"])
def test_the_idle_cap_bounds_what_is_pending_and_not_what_runs(mode):
    pools = (nodes(3, 2, "a") + nodes(3, 2, "b")).replace('"agents"', f'"slurm"\nmode = "{mode}"')
    runs = {cap: Pending(pools + ROUTE + cap, jobs(40, run_s=600, user="a")) for cap in ("", "max_idle = 2")}
    assert not any(run.run().never_ran for run in runs.values())
    assert runs["max_idle = 2"].most == 2 < runs[""].most
    assert runs["max_idle = 2"].core_s(400, 500) == 12 * 100
    assert runs["max_idle = 2"].state.counters.pilot <= runs[""].state.counters.pilot + 6


def test_edits_refusals_and_a_routes_own_queue_apply_to_a_trace():
    pool = nodes(1, 1, partition="spare").replace('"agents"', '"slurm"\nmode = "forward"')
    routes = """
        [routes.closed]
        queues = ["closed"]
        refuse = "closed"
        [routes.spare]
        queues = ["spare"]
        edits = ["set NiceUser = true"]
    """
    first, spare, later = jobs(), jobs(at=1, queue="spare", site="lab"), jobs(at=2, site="lab")
    first[0].site = "lab"
    run = Watched(pool + nodes(1, 1, "lab") + routes, first, spare, later, jobs(queue="closed"))
    assert run.run().never_ran == {"were refused by a route": 1}
    assert (run.starts(later), run.starts(spare)) == ([HOUR], [2 * HOUR])
