"""What isolation costs: a host beside a scavenger, and short tasks that are switched and confined."""

import contextlib
import multiprocessing
import os
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import SLOTS, anyq, compare, in_turns, server
from tests import testbed
from tests.system.user import AGENTS, User
from tests.testbed import wait_until

CORES = len(os.sched_getaffinity(0))
SERVE_S = 5
TASKS = 20_000
# It never suspends, so that its priority alone protects the host.
SCAVENGER = '[pools.here]\nkind = "local"\nscavenge = { max_load = 1, max_pressure = 100 }\n'


def serve(_):
    count, until = 0, time.monotonic() + SERVE_S
    while time.monotonic() < until:
        sum(range(10_000))
        count += 1
    return count / SERVE_S


def throughput():
    """Of a service that wants every core."""
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as workers:
        return sum(workers.map(serve, range(CORES)))


def throughput_beside(config):
    with server(config) as home:
        spins = 'touch "$0/spinning.$ANYQ_TASK_ID"; while :; do :; done'
        job = anyq("submit", "--array", f"1-{CORES}", "--output", "/dev/null", "--", "sh", "-c", spins, home).strip()
        try:
            wait_until(lambda: len(list(home.glob("spinning.*"))) == CORES)
            return throughput()
        finally:
            anyq("cancel", job)
            subprocess.run(["anyq", "wait", job], capture_output=True)


def scavenger(rounds):
    """requests a second of a CPU-bound host service"""
    ways = {
        "alone": throughput,
        "beside a scavenger": lambda: throughput_beside(SCAVENGER),
        "beside one without cgroups": lambda: throughput_beside(SCAVENGER + "cgroups = false\n"),
    }
    rates = in_turns(ways, rounds)
    for name in list(ways)[1:]:
        compare(f"{name} / alone", rates[name] / rates["alone"], "0.95 or more")


@contextlib.contextmanager
def agent_of(account, person):
    command = ["anyq", "agent", person.work / "agent.pyz", "--folder", person.root / "agent", "--cpus", str(SLOTS)]
    with subprocess.Popen(command, cwd="/", stderr=subprocess.DEVNULL, **testbed.as_user(account)) as process:
        try:
            yield wait_until(lambda: person.json("nodes"))[0]["enforced"]
        finally:
            process.terminate()


def task_rate(is_isolated):
    """One user's server, with an agent of root's or of his own."""
    with testbed.shared_folder() as folder:
        settings = 'memory_limit = "hard"\nmax_processes = 4096\n' if is_isolated else "cgroups = false\n"
        person = User(folder, AGENTS + settings, account=testbed.USER)
        try:
            person("token", "agent.pyz")
            with agent_of("root" if is_isolated else testbed.USER, person) as enforced:
                assert ({"user", "hard memory"} <= set(enforced)) == is_isolated, f"the agent enforces {enforced}"
                job = person.submit("--array", f"1-{TASKS}", "--output", "/dev/null", "--", "/bin/true")
                view = person.finish(job)
            return TASKS / (view["ended_at"] - view["started_at"])
        finally:
            person.leave()


def switching(rounds):
    """/bin/true tasks a second on an agent"""
    plain, isolated = "as the agent's user, without cgroups", "switched, in cgroups"
    rates = in_turns({plain: lambda: task_rate(False), isolated: lambda: task_rate(True)}, rounds)
    compare("switched / not", rates[isolated] / rates[plain], "0.5 or more")
