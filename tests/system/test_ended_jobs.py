"""Slurm forgets a job MinJobAge after its end. Cromwell takes a job for alive until `squeue -j ID` fails."""

from tests import testbed
from tests.system.slurm_commands import Shell, shell_of
from tests.testbed import wait_until

QUESTIONS = ("squeue -j {}", "squeue -h -t all -j {}", "squeue -h -j {}_0", "scontrol show job {}", "squeue -h -j {},9")
SIX_MINUTES_LATER = "import time\nnow = time.time\ntime.time = lambda: now() + 360\n"


def later(shell):
    shell.user.write("sitecustomize.py", SIX_MINUTES_LATER)
    return Shell(shell.folder, shell.env | {"PYTHONPATH": str(shell.folder)}, shell.who)


def answers(shell, job):
    found = [shell(question.format(job), status=None) for question in QUESTIONS]
    return [(done.returncode, done.stdout, done.stderr) for done in found]


def test_a_killed_job_is_forgotten_after_five_minutes_except_by_sacct(anyq):
    shell = shell_of(anyq)
    job = shell.sbatch("--wrap 'kill -9 $$'")
    shell.until(job, "FAILED")
    assert shell(f"squeue -h -j {job}").stdout == ""
    assert "JobState=FAILED" in shell(f"scontrol show job {job}").stdout
    for question in (f"squeue -j {job}", f"scontrol show job {job}"):
        assert "Invalid job id specified" in later(shell)(question, status=1).stderr
    assert later(shell).states(job) == ["FAILED"]


def test_an_array_is_known_while_any_task_is_unfinished(anyq):
    shell = shell_of(anyq)
    job = shell.sbatch("-H -a 0-2 --wrap true")
    shell(f"scontrol release {job}_1")
    shell.until(f"{job}_1", "COMPLETED")
    for question in (f"squeue -h -j {job}_1", f"squeue -h -t R -j {job}", f"squeue -h -t CD -j {job}"):
        assert later(shell)(question).stdout == ""
    later(shell)(f"squeue -j {int(job) + 1}", status=1)


def test_a_forgotten_job_gets_the_answers_that_slurm_gives(make_user):
    with testbed.started("slurm", "MinJobAge=2\n") as bed:
        ours = shell_of(make_user())
        real = Shell("/", bed.env, testbed.as_user())
        native = real.sbatch("-H --wrap true")
        imitated = ours.sbatch("-H --wrap true")
        real(f"scancel {native}")
        ours(f"scancel {imitated}")
        wait_until(lambda: real(f"squeue -j {native}", status=None).returncode, timeout_s=180)
        assert answers(later(ours), imitated) == answers(real, native)
