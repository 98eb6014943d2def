import collections

from anyq.core import forwarding, passes, tasks
from anyq.core.model import Outcome
from tests.core.world import World, node_class


def test_a_stream_of_small_tasks_does_not_starve_a_wide_job():
    world = World([node_class("a", cpus=4)])
    (agent,) = world.agents
    world.submit((10_000, world.shape()))
    for _ in range(16):  # Each takes 40 s, and one ends every 10 s.
        world.exchange(), world.exchange(seconds=10)
        agent.finish(min(agent.running))
    wide = world.submit((1, world.shape(cpus=4)), priority=1)
    for _ in range(3):
        world.exchange(), world.exchange(seconds=10)
        agent.finish(min(agent.running))
    world.exchange()
    assert [attempt.job for attempt in agent.running.values()] == [wide]


def test_a_wide_job_idles_nothing_that_shorter_work_can_use():
    world = World([node_class("a", cpus=4)])
    world.submit((1, world.shape()))
    world.submit((1, world.shape(cpus=4)))
    world.submit((10, world.shape(time_s=60)))
    world.exchange()
    assert len(world.agents[0].running) == 4


def test_a_task_fetched_ahead_goes_to_a_slot_that_falls_idle():
    world = World([node_class("a", cpus=1), node_class("b", cpus=1)])
    world.submit((6, world.shape()))
    world.exchange()
    world.finish_all()
    world.exchange()
    stuck, free = sorted(world.agents, key=lambda agent: -sum(map(len, agent.queues.values())))
    assert any(stuck.queues.values())
    for _ in range(3):
        free.finish(*free.running)
        world.exchange()
    assert (world.jobs[1].done, world.jobs[1].running) == (5, 1)


def test_volume_follows_what_pools_deliver():
    """The slow pool has as many cores, but other people hold most of them."""
    world = World(clusters=[node_class("fast", cpus=12), node_class("slow", cpus=12)])
    world.clusters[1].others = 8
    world.submit((640, world.shape()))
    while not world.jobs[1].is_finished:
        world.exchange(seconds=60)
        world.finish_all()
    ran = collections.Counter(attempt.pool for attempt in world.attempts.values())
    assert 2.8 <= ran["fast"] / ran["slow"] <= 3.2
    assert sum(cluster.submitted for cluster in world.clusters) < 1.15 * 640


def test_a_pool_gets_what_it_can_start_and_a_backlog_that_it_earns():
    world = World(clusters=[node_class("x", cpus=20)], backlog=10)
    (cluster,) = world.clusters
    cluster.others = 20
    world.exchange()
    world.submit((1_000, world.shape()))
    world.exchange(seconds=1000)
    assert len(cluster.pending) == forwarding.MIN_BACKLOG
    cluster.others = 0
    world.exchange(), world.exchange()
    assert (len(cluster.running), len(cluster.pending)) == (20, 10)


def test_a_job_does_not_bounce_between_pools_that_only_look_free():
    world = World(clusters=[node_class("x", cpus=4), node_class("y", cpus=4)])
    for cluster in world.clusters:
        cluster.is_stalled = True
    world.submit((1, world.shape()))
    for _ in range(50):
        world.exchange(seconds=30)
    assert [cluster.submitted for cluster in world.clusters] == [1, 1]


def test_losses_use_no_retries_but_do_not_go_on_for_ever():
    world = World([node_class("a", cpus=1)])
    world.submit((1, world.shape()))
    for _ in range(tasks.MAX_LOSSES):
        world.exchange()
        world.agents[0].finish(*world.agents[0].running, Outcome.LOST, None)
    world.exchange()
    assert (world.jobs[1].state, world.jobs[1].failed) == ("held", 0)


def test_a_failure_cancels_a_long_chain_of_dependents():
    world = World([node_class("a", cpus=1)])
    world.check = lambda: None
    world.submit((1, world.shape()))
    for parent in range(1, 1500):
        world.submit((1, world.shape()), after=[(parent, "done")])
    world.exchange()
    world.agents[0].finish(*world.agents[0].running, exit_code=1)
    world.exchange()
    assert collections.Counter(job.state for job in world.jobs.values()) == {"failed": 1, "cancelled": 1499}


def test_a_job_sleeps_until_it_may_begin():
    world = World([node_class("a", cpus=1)])
    world.submit((1, world.shape()), begin_at=100)
    world.exchange(seconds=90)
    assert not world.agents[0].running
    world.exchange(seconds=90)
    assert world.agents[0].running


def test_a_higher_priority_overtakes_the_backlog():
    world = World(clusters=[node_class("x", cpus=1)])
    world.submit((50, world.shape()))
    world.exchange()
    urgent = world.submit((2, world.shape(time_s=5)), priority=1)
    world.exchange(), world.exchange()
    assert [attempt.job for attempt in world.clusters[0].pending.values()][:3] == [urgent, urgent, 1]


def test_a_pass_does_not_walk_the_line_once_nothing_is_left(monkeypatch):
    world = World([node_class("a", cpus=2)])
    world.submit(*((1, world.shape(memory_mib=n)) for n in range(1, 500)))
    world.exchange()
    turns, real = [], passes.Pass._serve
    monkeypatch.setattr(passes.Pass, "_serve", lambda *arguments: turns.append(1) or real(*arguments))
    world.finish_all()
    world.exchange()
    assert world.jobs[1].running == 2 and len(turns) < 10
