"""A shared server on two hosts. A host here is a namespace with its own name, and an address on loopback."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import databases, testbed
from tests.signin.certificates import certificate
from tests.system.service import ANA, FARM, Service
from tests.system.user import ANYQ, running
from tests.testbed import wait_until

ADDRESSES = {"one": "127.0.0.2", "two": "127.0.0.3"}
HOSTS = "127.0.0.1 localhost\n" + "".join(f"{address} anyq.test {host}\n" for host, address in ADDRESSES.items())
NOTED = 'echo "$ANYQ_JOB_ID.$ANYQ_TASK_ID" >> ran'
ON_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && account=$3 && shift 3 && exec setpriv --reuid "$account" --regid "$account" --clear-groups "$@"'  # noqa: E501


def on_host(host, person, *arguments, env=None, program=ANYQ):
    (hosts := person.root / f"hosts.{host}").write_text(HOSTS)
    command = ["unshare", "--uts", "--mount", "sh", "-c", ON_HOST, "-", host, hosts, person.account or "root", program]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, "cwd": person.work}
    return subprocess.Popen([*command, *map(str, arguments)], env=person.env | (env or {}), **options)


def output_of(process):
    with running(process):
        text = process.communicate(timeout=80)[0]
    assert process.returncode == 0
    return text


def free_port():
    with socket.create_server(("127.0.0.2", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Outage:
    """In seconds from the fault."""

    accepted_s: float  # Until a new job was accepted.
    crowded_s: float  # The part of that in which any process on this machine had to wait for a core or a disk.
    rejoined_s: float  # Until both agents were connected.


def _crowded_s():
    """A running total. A kernel that keeps none gets the benefit of the doubt."""
    try:
        lines = [Path("/proc/pressure", each).read_text().splitlines()[0] for each in ("cpu", "io")]
    except OSError:
        return time.monotonic()
    return sum(int(line.rpartition("=")[2]) for line in lines) / 1e6 + psutil.cpu_times().steal


class Pair(Service):
    """Its user, its relay and its agents know only the name. One agent is behind the relay."""

    def __init__(self, stack, postgresql):
        testbed.require_namespaces()
        super().__init__(stack, "")
        self.servers, self.expected, url = {}, [], databases.create(postgresql)
        door, https, relay = (free_port() for _ in range(3))
        authority, key = certificate(self.folder, "server")
        self.server.mkdir(self.server.home / "state")
        for host, address in ADDRESSES.items():
            home = self.server.mkdir(self.server.root / host)
            (home / "state").symlink_to(self.server.home / "state")
            (home / "anyq.toml").write_text(
                f'[server]\nshared = true\nsocket = "{self.socket}.{host}"\nstore = "{url}"\nname = "anyq.test"\n'
                f'listen = "{address}:{door}"\nadministrators = ["{ANA}"]\nrequests_per_second = 0\n'
                f'https = {{ listen = "{address}:{https}", certificate = "{authority}", key = "{key}" }}\n{FARM}'
            )
        self.start_on("one")
        self.ana.env["ANYQ_SERVER"] = self.root.env["ANYQ_SERVER"] = f"{self.socket}.one"
        wait_until(lambda: "serving" in self.server.log())
        self.start_on("two")
        self.instance = self._instance()
        self.root("token", "agent.pyz")
        self.root("token", "relay.pyz", "--relay")
        stack.callback(self.root.leave)
        for host, arguments in {
            "rack": ["relay.pyz", "--listen", f"one:{relay}"],
            "near": ["agent.pyz", "--cpus=2", "--folder", self.root.home / "near"],
            "far": ["agent.pyz", "--cpus=2", "--folder", self.root.home / "far", "--via", f"one:{relay}"],
        }.items():
            stack.enter_context(running(on_host(host, self.root, "-I", "-S", *arguments, program=sys.executable)))
        self.ana.env |= {"ANYQ_TOKEN": self.ana("token", "create").stdout.strip(), "ANYQ_CA_FILE": str(authority)}
        self.ana.env["ANYQ_SERVER"] = f"https://anyq.test:{https}"

    def start_on(self, host):
        process = on_host(
            host, self.server, "server", "start", "--foreground", env={"ANYQ_HOME": str(self.server.root / host)}
        )
        self.servers[host] = self.stack.enter_context(running(process))

    def command(self, *arguments):
        return on_host("desk", self.ana, *arguments)

    def status(self):
        return json.loads(output_of(self.command("server", "status", "--json")))

    def _submit(self, tasks, code):
        job = int(output_of(self.command("submit", "--array", f"1-{tasks}", "--", "sh", "-c", code)))
        self.expected.extend(f"{job}.{task}" for task in range(1, tasks + 1))
        return job

    def under_load(self, fault, active, standby):
        """Return when the jobs from before and after the fault are done."""
        wait_until(
            lambda: (now := self.status())["standbys"] == [standby] and (now["host"], len(now["agents"])) == (active, 2)
        )
        done = len(self.ana.lines("ran"))
        # The last tasks wait, so that the fault cannot come after the job's end.
        job = self._submit(300, f"{NOTED}; while [ $ANYQ_TASK_ID -gt 290 -a ! -e go.$ANYQ_JOB_ID ]; do sleep 0.1; done")
        waits = [self.command("wait", job)]
        # This one follows the job from the standby's own host.
        waits += [on_host(standby, self.ana, "wait", job, env={"ANYQ_SERVER": f"{self.socket}.{standby}"})]
        wait_until(lambda: len(self.ana.lines("ran")) > done + 60)
        began_at, crowded_s = time.monotonic(), _crowded_s()
        fault()
        self.ana.write(f"go.{job}", "")
        later = self._submit(5, NOTED)
        accepted_s, crowded_s = time.monotonic() - began_at, _crowded_s() - crowded_s
        wait_until(lambda: len(self.status()["agents"]) == 2)
        outage = Outage(accepted_s, crowded_s, time.monotonic() - began_at)
        for each in (*waits, self.command("wait", later)):
            output_of(each)
        return outage
