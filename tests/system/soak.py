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
from dataclasses import dataclass, field

import psutil

from tests.system.user import AGENTS, kill
from tests.testbed import wait_until

IN_FLIGHT = 3
TASKS_PER_KILL = 5000
STALLED_S = 120
_TASK = 'echo "$ANYQ_TASK_ID" >> "ledger.$ANYQ_JOB_ID"'


@dataclass
class Findings:
    tasks: int = 0  # Each ran once, by its own account.
    confirmed: int = 0  # Those that the server gave as done. It had finished and pruned the others before we asked.
    kills: Counter = field(default_factory=Counter)
    samples: list = field(default_factory=list)

    def peaks(self):
        """Of each measure, in the third and in the last quarter."""
        quarters = self.samples[: len(self.samples) // 2], self.samples[len(self.samples) // 2 :]
        return {name: [max(each[name] for each in quarter) for quarter in quarters] for name in self.samples[0]}

    def still_growing(self):
        """At a million tasks, this finds a leak of 40 bytes a task, or of a descriptor in five kills."""
        return {
            name: (before, after)
            for name, (before, after) in self.peaks().items()
            if after > before * (1.05 if name.endswith("memory, MiB") else 1.1) + 4
        }


def config(tasks):
    """History is kept for a small part of the run."""
    return f"{AGENTS}[upkeep]\nkeep_history = {max(2, tasks // 100_000)}\n"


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
            options = [f"--name=n{number}", f"--folder={anyq.root}/agent{number}", *(f"--via={each}" for each in ways)]
            self.commands[f"agent {number}"] = [sys.executable, "-I", "-S", "lab.pyz", "--cpus=2", *options]
        anyq("token", "relay.pyz", "--relay")
        anyq("token", "lab.pyz")
        for name in self.commands:
            self._start(name)

    def _start(self, name):
        with open(self.anyq.work / "said", "a") as said:
            self.processes[name] = subprocess.Popen(
                self.commands[name], cwd=self.anyq.work, env=self.anyq.env, stdout=said, stderr=said
            )

    def check(self):
        for name, process in self.processes.items():
            assert process.poll() is None, f"{name} has ended by itself: {self.anyq.lines('said')[-10:]}"

    def strike(self, name):
        self.check()
        if name == "server":
            self.anyq.kill_server()
            self.anyq("server", "start")
            return
        kill(self.processes[name].pid)
        self.processes[name].wait()
        self._start(name)

    def sample(self):
        pids = {"server": self.anyq.server()["pid"]} | {n: self.processes[n].pid for n in ("relay 0", "agent 0")}
        processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        (processes["matching helper"],) = processes["server"].children()
        found = {
            "store, MiB": _mib(self.anyq.home.glob("state/*.db*")),
            "the server's whole folder, MiB": _mib(self.anyq.home.rglob("*")),
            "agent 0's folder, MiB": _mib(self.anyq.root.glob("agent0/**/*")),
        }
        for name, process in processes.items():
            found[f"{name}, memory, MiB"] = process.memory_info().rss / 2**20
            found[f"{name}, descriptors"] = process.num_fds()
        found["agent 0's largest spawner, memory, MiB"] = max(_memories_mib(processes["agent 0"].children()), default=0)
        return found

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()


def _mib(paths):
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 2**20


def _memories_mib(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield process.memory_info().rss / 2**20


def _victims(chance, names):
    while True:
        yield from chance.sample(names, len(names))


def _until_under_way(anyq, job, size, part):
    ledger, whole_bytes = anyq.work / f"ledger.{job}", sum(len(str(number)) + 1 for number in range(1, size + 1))
    wait_until(lambda: ledger.exists() and ledger.stat().st_size >= part * whole_bytes, STALLED_S)


def _is_confirmed(anyq, job):
    waited = anyq("wait", "--timeout", STALLED_S, job, status=None)
    assert waited.returncode == 0 or "keep_history" in waited.stderr, waited.stderr + anyq("why", job).stdout
    return waited.returncode == 0


def _check_ledger(anyq, job, size):
    runs = Counter(map(int, anyq.lines(f"ledger.{job}")))
    wrong = {task: runs[task] for task in range(1, size + 1) if runs[task] != 1}
    assert not wrong and len(runs) == size, f"job {job}, runs by task: {dict(itertools.islice(wrong.items(), 20))}"


def soak(anyq, tasks, seed=1, on_progress=lambda findings: None):
    """Assert that each task ran once. Each job brings one kill, at a random point of its run."""
    count, chance, found = max(16, tasks // TASKS_PER_KILL), random.Random(seed), Findings()
    sizes, unfinished, finished = [(tasks + number) // count for number in range(count)], deque(), []
    with contextlib.closing(_Cast(anyq)) as cast:
        victims = itertools.chain(
            itertools.islice(_victims(chance, ["server", "server", *cast.commands]), count // 2),
            _victims(chance, ["relay 1", "relay 2", "agent 1", "agent 2"]),
        )
        while sizes or unfinished:
            while sizes and len(unfinished) < IN_FLIGHT:
                size = sizes.pop()
                unfinished.append((anyq.sh(_TASK, "--array", f"1-{size}", "--output", "/dev/null"), size))
            job, size = unfinished.popleft()
            _until_under_way(anyq, job, size, chance.random())
            if len(finished) >= count // 2:
                found.samples.append(cast.sample())
            cast.strike(victim := next(victims))
            found.kills[victim.split()[0]] += 1
            found.confirmed += size * _is_confirmed(anyq, job)
            _check_ledger(anyq, job, size)
            finished.append((job, size))
            found.tasks += size
            on_progress(found)
        cast.check()
        wait_until(lambda: sum(each["free_cpus"] for each in anyq.json("nodes")) == 6)  # No kill has cost a core.
    for job, size in finished:  # None ran again later.
        _check_ledger(anyq, job, size)
    assert "Traceback" not in (said := anyq.log() + "\n".join(anyq.lines("said"))), said[said.find("Traceback") :][
        :5000
    ]
    return found
