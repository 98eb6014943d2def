"""What every adapter must do, on the real Slurm, HTCondor and Grid Engine, and on stand-ins for PBS and LSF."""

import asyncio
import contextlib
import os
import re
import shutil

import pytest
from msgspec.structs import replace

from anyq.core.native import NativeState
from anyq.pools.adapter import DirectJob, JobRefused, PoolFull
from anyq.pools.registry import detect, make_adapter
from tests.pools.harness import AWKWARD, CountingRunner, Pool, differences
from tests.testbed import wait_until

TRAP = "trap 'echo TERM >signal; exit 1' TERM; echo up >started; while :; do sleep 0.1; done"


def has_gpus(node_class):
    return node_class.capacity["gpus"] > 0


def test_it_is_detected_and_not_taken_for_another(pool):
    assert asyncio.run(detect(pool.runner)) == [pool.kind]


def test_gpus_named_resources_and_limits_are_discovered(pool):
    (found,) = filter(has_gpus, pool.classes)
    assert (found.capacity["gpus"], found.capacity.get("widget")) == (2, 3 if pool.system.named_resources else None)
    assert (found.queue is not None) == pool.adapter.has_queues
    assert found.capacity["disk_mib"] > 0
    assert "a100" in found.ad["GPUTypes"].strip('"').split(",")
    assert (found.ad["Arch"], found.ad["OpSys"]) == (f'"{os.uname().machine.replace("x86", "X86")}"', '"LINUX"')
    assert pool.describe().max_jobs == 12


def test_exit_codes_and_signals_come_back(pool):
    endings = {
        "exit 0": (0, None),
        "exit 3": (3, None),
        "kill -9 $$": (None, 9) if pool.system.tells_signals else (137, None),
    }
    jobs = [pool.job(code) for code in endings]
    ids = [pool.submit(job) for job in jobs]
    ended = [pool.wait(native_id) for native_id in ids]
    assert [(job.exit_code, job.signal) for job in ended] == list(endings.values())
    assert {job.state for job in ended} == {NativeState.EXITED}
    assert [job.tag for job in ended] == [job.tag if pool.system.records_tags else "" for job in jobs]

    def all_recorded():
        found = pool.history([*ids, pool.system.unknown_id])
        found = [job for job in found if job.state not in (NativeState.ENDING, NativeState.GONE)]
        return len(found) == len(ids) and found

    recorded = wait_until(all_recorded)
    assert {job.id: (job.exit_code, job.signal) for job in recorded} == dict(zip(ids, endings.values(), strict=True))


def test_users_text_arrives_unchanged(pool):
    folder = pool.folder / AWKWARD
    folder.mkdir()
    shutil.chown(folder, pool.folder.stat().st_uid)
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
    assert ("it's a #1 \\ é" if pool.kind in ("slurm", "htcondor") else "it_s_a_1_") in shown
    assert re.search(r"(Account|AcctGroup|account|Account_Name|Project)\W+phys", shown)


def test_a_running_job_takes_from_what_is_free_and_ends_with_sigterm(pool):
    (gpu_class,) = filter(has_gpus, pool.classes)
    (node,) = gpu_class.nodes
    wait_until(lambda: pool.free()[node]["cpus"] == gpu_class.capacity["cpus"])
    before = pool.describe()
    request = {"cpus": 2, "memory_mib": 1024, "gpus": 1, "gpu_type": "a100", "disk_mib": 10}
    request["resources"] = {"widget": 2} if pool.system.named_resources else {}
    job = pool.job(f"echo $CUDA_VISIBLE_DEVICES >gpus; {TRAP}", request=request, nodes=pool.nodes(has_gpus))
    native_id = pool.submit(job)
    pool.written("started")
    assert pool.written("gpus").strip() in (("0", "1", "GPU-a", "GPU-b") if pool.system.assigns_gpus else ("",))

    free = wait_until(lambda: (free := pool.free()[node])["gpus"] == 1 and free)
    taken = {name: gpu_class.capacity[name] - free[name] for name in pool.system.counted}
    assert taken.items() <= {"cpus": 2, "memory_mib": 1024, "widget": 2}.items()
    assert differences(pool.describe().classes, before.classes) == set()
    wait_until(lambda: pool.find(native_id).state is NativeState.RUNNING)
    with pytest.raises(JobRefused):
        pool.update(native_id, replace(job, request=request | {"memory_mib": 512}))

    pool.cancel([native_id, pool.system.unknown_id])
    assert pool.wait(native_id).state is NativeState.CANCELLED
    assert not pool.system.warns_before_killing or pool.written("signal") == "TERM\n"
    pool.cancel([native_id])


def test_a_job_lands_only_on_the_nodes_allowed(pool):
    wanted = [(each.name, max(each.nodes)) for each in pool.classes]
    for number, (name, node) in enumerate(wanted):
        pool.submit(pool.job(f"{pool.system.print_node} >{number}", nodes={name: [node]}))
    assert [pool.written(str(number)).strip() for number in range(len(wanted))] == [node for _, node in wanted]


def test_a_whole_node_leaves_no_core_free(pool):
    (gpu_class,) = filter(has_gpus, pool.classes)
    (node,) = gpu_class.nodes
    pool.submit(pool.job(TRAP, request={"whole_node": True, "whole_memory": True}, nodes=pool.nodes(has_gpus)))
    pool.written("started")
    free = wait_until(lambda: (free := pool.free()[node])["cpus"] == 0 and free)
    assert free["memory_mib"] == 0 or pool.name in ("torque", "lsf")  # These do not set a whole memory aside.


def test_a_held_job_runs_once_it_is_released(pool):
    job = pool.held_job("echo ran >>runs")
    native_id = pool.submit(job)
    assert [(each.id, each.tag, each.state) for each in pool.survey()] == [(native_id, job.tag, NativeState.HELD)]
    pool.release(native_id)
    assert (pool.wait(native_id).exit_code, pool.written("runs")) == (0, "ran\n")


def test_a_command_starts_once_on_every_node_or_is_refused(pool):
    argv = ["/bin/sh", "-c", f'{{ {pool.system.print_node}; }} | sed "s/$/ $1/" >>"$0"', f"{pool.folder}/nodes", "a  b"]
    assert pool.adapter.on_every_node(argv, 1) == argv
    if not pool.system.spans_nodes:
        with pytest.raises(JobRefused):
            pool.adapter.on_every_node(argv, 2)
        return
    (pair,) = [each for each in pool.classes if len(each.nodes) == 2]
    request, nodes = {"nodes": 2, "ranks": 4, "cpus": 4}, {pair.name: list(pair.nodes)}
    native_id = pool.submit(pool.job(argv=pool.adapter.on_every_node(argv, 2), request=request, nodes=nodes))
    assert pool.wait(native_id).exit_code == 0
    assert sorted(pool.written("nodes").splitlines()) == [f"{node} a  b" for node in pair.nodes]


def test_an_update_reaches_a_waiting_job_or_is_refused(pool):
    first, last = pool.classes[0], pool.classes[-1]
    request = {"cpus": 2, "memory_mib": 2000, "time_s": 1200}
    job = pool.held_job(f"{pool.system.print_node} >node", request=request, nodes={first.name: [min(first.nodes)]})
    native_id = pool.submit(job)
    assert pool.find(native_id).state is NativeState.HELD

    request = {"cpus": 1, "memory_mib": 300, "time_s": 600}
    edited = replace(job, name="a new name", request=request, nodes={last.name: [max(last.nodes)]})
    if not pool.system.edits:
        with pytest.raises(JobRefused):
            pool.update(native_id, edited)
        return
    pool.update(native_id, edited)
    expected = {
        "slurm": ["NumCPUs=1 ", "MinCPUsNode=1 ", "MinMemoryNode=300M", "TimeLimit=00:10:00"],
        "htcondor": ["RequestCpus = 1\n", "RequestMemory = 300\n", "AllowedExecuteDuration = 600\n"],
    }
    shown = pool.shown(native_id)
    assert [text for text in [*expected[pool.kind], "a new name"] if text not in shown] == []
    pool.release(native_id)
    assert pool.written("node").strip() == max(last.nodes)
    with pytest.raises(JobRefused):
        pool.update(pool.system.unknown_id, job)


def test_jobs_with_another_tag_are_not_listed(pool):
    other = Pool(pool.name, pool.bed, pool.folder)
    native_id = other.submit(other.held_job())
    assert pool.survey() == []
    with pytest.raises(JobRefused):
        pool.update(native_id, pool.held_job())
    assert other.find(native_id).state is NativeState.HELD
    other.cancel([native_id])
    if pool.system.records_unstarted:
        assert other.wait(native_id).state is NativeState.CANCELLED
    else:
        assert other.find(native_id).state is NativeState.ENDING
        assert other.wait(native_id).state is NativeState.GONE


def test_direct_jobs_are_those_that_run_on_an_account_without_our_tag(pool):
    assert pool.direct_jobs(["phys"]) == []
    other = Pool(pool.name, pool.bed, pool.folder)
    request = {"cpus": 2, "memory_mib": 1024, "gpus": 1}
    try:
        other.submit(other.job(f"echo up >a; {TRAP}", account="phys", request=request, nodes=pool.nodes(has_gpus)))
        pool.written("a")
        other.submit(other.held_job(account="phys"))
        pool.submit(pool.job(f"echo up >b; {TRAP}", account="phys"))
        pool.written("b")
        amounts = {name: n for name, n in request.items() if (name, pool.kind) != ("memory_mib", "lsf")}
        expected = [DirectJob(account="phys", user=pool.runner.user, amounts=amounts)]
        wait_until(lambda: pool.direct_jobs(["phys"]) and other.direct_jobs(["phys"]))

        runner = CountingRunner(pool.runner)
        adapter = make_adapter(pool.kind, runner, pool.prefix)
        asyncio.run(adapter.describe())
        runner.commands.clear()
        assert asyncio.run(adapter.direct_jobs({"chem", "phys", "no-such"})) == expected
        assert asyncio.run(adapter.direct_jobs([])) == []
        assert len(runner.commands) == 1
        assert pool.direct_jobs(["chem"]) == pool.direct_jobs(["phy"]) == []
    finally:
        other.cancel([job.id for job in other.survey()])
    wait_until(lambda: pool.direct_jobs(["phys"]) == [])


def test_a_limit_on_queued_jobs_means_full_until_some_leave(pool):
    with pytest.raises(PoolFull):
        for _ in range(13):
            pool.submit(pool.held_job())
    pool.cancel([job.id for job in pool.survey()])

    def is_accepted():
        with contextlib.suppress(PoolFull):
            return pool.submit(pool.held_job())

    wait_until(is_accepted)


def test_what_cannot_be_passed_down_is_refused(pool):
    cases = [
        {"account": "phys\nqueue"},
        {"account": "no such $(account)"},
        {"extra": ["--qos=a\n#SBATCH --hold"]},
        {"extra": ["a = b\nqueue"]},
        {"extra": ["queue 5"]},
        {"extra": ["--array=1-5"]},
        {"extra": ["-q other"]},
        {"extra": ["-p 1 -t 1-5"]},
        {"extra": ["-M a\n#$ -h"]},
        {"argv": ["a\0b"]},
        {"nodes": {}},
        {"request": {"resources": {"a b\n": 1}}},
    ]

    def is_refused(fields):
        try:
            pool.submit(pool.job(**fields))
        except JobRefused:
            return True

    assert [fields for fields in cases if not is_refused(fields)] == []
    assert pool.survey() == []
