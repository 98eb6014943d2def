"""Figures for this machine's pool and for the command line."""

import functools
import json
import subprocess
import sys

import psutil

from benchmarks import peers
from benchmarks.harness import anyq, apart, compare, in_turns, seconds, server

TASKS = 20_000
PEER_TASKS = 4_000  # They get no faster with more.


def sweep(count):
    anyq("run", "--array", f"1-{count}", "--output", "/dev/null", "--", "/bin/true")


def tasks(rounds):
    """/bin/true tasks a second, from submission to the last result"""

    def ours():
        with server():
            return peers.rate(sweep, TASKS)

    others = {name: functools.partial(apart, measure, PEER_TASKS) for name, measure in peers.ALL.items()}
    rates = in_turns({"anyq": ours, "bare posix_spawn loop": lambda: apart(peers.bare_loop, TASKS), **others}, rounds)
    compare("anyq / fastest peer", rates["anyq"] / max(rates[name] for name in others), "4 or more")
    compare("anyq / bare loop", rates["anyq"] / rates["bare posix_spawn loop"], "0.75 or more")


def array(rounds):
    """submitting an array of 1,000,000 tasks"""
    growths = []

    def submit_once():
        with server():
            sweep(10)
            process = psutil.Process(json.loads(anyq("server", "status", "--json"))["pid"])
            before = process.memory_info().rss
            took = seconds(anyq, "submit", "--array", "1-1000000", "--output", "/dev/null", "--", "/bin/true")
            anyq("why", 2)
            growths.append((process.memory_info().rss - before) / 2**20)
            anyq("cancel", 2)
            subprocess.run(["anyq", "wait", "2"], capture_output=True)
            return took

    in_turns(
        {"seconds (goal: under 1)": submit_once, "MiB more in the server (goal: under 50)": lambda: growths[-1]}, rounds
    )


def submit(rounds):
    """milliseconds for a whole process"""
    with server() as home:
        (home / "job.sh").write_text("#!/bin/sh\n#SBATCH --time=5 --mem=100M -o /dev/null\n/bin/true\n")
        (home / "job.sub").write_text("executable = /bin/true\nrequest_memory = 100\nqueue\n")
        commands = {
            "python -c pass": [sys.executable, "-c", "pass"],
            "anyq submit -- /bin/true": ["anyq", "submit", "--output", "/dev/null", "--", "/bin/true"],
            "anyq submit job.sh": ["anyq", "submit", "job.sh"],
            "anyq submit job.sub": ["anyq", "submit", "job.sub"],
        }
        run = functools.partial(subprocess.run, cwd=home, check=True, stdout=subprocess.DEVNULL)
        times = in_turns(
            {name: lambda argv=argv: 1000 * seconds(run, argv) for name, argv in commands.items()}, 20 * rounds
        )
    compare("slowest anyq submit / python -c pass", max(times.values()) / times["python -c pass"], "under 6")
