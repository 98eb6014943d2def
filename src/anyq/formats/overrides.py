"""Command-line options, laid over a job of any format.

A reader itself applies `array`, and as much of `request` and `name` as its format's variables depend on.
"""

from __future__ import annotations

import os
from collections import defaultdict

from anyq import written
from anyq.errors import InputError
from anyq.formats.environment import set_variables
from anyq.formats.submission import shown
from anyq.formats.templates import anyq_symbols, from_pattern, literal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec, Overrides, Part, Staging

_JOB_KEYS: tuple[str, ...] = (
    "name",
    "priority",
    "nice",
    "retries",
    "hold",
    "after",
    "key",
    "pools",
    "queues",
    "account",
)
_JOB_KEYS += ("growth", "lease", "redeems", "group", "preemptible", "credentials")
_SUBMIT_FOLDERS = ("SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "SGE_O_WORKDIR", "LS_SUBCWD")
_REQUEST_ATTRIBUTES = {
    "cpus": "requestcpus",
    "memory_mib": "requestmemory",
    "disk_mib": "requestdisk",
    "gpus": "requestgpus",
}


def apply_overrides(job: JobSpec, submission: Submission) -> None:
    overrides = submission.overrides
    _check(submission)
    for key in _JOB_KEYS:
        if key in overrides:
            job[key] = overrides[key]  # type: ignore[literal-required]
    if overrides.get("container"):
        job["container"] = overrides["container"]
    elif "container" in overrides:
        job.pop("container", None)
    set_variables(job, overrides.get("variables", ()), submission.environ)
    for part in job["parts"]:
        if part.get("is_script"):
            continue
        override_needs(part, overrides)
        _override_streams(job, part, submission)
        if overrides.get("inputs") or overrides.get("fetch"):
            _override_staging(job, part, submission)
        _check_input_names(part)


def all_of(*expressions: str) -> str:
    clauses = [expression for expression in expressions if expression]
    return clauses[0] if len(clauses) == 1 else " && ".join(f"({clause})" for clause in clauses)


def _check(submission: Submission) -> None:
    overrides = submission.overrides
    for path in overrides.get("inputs", ()):
        if not os.path.exists(os.path.join(submission.cwd, path)):
            raise InputError(f"--input: {shown(path)} does not exist")
    expressions = {f"--set {name}": text for name, text in overrides.get("attributes", {}).items()}
    expressions |= {"--requires": overrides.get("requirements", ""), "--rank": overrides.get("rank", "")}
    for option, text in expressions.items():
        if text:
            from anyq.formats.expressions import fault

            if cause := fault(text):
                raise InputError(f"{option}: {cause}")


def override_needs(part: Part, overrides: Overrides) -> None:
    if part.get("is_script"):  # A DAG's PRE and POST scripts are no part of what the options size.
        return
    request = overrides.get("request", {})
    if request:
        merged = part["request"] = part.get("request", {}) | request
        if "memory_mib" in request and "whole_memory" not in request:
            merged.pop("whole_memory", None)
        if merged.get("memory_per") == "cpu" and merged.get("memory_mib", 0) % merged.get("cpus", 1):
            del merged["memory_per"]
        if not merged.get("gpus"):
            merged.pop("gpu_type", None)
    if overrides.get("requirements"):
        part["requirements"] = all_of(part.get("requirements", ""), overrides["requirements"])
    if overrides.get("rank"):
        part["rank"] = overrides["rank"]
    given = overrides.get("attributes", {})
    if given or (request and "attributes" in part):
        replaced = {name.lower() for name in given} | {_REQUEST_ATTRIBUTES.get(key) for key in request}
        for need, key in written.REQUEST_KEYS.items():  # What the user states is no longer the site's to interpret.
            replaced |= {(mark + need).lower() for mark in (written.ASSUMED, written.UNITLESS) if key in request}
        kept = {name: text for name, text in part.get("attributes", {}).items() if name.lower() not in replaced}
        part["attributes"] = kept | given


def _override_streams(job: JobSpec, part: Part, submission: Submission) -> None:
    overrides = submission.overrides
    if job["format"] == "slurm":
        return  # Its reader takes the patterns, to give their symbols Slurm's meaning.
    symbols = anyq_symbols(job["name"], "indices" in job)
    command, variants = part["command"], part.get("variants", [])
    if "error" in overrides:
        command["stderr"] = _from_submit_folder(from_pattern(overrides["error"], symbols), part, submission)
        for variant in variants:
            variant.pop("stderr", None)
    if "output" in overrides:
        command["stdout"] = _from_submit_folder(from_pattern(overrides["output"], symbols), part, submission)
        command.setdefault("stderr", command["stdout"])
        if part["count"] > 1 and "{task" not in command["stdout"] and command["stdout"] != os.devnull:
            command["append"] = True
            submission.note("--output", "it has no %a, so all tasks append to one file")
        for variant in variants:
            variant.pop("stdout", None)


def _from_submit_folder(template: str, part: Part, submission: Submission) -> str:
    """A path on the command line starts in the submit folder, wherever the file makes the task start."""
    here = literal(submission.cwd)
    stays = part["command"]["cwd"] == here and not any("cwd" in variant for variant in part.get("variants", ()))
    return template if stays else os.path.join(here, template)


def _override_staging(job: JobSpec, part: Part, submission: Submission) -> None:
    overrides = submission.overrides
    given: Staging = {}
    if overrides.get("inputs"):
        given["inputs"] = [_from_submit_folder(literal(path), part, submission) for path in overrides["inputs"]]
    if overrides.get("fetch"):
        given["outputs"] = [_fetched(pattern, job, submission) for pattern in overrides["fetch"]]
    command = part["command"]
    # The file's own staging keeps its layout, which its job was written for.
    undeclared: Staging = {"keep_paths": True}
    if "script" not in job and _brings_program(job, command, given, submission):
        undeclared["executable"] = True
    for name in command.get("env", {}).keys() & _SUBMIT_FOLDERS:  # Scripts go there first, and look for their files.
        command["env"][name] = "{workdir}"
    command["staging"] = (command.get("staging") or undeclared) | given
    for variant in part.get("variants", ()):
        if "staging" in variant:
            variant["staging"] = variant["staging"] | given


def _fetched(pattern: str, job: JobSpec, submission: Submission) -> str:
    if not pattern:
        raise InputError("--fetch: the path is empty")
    try:
        return from_pattern(pattern, submission.symbols or anyq_symbols(job["name"], "indices" in job))
    except ValueError as error:
        raise InputError(f"--fetch: {error}") from None


def _check_input_names(part: Part) -> None:
    """For its first task. Any other finds this out when it starts."""
    command = part["command"] | part["variants"][0] if part.get("variants") else part["command"]
    staging = command.get("staging", {})
    if not staging.get("inputs"):
        return
    from anyq.agent.routes import Routes

    values: dict[str, int] = defaultdict(int)
    home = command["cwd"].format_map(values)
    inputs = Routes(dict(staging), values, home).inputs
    if staging.get("executable"):
        program = os.path.join(home, command["argv"][0].format_map(values))
        inputs.append((os.path.basename(program), program))
    origins: dict[str, str] = {}
    for name, path in inputs:
        other = origins.setdefault(name, path)
        if name != "." and other != path and os.path.realpath(other) != os.path.realpath(path):
            raise InputError(
                f"{os.path.normpath(other)!r} and {os.path.normpath(path)!r} would both be {name!r} in the task's "
                "scratch folder; give a folder that holds them, or a link with another name"
            )


def _brings_program(job: JobSpec, command: Command, staging: Staging, submission: Submission) -> bool:
    """Whether argv[0] is the user's own file, which would otherwise be left behind."""
    program = command["argv"][0]
    if "/" not in program or os.path.isabs(program):
        return program in map(literal, job.get("executables", ()))
    inputs = [os.path.normpath(path) + "/" for path in staging.get("inputs", ())]
    if (os.path.normpath(program) + "/").startswith(tuple(inputs)):
        return False
    command["argv"][0] = os.path.normpath(os.path.join(literal(submission.cwd), program))
    return True
