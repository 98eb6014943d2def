"""Requeues, suspensions, holds and removals are reported as what they were."""

import asyncio
import time

import pytest

from anyq.core.native import NativeState
from anyq.pools.adapter import PoolUnreachable
from anyq.pools.gridengine.endings import flush_time_s
from anyq.pools.registry import make_adapter
from anyq.pools.runner import Completed
from tests import testbed
from tests.pools.harness import CannedRunner, Pool
from tests.testbed import wait_until

SLEEP = "echo up >started; exec sleep 100"
SLOW_TO_END = "trap 'until [ -e go ]; do sleep 0.1; done; exit' TERM; echo up >started; while :; do sleep 0.1; done"
SUSPENDING = {"slurm": ("scontrol", "suspend"), "htcondor": ("condor_suspend",), "gridengine": ("qmod", "-sj")}
RESUMING = {"slurm": ("scontrol", "resume"), "htcondor": ("condor_continue",), "gridengine": ("qmod", "-usj")}
HTCONDOR_POLICY = """\
PERIODIC_EXPR_INTERVAL = 1
SYSTEM_PERIODIC_HOLD = JobStatus == 2 && Policy =?= "hold"
SYSTEM_PERIODIC_HOLD_REASON = "Job exceeded this site's longest run time"
SYSTEM_PERIODIC_REMOVE = JobStatus == 2 && Policy =?= "long" && time() - EnteredCurrentStatus > 1
SYSTEM_PERIODIC_REMOVE_NAMES = Large Banned
SYSTEM_PERIODIC_REMOVE_Large = JobStatus == 2 && Policy =?= "large"
SYSTEM_PERIODIC_REMOVE_Large_REASON = "Job used too much memory"
SYSTEM_PERIODIC_REMOVE_Banned = Policy =?= "banned"
SYSTEM_PERIODIC_REMOVE_Banned_REASON = "This project has ended"
"""


@pytest.fixture(scope="module")
def strict_pool():
    with testbed.started("htcondor", HTCONDOR_POLICY) as bed, testbed.shared_folder() as folder:
        yield Pool("htcondor", bed, folder)


def start(pool, code=SLEEP, **fields):
    native_id = pool.submit(pool.job(code, **fields))
    pool.written("started")
    pool.wait_for(native_id, NativeState.RUNNING)
    return native_id


@pytest.mark.parametrize("kind", SUSPENDING)
def test_a_suspended_job_is_told_from_a_running_one(kind, request):
    pool = request.getfixturevalue(f"{kind}_pool")
    native_id = start(pool)
    pool.bed.run(*SUSPENDING[kind], native_id, root=kind == "slurm")
    pool.wait_for(native_id, NativeState.SUSPENDED)
    pool.bed.run(*RESUMING[kind], native_id, root=kind == "slurm")
    pool.wait_for(native_id, NativeState.RUNNING)


@pytest.mark.parametrize(("verb", "state"), [("requeue", NativeState.PENDING), ("requeuehold", NativeState.HELD)])
def test_a_slurm_job_that_requeues_itself_is_ending_and_then_waits(slurm_pool, verb, state):
    code = f"trap '' TERM; scontrol {verb} $SLURM_JOB_ID; echo $? >status; until [ -e go ]; do sleep 0.1; done"
    native_id = slurm_pool.submit(slurm_pool.job(code, extra=["--requeue"]))
    assert slurm_pool.written("status") == "0\n"
    assert slurm_pool.find(native_id).state in (NativeState.ENDING, state)  # Slurm does not wait long to kill it.
    (slurm_pool.folder / "go").touch()
    assert slurm_pool.wait_for(native_id, state).restarts == 1
    assert slurm_pool.history([native_id]) == []


def test_slurm_refuses_to_requeue_a_job_that_did_not_ask_for_that(slurm_pool):
    ended = slurm_pool.wait(slurm_pool.submit(slurm_pool.job("scontrol requeue $SLURM_JOB_ID")))
    assert (ended.state, ended.exit_code, ended.restarts) == (NativeState.EXITED, 1, 0)


def test_a_job_that_slurm_holds_after_a_failed_launch_is_in_error():
    with testbed.started("slurm", "Prolog=/bin/false\n") as bed, testbed.shared_folder() as folder:
        pool = Pool("slurm", bed, folder)
        native_id = pool.submit(pool.job(extra=["--requeue"]))
        assert pool.wait_for(native_id, NativeState.ERROR).reason == "launch failed requeued held"


@pytest.mark.parametrize(
    ("policy", "state", "reason"),
    [
        ("hold", NativeState.ERROR, "this site's longest run time"),
        ("long", NativeState.TIMED_OUT, "SYSTEM_PERIODIC_REMOVE"),
        ("large", NativeState.OUT_OF_MEMORY, "too much memory"),
        ("banned", NativeState.ERROR, "This project has ended"),
    ],
)
def test_what_an_htcondor_sites_policy_does_is_neither_a_loss_nor_a_cancellation(strict_pool, policy, state, reason):
    pool = strict_pool
    native_id = pool.submit(pool.job(SLEEP, attributes={"Policy": f'"{policy}"'}))
    live = (NativeState.PENDING, NativeState.RUNNING, NativeState.ENDING)
    stopped = wait_until(lambda: (job := pool.find(native_id)) and job.state not in live and job)
    pool.cancel([native_id])
    (recorded,) = wait_until(lambda: pool.history([native_id]))
    assert (stopped.state, recorded.state) == (state, state)
    assert reason in stopped.reason
    assert reason in recorded.reason


def test_a_persons_hold_in_htcondor_shows_once_the_processes_are_gone(htcondor_pool):
    pool = htcondor_pool
    native_id = start(pool, SLOW_TO_END)
    pool.by_hand("condor_hold", native_id)
    assert pool.find(native_id).state is NativeState.ENDING
    (pool.folder / "go").touch()
    assert "condor_hold" in pool.wait_for(native_id, NativeState.HELD).reason
    assert pool.by_hand("condor_q", native_id, "-af", "PeriodicRemove").strip() == "false"


def test_a_grid_engine_job_outlasts_a_suspension_longer_than_its_time(gridengine_pool):
    pool = gridengine_pool
    native_id = start(pool, "echo up >started; until [ -e go ]; do sleep 0.1; done", request={"time_s": 3})
    pool.by_hand("qmod", "-sj", native_id)
    # A later job with the same limit shows when that time has passed.
    assert pool.wait(pool.submit(pool.job("exec sleep 100", extra=["-l h_rt=4"]))).state is NativeState.TIMED_OUT
    pool.by_hand("qmod", "-usj", native_id)
    (pool.folder / "go").touch()
    assert pool.wait(native_id).exit_code == 0


def test_a_job_that_grid_engine_ends_for_time_after_a_suspension_is_lost(gridengine_pool):
    pool = gridengine_pool
    native_id = start(pool, extra=["-l h_rt=10"])
    pool.by_hand("qmod", "-sj", native_id)
    assert pool.wait(native_id).state is NativeState.LOST


@pytest.mark.parametrize(("time_s", "asked"), [(60, "00:11:00"), (3300, "01:00:00"), (7200, "02:00:00")])
def test_the_margin_for_suspensions_stops_at_a_whole_hour(gridengine_pool, time_s, asked):
    assert f"h_rt={asked}\n" in gridengine_pool.adapter.script(gridengine_pool.job(request={"time_s": time_s}))


def test_a_job_in_a_subordinate_queue_asks_for_the_queues_longest_time(gridengine_pool):
    pool = gridengine_pool
    pool.bed.run("qconf", "-rattr", "queue", "subordinate_list", "gpu.q=8", "all.q", root=True)
    try:
        pool.describe()
    finally:
        pool.bed.run("qconf", "-rattr", "queue", "subordinate_list", "NONE", "all.q", root=True)
    job = pool.job(request={"time_s": 60}, nodes=pool.nodes(lambda kind: kind.queue == "gpu.q"))
    assert "h_rt=01:00:00\n" in pool.adapter.script(job)


def test_a_grid_engine_job_without_a_record_is_gone_only_on_the_masters_word(monkeypatch):
    answers = {
        "qacct": Completed(1, "", "error: job id 7 not found\n"),
        "qstat": Completed(1, "", "Following jobs do not exist: \n7\n"),
    }
    adapter = make_adapter("gridengine", CannedRunner(answers), "t-")
    assert [job.state for job in asyncio.run(adapter.history(["7"]))] == [NativeState.ENDING]
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 60)
    assert [job.state for job in asyncio.run(adapter.history(["7"]))] == [NativeState.GONE]
    answers["qstat"] = "job_number:     7\n"
    assert asyncio.run(adapter.history(["7"])) == []
    answers["qstat"] = ""
    with pytest.raises(PoolUnreachable):
        asyncio.run(adapter.history(["7"]))


def test_grid_engines_flush_time_is_the_sites():
    assert flush_time_s("accounting=true flush_time=00:01:00 sharelog=00:00:00") == 60
    assert flush_time_s("flush_time=00:01:00 accounting_flush_time=00:00:00") == 0


@pytest.mark.parametrize(
    ("settings", "complaint", "is_gone"),
    [
        (["pbs_version = 23.06.06"], "qstat: Unknown Job Id 206.head\n", True),
        (["pbs_version = 23.06.06"], "", False),
        (["pbs_version = 23.06.06", "job_history_enable = True"], "qstat: Unknown Job Id 206.head\n", False),
        (["pbs_version = 6.1.3"], "qstat: Unknown Job Id Error 206.head\n", True),
        (["pbs_version = 6.1.3", "keep_completed = 300"], "qstat: Unknown Job Id Error 206.head\n", False),
    ],
)
def test_a_pbs_job_is_gone_if_the_server_does_not_know_it_and_keeps_no_history(settings, complaint, is_gone):
    """OpenPBS's answers are those of a real 23.06.06."""
    answers = {
        "-B": "\n    ".join(["Server: head", *settings]),
        "qstat": Completed(153 if complaint else 0, "", complaint),
    }
    if "job_history_enable = True" not in settings:
        answers = {"-x": Completed(0, "", "qstat: PBS is not configured to maintain job history 206.head\n"), **answers}
    jobs = asyncio.run(make_adapter("pbs", CannedRunner(answers), "t-").history(["206.head"]))
    assert [(job.id, job.state) for job in jobs] == ([("206.head", NativeState.GONE)] if is_gone else [])
