"""What JDL and JSDL share: they describe a program and its files, where a script would hold the commands."""

from __future__ import annotations

import os
from collections import Counter

from anyq.errors import InputError
from anyq.formats.arrays import array_option
from anyq.formats.body import add_software, is_capturable
from anyq.formats.environment import of_a_login
from anyq.formats.submission import read_text, shown
from anyq.limits import MAX_PARTS, MAX_SCRIPT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from anyq.formats.submission import Submission
    from anyq.spec import Command, Format, JobSpec, Part

    Task = tuple[Part, Command]  # The part has what the task needs; its count and command do not matter.


def new_job(kind: Format, name: str, args: list[str], submission: Submission) -> JobSpec:
    if args:
        raise InputError(f"{name}:1: a {kind.upper()} file takes no arguments, and {shown(args[0])} follows it")
    return {"format": kind, "name": os.path.basename(name), "parts": [], "environment": of_a_login(submission.environ)}


def local_path(text: str) -> str:
    """Raises ValueError for a file that is not on this host."""
    scheme, colon, rest = text.partition(":")
    if colon and scheme.lower() == "file":
        from urllib.parse import unquote

        path = unquote("/" + rest[2:].partition("/")[2] if rest.startswith(("///", "//localhost/")) else rest)
        if "\0" not in path and path and not path.startswith("//"):
            return path
    elif not (colon and (rest.startswith("//") or scheme.upper() in ("LFN", "SB", "GUID"))):
        return text
    raise ValueError(f"anyq copies only files of this host, and {shown(text)} is elsewhere; let the job transfer it")


def capture(job: JobSpec, path: str, cwd: str) -> None:
    """A script travels as it is now, and with Unix line ends."""
    if path in job.get("executables", ()):
        return
    try:
        text = read_text(path, MAX_SCRIPT_BYTES)
    except OSError:
        return
    if is_capturable(text):
        job.setdefault("executables", {})[path] = text
        add_software(job, text, cwd)


def add_tasks(job: JobSpec, tasks: list[Task], where: str, submission: Submission) -> None:
    """Neighbours that need the same become one part."""
    array = array_option(submission.overrides)
    if array and len(tasks) > 1:
        raise InputError(f"{where}: --array cannot repeat a file that describes several tasks")
    copies = array.count if array else 1
    if _keep_outputs_apart([command for _, command in tasks], copies):
        submission.note(where, "several tasks bring back a file of one name, so it goes to a folder ID.INDEX for each")
    runs: list[tuple[Part, list[Command]]] = []
    for needs, command in tasks:
        # A variant can replace a key of its part's command, but not take one away.
        if not runs or runs[-1][0] != needs or runs[-1][1][0].keys() != command.keys():
            runs.append((needs, []))
        runs[-1][1].append(command)
    if len(runs) > MAX_PARTS:
        raise InputError(f"{where}: the request changes over {MAX_PARTS:,} times; sort the tasks by it")
    for needs, commands in runs:
        part = needs | {"count": len(commands) * copies, "command": commands[0].copy()}
        first: Any = commands[0]
        if varying := [key for key in first if any(other.get(key) != first[key] for other in commands)]:
            part["variants"] = [_only(varying, other) for other in commands]
        job["parts"].append(part)
    if array:
        array.describe_in(job)
    elif len(tasks) > 1:
        job.setdefault("indices", [(0, len(tasks) - 1, 1)])


def _keep_outputs_apart(commands: list[Command], copies: int) -> bool:
    """The grids keep each job's output in a place of its own. Returns whether any had to be moved."""
    if len(commands) * copies == 1:
        return False
    uses = Counter(target for command in commands for target in set(_targets(command).values()))
    shared = {
        target: os.path.join(os.path.dirname(target), "{job}.{task}", os.path.basename(target))
        for target, count in uses.items()
        if count * copies > 1 and target != os.devnull and "{task" not in target.replace("{{", "")
    }
    for command in commands if shared else ():
        remaps = {}
        for (is_stream, name), target in _targets(command).items():
            if is_stream:
                command["stdout" if name == "stdout" else "stderr"] = shared.get(target, target)
            else:
                remaps[name] = shared.get(target, target)
        if remaps:
            command["staging"] = command["staging"] | {"remaps": remaps}
    return bool(shared)


def _targets(command: Command) -> dict[tuple[bool, str], str]:
    """Where each stream and each output file ends up."""
    staging = command.get("staging", {})
    remaps = staging.get("remaps", {})
    names = staging.get("outputs", [""]) if staging else []  # The empty name stands for every new file.
    files = {(False, name): remaps.get(name) or os.path.basename(name) for name in names}
    return {(True, "stdout"): command["stdout"], (True, "stderr"): command["stderr"], **files}


def _only(keys: list[str], command: Any) -> Any:
    return {key: command[key] for key in keys}
