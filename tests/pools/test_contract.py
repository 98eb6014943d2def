"""What every adapter must do, on the real systems."""

import asyncio
import contextlib
import os
import shutil

import pytest
from msgspec.structs import replace

from anyq.pools.adapter import JobRefused, NativeState, PoolFull
from anyq.pools.registry import detect
from anyq.pools.runner import LocalRunner
from tests.pools.harness import AWKWARD, Pool, differences
from tests.testbed import USER, wait_until

UNKNOWN_ID = {"slurm": "999999", "htcondor": "999999.0"}
PRINT_NODE = {
    "slurm": "echo $SLURMD_NODENAME",
    "htcondor": """sed -n 's/^Name = "\\(slot[0-9]*\\)[_0-9]*\\(@.*\\)"/\\1\\2/p' $_CONDOR_MACHINE_AD""",
}
TRAP = "trap 'echo TERM >signal; exit 1' TERM; echo up >started; while :; do sleep 0.1; done"


def has_gpus(node_class):
    return node_class.capacity["gpus"] > 0


def test_it_is_detected(pool):
    assert pool.kind in asyncio.run(detect(LocalRunner(pool.bed.env, USER)))


def test_gpus_named_resources_and_limits_are_discovered(pool):
    (found,) = filter(has_gpus, pool.classes)
    assert (found.capacity["gpus"], found.capacity["widget"]) == (2, 3)
    assert found.capacity["disk_mib"] > 0
    assert "a100" in found.ad["GPUTypes"].strip('"').split(",")
    assert (found.ad["Arch"], found.ad["OpSys"]) == (f'"{os.uname().machine.replace("x86", "X86")}"', '"LINUX"')
    assert pool.describe().max_jobs == 12


def test_exit_codes_and_signals_come_back(pool):
    endings = {"exit 0": (0, None), "exit 3": (3, None), "kill -9 $$": (None, 9)}
    jobs = [pool.job(code) for code in endings]
    ids = [pool.submit(job) for job in jobs]
    ended = [pool.wait(native_id) for native_id in ids]
    assert [(job.exit_code, job.signal) for job in ended] == list(endings.values())
    assert [(job.tag, job.state) for job in ended] == [(job.tag, NativeState.EXITED) for job in jobs]

    recorded = wait_until(lambda: len(found := pool.history([*ids, UNKNOWN_ID[pool.kind]])) == len(ids) and found)
    assert {job.id: (job.exit_code, job.signal) for job in recorded} == dict(zip(ids, endings.values(), strict=True))


def test_users_text_arrives_unchanged(pool):
    folder = pool.folder / AWKWARD
    folder.mkdir()
    shutil.chown(folder, USER)
    (folder / "sh").symlink_to("/bin/sh")
    words = [AWKWARD, "", "\n", "-x", os.fsdecode(b"\xff")]
    code = f'printf "%s\\0" "$PWD" "${pool.adapter.id_variable}" "$@"'
    argv = [str(folder / "sh"), "-c", code, "sh", *words]
    native_id = pool.submit(pool.job(name=AWKWARD, argv=argv, folder=str(folder), log=str(folder / AWKWARD)))
    assert pool.wait(native_id).exit_code == 0
    assert os.fsdecode((folder / AWKWARD).read_bytes()).split("\0") == [str(folder), native_id, *words, ""]
    assert {job.id for job in pool.survey()} <= {native_id}


def test_a_job_carries_its_name_and_account(pool):
    shown = pool.shown(pool.submit(pool.held_job(name="it's a #1 \\ é", account="phys")))
    assert "it's a #1 \\ é" in shown
    assert "Account=phys" in shown or 'AcctGroup = "phys"' in shown


def test_a_running_job_takes_from_what_is_free_and_ends_with_sigterm(pool):
    (gpu_class,) = filter(has_gpus, pool.classes)
    (node,) = gpu_class.nodes
    wait_until(lambda: pool.free()[node]["cpus"] == gpu_class.capacity["cpus"])
    before = pool.describe()
    request = {"cpus": 2, "memory_mib": 1024, "gpus": 1, "gpu_type": "a100", "resources": {"widget": 2}, "disk_mib": 10}
    job = pool.job(f"echo $CUDA_VISIBLE_DEVICES >gpus; {TRAP}", request=request, nodes=pool.nodes(has_gpus))
    native_id = pool.submit(job)
    pool.written("started")
    assert pool.written("gpus").strip() in ("0", "1", "GPU-a", "GPU-b")

    free = wait_until(lambda: (free := pool.free()[node])["gpus"] == 1 and free)
    taken = {name: gpu_class.capacity[name] - free[name] for name in ("cpus", "memory_mib", "widget")}
    assert taken == {"cpus": 2, "memory_mib": 1024, "widget": 2}
    assert differences(pool.describe().classes, before.classes) == set()
    wait_until(lambda: pool.find(native_id).state is NativeState.RUNNING)
    with pytest.raises(JobRefused):
        pool.update(native_id, replace(job, request=request | {"memory_mib": 512}))

    pool.cancel([native_id, UNKNOWN_ID[pool.kind]])
    assert pool.wait(native_id).state is NativeState.CANCELLED
    assert pool.written("signal") == "TERM\n"
    pool.cancel([native_id])


def test_a_job_lands_only_on_the_nodes_allowed(pool):
    wanted = [(each.name, max(each.nodes)) for each in pool.classes]
    for number, (name, node) in enumerate(wanted):
        pool.submit(pool.job(f"{PRINT_NODE[pool.kind]} >{number}", nodes={name: [node]}))
    assert [pool.written(str(number)).strip() for number in range(len(wanted))] == [node for _, node in wanted]


def test_a_whole_node_leaves_no_core_free(pool):
    (gpu_class,) = filter(has_gpus, pool.classes)
    (node,) = gpu_class.nodes
    pool.submit(pool.job(TRAP, request={"whole_node": True, "whole_memory": True}, nodes=pool.nodes(has_gpus)))
    pool.written("started")
    assert wait_until(lambda: (free := pool.free()[node])["cpus"] == 0 and free)["memory_mib"] == 0


def test_an_update_reaches_a_waiting_job(pool):
    first, last = pool.classes[0], pool.classes[-1]
    request = {"cpus": 2, "memory_mib": 2000, "time_s": 1200}
    job = pool.held_job(f"{PRINT_NODE[pool.kind]} >node", request=request, nodes={first.name: [min(first.nodes)]})
    native_id = pool.submit(job)
    assert pool.find(native_id).state is NativeState.HELD

    request = {"cpus": 1, "memory_mib": 300, "time_s": 600}
    pool.update(native_id, replace(job, name="a new name", request=request, nodes={last.name: [max(last.nodes)]}))
    expected = {
        "slurm": ["NumCPUs=1 ", "MinCPUsNode=1 ", "MinMemoryNode=300M", "TimeLimit=00:10:00"],
        "htcondor": ["RequestCpus = 1\n", "RequestMemory = 300\n", "AllowedExecuteDuration = 600\n"],
    }
    shown = pool.shown(native_id)
    assert [text for text in [*expected[pool.kind], "a new name"] if text not in shown] == []
    pool.release(native_id)
    assert pool.written("node").strip() == max(last.nodes)
    with pytest.raises(JobRefused):
        pool.update(UNKNOWN_ID[pool.kind], job)


def test_jobs_with_another_tag_are_left_alone(pool):
    other = Pool(pool.kind, pool.bed, pool.folder)
    job = other.held_job()
    native_id = other.submit(job)
    assert pool.survey() == []
    pool.cancel([native_id])
    with pytest.raises(JobRefused):
        pool.update(native_id, job)
    assert other.find(native_id).state is NativeState.HELD
    other.cancel([native_id])
    assert other.wait(native_id).state is NativeState.CANCELLED


def test_a_limit_on_queued_jobs_means_full_until_some_leave(pool):
    with pytest.raises(PoolFull):
        for _ in range(13):
            pool.submit(pool.held_job())
    pool.cancel([job.id for job in pool.survey()])

    def is_accepted():
        with contextlib.suppress(PoolFull):
            return pool.submit(pool.held_job())

    wait_until(is_accepted)


@pytest.mark.parametrize(
    "fields",
    [
        {"account": "phys\nqueue"},
        {"account": "no such $(account)"},
        {"extra": ["--qos=a\n#SBATCH --hold"]},
        {"extra": ["a = b\nqueue"]},
        {"extra": ["queue 5"]},
        {"extra": ["--array=1-5"]},
        {"argv": ["a\0b"]},
        {"nodes": {}},
        {"request": {"resources": {"a b\n": 1}}},
    ],
)
def test_what_cannot_be_passed_down_is_refused(pool, fields):
    with pytest.raises(JobRefused):
        pool.submit(pool.job(**fields))
    assert pool.survey() == []
