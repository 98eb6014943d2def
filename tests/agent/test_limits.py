"""Memory, processes and cores, with this machine's cgroups and without."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from anyq.agent import cgroups
from tests.agent.conftest import ANA, BO, require_cgroups
from tests.agent.rig import PYTHON, READY, UNTIL_RELEASED, WAITS
from tests.testbed import require_accounts, wait_until


def eats(mib, then="time.sleep(60)"):
    return f"{PYTHON} -S -c 'import os, time; data = b\"x\" * ({mib} << 20); {then}'"


@pytest.fixture
def rig(make_rig):
    require_cgroups("memory", "pids", "cpu", "freezer")
    return make_rig()


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_a_job_that_forks_detaches_and_eats_is_contained(make_rig, has_cgroups):
    require_accounts()
    require_cgroups(*["memory"] * has_cgroups)
    rig = make_rig(cgroups=has_cgroups)
    holds = 'open("ready.1", "w"); os.system("until [ -e go.1 ]; do sleep 0.02; done")'
    rig.run(1, eats(60, holds), shape="neighbour", memory_mib=100, user=BO)
    script = f"for each in 1 2 3 4; do (setsid {eats(40)} &); done; {UNTIL_RELEASED}"
    rig.assign([2], script, memory_mib=100, user=ANA)
    end = rig.end_of(2)
    assert (end[1], rig.processes(2)) == ("out of memory", [])
    assert 100 <= int(re.search(r"peak was (\d+) MiB, and its limit 100 MiB", end[6])[1]) == round(end[8]) < 250
    rig.release(1)
    assert (rig.outcome_of(1), rig.ends[1][4]) == ("exited", 0)
    rig.assign([3], "true", memory_mib=100, user=ANA)
    assert rig.outcome_of(3) == "exited"


def test_a_kill_counts_even_if_the_script_goes_on(rig):
    rig.assign([1], f"{eats(200)}; true", memory_mib=50)
    assert rig.outcome_of(1) == "out of memory"


def test_a_kill_of_the_spawner_itself_is_out_of_memory(rig):
    rig.run(1, f"echo 1000 > /proc/$PPID/oom_score_adj; {WAITS}; {eats(200)}", memory_mib=50)
    rig.release(1)
    assert (rig.outcome_of(1), rig.processes(1)) == ("out of memory", [])


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_a_soft_limit_kills_nothing_and_use_is_measured(make_rig, has_cgroups):
    rig = make_rig(memory_limit="soft", cgroups=has_cgroups)
    spins = "any(time.process_time() > 0.3 for _ in iter(int, 1))"
    rig.assign([1], eats(80, spins), memory_mib=20)
    _, outcome, _, _, status, _, _, cpu_s, peak_mib = rig.end_of(1)
    assert (outcome, status) == ("exited", 0)
    assert 0.3 <= cpu_s < 1.5
    assert 80 <= peak_mib < 120
    rig.restart_agent()
    assert rig.ends[1][7:] == pytest.approx([cpu_s, peak_mib], abs=1e-3)


def test_pages_that_processes_share_count_once(make_rig):
    rig = make_rig(cgroups=False)
    rig.assign([1], eats(60, "os.fork(); os.fork(); time.sleep(0.7)"), memory_mib=120)
    assert rig.outcome_of(1) == "exited"


@pytest.mark.parametrize(
    ("request_", "mib", "cpus"),
    [
        ({}, 500, 1),
        ({"whole_node": True}, 1000, 2),
        ({"memory_mib": 400, "cpus": 4, "hosts": [["node", 2], ["other", 2]]}, 200, 2),
    ],
)
def test_a_tasks_share_of_the_node(rig, request_, mib, cpus):
    rig.run(1, **request_)
    cell = rig.cgroups_of(1)
    assert int((cell["memory"] / "memory.limit_in_bytes").read_text()) >> 20 == mib + 8
    assert int((cell["cpu"] / "cpu.shares").read_text()) == 1024 * cpus


def test_files_left_in_memory_do_not_count_against_the_next_task(rig):
    path = Path("/dev/shm", rig.instance)
    try:
        rig.assign([1], f"head -c 40M /dev/zero > {path}", memory_mib=60)
        rig.end_of(1)
        rig.assign([2], eats(40, "pass"), memory_mib=60)
        assert rig.outcome_of(2) == "exited"
    finally:
        path.unlink(missing_ok=True)


def test_the_process_count(make_rig):
    require_cgroups("pids")
    rig = make_rig(max_processes=5)
    rig.assign([1], "for each in 1 2 3 4 5 6 7 8; do sleep 0.5 & echo >> forks; done")
    assert rig.end_of(1)[4] != 0
    assert (rig.folder / "forks").read_text() == "\n" * 4


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_pinned_tasks_have_cores_of_their_own(make_rig, has_cgroups):
    require_cgroups(*["cpuset"] * has_cgroups)
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    rig = make_rig(pin=True, cgroups=has_cgroups)
    for attempt in (1, 2):
        rig.run(attempt, f"taskset -p ffffffff $$; {WAITS}" if has_cgroups else WAITS)
    (first,), (second,) = (rig.spawner_of(attempt).children()[0].cpu_affinity() for attempt in (1, 2))
    assert first != second


def test_a_frozen_task_ignores_sigcont_and_its_cgroup_is_adopted(rig):
    rig.run(1, f"{READY}; while :; do echo >> beats; done")
    cell, (shell,) = rig.cgroups_of(1), rig.processes(1)
    rig.suspend(1)
    rig.restart_agent()
    size = (rig.folder / "beats").stat().st_size
    shell.resume()
    rig.assign([2], "sleep 0.2", shape="other")
    rig.end_of(2)
    assert (rig.folder / "beats").stat().st_size == size
    rig.send(resume=[1])
    rig.until(lambda: (rig.folder / "beats").stat().st_size > size)
    rig.send(kill=[1])
    assert rig.outcome_of(1) == "cancelled"
    rig.until(lambda: not any(path.exists() for path in cell.values()))


def test_nothing_is_left_even_without_the_spawner_and_the_agent_takes_its_cgroups_away(rig):
    rig.run(1, f"(setsid env -i RIG_TASK=$RIG_TASK sleep 60 & echo $! > hidden); {WAITS}")
    cell, hidden = rig.cgroups_of(1), int((rig.folder / "hidden").read_text())
    rig.spawner_of(1).kill()
    rig.release(1)
    rig.end_of(1)
    assert not cgroups.processes.is_alive(hidden, float("inf"))
    rig.listener.close()
    rig.link.close()
    assert rig.agent.wait(20) == 0
    assert not any(path.parent.exists() for path in cell.values())


@pytest.mark.parametrize("version", [1, 2])
def test_freezing_killing_and_sweeping_in_each_version(tmp_path, version):
    own = {name: place for name, place in cgroups.own_folders((version,)).items() if name in ("freezer", "cpuacct")}
    tree = cgroups.Tree(str(tmp_path), own)
    if len(tree.folders) < 2:
        tree.leave()
        pytest.skip(f"needs a freezer of version {version}")
    (cell := tree.child("cell")).create()
    name, word = ("freezer.state", "FROZEN") if version == 1 else ("cgroup.events", "frozen 1")
    with subprocess.Popen(["sh", "-c", "sleep 60 & while :; do :; done"], preexec_fn=cell.join) as process:
        try:
            wait_until(lambda: len(cell.members()) == 2 and tree.cpu_s() > 0.01)
            cell.freeze(sparing=0)
            wait_until(lambda: word in Path(cell.folders["freezer"][0], name).read_text())
            assert not cell.remove()
        finally:
            cell.kill()
        assert process.wait(20) == -9
    wait_until(cell.remove)
    cgroups.sweep(own["freezer"][0])
    assert all(map(os.path.exists, tree.places))
    tree.leave()
    assert not any(map(os.path.exists, tree.places))


def test_what_is_written_to_the_controllers_of_version_2(tmp_path):
    """Plain files stand in for them."""
    expected = {"memory.max": "104857600", "memory.swap.max": "0", "memory.low": "52428800", "pids.max": "9"}
    expected |= {"cpu.weight": "300", "cpu.idle": "0", "cpu.max": "200000 100000", "cpuset.cpus": "1,3"}
    for name in expected:
        (tmp_path / name).touch()
    (tmp_path / "memory.events").write_text("max 40\noom 3\noom_kill 2\noom_group_kill 0\n")
    (tmp_path / "memory.peak").write_text(f"{7 << 20}\n")
    cell = cgroups.Cgroup(dict.fromkeys(("memory", "cpu", "cpuset", "pids"), (str(tmp_path), 2)))
    cell.limit_memory(100)
    cell.favour_memory(50)
    cell.limit_processes(9)
    cell.weigh(3)
    cell.limit_cpus(2)
    cell.pin([1, 3])
    assert {name: (tmp_path / name).read_text() for name in expected} == expected
    with open(cell.memory_events()) as events:
        assert (cgroups.oom_kills(events.fileno()), cell.peak_mib()) == (2, 7)
