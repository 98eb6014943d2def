"""A long queue on a real server: separate jobs submitted and listed, and a restart."""

import contextlib
import json
import logging
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

import anyq as api
from anyq.client.api import Client
from benchmarks.big_site import POOL, spec_of
from benchmarks.harness import anyq, in_turns, seconds, server
from tests.testbed import wait_until

NO_NODES = f'[pools.{POOL}]\nkind = "agents"\n'
# It has all that any kind of job asks for.
ONE_NODE = """[pools.here]
kind = "local"
cpus = 8
memory = "64G"
disk = "100G"
[pools.here.attributes]
Arch = "X86_64"
OpSysName = "AlmaLinux"
OpSysMajorVer = 9
has_avx2 = true
Repositories = "exp0,exp1,exp2,exp3,exp4,exp5,exp6,exp7"
Rack = 0
Mips = 27000
JavaVersion = "1.8.0_402"
"""


def rows(laboratory):
    """A tenth of the tasks, as separate jobs of one user: each has a kind and an argument of its own."""
    kinds, count = laboratory.job_kinds(), laboratory.tasks // 10
    return [("user0", "group0", kinds[number * len(kinds) // count], number) for number in range(count)]


def _submit(client, jobs):
    by_kind = {}
    for _, _, kind, argument in jobs:
        by_kind.setdefault(kind, []).append(["/bin/sleep", str(1000 + argument)])
    for kind, commands in by_kind.items():
        client.submit_each(spec_of(kind, 1), commands)


def _process():
    return psutil.Process(json.loads(anyq("server", "status", "--json"))["pid"])


def _cpu_s(process):
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def _commands_cpu_s():
    return sum(psutil.Process().cpu_times()[2:4])


def _running(client):
    return client.call("GET", "/jobs", states=["running"], limit=8)["items"]


def queue(laboratory):
    """Figures by name."""
    jobs, figures = rows(laboratory), {}
    with server(NO_NODES) as home:
        with contextlib.closing(Client()) as client:
            process = _process()
            before, cpu_s, start = process.memory_info().rss, _cpu_s(process), time.perf_counter()
            _submit(client, jobs)
            figures["submit, s"] = time.perf_counter() - start
            figures["submit, the server's CPU s"] = _cpu_s(process) - cpu_s
            figures["added memory, MiB"] = (process.memory_info().rss - before) / 2**20
            cpu_s, start = _cpu_s(process) + _commands_cpu_s(), time.perf_counter()
            listed = anyq("jobs", "--all")
            figures["list, s"] = time.perf_counter() - start
            figures["list, CPU s"] = _cpu_s(process) + _commands_cpu_s() - cpu_s
            assert listed.count("\n") == len(jobs) + 1
            for kind in (kinds := laboratory.job_kinds()):
                client.submit(spec_of(kind, (laboratory.tasks - len(jobs)) // len(kinds), ["/bin/sleep", "1000"]))
        anyq("server", "stop")
        (home / "anyq.toml").write_text(ONE_NODE)
        began_at = time.time()
        anyq("server", "start")
        with contextlib.closing(Client()) as client:
            started_at = min(job["started_at"] for job in wait_until(lambda: _running(client)))
            figures["from a restart to the first task, s"] = started_at - began_at
            figures["from a restart to the first task, CPU s"] = _cpu_s(_process())
            anyq("drain", "--evict", client.call("GET", "/server")["host"])
            wait_until(lambda: not _running(client))
    return figures


def _commands(count):
    return [["/bin/sleep", str(1000 + each)] for each in range(count)]


def _at_once(count, _):
    api.submit_each(_commands(count))


def _one_by_one(count, _, threads=1):
    with ThreadPoolExecutor(threads) as callers:
        list(callers.map(api.submit, _commands(count)))


def _from_a_list(count, home):
    (home / "list.txt").write_text("".join(f"{1000 + each}\n" for each in range(count)))
    (home / "job.sub").write_text(f"executable = /bin/sleep\narguments = $(Item)\nqueue from {home}/list.txt\n")
    anyq("submit", home / "job.sub")


def _file_by_file(count, home):
    for number in range(count):
        (home / f"{number}.sh").write_text(f"#!/bin/sh\nsleep {1000 + number}\n")
    subprocess.run("ls *.sh | xargs -n 1 -P 2 anyq submit", shell=True, cwd=home, check=True, capture_output=True)


def ways_in(rounds):
    """jobs a second that go in, by each of the ways that users have"""
    logging.getLogger("anyq").setLevel(logging.ERROR)  # No pool can run them.

    def rate(submit, count, *more):
        def measure():
            with server(NO_NODES) as home:
                return count / seconds(submit, count, home, *more)

        return measure

    ways = {
        "100,000 rows of a submit file, as one job": rate(_from_a_list, 100_000),
        "100,000 by anyq.submit_each": rate(_at_once, 100_000),
        "2,000 by anyq.submit, in 8 threads": rate(_one_by_one, 2000, 8),
        "2,000 by anyq.submit, in turn": rate(_one_by_one, 2000),
        "100 files, by two commands at a time": rate(_file_by_file, 100),
    }
    in_turns(ways, rounds)
