"""Python functions through the Executor, Dask and Parsl. Each is started and warmed before the clock runs."""

import concurrent.futures
import contextlib
import functools
import os
import statistics
import time

import anyq
from benchmarks import peers
from benchmarks.harness import SLOTS, apart, compare, in_turns, seconds, server

CALLS, PEER_CALLS = 30_000, 2_000  # The peers get no faster with more.
ROUND_TRIPS = 50
LARGE_MIB, LARGE_CALLS = 16, 8
FIGURES = (
    "calls a second, of a small function",
    "milliseconds for one call",
    f"MiB a second, in arguments of {LARGE_MIB} MiB",
)


def small(value):
    return len(value) if isinstance(value, bytes) else value + 1


def by_submit(submit):
    return lambda values: [future.result() for future in [submit(each) for each in values]]


@contextlib.contextmanager
def ours():
    with server(), anyq.Executor(SLOTS) as executor:
        list(executor.map(time.sleep, [1] * SLOTS))  # So that it has as many workers as the peers.
        yield by_submit(functools.partial(executor.submit, small))


@contextlib.contextmanager
def process_pool():
    with concurrent.futures.ProcessPoolExecutor(SLOTS) as executor:
        yield by_submit(functools.partial(executor.submit, small))


@contextlib.contextmanager
def dask(processes):
    import warnings

    warnings.filterwarnings("ignore", "Sending large graph")
    with peers.dask_client(processes) as client:
        yield lambda values: client.gather(client.map(small, values, pure=False))


@contextlib.contextmanager
def parsl():
    with peers.parsl_app(small) as app:
        yield by_submit(app)


def measure(contender, count):
    with contender() as call_each:

        def run(count):
            assert call_each(range(count)) == list(range(1, count + 1))

        rate = peers.rate(run, count)
        round_trip_s = statistics.median(seconds(run, 1) for _ in range(ROUND_TRIPS))
        large = [os.urandom(LARGE_MIB * 2**20) for _ in range(LARGE_CALLS)]
        return rate, 1000 * round_trip_s, LARGE_MIB * LARGE_CALLS / seconds(call_each, large)


PEERS = {
    "Dask, 2 processes": functools.partial(dask, 2),
    "Dask, 8 processes": functools.partial(dask, SLOTS),
    "Parsl": parsl,
}


def functions(rounds):
    """Python calls on 8 workers"""
    contenders = {"anyq.Executor": (ours, CALLS), "ProcessPoolExecutor": (process_pool, PEER_CALLS)}
    contenders |= {name: (each, PEER_CALLS) for name, each in PEERS.items()}
    taken = [{name: apart(measure, *each) for name, each in contenders.items()} for _ in range(rounds)]
    medians = []
    for place, title in enumerate(FIGURES):
        print(f" {title}")
        figures = {name: iter([each[name][place] for each in taken]).__next__ for name in contenders}
        medians.append(in_turns(figures, rounds))
    rates = medians[0]
    compare("anyq / fastest peer, in calls", rates["anyq.Executor"] / max(rates[name] for name in PEERS), "2 or more")
