"""Adapters for a shared server, which looks under its own account and acts under its users'."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolUnreachable
from anyq.pools.registry import CHANGING_COMMANDS, acting, make_adapter
from anyq.pools.runner import LocalRunner, command_name
from tests import testbed
from tests.pools.harness import CountingRunner
from tests.pools.standins.cluster import OtherAccount
from tests.testbed import Bed, wait_until


def runner_of(pool, user):
    return CountingRunner(
        LocalRunner(pool.bed.env, user) if isinstance(pool.bed, Bed) else OtherAccount(pool.bed, user)
    )


def through(pool, adapter, runner):
    other = object.__new__(type(pool))
    vars(other).update(vars(pool), adapter=adapter, runner=runner)
    return other


@contextlib.contextmanager
def shared(pool):
    """The pool as the server sees it, and as two users do. The server's own account owns no job."""
    pool.folder.chmod(0o777)
    runner = runner_of(pool, "tbuser3" if isinstance(pool.bed, Bed) else pool.runner.user)
    server = through(pool, make_adapter(pool.kind, runner, pool.prefix, everyone=True), runner)
    server.describe()
    runners = [runner_of(pool, name) for name in ("tbuser1", "tbuser2")]
    users = [through(pool, acting(server.adapter, each), each) for each in runners]
    try:
        yield server, *users
    finally:
        for user in users:
            user.cancel([job.id for job in user.survey()])
    assert {command_name(argv) for each in runners for argv in each.commands} <= CHANGING_COMMANDS
    assert not {command_name(argv) for argv in runner.commands} & (CHANGING_COMMANDS - {"scontrol"})


def test_one_query_lists_the_jobs_of_all_users_with_their_owners(pool):
    with shared(pool) as (server, *users):
        owners = {user.submit(user.held_job()): user.runner.user for user in users}
        server.runner.commands.clear()
        assert {job.id: job.user for job in server.survey()} == owners
        assert len(server.runner.commands) == 1
        assert [[job.user for job in user.survey()] for user in users] == [["tbuser1"], ["tbuser2"]]


def test_jobs_run_as_their_users_and_their_endings_are_found(pool):
    with shared(pool) as (server, *users):
        jobs = [user.job(f"id -un >{n}; exit {n}", log="/dev/null") for n, user in enumerate(users)]
        ids = [user.submit(job) for user, job in zip(users, jobs, strict=True)]
        wait_until(lambda: [job.state for job in server.history(ids)] == [NativeState.EXITED] * 2, 40)
        ended = server.history(ids)
        assert {job.id: job.exit_code for job in ended} == {ids[0]: 0, ids[1]: 1}
        if isinstance(pool.bed, Bed):
            assert [pool.written(name) for name in "01"] == ["tbuser1\n", "tbuser2\n"]
            assert {job.id: job.user for job in ended} == {ids[0]: "tbuser1", ids[1]: "tbuser2"}


def test_a_user_changes_only_their_own_jobs(pool):
    with shared(pool) as (server, owner, other):
        job = owner.held_job()
        native_id = owner.submit(job)
        other.cancel([native_id])
        with pytest.raises(JobRefused):
            other.update(native_id, job)
        assert server.find(native_id).state is NativeState.HELD
        if pool.system.edits:
            owner.update(native_id, replace(job, name="renamed"))
            assert "renamed" in pool.shown(native_id)
        owner.cancel([native_id])
        server.wait_for(native_id, NativeState.CANCELLED if pool.system.records_unstarted else NativeState.ENDING)


def test_the_description_is_not_narrowed_by_the_servers_own_rights(pool):
    description = asyncio.run(make_adapter(pool.kind, pool.runner, pool.prefix, everyone=True).describe())
    gained = {each.queue for each in description.classes} - {each.queue for each in pool.classes}
    expected = {"slurm": {"theirs", "chemists"}, "htcondor": set(), "gridengine": {"theirs.q"}}
    assert (gained, description.max_jobs) == (expected.get(pool.kind, {"theirs"}), None)


def test_htcondor_still_refuses_root(htcondor_site):
    with pytest.raises(PoolUnreachable, match="root cannot"):
        asyncio.run(make_adapter("htcondor", LocalRunner(htcondor_site.env), "t-", everyone=True).describe())


def test_an_htcondor_job_with_odd_attributes_spoils_nobodys_listing(htcondor_pool):
    with shared(htcondor_pool) as (server, user, _):
        native_id = user.submit(user.held_job())
        htcondor_pool.bed.run("condor_qedit", native_id, 'NumJobStarts="many"', "HoldReason=7")
        assert [(job.id, job.state) for job in server.survey()] == [(native_id, NativeState.HELD)]


def test_a_slurm_that_hides_jobs_is_not_taken_for_an_empty_one():
    with testbed.started("slurm", "PrivateData=jobs\n") as bed:
        adapter = make_adapter("slurm", LocalRunner(bed.env, "tbuser3"), "t-", everyone=True)
        with pytest.raises(PoolUnreachable, match="AdminLevel=Operator"):
            asyncio.run(adapter.describe())


def test_a_torque_that_hides_tags_is_not_taken_for_an_empty_one(stand_in_pool):
    pool = stand_in_pool("torque")
    with pytest.raises(PoolUnreachable, match="operators"):
        asyncio.run(make_adapter("pbs", OtherAccount(pool.bed, "bo"), "t-", everyone=True).describe())


def test_a_grid_engine_job_with_control_characters_spoils_nobodys_listing(gridengine_pool):
    with shared(gridengine_pool) as (server, _, user):
        native_id = user.submit(user.held_job())
        qsub = ("qsub", "-terse", "-h", "-hold_jid", "a\x01\x1b<&b", "-b", "y", "true")
        odd = gridengine_pool.bed.run(*qsub).stdout.strip()
        try:
            assert [job.id for job in server.survey()] == [native_id]
        finally:
            gridengine_pool.bed.run("qdel", odd)
