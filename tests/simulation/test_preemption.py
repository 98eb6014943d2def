import random

import pytest

from anyq.core.model import Outcome
from tests.simulation.sites import HOUR, jobs, nodes, played

GROUPS = "[groups.low]\n[groups.mid]\npriority = 1\n[groups.high]\npriority = 2\n"
BY_GROUP = GROUPS + '[preemption]\nby = ["group"]\ngrace = 0\n'


def test_nothing_is_preempted_unless_that_is_configured():
    urgent = jobs(at=60, group="high", priority=9)
    site = played(nodes(1, 1) + GROUPS, jobs(group="low", nice=True), urgent)
    assert (site.starts(urgent), site.evicted()) == ([HOUR], [])


@pytest.mark.parametrize(
    ("setting", "victim", "winner"),
    [
        ('by = ["nice"]', {"nice": True}, {}),
        ("", {"nice": True, "preemptible": True}, {}),
        ('by = ["group"]', {"group": "low"}, {"group": "high"}),
        ('by = ["user"]', {"user": "a"}, {"user": "boss"}),
        ('by = ["priority"]', {}, {"priority": 1}),
        ("when = 'MY.RequestGpus > 0 && TARGET.Owner == \"a\"'", {"user": "a"}, {"gpus": 1}),
    ],
)
def test_a_victim_has_its_guaranteed_time_and_its_grace_and_then_runs_again(setting, victim, winner):
    text = nodes(1, 1, gpus=1) + GROUPS + f'[users.boss]\npriority = 1\n[preemption]\nmin_run = "10m"\n{setting}\n'
    first, second = jobs(**victim), jobs(at=60, run_s=100, **winner)
    site = played(text, first, second)
    assert (site.starts(first), site.starts(second)) == ([0, 730], [630])
    assert (site.result.preemptions, site.result.preempted_core_hours) == (1, 630 / HOUR)
    first, second = jobs(**winner), jobs(at=60, **victim)
    assert not played(text, first, second).evicted()


def test_a_priority_evicts_only_its_owners_jobs():
    site = played(nodes(1, 1) + '[preemption]\nby = ["priority"]\n', jobs(user="a"), jobs(at=60, user="b", priority=9))
    assert not site.evicted()


def test_the_fewest_victims_go_and_of_those_the_cheapest():
    old_wide, young_wide = jobs(cpus=4, run_s=9 * HOUR, group="low"), jobs(at=600, cpus=4, run_s=9 * HOUR, group="low")
    narrow = jobs(4, at=1100, run_s=9 * HOUR, group="low")
    site = played(nodes(3, 4) + BY_GROUP, old_wide, young_wide, narrow, jobs(at=1200, cpus=4, group="high"))
    assert [each["job"] for each in site.evicted()] == young_wide and site.evicted(young_wide)


def test_nothing_is_evicted_for_a_job_that_would_still_not_fit():
    text = nodes(1, 4, memory="4G") + BY_GROUP
    running = jobs(3, group="low") + jobs(group="high", memory_mib=3000)
    assert not played(text, running, jobs(at=60, group="mid", cpus=2, memory_mib=2000)).evicted()


def test_the_room_goes_to_the_job_that_it_was_made_for():
    wide, stream = jobs(at=60, cpus=4, group="mid"), jobs(50, at=70, run_s=10, group="mid", user="z")
    running = [job for n in range(4) for job in jobs(run_s=65 + 10 * n + HOUR * (n > 1), group="low")]
    site = played(nodes(1, 4) + BY_GROUP.replace("grace = 0", "grace = 60"), running, wide, stream)
    assert site.starts(wide) == [120]


def test_a_victim_does_not_evict_in_turn():
    text = nodes(1, 2, "a") + nodes(1, 1, "b") + BY_GROUP
    lowest, middle = jobs(group="low", site="b"), jobs(at=5, group="mid")
    site = played(text, lowest, middle, jobs(at=60, cpus=2, group="high"))
    assert [each["job"].group for each in site.evicted()] == ["mid"]


def test_jobs_that_may_evict_each_other_do_not():
    site = played(nodes(1, 2) + '[preemption]\nwhen = "true"\n', *(jobs(at=n, user=f"u{n}") for n in range(6)))
    assert not site.evicted()


def test_an_expression_that_goes_round_in_a_circle_does_not_thrash():
    text = nodes(1, 1) + '[preemption]\nwhen = "(int(MY.Owner) + 1) % 3 == int(TARGET.Owner)"\n'
    assert 0 < len(played(text, *(jobs(at=n * 100, user=str(-n % 3)) for n in range(3))).evicted()) <= 2


def test_reclaiming_stops_at_the_allocation():
    text = nodes(2, 8) + '[preemption]\nby = ["allocation"]\n'
    text += "[groups.a]\nallocation = { cpus = 6 }\n[groups.b]\nallocation = { cpus = 4 }\n"
    site = played(text, jobs(16, run_s=9 * HOUR, group="b"), jobs(30, at=60, group="a"))
    assert len(site.evicted()) == 6


def test_a_suspended_task_loses_nothing_and_goes_on_before_its_peers_start():
    text = nodes(1, 2) + BY_GROUP + 'action = "suspend"\n'
    running, urgent = jobs(2, group="low", time_s=HOUR), jobs(2, at=600, run_s=1000, group="high")
    later = jobs(at=700, group="low")
    site = played(text, running, urgent, jobs(at=800, run_s=200, cpus=2, group="high"), later)
    assert site.starts(urgent) == [600, 600]
    assert [(each["end"], each["outcome"]) for each in site.runs(running)] == [(HOUR + 1200, Outcome.EXITED)] * 2
    assert site.starts(later) == [HOUR + 1200]


def test_nothing_is_suspended_for_memory_that_it_would_keep():
    text = nodes(1, 1, memory="4G") + BY_GROUP + 'action = "suspend"\n'
    urgent = jobs(at=60, group="high", memory_mib=3000)
    assert played(text, jobs(group="low", memory_mib=3000), urgent).starts(urgent) == [HOUR]


@pytest.mark.parametrize(
    ("evicts", "start", "victims"), [("other groups", 1030, {"low"}), ("everything", 90, {"low", "high"})]
)
@pytest.mark.parametrize("action", ["requeue", "suspend"])
def test_a_whole_node_job_evicts_what_its_group_may(evicts, start, victims, action):
    text = nodes(1, 4) + f'{GROUPS}whole_node_evicts = "{evicts}"\n[preemption]\naction = "{action}"\n'
    benchmark = jobs(at=60, whole_node=True, group="high")
    site = played(text, jobs(run_s=1000, group="high"), jobs(8, run_s=9 * HOUR, group="low"), benchmark)
    assert (site.starts(benchmark), {each["job"].group for each in site.evicted()}) == ([start], victims)
    assert site.core_s(start, start + HOUR) == HOUR


def test_a_multi_node_job_evicts_on_all_its_nodes_or_on_none():
    text, gang = nodes(3, 2) + BY_GROUP, jobs(at=60, cpus=4, nodes=2, group="mid")
    site = played(text, jobs(2, cpus=2, group="high"), jobs(2, group="low"), gang)
    assert (site.starts(gang), site.evicted()) == ([HOUR], [])
    site = played(text, jobs(cpus=2, group="high"), jobs(4, group="low"), gang)
    assert (site.starts(gang), len(site.evicted())) == ([60], 4)


def test_nice_jobs_take_nothing_that_another_job_waits_for():
    chance = random.Random(4)
    running = [job for _ in range(8) for job in jobs(run_s=chance.uniform(100, 3000))]
    wide, nice = jobs(at=10, cpus=4, user="w"), jobs(20, at=20, run_s=50, time_s=50, nice=True, user="n")
    site = played(nodes(2, 4), running, wide, nice)
    assert min(site.starts(nice)) >= site.starts(wide)[0]
