import time

import pytest

from anyq.errors import InputError
from anyq.formats.slurm import values
from tests.formats.jobs import task, tasks


def test_defaults(folder):
    job = folder.read("#!/usr/bin/env  -S bash -e \n#SBATCH\n", args=["{a}"], environ={"A": "1", "SLURM_JOB_ID": "3"})
    only = task(job)
    assert only["argv"] == ["/usr/bin/env", "-S bash -e", "SCRIPT", "{a}"]
    assert (only["stdout"], only["stderr"], only["request"]) == ("slurm-901.out", "slurm-901.out", {"cpus": 1})
    assert (job["name"], job["environment"], folder.notes) == ("job", {"A": "1"}, [])
    assert (only["imitated"]["SLURM_JOB_ID"], only["env"]["SLURM_SUBMIT_DIR"]) == ("901", str(folder.path))
    assert not {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SLURM_ARRAY_TASK_ID"} & {*only["imitated"], *only["env"]}


@pytest.mark.parametrize(
    ("options", "request_"),
    [
        ("-t 30", {"time_s": 1800}),
        ("-t 30:01", {"time_s": 1860}),
        ("-t 0-2", {"time_s": 7200}),
        ("-t 6-24", {"time_s": 7 * 86400}),
        ("-t 0", {}),
        ("--mem=0 --exclusive", {"whole_memory": True, "whole_node": True}),
        ("-n4 -c2 --mem-per-cpu=1g", {"cpus": 8, "ranks": 4, "memory_mib": 8192, "memory_per": "cpu"}),
        ("-N2 --mem=1G --tmp=1G", {"cpus": 2, "nodes": 2, "ranks": 2, "memory_mib": 2048, "disk_mib": 2048}),
        ("--gres=gpu", {"gpus": 1}),
        ("--gres=gpu:a100:2,Fpga:1k", {"gpus": 2, "gpu_type": "a100", "resources": {"fpga": 1024}}),
        ("--gres=gpu:2080ti", {"gpus": 1, "gpu_type": "2080ti"}),
        ("--gres=none", {}),
        ("-G2 --cpus-per-gpu=3 --mem-per-gpu=1G", {"gpus": 2, "cpus": 6, "memory_mib": 2048}),
        ("-n3 --gpus-per-task=v100:1", {"cpus": 3, "ranks": 3, "gpus": 3, "gpu_type": "v100"}),
        ("-N2 --gpus-per-node=2 --ntasks-per-gpu=2", {"cpus": 8, "ranks": 8, "nodes": 2, "gpus": 4}),
        ("--tres-per-task=cpu=2,gres/gpu:1", {"cpus": 2, "gpus": 1}),
        ("--mincpus=3", {"cpus": 3}),
        ("-N1-4 -n8", {"cpus": 8, "ranks": 8}),
    ],
)
def test_requests_are_totals(folder, options, request_):
    assert task(folder.sbatch(options))["request"] == {"cpus": 1, **request_}


@pytest.mark.parametrize(
    ("options", "overrides", "request_", "variables"),
    [
        (
            "-c2 --mem-per-cpu=1G",
            {"cpus": 4},
            {"cpus": 4, "memory_mib": 4096, "memory_per": "cpu"},
            {"CPUS_PER_TASK": "4"},
        ),
        ("-t5", {"cpus": 3, "time_s": 9}, {"cpus": 3, "time_s": 9}, {"CPUS_PER_TASK": "3", "CPUS_ON_NODE": "3"}),
        ("-n4", {"cpus": 8}, {"cpus": 8, "ranks": 4}, {"NTASKS": "4", "CPUS_PER_TASK": "2"}),
        ("-n4", {"cpus": 2}, {"cpus": 2, "ranks": 2}, {"NTASKS": "2"}),
        ("--mem=0", {"memory_mib": 50}, {"cpus": 1, "memory_mib": 50}, {"MEM_PER_NODE": "50"}),
        ("--gres=gpu:a:2", {"gpus": 0}, {"cpus": 1, "gpus": 0}, {}),
        (
            "-N4 --ntasks-per-node=2 --mem=1G",
            {"nodes": 1},
            {"cpus": 2, "ranks": 2, "ranks_per_node": 2, "nodes": 1, "memory_mib": 1024},
            {"NNODES": "1", "NTASKS": "2"},
        ),
    ],
)
def test_layout_and_variables_follow_the_command_line(folder, options, overrides, request_, variables):
    job = folder.sbatch(options, request=overrides)
    assert (task(job)["request"], "system" in job) == (request_, False)
    assert {name: (task(job)["imitated"] | task(job)["env"])[f"SLURM_{name}"] for name in variables} == variables


def test_an_amount_per_node_is_not_silently_spread_over_nodes(folder):
    assert (task(folder.sbatch("-n4 --mem=1G"))["request"]["nodes"], folder.notes) == (1, [])
    spread = task(folder.sbatch("-n4 --mem=1G --tmp=1G", "srun a"))["request"]
    assert ("nodes" in spread, spread["memory_per"]) == (False, "node")
    assert [note.split(";")[0] for note in folder.notes] == ["job:2: --tmp is taken as the total over all nodes"]


def test_the_command_line_beats_variables_which_beat_the_script(folder):
    environ = {"SBATCH_JOB_NAME": "b", "SBATCH_TIMELIMIT": "2", "SBATCH_MEM_PER_CPU": "7", "SBATCH_NO_REQUEUE": "0"}
    job = folder.sbatch("-J a -t 1 --mem=1G -o %x -D sub -a 1-9%2", environ=environ, name="c", error="e%a", array="4")
    only = task(job)
    assert only["request"] == {"cpus": 1, "time_s": 120, "memory_mib": 7, "memory_per": "cpu"}
    assert (only["stdout"], only["stderr"], only["cwd"]) == ("c", f"{folder.path}/e4", f"{folder.path}/sub")
    assert (only["env"]["SLURM_JOB_NAME"], {"rerunnable", "throttle"} & set(job)) == ("c", set())


def test_an_array_has_its_variables_and_file_names(folder):
    job = folder.sbatch("--array=0-10:5%2")
    last = tasks(job)[-1]
    assert (job["throttle"], last["stdout"]) == (2, "slurm-900_10.out")
    names = ("JOB_ID", "TASK_ID", "TASK_COUNT", "TASK_MIN", "TASK_MAX", "TASK_STEP")
    assert [last["env"][f"SLURM_ARRAY_{name}"] for name in names] == ["900", "10", "3", "0", "10", "5"]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("%A_%3a.%5j", "900_004.00901"), ("{%x}%%j%z", "{a%j}%j%z"), ("%N.%2t.%s", "n1.00.batch"), ("\\\\%j", "%j")],
)
def test_file_patterns(folder, pattern, name):
    only = task(folder.sbatch(f"-a 4 -J a%j -o {pattern} -i {pattern} --open-mode=append"))
    assert (only["stdout"], only["stdin"], only["append"]) == (name, name, True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("ALL,A=new,C=", {"A": "new", "B": "2", "C": "", "HOME": "/h"}),
        ("NONE", {"HOME": "/h", "PATH": "/usr/local/bin:/usr/bin:/bin"}),
        ("B,D", {"B": "2", "HOME": "/h", "PATH": "/usr/local/bin:/usr/bin:/bin"}),
        ("NIL", {}),
    ],
)
def test_export(folder, value, expected):
    job = folder.sbatch(f"--export={value}", environ={"A": "1", "B": "2", "HOME": "/h", "SLURM_CONF": "/c"})
    assert job["environment"] == {**expected, "SLURM_CONF": "/c"}


def test_export_file(folder):
    folder.write("vars", "A=1\n2\0B==\0")
    assert folder.sbatch("--export-file=vars", environ={"C": "3"})["environment"] == {"A": "1\n2", "B": "="}


def test_policy(folder):
    job = folder.sbatch("-Hp a,b -A phys --nice --no-requeue --signal=B:USR1@90 -d afterok:3:4,5,singleton")
    assert [job[key] for key in ("queues", "account", "priority")] == [["a", "b"], "phys", -100]
    assert [job[key] for key in ("hold", "rerunnable", "singleton")] == [True, False, True]
    assert [(wait["job"], wait["until"]) for wait in job["after"]] == [(3, "done"), (4, "done"), (5, "ended")]
    assert (job["notice"], "native" in job, folder.notes) == ({"signal": 10, "before_s": 90}, False, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("now+90", (3, 10, 12, 1, 30)),
        ("now+2days", (3, 12, 12, 0, 0)),
        ("16:00", (3, 10, 16, 0, 0)),
        ("8:30am", (3, 11, 8, 30, 0)),
        ("midnight", (3, 11, 0, 0, 0)),
        ("tomorrow", (3, 11, 0, 0, 0)),
        ("2031-04-02T05:06", (4, 2, 5, 6, 0)),
        ("04/02/31", (4, 2, 0, 0, 0)),
    ],
)
def test_begin(text, expected):
    now = time.mktime((2031, 3, 10, 12, 0, 0, 0, 0, -1))
    assert time.localtime(values.moment(text, now))[:6] == (2031, *expected)


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ("-C big", ["n2", "n3"]),
        ("-C 'big&(amd|arm)'", ["n3"]),
        ("-C big,intel", ["n2"]),
        ("-C 'intel|amd&big'", ["n2", "n3"]),
        ("-w n2", ["n2"]),
        ("-x n[1-2] -C big", ["n3"]),
    ],
)
def test_constraints_and_node_lists_select_nodes(folder, options, fits):
    pytest.importorskip("htcondor2")  # It turns on HTCondor's scoping.
    classad2 = pytest.importorskip("classad2")
    job = classad2.ClassAd({"Requirements": classad2.ExprTree(task(folder.sbatch(options))["requirements"])})
    features = {"n1": "intel", "n2": "big,intel", "n3": "amd,big"}
    nodes = [classad2.ClassAd({"Machine": n, "Features": f, "Requirements": True}) for n, f in features.items()]
    assert [node["Machine"] for node in nodes if job.symmetricMatch(node)] == fits


@pytest.mark.parametrize(
    ("options", "native", "system"),
    [
        ("-q high --contiguous", ["--qos=high", "--contiguous"], None),
        ("--mail-type=BEGIN --mail-type END", ["--mail-type=END"], None),
        ("--signal=USR1@5", ["--signal=USR1@5"], None),
        ("-L matlab:2", ["--licenses=matlab:2"], "slurm"),
        ("-C '[a|b]'", ["--constraint=[a|b]"], "slurm"),
        ("-N3 -w n1,n2", ["--nodelist=n[1-2]"], "slurm"),
    ],
)
def test_what_only_slurm_can_do_is_passed_on_and_named(folder, options, native, system):
    job = folder.sbatch(options)
    assert (job["native"], job.get("system")) == ({"slurm": native}, system)
    assert [note.split()[:2] for note in folder.notes] == [["job:2:", line.split("=")[0]] for line in native]


def test_ignored_directives_are_named(folder):
    lines = ["#!/bin/sh", "##SBATCH -t 1", "# #SBATCH -t 2", " #SBATCH -t 3", "#SBATCH -W", "#PBS -q a", "date"]
    job = folder.read("\n".join([*lines, "#SBATCH -t 4", "cat <<E", "#SBATCH -t 5", "E"]))
    assert task(job)["request"] == {"cpus": 1}
    assert sorted(note.split(": ")[0] for note in folder.notes) == ["job:4", "job:5", "job:6", "job:8"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--tiem=5", "did you mean --time"),
        ("--m=5", "ambiguous"),
        ("-Z", "no option '-Z'"),
        ("--hold=1", "takes no value"),
        ("-J\n#SBATCH -t 5", "--job-name needs a value"),
        ("-J a b", "'b' is not an option"),
        ('-J "a', "quote is not closed"),
        ("--mem=1.5G", "not a size"),
        ("--mem=999999999999999T", "too large"),
        ("--mem=1G --mem-per-cpu=1G", "cannot be combined"),
        ("-t 1h", "not a time"),
        ("-n $N", "variables are not expanded"),
        ("-c 0", "above 0"),
        ("-N1 -n3 --ntasks-per-node=2", "do not fit"),
        ("--gres=gpu:a:1,gpu:b:1", "several types"),
        ("-C 'a&'", "out of place"),
        ("-x n[1-", "brackets"),
        ("-d 'afterok:1?afterok:2'", "one of several"),
        ("-d afterok:", "not a dependency"),
        ("-b soon", "not a time"),
        ("--signal=B:NOPE", "not a signal"),
        ("--mail-type=NEVER", "names no event"),
        ("--test-only", "anyq plan"),
        ("hetjob", "heterogeneous"),
        ("-A <your account>", "'<your account>' is a template's placeholder"),
        ("-J {{ name }}", "placeholder"),
        ("-t {time}", "placeholder"),
        ("\u2013-time=5", "U\\+2013"),
    ],
)
def test_a_malformed_directive_is_an_error_with_its_line(folder, options, cause):
    with pytest.raises(InputError, match=f"^job:2: .*{cause}"):
        folder.sbatch(options)
