"""A large laboratory behind relays, on a real server: how quickly it answers, and what its nodes' updates cost."""

import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import uvloop

from anyq.agent import dial
from anyq.agent.service import HEARTBEAT_S
from anyq.client.api import Client
from anyq.paths import Paths
from anyq.store.database import Store
from benchmarks import filling, negotiator
from benchmarks.big_site import CORES, POOL, Laboratory, spec_of
from benchmarks.dispatch import running
from benchmarks.fleet import be_fleet, pool_expressions
from benchmarks.harness import anyq, compare, seconds

SCALE = float(os.environ.get("ANYQ_SITE_SCALE", 1))
RELAYS = 5
TIMED_S, EVERY_S = 60, 0.05  # Long enough for a lot of changed attributes to have every shape matched anew.
TASK_S, CHANGE_EVERY_S = 1800, 10  # On average, while requests are timed.
WINDOW_S = 10
PATIENCE_S = 900


def _config(laboratory):
    expressions = pool_expressions()
    pool = f'[pools.{POOL}]\nkind = "agents"\n'
    stated = f"requirements = {json.dumps(expressions.pop('Requirements'))}\n[pools.{POOL}.attributes]\n"
    stated += "".join(f"{name} = {{ expr = {json.dumps(text)} }}\n" for name, text in expressions.items())
    return '[server]\nlisten = "127.0.0.1"\n' + laboratory.config().replace(pool, pool + stated)


def _relay(stack, file):
    command = [sys.executable, "-I", "-S", file, "--listen", "127.0.0.1:0"]
    process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return psutil.Process(process.pid), ("127.0.0.1", int(process.stderr.readline().rpartition(":")[2]))


def _hold(job):
    with contextlib.closing(Client(may_start=False)) as client:
        client.act("hold", job)


class _Site:
    def __init__(self, stack, laboratory):
        self.laboratory, self.beats = laboratory, laboratory.nodes / HEARTBEAT_S
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="anyq-benchmark-", dir="/var/tmp"))
        os.environ["ANYQ_HOME"] = home
        Path(home, "anyq.toml").write_text(_config(laboratory))
        Paths().create()
        with contextlib.closing(Store(Paths().database)) as store:  # A personal server's socket knows one user only.
            uvloop.run(filling._queue(store, laboratory))
        anyq("server", "start")
        stack.callback(anyq, "server", "stop")
        anyq("token", f"{home}/relay.pyz", "--relay")
        self.client = stack.enter_context(contextlib.closing(Client(may_start=False)))
        relays, addresses = zip(*(_relay(stack, f"{home}/relay.pyz") for _ in range(RELAYS)), strict=True)
        self.server = psutil.Process(self.client.call("GET", "/server")["pid"])
        self.processes = {"server": [self.server], "matching": self.server.children(), "relays": relays}
        self._pipe, theirs = multiprocessing.Pipe()
        stack.enter_context(
            running(be_fleet, laboratory, self.client.call("POST", "/invitations", {}), addresses, theirs)
        )
        theirs.close()

    def fleet(self, **rates):
        self._pipe.send(rates or None)
        return self._pipe.recv()

    def cpu_s(self):
        return {name: sum(sum(each.cpu_times()[:2]) for each in some) for name, some in self.processes.items()}

    def fill(self):
        deadline = time.monotonic() + PATIENCE_S
        while (now := self.fleet())["running"] < self.laboratory.nodes * CORES:
            assert time.monotonic() < deadline, now
            time.sleep(1)

    def update_rate(self, kind):
        """Every node sends one a second. All the CPU time of the server, its helper and the relays is charged."""
        before, sent = self.cpu_s(), self.fleet(**{kind: self.laboratory.nodes})[kind]
        time.sleep(WINDOW_S)
        count = self.fleet(beat=0)[kind] - sent
        self._until_idle()
        spent = {name: cpu_s - before[name] for name, cpu_s in self.cpu_s().items()}
        shares = ", ".join(f"{name} {1e6 * cpu_s / count:.1f}" for name, cpu_s in spent.items())
        print(f"  {count:,} of kind {kind!r}: {count / sum(spent.values()):,.0f} a CPU-second; µs each: {shares}")
        return count / sum(spent.values())

    def _until_idle(self):
        last = -1
        while (cpu_s := sum(self.cpu_s().values())) > last + 0.05:
            last = cpu_s
            time.sleep(1.5)

    def latencies(self):
        """Tasks end and attributes change meanwhile, and one client never reads its answers.

        Each request is timed from when it was due, so a stall counts against all that it holds up.
        """
        nodes, kinds = self.laboratory.nodes, self.laboratory.job_kinds()
        self.fleet(beat=self.beats, change=nodes / CHANGE_EVERY_S, end=nodes * CORES / TASK_S)
        taken = {"submission": [], "listing of 100 jobs": []}
        with dial.at_home(f"{Paths().state}/server.sock") as deaf:
            deaf.sendall(b"GET /jobs?limit=1000&of_others=true HTTP/1.1\r\nHost: anyq\r\n\r\n" * 100)
            began_at = time.monotonic()
            for number in range(int(TIMED_S / EVERY_S)):
                spec, due_at = spec_of(kinds[number // 5 % len(kinds)], 1), began_at + number * EVERY_S
                time.sleep(max(0, due_at - time.monotonic()))
                if is_listing := number % 5 == 0:
                    self.client.call("GET", "/jobs", limit=100)
                else:
                    self.client.submit(spec)
                taken["listing of 100 jobs" if is_listing else "submission"].append(time.monotonic() - due_at)
        for name, times in taken.items():
            median, high = (1000 * statistics.quantiles(times, n=100, method="inclusive")[each] for each in (49, 98))
            print(f"  {name}, ms: median {median:.1f}, 99% {high:.1f} (goal: 50), worst {1000 * max(times):.1f}")
        print(f"  {self.fleet(beat=self.beats)['running']:,} tasks are running", flush=True)

    def drop_the_queue(self):
        """Holding it stops all matching, which is the negotiator's work and not the collector's."""
        with ThreadPoolExecutor(32) as threads:
            list(threads.map(_hold, [each["id"] for each in self.client.pages("/jobs", of_others=True)]))
        self.fleet(beat=0)
        self._until_idle()


def _collector_rate(laboratory):
    with negotiator.idle_pool(laboratory) as bed, socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        collector = negotiator._daemon(bed, "collector")
        negotiator._advertise(bed, laboratory, nowhere.getsockname()[1])
        before, turns = sum(collector.cpu_times()[:2]), max(2, 25_000 // laboratory.nodes)
        for _ in range(turns):
            command = ("condor_advertise", "-tcp", "-multiple", "UPDATE_STARTD_AD", bed.folder / "nodes.ads")
            bed.run(*command, root=True, env={"_CONDOR_SEC_CLIENT_AUTHENTICATION": "REQUIRED"})
        bed.run("condor_status", "-collector")  # It is answered after the updates.
        return turns * laboratory.nodes / (sum(collector.cpu_times()[:2]) - before)


def relayed(_rounds):
    """12,500 nodes behind 5 relays, with 100,000 tasks running and 900,000 waiting"""
    laboratory = Laboratory().scaled(SCALE)
    with contextlib.ExitStack() as stack:
        site = _Site(stack, laboratory)
        print(
            f"  {laboratory.nodes:,} nodes joined and were filled in {seconds(site.fill):.0f} s; CPU s: {site.cpu_s()}"
        )
        print(f"  the server has {site.server.memory_info().rss >> 20} MiB and {site.server.num_fds()} descriptors")
        site.latencies()
        site.drop_the_queue()
        rates = {"attribute changes": site.update_rate("change"), "heartbeats": site.update_rate("beat")}
    if os.geteuid() == 0:  # The test bed needs root.
        print(f"  condor_collector: {(theirs := _collector_rate(laboratory)):,.0f} updates a CPU-second")
        for name, ours in rates.items():
            compare(f"{name}, times the collector's rate", ours / theirs, 2)
