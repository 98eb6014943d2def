"""A person with their own anyq, who types commands and reads what they print."""

import contextlib
import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests import databases, testbed
from tests.testbed import wait_until

ANYQ = str(Path(sys.executable).with_name("anyq"))
LOCAL = '[pools.here]\nkind = "local"\ncpus = 4\nmemory = "4G"\n'
AGENTS = '[server]\nlisten = "127.0.0.1"\n[pools.lab]\nkind = "agents"\n'
# Notes each start, and then waits for leave to end.
GATED = 'echo "$ANYQ_TASK_ID" >> starts; until [ -e go ]; do sleep 0.05; done; echo "$ANYQ_TASK_ID" >> ends'
_REQUEST = """
import http.client, socket, sys
connection = http.client.HTTPConnection("anyq")
connection.sock = socket.socket(socket.AF_UNIX)
connection.sock.connect(sys.argv[1])
connection.request(sys.argv[2], sys.argv[3], sys.stdin.buffer.read())
reply = connection.getresponse()
print(reply.status, reply.read().decode())
"""


def batch_pool(kind, name=None, **settings):
    settings = {"kind": kind, "mode": "forward", "poll_interval": 0.5, **settings}
    return f"[pools.{name or kind}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


class User:
    def __init__(self, folder, config, beds=(), account=None):
        """With `beds`, the person is the test bed's user and has those systems' commands."""
        self.account = account or (testbed.USER if beds else None)
        self.who = testbed.as_user(self.account) if self.account else {}
        self.root, self.store = folder, None
        self.home, self.work, self.bin = (self.mkdir(folder / name) for name in ("home", "work", "bin"))
        self.env = {"HOME": pwd.getpwnam(self.account).pw_dir if self.account else str(folder), "LANG": "C.UTF-8"}
        for bed in beds:
            self.env |= bed.env
        paths = [str(self.bin), *(bed.env["PATH"] for bed in beds), "/usr/bin:/bin"]
        self.env |= {"PATH": ":".join(paths), "ANYQ_HOME": str(self.home)}
        if not beds:  # Whatever this machine has set up must not become the default pool.
            for command in ("scontrol", "condor_config_val", "qconf", "qstat", "lsid"):
                self.shim(command, "exit 1")
        if config is not None:
            self.configure(config)

    def mkdir(self, path):
        path.mkdir()
        if self.account:
            shutil.chown(path, self.account)
        return path

    def configure(self, config):
        if self.store is None and databases.for_every_server:
            self.store = databases.create(databases.for_every_server)
        (self.home / "anyq.toml").write_text(databases.in_config(config, self.store) if self.store else config)

    def write(self, name, text, mode=0o755):
        path = self.work / name
        path.write_text(text)
        path.chmod(mode)
        return path

    def lines(self, name):
        path = self.work / name
        return path.read_text().splitlines() if path.exists() else []

    def shim(self, command, body):
        """Put a script in front of a real command, which it finds as $real."""
        real = shutil.which(command, path=self.env["PATH"].partition(":")[2])
        (self.bin / command).write_text(f"#!/bin/sh\nreal={real}\nwork={self.work}\n{body}\n")
        (self.bin / command).chmod(0o755)

    def start(self, *arguments, cwd=None, env=None, prefix=(), **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [*prefix, ANYQ, *map(str, arguments)]
        text = {"encoding": "utf-8", "errors": "surrogateescape"}
        return subprocess.Popen(
            command, cwd=cwd or self.work, env=self.env | (env or {}), **text, **streams, **self.who
        )

    def __call__(self, *arguments, status=0, **options):
        """Run a command, and check its exit status unless that is None."""
        with self.start(*arguments, **options) as process:
            try:
                out, err = process.communicate(timeout=200)
            finally:
                process.kill()
        assert status in (None, process.returncode), f"anyq {arguments}: status {process.returncode}\n{out}{err}"
        assert "Traceback" not in err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)

    def call(self, method, target, content=None):
        """The status and the answer of one request to ANYQ_SERVER's socket, with none of the client's care."""
        done = subprocess.run(
            [sys.executable, "-c", _REQUEST, self.env["ANYQ_SERVER"], method, target],
            input=json.dumps(content).encode(),
            capture_output=True,
            check=True,
            cwd="/",
            **self.who,
        )
        status, _, answer = done.stdout.partition(b" ")
        return int(status), json.loads(answer)

    def submit(self, *arguments, **options):
        return int(self("submit", *arguments, **options).stdout)

    def sh(self, code, *options):
        return self.submit(*options, "--", "sh", "-c", code)

    def finish(self, *jobs, status=0):
        assert "timed out after" not in self("wait", "--timeout", 180, *jobs, status=status).stderr
        return self.json("show", jobs[-1])

    def until(self, job, condition):
        """Return `show` once it meets the condition."""
        return wait_until(lambda: condition(view := self.json("show", job)) and view)

    def until_running(self, job, count=1):
        return self.until(job, lambda view: view["counts"].get("running") == count)

    def until_state(self, job, state):
        return self.until(job, lambda view: view["state"] == state)

    def until_why(self, job, words):
        return wait_until(lambda: words in (said := self("why", job).stdout) and said)

    def server(self):
        return self.json("server", "status")

    def kill_server(self):
        kill(self.server()["pid"])

    def log(self):
        path = self.home / "state" / "server.log"
        return path.read_text() if path.exists() else ""

    def processes(self):
        """All that this person's commands have led to."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ANYQ_HOME") == self.env["ANYQ_HOME"] and is_alive(process.pid):
                    found.append(process)
        return found

    def leave(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(*pids):
    for number in (signal.SIGSTOP, signal.SIGKILL):  # None sees another go first.
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
    wait_until(lambda: not any(map(is_alive, pids)))


@contextlib.contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def agent(anyq, name, *options):
    return running(anyq.start("agent", "--name", name, "--cpus", 2, *options, stderr=subprocess.DEVNULL))


def count_submissions(anyq):
    """From now on, `anyq.lines("submissions")` has a line for each native job."""
    for command in ("sbatch", "condor_submit", "qsub"):
        anyq.shim(command, f'echo {command} >> "$work/submissions"; exec $real "$@"')


def pilot_pool(kind, name=None, **settings):
    return batch_pool(kind, name, **{"mode": "pilot", "pilot_idle": 2, **settings})
