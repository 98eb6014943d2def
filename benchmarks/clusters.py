"""Figures that need the test bed: real Slurm, HTCondor and sshd. They are measured as its first user."""

import contextlib
import functools
import json
import os
import pwd
import shlex
import statistics
import subprocess
import threading

import psutil

from anyq.client.api import Client
from anyq.formats import command_job
from benchmarks import peers
from benchmarks.harness import SLOTS, anyq, apart, compare, in_turns, seconds, server
from benchmarks.local import TASKS, sweep
from tests import testbed

ROUND_TRIPS = 500


def as_user(variables, measure, *arguments):
    account = pwd.getpwnam(testbed.USER)
    os.setgid(account.pw_gid), os.setuid(account.pw_uid), os.chdir("/tmp")
    path = f"{os.environ['PATH'].partition(':')[0]}:{variables['PATH']}"
    os.environ.update(variables | {"PATH": path, "HOME": account.pw_dir, "USER": testbed.USER})
    return measure(*arguments)


def pool(kind, **settings):
    settings = {"kind": kind, "mode": "pilot", "pilot_cpus": SLOTS, "max_pilots": 1, "pilot_idle": 1, **settings}
    return "[pools.cluster]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


@contextlib.contextmanager
def warm(config):
    with server(config) as home:
        os.chdir(home)
        lease = anyq("lease", "create", "--cpus", SLOTS, "--time", "30m").strip()
        testbed.wait_until(lambda: json.loads(anyq("lease", "list", "--json"))[0]["connected_cpus"])
        try:
            yield home
        finally:
            anyq("lease", "release", lease)
            testbed.wait_until(lambda: json.loads(anyq("lease", "list", "--json"))[0]["state"] == "released")


def through_pilots(kind):
    with server(pool(kind)):
        anyq("pools")
        rate = TASKS / seconds(sweep, TASKS)
        testbed.wait_until(lambda: not json.loads(anyq("pools", "--json"))[0]["pilots"]["running"])
        return rate


def directly(kind):
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
    with testbed.shared_folder() as folder:
        if kind == "slurm":  # The partition has 8 cores.
            command = ["sbatch", "--parsable", "-p", "short", "-a", "1-200", "-o", "/dev/null", "--wrap", "/bin/true"]
            return 200 / seconds(lambda: run(command) and testbed.wait_until(lambda: not run(["squeue", "-h"]).stdout))
        lines = f"executable = /bin/true\nshould_transfer_files = NO\nlog = {folder}/log\nqueue 1000\n"
        return 1000 / seconds(lambda: run(["condor_submit"], input=lines) and run(["condor_wait", f"{folder}/log"]))


def pilots(rounds):
    """/bin/true tasks a second on 8 cores of a pool, from submission to the last result, pilot start included"""
    for kind in ("slurm", "htcondor"):
        with testbed.started(kind) as bed:
            ways = {f"{kind} through a pilot": through_pilots, f"{kind} directly": directly}
            rates = in_turns(
                {name: functools.partial(apart, as_user, bed.env, way, kind) for name, way in ways.items()}, rounds
            )
        ours, theirs = rates.values()
        compare("pilots / directly", ours / theirs, "25 or more")


def median_ms(call):
    for _ in range(50):
        call()
    return 1000 * statistics.median(seconds(call) for _ in range(ROUND_TRIPS))


def our_round_trip():
    with warm(pool("slurm")), contextlib.closing(Client()) as client:

        def call():
            spec, _ = command_job(["/bin/true"], {"output": os.devnull}, "/tmp", os.environ)
            assert client.submit(spec, wait_s=60)["status"]["state"] == "done"

        return median_ms(call)


def parsl_round_trip():
    with peers.parsl_app() as app:
        return median_ms(lambda: app().result())


def round_trip(rounds):
    """milliseconds for one /bin/true on a warm pilot, through the client library"""
    with testbed.started("slurm") as bed:
        ways = {"anyq": our_round_trip, "Parsl": parsl_round_trip}
        times = in_turns({name: functools.partial(apart, as_user, bed.env, way) for name, way in ways.items()}, rounds)
    compare("anyq / Parsl", times["anyq"] / times["Parsl"], "0.5 or less")


def peak_growth_mib(processes, action):
    before, peak, is_done = sum(each.memory_info().rss for each in processes), [0], threading.Event()

    def watch():
        while not is_done.wait(0.05):
            peak[0] = max(peak[0], sum(each.memory_info().rss for each in processes) - before)

    threading.Thread(target=watch).start()
    try:
        action()
    finally:
        is_done.set()
    return peak[0] / 2**20


def measure_staging(slurm_conf, there, rounds):
    ssh = ["-F", os.environ["TESTBED_SSH_CONFIG"]]
    config = pool("slurm", ssh="cluster", ssh_options=ssh, folder=there, setup=[f"export SLURM_CONF={slurm_conf}"])
    shell = functools.partial(subprocess.run, shell=True, check=True, capture_output=True)
    with warm(config) as home:
        growths, turn = [], iter(range(1, 1000))
        processes = [psutil.Process(json.loads(anyq("server", "status", "--json"))["pid"])]

        def renew():
            """Other content each time, so that the cache is no help."""
            number = next(turn)
            with open(home / "big", "ab") as file:
                file.write(bytes(number))
            (home / "small/0").write_bytes(bytes(number))
            os.sync()
            return number

        def ours(name):
            renew()
            took = []
            growths.append(
                peak_growth_mib(processes, lambda: took.append(seconds(anyq, "run", "--input", name, "--", "true")))
            )
            return took[0]

        shell("head -c 1G /dev/urandom > big && mkdir small")
        for number in range(10_000):
            (home / f"small/{number}").write_bytes(os.urandom(1000))
        remote = shlex.join(
            ["ssh", *ssh, "-o", "ControlMaster=auto", "-o", f"ControlPath={home}/mux", "-o", "ControlPersist=60"]
        )
        shell(f"{remote} cluster true")
        copy = f"{remote.replace('ssh', 'scp', 1)} -O big cluster:{there}/big"
        times = in_turns(
            {
                "1 GiB, anyq run --input": lambda: ours("big"),
                "1 GiB, scp": lambda: seconds(shell, f"{copy}{renew()}"),
                "10,000 files, anyq run --input": lambda: ours("small"),
                "10,000 files, tar over ssh": lambda: seconds(
                    shell, f"tar c small | {remote} cluster 'tar x -C {there} --one-top-level={renew()}'"
                ),
                "MiB more in the server, at its peak": lambda: max(growths),
            },
            rounds,
        )
        shell(f"{remote} -O exit cluster")
    big, scp, small, tar, _ = times.values()
    compare("anyq's speed / scp's", scp / big, "0.5 or more")
    compare("anyq's time / tar's", small / tar, "2 or less")


def staging(rounds):
    """seconds to run a task with new inputs on a warm remote pilot, and to copy the same files by hand"""
    with (
        testbed.started("slurm") as slurm,
        testbed.started("sshd", local_conf="quiet") as sshd,
        testbed.shared_folder("tbuser3") as there,
    ):
        apart(as_user, sshd.env, measure_staging, slurm.env["SLURM_CONF"], str(there), rounds)
