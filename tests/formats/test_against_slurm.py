"""The sbatch reader against what a real Slurm makes of the same script."""

import re

import pytest

from anyq.errors import InputError
from anyq.formats.arrays import Array
from anyq.formats.slurm import values
from anyq.formats.slurm.options import SHORT, VALUE_RULE
from tests import testbed
from tests.formats.jobs import Folder, tasks

ACCEPTED = [
    "",
    "-t 30",
    "--time=30:01",
    "--time 1:02:03 # why",
    "-t0-2",
    "-t 2-00:00",
    "-t 6-24",
    "-t 1-2:3:4",
    "-t 100:90",
    "-t 5\n#SBATCH -t 7\n\n# text\n##SBATCH -t 8\n# #SBATCH -t 9\n #SBATCH -t 10\ndate\n#SBATCH -t 11",
    "-J\n#SBATCH split\n#SBATCH-t 5",
    "--job 'a b'\"c'd\" --out=o.txt --err e.txt",
    "-J a#b",
    "-J 'a#b'",
    "-J a\\#b",
    "-J $USER",
    "-J name -o %x.%j.out -e %j.err -i in.txt",
    "--mem=2000",
    "--mem=16g -p long",
    "--mem 2GB --tmp=1g",
    "--mem=100mb",
    "--mem=1500K",
    "-c4 --mem-per-cpu=100M",
    "-n2 -c2 --mem-per-cpu=1G -p long",
    "-N2",
    "-N2 -n1",
    "-N 2 --ntasks-per-node=2 -c2 --mem=1G --tmp=5",
    "--nodes=2 --tasks-per-node 3",
    "-N2 -n3 --ntasks-per-node=2",
    "-N1 -n2 --ntasks-per-node=4",
    "-n4 --ntasks-per-node=2",
    "--ntasks-per-node=3",
    "-N1-2 -n3",
    "-w small[1-2]",
    "-Hp short,long -A phys --nice=7 --no-requeue",
    "--nice --no-requeue --requeue",
    "--exclusive",
    "-D /tmp -o out",
    "--chdir=sub",
    "--array=1-10",
    "-a 0-100:5%20 -o %A.out",
    "-a 5,1-3,2",
    "--begin=2035-01-20T12:34:00",
    "--begin=01/20/35",
    "-q normal --mail-type=END,FAIL --mail-user=tbuser1 --comment='a b' -m cyclic -k --signal=B:USR1@30",
]
REFUSED = [
    "--mem=1.5G",
    "--mem=1GiB",
    "--mem=1G --mem-per-cpu=1G",
    "--time = 5",
    "-t=5",
    "-t 1h",
    "-t 1:2:3:4",
    "-n 0",
    "-c two",
    "-N 3-2",
    "-a 3-1",
    "-a a",
    "--m=1",
    "--nonesuch",
    "--hold=1",
    "-J a b",
    '-J "a',
    "-J",
    "--begin=soon",
    "--signal=B:NOPE",
    "-d afterwards:1",
    "--exclusive=all",
    "--mail-type=NEVER",
]


@pytest.fixture
def folder():
    with testbed.shared_folder() as path:
        yield Folder(path)


def shown_by_slurm(slurm, folder, environ):
    job_id = slurm.run("sbatch", "--hold", "--parsable", "job", cwd=folder.path, env=environ).stdout.strip()
    try:
        text = slurm.run("scontrol", "show", "job", "-o", job_id, env={"SLURM_TIME_FORMAT": "%s"}).stdout
    finally:
        slurm.run("scancel", job_id)
    return dict(re.findall(r"(\S+?)=(.*?)(?= +[\w/:]+=| *$)", text.splitlines()[0]))


@pytest.mark.parametrize(
    ("options", "environ"),
    [
        *((options, {}) for options in ACCEPTED),
        ("-t 5 -J a --mem=1G", {"SBATCH_TIMELIMIT": "9", "SBATCH_JOB_NAME": "b", "SBATCH_MEM_PER_NODE": "7"}),
        ("", {"SBATCH_NO_REQUEUE": "", "SBATCH_PARTITION": "long", "SBATCH_ARRAY_INX": "2-3", "SBATCH_OUTPUT": "o"}),
    ],
)
def test_slurm_reads_the_same_job(slurm, folder, options, environ):
    job = folder.sbatch(options, environ=environ)
    theirs = shown_by_slurm(slurm, folder, environ)
    ours = tasks(job, alias=int(theirs["JobId"]), task_alias=int(theirs["JobId"]))[0]
    request = ours["request"]
    nodes = int(theirs["NumNodes"].split("-")[0])
    assert (job["name"], ours["cwd"]) == (theirs["JobName"], theirs["WorkDir"])
    assert (request["cpus"], request.get("ranks", 1)) == (int(theirs["NumCPUs"]), int(theirs["NumTasks"]))
    if "nodes" in request or "ranks" not in request:  # Otherwise the pool chooses, and Slurm shows an estimate.
        assert request.get("nodes", 1) == nodes
    assert request.get("disk_mib", 0) == values.mebibytes(theirs["MinTmpDiskNode"]) * nodes
    assert request.get("whole_node", False) == (theirs["OverSubscribe"] == "NO")
    assert ",".join(job.get("queues", ["short"])) == theirs["Partition"]
    assert job.get("account", "(null)") == theirs["Account"]
    assert (-job.get("priority", 0), job.get("rerunnable", True)) == (int(theirs["Nice"]), theirs["Requeue"] == "1")
    if "--mem" in options:
        assert request["memory_mib"] == values.mebibytes(re.search("mem=(\\w+)", theirs["TRES"])[1])
    if theirs["TimeLimit"] not in ("01:00:00", "UNLIMITED", "Partition_Limit") or "time_s" in request:
        days, hours, minutes = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):00", theirs["TimeLimit"]).groups("0")
        assert request["time_s"] == ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60
    if "--begin" in options:
        assert job["begin_at"] == int(theirs["EligibleTime"])
    if "ArrayTaskId" in theirs:
        array = Array(theirs["ArrayTaskId"])
        assert [int(each["env"]["SLURM_ARRAY_TASK_ID"]) for each in tasks(job)] == [n for r in array.ranges for n in r]
        assert job.get("throttle", 0) == array.throttle
    else:
        for stream, key in (("stdout", "StdOut"), ("stderr", "StdErr"), ("stdin", "StdIn")):
            assert str(folder.path / ours["cwd"] / ours.get(stream, "/dev/null")) == theirs[key]


@pytest.mark.parametrize("options", REFUSED)
def test_slurm_refuses_the_same_scripts(slurm, folder, options):
    with pytest.raises(InputError, match=r"^job:2: "):
        folder.sbatch(options)
    assert slurm.run("sbatch", "--hold", "job", cwd=folder.path, check=False).returncode


@pytest.mark.parametrize(
    "options", ["--mem=50", "-n2 -c2 -N1 --mem=100", "--ntasks-per-node=2 --mem-per-cpu=9 -a 3 -J x"]
)
def test_a_real_job_sees_the_same_variables_and_file_name(slurm, folder, options):
    job = folder.sbatch(f"{options} -p short -o %x_%5j_%A_%a_%2t_%s_%%.out", body="env")
    job_id = int(slurm.run("sbatch", "--wait", "--parsable", "job", cwd=folder.path).stdout)
    (ours,) = tasks(job, alias=job_id, task_alias=job_id)
    theirs = dict(line.split("=", 1) for line in (folder.path / ours["stdout"]).read_text().splitlines())
    differing = re.compile("NODELIST|NODENAME|CLUSTER|USER|UID|GID")
    variables = {name: value for name, value in (ours["imitated"] | ours["env"]).items() if not differing.search(name)}
    assert variables == {name: theirs.get(name) for name in variables}
    assert {name for name in theirs if re.search("NTASKS|CPUS|MEM_PER|ARRAY", name)} <= set(variables)


def test_every_option_of_the_installed_sbatch_is_known(slurm):
    listed = re.findall(r"(?m)^ +(?:-(\w), )?--([a-z][a-z-]+)", slurm.run("sbatch", "--help").stdout)
    assert len(listed) > 80
    assert [name for _, name in listed if not any(option.startswith(name) for option in VALUE_RULE)] == []
    assert [name for letter, name in listed if letter and not SHORT[letter].startswith(name)] == []
