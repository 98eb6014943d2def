import argparse
import compileall
import os
import subprocess
import sys
from pathlib import Path

import anyq
from benchmarks import (
    clusters,
    commands,
    dags,
    dispatch,
    draining,
    functions,
    isolation,
    laboratory,
    lending,
    listings,
    local,
    page,
    queueing,
    readers,
    relayed,
    simulation,
    slurm_commands,
    soaking,
    stores,
)
from benchmarks.big_site import ADS
from benchmarks.harness import TRACES

suites = [local.tasks, local.array, local.submit, dispatch.dispatch, dispatch.delay, isolation.scavenger]
suites += [functions.functions, dags.dag, readers.readers, listings.listings, page.page, lending.lending]
suites += [slurm_commands.slurm_commands, soaking.soak, queueing.ways_in]
if TRACES.is_dir():
    suites += [simulation.traces, simulation.simulate, draining.draining]
if ADS.is_dir():
    suites += [commands.commands]
if os.geteuid() == 0:  # The test bed needs root.
    suites += [clusters.pilots, clusters.round_trip, clusters.staging, isolation.switching, stores.stores]
if os.geteuid() == 0 and ADS.is_dir():
    suites += [laboratory.laboratory, laboratory.separate_jobs, laboratory.growth, relayed.relayed]
SUITES = {suite.__name__: suite for suite in suites}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        # Some peers listen on every address, without authentication, so everything gets a network of its own.
        user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        os.execvp("unshare", ["unshare", "--net", *user, sys.executable, "-m", "benchmarks", "--inside", *sys.argv[1:]])
    for command in ("link set lo up", "address add 127.0.0.2/8 dev lo"):  # With one address, getaddrinfo finds none.
        subprocess.run(["ip", *command.split()], check=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # For the peers' workers.
    compileall.compile_dir(Path(anyq.__file__).parent, quiet=1)
    for name in arguments.suites or SUITES:
        print(f"\n{name}: {SUITES[name].__doc__}", flush=True)
        SUITES[name](arguments.rounds)


if __name__ == "__main__":
    main()
