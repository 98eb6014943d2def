from signal import SIGTERM

import pytest

from tests.agent.rig import READY, UNTIL_RELEASED, WAITS

WHOLE = {"shape": "whole", "exclusive": True}


def has_begun(rig, attempt):
    rig.catch_up()
    return attempt in rig.started or attempt in rig.ends


def test_it_waits_for_an_empty_node_and_later_slots_wait_for_it(rig, change_hands):
    rig.run(1)
    change_hands(1)
    rig.assign([2], WAITS, **WHOLE)
    rig.assign([3], READY, shape="later")
    assert not has_begun(rig, 2) and not has_begun(rig, 3)
    rig.release(1)
    rig.until_ready(2)
    assert not rig.processes(1) and not has_begun(rig, 3)
    rig.release(2)
    assert rig.outcome_of(3) == "exited"


def test_it_waits_for_a_task_that_is_being_killed(rig):
    rig.run(1, f"trap 'touch heard' TERM; {READY}; {UNTIL_RELEASED}")
    rig.send(kill=[1])
    rig.assign([2], READY, **WHOLE)
    rig.until(lambda: rig.has("heard"))
    assert not has_begun(rig, 2)
    rig.release(1)
    assert rig.outcome_of(2) == "exited"


def test_it_waits_for_a_suspended_task(rig):
    rig.run(1)
    rig.suspend(1)
    rig.assign([2], READY, **WHOLE)
    assert not has_begun(rig, 2)
    rig.send(evict=[[1, SIGTERM, 1]])
    assert rig.outcome_of(2) == "exited"


@pytest.mark.parametrize("order", [{"recall": [2]}, {"kill": [2]}, {"evict": [[2, SIGTERM, 1]]}, {"suspend": [2]}])
def test_taking_its_attempt_back_closes_it_and_frees_those_behind(rig, order):
    rig.run(1)
    rig.assign([2], READY, **WHOLE)
    rig.assign([3], READY, shape="later")
    rig.send(**order)
    assert rig.outcome_of(3) == "exited"
    assert (rig.returned, rig.closed["whole"]) == ([2], 1)


def test_exclusive_slots_take_turns(rig):
    rig.assign(range(1, 7), "mkdir alone && sleep 0.01 && rmdir alone", slots=2, **WHOLE)
    assert [rig.end_of(attempt)[4] for attempt in range(1, 7)] == [0] * 6
    rig.catch_up()
    assert rig.closed["whole"] == 2


def test_waiting_slots_are_dropped_with_the_link(rig):
    rig.run(1)
    rig.assign([2], READY, **WHOLE)
    rig.catch_up()
    rig.reconnect()
    assert rig.holdings["queued"] == [2]
    rig.release(1)
    rig.end_of(1)
    assert not has_begun(rig, 2) and not rig.closed["whole"]
    rig.send(open={"whole": [1, 0, True]})
    assert rig.outcome_of(2) == "exited"


def test_exclusivity_survives_a_change_of_hands(rig, change_hands):
    rig.run(1, **WHOLE)
    change_hands(1)
    rig.assign([2], READY)
    assert not has_begun(rig, 2)
    rig.release(1)
    assert rig.outcome_of(2) == "exited"


def test_suspending_it_lends_the_node_and_its_next_task_waits_again(rig):
    rig.run(1, **WHOLE)
    rig.assign([2], READY, slots=0, **WHOLE)
    rig.suspend(1)
    rig.run(3)
    rig.send(resume=[1])
    rig.release(1)
    rig.end_of(1)
    assert not has_begun(rig, 2)
    rig.release(3)
    assert rig.outcome_of(2) == "exited"
