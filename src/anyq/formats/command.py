"""Jobs with no directives: a command line, a plain script or a binary."""

from __future__ import annotations

import os
import re

from anyq.errors import InputError
from anyq.formats.arrays import array_option
from anyq.formats.body import SHELLS, add_software, is_capturable
from anyq.formats.environment import captured
from anyq.formats.templates import literal
from anyq.limits import MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec


_SOFTWARE_COMMANDS = ("module", "conda", "mamba", "micromamba")


def telling_words(argv: list[str]) -> list[str]:
    """The first words of a command, on which all of its job but the arguments depends."""
    is_looked_into = bool(argv) and (os.path.basename(argv[0]) in SHELLS or argv[0] in _SOFTWARE_COMMANDS)
    return argv if is_looked_into else argv[:1]


def plain_command(argv: list[str], submission: Submission) -> JobSpec:
    job = _job(os.path.basename(argv[0]) or argv[0], [literal(word) for word in argv], submission)
    if os.path.basename(argv[0]) in SHELLS:
        for n, word in enumerate(argv[1:-1], 1):
            if word.startswith("-") and word[1:].isalpha() and word.endswith("c"):
                _read_body(job, f"#!{' '.join(argv[: n + 1])}\n{argv[n + 1]}", submission.cwd)
                break
        else:
            _look_into(job, next((word for word in argv[1:] if not word.startswith("-")), ""), argv[0], submission)
    elif "/" in argv[0]:
        _look_into(job, argv[0], None, submission)
    elif argv[0] in _SOFTWARE_COMMANDS:
        add_software(job, "#!/bin/sh\n" + " ".join(argv[:2]), submission.cwd)
    return job


def _read_body(job: JobSpec, text: str, cwd: str) -> None:
    add_software(job, text, cwd)
    if "scontrol" in text and re.search(r"\bscontrol\W+requeue", text):
        job["requeues_itself"] = True


def _look_into(job: JobSpec, name: str, shell: str | None, submission: Submission) -> None:
    """A script that is run as a command needs its software no less than one that is submitted."""
    path = submission.absolute(name)
    if os.path.isfile(path) and os.path.getsize(path) <= MAX_SCRIPT_BYTES:
        try:
            with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
                start = file.read(2)
                text = start + file.read() if shell or start == "#!" else ""
        except OSError:
            return
        if text:
            _read_body(job, f"#!{shell}\n{text}" if shell else text, submission.cwd)


def plain_file(name: str, text: str, args: list[str], submission: Submission) -> JobSpec:
    path = submission.absolute(name)
    job = _job(os.path.basename(path), [literal(word) for word in (path, *args)], submission)
    if submission.overrides.get("container"):
        job["parts"][0]["command"]["own_program"] = True
    if is_capturable(text):
        job["executables"] = {path: text}
    elif not text.strip():
        raise InputError(f"{name}:1: the file is empty")
    elif not os.access(path, os.X_OK):
        raise InputError(f"{name}:1: {_why_not_runnable(text)}")
    elif text.startswith("#!"):
        submission.note(f"{name}:1", "this script is too large or not all text, so it runs as it is when a task starts")
    elif "\0" in text:
        return job
    elif is_capturable(script := "#!/bin/sh\n" + text):
        submission.note(f"{name}:1", "there is no #! line, so /bin/sh runs this script")
        job["executables"] = {path: script}
    else:
        raise InputError(f"{name}:1: the first line must name an interpreter, as in #!/bin/bash")
    _read_body(job, text, submission.cwd)
    return job


def _why_not_runnable(text: str) -> str:
    if text.startswith("#!"):
        return "this script is too large or not all text, so it must be executable (chmod +x)"
    if "\0" in text:
        return "this is neither UTF-8 text nor an executable; save a job file as UTF-8, or chmod +x a program"
    return "this is neither a submit file nor a script; a script starts with a line such as #!/bin/bash"


def _job(name: str, argv: list[str], submission: Submission) -> JobSpec:
    command: Command = {"argv": argv, "cwd": literal(submission.cwd), "stdout": "{logs}/{task}.out"}
    if "output" not in submission.overrides:
        command["stderr"] = "{logs}/{task}.err"
    array = array_option(submission.overrides)
    job: JobSpec = {
        "format": "command",
        "name": name,
        "parts": [{"count": array.count if array else 1, "command": command}],
        "environment": captured(submission.environ),
    }
    if array:
        array.describe_in(job)
    return job
