"""An attempt's end says what happened to it, and what it used."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.agent.rig import PYTHON, WAITS, Rig, state


def test_a_task_that_traps_the_pools_signal_and_exits_0_has_not_finished(rig):
    rig.run(1, f"trap 'exit 0' TERM; {WAITS}")
    spawner = rig.spawner_of(1)
    (shell,) = spawner.children()
    spawner.suspend()  # So that it finds the exit and its own signal together.
    rig.until(lambda: state(spawner) == psutil.STATUS_STOPPED)
    spawner.terminate()
    shell.terminate()
    rig.until(lambda: state(shell) == psutil.STATUS_ZOMBIE)
    spawner.resume()
    assert (rig.outcome_of(1), rig.ends[1][6]) == ("lost", "it was interrupted from outside by SIGTERM")


def test_the_same_holds_among_short_tasks(rig):
    rig.assign(range(1, 41), '[ "$ANYQ_TASK_ID" != 5 ] || kill -TERM $PPID')
    rig.until(lambda: len(rig.ends) == 40)
    assert {attempt: end[1] for attempt, end in rig.ends.items() if end[1] != "exited"} == {5: "lost"}


SUPERVISE = """
import sys
from anyq.agent import supervisor
from anyq.agent.launcher import Launcher
from anyq.agent.recipe import Site, Task

supervisor.prepare()
command = {"argv": ["/bin/sh", "-c", sys.argv[1]], "cwd": "/"}
recipe = {"job": 1, "alias": 1, "logs": "", "environment": {}, "command": command}
supervisor.run(Launcher(recipe, Site("i", "p", "n", "")), Task(1, 0, 0, 0, None), None, lambda child: None)
sys.exit(7 if supervisor.was_signalled() else 0)
"""


@pytest.mark.parametrize("number", [0, signal.SIGCONT, signal.SIGTERM, signal.SIGUSR2])
def test_a_wrapper_can_tell_that_its_pool_has_signalled(number):
    done = subprocess.run([sys.executable, "-c", SUPERVISE, f"kill -{number:d} $PPID"])
    assert done.returncode == (7 if number else 0)


def test_a_peak_is_the_tasks_own_or_unknown(rig):
    rig.assign([1], "", command={"argv": ["true"]})
    assert (rig.end_of(1)[8] or 0) < 5
    rig.assign([2], "dd if=/dev/zero of=/dev/null bs=60M count=1")
    assert 60 <= rig.end_of(2)[8] < 70


def test_memory_counts_once_while_a_task_starts_a_program(rig):
    os.mkfifo(rig.folder / "pipe")  # Opening it keeps the child from its exec.
    spawn = 'os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "pipe", 0, 0)])'
    rig.assign([1], f"{PYTHON} -S -c 'import os; data = b\"x\" * (60 << 20); {spawn}'", time_s=2)
    assert rig.outcome_of(1) == "timed out"
    assert (rig.ends[1][8] or 0) < 100


def test_a_task_whose_outputs_were_not_copied_back_is_not_done(rig):
    rig.run(1, f"echo result > out; cd {rig.folder}; {WAITS}", command={"staging": {"outputs": ["out"]}})
    rig.kill_spawner_of(1)
    rig.catch_up()
    rig.release(1)
    assert rig.outcome_of(1) in ("lost", "broken")  # An older kernel cannot even tell its status.


# An agent whose clock that counts sleep is ahead by as many seconds as the file "slept" says.
SLEEPER = """
import pathlib, sys, types
sys.argv = sys.argv[4:]
sys.path.insert(0, sys.argv[0])
from anyq.agent import main, processes, service

slept = pathlib.Path(sys.argv[2]).with_name("slept")
service.processes = types.SimpleNamespace(uptime_s=lambda: processes.uptime_s() + slept.stat().st_size)
main.main()
"""


def test_a_task_ends_once_its_agent_has_been_cut_off_for_far_longer_than_its_limit(tmp_path, zipapp):
    (tmp_path / "slept").touch()
    with contextlib.closing(Rig(tmp_path, zipapp, prefix=[PYTHON, "-I", "-S", "-c", SLEEPER])) as rig:
        rig.run(1, shape="short", time_s=100)
        rig.run(2, shape="long", time_s=1000)
        rig.run(3, shape="unlimited")
        os.rename(tmp_path / "socket", tmp_path / "gone")
        rig.link.close()
        agent = psutil.Process(rig.agent.pid)
        rig.until(lambda: not agent.net_connections("unix"))
        os.truncate(tmp_path / "slept", 3500)
        rig.until(lambda: not rig.processes(1))
        os.rename(tmp_path / "gone", tmp_path / "socket")
        rig.reconnect()
        rig.release(2)
        rig.release(3)
        assert [rig.outcome_of(attempt) for attempt in (1, 2, 3)] == ["lost", "exited", "exited"]
