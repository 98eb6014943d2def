"""`anyq submit`."""

from __future__ import annotations

import os

from anyq.cli import options
from anyq.client import interrupts
from anyq.client.api import Client
from anyq.client.handing import current_folder, current_umask
from anyq.client.handing import say as say
from anyq.errors import InputError
from anyq.formats import command_job, read_job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from collections.abc import Iterable
    from typing import Any

    from anyq.spec import JobSpec

_OUR_OPTIONS = ("--json", "--pool", "--array", "--cpus", "--requires", "--after", "--key", "--retries")


def job_from(arguments: Namespace) -> tuple[JobSpec, Iterable[str]]:
    """The job that the command line describes, and notes on it for the user."""
    cwd = current_folder()
    overrides = options.overrides(arguments)
    if arguments.file:
        path, *args = arguments.file + arguments.after_dashes
        if (
            not os.path.lexists(path)
            and "/" not in path
            and any(os.path.isfile(os.path.join(folder, path)) for folder in os.get_exec_path())
        ):
            raise InputError(f"there is no file {path} here; to run a command, put -- before it")
        spec, notes = read_job(path, args, overrides, cwd, os.environ)
        if stray := [word for word in args if word.partition("=")[0] in _OUR_OPTIONS]:
            notes.append(f"{stray[0]} is passed to the job, since it comes after {path}; anyq's options go before")
    elif arguments.after_dashes[1:]:
        spec, notes = command_job(arguments.after_dashes[1:], overrides, cwd, os.environ)
    else:
        raise InputError("name a job file, or give a command after --")
    for dependency in spec.get("after", ()):  # In a task that Slurm runs, this is a native id and not an imitated one.
        if str(dependency["job"]) == os.environ.get("SLURM_JOB_ID") and os.environ.get("ANYQ_JOB_ID", "").isdigit():
            dependency["job"] = int(os.environ["ANYQ_JOB_ID"])
    if "growth" in spec and not spec.get("retries"):
        raise InputError("--grow applies to retries; give --retries too")
    spec["umask"] = current_umask()
    return spec, notes


def submit_options(parser: ArgumentParser) -> None:
    options.add_job(parser)


def submit(arguments: Namespace) -> int:
    spec, notes = job_from(arguments)

    def announce(receipt: dict[str, Any]) -> None:
        print(receipt["id"], flush=True)
        say(*notes, *receipt["warnings"])

    return interrupts.submit(Client(), spec, announce)
