"""A pretended cluster for systems that cannot be installed. It is a Runner, and its jobs really run, on this host."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
from collections import Counter
from dataclasses import dataclass, field

from anyq.pools.runner import CommandMissing, Completed

MAX_JOBS = 12
SMALL = {"cpus": 4, "mem": 4096, "gpus": 0}
HOSTS = {
    "small1": SMALL,
    "small2": SMALL,
    "big1": {"cpus": 16, "mem": 16384, "gpus": 0},
    "big2": {"cpus": 16, "mem": 16384, "gpus": 2, "widget": 3, "disk": 1000},
}
QUEUES = {"short": ["small1", "small2"], "long": ["big1", "big2"], "theirs": ["big1"]}


class Complaint(Exception):
    """What a command prints on stderr before it fails."""


@dataclass
class Job:
    script: str
    options: dict
    queue: str
    chunks: list  # For each host that it needs, the amounts and the names of the hosts that would do.
    is_held: bool
    id: str = ""
    user: str = ""
    hosts: list = field(default_factory=list)
    process: subprocess.Popen | None = None
    status: int | None = None  # Negative for a signal.
    is_cancelled: bool = False

    @property
    def phase(self):
        if self.process:
            return "running" if self.status is None else "ended"
        return "ended" if self.is_cancelled else "held" if self.is_held else "pending"


def total(job, name):
    return sum(amounts.get(name, 0) for amounts, _ in job.chunks)


class OtherAccount:
    """A Runner for a stand-in's other users."""

    def __init__(self, system, user):
        self._system, self.user = system, user

    async def run(self, argv, **options):
        return await self._system.run(argv, caller=self.user, **options)


class StandIn:
    """A subclass has a method for each command, and the text of the programs that a job can call."""

    user = "ana"
    id_suffix = ""

    def __init__(self, folder):
        self.jobs, self.commands = {}, []
        self.folder = folder / "system"
        self.folder.mkdir()
        for name, code in self.programs().items():
            (self.folder / name).write_text(f"#!/bin/sh\n{code}\n")
            (self.folder / name).chmod(0o755)
        self._lock = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._lock:
            for job in self.jobs.values():
                self.cancel(job, signal.SIGKILL)

    async def run(self, argv, *, stdin="", timeout_s=None, caller=user):
        self.commands.append(list(argv))
        name, *arguments = [word for word in argv if word not in ("env", "LSB_NTRIES=1")]
        if not hasattr(self, f"do_{name}"):
            raise CommandMissing(f"cannot run {name}")
        with self._lock:
            self.stdin, self.stderr, self.caller = stdin, "", caller
            try:
                stdout = getattr(self, f"do_{name}")(*arguments)
            except Complaint as complaint:
                return Completed(255, "", f"{complaint}\n")
            self._schedule()
            return Completed(int(bool(self.stderr)), stdout, self.stderr)

    def do_id(self, option):
        assert option == "-Gn"
        return "ana physics\n"

    def directives(self, prefix, flags, valued):
        """By name, the values of the script's options. One that the manual does not have fails the test."""
        options = {}
        for line in self.stdin.split("\n"):
            if line.startswith(f"{prefix} "):
                name, *values = shlex.split(line)[1:]
                assert name in (valued if values else flags).split() and len(values) < 2, line
                options.setdefault(name, []).extend(values)
        return options

    def is_full(self):
        return sum(job.phase != "ended" for job in self.jobs.values()) >= MAX_JOBS

    def accept(self, job):
        job.id, job.user = f"{len(self.jobs) + 1}{self.id_suffix}", self.caller
        self.jobs[job.id] = job
        return job.id

    def known(self, ids, complaint):
        self.stderr += "".join(complaint.format(each) + "\n" for each in ids if each not in self.jobs)
        return [self.jobs[each] for each in ids if each in self.jobs]

    def callers(self, jobs, complaint):
        self.stderr += "".join(complaint.format(job.id) + "\n" for job in jobs if job.user != self.caller)
        return [job for job in jobs if job.user == self.caller]

    def owned_by(self, user):
        return [job for job in self.jobs.values() if user in (job.user, "all")]

    def cancel(self, job, number=signal.SIGTERM):
        if job.phase == "running":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.process.pid, number)
        job.is_cancelled |= job.phase != "ended"

    def used(self, host):
        running = (job for job in self.jobs.values() if job.phase == "running")
        return sum((Counter(job.chunks[job.hosts.index(host)][0]) for job in running if host in job.hosts), Counter())

    def _schedule(self):
        for job in self.jobs.values():
            if job.phase == "pending":
                hosts = []
                for amounts, allowed in job.chunks:
                    fitting = [
                        h for h in QUEUES[job.queue] if h in allowed and h not in hosts and self._fits(h, amounts)
                    ]
                    hosts += fitting[:1]
                if len(hosts) == len(job.chunks):
                    self._start(job, hosts)

    def _fits(self, host, amounts):
        return all(self.used(host)[name] + amount <= HOSTS[host].get(name, 0) for name, amount in amounts.items())

    def _start(self, job, hosts):
        job.hosts = hosts
        env = {"PATH": f"{self.folder}:/usr/bin:/bin", "HOSTNAME": hosts[0], **self.variables(job)}
        env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(job.chunks[0][0].get("gpus", 0))))
        job.process = subprocess.Popen(["/bin/sh", "-c", job.script], env=env, cwd="/", start_new_session=True)
        threading.Thread(target=self._reap, args=[job], daemon=True).start()

    def _reap(self, job):
        status = job.process.wait()
        with self._lock:
            job.status = status
            self._schedule()
