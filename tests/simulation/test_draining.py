import pytest

from anyq.core import drains
from anyq.core.model import Drain
from anyq.simulation.clock import START
from tests.simulation.sites import HOUR, Watched, jobs, nodes, played


def staggered(cpus, *ends):
    """Fills one node after another. Each list says when its tasks end."""
    return [
        job
        for n, each in enumerate(ends)
        for end in each
        for job in jobs(at=n, run_s=end - n, time_s=end - n, user="old")
    ]


def backlog(count=40, **fields):
    return jobs(count, at=20, **{"run_s": 5 * HOUR, "time_s": 5 * HOUR, "user": "old"} | fields)


def test_the_node_that_is_ready_soonest_is_drained_and_no_other():
    wide, narrow = jobs(at=10, cpus=4, user="wide"), backlog()
    site = played(nodes(2, 4), staggered(4, [100, 200, 300, 9000], [1000, 2000, 3000, 4000]), wide, narrow)
    assert (site.starts(wide), site.starts(narrow)[:4]) == ([4000], [100, 200, 300, 4000 + HOUR])
    assert site.result.drained_core_hours == pytest.approx((3000 + 2000 + 1000) / HOUR)


def test_only_as_many_cores_are_held_as_the_job_needs():
    wide, narrow = jobs(at=10, cpus=2, memory_mib=4000, user="wide"), backlog()
    running = (
        jobs(run_s=2000, time_s=2000, memory_mib=4000)
        + staggered(4, [100, 200, 300])
        + jobs(at=1, cpus=4, run_s=9 * HOUR, time_s=9 * HOUR)
    )
    site = played(nodes(2, 4, memory=4096), running, wide, narrow)
    assert (site.starts(wide), site.starts(narrow)[:2]) == ([2000], [100, 200])


def test_nothing_is_drained_while_no_wide_job_waits():
    assert played(nodes(2, 4), staggered(4, [100, 200, 300, 400]), backlog()).result.drained_core_hours == 0


@pytest.mark.parametrize("filler", ["stated", "learnt", "wild limit", "evictable"])
def test_the_gap_is_filled_with_work_that_is_gone_in_time(filler):
    fields = {
        "stated": {"time_s": 500},
        "wild limit": {"time_s": 10**6},
        "evictable": {"nice": True, "run_s": 9 * HOUR},
    }
    fields = {"user": "short", "run_s": 500} | fields.get(filler, {})
    lesson = jobs(at=-1000, **fields) if filler in ("learnt", "wild limit") else []
    wide, short = jobs(at=10, cpus=4, user="wide"), jobs(30, at=30, **fields)
    text = nodes(2, 4) + '[preemption]\nby = ["nice"]\ngrace = 0\n'
    site = played(text, lesson, staggered(4, [100, 100, 100, 2000], [9 * HOUR] * 4), wide, backlog(), short)
    assert site.starts(wide) == [2000]
    assert site.core_s(100, 2000, user="short") >= 3 * 1500


def test_a_drained_slot_is_kept_for_the_next_wide_job():
    wide = jobs(3, at=10, cpus=4, user="wide")
    site = played(
        nodes(2, 4),
        staggered(4, [100, 200, 300, 400], [9 * HOUR] * 4),
        wide,
        backlog(run_s=600, time_s=600, user="new"),
    )
    first, *_ = starts = site.starts(wide)
    assert starts == [first, first + HOUR, first + 2 * HOUR]


def test_the_site_says_which_nodes_may_be_drained():
    wide = jobs(at=10, cpus=4, user="wide")
    text = nodes(2, 4) + "[drain]\nrequirements = 'Machine != \"farm-0\"'\n"
    site = played(text, staggered(4, [100, 200, 300, 400], [1000, 2000, 3000, 4000]), wide, backlog())
    assert [(each["node"], each["start"]) for each in site.runs(wide)] == [("farm-1", 4000)]


@pytest.mark.parametrize("layout", [(1, 8), (4, 8), (8, 1)])
def test_a_wide_job_starts_although_every_forecast_is_wrong(layout):
    """Short and long tasks look alike, and their owner has no end of them."""
    narrow = [job for n in range(3000) for job in jobs(run_s=[100, 100, 3000 + n][n % 3], user="a")]
    wide = jobs(at=HOUR, cpus=8, user="b")
    assert played(nodes(*layout), narrow, wide).starts(wide)[0] < 9 * HOUR


def test_a_multi_node_job_starts_on_all_its_nodes_at_once_and_holds_them():
    gang, narrow = jobs(at=10, cpus=8, nodes=2, user="mpi"), backlog(3)
    site = played(nodes(2, 4), staggered(4, [100] * 4, [900] * 4), gang, narrow)
    assert (site.starts(gang), min(site.starts(narrow))) == ([900], 900 + HOUR)


def test_a_window_admits_what_ends_before_it_and_evicts_a_wrong_guess():
    lesson, stated = jobs(run_s=100, user="guess"), jobs(at=1000, run_s=HOUR, time_s=HOUR, user="a")
    too_long, wrong = jobs(at=1000, time_s=5 * HOUR, user="b"), jobs(at=1000, run_s=3 * HOUR, user="guess")
    site = Watched(nodes(1, 4), lesson, stated, too_long, wrong)
    window = Drain(
        pool="farm", node="farm-0", ordered_at=START + 500, begins_at=START + 2 * HOUR, ends_at=START + 3 * HOUR
    )
    site.clock.at(START + 500, lambda: drains.order(site.state, [window], [], site.clock.now))
    site.run()
    assert [site.starts(each) for each in (stated, too_long, wrong)] == [[1000], [3 * HOUR], [1000, 3 * HOUR]]
    assert site.core_s(2 * HOUR, 3 * HOUR) == 0


def test_no_more_nodes_are_drained_than_a_limit_lets_the_jobs_use():
    text = nodes(20, 8) + "[users.wide]\nlimits = { cpus = 8 }\n[users.idle]\nlimits = { tasks = 1 }\n"
    busy = [job for n in range(156) for job in jobs(run_s=HOUR + 37 * n % 900, user="old")]
    wide = jobs(3, at=10, cpus=8, user="wide")
    site = played(text, busy, jobs(2, at=5, run_s=9 * HOUR, user="idle"), wide)
    assert HOUR <= min(site.starts(wide)) <= HOUR + 900
