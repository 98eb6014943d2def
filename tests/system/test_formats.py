"""Each format, from its file to its output."""

import os

from anyq.formats import read_job
from tests.formats import samples
from tests.system.user import LOCAL, batch_pool

JOBS = {
    "a.pbs": "#PBS -N p -J 1-2 -j oe -o pbs.^array_index^ -l select=1:ncpus=2:mpiprocs=2:mem=100mb,walltime=5:00\n"
    'echo "$PWD $PBS_ARRAY_INDEX $(wc -l < $PBS_NODEFILE) ${MINE-unset}"; cd $PBS_O_WORKDIR\n'
    'touch "$TMPDIR/a" && echo "$TMPDIR" > scratch',
    "a.sge": "#!/bin/bash\n#$ -N g -cwd -V -t 3 -pe smp 2 -l h_vmem=50M -o sge.$TASK_ID -hold_jid p\n"
    'echo "$SGE_TASK_ID $NSLOTS $MINE $(cat pbs.1 pbs.2 | wc -l)"',
    "a.lsf": "#!/bin/sh\n#BSUB -J l[4] -oo lsf.%I -W 5 -R rusage[mem=100MB] -w done(g)\n"
    'echo "$LSB_JOBINDEX $MINE $(wc -l < $LSB_DJOB_HOSTFILE) $(wc -l < sge.3)"',
    "glite.jdl": """Executable = "run.sh"; Arguments = "_PARAM_"; Parameters = {a, b}; Environment = {"WHO=$USER!"};
        InputSandbox = {"run.sh", "data"}; StdOutput = "glite._PARAM_"; OutputSandbox = {"glite._PARAM_", "result"};
        Requirements = other.GlueCEPolicyMaxCPUTime > 30 && other.GlueHostMainMemoryRAMSize >= 100
            && other.GlueCEStateStatus == "Production"
            && !Member("x", other.GlueHostApplicationSoftwareRunTimeEnvironment);
        Rank = other.GlueCEStateFreeCPUs;""",
    "dirac.jdl": "Executable = run.sh; Arguments = d; InputSandbox = {run.sh, data}; OutputSandbox = {std.out, res*};"
    'BannedSites = "elsewhere"; Parameters = 2;',
    "collection.jdl": samples.COLLECTION,
    "a.jsdl": samples.JSDL.replace("<URI>data<", "<URI>other<"),
}
POOLS = ("here", "slurm")


def test_each_format_runs_to_its_end_here_and_on_slurm(make_user, slurm):
    anyq = make_user(LOCAL + batch_pool("slurm"), slurm)
    anyq.env |= {"MINE": "mine", "USER": "ana"}
    ids = {}
    for pool in POOLS:
        folder = anyq.mkdir(anyq.work / pool)
        for name, text in {**samples.FILES, **JOBS, "other": "renamed\n"}.items():
            anyq.write(f"{pool}/{name}", text.replace("\n", "\r\n") if name in JOBS else text, 0o644)
        ids[pool] = {name: anyq.submit("--pool", pool, name, cwd=folder) for name in JOBS}
    anyq.finish(*(job for jobs in ids.values() for job in jobs.values()))
    for pool, jobs in ids.items():
        expected = {
            f"{jobs['dirac.jdl']}.1/std.out": "d",
            f"{jobs['dirac.jdl']}.0/result": "payload",
            **{f"pbs.{n}": f"{anyq.env['HOME']} {n} 2 unset" for n in (1, 2)},
            "sge.3": "3 2 mine 2",
            "lsf.4": "4 mine 1 1",
            "glite.a": "a ana!",
            "glite.b": "b ana!",
            f"{jobs['glite.jdl']}.1/result": "payload",
            "o": "",
            "said": "a me",
            "kept/result.txt": "renamed",
        }
        assert {name: anyq.lines(f"{pool}/{name}") for name in expected} == {a: [b] for a, b in expected.items()}
        assert anyq("logs", f"{jobs['collection.jdl']}.1").stdout == "payload\n"
        (scratch,) = anyq.lines(f"{pool}/scratch")
        assert scratch != "/tmp" and not (anyq.work / scratch).exists()
    anyq.write("late.lsf", "#BSUB -w done(nobody)\n")
    assert "a job named 'nobody'" in anyq("submit", "late.lsf", status=2).stderr
    plans = {each["name"]: each for each in anyq.json("plan", "glite.jdl", cwd=folder)["pools"]}
    assert "--time=00:30:00\n" in plans["slurm"]["native_script"] and "--mem=100M\n" in plans["slurm"]["native_script"]
    anyq.write("long.jdl", 'Executable = "/bin/true"; Requirements = other.GlueCEPolicyMaxCPUTime > 60;')
    assert "--partition=long\n" in anyq.json("plan", "long.jdl")["pools"][1]["native_script"]


def test_the_server_reads_no_job_file_and_opens_nothing_that_one_names(anyq):
    """Whoever opened the pipe would wait for ever."""
    trap = anyq.work / "pipe"
    os.mkfifo(trap)
    anyq("server", "start")
    anyq.env["ANYQ_SERVER"] = str(
        next(path for path in anyq.root.rglob("*") if path.is_socket() and "agent" not in path.name)
    )
    files = {
        "sub": f"executable = /bin/true\ninclude : {trap}\nqueue from touch {anyq.work}/ran |",
        "jdl": f'Type = "collection"; Nodes = {{[File = "{trap}"]}};',
    }
    anyq.write(
        "job", f'Executable = "/bin/cat"; StdInput = "{trap}"; InputSandbox = "{trap}"; Arguments = "`touch ran`";'
    )
    job, _ = read_job("job", [], {"hold": True}, str(anyq.work), {})
    for kind, text in zip(("htcondor", "jdl"), files.values(), strict=True):
        for target in ("/plans", "/jobs"):
            assert anyq.call("POST", target, text)[0] == 400
            assert anyq.call("POST", target, job | {"format": kind, "script": text})[0] in (200, 201)
    assert not (anyq.work / "ran").exists()
