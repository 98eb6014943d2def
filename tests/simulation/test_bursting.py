"""VMs that are started for waiting tasks."""

from pytest import approx

from anyq.core.model import Fate
from anyq.core.vms import Action, Condition
from tests.simulation.clouds import TWO_GROUPS, Noting, Site, cloud, leases, played
from tests.simulation.sites import HOUR, jobs, nodes

PAID = cloud("paid", prices=(1, 3))
TO_ALL = '[routes.all]\npools = ["farm", "cloud", "paid"]\n'


def test_a_vm_is_started_for_a_job_and_removed_when_idle():
    site = played(cloud(), work := jobs(1, run_s=100))
    assert site.created() == [("cloud", "small")]
    assert site.times(Action.DELETE) == [approx(site.starts(work)[0] + 100 + 60, abs=3)]


def test_the_flavour_is_the_cheapest_for_the_tasks_that_it_takes():
    for work, flavours in [
        (jobs(1, site="paid"), ["small"]),
        (jobs(1, site="paid", memory_mib=9000), ["large"]),
        (jobs(10, site="paid"), ["large", "small"]),
    ]:
        assert [flavour for _, flavour in played(PAID, work).created()] == flavours


def test_a_paid_pool_takes_only_work_that_opts_in():
    site = played(nodes(1, 2) + PAID, jobs(20))
    assert not site.calls
    assert Site(PAID, jobs(1)).play().result.never_ran == {"fit no pool": 1}


def test_own_machines_come_first_then_the_own_cloud_and_then_a_paid_one():
    text = nodes(1, 2) + PAID + cloud(cpus=2) + TO_ALL
    for count, created in [(2, []), (4, [("cloud", "small")]), (6, [("cloud", "small"), ("paid", "small")])]:
        assert played(text, jobs(count)).created() == created


def test_no_vm_is_started_for_work_that_own_machines_soon_take():
    assert not played(nodes(1, 2) + cloud(), jobs(6, run_s=3)).calls


def test_work_in_a_full_batch_pools_backlog_moves_to_a_vm():
    text = '[pools.hpc]\nkind = "slurm"\nmode = "forward"\nsimulate = { nodes = 1, cpus = 2 }\n' + cloud()
    site = played(text, work := jobs(4))
    assert site.created() == [("cloud", "small")] and max(site.starts(work)) < 300


def test_the_cap_on_instances_holds_for_leases_and_agents_together():
    site = played(cloud(max_instances=3), leases(2), jobs(40, 5, 600))
    assert site.most_vms == 3


def test_the_budget_is_never_overspent_and_starts_afresh_each_period():
    work = jobs(200, run_s=1000, time_s=1200, site="paid")
    result = Site(cloud("paid", prices=(1, 3), budget=10, budget_period="ever"), work).play().result
    assert 8 < result.spent <= 10 and 0 < result.jobs < 200
    daily = played(cloud("paid", prices=(1, 3), budget=10, budget_period="day"), work)
    assert max(daily.starts(work)) > 24 * HOUR


def test_a_vm_that_never_connects_is_removed_and_the_next_waits_longer():
    class Mute(Noting):
        def _boot(self, machine):
            if self.clock.now > self.world.zero + HOUR:
                super()._boot(machine)
            machine.condition = Condition.RUNNING

    site = Site(cloud(), jobs(1))
    site.cloud_class = Mute
    assert site.play().times(Action.DELETE)[0] == approx(600, abs=3)
    assert site.state.counters.ledgers["cloud"].fates == {Fate.NEVER_CONNECTED: 5, Fate.FINISHED: 1}
    assert site.times(Action.CREATE)[5] > site.times(Action.DELETE)[4] + 1700


def test_an_owners_lease_evicts_a_vm_whose_tasks_may_be_preempted():
    text = cloud(cpus=4) + TWO_GROUPS + '[preemption]\nby = ["allocation"]\n'
    site = played(text, work := jobs(4, run_s=5 * HOUR, group="a"), owners := leases(1, HOUR, "b"))
    assert len(site.evicted(work)) == 2 and site.starts(owners)[0] < HOUR + 120


def test_a_borrowing_vm_whose_tasks_may_not_be_preempted_takes_no_more():
    work = jobs(80, run_s=300, time_s=400, group="a")
    site = played(cloud(cpus=4) + TWO_GROUPS, work, owners := leases(1, 400, "b"))
    assert not site.evicted() and site.starts(owners)[0] < 400 + 300 + 60


def test_a_vm_borrows_a_guaranteed_share_only_for_the_reclaim_time():
    text = cloud(cpus=4) + TWO_GROUPS + '[policy]\nreclaim = "20m"\n'
    assert played(text, jobs(4, group="a")).most_vms == 1
    assert played(text, jobs(4, run_s=500, time_s=600, group="a")).most_vms == 2


def test_users_take_turns_at_the_cap():
    work, late = jobs(100, run_s=600, time_s=700, user="u", cpus=8), jobs(1, 100, user="v")
    assert played(cloud(max_instances=1), work, late).starts(late)[0] < 2 * HOUR
