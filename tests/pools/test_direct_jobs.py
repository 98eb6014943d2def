"""Jobs that another user submits by hand: on the real systems, and in output that they cannot produce."""

import asyncio
import json
import re

import pytest

from anyq.pools.adapter import DirectJob, PoolUnreachable
from anyq.pools.registry import make_adapter
from anyq.pools.runner import Completed, LocalRunner
from tests.pools.harness import CannedRunner
from tests.testbed import wait_until

OTHER = "tbuser2"


@pytest.fixture
def submit_by_hand():
    """Runs a command as OTHER. When the test ends, `cleanup` removes that user's jobs."""
    cleanups = {}

    def run(pool, argv, stdin=""):
        return asyncio.run(LocalRunner(pool.bed.env, OTHER).run(argv, stdin=stdin))

    def submit(pool, argv, cleanup, stdin=""):
        cleanups[cleanup] = pool
        done = run(pool, argv, stdin)
        assert done.status == 0, done

    yield submit
    for cleanup, pool in cleanups.items():
        run(pool, cleanup)
        wait_until(lambda pool=pool: not pool.direct_jobs(["phys", "chem", "chem.sub", "sge"]))


def running(pool, accounts, count):
    jobs = wait_until(lambda: len(found := pool.direct_jobs(accounts)) >= count and found)
    return sorted(jobs, key=lambda job: (job.account, job.amounts["cpus"]))


def job(account, user=OTHER, **amounts):
    return DirectJob(account=account, user=user, amounts=amounts)


def test_slurm_counts_array_tasks_and_all_nodes(slurm_pool, submit_by_hand):
    sbatch, cleanup = ["sbatch", "--output=/dev/null", "--wrap=sleep 100"], ("scancel", f"--user={OTHER}")
    submit_by_hand(slurm_pool, [*sbatch, "-Achem", "--array=1-5%2", "--mem=100", "--comment=a|b\nc"], cleanup)
    submit_by_hand(slurm_pool, [*sbatch, "-Aphys", "-plong", "-N2", "-n4", "--mem=1100"], cleanup)
    expected = [job("Phys", cpus=4, memory_mib=2200), *[job("chem", cpus=1, memory_mib=100)] * 2]
    assert running(slurm_pool, ["Phys", "chem"], 3) == expected


def test_htcondor_counts_both_ways_of_naming_a_group(htcondor_pool, submit_by_hand):
    def submit(lines):
        common = "executable = /bin/sleep\narguments = 100\nshould_transfer_files = NO\nrequest_disk = 1M\n"
        text = f"{common}requirements = PartitionableSlot =?= true || DynamicSlot =?= true\n{lines}\n"
        submit_by_hand(htcondor_pool, ["condor_submit", "-"], ("condor_rm", OTHER), text)

    submit("universe = local\nrequirements = true\naccounting_group = phys\nqueue")
    submit("accounting_group = chem.sub\nrequest_memory = 2 * 128 + 0 * ProcId\nqueue 2")
    submit('+AccountingGroup = "PHYS.bo"\nrequest_cpus = 2\nrequest_memory = 128\nqueue')
    expected = [*[job("Chem.Sub", cpus=1, memory_mib=256)] * 2, job("phys", cpus=2, memory_mib=128)]
    assert running(htcondor_pool, ["phys", "chem", "Chem.Sub"], 3) == expected


def test_grid_engine_counts_projects_and_account_strings(gridengine_pool, submit_by_hand):
    def submit(*options):
        argv = ["qsub", "-o", "/dev/null", "-j", "y", "-wd", "/", "-q", "all.q", *options, "-b", "y", "sleep", "100"]
        submit_by_hand(gridengine_pool, argv, ("qdel", "-u", OTHER))

    submit("-P", "chem", "-A", "phys", "-t", "1-5", "-tc", "2", "-pe", "smp", "2", "-l", "mf=100M,h_vmem=1G")
    submit("-A", "phys", "-v", "PROMPT=\x1b[0m<JB_job_number>", "-soft", "-l", "fast=true")
    gridengine_pool.submit(gridengine_pool.job("echo up >started; sleep 100", account="chem"))
    gridengine_pool.written("started")
    tasks = [job("chem", cpus=2, memory_mib=200)] * 2
    assert running(gridengine_pool, ["chem", "phys"], 3) == [*tasks, job("phys", cpus=1)]
    assert running(gridengine_pool, ["chem"], 2) == tasks


def canned(kind, answers, accounts=("phys",)):
    return asyncio.run(make_adapter(kind, CannedRunner(answers), "t-").direct_jobs(accounts))


@pytest.mark.parametrize(
    ("allocated", "per_job", "per_node", "per_task", "gpus"),
    [
        (",gres/gpu=3,gres/gpu:a100=3", "N/A", "gres/gpu:1", "N/A", 3),
        (",gres/gpu:a100=3,gres/gpu:t4=1,gres/gpumem=8G", "N/A", "N/A", "N/A", 4),
        ("", "gres/gpu=5", "N/A", "N/A", 5),
        ("", "N/A", "gpu:2,gres:widget:7", "N/A", 4),
        ("", "N/A", "gres:gpu:1080", "N/A", 2160),
        ("", "N/A", "gres/gpu:a100", "N/A", 2),
        ("", "N/A", "N/A", "cpu=2,gres/gpu:a100=2", 8),
    ],
)
def test_slurms_versions_spell_gpus_differently(allocated, per_job, per_node, per_task, gpus):
    def squeue(command):
        end = re.search(r"\|\w+\|", command)[0]
        row = ["7", "phys", "bo", "(null)", "8", "2", "4", f"cpu=8,mem=1.50G,node=2{allocated}"]
        return end.join([*row, per_job, per_node, per_task, "\n"])

    assert canned("slurm", {"squeue": squeue}) == [job("phys", "bo", cpus=8, memory_mib=1536, gpus=gpus)]


def pbs_listing(jobs):
    common = {"Job_Owner": "bo@head", "Account_Name": "phys"}
    return "".join(
        f"Job Id: {name}\n" + "".join(f"    {key} = {value}\n" for key, value in (common | own).items()) + "\n"
        for name, own in jobs.items()
    )


def test_an_openpbs_array_counts_by_its_running_subjobs():
    asked = {"Resource_List.ncpus": 8, "Resource_List.mem": "2gb"}
    states = {"7[].head": "B", "7[1].head": "X", "7[2].head": "R", "7[3].head": "E", "7[4].head": "Q"}
    listing = pbs_listing({name: {"job_state": state, **asked} for name, state in states.items()})
    answers = {"-B": "Server: head\n    pbs_version = 23.06.06\n", "-f -t": listing}
    assert canned("pbs", answers) == [job("phys", "bo", cpus=8, memory_mib=2048)] * 2


@pytest.mark.parametrize("hosts", ["n1/0+n1/1+n1/4+n-2/0", "n1/0-1,4+n-2/0"])
def test_torque_counts_the_cores_that_a_job_was_given(hosts):
    listing = pbs_listing({"7.head": {"job_state": "R", "exec_host": hosts, "Resource_List.pmem": "100mb"}})
    answers = {"-B": "Server: head\n    pbs_version = 6.1.3\n", "-f -t": listing}
    assert canned("pbs", answers) == [job("phys", "bo", cpus=4, memory_mib=400)]


def test_a_parallel_htcondor_job_counts_all_its_slots():
    ad = {"Owner": "bo", "AcctGroup": "phys", "CurrentHosts": 3, "RequestCpus": 2, "RequestMemory": "/Expr(a + 1)/"}
    assert canned("htcondor", {"condor_q": json.dumps([ad])}) == [job("phys", "bo", cpus=6)]


@pytest.mark.parametrize("answer", [Completed(1, "", "cannot connect"), Completed(-9, "", ""), "Welcome!\n"])
def test_a_failed_query_is_not_an_empty_one(pool, answer, monkeypatch):
    monkeypatch.setattr(pool.runner, "run", CannedRunner({"": answer}).run)
    with pytest.raises(PoolUnreachable):
        pool.direct_jobs(["phys"])
    monkeypatch.undo()
