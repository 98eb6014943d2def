import os

import msgspec
import psutil
import pytest

from anyq.agent import host
from anyq.agent.cgroups import Cgroup
from anyq.agent.host import Load
from anyq.agent.scavenger import Mood
from anyq.config.pools import Scavenge
from tests.agent.conftest import require_cgroups
from tests.agent.rig import READY
from tests.agent.test_limits import eats

CALM = {"max_load": 1, "max_pressure": 100, "suspend_after": 0, "resume_after": 0}
BUSY = CALM | {"min_free_memory": 2**30}


def policy(**settings):
    return msgspec.to_builtins(Scavenge(**settings), enc_hook=float)


def turn(rig, **settings):
    rig.terms["scavenge"] = policy(**settings)
    rig.send(terms=rig.terms)


def test_only_a_lasting_change_counts():
    mood, calm, busy = Mood(policy()), Load(0.1, {"io": 0}, 1000), Load(0.9, {}, 1000)
    history = [
        (0, busy),
        (4, calm),
        (5, busy),
        (9, busy),
        (10, busy),
        (600, calm),
        (620, busy),
        (621, calm),
        (681, calm),
    ]
    verdicts = []
    for now, load in history:
        mood.note(load, now)
        verdicts.append("evict" if mood.evicts(now) else "suspend" if mood.cause else "run")
    assert verdicts == ["run"] * 4 + ["suspend", "suspend", "evict", "suspend", "run"]


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (Load(0.6, {}, 900), "60% of its cores"),
        (Load(0, {"io": 30}, 900), "I/O 30%"),
        (Load(0, {}, 90), "90 MiB of memory free"),
    ],
)
def test_the_cause_is_named(load, words):
    (mood := Mood(policy(suspend_after=0, min_free_memory=100))).note(load, 0)
    assert words in mood.cause


def test_our_own_tasks_are_not_the_hosts_load(tmp_path, monkeypatch):
    meter = host.Host(Cgroup({"cpuacct": (str(tmp_path), 2)}))
    for stage in (0, 1):
        (tmp_path / "cpu.stat").write_text(f"usage_usec {stage * 700 * 10**6}\n")
        for name in host.PRESSURES:
            (tmp_path / f"{name}.pressure").write_text(f"some avg10=0 total={stage * 10**9}\n")
        monkeypatch.setattr(host, "_cpu_s", lambda stage=stage: {"busy": 900 * stage, "all": 1000 * stage})
        load = meter.load([], is_working=True)
    assert load.busy == pytest.approx(0.2, abs=0.01)
    assert not any(load.pressure.values())


@pytest.mark.parametrize("has_cgroups", [True, False])
def test_priority_and_the_ceiling(make_rig, has_cgroups):
    require_cgroups(*["cpu", "memory"] * has_cgroups)
    rig = make_rig(scavenge=policy(**CALM), cpus=1, memory_mib=150, cgroups=has_cgroups)
    rig.run(1, f"{READY}; " + eats(90))
    task = rig.spawner_of(1).children()[0]
    assert (os.sched_getscheduler(task.pid), task.ionice().ioclass) == (os.SCHED_IDLE, psutil.IOPRIO_CLASS_IDLE)
    if has_cgroups:
        assert (rig.cgroups_of(1)["cpu"].parent / "cpu.cfs_quota_us").read_text() == "100000\n"
    else:
        assert len(task.cpu_affinity()) == 1
    rig.assign([2], eats(90))
    rig.until(lambda: rig.ends)
    assert {end[1] for end in rig.ends.values()} == {"out of memory" if has_cgroups else "evicted"}


def test_it_suspends_resumes_and_evicts_by_itself(make_rig):
    rig = make_rig(scavenge=policy(**CALM))
    rig.run(1)
    rig.assign([2], READY, slots=0)
    turn(rig, **BUSY)
    rig.until(lambda: rig.suspended == [1])
    rig.assign([3], READY, shape="other")
    rig.until(lambda: rig.returned == [2, 3])
    assert ("memory free" in rig.host_busy, rig.is_stopped(1)) == (True, True)
    turn(rig, **CALM)
    rig.until(lambda: not rig.host_busy and not rig.is_stopped(1))
    turn(rig, **BUSY, evict_after=1)
    assert rig.outcome_of(1) == "evicted"
