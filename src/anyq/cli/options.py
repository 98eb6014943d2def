"""Options that several commands share."""

from __future__ import annotations

import argparse
import os
import re

from anyq.errors import InputError
from anyq.units import parse_mib, parse_seconds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from anyq.spec import Dependency, Overrides

Target = tuple[int, int | None]

_REQUESTS = ("cpus", "memory_mib", "disk_mib", "gpus", "nodes", "time_s", "cpu_time_s", "whole_node")
_PLAIN: tuple[str, ...] = (
    "array",
    "name",
    "output",
    "error",
    "rank",
    "inputs",
    "fetch",
    "priority",
    "nice",
    "retries",
    "hold",
    "key",
)
_PLAIN += ("container", "redeems", "variables")
_CONDITIONS = ("done", "ended", "failed", "started")


def target(text: str) -> Target:
    if not (found := re.fullmatch(r"([0-9]{1,18})(?:\.([0-9]{1,18}))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not an id; a job is written 12, and one of its tasks 12.3")
    return int(found[1]), int(found[2]) if found[2] else None


def label(job: int, task: int | None) -> str:
    return str(job) if task is None else f"{job}.{task}"


def at_least(lowest: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not re.fullmatch("[0-9]{1,12}", text.strip()) or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return number


def seconds(text: str) -> float:
    return float(text) if re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", text) else _checked(parse_seconds)(text)


def duration(text: str) -> int:
    return _checked(parse_seconds)(text)


def _moment(text: str, direction: int) -> float:
    from datetime import datetime

    try:
        if re.match(r"\s*[0-9]{4}-[0-9]{2}-", text):
            return datetime.fromisoformat(text.strip()).timestamp()
        if re.fullmatch(r"[0-9:\s]+", text):  # It might be a time of day.
            raise ValueError
        return max(0, datetime.now().timestamp() + direction * parse_seconds(text.removeprefix("+")))
    except (ValueError, OverflowError, InputError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time; write it like '2027-03-01 08:00', or 2h") from error


def past_moment(text: str) -> float:
    return _moment(text, -1)


def future_moment(text: str) -> float:
    return _moment(text, 1)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_needs(parser: argparse.ArgumentParser, is_for_lease: bool = False) -> None:
    """What can be both submitted and edited."""
    size, time = _checked(parse_mib), _checked(parse_seconds)
    add = parser.add_argument_group("what it holds, in all" if is_for_lease else "what one task needs").add_argument
    add("--cpus", type=at_least(1), metavar="N", help="cores, over all its nodes (default 1)")
    add("--memory", dest="memory_mib", type=size, metavar="SIZE", help="as in 500M or 4G")
    add("--disk", dest="disk_mib", type=size, metavar="SIZE", help="scratch space")
    add("--gpus", type=_gpus, metavar="[TYPE:]N")
    if is_for_lease:
        add("--time", dest="time_s", type=time, metavar="TIME", help="as in 24h")
        for name in ("--pool", "--queue", "--requires"):
            add(name, action="append")
        add("--account")
        add("--group")
        return
    add("--resource", action="append", type=_resource, metavar="NAME=N", help="a named counted resource")
    add("--time", dest="time_s", type=time, metavar="TIME", help="time limit, as in 90s, 1h30m or 2:00:00")
    add("--cpu-time", dest="cpu_time_s", type=time, metavar="TIME", help="limit on its processes' CPU time")
    add("--nodes", type=at_least(1), metavar="N")
    add("--whole-node", action="store_true", default=None, help="share its nodes with nothing")
    add("--container", type=_image, metavar="IMAGE", help="run in this image, as in debian:12 or ./tool.sif")
    add = parser.add_argument_group("where and when").add_argument
    add("--pool", action="append", metavar="NAME", help="only this pool; repeat it, or use commas, for several")
    add("--queue", action="append", metavar="NAME", help="a queue of the configuration, or a Slurm partition")
    add("--group", metavar="NAME", help="whose allocation it counts against (default: your first group)")
    add("--account", help="what batch pools charge it to")
    add("--requires", action="append", metavar="EXPR", help="a ClassAd expression that a node must meet")
    add("--rank", metavar="EXPR", help="prefer nodes for which this is higher")
    add("--set", action="append", type=_attribute, metavar="ATTR=EXPR", help="an attribute of the job's ad")
    add("--priority", type=int, metavar="N", help="higher goes first (default 0)")
    add("--nice", action="store_true", default=None, help="start only where no other job is waiting")
    add("--preemptible", action="store_true", default=None, help="may be evicted, and so may borrow for any time")
    add("--retries", type=at_least(0), metavar="N", help="try a failed task up to N more times")
    add(
        "--grow",
        dest="growth",
        type=float,
        metavar="FACTOR",
        help="a retry gets this times the memory or time it lacked",
    )
    add("--lease", type=at_least(0), metavar="ID", help="only in this lease")
    add("--name")


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] FILE [ARGS ...]\n       %(prog)s [OPTIONS] -- COMMAND ..."
    parser.add_argument(
        "file", nargs=argparse.REMAINDER, metavar="FILE", help="an sbatch script, an HTCondor submit file or a program"
    )
    add_needs(parser)
    add = parser.add_argument_group("the job").add_argument
    add("--array", metavar="INDICES", help="as in 1-1000, 0-90:10 or 1-1000%%50; a task sees ANYQ_TASK_ID")
    add(
        "--after",
        action="extend",
        type=_dependencies,
        metavar="ID[:WHEN]",
        help=f"WHEN is {', '.join(_CONDITIONS)} (default done)",
    )
    add("--hold", action="store_true", default=None, help="start nothing until `anyq release`")
    add(
        "--credential",
        dest="credentials",
        action="append",
        choices=("kerberos", "token", "x509"),
        help="carry your ticket, bearer token or proxy",
    )
    add(
        "--env",
        dest="variables",
        action="append",
        metavar="NAME[=VALUE]",
        help="give tasks this variable in every pool, even if it is a secret",
    )
    add("--redeem", dest="redeems", type=at_least(1), metavar="HOLD", help="start in what `plan --hold-for` holds")
    add("--key", help="submitting again with this key gives the same job")
    add("--output", metavar="PATTERN", help="file for standard output; %%A is the job, %%a the task's index")
    add("--error", metavar="PATTERN", help="file for standard error (default: the same)")
    add("--input", dest="inputs", action="append", metavar="PATH", help="run in a scratch folder, with a copy of this")
    add("--fetch", action="append", metavar="PATH", help="copy only this back from the scratch folder")


def overrides(arguments: argparse.Namespace) -> Overrides:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    request: dict[str, Any] = {name: given[name] for name in _REQUESTS if name in given} | given.get("gpus", {})
    if "resource" in given:
        request["resources"] = dict(given["resource"])
    if request.get("nodes", 1) > request.get("cpus", request.get("nodes", 1)):
        raise InputError(f"--cpus {request['cpus']} is fewer than --nodes; it is the total over all nodes")
    for option in ("output", "error"):
        if re.fullmatch(r"/dev/(stdout|stderr|tty|fd/\d+)|-", given.get(option, "")):
            raise InputError(
                f"--{option}: a task has no terminal; leave it out, and `anyq run` or `anyq logs` prints it"
            )
    found = {
        name: given[name]
        for name in (*_PLAIN, "account", "after", "throttle", "growth", "lease", "group", "preemptible", "credentials")
        if name in given
    }
    for option, key in (("pool", "pools"), ("queue", "queues")):
        if option in given:
            found[key] = [name.strip() for names in given[option] for name in names.split(",") if name.strip()]
    if clauses := given.get("requires"):
        found["requirements"] = clauses[0] if len(clauses) == 1 else " && ".join(f"({each})" for each in clauses)
    if "set" in given:
        found["attributes"] = dict(given["set"])
    return found | ({"request": request} if request else {})  # type: ignore[return-value]


def _checked(parse: Callable[[str], int]) -> Callable[[str], int]:
    def quantity(text: str) -> int:
        try:
            amount = parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from error
        if not amount:
            raise argparse.ArgumentTypeError("it must be more than 0")
        return amount

    return quantity


def _image(text: str) -> str:
    from anyq.formats.image import located

    try:
        return text and located(text, os.getcwd())
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _gpus(text: str) -> dict[str, object]:
    kind, _, count = text.rpartition(":")
    return {"gpus": at_least(0)(count), **({"gpu_type": kind.lower()} if kind else {})}


def _attribute(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not value.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip().removeprefix("+"), value.strip()


def _resource(text: str) -> tuple[str, int]:
    name, count = _attribute(text)
    if ":" in count:  # Sites take Grid Engine's h_rt and h_vmem this way.
        return name.lower(), duration(count)
    is_size = count[0].isdigit() and count[-1].isalpha()
    return name.lower(), _checked(parse_mib)(count) if is_size else at_least(0)(count)


def _dependencies(text: str) -> list[Dependency]:
    found = [re.fullmatch(rf"([0-9]{{1,18}})(?::({'|'.join(_CONDITIONS)}))?", each.strip()) for each in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not a job's id, as in 12 or 12:ended")
    return [{"job": int(each[1]), "until": each[2] or "done"} for each in found if each]  # type: ignore[typeddict-item]
