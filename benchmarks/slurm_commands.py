"""The Slurm-compatible commands: how lightly they start, and how a listing grows."""

import subprocess

from anyq.client.api import Client
from anyq.formats import command_job
from benchmarks.harness import anyq, in_turns, seconds, server

CALLS, JOBS = 10, 2000


def _milliseconds(*argv, calls=CALLS):
    def repeat():
        for _ in range(calls):
            subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)

    return lambda: seconds(repeat) / calls * 1000


def slurm_commands(rounds):
    """Milliseconds a call, for the Slurm-compatible commands."""
    with server() as home:
        folder, script = anyq("compat").strip(), home / "job.sh"
        script.write_text("#!/bin/sh\n#SBATCH --hold\nsrun true\n")
        first = subprocess.check_output([f"{folder}/sbatch", "--parsable", script], text=True).strip()
        in_turns(
            {
                "anyq submit": _milliseconds("anyq", "submit", "--hold", "--", "true"),
                "sbatch": _milliseconds(f"{folder}/sbatch", script),
                "squeue -j": _milliseconds(f"{folder}/squeue", "-j", first),
                "sacct -j": _milliseconds(f"{folder}/sacct", "-j", first),
            },
            rounds,
        )
        client, (job, _) = Client(), command_job(["true"], {"hold": True}, str(home), {})
        for _ in range(JOBS - 1 - 2 * CALLS * rounds):
            client.submit(job)
        in_turns({f"squeue, {JOBS:,} jobs": _milliseconds(f"{folder}/squeue", calls=1)}, rounds)
