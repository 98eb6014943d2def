"""Unmodified clients of Slurm, on a pool that is not Slurm."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.system.slurm_commands import opted_in
from tests.system.user import LOCAL


@pytest.fixture(scope="module")
def shell():
    with opted_in(LOCAL) as shell:
        shell.env["PATH"] += f":{Path(sys.executable).parent}"
        shutil.copytree(Path(__file__).with_name("workloads"), shell.folder, dirs_exist_ok=True)
        yield shell


def test_submitit(shell):
    assert shell(f"exec {sys.executable} with_submitit.py").stdout == "finished\n"


@pytest.mark.parametrize("client", ["dask", "parsl"])
def test_workers_compute_and_are_ended(shell, client):
    job = shell(f"exec {sys.executable} with_{client}.py").stdout.strip()
    assert job.isdigit()
    shell.user.finish(shell.user.json("jobs")[-1]["id"], status=None)
    assert shell.states(job) in (["CANCELLED"], ["COMPLETED"])
