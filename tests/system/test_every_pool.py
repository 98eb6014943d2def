"""What must be the same on this machine, and on every batch system that runs here."""

import json
import sys

from tests.system.user import is_alive
from tests.testbed import wait_until

AWKWARD = [
    "a b",
    "it's",
    '"q"',
    "$HOME $(id) `id`",
    "two\nlines",
    "žluťoučký 日本",
    "",
    "{task} %j \\",
    "-x",
    "$(Process)",
]
FORKS = "(setsid sh -c 'echo $$ >> pids; exec sleep 1000' &); env -i sleep 1000 & echo $! >> pids; echo $$ >> pids"


def test_awkward_arguments_and_folders_arrive_unchanged(on_each_pool):
    anyq = on_each_pool
    odd_home = anyq.mkdir(anyq.root / "h ö'm\"e $x %j")
    (odd_home / "anyq.toml").write_text((anyq.home / "anyq.toml").read_text())
    anyq.home, anyq.env["ANYQ_HOME"] = odd_home, str(odd_home)
    folder = anyq.mkdir(anyq.work / "a b'c\"d $e\nf ž {g} %j")
    code = "import json, os, sys; print(json.dumps([os.getcwd(), os.environ['ODD'], *sys.argv[1:]]))"
    name = "--name=" + " ".join(AWKWARD)
    done = anyq("run", name, "--", sys.executable, "-c", code, *AWKWARD, cwd=folder, env={"ODD": AWKWARD[3] + "\n"})
    assert json.loads(done.stdout) == [str(folder), AWKWARD[3] + "\n", *AWKWARD]


def test_exit_codes_and_signals(on_each_pool):
    anyq = on_each_pool
    code = "case $ANYQ_TASK_ID in 9|11|15) kill -$ANYQ_TASK_ID $$;; *) exit $ANYQ_TASK_ID;; esac"
    view = anyq.finish(anyq.sh(code, "--array", "0,3,9,11,15,137,255"), status=1)
    found = [(each["task"], each["exit_code"], each["signal"], each["pool"]) for each in view["attempts"]]
    expected = [
        (0, 0, None),
        (3, 3, None),
        (9, 137, 9),
        (11, 139, 11),
        (15, 143, 15),
        (137, 137, None),
        (255, 255, None),
    ]
    assert found == [(*each, anyq.pool) for each in expected]
    assert all(bool(each["native_id"]) == (anyq.pool != "local") for each in view["attempts"])
    assert view["counts"] == {"done": 1, "failed": 6}


def test_no_process_outlives_its_task(on_each_pool):
    anyq = on_each_pool
    cancelled, timed_out = anyq.sh(FORKS + "; wait"), anyq.sh(FORKS + "; wait", "--time", "2s")
    finished, spinning = anyq.sh(FORKS), anyq.sh("yes > /dev/null & wait", "--cpu-time", "1s")
    wait_until(lambda: len(anyq.lines("pids")) == 9)
    anyq("cancel", cancelled)
    anyq.finish(finished)
    views = [anyq.finish(job, status=1) for job in (cancelled, timed_out, spinning)]
    assert [(view["state"], view["attempts"][0]["state"]) for view in views] == [
        ("cancelled", "cancelled"),
        ("failed", "timed out"),
        ("failed", "timed out"),
    ]
    assert not any(is_alive(int(pid)) for pid in anyq.lines("pids"))


def test_an_sbatch_script(on_each_pool):
    anyq = on_each_pool
    script = anyq.write(
        "sweep",
        "#!/bin/bash\n#SBATCH -J scan --array=2-6:4 -c 2 --mem=100M -t 5\n#SBATCH --hold\n"
        'echo "$SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $SLURM_JOB_NAME $SLURM_SUBMIT_DIR $1"\n',
    )
    job = anyq.submit("sweep", "x y")
    script.write_text("#!/bin/sh\nexit 1\n")
    anyq("release", job)
    anyq.finish(job)
    for task in (2, 6):
        assert anyq.lines(f"slurm-2000000001_{task}.out") == [f"2000000001 {task} 2 scan {anyq.work} x y"]
    anyq.write("single", "#!/bin/sh\n#SBATCH -o id-%j\necho $SLURM_JOB_ID\n")
    job_id = anyq("run", "single").stdout.strip()
    assert anyq.lines(f"id-{job_id}") == [job_id]
    assert job_id == (anyq.json("show", 2)["attempts"][0]["native_id"] if anyq.pool == "slurm" else "2000000003")


def test_a_submit_file_with_file_transfer(on_each_pool):
    anyq = on_each_pool
    anyq.mkdir(anyq.work / "data")
    anyq.write("data/in.txt", "payload\n")
    script = anyq.write("job.sh", '#!/bin/sh\necho "$1|$2|$GREETING|${LANG-unset}"; cat in.txt > "copy.$2"\n', 0o644)
    anyq.write(
        "job.sub",
        'executable = job.sh\narguments = "\'$(word) !\' $(Process)"\nenvironment = "GREETING=hi"\nhold = true\n'
        "output = out.$(Process)\ntransfer_input_files = data/in.txt\nrequest_memory = 50 * 2\n"
        'requirements = OpSys == "LINUX" && Memory >= RequestMemory\nqueue word in (one, two)\n',
    )
    job = anyq.submit("job.sub")
    script.write_text("#!/bin/sh\nexit 1\n")
    anyq("release", job)
    assert anyq.finish(job)["request"]["memory_mib"] == 100
    assert anyq.lines("out.0") + anyq.lines("out.1") == ["one !|0|hi|unset", "two !|1|hi|unset"]
    assert anyq.lines("copy.0") == anyq.lines("copy.1") == ["payload"]
    assert not (anyq.work / "in.txt").exists()


def test_software_must_be_where_the_job_goes(on_each_pool):
    anyq = on_each_pool
    anyq.write("job", "#!/bin/bash\n#SBATCH -t 1\nmodule load gcc\n")
    assert "uses `module`" in anyq("run", "job", status=1).stderr
    assert anyq("run", "job", env={"BASH_FUNC_module%%": '() { echo "loaded $2"; }'}).stdout == "loaded gcc\n"
