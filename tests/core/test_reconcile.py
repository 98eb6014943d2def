"""What the core makes of a forwarded attempt's result, of its pool's word, and of the lack of either."""

import math

import pytest

from anyq.agent import spool
from anyq.core import contact, control, forward_states, forwarding, reconcile
from anyq.core.attempts import IllegalTransition
from anyq.core.forward_states import Stage
from anyq.core.model import End, Outcome
from anyq.core.native import NativeJob, NativeState
from tests.core.world import World, node_class

LATE = reconcile.RESULT_GRACE_S + 1
INTERRUPTED = (End(1, Outcome.LOST, exit_code=143, signal=15), True)
ZERO_AFTER_SCONTROL = (End(1, Outcome.EXITED, exit_code=0), True)


def native(state, **fields):
    return NativeJob(**{"id": "1", "tag": "anyq-1", "state": NativeState(state)} | fields)


def site(is_started=True, **request):
    world = World(clusters=[node_class("x", cpus=4)])
    world.cluster = world.clusters[0]
    world.cluster.is_stalled = not is_started
    world.submit((1, world.shape(**request)))
    world.exchange()
    return world


def forward_of(world):
    return world.state.pools["x"].forwards[1]


@pytest.mark.parametrize(
    ("result", "job", "waited_s", "expected"),
    [
        (INTERRUPTED, native("timed out"), 0, ("timed out", 143)),
        (INTERRUPTED, native("lost"), 0, ("lost", 143)),
        (INTERRUPTED, native("running"), 0, None),
        (INTERRUPTED, native("error"), 0, ("held", 143)),
        (INTERRUPTED, native("held"), 0, ("held", 143)),
        (INTERRUPTED, native("gone"), 0, ("held", 143)),
        (INTERRUPTED, native("pending"), 0, ("requeued", 143)),
        ((INTERRUPTED[0], False), native("pending"), 0, ("lost", 143)),
        (INTERRUPTED, None, 0, None),
        (INTERRUPTED, None, LATE, ("lost", 143)),
        (ZERO_AFTER_SCONTROL, native("ending", restarts=1), LATE, None),
        (ZERO_AFTER_SCONTROL, native("pending", restarts=1), 0, ("requeued", 0)),
        (ZERO_AFTER_SCONTROL, native("exited", exit_code=spool.TURNED_AWAY, restarts=1), 0, ("requeued", 0)),
        (ZERO_AFTER_SCONTROL, native("exited", exit_code=1, restarts=1), 0, ("requeued", 0)),
        (ZERO_AFTER_SCONTROL, native("exited", exit_code=0, restarts=1), 0, ("exited", 0)),
        (ZERO_AFTER_SCONTROL, native("timed out"), 0, ("timed out", 0)),
        (ZERO_AFTER_SCONTROL, native("exited", exit_code=0), 0, ("exited", 0)),
        (ZERO_AFTER_SCONTROL, None, LATE, None),
        (ZERO_AFTER_SCONTROL, None, reconcile.HIDDEN_S + 1, ("exited", 0)),
        (ZERO_AFTER_SCONTROL, native("gone"), 0, ("exited", 0)),
        (None, native("out of memory"), 0, ("out of memory", None)),
        (None, native("pending"), 0, ("lost", None)),
        (None, native("exited", signal=9), 0, ("exited", 137)),
        (None, native("exited", exit_code=3), 0, None),
        (None, native("exited", exit_code=3), LATE, ("exited", 3)),
        (None, native("exited", exit_code=spool.TURNED_AWAY), LATE, ("lost", None)),
        (None, native("gone"), 0, None),
        (None, native("gone"), LATE, ("lost", None)),
        (None, None, 0, None),
        (None, None, 365 * 86400, None),
    ],
)
def test_how_a_forwarded_attempt_ended(result, job, waited_s, expected):
    world = site()
    pool, forward = world.state.pools["x"], forward_of(world)
    if result:
        reconcile.reported(pool, *result, world.now)
    for now in (world.now, world.now + waited_s):
        reconcile.listed(world.state, pool, reconcile.stages_before_survey(pool), {1: job} if job else {}, now)
    is_concluded = forward.stage is Stage.CONCLUDED
    assert ((forward.end.outcome, forward.end.exit_code) if is_concluded else None) == expected


@pytest.mark.parametrize(
    ("listed", "is_ours"),
    [
        (native("running", tag="changed", folder="/spool"), True),
        (native("running", tag=""), True),
        (native("running", id="1.server"), True),
        (native("running", tag="their comment", folder="/home/elsewhere"), False),
        (native("running", tag="anyq-7", folder="/spool"), False),
    ],
)
def test_a_job_is_known_by_its_id_unless_that_has_been_reused(listed, is_ours):
    world = site()
    found = reconcile.identify(world.state.pools["x"].forwards, [listed], world.cluster.marks)
    assert found == ({1: listed} if is_ours else {})


def test_a_job_whose_tag_and_folder_were_both_changed_at_submission_keeps_its_place():
    world = World(clusters=[node_class("x", cpus=4)])
    (cluster,) = world.clusters
    cluster.is_stalled = True
    world.submit((1, world.shape()))
    cluster.show(1, tag="changed", folder="/scratch")
    world.exchange(seconds=10 * reconcile.HIDDEN_S)
    assert forward_of(world).stage is Stage.SUBMITTED and cluster.submitted == 1


def test_a_hidden_job_whose_wrapper_answers_is_running_and_can_be_cancelled():
    world = site(time_s=60)
    world.cluster.hides_until = math.inf
    for _ in range(200):
        world.exchange(seconds=60)
    assert control.is_in_contact(world.state, world.state.attempts[1]) and world.cluster.submitted == 1
    control.cancel(world.state, world.job(1), (0, 1), world.now)
    world.exchange()
    assert world.job(1).state == "cancelled" and not world.live


@pytest.mark.parametrize("time_s", [None, 600])
def test_a_hidden_job_that_does_not_answer_is_out_of_contact_until_long_after_its_limit(time_s):
    world = site(**{"time_s": time_s} if time_s else {})
    world.cluster.hides_until = math.inf
    world.end(world.cluster.running.pop(1)[0], Outcome.LOST, None)
    world.exchange()
    world.exchange(seconds=contact.LONG_PAST_S + 1)
    assert not control.is_in_contact(world.state, world.state.attempts[1])
    assert not world.state.books.claims
    world.exchange(seconds=1000)
    assert (1 in world.state.attempts) == (time_s is None)
    if time_s:
        assert world.attempts[1].outcome is Outcome.LOST and world.attempts[1].ran_s(world.now) == pytest.approx(600)


def test_a_pending_job_keeps_its_place_through_a_short_absence():
    world = site(is_started=False)
    world.cluster.hides_until = math.inf
    world.exchange(seconds=300)
    assert forward_of(world).stage is Stage.SUBMITTED
    world.exchange(seconds=900)
    assert 1 not in world.state.attempts and not world.job(1).held


@pytest.mark.parametrize(("state", "words"), [("error", "site policy"), ("gone", "keeps no record")])
def test_a_job_that_its_pool_will_not_start_is_held(state, words):
    world = site(is_started=False)
    world.cluster.show(1, state=NativeState(state), reason="site policy")
    world.exchange()
    world.exchange()
    assert (world.job(1).state, world.cluster.submitted) == ("held", 1) and words in world.job(1).note


def test_a_job_may_requeue_itself_any_number_of_times_and_keeps_its_native_id():
    world = site()
    for _ in range(30):
        world.cluster.requeue_itself(*world.cluster.running)
        world.exchange()
    world.finish_all()
    world.exchange()
    assert world.job(1).state == "done" and list(world.cluster.natives) == ["1"]
    assert [attempt.outcome for attempt in world.attempts.values()] == ["requeued"] * 30 + ["exited"]


def test_time_for_which_the_pool_suspends_a_job_is_not_run_time():
    world = site()
    world.cluster.show(1, state=NativeState.SUSPENDED)
    world.exchange()
    world.exchange(seconds=1000)
    assert world.job(1).state == "suspended"
    world.cluster.show(1, state=NativeState.RUNNING)
    world.exchange()
    assert world.job(1).state == "running" and world.state.attempts[1].ran_s(world.now) < 1


def test_an_illegal_move_is_an_error():
    world = site()
    with pytest.raises(IllegalTransition, match="attempt 1 of job 1 is running"):
        forwarding.withdrawn(world.state, world.state.pools["x"], world.state.attempts[1], world.now)
    with pytest.raises(IllegalTransition):
        forward_states.advance(forward_of(world), forward_states.Event.RECORDED)


def test_the_gate_lets_one_party_through(tmp_path):
    gate = spool.Spool(str(tmp_path))
    gate.create()
    assert gate.claim(1, "first") and not gate.claim(1, "rerun")
    assert gate.withdraw([1, 2]) == gate.withdraw([1, 2]) == [2]
    assert not gate.claim(2, "late")


def test_a_damaged_result_hides_no_other(tmp_path):
    folder = spool.Spool(str(tmp_path))
    folder.create()
    (tmp_path / "results/1").write_text("")
    folder.reserve_result(2)
    folder.write_result(2, [2, "exited"], is_doubtful=True)
    assert folder.news([], [1, 2]) == {"claims": [], "results": [[2, "exited"]], "doubtful": [2]}
