"""Checks on a submitted job that its types cannot express."""

import asyncio
import re
from collections.abc import Iterator
from itertools import pairwise

from anyq import images
from anyq.errors import InputError
from anyq.limits import MAX_AMOUNT, MAX_JOBS_AT_ONCE, MAX_PARTS, MAX_SCRIPT_BYTES, MAX_TASKS
from anyq.server import node_fields
from anyq.server.graph_checks import check_graph
from anyq.spec import Command, JobSpec, Part, Request

_FIELDS = "job|task|step|alias|task_alias|node|pool|script|logs"
_TEMPLATE, _TEMPLATE_IN_A_DAG = (
    re.compile(rf"(?:[^{{}}\0]++|\{{\{{|\}}\}}|\{{(?:{fields})(?::0?\d{{1,2}})?\}})*+")
    for fields in (_FIELDS, f"{_FIELDS}|{node_fields.NAMES}")
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_FEW = 500
_MAX_ENVIRONMENT_BYTES = 6 * 2**20  # Linux starts no process with more.
_MAY_BE_ZERO = ("memory_mib", "disk_mib", "gpus")


def is_large(spec: JobSpec) -> bool:
    return len(spec["parts"]) > _FEW or sum(len(part.get("variants", ())) for part in spec["parts"]) > _FEW


async def check_aside(spec: JobSpec) -> None:
    """A large one is checked in a thread, so that other requests go on."""
    if is_large(spec):
        await asyncio.to_thread(check, spec)
    else:
        check(spec)


def check(spec: JobSpec) -> None:
    parts = spec["parts"]
    _within("the number of unlike runs of tasks", len(parts), 1, MAX_PARTS)
    size = sum(part["count"] for part in parts)
    _within("the number of tasks", size, 1, MAX_TASKS)
    _within("the size of the script", len(spec.get("script", "")), 0, MAX_SCRIPT_BYTES)
    _within("the priority", spec.get("priority", 0), -(2**31), 2**31)
    _within("the number of retries", spec.get("retries", 0), 0, 10**6)
    _within("the array's throttle", spec.get("throttle", 1), 1, MAX_AMOUNT)
    _within("the umask", spec.get("umask", 0), 0, 0o777)
    _within("the length of the key", len(spec.get("key", "-")), 1, 1000)
    if not 0 <= spec.get("begin_at", 0) < 2**37:
        raise InputError("the time at which it may begin is out of range")
    if not 1 < spec.get("growth", 2) <= 100:
        raise InputError("the factor by which a retry grows must be above 1, and at most 100")
    if "notice" in spec:
        _within("the notice's signal", spec["notice"]["signal"], 1, 64)
        _within("the notice's lead", spec["notice"]["before_s"], 0, MAX_AMOUNT)
    if "container" in spec:
        images.check(spec["container"])
    if "indices" in spec:
        _check_indices(spec["indices"], size)
    check_environment(spec.get("environment", {}))
    if "graph" in spec:
        check_graph(spec["graph"], size)
    for part in parts:
        if "container" in (own := part.get("own", {})):
            images.check(own["container"])
        has_image = not part.get("is_script") and ("container" in spec or "container" in own)
        _check_part(part, has_image, _TEMPLATE_IN_A_DAG if "graph" in spec else _TEMPLATE)


def check_environment(environment: dict[str, str]) -> None:
    size = sum(map(len, environment)) + sum(map(len, environment.values()))
    _within("the size of the environment", size, 0, _MAX_ENVIRONMENT_BYTES)
    for name, value in environment.items():
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"the environment variable {name!r} cannot be passed to a process")


def check_commands(spec: JobSpec, commands: list[list[str]]) -> None:
    """For jobs that are each like `spec`, with a command of their own."""
    _within("the number of commands", len(commands), 1, MAX_JOBS_AT_ONCE)
    if len(spec["parts"]) != 1 or "variants" in spec["parts"][0] or "graph" in spec or spec.get("singleton"):
        raise InputError("a job that is repeated for many commands must be one plain command or array, no singleton")
    _within("the number of tasks", spec["parts"][0]["count"] * len(commands), 1, MAX_TASKS)
    variants: list[Command] = [{"argv": argv} for argv in commands]
    _check_part({**spec["parts"][0], "count": len(commands), "variants": variants}, "container" in spec, _TEMPLATE)


def _check_indices(indices: list[tuple[int, int, int]], size: int) -> None:
    is_ordered = all(0 <= first <= last <= MAX_AMOUNT and step > 0 for first, last, step in indices)
    runs = [range(first, last + 1, step) for first, last, step in indices] if is_ordered else []
    if sum(map(len, runs)) != size or any(earlier[-1] >= later[0] for earlier, later in pairwise(runs)):
        raise InputError("the indices must ascend, and be as many as the tasks")


def _check_part(part: Part, has_image: bool, valid: re.Pattern[str]) -> None:
    _within("a part's count", part["count"], 1, MAX_TASKS)
    _within("a part's repeat", part.get("repeat", 1), 1, MAX_TASKS)
    if "variants" in part and len(part["variants"]) * part.get("repeat", 1) < part["count"]:
        raise InputError("a part has fewer variants than its tasks need")
    check_request(part.get("request", {}))
    for name in part.get("attributes", {}):
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is not an attribute name: use letters, digits and '_'")
    for variant in part.get("variants") or [Command()]:
        argv = variant.get("argv", part["command"].get("argv"))
        if not argv or not (argv[0] or has_image):
            raise InputError("there is no command to run")
        if not variant.get("cwd", part["command"].get("cwd", "")).startswith("/"):
            raise InputError("a task's folder must be an absolute path")
    for command in (part["command"], *part.get("variants", ())):
        for template in _templates(command):
            if not valid.fullmatch(template):
                cause = "has a NUL character" if "\0" in template else "is not a valid template"
                raise InputError(f"{template[:200]!r} {cause}")


def check_request(request: Request) -> None:
    for name, amount in request.items():
        if isinstance(amount, int) and not isinstance(amount, bool):
            _within(f"the request for {name}", amount, int(name not in _MAY_BE_ZERO), MAX_AMOUNT)
    for name, amount in request.get("resources", {}).items():
        if not _NAME.fullmatch(name) or name in ("cpus", "memory", "disk", "nodes", *_MAY_BE_ZERO):
            raise InputError(f"{name!r} cannot be the name of a resource")
        _within(f"the request for {name}", amount, 0, MAX_AMOUNT)


def _templates(command: Command) -> Iterator[str]:
    yield from command.get("argv", ())
    yield from (value for value in command.values() if isinstance(value, str))
    for variables in (command.get("env", {}), command.get("imitated", {})):
        yield from (value.replace("{workdir}", "{job}") for value in variables.values())
    yield from command.get("imitated_files", {}).values()
    if staging := command.get("staging"):
        yield from (*staging.get("inputs", ()), *staging.get("outputs", ()))
        for renamed in (staging.get("remaps", {}), staging.get("landings", {})):
            yield from (name for pair in renamed.items() for name in pair)


def _within(what: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{what} is {value:,}; it must be from {low:,} to {high:,}")
