"""An attempt's legal moves, holds that outlast it, and agents that stay out of contact."""

import ast
from pathlib import Path

import pytest

import anyq
from anyq.core import attempts, contact, control, drains, lanes, usage
from anyq.core.attempts import IllegalTransition
from anyq.core.model import Attempt, Drain, End, Outcome, Stop
from tests.core.world import World, node_class


def assigned():
    return Attempt(1, 1, 0, "shape", "pool", "node", 0)


def site(count=1, **request):
    world = World([node_class("a", cpus=1)])
    world.agent = world.agents[0]
    world.submit((count, world.shape(**request)))
    return world


def pass_time(world, seconds):
    for _ in range(int(seconds // 60)):
        world.now += 60
        world.cycle()


def test_a_weaker_order_never_replaces_a_stronger_one():
    attempt = assigned()
    taken = [attempts.order_stop(attempt, why) for why in (Stop.RECALL, Stop.CANCEL, Stop.EVICT, Stop.RECALL)]
    attempts.lift_stop(attempt, Stop.EVICT)
    assert (taken, attempt.stop) == ([True, True, False, False], Stop.CANCEL)


@pytest.mark.parametrize(
    "move",
    [
        lambda attempt: attempts.start(attempt, 2),
        lambda attempt: attempts.resume(attempt, 2),
        lambda attempt: attempts.order_stop(attempt, Stop.RECALL),
        lambda attempt: [attempts.end(attempt, End(1, Outcome.EXITED), 2) for _ in range(2)],
    ],
)
def test_an_illegal_move_of_a_running_attempt_is_an_error(move):
    attempt = assigned()
    attempts.start(attempt, 1)
    with pytest.raises(IllegalTransition, match="attempt 1 of job 1 is"):
        move(attempt)


@pytest.mark.parametrize(
    ("field", "writers"),
    [
        ("stop", {"core/attempts.py", "store/database.py"}),  # The store only reads text as the enum.
        ("suspended_at", {"core/attempts.py"}),
        ("stage", {"core/forward_states.py"}),
    ],
)
def test_one_module_writes_each_state(field, writers):
    root = Path(anyq.__file__).parent
    found = {
        str(path.relative_to(root))
        for package in ("core", "server", "simulation", "store")
        for path in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == field and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) != "self"
    }
    assert found <= writers and found & writers


def test_a_hold_outlasts_an_eviction():
    world = site()
    world.agent.disconnect()
    assert world.hold(world.job(1), (0, 1)) == 1
    window = Drain(pool="agents", node="a", ordered_at=1, begins_at=world.now, ends_at=world.now + 1, evicts=True)
    drains.order(world.state, [window], [], world.now)
    world.exchange(seconds=10)
    assert world.job(1).state == "held"


@pytest.mark.parametrize("has_started", [False, True])
def test_the_hold_of_one_task_outlasts_its_nodes_reboot(has_started):
    world = site(count=2)
    if has_started:
        world.exchange()
    world.agent.reboot()
    world.hold(world.job(1), (0, 1))
    world.exchange()
    world.finish_all()
    world.exchange()
    assert world.job(1).tally() == {"held": 1, "done": 1}
    assert world.release(world.job(1), (0, 1)) == 1
    world.exchange()
    assert world.job(1).state == "running"


def test_releasing_one_task_leaves_the_others_held():
    world = site(count=2)
    world.exchange()
    world.hold(world.job(1), (0, 2))
    world.release(world.job(1), (1, 2))
    world.agent.reboot()
    world.exchange()
    assert world.job(1).held == [0, 1]


def test_a_hold_that_the_release_stored_on_an_attempt_still_holds():
    world = site(count=2)
    world.attempts[1].stop = Stop.HOLD
    world.crash()
    world.agent.reboot()
    world.exchange()
    assert world.job(1).held == [0, 1]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_dead_nodes_task_is_charged_to_its_limit_and_lost_long_after(restarts):
    world = site(time_s=600)
    world.exchange()
    world.agent.reboot()
    if restarts:
        world.crash()
    pass_time(world, 540)
    assert world.state.books.claims
    pass_time(world, 180)
    used = {}
    usage.record_attempt(world.state, used, world.state.attempts[1], world.now)
    assert not world.state.books.claims and sum(entry[0] for entry in used.values()) == pytest.approx(600)
    pass_time(world, contact.LONG_PAST_S)
    assert (world.attempts[1].outcome, world.attempts[1].ran_s(world.now)) == ("lost", pytest.approx(600))
    assert world.job(1).state == "queued"


def test_a_task_that_a_returning_agent_finds_dead_is_charged_only_to_its_limit():
    world = site(time_s=600)
    world.exchange()
    world.agent.disconnect()
    pass_time(world, 1800)
    holdings = lanes.Holdings(booted_at=0, ended=[End(1, Outcome.LOST, ended_at=world.now)])
    attempt = world.state.attempts[1]
    lanes.connected(world.state, attempt.pool, node_class("a", cpus=1), holdings, world.now)
    assert (attempt.outcome, attempt.ran_s(world.now)) == ("lost", pytest.approx(600))


def test_a_task_with_no_limit_is_never_started_again_but_is_not_charged_for_ever():
    world = site()
    world.exchange()
    world.agent.disconnect()
    pass_time(world, 2 * contact.CHARGED_WITHOUT_LIMIT_S + contact.LONG_PAST_S)
    assert not world.state.books.claims and world.job(1).state == "running"
    world.exchange()
    assert world.state.books.claims and not world.state.uncharged


def test_a_jump_of_the_clock_is_not_silence():
    world = site(time_s=600)
    world.exchange()
    world.agent.disconnect()
    world.now += 100 * 86400
    world.cycle()
    pass_time(world, 120)
    assert not control.is_in_contact(world.state, world.state.attempts[1])


def test_made_up_reports_break_nothing():
    world = site()
    lanes.stop(world.state, world.state.attempts[1], Stop.RECALL)
    lanes.reported(world.state, world.agent.key, lanes.Report(suspended=[1], host_busy="x"), world.now)
    assert attempts.phase_of(world.state.attempts[1]) is attempts.Phase.ASSIGNED
