"""Run by test_slurm_clients.py, in a folder of its own."""

import os

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    cluster = SLURMCluster(
        cores=1,
        memory="1GB",
        nanny=False,
        log_directory="logs",
        scheduler_options={"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        assert client.submit(sum, client.map(lambda n: n * n, range(20))).result() == 2470
        (job,) = [worker.job_id for worker in cluster.workers.values()]
        assert client.submit(os.getenv, "SLURM_JOB_ID").result() == job
        print(job)
