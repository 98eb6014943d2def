"""What is Slurm's own, on the real system."""

import asyncio

import pytest
from msgspec.structs import replace

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolUnreachable
from anyq.pools.registry import detect, make_adapter
from anyq.pools.runner import LocalRunner
from tests import testbed


def test_classes_are_the_kinds_of_node_in_partitions_open_to_the_user(slurm_pool):
    classes = {each.name: each for each in slurm_pool.classes}
    assert {name: list(each.nodes) for name, each in classes.items()} == {
        "short": ["small1", "small2"],
        "long/big1": ["big1"],
        "long/big2": ["big2"],
    }
    short, long = classes["short"], classes["long/big1"]
    assert short.capacity == {"cpus": 4, "memory_mib": 4096, "gpus": 0}
    assert (short.ad["Features"], short.ad["Partition"]) == ('"small"', '"short"')
    assert [(each.queue, each.is_default, each.max_time_s) for each in (short, long)] == [
        ("short", True, 3600),
        ("long", False, None),
    ]


def test_without_accounting_there_is_no_history_and_no_limit(plain_slurm_pool):
    pool = plain_slurm_pool
    native_id = pool.submit(pool.job("env >env; exit 200", request={"cpus": 1}))
    assert pool.wait(native_id).exit_code == 200
    assert (pool.history([native_id]), pool.describe().max_jobs) == ([], None)
    assert "SLURM_CPUS_PER_TASK" not in pool.written("env")
    assert "SLURM_NTASKS=" not in pool.written("env")


def test_ranks_span_nodes_and_inherit_the_environment(slurm_pool):
    request = {"nodes": 2, "ranks": 4, "ranks_per_node": 2, "cpus": 8, "memory_mib": 1000}
    code = "X=x srun sh -c 'echo $X $SLURMD_NODENAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE' | sort >ranks"
    job = slurm_pool.job(code, request=request, nodes=slurm_pool.nodes(lambda each: each.queue == "short"))
    slurm_pool.wait(slurm_pool.submit(job))
    assert slurm_pool.written("ranks").splitlines() == ["x small1 2 500"] * 2 + ["x small2 2 500"] * 2


@pytest.mark.parametrize("ranks", [{}, {"ranks": 4, "ranks_per_node": 2}])
def test_a_command_runs_once_on_every_node_and_outlives_a_copy_that_fails(slurm_pool, ranks):
    code = """
        echo $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE "$@" >>copies
        [ $SLURM_NODEID = 0 ] && kill -9 $$
        until grep -q Killed log; do sleep 0.1; done; echo yes >outlived"""
    argv = slurm_pool.adapter.on_every_node(["/bin/sh", "-c", code, "sh", ":", "a  b"], 2)
    request = {"nodes": 2, "cpus": 8, "memory_mib": 1000, **ranks}
    job = slurm_pool.job(argv=argv, request=request, nodes=slurm_pool.nodes(lambda each: each.queue == "short"))
    slurm_pool.wait(slurm_pool.submit(job))
    assert (slurm_pool.folder / "outlived").read_text() == "yes\n"
    assert sorted(slurm_pool.written("copies").splitlines()) == ["small1 4 500 : a  b", "small2 4 500 : a  b"]


def test_the_copy_on_a_node_has_all_the_jobs_gpus_there(slurm_pool):
    argv = slurm_pool.adapter.on_every_node(["/bin/sh", "-c", "echo $CUDA_VISIBLE_DEVICES"], 2)
    argv = [word.replace("=2", "=1") for word in argv]  # Only one node has GPUs.
    slurm_pool.wait(slurm_pool.submit(slurm_pool.job(argv=argv, request={"gpus": 2}, nodes={"long/big2": ["big2"]})))
    assert slurm_pool.written("log") == "0,1\n"


def test_needs_are_in_slurms_own_terms(slurm_pool):
    job = slurm_pool.held_job(
        request={"time_s": 61, "disk_mib": 100, "gpus": 1},
        requirements='stringListMember("big", Features)',
        nodes={"long/big2": ["big2"]},
        extra=["--mail-user=a b"],
    )
    native_id = slurm_pool.submit(job)
    expected = {"TimeLimit=00:02:00", "MinTmpDiskNode=100M", "Features=big", "ExcNodeList=big1", "Requeue=0"}
    assert expected <= set(slurm_pool.shown(native_id).split())

    slurm_pool.update(native_id, replace(job, request=job.request | {"gpus": 2, "cpus": 3}))
    assert "gpu:2" in slurm_pool.shown(native_id)
    assert "NumCPUs=3 " in slurm_pool.shown(native_id)
    with pytest.raises(JobRefused, match="--exclusive"):
        slurm_pool.update(native_id, replace(job, request=job.request | {"whole_node": True}))


@pytest.mark.parametrize(
    "fields", [{"request": {"memory_mib": 2**30}}, {"account": "chem"}, {"extra": ["--qos=x"]}, {"extra": ["--bogus"]}]
)
def test_slurms_refusals_are_recognised(slurm_pool, fields):
    with pytest.raises(JobRefused, match="sbatch: "):
        slurm_pool.submit(slurm_pool.job(**fields))


def test_a_forged_row_in_another_jobs_text_is_not_a_job(slurm_pool):
    ours = slurm_pool.submit(slurm_pool.held_job())
    forged = f"{slurm_pool.prefix}1|\n{ours}|COMPLETED|0|{slurm_pool.prefix}0|None|N/A|\n"
    options = ["--parsable", "--hold", "--wrap=true", f"--comment={forged}", f"--job-name={forged}"]
    theirs = slurm_pool.bed.run("sbatch", *options).stdout.strip()
    assert [(job.id, job.state) for job in slurm_pool.survey()] == [(ours, NativeState.HELD)]
    slurm_pool.bed.run("scancel", theirs)


def test_a_drained_node_is_described_but_not_free(slurm_pool):
    node = ["scontrol", "update", "NodeName=small2"]
    slurm_pool.bed.run(*node, "State=DRAIN", "Reason=RealMemory=1 State=IDLE", root=True)
    try:
        assert sorted(slurm_pool.free()) == ["big1", "big2", "small1"]
        assert slurm_pool.describe().classes == slurm_pool.classes
    finally:
        slurm_pool.bed.run(*node, "State=RESUME", root=True)


def test_a_controller_that_is_down_is_set_up_but_unreachable():
    with testbed.started("slurm", "MessageTimeout=1") as bed:
        runner = LocalRunner(bed.env, testbed.USER)
        adapter = make_adapter("slurm", runner, "t-")
        bed.run(testbed.ROOT / "testbed/slurm", "stop", bed.folder, root=True)
        assert "slurm" in asyncio.run(detect(runner))

        async def ask():
            return await asyncio.gather(
                adapter.describe(), adapter.survey(), adapter.cancel(["1"]), return_exceptions=True
            )

        assert [type(answer) for answer in asyncio.run(ask())] == [PoolUnreachable] * 3
