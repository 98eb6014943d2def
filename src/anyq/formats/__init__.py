"""Turn a job file or a command into a JobSpec, and notes on what anyq cannot honour in it.

This runs in every `anyq submit`, so modules here import only what is cheap, and a reader only for its own format.
"""

from __future__ import annotations

import gc

from anyq.errors import InputError
from anyq.formats.command import plain_command, plain_file
from anyq.formats.overrides import apply_overrides
from anyq.formats.submission import Submission

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from anyq.spec import JobSpec, Overrides

__all__ = ["command_job", "read_job", "uncollected"]

# The function in each format's module `reader`.
_READERS = {
    **dict.fromkeys(("slurm", "pbs", "gridengine", "lsf"), "read_script"),
    "htcondor": "read_submit_file",
    "dagman": "read_dag",
    "jdl": "read_jdl",
    "jsdl": "read_jsdl",
}


def uncollected(read: Callable[..., JobSpec], *arguments: object) -> JobSpec:
    """A large job is millions of objects that all stay, and the collector would go over them often."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return read(*arguments)
    finally:
        if collects:
            gc.enable()


def read_job(
    path: str, args: list[str], overrides: Overrides, cwd: str, environ: Mapping[str, str]
) -> tuple[JobSpec, list[str]]:
    """Read the file at `path`, whatever its format. Bad input raises InputError."""
    from anyq.formats.detect import detect

    submission = Submission(overrides, cwd, environ)
    text = submission.read(path)
    found = detect(text)
    if found == "command":
        job = plain_file(path, text, args, submission)
    else:
        function = _READERS[found]
        reader = __import__(f"anyq.formats.{found}.reader", fromlist=[function])
        job = uncollected(getattr(reader, function), path, text, args, submission)
    apply_overrides(job, submission)
    return job, submission.notes


def command_job(
    argv: list[str], overrides: Overrides, cwd: str, environ: Mapping[str, str]
) -> tuple[JobSpec, list[str]]:
    """A job that runs `argv` as it is."""
    if not argv or not argv[0]:
        raise InputError("there is no command to run")
    submission = Submission(overrides, cwd, environ)
    job = plain_command(argv, submission)
    apply_overrides(job, submission)
    return job, submission.notes
