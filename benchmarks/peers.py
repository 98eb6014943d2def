"""The peers, each in the fastest set-up that we found. They are started and warmed before the clock runs."""

import contextlib
import functools
import io
import logging
import os
import tempfile

from benchmarks.harness import SLOTS, seconds

WARM_UP = 200


def run_true(_=None):
    import subprocess

    return subprocess.call(["/bin/true"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def rate(run, count):
    run(WARM_UP)
    return count / seconds(run, count)


def bare_loop(count):
    """`posix_spawn` and `waitpid`, and nothing else, on every core."""
    cores = len(os.sched_getaffinity(0))
    environment = dict(os.environb)

    def run(count):
        children = []
        for _ in range(cores):
            if pid := os.fork():
                children.append(pid)
                continue
            for _ in range(count // cores):
                os.waitpid(os.posix_spawn("/bin/true", ["/bin/true"], environment), 0)
            os._exit(0)
        for pid in children:
            os.waitpid(pid, 0)

    return rate(run, count)


def hyperqueue(count):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It prints a table about its server.
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with tempfile.TemporaryDirectory() as folder, LocalCluster(folder, WorkerConfig(cores=SLOTS)) as cluster:
        client = cluster.client()

        def run(count):
            job = Job()
            for _ in range(count):
                job.program(["/bin/true"], stdout=None, stderr=None)
            with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar.
                assert client.wait_for_jobs([client.submit(job)])

        return rate(run, count)


@contextlib.contextmanager
def dask_client(processes):
    from distributed import Client, LocalCluster

    layout = {"n_workers": processes, "threads_per_worker": SLOTS // processes}
    with (
        LocalCluster(**layout, host="127.0.0.1", dashboard_address=None, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster) as client,
    ):
        yield client


def dask(count, processes):
    with dask_client(processes) as client:

        def run(count):
            assert not any(client.gather(client.map(run_true, range(count), pure=False)))

        return rate(run, count)


@contextlib.contextmanager
def parsl_app(function=run_true):
    import parsl
    from parsl.executors import HighThroughputExecutor

    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=SLOTS, cores_per_worker=0.01, prefetch_capacity=64, encrypted=False
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        parsl.load(parsl.Config(executors=[executor], run_dir=folder, initialize_logging=False, strategy="none")),
    ):
        yield parsl.python_app(function)


def parsl(count):
    with parsl_app() as app:

        def run(count):
            futures = [app() for _ in range(count)]
            assert not any(future.result() for future in futures)

        return rate(run, count)


ALL = {
    "HyperQueue": hyperqueue,
    "Dask, 2 processes": functools.partial(dask, processes=2),
    "Dask, 8 processes": functools.partial(dask, processes=SLOTS),
    "Parsl": parsl,
}
