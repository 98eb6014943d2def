"""A job step on one node: some ranks of one command, on a share of the task's cores and GPUs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import IO

from anyq.agent.imitations import IN_STEP, STEPS, SUPERVISOR, WHOLE_NODE

_NO_ARRAY_INDEX = "4294967294"
_PASSED_ON = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_AWAITED = {signal.SIGCHLD, signal.SIGALRM, *_PASSED_ON}
# Steps lock bytes of one file: the first for their turn to choose, and then one for each core and each GPU.
_TURN, _CORES, _GPUS = 0, 1, 2**20
_RETRY_S = 0.05
_CANNOT_RUN = 2  # What Slurm's srun exits with: ENOENT.


class StepFailed(Exception):
    pass


def file_name(pattern: str, of_rank: dict[str, str]) -> str:
    """Without `of_rank`, only the job's ids are filled in, and it is still a pattern."""
    job = os.environ["SLURM_JOB_ID"]
    values = {
        "j": job,
        "A": os.environ.get("SLURM_ARRAY_JOB_ID", job),
        "a": os.environ.get("SLURM_ARRAY_TASK_ID", _NO_ARRAY_INDEX),
        "J": f"{job}.{of_rank.get('s', '%s')}",
        "x": os.environ.get("SLURM_JOB_NAME", "").replace("%", "%" if of_rank else "%%"),
        **of_rank,
    }

    def filled(found: re.Match[str]) -> str:
        value = values.get(found[2], found[0])
        return value.zfill(min(int(found[1] or 0), 10)) if value.isdigit() else value

    if "\\" in pattern:
        return pattern.replace("\\", "") if of_rank else pattern
    return re.sub("%([0-9]{0,9})(.)", filled, pattern)


class Step:
    def __init__(self, ranks: int, cpus_per_rank: int) -> None:
        self.ranks, self.cpus_per_rank = ranks, cpus_per_rank
        self.gpus: int | None = None
        self.gpus_per_rank = 0
        self.wait_s = 0  # For the other ranks, once one has ended. 0 is without limit.
        self.shares = self.overcommits = self.appends = self.has_labels = self.ends_at_failure = False
        self.streams: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self._job, self._node = os.environ["SLURM_JOB_ID"], os.environ.get("SLURMD_NODENAME", "")
        self._ledger = os.open(os.environ[STEPS], os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._number = 0
        self._files: dict[str, int] = {}
        self._pumps: list[threading.Thread] = []

    def run(self, command: list[str]) -> int:
        """The highest status of any rank."""
        devices = self._take_share()
        os.write(self._ledger, b".")
        self._number = os.lseek(self._ledger, 0, os.SEEK_CUR) - 1
        program = shutil.which(command[0], path=f"{os.environ.get('PATH', os.defpath)}:.")
        if program is None:
            print(f"srun: error: execve(): {command[0]}: No such file or directory", file=sys.stderr)
            return _CANNOT_RUN
        children: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(self.ranks):
                children.append(self._start(program, command, rank, devices))
        except OSError:
            for child in children:
                child.kill()
            raise
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)  # Before threads, which inherit it.
        if inputs := [child.stdin for child in children if child.stdin]:
            threading.Thread(target=_broadcast, args=(self._input(0), inputs), daemon=True).start()
        for pump in self._pumps:
            pump.start()
        self._wait(children)
        return self._verdict([child.returncode for child in children])

    def _take_share(self) -> list[str] | None:
        """Wait until other steps leave enough, and return this one's GPUs if it has not all of them."""
        cores = int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
        cores = max(cores, len(os.sched_getaffinity(0))) if WHOLE_NODE in os.environ else cores
        devices = [each for each in os.environ.get("ANYQ_GPUS", "").split(",") if each]
        wanted, refusal = self.ranks * (self.cpus_per_rank or 1), f"error: Unable to create step for job {self._job}"
        if wanted > cores and not self.overcommits:
            raise StepFailed(f"{refusal}: More processors requested than permitted")
        if (self.gpus or 0) > len(devices):
            raise StepFailed(f"{refusal}: Invalid generic resource (gres) specification")
        places = list(range(self.gpus or 0))
        if not self.shares:
            fcntl.lockf(self._ledger, fcntl.LOCK_EX, 1, _TURN)
            self._lock(_CORES, cores, wanted)
            places = self._lock(_GPUS, len(devices), len(places))
            fcntl.lockf(self._ledger, fcntl.LOCK_UN, 1, _TURN)
        return None if self.gpus is None else [devices[place] for place in places]

    def _lock(self, first: int, total: int, wanted: int) -> list[int]:
        held: list[int] = []
        while True:
            for place in range(total):
                if len(held) < wanted and place not in held:
                    with contextlib.suppress(BlockingIOError, PermissionError):
                        fcntl.lockf(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + place)
                        held.append(place)
            if len(held) == wanted:
                return held
            time.sleep(_RETRY_S)

    def _environment(self, rank: int, devices: list[str] | None) -> dict[str, str]:
        counts = ("NTASKS", "NPROCS", "TASKS_PER_NODE", "STEP_NUM_TASKS", "STEP_TASKS_PER_NODE")
        own = {
            **dict.fromkeys(counts, self.ranks),
            **dict.fromkeys(("PROCID", "LOCALID"), rank),
            **dict.fromkeys(("STEP_ID", "STEPID"), self._number),
            "STEP_NODELIST": self._node,
            "STEP_NUM_NODES": 1,
            "GTIDS": ",".join(map(str, range(self.ranks))),
            **({"CPUS_PER_TASK": self.cpus_per_rank} if self.cpus_per_rank else {}),
        }
        variables = self.variables | {f"SLURM_{name}": str(value) for name, value in own.items()} | {IN_STEP: "1"}
        if devices is not None:
            each = self.gpus_per_rank
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices[rank * each : (rank + 1) * each] if each else devices)
        return variables

    def _start(self, program: str, command: list[str], rank: int, devices: list[str] | None) -> subprocess.Popen[bytes]:
        out = self._output("output", rank, 1)
        err = self._output("error", rank, out if "output" in self.streams else 2)
        source = self._input(rank)
        child = subprocess.Popen(
            command,
            executable=program,
            env=self._environment(rank, devices),
            stdin=subprocess.PIPE if source == 0 and self.ranks > 1 else source,
            stdout=subprocess.PIPE if self.has_labels else out,
            stderr=subprocess.PIPE if self.has_labels else err,
        )
        label = f"{rank:{len(str(self.ranks - 1))}}: ".encode()
        for pipe, sink in ((child.stdout, out), (child.stderr, err)):
            if pipe:
                self._pumps.append(threading.Thread(target=_label, args=(pipe, sink, label), daemon=True))
        return child

    def _path(self, pattern: str, rank: int) -> str:
        values = {"s": str(self._number), "t": str(rank), "n": "0", "N": self._node, "%": "%"}
        values["u"] = os.environ.get("SLURM_JOB_USER", "")
        return os.devnull if pattern.lower() == "none" else file_name(pattern, values)

    def _chosen(self, stream: str, rank: int) -> str | None:
        """None for srun's own stream, which a number gives to that rank alone."""
        pattern = self.streams.get(stream, "all")
        if pattern.lower() == "all" or pattern == str(rank):
            return None
        return os.devnull if pattern.isdigit() else self._path(pattern, rank)

    def _input(self, rank: int) -> int:
        path = self._chosen("input", rank)
        if path is None:
            return os.dup(0) if self.streams.get("input", "").isdigit() else 0
        return os.open(path, os.O_RDONLY)

    def _output(self, stream: str, rank: int, usual: int) -> int:
        path = self._chosen(stream, rank)
        if path is not None and path not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self.appends else os.O_TRUNC)
            self._files[path] = os.open(path, flags, 0o666)
        return usual if path is None else self._files[path]

    def _wait(self, children: list[subprocess.Popen[bytes]]) -> None:
        is_timed = False
        while running := [child for child in children if child.poll() is None]:
            if self.wait_s and not is_timed and len(running) < len(children):
                is_timed = True
                signal.alarm(self.wait_s)
            number = signal.SIGKILL if self.ends_at_failure and any(child.returncode for child in children) else 0
            if not number:
                received = signal.sigwaitinfo(_AWAITED)
                # The task's supervisor signals the ranks itself.
                is_news = received.si_signo in _PASSED_ON and str(received.si_pid) != os.environ.get(SUPERVISOR)
                number = signal.SIGKILL if received.si_signo == signal.SIGALRM else received.si_signo * is_news
            for child in running if number else ():
                child.send_signal(number)
        for pump in self._pumps:
            pump.join()

    def _verdict(self, statuses: list[int]) -> int:
        for rank, status in enumerate(statuses):
            if status:
                cause = f"Exited with exit code {status}" if status > 0 else signal.strsignal(-status)
                print(f"srun: error: {self._node}: task {rank}: {cause}", file=sys.stderr)
        return max(status if status >= 0 else 128 - status for status in statuses)


def _label(pipe: IO[bytes], sink: int, label: bytes) -> None:
    with contextlib.suppress(OSError), pipe, open(sink, "wb", closefd=False) as file:
        for line in pipe:
            file.write(label + line)
            file.flush()


def _broadcast(source: int, sinks: list[IO[bytes]]) -> None:
    while data := os.read(source, 2**16):
        for sink in sinks:
            with contextlib.suppress(BrokenPipeError):
                os.write(sink.fileno(), data)
    for sink in sinks:
        sink.close()
