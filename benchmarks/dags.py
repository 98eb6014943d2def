"""Figures for large DAGs."""

import random
import subprocess

from benchmarks.harness import anyq, compare, in_turns, seconds, server

NODES = 100_000
RUN_NODES = 10_000
SUBMIT_FILE = "executable = /bin/true\narguments = --sample $(sample)\nrequest_memory = $(memory)\n"
FILES = "output = out/$(JOB).out\nerror = out/$(JOB).err\nlog = nodes.log\n"


def write(folder, count, extra=""):
    """Each node has two of the thousand before it as parents, and one of three requests."""
    chance, lines = random.Random(1), []
    for n in range(count):
        lines += [f"JOB n{n} node.sub", f'VARS n{n} sample="s{n}" memory="{10 * (1 + n % 3)}"']
        if n >= 1000:
            lines.append(f"PARENT n{chance.randrange(n - 1000, n)} n{chance.randrange(n - 1000, n)} CHILD n{n}")
    (folder / "node.sub").write_text(f"{SUBMIT_FILE}{extra}queue\n")
    (folder / "large.dag").write_text("\n".join([*lines, "RETRY ALL_NODES 2\n"]))


def submit_in(folder, *options):
    subprocess.run(["anyq", *options, "large.dag"], cwd=folder, check=True, capture_output=True)


def dag(rounds):
    """seconds to read, check and store a DAG, and nodes run a second"""

    def accept(count):
        with server() as home:
            write(home, count, FILES)
            took = seconds(submit_in, home, "submit", "--hold")
            anyq("cancel", 1)
            return took

    def run():
        with server() as home:
            write(home, RUN_NODES)
            return RUN_NODES / seconds(submit_in, home, "run")

    large, small = f"accepting {NODES:,} nodes (goal: under 10)", f"accepting {NODES // 10:,} nodes"
    figures = {large: lambda: accept(NODES), small: lambda: accept(NODES // 10)}
    medians = in_turns(figures | {f"nodes a second, of {RUN_NODES:,}": run}, rounds)
    compare("ten times the nodes / time", medians[large] / medians[small], "about 10 or less")
