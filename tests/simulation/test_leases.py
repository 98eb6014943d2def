"""Users' VMs: their kinds, terms and notices, under the policy that jobs have."""

import pytest
from pytest import approx

from anyq.core import drains, usage
from anyq.core import leases as terms
from anyq.core.model import Demand, Drain, Fate
from anyq.core.state import State
from anyq.core.vms import Action, Answer, Lag
from anyq.errors import AnyqError, InputError
from anyq.server import accounting
from anyq.simulation.workload import PastJob, Workload
from anyq.store.batch import usage_rows
from benchmarks import lending
from tests.simulation.clouds import TWO_GROUPS, Noting, Site, cloud, leases, played
from tests.simulation.sites import HOUR, jobs, nodes

SITE = cloud(cpus=4) + TWO_GROUPS
NOTICE_S, TERM_S = 600, 30 * HOUR


class Forgetful(Noting):
    """Its holders never renew."""

    def hear(self, _):
        super().hear([])


@pytest.mark.parametrize("owners", [leases(1, HOUR, "b"), jobs(2, HOUR, group="b", user="b")], ids=["lease", "jobs"])
def test_a_borrowed_vm_gets_notice_is_saved_for_the_owner_and_resumes(owners):
    site = played(SITE, leases(2, run_s=5 * HOUR), owners)
    assert site.told(1) == [("allocated", None)]
    assert site.events(1) == ["started", "ended"]
    assert site.told(2)[:2] == [("borrowed", approx(TERM_S, abs=2)), ("borrowed", approx(HOUR + NOTICE_S, abs=2))]
    assert site.events(2)[:4] == ["started", "notice", "saved", "resumed"]
    assert site.times(Action.SAVE) == site.times(Action.SAVE, 2) == [approx(HOUR + NOTICE_S, abs=3)]
    assert max(site.starts(owners)) < HOUR + NOTICE_S + 120
    assert site.times(Action.RESUME, 2)[0] > max(each["end"] for each in site.runs(owners))
    assert site.core_s(0, 99 * HOUR, group="a") == approx(2 * 2 * 5 * HOUR)


def test_all_that_an_owner_asks_for_is_reclaimed_at_once_and_no_more():
    policy = "[groups.a]\n[groups.b]\nallocation = { cpus = 16 }\n"
    site = played(cloud(cpus=16) + policy, leases(8, run_s=5 * HOUR), owners := leases(5, HOUR, "b"))
    assert site.times(Action.SAVE) == [approx(HOUR + NOTICE_S, abs=3)] * 5
    assert max(site.starts(owners)) < HOUR + NOTICE_S + 120


def test_a_borrowed_vm_becomes_allocated_when_its_group_has_room():
    site = played(SITE, leases(), leases(1, 1, run_s=50 * HOUR), leases(1, 2 * HOUR, "b"))
    assert [kind for kind, _ in site.told(2)] == ["borrowed", "allocated"]
    assert site.events(2) == ["started", "allocated", "ended"]


def test_a_groups_jobs_and_leases_share_one_allocation():
    site = played(nodes(1, 2) + SITE, jobs(2, group="a", site="farm"), leases(1, 10, run_s=2 * HOUR))
    assert [kind for kind, _ in site.told(1)] == ["borrowed", "allocated"]
    assert [at for at, _, event in site.news if event == "allocated"] == [approx(HOUR, abs=2)]


def test_an_allocated_vm_stays_when_its_groups_jobs_borrow():
    text = nodes(1, 4) + cloud(cpus=2) + TWO_GROUPS + '[preemption]\nby = ["allocation", "group"]\n'
    batches = leases(run_s=3 * HOUR), jobs(4, 60, 3 * HOUR, group="a", site="farm"), leases(1, HOUR, "b")
    assert played(text, *batches).events(1) == ["started", "ended"]


def test_a_notice_is_withdrawn_when_the_owner_no_longer_waits():
    site = Site(SITE, leases(2, run_s=2 * HOUR), leases(1, HOUR, "b"))
    site.at(HOUR + 60, lambda: terms.doom(site.state, site.state.jobs[-3], Fate.CANCELLED, "", site.clock.now))
    site.at(HOUR + 60, lambda: site.past_jobs.pop(-3))
    assert site.play().events(2)[:3] == ["started", "notice", "reprieved"]
    assert not site.times(Action.SAVE)


def test_a_term_is_renewed_only_while_no_owner_waits():
    site = Site(SITE, leases(2, run_s=80 * HOUR), leases(1, 40 * HOUR, "b"))

    def refuse():
        with pytest.raises(AnyqError, match="cannot be renewed"):
            terms.check_renewal(site.state, site.state.jobs[-2], site.clock.now)
        terms.check_renewal(site.state, site.state.jobs[-1], site.clock.now)

    site.at(40 * HOUR + 5, refuse)
    assert site.play().told(2)[1] == ("borrowed", approx(2 * TERM_S - NOTICE_S, abs=3))
    assert site.times(Action.SAVE) == [approx(40 * HOUR + NOTICE_S, abs=3)]


def test_a_term_that_is_not_renewed_ends_and_the_vm_resumes_inside_the_allocation():
    site = Site(SITE, leases(run_s=50 * HOUR), leases(1, 1, run_s=40 * HOUR))
    site.cloud_class = Forgetful
    assert site.play().events(2) == ["started", "notice", "saved", "resumed", "ended"]
    assert site.times(Action.SAVE) == [approx(TERM_S, abs=4)]
    assert site.times(Action.RESUME) == [approx(50 * HOUR, abs=60)]


@pytest.mark.parametrize(("on_end", "action"), [("stop", Action.STOP), ("destroy", Action.DELETE)])
def test_the_end_action_is_the_one_asked_for(on_end, action):
    site = Site(SITE, leases(2, run_s=2 * HOUR), leases(1, HOUR, "b"))
    site.at(60, lambda: setattr(site.state.jobs[-2].vm, "on_end", on_end))
    assert site.play().times(action, 2)[0] == approx(HOUR + NOTICE_S, abs=3)
    assert not site.times(Action.SAVE)


def renew(site, number):
    terms.renew(site.state, site.state.jobs[-number], site.clock.now)


def test_a_lease_whose_own_time_is_over_waits_for_its_holder():
    site = Site(SITE, leases(run_s=3 * HOUR))
    site.at(60, lambda: setattr(site.state.jobs[-1].vm, "time_s", 2 * HOUR) or renew(site, 1))
    site.at(9 * HOUR, lambda: renew(site, 1))
    assert site.play().times(Action.SAVE) == [approx(2 * HOUR + 60, abs=3)]
    assert site.times(Action.RESUME) == [approx(9 * HOUR, abs=3)]


def test_a_vm_that_is_shut_down_from_inside_frees_its_cores_and_stays_down():
    site = Site(cloud(cpus=2), leases(run_s=2 * HOUR), later := leases(1, 60))

    def shut_down():
        own = site.clouds["cloud"]
        own._halt(own.machines[-1])
        own._rest(own.machines[-1])
        own.survey()

    site.at(HOUR, shut_down)
    site.at(9 * HOUR, lambda: renew(site, 1))
    assert site.play().starts(later) == [approx(HOUR + 30, abs=3)]
    assert site.times(Action.RESUME) == [approx(9 * HOUR, abs=3)]


def test_a_drained_pool_saves_what_is_borrowed_until_the_window_is_over():
    site = Site(SITE, leases(2, run_s=5 * HOUR))
    window = {"ordered_at": site.zero, "begins_at": site.zero + HOUR, "ends_at": site.zero + 2 * HOUR}
    site.at(60, lambda: drains.order(site.state, [Drain(pool="cloud", node="cloud", **window)], [], site.clock.now))
    assert site.play().events(1) == ["started", "ended"]
    assert site.times(Action.RESUME, 2) == [approx(2 * HOUR, abs=3)]


def test_a_failed_save_ends_in_a_stop_that_keeps_the_disk():
    class Diskless(Noting):
        def answer(self, step):
            return (Answer.REFUSED, "no space left") if step.action is Action.SAVE else super().answer(step)

    site = Site(SITE, leases(2, run_s=2 * HOUR), owners := leases(1, HOUR, "b"))
    site.cloud_class = Diskless
    assert site.play().events(2)[:4] == ["started", "notice", "save-failed", "saved"]
    assert site.times(Action.STOP, 2)[0] < site.starts(owners)[0] < HOUR + NOTICE_S + 180
    assert site.times(Action.RESUME, 2)[0] < site.times(Action.DELETE, 2)[0]
    assert site.result.jobs == 3


def test_a_vm_that_the_cloud_refuses_gives_up_its_room_at_once():
    class Choosy(Noting):
        lag = Lag(settle_s=300)

        def answer(self, step):
            return (Answer.REFUSED, "no such image") if step.job == -1 else super().answer(step)

    site = Site(cloud(cpus=2), leases(2))
    site.cloud_class = Choosy
    assert site.play().times(Action.CREATE, 2)[0] < 10


def test_vms_that_were_there_already_are_charged_and_take_room():
    theirs = jobs(1, cpus=2, run_s=HOUR, is_foreign=True)
    site = played(cloud(cpus=4, group="a") + TWO_GROUPS, theirs, own := leases(2, 10, run_s=2 * HOUR))
    assert [kind for kind, _ in site.told(1)] == ["borrowed", "allocated"]
    assert site.starts(own)[1] == approx(HOUR + 30, abs=5)
    assert (site.result.jobs, site.result.by_group["a"].core_hours) == (2, approx(10))
    assert len(site.times(Action.DELETE)) == 2


def test_history_finds_those_vms_again_in_the_hourly_usage():
    used, payer = {}, State().books.payer(Demand(group=""))
    spans = [(4, 1000, 3 * HOUR), (6, 3 * HOUR, 5.5 * HOUR), (2, 9 * HOUR + 50, 9 * HOUR + 60)]
    for cpus, start, end in spans:
        usage.record(used, payer, "cloud", (cpus, 1024 * cpus, 0, 1), start, end)
    found = accounting.foreign_vms(usage_rows(used), now=9 * HOUR + 60)
    assert [(each["cpus"], each["submitted_at"], each["submitted_at"] + each["run_s"]) for each in found] == [
        approx(each) for each in spans
    ]
    assert [each["memory_mib"] for each in found] == [4096, 6144, 2048]


def test_a_lease_is_saved_before_the_budget_is_overspent():
    site = Site(cloud(prices=(1, 4), budget=5, budget_period="ever", budget_outage=0), leases(2, run_s=9 * HOUR))
    result = site.run()
    assert 4 < result.spent <= 5
    assert site.events(1)[:3] == site.events(2)[:3] == ["started", "notice", "saved"]
    assert result.never_finished == {"needed more than was left of the budget of pool cloud": 2}


@pytest.mark.parametrize("down_at", [HOUR, 1.6 * HOUR, 1.8 * HOUR])
def test_the_budget_holds_although_the_server_is_down_for_an_hour(down_at):
    class Interrupted(Site):
        def cycle(self):
            if down_at <= self.clock.now - self.zero < down_at + HOUR:
                self._is_awake, self.state.wake_at = False, self.zero + down_at + HOUR
            else:
                super().cycle()

    site = Interrupted(cloud(prices=(1, 4), budget=6, budget_period="ever"), leases(2, run_s=9 * HOUR))
    assert 4 < site.run().spent <= 6


def test_a_notice_that_is_longer_than_a_guarantee_is_refused():
    with pytest.raises(InputError, match="let a borrowed VM stay for longer than 5"):
        Site(SITE + '[policy]\nreclaim = "5m"\n[leases]\nnotice = "6m"\n', leases())


def test_lending_fills_the_cloud_of_ten_groups_and_no_owner_waits_too_long():
    work = lending.bursts(seed=0, days=4, allocation=8, load=1.2, mean_run_s=8 * HOUR)
    lent = lending.Watched(8, True, work).figures(1.5, 4)
    assert lent["utilisation"] >= 0.95 and lent["saves"]
    assert 0 < lent["owner_wait_s"] <= lending.RECLAIM_S


def test_the_best_utilisation_is_what_is_asked_for_or_else_all():
    work = Workload(format="anyq", jobs=[PastJob(submitted_at=9, run_s=12 * HOUR, cpus=4)] * 3)
    assert [lending.best_utilisation(work, cores, 0, 1) for cores in (24, 8, 4)] == approx([0.25, 0.75, 1])
