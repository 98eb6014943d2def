"""anyq's, Slurm's and HTCondor's commands on more jobs and tasks than a page of the server's holds."""

import contextlib

import pytest

from anyq.client.api import Client
from benchmarks.stored import NO_NODES, fill
from tests.system.slurm_commands import opted_in
from tests.system.user import ANYQ

FIRST = 2000000001


@pytest.fixture
def shell(monkeypatch):
    with opted_in(NO_NODES) as shell:
        monkeypatch.setenv("ANYQ_HOME", shell.env["ANYQ_HOME"])
        yield shell


@pytest.mark.parametrize(("jobs", "size"), [(1, 4500), (510, 1)])
def test_sacct_lists_each_task_once(shell, jobs, size):
    fill(jobs, have_ended=True, tasks=jobs * size)
    every = [str(FIRST + each) for each in range(jobs * size)]
    assert shell("sacct -nX -S now-1hour -o jobidraw").stdout.split() == every
    some = every[::2] if size == 1 else [f"{FIRST}_[0-{size - 1}:2]"]
    assert shell(f"sacct -nXP -o jobidraw -j '{','.join(some + some[:1])}'").stdout.split() == every[::2]


def test_a_long_queue_is_listed_and_changed_in_parts(shell):
    fill(510, have_ended=False, tasks=510)
    cluster = shell("condor_submit -terse executable=/bin/true -queue 1200").stdout.partition(".")[0]
    assert len(shell("squeue -h").stdout.splitlines()) == 511
    assert "is empty" in shell("condor_rm -constraint ''", status=1).stderr
    shell("condor_hold -constraint 'ProcId > 0 && ProcId % 600 < 300'")
    assert shell("squeue -h -o '%K %r'").stdout.endswith("\n1-299,600-899 JobHeldUser\n")
    assert shell("condor_q -hold -af ProcId").stdout.split() == [*map(str, [*range(1, 300), *range(600, 900)])]
    assert len(shell("condor_q -af ProcId -limit 700").stdout.split()) == 700
    shell("condor_rm -held -all")
    table = shell(f"condor_q -constraint 'ClusterId == {cluster}'").stdout
    assert f" 601   1200 {cluster}.0-1199\n" in table and "query: 601 jobs" in table and "users: 1111 jobs" in table
    assert "job 511, is queued" in shell(f"condor_q -better-analyze {cluster}").stdout
    shell("condor_rm -all")
    assert not shell("squeue -h").stdout


def test_anyq_lists_and_changes_more_jobs_than_a_page_or_a_request_holds(shell):
    fill(10_010, have_ended=False, tasks=10_010)
    done = shell(f"{ANYQ} hold $(seq 9000 10010) 20000", status=1)
    assert done.stdout.splitlines() == [f"job {each}: 1 task held" for each in range(9000, 10_011)]
    assert done.stderr == "anyq: there is no job 20000\n"
    heads, *rows = map(str.split, shell(f"{ANYQ} jobs --all").stdout.splitlines())
    assert heads[:4] == ["ID", "NAME", "STATE", "TASKS"]
    assert [row[:3] for row in rows] == [
        [str(n), f"sweep-{n}", "queued" if n < 9000 else "held"] for n in range(1, 10_011)
    ]
    assert shell(f"{ANYQ} jobs --all --search sweep-900").stdout == shell(f"{ANYQ} jobs --search sweep-900").stdout
    with contextlib.closing(Client()) as client:
        listing = client.pages("/jobs", order="oldest", limit=2)
        for number in range(1, 6):  # Each call comes while the next page is on its way.
            assert (next(listing)["id"], client.status(9000 + number)["id"]) == (number, 9000 + number)
