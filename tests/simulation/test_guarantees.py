"""An allocation comes back in time in a form that its owner can use: with memory, in one piece, and beside its GPUs."""

import random

import pytest

from anyq.core import broad_havens, preemption
from anyq.errors import InputError
from anyq.server import standing
from tests.simulation.sites import HOUR, Watched, jobs, nodes, played

LONG = {"run_s": 50 * HOUR, "time_s": 60 * HOUR}
SHORT = {"run_s": 3000, "time_s": HOUR}
FARM = nodes(4, 8, memory="32G")
WITH_GPUS = nodes(1, 8, "gpu", gpus=2) + nodes(3, 8)
PREEMPTION = '[preemption]\nby = ["allocation"]\nmin_run = "10m"\n'
BACK_AT = 5000


@pytest.fixture(autouse=True, params=["small", "large"])
def _way(request, monkeypatch):
    """Large sites keep nodes clear in another way."""
    monkeypatch.setattr(broad_havens, "LARGE", 0 if request.param == "large" else broad_havens.LARGE)


def policy(a, b=None):
    text = f'[policy]\nreclaim = "1h"\n[groups.a]\nallocation = {{ {a} }}\n[groups.c]\n'
    return text + (f"[groups.b]\nallocation = {{ {b} }}\n" if b else "")


def returning(count=1, **fields):
    return jobs(count, at=BACK_AT, run_s=2 * HOUR, group="a", **fields)


def interleaved(group):
    """If each took the next free core, every node would have four long tasks."""
    return [
        job for n in range(16) for job in jobs(at=2 * n, group=group, **LONG) + jobs(at=2 * n + 1, group="c", **SHORT)
    ]


def wait_s(site, batch):
    return max(site.starts(batch)) - BACK_AT


@pytest.mark.parametrize("group", ["b", "c"])
@pytest.mark.parametrize("more", ["", PREEMPTION, PREEMPTION + 'action = "suspend"\n'])
def test_cores_come_back_with_their_memory(group, more):
    hogs, back = jobs(4, group=group, memory_mib=32768, **LONG), returning(8, memory_mib=4096)
    site = played(FARM + policy("cpus = 8", "cpus = 8") + more, hogs, back)
    assert wait_s(site, back) <= HOUR
    assert site.starts(hogs).count(0) == (4 if more == PREEMPTION else 3 if group == "b" else 2)


def test_memory_that_one_allocation_names_is_not_implied_for_another():
    back = returning(3, memory_mib=32768)
    site = played(
        FARM + policy('cpus = 8, memory = "96G"', "cpus = 24"), jobs(4, group="b", memory_mib=32768, **LONG), back
    )
    assert wait_s(site, back) == 0


@pytest.mark.parametrize(("group", "b"), [("c", None), ("b", "cpus = 16")])
def test_long_tasks_leave_whole_nodes_for_the_owner(group, b):
    others, back = interleaved(group), returning(2, cpus=8)
    site = played(FARM + policy("cpus = 16", b), others, back)
    assert wait_s(site, back) <= HOUR
    assert max(site.starts([each for each in others if each.run_s > HOUR])) <= HOUR


def test_tasks_inside_their_allocation_are_moved_only_at_the_last_moment():
    back = returning(cpus=8)
    site = played(FARM + policy("cpus = 16", "cpus = 16") + PREEMPTION, interleaved("b"), back)
    assert wait_s(site, back) == HOUR
    assert len(site.evicted()) == 4
    assert max(each["start"] for each in site.log) <= BACK_AT + HOUR


@pytest.mark.parametrize("allocation", ["cpus = 8, gpus = 2", "gpus = 2"])
def test_gpus_come_back_with_the_cores_beside_them(allocation):
    others, back = jobs(24, group="c", **LONG), returning(2, gpus=1, cpus=4)
    site = played(WITH_GPUS + policy(allocation), others, back)
    assert wait_s(site, back) == 0
    assert set(site.starts(others)) == {0}


def test_work_that_fits_few_nodes_is_not_kept_off_them_if_others_will_do():
    needs_gpus = jobs(2, group="c", gpus=1, cpus=4, **LONG)
    assert played(WITH_GPUS + policy("cpus = 24"), needs_gpus).starts(needs_gpus) == [0, 0]


def test_a_group_has_its_own_allocation_even_on_a_node_that_is_kept_for_another():
    own = jobs(group="b", site="gpu", **LONG)
    assert played(WITH_GPUS + policy("cpus = 8, gpus = 2", "cpus = 8"), own).starts(own) == [0]


def mixed_work(seed, count):
    chance, found = random.Random(seed), []
    for _ in range(count):
        run_s, group = chance.uniform(300, chance.choice([3500, 3500, 50000])), chance.choice("bc")
        found += jobs(at=chance.uniform(0, 40000), run_s=run_s, time_s=int(run_s) + 60, group=group, user=group)
    return found


@pytest.mark.parametrize("more", ["", PREEMPTION])
@pytest.mark.parametrize("request_", [{"cpus": 4}, {"cpus": 8}, {"memory_mib": 30000}, {"cpus": 4, "gpus": 1}])
def test_an_owner_that_keeps_returning_to_a_busy_site_is_never_late(request_, more):
    text = nodes(1, 8, "gpu", gpus=2, memory="32G") + nodes(3, 8, memory="32G")
    text += policy("cpus = 8" + ", gpus = 2" * ("gpus" in request_), "cpus = 16") + more
    count = 8 // request_.get("cpus", 8)
    back = [job for n in range(1, 5) for job in jobs(count, at=n * 10000, group="a", **request_)]
    site = played(text, mixed_work(1, 140), back)
    assert max(each["start"] - each["job"].submitted_at for each in site.runs(back)) <= HOUR + 1e-3


def test_the_search_for_victims_does_not_grow_with_the_queue(monkeypatch):
    searches, real = [], preemption.Search.holders
    monkeypatch.setattr(
        preemption.Search, "holders", lambda self, kinds: searches.append(self.now) or real(self, kinds)
    )
    queue = [job for n in range(60) for group in "bc" for job in jobs(at=1, group=group, time_s=2 * HOUR + n)]
    played(nodes(2, 8) + policy("cpus = 8", "cpus = 8") + PREEMPTION, jobs(16, group="c"), queue)
    assert 0 < max(map(searches.count, searches)) < 10


def test_reclaim_needs_an_allocation():
    with pytest.raises(InputError, match=r"groups\.a\.reclaim: the group has no allocation"):
        Watched(FARM + '[groups.a]\nreclaim = "1h"\n[groups.a.x]\n', jobs())
    played(FARM + '[groups.a]\nreclaim = "1h"\n[groups.a.x]\nallocation = { cpus = 1 }\n[groups.a.y]\n', jobs())


@pytest.fixture
def why(monkeypatch):
    """What is said, at a given time, of the last job that waits."""

    def said(at, text, *batches):
        site, found = Watched(text, *batches), []

        def ask():
            state = site.state
            job = [each for each in state.jobs.values() if any(each.queued.values())][-1]
            shape = state.shapes[next(iter(job.queued))]
            found.extend(standing.lines(state, job, shape))
            found.extend(standing.restraint(state, shape, pool) or "" for pool in state.public_pools())

        monkeypatch.setattr(standing.time, "time", lambda: site.clock.now)
        site.clock.at(site.zero + at, ask)
        site.run()
        return " ".join(found)

    return said


def test_why_says_that_a_guarantee_is_overdue(why):
    batches = jobs(group="b", site="gpu", **LONG), returning(cpus=8, gpus=1)
    text = WITH_GPUS + policy("cpus = 8, gpus = 2", "cpus = 8")
    assert "overdue" not in why(BACK_AT + HOUR - 1, text, *batches)
    assert "guarantee is overdue: it should have started by" in why(BACK_AT + HOUR + 1, text, *batches)


def test_why_says_what_may_not_be_borrowed(why):
    said = why(9, FARM + policy("cpus = 24", "cpus = 8"), jobs(2, group="b", memory_mib=32768, **LONG))
    assert "its allocation is 8 cores, with 32 GiB of memory; this job would borrow" in said
    assert "must be able to have the memory back within 1h" in said
    said = why(9, WITH_GPUS + policy("gpus = 2"), jobs(group="c", site="gpu", **LONG))
    assert "must be able to have the nodes back within 1h; it may borrow with --time 1h" in said


def test_why_names_what_a_whole_node_job_waits_for_and_will_evict(why):
    text = nodes(1, 4) + '[groups.bench]\nwhole_node_evicts = "other groups"\n[groups.rest]\n'
    said = why(
        99, text, jobs(group="bench"), jobs(3, at=1, group="rest", **LONG), jobs(at=9, group="bench", whole_node=True)
    )
    assert "On node farm-0 it waits for job 1 to end, and then will evict 3 other tasks." in said
    assert "borrow" not in said


def test_an_owners_task_among_others_does_not_cost_it_its_whole_node():
    """Its first task starts beside long ones, since short ones have the rest. More long ones want the rest next."""
    first = (
        jobs(4, group="c", **LONG) + jobs(at=1, group="c", cpus=8, **SHORT) + jobs(at=2, run_s=4000, cpus=4, group="a")
    )
    back = returning(cpus=8)
    site = played(nodes(2, 8) + policy("cpus = 8"), first, jobs(4, at=3, group="c", **LONG), back)
    assert wait_s(site, back) == 0
