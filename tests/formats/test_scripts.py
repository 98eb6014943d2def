"""#PBS, #$ and #BSUB scripts."""

import re
import time

import pytest

from anyq.errors import InputError
from tests.formats.jobs import task, tasks

ENVIRON = {"HOME": "/home/ana", "SHELL": "/bin/zsh", "PATH": "/my/bin", "MINE": "1", "OTHER": "2"}


@pytest.fixture
def read(folder):
    def read(directives, body="true", **keywords):
        return folder.read(f"#!/bin/bash\n{directives}\n{body}\n", environ=ENVIRON, **keywords)

    return read


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        ("#PBS -l walltime=30", {"time_s": 30}),
        ("#PBS -lwalltime=30:00,cput=1:02:03:04", {"time_s": 1800, "cpu_time_s": 93784}),
        ("#PBS -l mem=2000", {"memory_mib": 1}),
        ("#PBS -l mem=2g, file=1mw", {"memory_mib": 2048, "disk_mib": 8}),
        ("#PBS -l select=13:ncpus=10:mem=20gb", {"nodes": 13, "cpus": 130, "memory_mib": 260 * 1024}),
        ("#PBS -l select=2:ncpus=2:ngpus=1,place=pack:excl", {"nodes": 1, "cpus": 4, "gpus": 2, "whole_node": True}),
        ("#PBS -l select=ncpus=4:mpiprocs=2", {"nodes": 1, "cpus": 4, "ranks": 2, "ranks_per_node": 2}),
        ("#PBS -l select=1:mem=1gb+2:ncpus=2", {"nodes": 3, "cpus": 6, "memory_mib": 3072}),
        (
            "#PBS -l pmem=1gb,nodes=2:ppn=3",
            {"nodes": 2, "cpus": 6, "ranks": 6, "ranks_per_node": 3, "memory_mib": 6144},
        ),
        ("#PBS -l ncpus=4,vmem=1gb,ngpus=1", {"cpus": 4, "memory_mib": 1024, "gpus": 1}),
        ("#PBS -l walltime=1\n  #PBS -l \\\n walltime=2", {"time_s": 2}),
        ("#pbs\t-l\tSelect=1:NCPUS=2:Mem=1GB", {"nodes": 1, "cpus": 2, "memory_mib": 1024}),
        ("#$ -l h_rt=30", {"time_s": 30}),
        ("#$-l h_rt=1::1 -l 'h_cpu=5 scratch=1G'", {"time_s": 3601, "cpu_time_s": 5, "disk_mib": 1024}),
        ("#$ -l h_vmem=2g", {"memory_mib": 1908}),
        ("#$ -l H_VMEM=2G -PE smp* 4", {"cpus": 4, "memory_mib": 8192}),
        ("#$ -pe smp 4-8 -l gpu=0.25,lic=2,excl", {"cpus": 4, "gpus": 1, "resources": {"lic": 2}, "whole_node": True}),
        ("#$ -soft -l h_rt=5\n#$ -l cuda", {"gpus": 1}),
        ("#$ -l h_rt=5 -clear -l s_rt=9", {"time_s": 9}),
        ("true\n#$ -l h_rt=5#6", {"time_s": 5}),
        ("#$ -pe omp 2 -l mem_per_core=1G", {"cpus": 2, "memory_mib": 2048}),
        ("#PBS -l naccesspolicy=singletask", {"whole_node": True}),
        ("#BSUB -n \\\n 2\nexport A=1\n  #BSUB -W 1 -R select[ngpus>0]", {"cpus": 2, "time_s": 60, "gpus": 1}),
        ("#BSUB -W 30", {"time_s": 1800}),
        ("#BSUB -W 30:00 -c 2/fast -x", {"time_s": 108000, "cpu_time_s": 120, "whole_node": True}),
        ("#BSUB -n4 -R rusage[mem=2GB/task]", {"cpus": 4, "memory_mib": 8192}),
        ("#BSUB -n 8 -R 'span[ptile=4] rusage[mem=10]'", {"cpus": 8, "nodes": 2, "ranks": 8, "memory_mib": 20}),
        ("#BSUB -M 8000000 -R rusage[mem=8000]", {"memory_mib": 8000}),
        ("#BSUB -M 5G -R 'select[mem>4000]' -R 'rusage[mem=4G,lic=2]'", {"memory_mib": 5120, "resources": {"lic": 2}}),
        (
            "#BSUB -nnodes 2 -gpu num=3:gmodel=A100",
            {"nodes": 2, "whole_node": True, "cpus": 2, "ranks": 2, "gpus": 6, "gpu_type": "A100"},
        ),
        ("#BSUB -n 2 -R affinity[core(4)]", {"cpus": 8}),
    ],
)
def test_each_system_has_its_own_units(read, directives, expected):
    assert task(read(directives))["request"] == expected


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ("#$ -l h_rt=30:00", "ambiguous: it may be H:MM or MM:SS"),
        ("#PBS -l select=1,nodes=2", "select and nodes .* ambiguous"),
        ("#PBS -l select=1:walltime=5", "put a comma before it"),
        ("#PBS -A <project>", "placeholder"),
        ("#PBS -l walltime=$T", "variables are not expanded"),
        ("#PBS \u2013l walltime=5", "U\\+2013"),
        ("#PBS -N my job", "'job' is not an option"),
        ("#PBS -N -V", "-N needs a value"),
        ("#PBS -I", "no interactive jobs"),
        ("#PBS -W depend=before:3", "not a dependency that anyq can keep"),
        ("#PBS -l select=9999999:ncpus=9999999", "not a whole number from 1 to"),
        ("#$ -wd /scratch/$JOB_ID", r"cannot fill in \$JOB_ID"),
        ("#$ -pe smp", "needs two values"),
        ("#$ -t 0-3", "start at 1"),
        ("#$ -t 1-9%2", "-tc"),
        ("#$ -cwdd", "no Grid Engine option '-cwdd'"),
        ("#BSUB -W 1:00:00", "MINUTES or H:MM"),
        ("#BSUB -J a[1-3", "not an array"),
        ("#BSUB -w 'done(1) || done(2)'", "not a dependency that anyq can keep"),
        ("#BSUB -R rusage[mem=4", "bracket out of place"),
        ("#BSUB -queue a", "no LSF option '-queue'"),
    ],
)
def test_mistakes_name_their_line_and_cause(read, directives, message):
    with pytest.raises(InputError, match=f"^job:2: .*{message}"):
        read(directives)


@pytest.mark.parametrize(
    ("directives", "remark"),
    [
        ("#PBS -l mem=2000", "job:2: .* it is bytes"),
        ("#PBS -V\ntrue\n#PBS -N a", "job:4: this directive follows a command, so it is ignored"),
        ("#PBS -V\n#$ -cwd", r"job:3: the script is ambiguous: it has #\$ lines too"),
        ("#PBS -m ae", "job:2: -m applies only on PBS pools"),
        ("#$ -V\n #$ -N a", "job:3: this directive is indented"),
        ("#$ -pe smp 2 -l mem=1G", "job:2: .* per slot or per job"),
        ("#$ -pe orte 2", "job:2: .* how it spreads slots"),
        ("#$ -o out.$SGE_TASK_ID", r"job:2: -o keeps \$SGE_TASK_ID"),
        ("#BSUB -n 1\n# BSUB -x", "job:3: a directive with a space after its # is ambiguous"),
        ("#BSUB -R 'select[model == X]'", r"job:2: -R select\[model == X\] needs LSF"),
        ("#BSUB -R rusage[mem=8]", "job:2: -R mem=8 is ambiguous, as it has no unit"),
        ("#BSUB -n 2 -R rusage[mem=8GB]", "job:2: .* per task or per host"),
    ],
)
def test_what_is_guessed_or_left_out_is_named(read, folder, directives, remark):
    read(directives)
    (note,) = folder.notes
    assert re.match(remark, note)


@pytest.mark.parametrize(
    ("directives", "cwd", "stdout", "stderr", "appends"),
    [
        ("#PBS -N a", "/home/ana", "HERE/a.o901", "HERE/a.e901", False),
        ("#PBS -J 4-5 -j oe", "/home/ana", "HERE/job.o900.4", "HERE/job.o900.4", False),
        ("#PBS -t 4-5 -o o -l wd", "HERE", "HERE/o-4", "HERE/job.e900-4", False),
        ("#PBS -J 4-5 -o host:/o.^array_index^ -e logs", "/home/ana", "/o.4", "HERE/logs/900[4].anyq.ER", False),
        ("#PBS -J 4-5 -e e -j eo -d logs", "HERE/logs", "HERE/e", "HERE/e", True),
        ("#PBS -d $PBS_O_WORKDIR/logs -j oe -o o", "HERE/logs", "HERE/o", "HERE/o", False),
        ("#BSUB -cwd ${HOME}/a -oo o", "/home/ana/a", "o", "o", False),
        ("#$ -N a", "/home/ana", "a.o901", "a.e901", True),
        ("#$ -cwd -t 4-5 -o logs -e ~/$JOB_NAME.$TASK_ID", "HERE", "logs/job.o900.4", "/home/ana/job.4", True),
        ("#$ -wd /w -j yes -o {$JOB_ID}", "/w", "{901}", "{901}", True),
        ("#BSUB -J a", "HERE", "LOGS/0.out", "LOGS/0.out", False),
        ("#BSUB -J a[4-5] -o %J.%I -cwd logs", "HERE/logs", "900.4", "900.4", True),
        ("#BSUB -oo logs/ -eo e%I", "HERE", "logs/901.out", "e0", False),
    ],
)
def test_start_folders_and_output_names(read, folder, directives, cwd, stdout, stderr, appends):
    (folder.path / "logs").mkdir()
    first = tasks(read(directives))[0]
    found = [first[key].replace(str(folder.path), "HERE") for key in ("cwd", "stdout", "stderr")]
    assert (*found, first.get("append", False)) == (cwd, stdout, stderr, appends)


@pytest.mark.parametrize(
    ("directives", "exported", "is_login"),
    [
        ("#PBS -N a", {}, True),
        ("#PBS -V", {"MINE": "1", "OTHER": "2"}, False),
        ("#PBS -v \"MINE,NEW='a,b'\"", {"MINE": "1", "NEW": "a,b"}, True),
        ("#$ -v MINE -v NEW='a b'", {"MINE": "1", "NEW": "a b"}, True),
        ("#BSUB -J a", {"MINE": "1", "OTHER": "2"}, False),
        ("#BSUB -env none", {}, False),
        ("#BSUB -env 'all, ~MINE, NEW=3'", {"OTHER": "2", "NEW": "3"}, False),
        ("#BSUB -L /bin/bash", {}, True),
    ],
)
def test_export_rules(read, directives, exported, is_login):
    job = read(directives, args=["x"])
    assert {name: value for name, value in job["environment"].items() if name in ("MINE", "OTHER", "NEW")} == exported
    assert task(job)["argv"] == ["/bin/bash", *["-l"] * is_login, "SCRIPT", "x"]


def test_which_program_reads_the_script(folder):
    def argv(text):
        return task(folder.read(text, environ=ENVIRON))["argv"][:-1]

    assert argv("#PBS -V\ntrue") == ["/bin/zsh"]
    assert argv("#!/bin/ksh\n#PBS -V -S /bin/csh") == ["/bin/ksh"]
    assert argv("#!/bin/ksh\n#$ -V -S /bin/csh") == ["/bin/csh"]
    assert argv("#BSUB -n 1\ntrue") == ["/bin/sh"]
    assert argv("#!/usr/bin/python3\n#PBS -N a") == ["/bin/zsh", "-l", "-c", 'exec "$0" "$@"', "/usr/bin/python3"]


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        (
            "#PBS -J 0-9:3%2 -q a@s -A b -h -r n",
            {"indices": [(0, 9, 3)], "throttle": 2, "queues": ["a"], "account": "b", "hold": True, "rerunnable": False},
        ),
        ("#PBS -W depend=afterok:1.s:2[].s,after:3", {"after": [(1, "done"), (2, "done"), (3, "started")]}),
        (
            "#PBS -W group_list=g -l storage=a+b",
            {"native": {"pbs": ["-W group_list=g", "-l storage=a+b"]}, "system": "pbs"},
        ),
        (
            "#$ -t 2-7:4 -tc 1 -q a -q b@n -P c -p -9",
            {"indices": [(2, 6, 4)], "throttle": 1, "queues": ["a", "b"], "account": "c", "priority": -9},
        ),
        ("#$ -hold_jid 1,prep*", {"after": [(1, "ended"), ("prep*", "ended")]}),
        ("#$ -l h_rt=100,s_rt=70", {"notice": {"signal": 10, "before_s": 30}}),
        (
            "#BSUB -J 'a[1-5:2,9]%2' -q 'a b'",
            {"name": "a", "indices": [(1, 5, 2), (9, 9, 1)], "throttle": 2, "queues": ["a", "b"]},
        ),
        ("#BSUB -w '7 && exit(\"a\") && started(8)'", {"after": [(7, "done"), ("a", "failed"), (8, "started")]}),
        ("#BSUB -R 'select[model==E5]'", {"native": {"lsf": ["-R 'select[model==E5]'"]}, "system": "lsf"}),
    ],
)
def test_arrays_dependencies_and_policy(read, directives, expected):
    job = read(directives)
    job["after"] = [(each["job"], each["until"]) for each in job.get("after", ())]
    assert {key: job[key] for key in expected} == expected


def test_start_times_are_local_and_ahead(read):
    for directives in ("#PBS -a 203001020304", "#$ -a 3001020304.00", "#BSUB -b 2030:1:2:3:4"):
        assert time.localtime(read(directives)["begin_at"])[:5] == (2030, 1, 2, 3, 4)
    before = time.time()
    assert before <= read("#PBS -a 0000")["begin_at"] <= time.time() + 25 * 3600


@pytest.mark.parametrize(
    ("directives", "body", "system"),
    [
        ("#PBS -l nodes=1:ppn=2", "mpirun -np $(wc -l < $PBS_NODEFILE) ./a", None),
        ("#PBS -l nodes=1:ppn=2", "mpirun ./a", "pbs"),
        ("#PBS -l nodes=2", "mpirun -np 2 ./a", "pbs"),
        ("#PBS -l nodes=2", "parallel --slf $PBS_NODEFILE", "pbs"),
        ("#$ -pe smp 2", "mpirun -np $NSLOTS ./a", None),
        ("#$ -pe orte 2", "mpirun -np $NSLOTS ./a", "gridengine"),
        ("#BSUB -nnodes 1", "jsrun -n1 ./a", "lsf"),
        ("#BSUB -n 1", "echo jsrun # bsub", None),
    ],
)
def test_a_body_that_needs_its_system_stays_there(read, directives, body, system):
    assert read(directives, body).get("system") == system


def test_torques_gpu_mode_is_no_feature_of_a_node(read):
    requirements = task(read("#PBS -l nodes=1:gpus=1:exclusive_process:fast"))["requirements"]
    assert requirements == 'stringListIMember("fast", TARGET.Features ?: "")'


def test_sizes_and_variables_follow_the_command_line(read):
    cpus = {"request": {"cpus": 3}}
    grid = task(read("#$ -pe smp 8 -l h_vmem=1G", **cpus))
    assert (grid["request"], grid["imitated"]["NSLOTS"]) == ({"cpus": 3, "memory_mib": 3072}, "3")
    torque = task(read("#PBS -l nodes=1:ppn=2", **cpus))
    assert (torque["imitated"]["PBS_NP"], torque["imitated_files"]) == ("3", {"PBS_NODEFILE": "n1\n" * 3})
    lsf = task(read("#BSUB -M 8", request={"cpus": 2, "memory_mib": 5}))
    assert (lsf["imitated"]["LSB_HOSTS"], list(lsf["attributes"])) == ("n1 n1", ["Resource_mem"])


def test_a_staged_script_finds_its_files_in_the_submit_folder_variable(read, folder):
    staged = task(read("#PBS -N a", fetch=["result"], output="out"))
    assert (staged["cwd"], staged["env"]["PBS_O_WORKDIR"]) == (str(folder.path), "WORK")
    assert staged["stdout"] == staged["stderr"] == "out"
