import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyq.core import control, drains, ranges
from anyq.core.model import Drain, Outcome
from tests.core.world import World, node_class

REQUESTS = [
    {},
    {"cpus": 2},
    {"cpus": 4},
    {"memory_mib": 3000},
    {"gpus": 1},
    {"whole_node": True},
    {"whole_memory": True},
]


def disturb(world, chance):
    state, agent = world.state, chance.choice(world.agents)
    cluster, runner = chance.choice(world.clusters), chance.choice(world.agents + world.clusters)
    job = world.job(chance.choice(list(world.jobs))) if world.jobs else None
    span = job and chance.choice([(0, job.size), (first := chance.randrange(job.size), first + 1)])

    def shape():
        return world.shape(chance.choice([(), (), ("agents",)]), **chance.choice(REQUESTS))

    def submit():
        after = [(job.id, chance.choice(["done", "ended", "started"]))] if job and chance.random() < 0.3 else []
        parts = [(chance.randint(1, 25), shape()) for _ in range(chance.choice([1, 1, 2]))]
        throttle = chance.choice([None, None, 2])
        world.submit(*parts, priority=chance.randrange(3), retries=chance.randrange(2), throttle=throttle, after=after)

    def finish():
        ending = chance.choice([(Outcome.EXITED, 0)] * 6 + [(Outcome.EXITED, 1), (Outcome.LOST, None)])
        if runner.running:
            runner.finish(chance.choice(list(runner.running)), *ending)

    def edit():
        job.priority = chance.randrange(3)
        parts = [(job.size, shape())]
        world.match([state.shapes[parts[0][1]]])
        control.edit(state, job, parts, world.now)

    def stall():
        cluster.is_stalled = not cluster.is_stalled

    def hide():
        cluster.hides_until = world.now + chance.choice([1, 120, 400]) * (cluster.hides_until < world.now - 100)

    def meddle():
        """What a site, or a task itself, does to a native job."""
        number = chance.choice([*cluster.running, *cluster.pending] or [None])
        what = chance.choice(["retag", "hold", "requeue"])
        if number and what == "retag":
            cluster.show(number, tag="changed by the site")
        elif number and what == "hold":
            cluster.hold_by_policy(number)
        elif number in cluster.running:
            cluster.requeue_itself(number)

    def evict():
        window = Drain(pool="agents", node=agent.kind.name, ordered_at=world.now, begins_at=world.now, evicts=True)
        window.ends_at = world.now + 1
        drains.order(state, [window], [], world.now)

    def retry():
        world.forget_holds(job, span)
        control.retry(state, job, span, [], {parent: world.job(parent) for parent, _ in job.after}, world.now)

    def reconnect():
        agent.disconnect() if agent.is_connected else agent.connect()

    weights = {
        submit: 2,
        finish: 30,
        agent.hear: 20,
        agent.speak: 30,
        world.cycle: 20,
        cluster.work: 4,
        cluster.drive: 4,
    }
    weights |= {stall: 1, reconnect: 2, world.crash: 0.5, world.exchange: 2}
    weights |= {hide: 1, meddle: 3, evict: 1, agent.reboot: 0.5}
    if job:
        weights |= {edit: 1, retry: 1, lambda: control.cancel(state, job, span, world.now): 1}
        weights |= {lambda: world.hold(job, span): 2, lambda: world.release(job, span): 1}
    world.now += chance.choice([0.001] * 40 + [0.5, 0.5, 10, 100])
    chance.choices(list(weights), list(weights.values()))[0]()


def interrupt(world, chance):
    """What the server lets happen in the middle of a pass."""
    what = chance.choices(["nothing", "commit", "match", "submit", "abandon"], [60, 10, 5, 1, 3])[0]
    if what == "commit":
        world.commit()
    elif what == "match":
        world.match(list(world.state.waiting.values()))
    elif what == "submit" and len(world.jobs) < 20:
        world.add((chance.randint(1, 5), world.shape(**chance.choice(REQUESTS))), priority=chance.randrange(3))
    return what


@pytest.mark.parametrize(("seed", "width"), [*((seed, 2) for seed in range(40)), (40, 600), (42, 600)])
def test_nothing_is_overcommitted_doubled_or_started_while_held_and_all_runs_once_the_faults_end(seed, width):
    agents = [node_class("a", cpus=4, gpus=1), node_class("b", cpus=2)]
    clusters = [node_class("x", width, cpus=4), node_class("y", cpus=8, gpus=2)]
    world = World(agents, clusters, max_jobs=6 * width)
    chance = random.Random(seed)
    if seed % 4 > 1:
        world.interrupt = lambda: interrupt(world, chance)
    for _ in range(600):
        disturb(world, chance)
    world.interrupt = lambda: None
    world.clusters[0].is_stalled = seed % 2  # Even a pool that never starts anything must not keep work for ever.
    world.clusters[1].is_stalled = False
    world.now += 400
    for _ in range(400):
        world.exchange(seconds=1)
        for job in list(world.state.jobs.values()):
            if job.held:
                world.release(job, (0, job.size))
        world.finish_all()
        if not world.state.jobs:
            break
    assert all(job.is_finished for job in world.jobs.values())
    for job in world.jobs.values():
        assert job.done == sum((Outcome.EXITED, 0) in world.history[job.id, n] for n in range(job.size))
    world.exchange()
    table = world.state.nodes
    assert all((table.free[resource] == table.total[resource]).all() for resource in table.total)


@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "take"]), st.integers(0, 30), st.integers(1, 8))))
def test_ranges_behave_as_sets(steps):
    def members(found):
        return [n for start, stop in ranges.spans(found) for n in range(start, stop)]

    ours, plain = [], set()
    for verb, start, count in steps:
        span = set(range(start, start + count))
        if verb == "add":
            ranges.add(ours, start, start + count)
            plain |= span
        else:
            gone = sorted(plain & span) if verb == "remove" else sorted(plain)[:count]
            assert gone == (
                members(ranges.remove(ours, start, start + count)) if verb == "remove" else ranges.take(ours, count)
            )
            plain -= set(gone)
        assert ours == ranges.of(plain) == sorted(set(ours))
        assert (members(ours), ranges.size(ours), ranges.contains(ours, start)) == (
            sorted(plain),
            len(plain),
            start in plain,
        )
