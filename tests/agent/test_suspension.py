import os

import psutil

from tests.agent.rig import PYTHON, READY, UNTIL_RELEASED, WAITS, state


def test_suspend_and_resume(rig, change_hands):
    rig.run(1, f"setsid sh -c '{UNTIL_RELEASED}' & {WAITS}; wait")
    change_hands(1)
    rig.assign([2], "true", slots=0)
    for _ in range(2):
        rig.suspend(1)
        assert rig.is_stopped(1)
    rig.release(1)
    rig.send(resume=[1])
    rig.send(resume=[1])
    assert rig.outcome_of(2) == "exited"
    assert rig.outcome_of(1) in ("exited", "broken")  # Older kernels keep an orphan's status from us.


def test_a_task_that_forks_cannot_slip_out(rig):
    hop = rig.folder / "hop"
    hop.write_text("[ $1 = 0 ] || setsid sh hop $(($1 - 1)) &")
    try:
        rig.run(1, f"sh hop 20000; sh hop 20000; {WAITS}")
        for _ in range(5):
            rig.suspend(1)
            assert rig.is_stopped(1)
            rig.send(resume=[1])
            rig.until(lambda: not rig.is_stopped(1))
    finally:
        hop.unlink()  # The chains would outrun the rig's cleaning up.


def test_an_uninterruptible_sleeper_does_not_hold_it_up(rig):
    """posix_spawn keeps its caller asleep while the child waits to open the pipe."""
    os.mkfifo(rig.folder / "pipe")
    spawn = 'os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", 0, 0)])'
    rig.assign([1], f"exec {PYTHON} -S -c 'import os; {spawn}'")
    rig.until(lambda: len(found := rig.processes(1)) == 2 and psutil.STATUS_DISK_SLEEP in map(state, found))
    rig.suspend(1)
    assert rig.is_stopped(1)


def test_quick_succession_leaves_the_last_order_in_force(rig):
    rig.run(1)
    for _ in range(20):
        rig.send(suspend=[1])
        rig.send(resume=[1])
    rig.catch_up()
    rig.suspend(1)
    assert rig.is_stopped(1)
    rig.send(resume=[1])
    rig.send(suspend=[1], resume=[1])
    rig.release(1)
    assert rig.outcome_of(1) == "exited"


def test_the_time_limit_and_its_notice_stand_still(rig):
    rig.run(1, f"trap 'touch notice' USR1; {WAITS}", time_s=2, notice={"signal": 10, "before_s": 0.2})
    rig.suspend(1)
    rig.run(2, time_s=2)
    assert rig.outcome_of(2) == "timed out"
    rig.release(1)
    rig.send(resume=[1])
    assert rig.outcome_of(1) == "exited"
    assert not rig.has("notice")


def test_the_time_limit_runs_again_afterwards(rig):
    rig.run(1, time_s=1)
    rig.suspend(1)
    rig.send(resume=[1])
    assert rig.outcome_of(1) == "timed out"


def test_holdings_say_what_is_stopped(rig):
    rig.run(1)
    rig.run(2)
    rig.suspend(1)
    for renew in (rig.reconnect, rig.restart_agent):
        renew()
        assert rig.holdings["suspended"] == [1]
        assert sorted(attempt for attempt, _ in rig.holdings["running"]) == [1, 2]
    rig.send(resume=[1])
    rig.until(lambda: not rig.is_stopped(1))
    rig.restart_agent()
    assert rig.holdings["suspended"] == []


def test_an_attempt_that_has_not_started_is_returned(rig):
    rig.assign([1, 2], READY, slots=0)
    rig.send(suspend=[1, 99], resume=[2, 98])
    rig.catch_up()
    assert (rig.returned, rig.suspended) == ([1], [])


def test_a_task_in_a_stint(rig):
    rig.assign(range(1, 40), f"[ $ANYQ_TASK_ID = 1 ] || {{ {WAITS}; }}")
    rig.until_ready(2)
    rig.suspend(2)
    assert rig.is_stopped(2)


def test_ending_while_suspended_closes_the_slot(rig, change_hands):
    rig.run(1)
    change_hands(1)
    rig.assign([2], READY, slots=0)
    rig.suspend(1)
    rig.send(kill=[1])
    assert rig.outcome_of(1) == "cancelled"
    assert rig.reports[-1]["closed"] == {"small": 1}
    assert 2 not in rig.started


def test_a_suspended_task_can_be_abandoned(rig):
    rig.run(1)
    rig.suspend(1)
    rig.send(grace_s=0, gpus=[])
    assert rig.outcome_of(1) == "lost"
    assert not rig.processes(1)


def test_its_gpus_stay_taken_but_other_slots_start(rig):
    rig.run(1, shape="gpu", gpus=1)
    rig.suspend(1)
    rig.assign([2], READY, shape="gpu", gpus=1)
    rig.assign([3], READY)
    assert rig.outcome_of(3) == "exited"
    assert (rig.closed["gpu"], 2 in rig.started) == (1, False)


def test_a_suspended_task_that_dies_with_its_spawner_is_lost(rig):
    rig.run(1)
    rig.suspend(1)
    rig.kill_spawner_of(1)
    assert rig.outcome_of(1) == "lost"


def test_one_that_survives_its_spawner_is_stopped_again(rig):
    rig.run(1, f"trap '' HUP; {WAITS}")
    rig.suspend(1)
    rig.kill_spawner_of(1)
    rig.until(lambda: rig.suspended == [1, 1] and rig.is_stopped(1))
    rig.restart_agent()
    assert rig.holdings["suspended"] == [1]
    assert len(rig.holdings["running"]) == 1
