"""What is Grid Engine's own, on the real system."""

import asyncio
import contextlib
import re
import sys
from pathlib import Path

import pytest

from anyq.core.native import NativeState
from anyq.pools.adapter import JobRefused, PoolUnreachable
from anyq.pools.registry import Spelling, detect, make_adapter
from anyq.pools.runner import LocalRunner
from tests import testbed

# Supervises a task as the wrapper does. The task leaves its process group, and a child of it leaves its session.
SUPERVISED = """
import json, os, time
from anyq.agent import supervisor
supervisor.prepare()
task = "echo $$ >pids; (setsid sh -c 'echo $$ >>pids; echo up >started; exec sleep 300' &); sleep 300"
pid = os.posix_spawn("/bin/sh", ["sh", "-c", task], os.environ, setpgroup=0, setsigmask=())
end = supervisor.watch(supervisor.Child(pid), 1, time.time(), {}, supervisor.Preemption(), supervisor._UNLIMITED)
with open("result", "w") as file:
    json.dump(end, file)
"""


@contextlib.contextmanager
def queue_setting(pool, name, value, usual):
    pool.bed.run("qconf", "-rattr", "queue", name, value, "all.q", root=True)
    try:
        yield
    finally:
        pool.bed.run("qconf", "-rattr", "queue", name, usual, "all.q", root=True)


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()


def test_classes_are_the_queues_open_to_the_user(gridengine_pool):
    plain, gpu = gridengine_pool.classes
    assert [(each.name, each.max_time_s, each.max_nodes) for each in (plain, gpu)] == [
        ("all.q", None, 1),
        ("gpu.q", 3600, 1),
    ]
    assert plain.capacity == {"cpus": 8, "memory_mib": 2000, "gpus": 0}
    assert gpu.capacity == plain.capacity | {"gpus": 2, "widget": 3, "disk_mib": 1000}
    assert (plain.ad["Features"], gpu.ad["Features"]) == ('""', '"fast"')


def test_needs_are_in_grid_engines_own_terms(gridengine_pool):
    request = {"cpus": 4, "memory_mib": 1002, "gpus": 1, "disk_mib": 100, "resources": {"widget": 2}}
    request |= {"time_s": 61, "cpu_time_s": 3700}
    job = gridengine_pool.held_job(request=request, account="chem", extra=["-l fast=true", "-p -5"])
    lines = (line.partition(":") for line in gridengine_pool.shown(gridengine_pool.submit(job)).splitlines())
    shown = {name: value.strip() for name, _, value in lines}
    assert set(shown["hard resource_list"].split(",")) == {
        *("mem_free=256512K", "gpu=0.25", "scratch=25M", "widget=2", "h_rt=661", "h_cpu=3730", "fast=true")
    }
    wanted = {"parallel environment": "smp range: 4", "hard_queue_list": "gpu.q", "project": "chem", "restart": "n"}
    assert wanted.items() <= shown.items()


def test_a_site_without_consumables_passes_memory_down_and_refuses_disk(plain_gridengine_pool):
    pool = plain_gridengine_pool
    assert "mem_free=100M" in pool.shown(pool.submit(pool.held_job(request={"cpus": 2, "memory_mib": 100})))
    with pytest.raises(JobRefused, match="no consumable for disk"):
        pool.submit(pool.job(request={"disk_mib": 1}))


def test_statuses_99_and_100_neither_requeue_nor_park_a_job(gridengine_pool):
    ids = [gridengine_pool.submit(gridengine_pool.job(f"echo {n} >>runs; exit {n}")) for n in (99, 100)]
    assert [(job.state, job.exit_code) for job in map(gridengine_pool.wait, ids)] == [(NativeState.EXITED, 1)] * 2
    assert sorted(gridengine_pool.written("runs").split()) == ["100", "99"]


def test_a_job_in_an_error_state_has_its_reason_and_can_be_cancelled(gridengine_pool):
    native_id = gridengine_pool.submit(gridengine_pool.job(log="/no/such/folder"))
    job = gridengine_pool.wait_for(native_id, NativeState.ERROR)
    assert job.reason.startswith("error: can't open output")
    gridengine_pool.cancel([native_id])
    assert gridengine_pool.survey() == []
    gridengine_pool.wait_for(native_id, NativeState.ERROR)


def test_a_job_that_reaches_its_time_has_timed_out(gridengine_pool):
    native_id = gridengine_pool.submit(gridengine_pool.job("exec sleep 300", extra=["-l h_rt=1"]))
    assert gridengine_pool.wait(native_id).state is NativeState.TIMED_OUT


def delete_a_task_that_has_detached(pool):
    native_id = pool.submit(pool.job(argv=[sys.executable, "-c", SUPERVISED]))
    pool.written("started")
    pids = pool.written("pids").split()
    assert [bool(is_alive(pid)) for pid in pids] == [True, True]
    pool.cancel([native_id])
    assert pool.wait(native_id).state is NativeState.CANCELLED
    testbed.wait_until(lambda: not any(map(is_alive, pids)), 15)


def test_deleting_a_job_ends_a_task_that_has_detached(gridengine_pool):
    delete_a_task_that_has_detached(gridengine_pool)
    assert not (gridengine_pool.folder / "result").exists()


def test_where_only_a_process_group_is_killed_the_wrapper_is_asked_to_end_its_task(plain_gridengine_pool):
    delete_a_task_that_has_detached(plain_gridengine_pool)
    assert "SIGTERM" in plain_gridengine_pool.written("result")


def test_a_disabled_queue_is_described_but_not_free(gridengine_pool):
    gridengine_pool.bed.run("qmod", "-d", "*", root=True)
    try:
        assert (gridengine_pool.free(), gridengine_pool.describe().classes) == ({}, gridengine_pool.classes)
    finally:
        gridengine_pool.bed.run("qmod", "-e", "*", root=True)


def test_a_queue_with_a_forced_resource_takes_only_jobs_that_ask_for_it(gridengine_pool):
    pool = gridengine_pool
    with queue_setting(pool, "complex_values", "costly=true", "NONE"):
        (nodes,) = [{each.name: list(each.nodes)} for each in pool.describe().classes if each.queue == "all.q"]
        with pytest.raises(JobRefused, match="ask for costly"):
            pool.submit(pool.job(nodes=nodes))
        assert pool.wait(pool.submit(pool.job(nodes=nodes, extra=["-l costly"]))).exit_code == 0


def test_bad_options_are_refused(gridengine_pool):
    for option in ["-l nothing=1", "-P nothing", "-bogus", "-l s_rt=x", "-l h_rt=5", "-t 1-2"]:
        with pytest.raises(JobRefused):
            gridengine_pool.submit(gridengine_pool.job(extra=[option], request={"time_s": 9}))


def test_a_master_that_is_down_is_set_up_but_unreachable(gridengine_pool):
    env = gridengine_pool.bed.env
    runner = LocalRunner(env | {"SGE_QMASTER_PORT": str(int(env["SGE_QMASTER_PORT"]) + 2)}, testbed.USER)
    assert asyncio.run(detect(runner)) == ["gridengine"]
    adapter = make_adapter("gridengine", runner, "t-")
    for ask in (adapter.describe, adapter.survey, lambda: adapter.cancel(["1"])):
        with pytest.raises(PoolUnreachable):
            asyncio.run(ask())


def test_client_commands_alone_are_not_a_system(gridengine_pool):
    env = {"PATH": gridengine_pool.bed.env["PATH"], "SGE_ROOT": str(gridengine_pool.folder)}
    assert asyncio.run(detect(LocalRunner(env, testbed.USER))) == []


def spelling(pool, **names):
    pool.adapter = make_adapter("gridengine", pool.runner, pool.prefix, spelling=Spelling(names))
    return pool.describe().classes


def test_the_sites_own_resource_names_are_used(gridengine_pool):
    pool = gridengine_pool
    _, gpu = spelling(pool, memory="h_vmem", gpus="widget", time="s_rt", licences="gpu")
    assert (gpu.capacity["gpus"], gpu.capacity["licences"], gpu.reserves_memory) == (3, 2, False)
    request = {"cpus": 2, "memory_mib": 1000, "gpus": 3, "time_s": 61, "resources": {"licences": 2}}
    asked = re.search(r"hard resource_list: +(\S+)", pool.shown(pool.submit(pool.held_job(request=request))))
    assert set(asked[1].split(",")) == {"h_vmem=500M", "widget=3", "s_rt=661", "gpu=1"}


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ({"gpus": "nvidia"}, "resource_names.gpus: Grid Engine has no complex nvidia"),
        ({"time": "gpu"}, "of type TIME"),
        ({"gpus": "fast"}, "a consumable number"),
        ({"gpus": "gpu", "widget": "gpu"}, "stands for one thing"),
    ],
)
def test_a_resource_name_that_cannot_work_is_reported(gridengine_pool, names, words):
    with pytest.raises(PoolUnreachable, match=words):
        spelling(gridengine_pool, **names)
