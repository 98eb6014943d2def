import pytest

from anyq.core import holds, inventory, prospects
from anyq.core.model import Berth, Demand, Hold, Job
from anyq.core.terms import GroupTerms, SiteTerms, Standing
from anyq.core.trial import Trial
from tests.core.world import World, node_class


class Site(World):
    policy = SiteTerms()

    def crash(self):
        super().crash()
        inventory.set_policy(self.state, self.policy, self.now)

    def need_on(self, attempt, kind):
        return attempt.holding().get(kind.name) or super().need_on(attempt, kind)

    def under(self, **terms):
        self.policy = SiteTerms(restrains=True, **terms)
        inventory.set_policy(self.state, self.policy, self.now)
        return self

    def of(self, owner, group="", **request):
        key = repr((owner, group, request))
        self.state.shape(key, self.demands.setdefault(key, Demand(owner=owner, group=group, request=request)))
        return key

    def places(self, *asks, hold_s=None):
        """For each count and shape, the places that it gets."""
        job, pools = Job(id=99, serial=0, name="", parts=[], submitted_at=self.now), self.state.public_pools()
        self.match([self.state.shapes[key] for _, key in asks])
        with Trial(self.state, self.now, hold_s) as trial:
            return [list(trial.place(job, self.state.shapes[key], count, pools)) for count, key in asks]

    def could_start(self, *asks, hold_s=None):
        return [sum(place[2] for place in each) for each in self.places(*asks, hold_s=hold_s)]

    def hold(self, count, key, for_s=60):
        berths = [
            Berth(0, pool.name, {self.state.nodes[row].name: need for row, need in holding}, tasks)
            for pool, holding, tasks in self.places((count, key), hold_s=for_s)[0]
        ]
        assert sum(each.count for each in berths) == count
        times = {"made_at": self.now, "expires_at": self.now + for_s}
        hold = Hold(holder="ana", demands=[self.demands[key]], berths=berths, tasks=count, **times)
        holds.grant(self.state, hold, self.now)
        self.cycle()
        return hold.id

    def running(self, job):
        self.exchange()
        return self.jobs[job].running


def site_of(nodes, cpus=4):
    site = Site([node_class(f"n{number}", cpus=cpus) for number in range(nodes)])
    site.terms[0] = type(site.terms[0])(name="agents", kind="agents", spans_nodes=True)
    site.crash(), site.exchange()
    return site


@pytest.mark.parametrize(("shared_cpus", "for_eight"), [(4096, [1] * 8), (1536, [1] * 6 + [0] * 2)])
def test_eight_wide_jobs_for_one_user_or_for_eight(shared_cpus, for_eight):
    site = site_of(512).under(
        users={"*": Standing(limits={"cpus": 512})}, groups={"lab": GroupTerms(limits={"cpus": shared_cpus})}
    )
    shapes = [site.of(f"user{number}", "lab", nodes=64, cpus=256) for number in range(8)]
    assert site.could_start((8, shapes[0])) == [2]
    assert site.could_start(*((1, each) for each in shapes)) == for_eight
    assert not site.state.books.claims and not site.state.held and site.state.nodes.free["cpus"].sum() == 2048
    jobs = [site.submit((1, each)) for each in shapes]
    site.exchange()
    assert [site.jobs[each].running for each in jobs] == for_eight


def test_a_batch_pool_counts_up_to_its_room_and_its_limit_on_jobs():
    site = Site(clusters=[node_class("x", count=2, cpus=4)], max_jobs=5)
    assert site.could_start((9, site.of("ana", cpus=3)), (9, site.of("bo"))) == [2, 2]
    assert site.could_start((9, site.of("bo"))) == [5]


def test_a_plan_does_not_put_off_a_guarantee():
    site = site_of(2).under(groups={"lab": GroupTerms(allocation={"cpus": 4}, reclaim_s=600)})
    assert site.could_start((4, site.of("ana", "lab"))) == [4]
    assert site.state.books.groups["lab"].full_at == 0


def test_a_hold_borrows_only_if_it_and_the_task_end_within_the_reclaim_time():
    site = site_of(2).under(groups={"lab": GroupTerms(allocation={"cpus": 4}, reclaim_s=600)})
    ask = (8, site.of("bo", time_s=500))
    assert [site.could_start(ask, hold_s=each) for each in (None, 100, 101)] == [[8], [8], [4]]


def test_a_hold_takes_no_node_that_is_being_emptied_for_a_job():
    site = site_of(1)
    site.submit((1, site.of("bo", time_s=1000)))
    site.submit((1, site.of("bo", cpus=4)))
    site.submit((1, site.of("cy", time_s=5000)))
    site.exchange()
    assert site.could_start((3, site.of("ana", time_s=10)), hold_s=60) == [0]
    assert site.could_start((2, site.of("ana", time_s=10))) == [2]


@pytest.mark.parametrize("mishap", [None, "crash", "reconnection", "new policy"])
def test_held_room_goes_only_to_the_jobs_that_name_it(mishap):
    site = site_of(5)
    wide = site.of("ana", nodes=2, cpus=8)
    hold = site.hold(2, wide)
    rival, unnamed = site.submit((100, site.of("bo")), priority=9), site.submit((1, wide))
    assert (site.running(rival), site.running(unnamed)) == (4, 0)
    if mishap == "crash":
        site.crash()
    elif mishap == "reconnection":
        for agent in site.agents:
            agent.disconnect()
    elif mishap:
        site.under()
    (kept,) = holds.current(site.state, site.now)
    assert [holds.may_serve(site.state, kept, site.state.shapes[each]) for each in (wide, site.of("bo"))] == [
        True,
        False,
    ]
    assert site.running(rival) == 4
    assert site.running(site.submit((1, wide), redeems=hold)) == 1
    assert site.running(site.submit((3, wide), redeems=hold)) == 1
    assert (site.running(rival), site.running(unnamed)) == (4, 0)
    assert not site.state.held and not site.state.counters.holds


def test_a_hold_is_limited_and_charged_and_then_expires():
    site = site_of(2).under(users={"*": Standing(limits={"cpus": 6})})
    shape = site.of("ana")
    site.hold(4, shape, for_s=30)
    own = site.submit((100, shape))
    assert site.running(own) == 2
    site.now += 40
    holds.review(site.state, site.now)
    assert sum(load[0] * seconds for (*_, load), (seconds, _) in site.state.outbox.used.items()) == pytest.approx(120)
    assert holds.rests_until(site.state.counters.holds[0]) == pytest.approx(site.now + 20, abs=0.1)
    assert site.running(own) == 6
    site.exchange(seconds=21)
    assert not site.state.counters.holds


def test_what_is_free_later_follows_limits_and_past_runs():
    site = site_of(1, cpus=8)
    site.submit((1, site.of("ana", cpus=2, time_s=1000)))
    site.exchange(), site.finish_all(), site.exchange()
    site.submit((1, site.of("ana", cpus=2, time_s=1000)))
    site.submit((1, site.of("bo", cpus=1, time_s=100)))
    site.submit((1, site.of("cy", cpus=4)))
    site.exchange()
    pool = site.state.pools["agents"]
    free = prospects.free_after(site.state, pool, [site.state.nodes[pool.rows[0]]], (0, 500, 2000), site.now)
    expected, certain = free[:, :, 0, 0].tolist()
    assert (expected, certain) == ([1, 4, 4], [1, 2, 4])
