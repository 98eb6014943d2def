"""anyq's srun, in what a real Slurm on this test bed cannot be asked: GPUs, and what it refuses."""

import subprocess

import pytest

from anyq.agent.stepping import srun_program


@pytest.fixture
def in_job(tmp_path):
    (tmp_path / "srun").write_bytes(srun_program())
    (tmp_path / "srun").chmod(0o700)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "2000000001", "SLURM_CPUS_ON_NODE": "2"}
    env |= {"ANYQ_STEPS": str(tmp_path / "steps"), "ANYQ_GPUS": "3,5", "CUDA_VISIBLE_DEVICES": "3,5"}
    env["SLURMD_NODENAME"] = "node1"
    options = {"cwd": tmp_path, "env": env, "input": "", "capture_output": True, "text": True, "timeout": 100}
    return lambda line: subprocess.run(["sh", "-c", line], **options)


def test_ranks_divide_the_gpus(in_job):
    assert in_job("srun -l -n2 --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES | sort").stdout == "0: 3\n1: 5\n"
    assert in_job("srun printenv CUDA_VISIBLE_DEVICES").stdout == "3,5\n"


def test_steps_that_run_at_once_get_different_gpus(in_job):
    step = "srun --gres gpu:1 sh -c 'echo $CUDA_VISIBLE_DEVICES >> seen; until [ $(wc -l < seen) = 2 ]; do :; done'"
    assert in_job(f"{step} & {step}; wait; sort seen").stdout == "3\n5\n"


@pytest.mark.parametrize("option", ["-K1", "--wait=1"])
def test_a_failure_ends_the_other_ranks_if_asked(in_job, option):
    done = in_job(f"srun -n2 {option} sh -c '[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 600'")
    assert done.returncode == 137 and "task 1: Killed" in done.stderr


def test_its_own_job_and_node_may_be_named(in_job):
    assert in_job("srun --jobid $SLURM_JOB_ID -w node1 --wait=60 echo ran").stdout == "ran\n"


def test_the_commands_own_words_are_left_alone(in_job):
    assert in_job("srun --exclusive echo --exclusive -K1 -n 5").stdout == "--exclusive -K1 -n 5\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pty", "does not support --pty"),
        ("--mpi pmix", "supports only --mpi=none"),
        ("-N 2", "Only allocated 1 nodes asked for 2"),
        ("-w node2", "supports only --nodelist=node1"),
        ("-G 3", "Invalid generic resource"),
        ("-n x", 'Invalid numeric value "x" for --ntasks'),
        ("-o missing/out", "missing/out: No such file or directory"),
    ],
)
def test_refusals(in_job, options, message):
    done = in_job(f"srun {options} echo ran")
    assert done.returncode and message in done.stderr and not done.stdout
