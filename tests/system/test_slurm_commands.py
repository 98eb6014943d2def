"""anyq's sbatch, squeue and the rest, side by side with Slurm's own."""

import asyncio
import os
import re

import pytest

from anyq.agent.depot import Depot
from anyq.compat.folder import fill
from anyq.pools.runner import LocalRunner
from tests import testbed
from tests.system.slurm_commands import Shell, opted_in, shell_of
from tests.system.user import batch_pool
from tests.testbed import wait_until

CONFIG = batch_pool("slurm") + '[pools.local]\nkind = "local"\ncpus = 8\nmemory = "8G"\n'
JOBS = {
    "done": "--wrap 'echo hi'",
    "failed": "-J averyveryverylongname -c 2 --wrap 'exit 3'",
    "killed": "--wrap 'kill -9 $$'",
    "running": "--mem 1536M --comment 'a remark' --wrap 'sleep 600'",
    "waiting": "-d afterok:{running} --wrap true",
    "later": "-b now+1hour --wrap true",
    "held": "-H -a 1-9:2%2 --wrap true",
    "strided": "-H -a 0-30:3 --wrap true",
    "array": "-a 0-3%1 --wrap 'sleep 600'",
    "withdrawn": "-H -J doomed --wrap true",
    "cancelled": "--wrap 'exec sleep 600'",
}


class Side(Shell):
    """Its ids, and the names that are its own, read the same as the other side's."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.ids = {"unknown": "99999"}

    def submit(self, name, options, script=None):
        self.ids[name] = self.sbatch(
            f"-t 30 --mem 100M {options}".format(**self.ids).replace("100M --mem ", ""), script
        )

    def plain(self, text):
        text = text.replace(str(self.folder), "FOLDER")
        for name, number in self.ids.items():
            text = re.sub(rf"(?<!\d){number}(?!\d)", f"<{name}>", text)
        text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}", "MOMENT", text)
        return re.sub(rf"\b(small[12]|{os.uname().nodename})\b", "NODE", re.sub(r"\b(short|local)\b", "PART", text))

    def answer(self, line):
        done = self(line.format(**self.ids), status=None)
        return done.returncode, self.plain(done.stdout), self.plain(done.stderr)


@pytest.fixture(scope="module")
def sides():
    with testbed.started("slurm", "FirstJobId=70001\n", accounting=True) as bed, opted_in(CONFIG, bed) as shell:
        user = shell.user
        real = Side(user.mkdir(user.root / "real"), shell.env | bed.env, shell.who)
        ours = Side(shell.folder, shell.env | {"SBATCH_PARTITION": "local"}, shell.who)
        ours.user = user
        yield real, ours
        real("scancel --me")


@pytest.fixture(scope="module")
def with_jobs(sides):
    for side in sides:
        for name, options in JOBS.items():
            side.submit(name, options)
    for side in sides:
        for name, state in (("done", "COMPLETED"), ("failed", "FAILED"), ("killed", "FAILED"), ("running", "RUNNING")):
            side.until(side.ids[name], state)
        side.until(side.ids["cancelled"], "RUNNING")
        side("scancel {cancelled} {held}_3 && scancel -n doomed".format(**side.ids))
    for side in sides:
        side.until(side.ids["cancelled"], "CANCELLED")
        side.until(side.ids["withdrawn"], "CANCELLED")
        wait_until(lambda side=side: sorted(side.states(side.ids["array"])) == ["PENDING", "RUNNING"])
        wait_until(lambda side=side: "None" not in side("squeue -h -t PD -o %r").stdout)
        wait_until(lambda side=side: not side("squeue -h -t CG").stdout)
    return sides


def assert_alike(sides, line, read=lambda answer: answer):
    real, ours = (read(side.answer(line)) for side in sides)
    assert ours == real


@pytest.mark.parametrize(
    "line",
    [
        "squeue -S i -o '%i|%F|%K|%j|%t|%T|%l|%D|%C|%m|%r|%R|%N|%V|%a|%E|%k|%q|%b|%B|%Z|%u|%U|%g|%d|%y|%P' | sort",
        "squeue -t all -j {done},{failed},{killed},{cancelled} -S i -O 'jobid:|,state,reason:.18,exit_code:5x,endtime'",
        "squeue -j {running} -o 'a %5j|%.3j|%.12T %3t'",
        "squeue | head -n 1; squeue -l | sed -n 2p",
        "squeue -r -j {held} -h -o '%i %K' | sort",
        "squeue --job {held}_5,{array}_0 --noheader --format='%i %t'",
        "squeue --me -t R,CD -n wrap -u $(id -un) -h -o %i | sort",
        "squeue -h -S -i -t PD -o %i",
        "squeue -j {done}",
        "squeue -j {unknown}",
        "squeue -j {unknown},99998",
        "squeue -j x",
        "squeue -t bogus",
        "squeue -u nobodyx",
        "squeue --bogus",
        "squeue -o",
        "sacct -P -j {done},{failed},{killed},{running},{cancelled} -o jobid,jobname,state,exitcode,submit,start,end,"
        "timelimit,timelimitraw,nodelist,ncpus,alloccpus,reqcpus,nnodes,reqmem,user,uid,group,partition,account,workdir,"
        "alloctres,reqtres,ntasks,qos",
        "sacct -j {failed} -o jobname,alloccpus,state%20,exitcode,user%-5,uid,timelimit,reqmem,nnodes,qos",
        "sacct -o JobID,State,NodeList --parsable2 -j {array} -j {withdrawn} -j {strided} | sort",
        "sacct -X -p --delimiter , -n --units G -j {running} -o job,stat,reqmem",
        "sacct -X -nP -o jobid,state -s F -S today -E now | sort",
        "sacct -X -nP -o jobid -s R | sort",
        "sacct -X -nP -o jobid -s F",
        "sacct -nP -b -j {failed}.batch",
        "sacct -j {unknown}",
        "sacct -j x",
        "sacct -o bogus",
        "sacct -s bogus",
        "sacct -S bogus",
        "sacct -u nobodyx",
        "scancel",
        "scancel {unknown} {done} {held}_99",
        "scancel x",
        "scancel -v {done}",
        "scancel -s BOGUS {running}",
        "scancel -s USR1 {unknown}",
        "scancel -t bogus",
        "scontrol show job {unknown}",
        "scontrol show hostnames 'a[1-2],b'; scontrol show hostlist a1,a2; scontrol show hostnames",
        "scontrol requeue {unknown}",
        "scontrol requeue {waiting}",
        "scontrol bogus",
        "sbatch missing",
        "echo true | sbatch",
        "sbatch < /dev/null",
        "sbatch --bogus x",
        "sbatch -Z",
        "sbatch -J",
        "sbatch --wrap true x",
    ],
)
def test_same_output_and_status(with_jobs, line):
    assert_alike(with_jobs, line)


@pytest.mark.parametrize(
    "line",
    ["squeue -j {waiting},{later},{array} -S i -t PD", "sacct -j {done},{failed} -n", "sacct -X -n -j {array} -s R"],
)
def test_same_words_where_the_length_of_ids_moves_them(with_jobs, line):
    assert_alike(with_jobs, line, lambda answer: answer[1].split())


@pytest.mark.parametrize("job", ["running", "failed", "strided"])
def test_scontrol_shows_nothing_that_slurm_does_not(with_jobs, job):
    real, ours = (set(side.answer(f"scontrol show job {{{job}}}")[1].split()) for side in with_jobs)
    assert {word.partition("=")[0] for word in ours - real} <= {"RunTime", "StdOut", "StdErr"}
    assert len(ours) > 25 and (job == "strided" or f"StdOut=FOLDER/slurm-<{job}>.out" in ours & real)


@pytest.mark.parametrize(
    "options",
    ["", "-s", "-N", "-l | tail -n +2", "-Nl | tail -n +2", "-h -o '%R|%c|%m|%G|%f|%C|%A|%F'", "-O cpus,nodes"],
)
def test_sinfo_shows_a_slurm_pool_as_slurm_does(sides, options):
    real, ours = (side(f"sinfo -p long {options}").stdout for side in sides)
    assert ours == real and real


def test_sinfo_shows_other_pools_as_partitions(with_jobs):
    assert with_jobs[1]("sinfo -h -p local -o '%P %t %C %m'").stdout == "local mix 2/6/0/8 8192\n"


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("squeue --start", 1, "does not support --start"),
        ("squeue -o %W", 1, "unsupported format specification: %W"),
        ("sacct --json", 1, "does not support --json"),
        ("sinfo -R", 1, "does not support --list-reasons"),
        ("scancel -n ''", 1, "--name is empty"),
        ("scontrol update JobId=1", 1, "does not support `update JobId=1`"),
        ("srun hostname", 1, "only inside a job"),
        ("sbatch -t xx --wrap true", 255, "--time: 'xx' is not a time"),
        ("sbatch -d afterok:1 --wrap true", 1, "Job dependency problem"),
        ("sbatch --test-only -M local --wrap 'srun -n 1 --mpi=pmix a.out'", 1, "it calls srun --mpi"),
        ("sbatch --test-only -M local --wrap 'srun --mpi none -t 5 a.out'", 1, "it calls srun --time"),
        ("sbatch --test-only -c 999 --wrap true", 1, "Requested node configuration is not available"),
    ],
)
def test_what_is_unsupported_or_wrong_is_named(sides, line, status, message):
    done = sides[1](line, status)
    assert message in done.stderr and not done.stdout


STEPS = """#!/bin/bash
#SBATCH -n 2 -N 1 -o steps.out
srun -l sh -c 'echo $SLURM_PROCID of $SLURM_NTASKS in $SLURM_JOB_ID; exit $((SLURM_PROCID + 2))' 2> err | sort
echo ${PIPESTATUS[0]}; sort err
srun -n1 sh -c 'kill -9 $$' 2> /dev/null; echo $?
srun -n1 missing 2> /dev/null; echo $?
srun -n 9 true; echo $?
srun; echo $?
echo in | srun cat
srun -n1 --export=ALL,A=b -D / sh -c 'echo $A $(pwd)'
srun -o 'o %j %2t %A %a' true; ls o\\ *
for n in 1 2 3; do srun -Q -n1 --exact --mem 10M sh -c 'echo + >> at_once; sleep 0.3; echo - >> at_once' & done; wait
awk '{n += $1 == "+" ? 1 : -1; if (n > 2) print "too many"} END {print NR}' at_once
exit 5
"""


def test_steps_and_waiting(sides):
    for side in sides:
        side.ids["steps"] = side("sbatch -W --parsable --mem 100M", status=5, input=STEPS).stdout.strip()
    assert_alike(sides, "cat steps.out")


REQUEUED = """#!/bin/bash
echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID >> runs
if mkdir once; then scontrol requeue $SLURM_JOB_ID; fi
"""


@pytest.mark.parametrize("partition", ["local", "long"])
def test_a_task_that_requeues_itself_runs_again_before_its_dependents(sides, partition):
    ours = sides[1]
    ours(f"mkdir {partition}")
    job = ours.sbatch(f"-p {partition} -D {partition} -a 7 --export=NONE", REQUEUED)
    ours(f"sbatch -W -d afterok:{job} --wrap true")
    assert ours.read(f"{partition}/runs") == f"{job} 7\n" * 2
    assert "Restarts=1" in ours(f"scontrol show job {job}").stdout


def test_signals_reach_the_steps_or_the_script(sides):
    ours = sides[1]
    step = "trap 'echo step >> heard' USR1; touch ready; while :; do sleep 0.1; done"
    job = ours.sbatch("", f"""#!/bin/bash\ntrap 'echo script >> heard' USR1\nsrun sh -c "{step}" &\nwait; wait\n""")
    wait_until((ours.folder / "ready").exists)
    ours(f"scancel -s USR1 {job}")
    wait_until(lambda: ours.read("heard") == "step\n")
    ours(f"scancel -b --signal SIGUSR1 {job}")
    wait_until(lambda: ours.read("heard") == "step\nscript\n")
    ours(f"scancel {job}")
    ours.until(job, "CANCELLED")


def test_hold_release_and_cancelling_by_state(sides):
    ours = sides[1]
    job = ours.sbatch("-H -a 1-10000 -J many --wrap 'exec sleep 600'")
    ours(f"scontrol release {job}_5")
    ours.until(f"{job}_5", "RUNNING")
    assert ours("squeue -h -n many -o '%i %r'").stdout == f"{job}_[1-4,6-10000] JobHeldUser\n{job}_5 None\n"
    ours("scancel -n many -t PENDING")
    assert ours("squeue -h -n many -o %i").stdout == f"{job}_5\n"
    ours(f"scancel {int(job) + 4}")
    ours.until(f"{job}_5", "CANCELLED")


def test_on_a_slurm_pool_ranks_span_nodes_and_see_the_imitated_id(sides):
    real, ours = sides
    (ours.folder / "rate=1").symlink_to("/bin/sh")
    script = "#!/bin/sh\nsrun -o wide-%j-%t rate=1 -c 'echo $SLURM_JOB_ID $SLURMD_NODENAME'\n"
    job = ours("sbatch -W --parsable -p long -N 2", input=script).stdout.strip()
    assert [ours.read(f"wide-{job}-{rank}") for rank in (0, 1)] == [f"{job} big1\n", f"{job} big2\n"]
    assert (ours.folder / f"slurm-{job}.out").exists()
    real(f"squeue -t all -j {job}", status=1)


def test_a_script_from_anyq_submit_gets_the_real_srun(sides):
    user = sides[1].user
    user.write("plain.sh", "#!/bin/sh\n#SBATCH -p long\nsrun sh -c 'echo $SLURM_STEP_LAUNCHER_PORT'\n")
    assert user("run", "plain.sh").stdout.strip().isdigit()
    command = ("srun", "printenv", "SLURM_STEP_LAUNCHER_PORT")
    assert user("run", "--pool", "slurm", "--", *command).stdout.strip().isdigit()


def test_srun_runs_in_a_job_that_is_forwarded_to_htcondor(htcondor):
    with opted_in(batch_pool("htcondor"), htcondor) as shell:
        job = shell('sbatch -W --parsable -n 2 -o out --wrap "srun printenv SLURM_JOB_ID"').stdout
        assert shell.read("out") == job * 2


def test_on_a_shared_server_each_sees_and_changes_only_their_own(make_service):
    site = make_service().start()
    site.add_agent()
    ana, bo = shell_of(site.ana), shell_of(site.bo)
    job = ana.sbatch("-o out --wrap 'srun id -un; exec sleep 600'")
    wait_until(lambda: ana.read("out") == f"{site.ana.account}\n")
    assert bo(f"squeue -h; sacct -an; sacct -n -j {job}").stdout == ""
    for line in ("scancel", "scancel -s TERM -f", "scontrol requeue"):
        done = bo(f"{line} {job}", status=None)
        assert done.returncode and "Access/permission denied" in done.stderr
    assert ana("squeue -h --me -o '%i %t'").stdout == f"{job} R\n"


def test_commands_for_pools_here_and_behind_ssh_pass_over_the_folder(tmp_path, monkeypatch):
    fill(str(tmp_path), ["slurm"])
    monkeypatch.setenv("PATH", f"{tmp_path}:/bin")
    assert asyncio.run(LocalRunner().run(["printenv", "PATH"])).stdout == "/bin\n"
    assert Depot(str(tmp_path / "depot"), None, None).run(["printenv", "PATH"], "", 60) == [0, "/bin\n", ""]


def test_the_folder_holds_only_what_was_asked_for(anyq):
    folder = anyq("compat", "--folder", "mine").stdout.strip()
    assert {"sbatch", "condor_q"} <= set(os.listdir(folder))
    anyq("compat", "--folder", "mine", "--only", "htcondor")
    assert "sbatch" not in os.listdir(folder)
    assert "a folder of their own" in anyq("compat", "--folder", anyq.root, status=2).stderr
