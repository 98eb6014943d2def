"""A stream of short tasks through two tiers of relays, while servers, agents and relays are killed at random.

A kill frees all that a process has leaked. So the second half spares the server, the top relay and one agent, and
those are the ones that are measured.
"""

import contextlib
import itertools
import random
import socket
import subprocess
import sys
from collections import Counter, deque

import psutil

from tests.system.user import AGENTS, kill

CONFIG = AGENTS + "[upkeep]\nkeep_history = 2\n"
IN_FLIGHT = 3
_TASK = 'echo "$ANYQ_TASK_ID" >> "ledger.$ANYQ_JOB_ID"'
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class _Cast:
    def __init__(self, anyq):
        self.anyq, self.processes = anyq, {}
        with contextlib.ExitStack() as stack:
            spare = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            top, left, right = (f"127.0.0.1:{each.getsockname()[1]}" for each in spare)
        relay = [sys.executable, "-I", "-S", "relay.pyz", "--listen"]
        self.commands = {
            "relay 0": [*relay, top],
            "relay 1": [*relay, left, "--via", top],
            "relay 2": [*relay, right, "--via", top],
        }
        for number, ways in enumerate([(left, right), (right, left), (left,)]):
            self.commands[f"agent {number}"] = [sys.executable, "-I", "-S", "lab.pyz", f"--name=n{number}", "--cpus=2"]
            self.commands[f"agent {number}"] += [f"--via={each}" for each in ways]
        anyq("token", "relay.pyz", "--relay")
        anyq("token", "lab.pyz")
        for name in self.commands:
            self._start(name)

    def _start(self, name):
        self.processes[name] = subprocess.Popen(self.commands[name], cwd=self.anyq.work, env=self.anyq.env, **_QUIET)

    def strike(self, name):
        if name == "server":
            self.anyq.kill_server()  # The next command starts another.
            return
        assert self.processes[name].poll() is None, f"{name} has ended by itself"
        kill(self.processes[name].pid)
        self.processes[name].wait()
        self._start(name)

    def sample(self):
        pids = {"server": self.anyq.server()["pid"]} | {n: self.processes[n].pid for n in ("relay 0", "agent 0")}
        found = {"store, MiB": sum(each.stat().st_size for each in self.anyq.home.glob("state/*.db*")) / 2**20}
        for name, pid in pids.items():
            found[f"{name}, MiB"] = psutil.Process(pid).memory_info().rss / 2**20
            found[f"{name}, descriptors"] = psutil.Process(pid).num_fds()
        return found

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()


def _victims(chance, names):
    while True:
        yield from chance.sample(names, len(names))


def _account_for(anyq, job, size):
    waited = anyq("wait", "--timeout", 180, job, status=None)
    assert waited.returncode == 0 or "keep_history" in waited.stderr, waited.stderr
    runs = Counter(map(int, anyq.lines(f"ledger.{job}")))
    assert runs == Counter(range(1, size + 1)), f"job {job}: {[n for n in range(1, size + 1) if runs[n] != 1][:20]}"


def soak(anyq, tasks, seed=1):
    """Assert that each task ran once. Return the kills, and each measure's peaks in the last two quarters."""
    jobs, chance, kills, samples = max(16, min(400, tasks // 2500)), random.Random(seed), Counter(), []
    size, unfinished = tasks // jobs, deque()
    with contextlib.closing(_Cast(anyq)) as cast:
        victims = itertools.chain(
            itertools.islice(_victims(chance, ["server", "server", *cast.commands]), jobs // 2),
            _victims(chance, ["relay 1", "relay 2", "agent 1", "agent 2"]),
        )
        for number in range(jobs + IN_FLIGHT):
            if number < jobs:
                unfinished.append(anyq.sh(_TASK, "--array", f"1-{size}", "--output", "/dev/null"))
            if number >= IN_FLIGHT:
                _account_for(anyq, unfinished.popleft(), size)
                if number - IN_FLIGHT >= jobs // 2:
                    samples.append(cast.sample())
                cast.strike(victim := next(victims))
                kills[victim.split()[0]] += 1
    assert (
        sum(len(anyq.lines(each.name)) for each in anyq.work.glob("ledger.*")) == jobs * size
    )  # None ran again later.
    quarters = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    return kills, {name: [max(each[name] for each in quarter) for quarter in quarters] for name in samples[0]}


def still_growing(peaks):
    return {name: (before, after) for name, (before, after) in peaks.items() if after > 1.1 * before + 4}
