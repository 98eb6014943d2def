"""Turn a job file or a command into a JobSpec, and notes on what anyq cannot honour in it.

This runs in every `anyq submit`, so modules here import only what is cheap, and a reader only for its own format.
"""

from __future__ import annotations

from anyq.errors import InputError
from anyq.formats.command import plain_command, plain_file
from anyq.formats.overrides import apply_overrides
from anyq.formats.submission import Submission

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from anyq.spec import JobSpec, Overrides

__all__ = ["command_job", "read_job"]


def read_job(
    path: str, args: list[str], overrides: Overrides, cwd: str, environ: Mapping[str, str]
) -> tuple[JobSpec, list[str]]:
    """Read the file at `path`, whatever its format. Bad input raises InputError."""
    from anyq.formats.detect import detect

    submission = Submission(overrides, cwd, environ)
    text = submission.read(path)
    found = detect(path, text)
    if found == "slurm":
        from anyq.formats.slurm.reader import read_script

        job = read_script(path, text, args, submission)
    elif found == "htcondor":
        from anyq.formats.htcondor.reader import read_submit_file

        job = read_submit_file(path, text, args, submission)
    else:
        job = plain_file(path, text, args, submission)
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
