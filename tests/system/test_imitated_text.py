"""What one user has typed reaches another's terminal only as text."""

import pytest

from tests.system.slurm_commands import opted_in
from tests.system.user import ANYQ, LOCAL

AWKWARD = "a\x1b[2Jb\x9b1mc\rd\nFORGED\u202e"


@pytest.fixture(scope="module")
def shell():
    with opted_in(LOCAL) as shell:
        shell.user.mkdir(shell.folder / AWKWARD)
        shell.env["TEXT"] = AWKWARD
        shell.env["JOB"] = shell.sbatch('-H -J "$TEXT" --comment "$TEXT" -D "$TEXT" --wrap true')
        shell(f'{ANYQ} submit --hold --name "$TEXT" --set "Remark=\\"$TEXT\\"" -- echo "$TEXT"')
        yield shell


@pytest.mark.parametrize(
    "line",
    [
        "squeue -o '%j %k %Z'",
        "squeue -O name:40,stdout:200",
        "sacct -j $JOB -o jobname%40,comment%40",
        "sacct -j $JOB -P -o jobname,comment,workdir",
        "scontrol show job",
        "scontrol -o show job $JOB",
        "condor_q",
        "condor_q -nobatch",
        "condor_q -af JobBatchName Args Iwd Remark",
        "condor_q -af:r JobBatchName Remark",
        "condor_q -format '%s\\n' JobBatchName -format '%V\\n' Remark",
        "condor_q -long",
        "condor_q -json",
        f"{ANYQ} jobs",
        f"{ANYQ} jobs --all",
        f"{ANYQ} show 1",
        f"{ANYQ} show 2",
        f'{ANYQ} submit --pool "$TEXT" -- true 2>&1 | head -n 1',
    ],
)
def test_no_command_prints_control_characters(shell, line):
    printed = shell(line).stdout
    assert "[2Jb" in printed
    assert printed.replace("\n", "").isprintable()
    assert "\nFORGED" not in printed and "\nd" not in printed


def test_a_job_is_still_found_by_its_exact_name(shell):
    assert shell('squeue -h -o %i -n "$TEXT"').stdout.split()[0] == shell.env["JOB"]
