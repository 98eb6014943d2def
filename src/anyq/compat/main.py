"""Runs one of the commands, and loads only its module."""

from __future__ import annotations

import gc
import sys
from importlib import import_module

from anyq.errors import AnyqError
from anyq.exiting import run_and_exit

# Each is a module in its system's package, with `main(words) -> exit status`.
COMMANDS = {
    "slurm": ("sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol", "srun"),
    "htcondor": ("condor_submit", "condor_submit_dag", "condor_q", "condor_rm", "condor_hold", "condor_release"),
}


class Verbatim(AnyqError):
    """A failure in the real command's own words, with its exit status."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def main(system: str, name: str) -> None:
    def describe(error: AnyqError | OSError) -> tuple[str, int]:
        return (str(error), error.exit_status) if isinstance(error, Verbatim) else (f"{name}: error: {error}", 1)

    gc.set_threshold(100_000)  # A long listing makes many objects, and no cycles.
    run_and_exit(lambda: import_module(f"anyq.compat.{system}.{name}").main(sys.argv[1:]), describe)
