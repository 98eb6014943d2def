"""Keyword arguments. They are read by the command line's own parser, so that both mean the same."""

import argparse
import difflib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import groupby
from typing import Any, NamedTuple, NoReturn, SupportsInt, TypedDict

from anyq.cli import options as command_line
from anyq.client.handing import current_folder, current_umask
from anyq.errors import InputError
from anyq.formats import command_job, read_job
from anyq.formats.command import telling_words
from anyq.formats.templates import literal
from anyq.spec import Credential, JobSpec, Overrides

Path = str | os.PathLike[str]
Duration = str | float | timedelta  # A number is seconds.
Size = str | int  # A number is MiB.
Names = str | Sequence[str]
Parent = SupportsInt | str  # A job, its id, or "ID:WHEN".
Read = Callable[[Overrides, str, Mapping[str, str]], tuple[JobSpec, list[str]]]


class Lot(NamedTuple):
    spec: JobSpec
    notes: list[str]
    commands: list[list[str]]


class Needs(TypedDict, total=False):
    """What can be both submitted and edited. None means that it is not stated."""

    cpus: int | None
    memory: Size | None
    disk: Size | None
    gpus: int | str | None
    resources: Mapping[str, int | str] | None
    time: Duration | None
    cpu_time: Duration | None
    nodes: int | None
    whole_node: bool | None
    container: Path | None
    pool: Names | None
    queue: Names | None
    group: str | None
    account: str | None
    requires: Names | None
    rank: str | None
    attributes: Mapping[str, str | float] | None
    priority: int | None
    nice: bool | None
    preemptible: bool | None
    retries: int | None
    grow: float | None
    lease: SupportsInt | None
    name: str | None


class Options(Needs, total=False):
    """The options of `anyq submit`, and the folder and environment that stand for this process's."""

    array: str | range | None
    after: Parent | Sequence[Parent] | None
    hold: bool | None
    credentials: Credential | Sequence[Credential] | None
    export: str | Sequence[str] | None
    key: str | None
    redeem: int | None
    output: Path | None
    error: Path | None
    inputs: Path | Sequence[Path] | None
    fetch: Path | Sequence[Path] | None
    cwd: Path | None
    env: Mapping[str, str] | None


_OPTION_OF = {"resources": "resource", "attributes": "set", "inputs": "input", "credentials": "credential"}
_OPTION_OF |= {"export": "env"}  # The keyword `env` is the whole environment.
_KEYWORD_OF = {option: keyword for keyword, option in _OPTION_OF.items()}
_FLAGS = ("whole_node", "nice", "preemptible", "hold")
_REPEATABLE = ("pool", "queue", "requires", "after", "credentials", "export", "inputs", "fetch")
_umask_lock = threading.Lock()  # It can be read only by changing it.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(re.sub(r"^argument --([a-z-]+)", lambda found: _keyword(found[1]), message))


@functools.cache
def _parser() -> _Parser:
    parser = _Parser(allow_abbrev=False)
    command_line.add_job(parser)
    return parser


def _keyword(option: str) -> str:
    return _KEYWORD_OF.get(option, option.replace("-", "_"))


def _texts(name: str, value: Any) -> Iterable[str]:
    if isinstance(value, Mapping):
        return [f"{key}={each}" for key, each in value.items()]
    if name == "array" and isinstance(value, range):
        if not value or value.step < 0:
            raise InputError(f"array: {value} has no indices in ascending order")
        return [f"{value[0]}-{value[-1]}:{value.step}"]
    if name == "array" and not isinstance(value, str):
        raise InputError("array: give a range, as in range(100), or text, as in '1-1000%50'")
    if name in ("time", "cpu_time") and not isinstance(value, str):
        return [f"{value.total_seconds() if isinstance(value, timedelta) else value:f}s"]
    values = value if name in _REPEATABLE and isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [str(int(each) if name in ("after", "lease") and not isinstance(each, str) else each) for each in values]


def _words(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        option = "--" + _OPTION_OF.get(name, name).replace("_", "-")
        if name in _FLAGS:
            yield from [option] if value else []
        elif value is not None and name not in ("cwd", "env"):
            yield from (f"{option}={text}" for text in _texts(name, value))


def overrides(options: Mapping[str, Any], kind: type = Options) -> Overrides:
    """`kind` has the keywords that are allowed."""
    for name in options.keys() - kind.__annotations__.keys():
        alike = difflib.get_close_matches(name, kind.__annotations__, 1)
        raise TypeError(f"there is no option {name!r} here" + "".join(f"; do you mean {each!r}?" for each in alike))
    return command_line.overrides(_parser().parse_args(list(_words(options))))


def _reading(options: Options) -> Callable[[Read], tuple[JobSpec, list[str]]]:
    """The options are read once, for any number of jobs."""
    cwd = os.path.abspath(options.get("cwd") or current_folder())
    if not os.path.isdir(cwd):
        raise InputError(f"cwd: there is no folder {cwd}")
    stated = options.get("env")
    changes, environment = overrides(options), dict(os.environ if stated is None else stated)
    with _umask_lock:
        umask = current_umask()

    def spec_from(read: Read) -> tuple[JobSpec, list[str]]:
        spec, notes = read(changes, cwd, environment)
        if "growth" in spec and not spec.get("retries"):
            raise InputError("grow applies to retries; give retries too")
        spec["umask"] = umask
        return spec, notes

    return spec_from


def _argv(words: Iterable[Path]) -> list[str]:
    if isinstance(words, str | bytes):
        raise TypeError("give a list of words, as in ['echo', 'hello']; for a shell, ['sh', '-c', 'echo hello']")
    return [os.fsdecode(each) for each in words]


def command_spec(command: Iterable[Path], options: Options) -> tuple[JobSpec, list[str]]:
    """With notes for the user."""
    return _reading(options)(functools.partial(command_job, _argv(command)))


def command_lots(commands: Iterable[Iterable[Path]], options: Options) -> list[Lot]:
    """Commands in a row whose jobs differ only in their arguments make one lot."""
    lots: list[Lot] = []
    reading = _reading(options)
    for _, alike in groupby(map(_argv, commands), telling_words):
        argvs = list(alike)
        spec, notes = reading(functools.partial(command_job, argvs[0]))
        program = spec["parts"][0]["command"].pop("argv")[0]
        if not lots or lots[-1].spec != spec:
            lots.append(Lot(spec, notes, []))
        lots[-1].commands.extend([program, *map(literal, argv[1:])] for argv in argvs)
    for number, lot in enumerate(lots):
        lot.spec["parts"][0]["command"]["argv"] = lot.commands[0]
        if "key" in lot.spec:
            lot.spec["key"] += f"/{number}"
    return lots


def file_spec(path: Path, args: Iterable[Path], options: Options) -> tuple[JobSpec, list[str]]:
    return _reading(options)(functools.partial(read_job, os.fsdecode(path), _argv(args)))
