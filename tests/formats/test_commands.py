"""Detection, plain commands, and what all formats share."""

import subprocess
import sys

import pytest

from anyq.adtext import quote
from anyq.errors import InputError
from anyq.formats import command_job, read_job
from anyq.formats.arrays import Array
from anyq.formats.environment import captured
from anyq.formats.expressions import fault
from tests.formats.jobs import task, tasks


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#!/bin/sh\n#SBATCH -t 5\ntrue", "slurm"),
        ("#!/bin/sh\n#PBS -l walltime=5\n#SBATCH -t 5\ntrue", "slurm"),
        ("#!/bin/sh\nset -e\n#SBATCH -t 5\n", "slurm"),
        ('#!/bin/sh\necho "$SLURM_ARRAY_TASK_ID"', "slurm"),
        ("#!/bin/sh\necho $((SLURM_ARRAY_TASK_ID + 1))", "slurm"),
        ("#!/bin/sh\nsrun hostname", "slurm"),
        ("#!/usr/bin/python3\nimport os\nos.environ['SLURM_JOB_ID']", "slurm"),
        ("#!/bin/sh\n# srun $SLURM_JOB_ID\necho srun '$SLURM_JOB_ID' $SLURM_CONF", "command"),
        ("#!/bin/sh\nsbatch <<EOF\n#!/bin/sh\n#SBATCH -t 5\nsrun x \\$SLURM_JOB_ID\nEOF", "command"),
        ("#!/bin/sh\ncat <<'EOF'\n#PBS -q a\nexecutable = x\nqueue\nEOF", "command"),
        ("#!/usr/bin/python3\nexecutable = 1\nqueue = []", "command"),
        ("executable = /bin/true\nQueue", "htcondor"),
        ("#!/bin/bash\nexecutable = /bin/true\nqueue 2", "htcondor"),
        ("#!/usr/bin/env condor_submit\nexecutable = /bin/true\nqueue", "htcondor"),
        ("executable = /bin/true\nqueue a,b,c from (\njob x y\n)", "htcondor"),
        ("#!/bin/sh\n#PBS -l walltime=5\necho $SLURM_JOB_ID", "pbs"),
        ("#PBS -q a\nexecutable=./fit\njob a b", "pbs"),
        ("#!/bin/sh\ncd $PBS_O_WORKDIR", "pbs"),
        ("#!/bin/sh\n#BSUB -n 4\n", "lsf"),
        ("#!/usr/bin/python3\nimport os\nos.environ['LSB_JOBINDEX']", "lsf"),
        ("#!/bin/sh\ndate\n#$ -cwd\n", "gridengine"),
        ("#!/bin/sh\n#$Id: job 12 $\n#$ ------\n##PBS -q a", "command"),
        ('[\nExecutable = "/bin/ls";\n]', "jdl"),
        ('[ JobName = "a"; Executable = "/bin/ls" ]', "jdl"),
        ('executable = "/bin/ls"; // why', "jdl"),
    ],
)
def test_the_format_follows_the_content(folder, text, expected):
    assert folder.read(text)["format"] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<?xml version="1.0"?>\n<jsdl:JobDefinition xmlns:jsdl="x"/>', "job:2: there is no JobDefinition in the"),
        ("", "job:1: the file is empty"),
        ("print(1)", "job:1: this is neither a submit file nor a script"),
        ("#!/bin/sh\n#SBATCH -t 5".encode("utf-16"), "job:1: .*UTF-8"),
        ("\n#!/bin/sh\n#SBATCH -t 5", "job:1: the first line"),
        ("#!/bin/sh\n#SBATCH -t 5\n\0", "job:3: there is a NUL"),
    ],
)
def test_files_that_cannot_be_run_are_refused(folder, text, message):
    with pytest.raises(InputError, match=message):
        folder.read(text)


@pytest.mark.parametrize(("path", "cause"), [("absent", "No such file"), (".", "Is a directory")])
def test_an_unreadable_path_is_bad_input(tmp_path, path, cause):
    with pytest.raises(InputError, match=f"{path}: {cause}"):
        read_job(path, [], {}, str(tmp_path), {})


@pytest.mark.parametrize(
    "text", ["#!/bin/sh\n#SBATCH -t 5\ntrue\n", "executable = /bin/true\nqueue a from (\nx\n)\n", "#!/bin/sh\ntrue\n"]
)
def test_a_windows_file_reads_like_a_clean_one(folder, text):
    assert folder.read("\ufeff" + text.replace("\n", "\r\n")) == folder.read(text)


def test_a_plain_script_is_captured_with_its_odd_bytes(folder):
    job = folder.read(b"#!/bin/sh\necho \xe9", args=["{a}"], environ={"A": "{b}"})
    path = str(folder.path / "job")
    assert job["executables"] == {path: "#!/bin/sh\necho \udce9"}
    assert (job["name"], job["environment"], "indices" in job) == ("job", {"A": "{b}"}, False)
    assert [task(job)[key] for key in ("argv", "stdout", "stderr")] == [[path, "{a}"], "LOGS/0.out", "LOGS/0.err"]


def test_a_binary_runs_in_place(tmp_path):
    job, notes = read_job("/bin/true", ["x"], {}, str(tmp_path), {})
    assert (task(job)["argv"], "executables" in job, notes) == (["/bin/true", "x"], False, [])


def test_an_executable_without_an_interpreter_gets_sh(folder):
    path = folder.write("plain", "echo hi", 0o755)
    job, notes = read_job("plain", [], {}, str(folder.path), {})
    assert job["executables"] == {str(path): "#!/bin/sh\necho hi"}
    assert notes == ["plain:1: there is no #! line, so /bin/sh runs this script"]


def test_options_shape_a_command():
    overrides = {"array": "2-4:2%1", "output": "{%x}-%A-%3a-%j-%N%%", "name": "n", "request": {"cpus": 2}, "hold": True}
    job, _ = command_job(["echo", "{task}"], overrides, "/a{b}", {})
    assert (job["indices"], job["throttle"], job["name"], job["hold"]) == ([(2, 4, 2)], 1, "n", True)
    last = tasks(job)[1]
    assert (last["argv"], last["cwd"], last["request"]) == (["echo", "{task}"], "/a{b}", {"cpus": 2})
    assert last["stdout"] == last["stderr"] == "{n}-7-004-7.4-n1%"


def test_staging_brings_a_relative_program_along(folder):
    folder.write("data/a", "")
    job, _ = command_job(["./p"], {"inputs": ["data"], "fetch": ["out/b"]}, str(folder.path), {})
    assert task(job)["staging"] == {"keep_paths": True, "executable": True, "inputs": ["data"], "outputs": ["out/b"]}
    assert task(job)["argv"] == [f"{folder.path}/p"]
    job, _ = command_job(["data/a"], {"inputs": ["data"]}, str(folder.path), {})
    assert (task(job)["argv"], task(job)["staging"]) == (["data/a"], {"keep_paths": True, "inputs": ["data"]})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"array": "5-1"}, "--array: '5-1' has no indices"),
        ({"array": "1-99999999"}, "more than 10,000,000 tasks"),
        ({"array": "1-5%"}, "needs a number after the %"),
        ({"array": ""}, "not a list of indices"),
        ({"inputs": ["absent"]}, "--input: 'absent' does not exist"),
        ({"requirements": "a) || (b"}, "--requires: .* closes nothing"),
        ({"attributes": {"A": "two words"}}, "--set A: "),
    ],
)
def test_bad_options_are_named(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        command_job(["true"], overrides, str(tmp_path), {})


@pytest.mark.parametrize(
    ("text", "indices"),
    [("3", [3]), ("0-10:5,11", [0, 5, 10, 11]), ("9,1-3,2", [1, 2, 3, 9]), ("1-7:3,2-8:3", [1, 2, 4, 5, 7, 8])],
)
def test_array_ranges_ascend_and_are_apart(text, indices):
    array = Array(text)
    assert ([n for each in array.ranges for n in each], array.count) == (indices, len(indices))


def test_an_enclosing_job_leaves_no_variables():
    own = {"PATH": "/bin", "SLURM_CONF": "/c", "ANYQ_HOME": "/h", "SGE_ROOT": "/s", "_CONDOR_SCHEDD_HOST": "h"}
    names = "SLURM_JOB_ID SLURMD_NODENAME PBS_JOBID LSB_JOBID SGE_TASK_ID NSLOTS _CONDOR_SLOT ANYQ_POOL"
    assert captured(own | dict.fromkeys([*names.split(), "CUDA_VISIBLE_DEVICES"], "1")) == own
    outside = {"CUDA_VISIBLE_DEVICES": "1", "JOB_ID": "mine"}
    assert captured(outside) == outside


@pytest.mark.parametrize(
    "text",
    [
        'regexp("a#[(\\"", TARGET.Name) && !(x =?= undefined)',
        "a ?: -1.5e3",
        "a ? : b",
        "x is null || y ISNT z // why",
        "member(a, {1, 2}) && [b = 1; c = {};].b > time()",
        "'odd name'[0] >= .5",
    ],
)
def test_sound_expressions_pass(text):
    assert fault(text) is None


@pytest.mark.parametrize("text", ["a &&", "&& a", "(a", "a)", '"a', "2G", "a = 1", "a # b", "f(a,)", "a, b", "(a]"])
def test_slips_in_expressions_are_caught(text):
    assert "is not an expression" in fault(text)


def test_quoted_text_survives_the_classad_library():
    classad2 = pytest.importorskip("classad2")
    text = 'a"b\\c\n\té'
    assert classad2.ExprTree(quote(text)).eval() == text


@pytest.mark.parametrize(
    ("call", "absent"),
    [
        ("command_job(['true'], {}, '/', {})", ["anyq.formats.slurm", "anyq.formats.htcondor", "anyq.formats.detect"]),
        ("read_job('a', [], {}, '.', {})", ["anyq.formats.htcondor"]),
        ("read_job('b', [], {}, '.', {})", ["anyq.formats.slurm"]),
    ],
)
def test_reading_imports_nothing_heavy(folder, call, absent):
    folder.write("a", "#!/bin/sh\n#SBATCH -t 5 -w n1\nmodule load x\nsrun y")
    folder.write("b", "executable = /bin/true\narguments = $INT(Process)\nqueue 2")
    code = f"import sys; old = set(sys.modules); from anyq.formats import *; {call}; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=folder.path, text=True).split()
    assert not {*absent, "typing", "dataclasses", "pathlib", "msgspec", "subprocess", "anyq.spec"} & set(loaded)
