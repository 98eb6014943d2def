"""What sites, and tasks themselves, do to the native jobs that anyq has forwarded."""

from collections import Counter
from pathlib import Path

import pytest

from tests import disks, testbed
from tests.system.conftest import native_queue
from tests.system.user import GATED, batch_pool, count_submissions, pilot_pool
from tests.testbed import wait_until

SITE_HOLD = """\
SYSTEM_PERIODIC_HOLD = JobStatus == 2 && time() - EnteredCurrentStatus > 3
SYSTEM_PERIODIC_HOLD_REASON = "not on this site"
PERIODIC_EXPR_INTERVAL = 1
"""
CHECKPOINTING = (
    'echo "$SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0}" >> starts\n'
    "[ -e saved.$SLURM_JOB_ID ] && exit\n"
    "touch saved.$SLURM_JOB_ID\n"
)


def native_id_of(anyq, job):
    view = anyq.until(job, lambda view: view["attempts"] and view["attempts"][-1]["native_id"])
    return view["attempts"][-1]["native_id"]


def hasten(slurm, native_id):
    """A requeued job would wait two minutes. In the very second of its requeue, its node would refuse it."""
    slurm.run("scontrol", "update", f"JobId={native_id}", "StartTime=now+3", root=True)


def endings(view):
    return [attempt["state"] for attempt in view["attempts"]]


def count_calls(anyq, command):
    anyq.shim(command, f'echo >> "$work/{command}"; [ -e "$work/hidden" ] && exit 0; exec $real "$@"')


def after_surveys(anyq, count=3):
    wanted = len(anyq.lines("squeue")) + count
    wait_until(lambda: len(anyq.lines("squeue")) >= wanted)


def test_a_job_whose_comment_was_changed_is_still_ours(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    count_calls(anyq, "squeue")
    job = anyq.sh(GATED)
    anyq.until_running(job)
    slurm.run("scontrol", "update", f"JobId={native_id_of(anyq, job)}", "Comment=for the annual report")
    after_surveys(anyq)
    assert "is running in pool slurm (native id" in anyq("why", job).stdout
    anyq("cancel", job)
    assert endings(anyq.finish(job, status=1)) == ["cancelled"]
    wait_until(lambda: not native_queue(slurm))


def test_jobs_that_the_pool_does_not_list_go_on_and_can_be_cancelled(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    count_submissions(anyq)
    for command in ("squeue", "sacct"):
        count_calls(anyq, command)
    kept, cancelled = anyq.sh(GATED), anyq.sh(GATED)
    wait_until(lambda: len(anyq.lines("starts")) == 2)
    anyq.write("hidden", "")
    anyq.until_why(kept, "which does not list it just now")
    anyq("cancel", cancelled)
    assert endings(anyq.finish(cancelled, status=1)) == ["cancelled"]
    anyq.write("go", "")
    assert endings(anyq.finish(kept)) == ["exited"]
    assert (len(anyq.lines("submissions")), len(anyq.lines("ends"))) == (2, 1)


@pytest.mark.parametrize("form", ["script", "command", "helper", "waiting"])
def test_a_task_that_requeues_itself_goes_on_in_the_same_native_job(make_user, slurm, form):
    anyq = make_user(batch_pool("slurm"), slurm)
    code = CHECKPOINTING + "/usr/bin/scontrol requeue $SLURM_JOB_ID; exit 0\n"
    code = code.replace("exit 0", "sleep 100") if form == "waiting" else code
    script = anyq.write("job", f"#!/bin/sh\n{code}")
    job = anyq.submit(script) if form in ("script", "waiting") else anyq.sh(code if form == "command" else "./job")
    anyq.until(job, lambda view: endings(view) == ["requeued", "assigned"])
    native_id = native_id_of(anyq, job)
    wait_until(lambda: list((anyq.home / "state/pools").rglob("requeued/*")))
    hasten(slurm, native_id)
    assert endings(anyq.finish(job)) == ["requeued", "exited"]
    assert anyq.lines("starts") == [f"{native_id} 0", f"{native_id} 1"]
    wait_until(lambda: not [path for path in (anyq.home / "state/pools").rglob("*") if not path.is_dir()])


def test_a_requeued_job_keeps_its_native_id_when_it_is_edited(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    count_calls(anyq, "squeue")
    job = anyq.sh(CHECKPOINTING + "scontrol requeue $SLURM_JOB_ID; exit 0")
    wait_until(lambda: list((anyq.home / "state/pools").rglob("requeued/*")))
    after_surveys(anyq, 1)
    native_id = native_id_of(anyq, job)
    anyq("edit", job, "--time", "10m")
    wait_until(lambda: slurm.run("squeue", "-h", "-o", "%l").stdout.split() == ["10:00"] or anyq.lines("starts")[1:])
    hasten(slurm, native_id)
    anyq.finish(job)
    assert anyq.lines("starts") == [f"{native_id} 0", f"{native_id} 1"]


@pytest.mark.parametrize("form", ["command", "helper"])
def test_a_task_that_requeues_itself_is_kept_out_of_pilots(make_user, slurm, form):
    anyq = make_user(pilot_pool("slurm"), slurm)
    code = CHECKPOINTING + "scontrol requeue $SLURM_JOB_ID; exit 0\n"
    anyq.write("job", f"#!/bin/sh\n{code}")
    job = anyq.sh(code) if form == "command" else anyq.submit("--", "./job")
    assert endings(anyq.until(job, lambda view: {"requeued", "exited"} & set(endings(view))))[0] == "requeued"


def test_a_requeue_is_seen_although_the_server_was_away_until_the_job_had_started_again(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    job = anyq.sh(f"[ -e go ] && exit; {GATED}; scontrol requeue $SLURM_JOB_ID; exit 0")
    anyq.until_running(job)
    native_id = native_id_of(anyq, job)
    anyq("server", "stop")
    anyq.write("go", "")
    wait_until(lambda: slurm.run("squeue", "-h", "-o", "%T").stdout.split() == ["PENDING"])
    hasten(slurm, native_id)
    wait_until(lambda: not native_queue(slurm))
    assert endings(anyq.finish(job)) == ["requeued", "exited"]


def test_a_task_that_only_asks_slurm_something_is_done(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    assert endings(anyq.finish(anyq.sh("scontrol show job $SLURM_JOB_ID"))) == ["exited"]


def test_edits_and_cancellations_make_no_status_query(make_user, slurm):
    anyq = make_user(batch_pool("slurm", poll_interval="1h"), slurm)
    count_calls(anyq, "squeue")
    anyq.write("job", "#!/bin/sh\n#SBATCH --exclusive -p short -t 30\nsleep 1000\n")
    jobs = [anyq.submit("job") for _ in range(3)]
    wait_until(lambda: sorted(slurm.run("squeue", "-h", "-o", "%t").stdout.split()) == ["PD", "R", "R"])
    native_id_of(anyq, jobs[2])
    anyq("edit", jobs[2], "--time", "10m")
    wait_until(lambda: slurm.run("squeue", "-h", "-t", "PD", "-o", "%l").stdout.split() == ["10:00"])
    anyq("cancel", *reversed(jobs))
    wait_until(lambda: not native_queue(slurm))
    assert len(anyq.lines("squeue")) == 1


def test_a_job_that_the_sites_policy_holds_starts_once_and_is_held_with_the_reason(make_user):
    with testbed.started("htcondor", SITE_HOLD) as htcondor:
        anyq = make_user(batch_pool("htcondor"), htcondor)
        view = anyq.until_state(anyq.sh(GATED), "held")
        assert endings(view) == ["held"] and "not on this site" in view["note"]
        wait_until(lambda: not native_queue(htcondor))
        assert len(anyq.lines("starts")) == 1
        in_pilots = make_user(pilot_pool("htcondor"), htcondor)
        in_pilots.until_why(in_pilots.sh(GATED), "not on this site")


def test_a_job_that_the_site_removes_for_time_has_timed_out_and_is_retried(make_user):
    policy = (
        "SYSTEM_PERIODIC_REMOVE = JobStatus == 2 && time() - EnteredCurrentStatus > 3\nPERIODIC_EXPR_INTERVAL = 1\n"
    )
    with testbed.started("htcondor", policy) as htcondor:
        anyq = make_user(batch_pool("htcondor"), htcondor)
        view = anyq.finish(anyq.sh(GATED, "--retries", 1), status=1)
        assert (view["state"], endings(view)) == ("failed", ["timed out"] * 2)


def test_a_job_in_grid_engines_error_state_is_held_with_the_reason(make_user, gridengine):
    anyq = make_user(batch_pool("gridengine"), gridengine)
    anyq.shim("qsub", 'exec $real -o /no/such/folder/log "$@"')
    view = anyq.until_state(anyq.sh("true"), "held")
    assert "/no/such/folder" in view["note"]
    wait_until(lambda: not native_queue(gridengine))


def test_a_task_that_fills_the_state_disk_and_exits_with_0_is_done(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    state = anyq.mkdir(anyq.home / "state")
    with disks.small_disk(at=anyq.mkdir(state / "pools")) as disk:
        Path(disk.path).chmod(0o777)
        job = anyq.sh(GATED, "--retries", 1)
        anyq.until_running(job)
        disk.fill()
        anyq.write("go", "")
        assert [attempt["exit_code"] for attempt in anyq.finish(job)["attempts"]] == [0]
        assert len(anyq.lines("starts")) == 1
        anyq("server", "stop")


def test_pilots_that_have_not_started_leave_the_queue_when_the_server_stops(make_user, slurm):
    anyq = make_user(pilot_pool("slurm"), slurm)
    anyq.shim("sbatch", 'exec $real --hold "$@"')
    job = anyq.sh("true")
    wait_until(lambda: native_queue(slurm))
    anyq("server", "stop")
    assert not native_queue(slurm)
    (anyq.bin / "sbatch").unlink()
    anyq.finish(job)


def test_a_running_pilot_ends_when_the_server_stops_unless_it_has_a_task(make_user, slurm):
    anyq = make_user(pilot_pool("slurm", pilot_idle="1h"), slurm)
    job = anyq.sh(GATED)
    anyq.until_running(job)
    anyq("server", "stop")
    anyq.write("go", "")
    assert endings(anyq.finish(job)) == ["exited"]
    assert native_queue(slurm)
    anyq("server", "stop")
    wait_until(lambda: not native_queue(slurm))
    anyq.finish(anyq.sh("true"))
    assert "came to nothing" not in anyq("pools").stdout


def test_a_pool_is_asked_for_time_to_copy_a_jobs_files(make_user, slurm):
    anyq = make_user(batch_pool("slurm"), slurm)
    anyq.write("data", "")
    for stated, asked in (("1m", "00:11:00"), ("55m", "01:00:00"), ("2h", "02:00:00")):
        (pool,) = anyq.json("plan", "--time", stated, "--input", "data", "--", "true")["pools"]
        assert f"--time={asked}" in pool["native_script"]


def test_once_the_site_holds_a_pilot_its_tasks_are_forwarded_and_held_with_the_reason(make_user):
    with testbed.started("htcondor", SITE_HOLD) as htcondor:
        anyq = make_user(batch_pool("htcondor", mode="auto"), htcondor)
        job = anyq.sh(GATED, "--array", "1-16")
        view = anyq.until(job, lambda view: view["counts"].get("held"))
        assert "not on this site" in view["note"]
        losses = Counter(attempt["task"] for attempt in view["attempts"] if attempt["in_pilot"])
        assert max(losses.values(), default=0) <= 2  # Two pilots are asked for at once.
