"""A native job is known by its id and owner, whatever has become of its tag."""

import asyncio

import pytest
from msgspec.structs import replace

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused
from anyq.pools.registry import make_adapter
from anyq.pools.runner import LocalRunner, command_name
from tests.pools.harness import CountingRunner
from tests.testbed import wait_until

LISTINGS = {"squeue", "condor_q", "qstat", "qselect", "bjobs"}
STRANGERS = {
    "slurm": ("sbatch", "--parsable", "--hold", "--chdir=/usr", "--wrap=true"),
    "gridengine": ("qsub", "-terse", "-h", "-wd", "/usr", "-b", "y", "true"),
}


def retag(pool, native_id):
    pool.by_hand(*pool.system.retag.format(native_id).split())


def test_a_running_job_whose_tag_is_changed_is_still_listed_cancelled_and_recorded(pool):
    job = pool.job("echo up >started; exec sleep 100", account="phys")
    native_id = pool.submit(job)
    pool.written("started")
    pool.wait_for(native_id, NativeState.RUNNING)
    retag(pool, native_id)
    try:
        assert pool.survey() == []
        (listed,) = pool.survey([native_id, pool.system.unknown_id])
        assert (listed.id, listed.state, listed.user) == (native_id, NativeState.RUNNING, pool.runner.user)
        assert listed.folder == (job.folder if pool.kind in ("slurm", "htcondor") else "")
        assert len(pool.direct_jobs(["phys"])) == 1
        assert pool.direct_jobs(["phys"], [native_id]) == []
    finally:
        pool.cancel([native_id])
    assert pool.wait(native_id).state is NativeState.CANCELLED
    wait_until(lambda: [ended.id for ended in pool.history([native_id])] == [native_id])


def test_editing_and_cancelling_make_no_listing(pool):
    job = pool.held_job()
    native_id = pool.submit(job)
    retag(pool, native_id)
    runner = CountingRunner(pool.runner)
    adapter = make_adapter(pool.kind, runner, pool.prefix)
    asyncio.run(adapter.describe())
    runner.commands.clear()
    if pool.system.edits:
        asyncio.run(adapter.update(native_id, replace(job, name="renamed")))
        assert "renamed" in pool.shown(native_id)
    asyncio.run(adapter.cancel([native_id]))
    asyncio.run(adapter.cancel([native_id, pool.system.unknown_id]))
    assert not LISTINGS.intersection(map(command_name, runner.commands))
    wait_until(lambda: all(listed.state is NativeState.CANCELLED for listed in pool.survey([native_id])))


@pytest.mark.parametrize("kind", STRANGERS)
def test_another_job_under_a_known_id_shows_its_own_folder(kind, request):
    pool = request.getfixturevalue(f"{kind}_pool")
    native_id = pool.by_hand(*STRANGERS[kind]).strip()
    try:
        assert [job.folder for job in pool.survey([native_id])] == ["/usr"]
    finally:
        pool.cancel([native_id])


@pytest.mark.parametrize(("name", "folder"), [("openpbs", "/data"), ("lsf", "$HOME")])
def test_another_job_shows_a_folder_in_pbs_and_lsf_too(stand_in_pool, name, folder):
    pool = stand_in_pool(name)
    native_id = pool.submit(pool.held_job())
    pool.bed.jobs[native_id].options["-o"] = ["/data/out"]
    assert [job.folder for job in pool.survey([native_id])] == [folder]


def test_the_same_number_in_another_schedd_is_neither_reported_nor_touched(htcondor_pool):
    """To the adapter, a job that it did not submit is what a new schedd has under an old id."""
    pool = htcondor_pool
    submitted = pool.bed.run("condor_submit", "-terse", "-", input="executable = /bin/true\nhold = true\nqueue\n")
    native_id = submitted.stdout.split()[0]
    try:
        assert pool.survey([native_id]) == []
        pool.cancel([native_id])
        with pytest.raises(JobRefused):
            pool.update(native_id, pool.held_job())
        assert "JobStatus = 5\n" in pool.shown(native_id)
    finally:
        pool.by_hand("condor_rm", native_id)
    wait_until(lambda: pool.by_hand("condor_history", native_id, "-af", "JobStatus").strip() == "3")
    assert pool.history([native_id]) == []


def test_root_does_not_cancel_another_users_slurm_job(slurm_pool):
    native_id = slurm_pool.submit(slurm_pool.held_job())
    asyncio.run(make_adapter("slurm", LocalRunner(slurm_pool.bed.env), slurm_pool.prefix).cancel([native_id]))
    assert slurm_pool.find(native_id).state is NativeState.HELD
