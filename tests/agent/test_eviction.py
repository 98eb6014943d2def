from signal import SIGKILL, SIGTERM, SIGTSTP, SIGUSR1

import pytest

from tests.agent.rig import READY, UNTIL_RELEASED, WAITS

LONG_S = 600
CHECKPOINTS = f"trap 'touch saved; exit 0' USR1; {WAITS}"
STUBBORN = f"trap 'echo >> notices' USR1; {WAITS}"


def test_a_task_that_checkpoints_is_evicted_and_its_slot_closes(rig, change_hands):
    rig.run(1, CHECKPOINTS)
    change_hands(1)
    rig.assign([2], READY, slots=0)
    rig.send(evict=[[1, SIGUSR1, LONG_S]])
    end = rig.end_of(1)
    assert (end[1], end[6]) == ("evicted", "it was preempted")
    assert rig.has("saved")
    assert rig.reports[-1]["closed"] == {"small": 1}
    assert 2 not in rig.started


def test_the_grace_is_for_every_process_and_outlasts_the_first(rig):
    helper = f'trap "touch heard; {UNTIL_RELEASED}; touch saved; exit" USR1; {WAITS}'
    rig.run(1, f"setsid sh -c '{helper}' & wait")
    rig.send(evict=[[1, SIGUSR1, LONG_S]])
    rig.until(lambda: rig.has("heard"))
    rig.release(1)
    assert rig.outcome_of(1) == "evicted"
    assert rig.has("saved")


def test_what_outlasts_the_grace_is_killed_and_repeating_changes_nothing(rig, change_hands):
    rig.run(1, STUBBORN)
    rig.send(evict=[[1, SIGUSR1, 1]])
    rig.until(lambda: rig.has("notices"))
    change_hands(1)
    rig.send(evict=[[1, SIGUSR1, LONG_S]])
    assert rig.outcome_of(1) == "evicted"
    assert (rig.folder / "notices").read_text() == "\n"
    assert not rig.processes(1)


def test_no_grace_at_all(rig):
    rig.run(1, STUBBORN)
    rig.send(evict=[[1, SIGUSR1, 0]])
    assert (rig.outcome_of(1), rig.end_of(1)[5]) == ("evicted", SIGKILL)


def test_a_kill_during_the_grace_cancels(rig):
    rig.run(1, STUBBORN)
    rig.send(evict=[[1, SIGUSR1, LONG_S]])
    rig.until(lambda: rig.has("notices"))
    rig.send(kill=[1])
    assert rig.outcome_of(1) == "cancelled"


def test_the_time_limit_holds_during_the_grace(rig):
    rig.run(1, STUBBORN, time_s=1)
    rig.send(evict=[[1, SIGUSR1, LONG_S]])
    assert rig.outcome_of(1) == "timed out"


def test_a_task_that_has_exited_keeps_its_result(rig):
    rig.run(1, f"(while kill -0 $$; do sleep 0.01; done; {WAITS}) & exit 3")
    rig.send(evict=[[1, SIGTERM, LONG_S]])
    rig.release(1)
    assert (rig.outcome_of(1), rig.end_of(1)[4]) == ("exited", 3)


def test_an_attempt_that_has_not_started_is_returned(rig):
    rig.assign([1], READY, slots=0)
    rig.send(evict=[[1, SIGTERM, 1], [99, SIGTERM, 1]])
    rig.catch_up()
    assert (rig.returned, rig.ends) == ([1], {})


def test_tasks_in_a_stint(rig):
    """A slot runs its first task alone, so it is the second that opens a stint."""
    rig.assign(range(1, 40), f"[ $ANYQ_TASK_ID = 1 ] || {{ {WAITS}; }}")
    rig.until_ready(2)
    rig.send(evict=[[2, SIGTERM, LONG_S], [3, SIGTERM, LONG_S]])
    assert (rig.outcome_of(1), rig.outcome_of(2)) == ("exited", "evicted")
    assert (rig.returned, rig.closed) == ([3], {"small": 1})
    rig.send(recall=list(range(1, 40)))
    rig.catch_up()
    assert rig.returned == list(range(3, 40))


@pytest.mark.parametrize("notice", [SIGUSR1, SIGTSTP])
def test_a_suspended_task_is_woken_for_its_notice(rig, notice):
    rig.run(1, f"trap 'touch saved; kill -9 $!; exit' USR1 TSTP; sleep {LONG_S} & {READY}; wait")
    rig.suspend(1)
    rig.send(evict=[[1, notice, LONG_S]])
    assert rig.outcome_of(1) == "evicted"
    assert rig.has("saved")


def test_staged_outputs_stay_away(rig):
    script = f"touch result; pwd > {rig.folder}/scratch; cd {rig.folder}; {CHECKPOINTS}"
    rig.run(1, script, command={"staging": {"outputs": ["result"]}})
    rig.send(evict=[[1, SIGUSR1, LONG_S]])
    assert rig.outcome_of(1) == "evicted"
    assert not rig.has("result")
    assert not rig.has((rig.folder / "scratch").read_text().strip())
