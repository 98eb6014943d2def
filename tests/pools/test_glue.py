"""A need inside a JDL requirement reaches each system in its own terms."""

from tests.formats.jobs import Folder

LINES = {
    "slurm": "#SBATCH --time=00:30:00",
    "htcondor": "periodic_hold = RemoteUserCpu + RemoteSysCpu > 1800",
    "gridengine": "#$ -l h_cpu=00:30:30",
    "pbs": "#PBS -l cput=30:00",
    "lsf": "#BSUB -c 30",
}


def test_cpu_time_is_passed_down(pool, tmp_path):
    job = Folder(tmp_path).read('Executable = "/bin/true"; Requirements = other.GlueCEPolicyMaxCPUTime > 30;')
    (part,) = job["parts"]
    script = pool.adapter.script(pool.job(request=part["request"], attributes=part["attributes"]))
    assert LINES[pool.kind] in script.splitlines()
