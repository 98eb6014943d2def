"""Run by test_slurm_clients.py, in a folder of its own."""

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def square(n):
    import os

    return n * n, os.environ["SLURM_JOB_ID"]


if __name__ == "__main__":
    provider = SlurmProvider(launcher=SrunLauncher(), cmd_timeout=120)
    executor = HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=1)
    with parsl.load(parsl.Config(executors=[executor], strategy_period=0.5, usage_tracking=0)):
        squares, jobs = zip(*(future.result() for future in [square(n) for n in range(20)]), strict=True)
        assert sum(squares) == 2470
        assert provider.status([jobs[0]])[0].state is JobState.RUNNING
        print(jobs[0])
