"""The macro functions of submit files: $ENV(), $INT(), $Fnx() and the rest. Each raises ValueError with the cause."""

from __future__ import annotations

import os
import re

from anyq.formats.htcondor.arithmetic import constant, number
from anyq.formats.htcondor.macros import CLUSTER_MARK, STEP_MARK, TASK_MARK, NeedsTaskNumber
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.htcondor.macros import Macros


def call(macros: Macros, function: str, inside: str) -> str:
    inside = macros.expand(inside)
    if function == "$":
        return _at_match_time(macros, inside)
    if function == "ENV":
        return _variable(macros, inside)
    if function.startswith("RANDOM_"):
        return _random(macros, function, [word.strip() for word in inside.split(",")])
    if function.startswith("F"):
        return _path_parts(macros, function[1:], _named(macros, inside))
    first, rest = (inside, "") if function == "EVAL" else _first_argument(inside)
    text = _named(macros, first)
    if function == "BASENAME":
        name = os.path.basename(text)
        return name.removesuffix(rest) if rest else name
    if function == "DIRNAME":
        return text[: text.rfind("/") + 1]
    if function == "CHOICE":
        return _choice(macros, text, rest)
    if function == "SUBSTR":
        return _substring(macros, macros.concrete(text), rest)
    if function == "INT" and text in (TASK_MARK, STEP_MARK, CLUSTER_MARK):
        simple = re.fullmatch("(?:([^%]*)%(0[1-9][0-9]?)?[di]([^%]*))?", rest)
        if simple:
            before, width, after = simple.groups("")
            return before + (f"{text[:-1]}:{width}\0" if width else text) + after
    return _evaluated(function, macros.concrete(text), macros.concrete(rest))


def _first_argument(inside: str) -> tuple[str, str]:
    depth = 0
    for found in re.finditer(r'"[^"]*"|[(){},]', inside):
        if found[0] == "," and not depth:
            return inside[: found.start()], inside[found.end() :].strip()
        depth += (found[0] in "({") - (found[0] in ")}")
    return inside, ""


def _named(macros: Macros, text: str) -> str:
    """An argument is the macro of that name, if there is one, and otherwise itself."""
    value = macros.value(text.strip().lower()) if not text.startswith("#") else None
    return text.strip() if value is None else value


def _variable(macros: Macros, inside: str) -> str:
    name, colon, default = macros.concrete(inside).partition(":")
    if name not in macros.submission.environ and not colon:
        macros.note(f"$ENV({name}) is not set, so it is the word UNDEFINED, as with condor_submit")
    return macros.submission.environ.get(name, default if colon else "UNDEFINED")


def _at_match_time(macros: Macros, inside: str) -> str:
    """HTCondor fills $$() in from the matched ads. Only arithmetic on the process number is known before that."""
    if inside.lower() in ("procid", "clusterid"):
        return _named(macros, inside)
    if inside.startswith("[") and inside.endswith("]"):
        text = macros.concrete(inside[1:-1])
        names = {"procid": int(macros.concrete(macros.task_number("process")))} if "procid" in text.lower() else {}
        if (value := constant(text, names)) is not None:
            return _written(value)
    raise ValueError(f"anyq cannot fill in {shown(f'$$({inside})')} from the node that the job lands on")


def _evaluated(function: str, text: str, pattern: str) -> str:
    value = constant(text)
    if function == "STRING":
        value = value if isinstance(value, str) else text
    elif value is None or (function != "EVAL" and isinstance(value, str)):
        raise ValueError(f"${function}() cannot work out {shown(text)}")
    if function == "EVAL":
        return _written(value)
    pattern = pattern or {"INT": "%d", "REAL": "%.16G", "STRING": "%s"}[function]
    letters = "s" if function == "STRING" else "dixXofeEgG"
    found = re.fullmatch(rf"[^%]*%[-+ 0#]*[0-9]{{0,2}}(?:\.[0-9]{{1,2}})?(l*)([{letters}])[^%]*", pattern)
    if not found:
        raise ValueError(f"{shown(pattern)} is not a format for ${function}()")
    is_whole = function == "INT" or found[2] in "dixXo"
    return (pattern[: found.start(1)] + pattern[found.end(1) :]) % (int(value) if is_whole else value)


def _written(value: float | str) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _integer(macros: Macros, text: str) -> int:
    value = number(macros.concrete(_named(macros, text)))
    if value is None:
        raise ValueError(f"{shown(text)} is not a number")
    return int(value)


def _choice(macros: Macros, index_text: str, rest: str) -> str:
    choices = (rest if "," in rest else _named(macros, rest)).split(",")
    index = _integer(macros, index_text)
    if not 0 <= index < len(choices):
        raise ValueError(f"$CHOICE() has no entry {index}: there are {len(choices)}, from 0")
    return choices[index].strip()


def _substring(macros: Macros, text: str, rest: str) -> str:
    start, _, length = rest.partition(",")
    return text[_integer(macros, start) :][: _integer(macros, length) if length else None]


def _random(macros: Macros, function: str, arguments: list[str]) -> str:
    import random

    if not macros.is_exact:
        raise NeedsTaskNumber
    macros.task_number("process")  # Having read it, the value is drawn again for each task.
    if function == "RANDOM_CHOICE":
        choices = arguments if len(arguments) > 1 else _named(macros, arguments[0]).split(",")
        return random.choice(choices).strip()
    numbers = [_integer(macros, argument) for argument in arguments]
    if len(numbers) not in (2, 3) or numbers[1] < numbers[0] or min(numbers[2:], default=1) < 1:
        raise ValueError("write $RANDOM_INTEGER(LEAST, MOST) or $RANDOM_INTEGER(LEAST, MOST, STEP)")
    return str(random.randrange(numbers[0], numbers[1] + 1, *numbers[2:]))


def _path_parts(macros: Macros, letters: str, path: str) -> str:
    if unknown := set(letters) - set("fpduwnxbqa"):
        raise ValueError(f"$F has no option {min(unknown)!r}")
    if len(path) > 1 and path[0] == path[-1] == '"':
        path = path[1:-1]
    if "u" in letters:
        path = path.replace("\\", "/")
    if "f" in letters:
        path = os.path.join(macros.submission.cwd, path.removeprefix("./"))
    folder, name = path[: path.rfind("/") + 1], os.path.basename(path)
    stem, extension = (name[: name.rfind(".")], name[name.rfind(".") :]) if "." in name else (name, "")
    if set(letters) & set("pdnx"):
        if "d" in letters:
            folder = "/".join(folder.split("/")[-1 - letters.count("d") :])
        if "b" in letters and not set(letters) & set("nx"):
            folder = folder.removesuffix("/")
        if "b" in letters and "n" not in letters:
            extension = extension[1:]
        has_folder = "p" in letters or "d" in letters
        path = folder * has_folder + stem * ("n" in letters) + extension * ("x" in letters)
    if "w" in letters:
        path = path.replace("/", "\\")
    quote = "" if "q" not in letters else "'" if "a" in letters else '"'
    return quote + path + quote
