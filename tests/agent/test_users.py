"""An agent that runs as root, and real accounts."""

import os
import pwd
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from anyq.agent import accounts, control, preemption, processes
from anyq.agent.cgroups import own_folders
from tests.agent.conftest import ANA, BO, require_cgroups
from tests.agent.rig import READY, UNTIL_RELEASED, WAITS, state
from tests.testbed import as_user, require_accounts

AS_ANA, AS_BO = {"user": ANA, "is_shared": True}, {"user": BO, "is_shared": True}


@pytest.fixture
def rig(make_rig):
    require_accounts()
    return make_rig()


def said(rig, attempt, script, **options):
    rig.assign([attempt], f"exec > said.{attempt} 2>&1; {script}", **options)
    assert rig.outcome_of(attempt) == "exited"
    return (rig.folder / f"said.{attempt}").read_text()


def test_each_task_has_only_its_users_ids_and_spawners_are_not_shared(rig):
    script = "grep -E '^(Uid|Gid|CapEff)' /proc/self/status; id -G; echo $PPID"
    parents = []
    for attempt, user in enumerate([ANA, BO, ANA], 1):
        uids, gids, powers, groups, parent = said(rig, attempt, script, user=user, is_shared=True).splitlines()
        account = pwd.getpwnam(user)
        assert (uids.split()[1:], gids.split()[1:]) == ([str(account.pw_uid)] * 4, [str(account.pw_gid)] * 4)
        assert int(powers.split()[1], 16) == 0
        assert set(map(int, groups.split())) == set(os.getgrouplist(user, account.pw_gid))
        parents.append(parent)
    assert parents[0] == parents[2] != parents[1]


@pytest.mark.parametrize(
    ("user", "is_shared", "words"),
    [("root", True, "never run as root"), ("no-such", True, "no account named"), ("no-such", False, "no account")],
)
def test_refusals(rig, user, is_shared, words):
    rig.assign([1], READY, user=user, is_shared=is_shared)
    assert (rig.outcome_of(1), words in rig.ends[1][6], rig.has("ready.1")) == ("broken", True, False)
    assert said(rig, 2, "id -u", user="root") == "0\n"


def test_an_agent_that_is_not_root_switches_nobody(monkeypatch):
    require_accounts()
    monkeypatch.setattr(os, "geteuid", lambda: pwd.getpwnam(ANA).pw_uid)
    assert accounts.switch_for(BO, False, "node") is None
    assert accounts.switch_for(ANA, True, "node") is None
    with pytest.raises(accounts.Refusal, match="only the jobs of the user who started it"):
        accounts.switch_for(BO, True, "node")


def test_paths_are_touched_as_the_user(rig):
    (own := rig.folder / "ana").mkdir()
    shutil.chown(own, ANA)
    (private := rig.folder / "bo").mkdir(0o700)
    (other := rig.folder / "bos-file").write_text("kept")
    other.chmod(0o600)
    for path in (private, other):
        shutil.chown(path, BO)
    (own / "link").symlink_to(other)
    commands = [
        {"stdout": f"{own}/link"},
        {"stdin": str(other)},
        {"cwd": str(private)},
        {"staging": {"inputs": [str(other)]}},
        {"staging": {"outputs": ["out"], "remaps": {"out": f"{private}/out"}}},
    ]
    for attempt, command in enumerate(commands, 1):
        rig.assign([attempt], "echo new; touch out", command=command, logs=f"{own}/logs", **AS_ANA)
        assert (rig.outcome_of(attempt), "Permission denied" in rig.ends[attempt][6]) == ("broken", True)
    assert (other.read_text(), list(private.iterdir())) == ("kept", [])


def test_scripts_and_host_files_are_the_users_and_go_with_the_spawner(rig):
    script = '#!/bin/sh\nstat -c "%U %n" "$0" "$ANYQ_HOSTFILE" > seen'
    rig.assign([1], "", command={"argv": ["{script}"]}, hosts=[["node", 1], ["other", 1]], **AS_ANA, script=script)
    assert rig.end_of(1)[4] == 0
    owners, paths = zip(*map(str.split, (rig.folder / "seen").read_text().splitlines()), strict=True)
    assert owners == (ANA, ANA)
    rig.kill_agent()
    rig.until(lambda: not os.path.exists(os.path.dirname(paths[1])))


def test_a_task_sees_nothing_of_the_agents(rig):
    rig.run(1, environment={"SECRET": "of-bo"}, **AS_BO)
    places = f"{rig.folder}/agent/journals /proc/$PPID/fd"
    script = f"ls {places}; cat /proc/$PPID/environ /proc/$PPID/mem; echo fds $(ls /proc/self/fd); env"
    seen = said(rig, 2, script, own_software=True, shape="other", **AS_ANA)
    assert seen.count("Permission denied") == 4
    assert "fds 0 1 2 3\n" in seen
    assert "\nRIG=" not in seen
    assert f"\nHOME={pwd.getpwnam(ANA).pw_dir}\n" in seen


def test_a_spawner_inherits_no_other_users_recipe(rig):
    secret = os.urandom(16).hex()
    rig.run(1, environment={"SECRET": secret}, **AS_BO)
    rig.run(2, shape="other", **AS_ANA)

    def has_secret(process):
        with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
            writable = [each for each in process.memory_maps(grouped=False) if each.perms.startswith("rw")]
            spans = [[int(edge, 16) for edge in each.addr.split("-")] for each in writable]
            return any(secret.encode() in os.pread(memory.fileno(), end - start, start) for start, end in spans)

    assert [has_secret(rig.spawner_of(attempt)) for attempt in (1, 2)] == [True, False]


def test_a_task_can_neither_leave_nor_change_its_cgroup(rig):
    require_cgroups("memory", "pids")
    rig.run(1, f"{WAITS}; . ./tries", **AS_ANA)
    targets = [path / "cgroup.procs" for cell in rig.cgroups_of(1).values() for path in cell.parents[:2]]
    targets += [rig.cgroups_of(1)["memory"] / "memory.limit_in_bytes", rig.cgroups_of(1)["pids"] / "pids.max"]
    lines = [f"echo $$ > {path} && exit 1" for path in targets] + [f"mkdir {targets[-1].parent}/own && exit 1", "true"]
    (rig.folder / "tries").write_text("\n".join(lines))
    assert all(str(cell).startswith(own_folders()[name][0]) for name, cell in rig.cgroups_of(1).items())
    rig.release(1)
    assert rig.end_of(1)[4] == 0


@pytest.mark.parametrize("cgroups", [True, False])
@pytest.mark.parametrize("name", ["STOP", "KILL"])
def test_limits_hold_without_the_spawner(make_rig, name, cgroups):
    require_accounts()
    rig = make_rig(cgroups=cgroups)
    rig.run(1, f"sleep 0.1; kill -{name} $PPID; {WAITS}", time_s=1, **AS_ANA)
    assert rig.outcome_of(1) == "timed out"
    assert not rig.processes(1)


def test_a_stopped_idle_spawner_does_not_block_the_agent(rig):
    spawner = psutil.Process(int(said(rig, 1, "echo $PPID", **AS_ANA)))
    subprocess.run(["sh", "-c", f"kill -STOP {spawner.pid}"], check=True, cwd="/", **as_user(ANA))
    large = {f"V{number}": "x" * 50_000 for number in range(4)}  # More than a pipe holds.
    rig.assign([2], "true", environment=large, **AS_ANA)
    assert said(rig, 3, "echo ${#V3}", shape="other", environment=large, **AS_BO) == "50000\n"
    assert rig.outcome_of(2) == "lost"
    assert state(spawner) in (None, psutil.STATUS_ZOMBIE)


def test_a_spawner_stopped_in_a_stint_does_not_block_the_next_agent(rig):
    script = f"[ $ANYQ_TASK_ID = 1 ] || {{ kill -STOP $PPID; {WAITS}; }}"
    rig.assign(range(1, 40), script, **AS_ANA)
    rig.until_ready(2)
    rig.restart_agent()
    rig.send(kill=[2])
    assert rig.outcome_of(2) == "cancelled"


def test_an_order_that_is_not_the_agents_stops_no_clock(rig):
    rig.run(1, f"{READY}; {UNTIL_RELEASED}", time_s=2, **AS_ANA)
    code = f"import ctypes; ctypes.CDLL(None).sigqueue({rig.spawner_of(1).pid}, {int(preemption.PAUSE)}, 7)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd="/", **as_user(ANA))
    assert rig.outcome_of(1) in ("timed out", "lost")  # The kernel hangs up on what is stopped and orphaned.
    assert (rig.suspended, rig.processes(1)) == ([], [])


def test_a_spawner_that_ignores_an_order_is_noticed(monkeypatch):
    with subprocess.Popen(["sleep", "60"]) as process:
        monkeypatch.setattr(processes, "send_one", lambda *_: None)
        orders = control.Control((process.pid, processes.uptime_s()), None)
        orders.evict(signal.SIGTERM, 30)
        process.kill()
    now = time.monotonic()
    for later_s, is_disobeyed in ((30, False), (31 + control.PATIENCE_S, True)):
        monkeypatch.setattr(time, "monotonic", lambda later_s=later_s: now + later_s)
        assert orders.is_disobeyed() == is_disobeyed
