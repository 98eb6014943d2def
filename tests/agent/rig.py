"""A real agent, from its zipapp, and a server that only passes on orders and collects reports."""

import contextlib
import json
import os
import re
import select
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from anyq.agent import cgroups

PATIENCE_S = 20
OLDEST_PYTHON = "/opt/testbed/python3.9/bin/python"
PYTHON = OLDEST_PYTHON if os.path.exists(OLDEST_PYTHON) else sys.executable

# Pieces of tasks. Each runs in the rig's folder, with its attempt as $ANYQ_TASK_ID.
READY = "touch ready.$ANYQ_TASK_ID"
UNTIL_RELEASED = "until [ -e go.$ANYQ_TASK_ID ]; do sleep 0.02; done"
WAITS = f"{READY}; {UNTIL_RELEASED}"


class Rig:
    def __init__(self, folder: Path, bundle: str, terms=None, prefix=()):
        """`prefix` is a command that starts the agent, such as `prlimit`."""
        self.prefix = prefix
        self.terms, self.host_busy = terms, None
        self.folder, self.bundle, self.instance = folder, bundle, os.urandom(6).hex()
        self.listener = socket.socket(socket.AF_UNIX)
        with contextlib.chdir(folder):  # The whole path may be too long for a socket.
            self.listener.bind("socket")
        self.listener.listen()
        self.listener.settimeout(PATIENCE_S)
        self.reports, self.ends, self.closed = [], {}, Counter()
        self.started, self.returned, self.suspended = set(), [], []
        self.barriers = 0
        self.start_agent()

    def start_agent(self):
        arguments = ["agent", self.folder / "socket", self.folder / "agent", self.instance, "pool", "node"]
        command = [*self.prefix, PYTHON, "-I", "-S", self.bundle, *arguments]
        self.agent = subprocess.Popen(command, env={"RIG": self.instance})
        self._accept()

    def kill_agent(self):
        self.agent.kill()
        self.agent.wait()
        self.link.close()

    def restart_agent(self):
        self.kill_agent()
        self.start_agent()

    def reconnect(self):
        self.link.close()
        self._accept()

    def spawner_of(self, attempt):
        members = self.processes(attempt)
        return min(members, key=lambda each: (each.create_time(), each.pid)).parent()

    def kill_spawner_of(self, attempt):
        process = self.spawner_of(attempt)
        process.kill()
        self.until(lambda: state(process) in (None, psutil.STATUS_ZOMBIE))

    def send(self, **orders):
        self.link.sendall(json.dumps({"epoch": 1, "received": 0, "confirmed": 0, **orders}).encode() + b"\n")

    def assign(self, attempts, script, /, shape="small", slots=1, gpus=0, exclusive=False, command=None, **recipe):
        command = {"argv": ["/bin/sh", "-c", _literal(script)], "cwd": str(self.folder), **(command or {})}
        environment = {"PATH": os.defpath, "RIG_TASK": self.instance, **recipe.pop("environment", {})}
        recipe = {"logs": "", **recipe, "job": 1, "alias": 1, "command": command, "environment": environment}
        tasks = [[each, each, each, 0, None] for each in attempts]
        opened = {shape: [slots, gpus, exclusive]} if slots else {}
        self.send(recipes={"key": recipe}, assign=[[shape, "key", tasks]], open=opened)

    def run(self, attempt, script=WAITS, **options):
        self.assign([attempt], script, **options)
        self.until_ready(attempt)

    def suspend(self, attempt):
        answers = self.suspended.count(attempt)
        self.send(suspend=[attempt])
        self.until(lambda: self.suspended.count(attempt) > answers)

    def release(self, attempt):
        (self.folder / f"go.{attempt}").touch()

    def has(self, name):
        return (self.folder / name).exists()

    def until_ready(self, attempt):
        self.until(lambda: self.has(f"ready.{attempt}"))

    def end_of(self, attempt):
        self.until(lambda: attempt in self.ends)
        return self.ends[attempt]

    def outcome_of(self, attempt):
        return self.end_of(attempt)[1]

    def catch_up(self):
        """Return when the agent has acted on every order so far, and reported it."""
        self.barriers += 1
        shape = f"barrier {self.barriers}"
        self.send(open={shape: [1, 0, False]})
        self.until(lambda: self.closed[shape])

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain, after {self.reports[-5:]}"
            if self.link.fileno() < 0:
                time.sleep(0.01)
            elif b"\n" in self.incoming or select.select([self.link], [], [], 0.01)[0]:
                self._take(self._receive().get("report"))

    def processes(self, attempt):
        return self._own("ANYQ_ATTEMPT", f"{self.instance}-{attempt}")

    def is_stopped(self, attempt):
        """A parent in vfork sleeps for as long as its child is stopped."""
        states = {state(each) for each in self.processes(attempt)}
        return psutil.STATUS_STOPPED in states and states <= {psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP}

    def cgroups_of(self, attempt):
        """The folders that the agent has made for it, by controller."""
        lines = Path(f"/proc/{self.processes(attempt)[0].pid}/cgroup").read_text()
        name = re.search(r"anyq-\w+/\w+", lines)[0]
        return {each: Path(home, name) for each, (home, _) in cgroups.own_folders().items()}

    def close(self):
        self.kill_agent()
        self.listener.close()
        tree = cgroups.Tree(str(self.folder / "agent"), cgroups.own_folders())
        for cell in {each.name for path in tree.places for each in Path(path).iterdir() if each.is_dir()}:
            tree.child(cell).kill()
        while left := self._own("RIG") + self._own("RIG_TASK"):
            for each in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        self.until(lambda: not tree.members())
        tree.leave()

    def _own(self, variable, value=None):
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                if (process := psutil.Process(pid)).environ().get(variable) == (value or self.instance):
                    found.append(process)
        return found

    def _accept(self):
        self.link, self.incoming = self.listener.accept()[0], b""
        self.link.settimeout(PATIENCE_S)
        self.hello = self._receive()
        self.holdings = self.hello["holdings"]
        self.ends |= {end[0]: end for end in self.holdings["ended"]}
        self.send(gpus=["0"], grace_s=None, **({"terms": self.terms} if self.terms else {}))

    def _receive(self):
        while b"\n" not in self.incoming:
            data = self.link.recv(2**16)
            assert data, "the agent hung up"
            self.incoming += data
        line, _, self.incoming = self.incoming.partition(b"\n")
        return json.loads(line)

    def _take(self, report):
        """A heartbeat has none, and a report leaves out what is empty."""
        if report is None:
            return
        report = {"host_busy": None, "started": [], "ended": [], "closed": {}, "returned": [], "suspended": []} | report
        self.reports.append(report)
        self.host_busy = report["host_busy"]
        self.started |= {attempt for attempt, _ in report["started"]}
        self.ends |= {end[0]: end for end in report["ended"]}
        self.closed.update(report["closed"])
        self.returned += report["returned"]
        self.suspended += report["suspended"]


def state(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status()


def _literal(text):
    return text.replace("{", "{{").replace("}", "}}")
