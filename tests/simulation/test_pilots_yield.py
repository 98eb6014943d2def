"""Pilots give their room back to more deserving work, and only as far as that helps."""

import random

import pytest

from anyq.core import inventory, tasks
from anyq.core.model import Outcome
from anyq.policy import terms
from anyq.simulation.clock import START
from tests.simulation.sites import HOUR, Watched, jobs, played
from tests.simulation.sites import site as site_of

LONGEST_S = 600
ARRIVAL_S = 1000


def cluster(count=4, more=""):
    return f'[pools.hpc]\nkind = "slurm"\nsimulate = {{ nodes = {count}, cpus = 8, max_time = "2d" }}\n{more}\n'


def allocations(a=16, b=16):
    return f"[groups.a]\nallocation = {{ cpus = {a} }}\n[groups.b]\nallocation = {{ cpus = {b} }}\n"


def backlog(count=300, at=0, **fields):
    chance = random.Random(count)
    return [job for _ in range(count) for job in jobs(at=at, run_s=chance.uniform(200, LONGEST_S), **fields)]


def cores(site, first, last, **fields):
    return site.core_s(first, last, **fields) / (last - first)


def pilots_that_ran(site):
    return sum(site.state.counters.ledgers["hpc"].fates.values())


@pytest.mark.parametrize(
    ("policy", "early", "late"),
    [
        (allocations(), {"group": "a"}, {"group": "b"}),
        ("[groups.a]\n[groups.b]\npriority = 1\n", {"group": "a"}, {"group": "b"}),
        ("[groups.a]\n[groups.b]\n", {"group": "a"}, {"group": "b"}),
        ("", {"nice": True}, {}),
        ("", {}, {}),
    ],
    ids=["borrowing", "priority", "groups' shares", "nice", "users' shares"],
)
@pytest.mark.parametrize(
    ("count", "cpus", "pilots"), [(16, 1, 2), (3, 1, 1), (1, 8, 1)], ids=["piloted", "few", "wide"]
)
def test_as_many_pilots_leave_as_more_deserving_work_needs(policy, early, late, count, cpus, pilots):
    waiting = jobs(count, at=ARRIVAL_S, run_s=900, cpus=cpus, user="bo", **late)
    site = played(cluster() + policy, backlog(user="ana", **early), waiting)
    assert max(site.starts(waiting)) < ARRIVAL_S + LONGEST_S + 60
    assert cores(site, ARRIVAL_S, 1900, user="ana") > 32 - 8 * pilots
    assert not site.evicted()


def test_nice_tasks_are_evicted_from_pilots_after_their_guaranteed_run():
    nice, waiting = jobs(100, user="ana", nice=True), jobs(16, at=100, run_s=600, user="bo")
    site = played(cluster() + '[preemption]\nby = ["nice"]\nmin_run = "5m"\n', nice, waiting)
    assert len(site.evicted()) == 16
    assert 300 < min(site.starts(waiting)) <= max(site.starts(waiting)) < 360


@pytest.mark.parametrize(("action", "evicted"), [("requeue", 16), ("suspend", 0)])
def test_only_what_is_borrowed_is_evicted(action, evicted):
    waiting = jobs(40, at=100, group="b", user="bo")
    policy = allocations() + f'[preemption]\nby = ["allocation"]\naction = "{action}"\n'
    site = played(cluster() + policy, jobs(100, group="a", user="ana"), waiting)
    assert len([each for each in site.evicted() if each["end"] < 2 * HOUR]) == evicted
    assert sorted(site.starts(waiting))[15] < (200 if evicted else HOUR + 60)


def test_allocations_that_split_a_pilot_settle():
    work = backlog(500, group="a", user="ana"), backlog(300, ARRIVAL_S, group="b", user="bo")
    site = played(cluster() + allocations(20, 12), *work)
    assert [cores(site, 2500, 8000, group=name) for name in "ab"] == pytest.approx([20, 12], abs=0.5)


def test_max_pilots_shuts_nobody_out():
    waiting = jobs(16, at=ARRIVAL_S, run_s=600, user="bo")
    site = played(cluster(more="max_pilots = 2"), backlog(user="ana"), waiting)
    assert min(site.starts(waiting)) < ARRIVAL_S + LONGEST_S + 60


def test_users_take_turns_with_one_pilot():
    site = played(cluster(1), backlog(300, user="ana"), backlog(301, 100, user="bo"))
    assert min(cores(site, 0, 5 * HOUR, user=name) for name in ("ana", "bo")) > 2
    assert pilots_that_ran(site) <= 12  # For over eight hours of work.


def test_a_pilot_goes_back_to_work_if_its_room_is_no_longer_wanted():
    early = jobs(7, run_s=500, user="ana") + jobs(1, run_s=5000, user="ana") + jobs(60, run_s=500, user="ana")
    spare = '[pools.lab]\nkind = "agents"\nsimulate = { nodes = 1, cpus = 1 }\n'
    site = played(cluster(1) + spare, jobs(run_s=300, user="cy"), early, jobs(at=100, run_s=600, user="bo"))
    assert cores(site, 1000, 3000, user="ana") > 8
    assert pilots_that_ran(site) == 1


def test_no_pilot_leaves_for_work_that_a_limit_keeps_back():
    waiting = jobs(20, at=ARRIVAL_S, run_s=600, user="bo")
    site = played(cluster() + "[users.bo]\nlimits = { cpus = 2 }\n", backlog(user="ana"), waiting)
    assert cores(site, 2000, 3500, user="ana") == pytest.approx(30, abs=0.3)


def test_no_more_pilots_leave_once_strangers_have_taken_the_room():
    site = Watched(cluster(), backlog(user="ana"), jobs(2, at=ARRIVAL_S, run_s=600, user="bo"))
    site.open()
    site.open, pool = lambda: None, site.clusters["hpc"]
    finish = pool.finish

    def lose_the_node(job, outcome):
        if outcome is Outcome.EXITED and site.clock.now < START + 3000:
            pool.down.add(job.holding[0][0])
        finish(job, outcome)

    pool.finish = lose_the_node
    site.run()
    assert len(pool.down) == 1


def test_a_long_queue_is_not_counted_to_its_end(monkeypatch):
    counts, count = [], tasks.waiting_count
    monkeypatch.setattr(tasks, "waiting_count", lambda *arguments: counts.append(count(*arguments)) or counts[-1])
    played(cluster(), backlog(400, user="ana"))
    assert 0 < max(counts) < 100


def test_a_guarantee_that_is_due_evicts_from_a_pilot_that_was_lent_before_it_was_given():
    text = cluster(more="dedicated = true") + allocations()
    waiting = jobs(16, at=100, run_s=600, time_s=900, group="b", user="bo")
    site = Watched(text, jobs(64, run_s=2 * HOUR, group="a", user="ana"), waiting)
    guaranteed = terms.site_terms(site_of(text + 'reclaim = "20m"\n').config)
    site.clock.at(START + 50, inventory.set_policy, site.state, guaranteed, START + 50)
    site.run()
    assert len(site.evicted()) == 16
    assert 1100 < max(site.starts(waiting)) <= 100 + 1200
