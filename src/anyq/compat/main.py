"""Runs one of the commands, and loads only its module."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from anyq.errors import AnyqError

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
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = import_module(f"anyq.compat.{system}.{name}").main(sys.argv[1:])
        sys.stdout.flush()
    except Verbatim as error:
        print(error, file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    except (AnyqError, OSError) as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        status = 1
    sys.exit(status)
