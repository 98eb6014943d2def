"""A private anyq to measure, and the reporting of figures."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TRACES = Path(__file__).parents[2] / "shared" / "traces"
SLOTS = 8
LOCAL = f'[pools.here]\nkind = "local"\ncpus = {SLOTS}\n'


@contextlib.contextmanager
def server(config=LOCAL):
    """Its state is on the disk that holds /var/tmp, since /tmp may be in memory, where commits cost nothing."""
    with tempfile.TemporaryDirectory(prefix="anyq-benchmark-", dir="/var/tmp") as home:
        Path(home, "anyq.toml").write_text(config)
        os.environ["ANYQ_HOME"] = home
        anyq("server", "start")
        try:
            yield Path(home)
        finally:
            anyq("server", "stop")


def anyq(*arguments):
    done = subprocess.run(["anyq", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"anyq {arguments}: {done.stderr}")
    return done.stdout


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def apart(measure, *arguments):
    """In a fresh process, so that no peer's threads outlive its turn."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def in_turns(contenders, rounds):
    """Run each once a round, so that a slow minute hits all alike. Print and return the medians."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    for name, values in figures.items():
        print(f"  {name:42}{statistics.median(values):12,.2f}   ({min(values):,.2f} to {max(values):,.2f})", flush=True)
    return {name: statistics.median(values) for name, values in figures.items()}


def compare(what, ratio, goal):
    print(f"  {what}: {ratio:.2f} (goal: {goal})", flush=True)
