"""Reading what the real Slurm and HTCondor export."""

import time

import pytest
from msgspec.structs import replace

from anyq.errors import InputError
from anyq.simulation import traces
from anyq.simulation.traces import condor_history, sacct_rows
from anyq.simulation.workload import PastJob
from tests import testbed


def exported(bed, folder, command):
    (folder / "export").write_text(bed.run("sh", "-c", command).stdout)
    return traces.read(str(folder / "export"))


def requests(workload):
    return sorted((replace(job, submitted_at=0, run_s=0) for job in workload.jobs), key=lambda job: job.cpus)


def job(**fields):
    return PastJob(submitted_at=0, run_s=0, user=testbed.USER, **fields)


def test_sacct(tmp_path):
    with testbed.started("slurm", "GresTypes=gpu,widget\nAccountingStorageTRES=gres/gpu\n", accounting=True) as bed:
        bed.run("sacctmgr", "-i", "add", "account", "phys", root=True)
        bed.run("sacctmgr", "-i", "add", "user", testbed.USER, "account=phys", root=True)
        began = int(time.time())
        sbatch = ["sbatch", "--output=/dev/null", "--account=phys"]
        bed.run(*sbatch, "-plong", "-c2", "--mem=1500", "--gres=gpu:A100:1", "-t10", "--wrap=srun sleep 2")
        bed.run(*sbatch, "-pshort", "-N2", "-n4", "--mem-per-cpu=512", "--wrap=sleep 2; exit 1")
        bed.run(*sbatch, "-plong", "-Jé|x", "--array=1-2", "--mem=100", "--wrap=sleep 2")
        bed.run(*sbatch, "-plong", "--wrap=sleep 200")
        states = ["COMPLETED"] * 3 + ["FAILED", "RUNNING"]
        testbed.wait_until(lambda: sorted(bed.run("sacct", "-nPX", "-oState").stdout.split()) == states)

        command = sacct_rows.EXPORT_COMMAND.replace("YYYY-MM-DD", "now-1days")
        workload = exported(bed, tmp_path, command)
        common = {"group": "phys", "site": "testbed"}
        assert requests(workload) == [
            *[job(memory_mib=100, nodes=1, queue="long", **common)] * 2,
            job(cpus=2, memory_mib=1500, gpus=1, nodes=1, time_s=600, queue="long", **common),
            job(cpus=4, memory_mib=2048, nodes=2, time_s=3600, queue="short", **common),
        ]
        assert (workload.format, workload.left_out) == ("sacct", {"not ended": 1})
        assert began <= workload.epoch <= time.time()
        assert all(2 <= each.run_s <= time.time() - began for each in workload.jobs)

        columns = "State,JobName,Cluster,Partition,Account,User,TimelimitRaw,Elapsed,Submit,Eligible,JobIDRaw"
        for other in (f"-p -o {columns},ReqTRES", f"-o {columns},AllocTRES%80", "--json"):
            again = exported(bed, tmp_path, f"sacct {other}")
            assert (requests(again), again.epoch, again.left_out) == (
                requests(workload), workload.epoch, workload.left_out
            )  # fmt: skip
        with pytest.raises(InputError, match="TRES is cut short"):
            exported(bed, tmp_path, f"sacct -o {columns},AllocTRES")
        with pytest.raises(InputError, match="no column Submit"):
            exported(bed, tmp_path, "sacct")
        bed.run("scancel", f"--user={testbed.USER}")


def test_condor_history(tmp_path):
    with testbed.started("htcondor") as bed:
        began = int(time.time())
        for lines in (
            "request_cpus = 2\nrequest_memory = 300\naccounting_group = phys.sub\npriority = 3\n+MaxRuntime = 90",
            "request_memory = ifThenElse(ProcId < 0, 1, 256)\nnice_user = true\nallowed_execute_duration = 100",
            "hold = true",
        ):
            text = f"executable = /bin/sleep\narguments = 2\nshould_transfer_files = NO\n{lines}\nqueue\n"
            bed.run("condor_submit", "-", input=text)
        bed.run("condor_rm", "-constraint", "JobStatus == 5")
        testbed.wait_until(lambda: len(bed.run("condor_history", "-af", "ClusterId").stdout.split()) == 3)

        workload = exported(bed, tmp_path, condor_history.EXPORT_COMMAND)
        assert requests(workload) == [
            job(memory_mib=256, nodes=1, time_s=100, nice=True),
            job(cpus=2, memory_mib=300, nodes=1, time_s=90, group="phys.sub", priority=3),
        ]
        assert (workload.format, workload.left_out) == ("condor_history", {"never ran": 1})
        assert began <= workload.epoch <= time.time()
        assert all(2 <= each.run_s <= time.time() - began for each in workload.jobs)
        for command in ("condor_history -json", "condor_history -jsonl"):
            assert exported(bed, tmp_path, command) == workload
        assert requests(exported(bed, tmp_path, 'cat "$(condor_config_val HISTORY)"')) == requests(workload)
        with pytest.raises(InputError, match="export with `condor_history -long`"):
            exported(bed, tmp_path, "condor_history")
