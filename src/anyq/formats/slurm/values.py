"""The values of sbatch's options. Each parser raises ValueError with the cause."""

from __future__ import annotations

import re
import time

from anyq.adtext import quote
from anyq.formats.submission import shown
from anyq.limits import MAX_AMOUNT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.spec import Condition, Notice

_CONDITIONS: dict[str, Condition] = {
    "after": "started",
    "afterany": "ended",
    "afterburstbuffer": "ended",
    "aftercorr": "done",
    "afternotok": "failed",
    "afterok": "done",
}
_MAIL_EVENTS = ("NONE", "BEGIN", "END", "FAIL", "REQUEUE", "ALL", "INVALID_DEPEND", "STAGE_OUT", "ARRAY_TASKS")
_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}


def count(text: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not int(text):
        raise ValueError(f"{shown(text)} is not a whole number above 0")
    return int(text)


def nice(text: str) -> int:
    if not re.fullmatch("(?:[-+]?[0-9]{1,10})?", text) or abs(int(text or 0)) >= 2**31:
        raise ValueError(f"{shown(text)} is not a whole number")
    return int(text or 100)


def node_range(text: str) -> tuple[int, int]:
    """The fewest and the most nodes, from 2, 2-4, 1k or a list of sizes such as 2,4,8."""
    if not re.fullmatch("[0-9]{1,7}[kK]?(?:[-,][0-9]{1,7}[kK]?)*(?::[0-9]{1,7})?", text):
        raise ValueError(f"{shown(text)} is not a number of nodes; write it like 2 or 2-4")
    sizes = [int(size[:-1]) * 1024 if size[-1] in "kK" else int(size) for size in re.split("[-,]", text.split(":")[0])]
    if not sizes[0] or sizes[-1] < sizes[0]:
        raise ValueError(f"{shown(text)} allows no number of nodes")
    return sizes[0], sizes[-1]


def mebibytes(text: str) -> int:
    found = re.fullmatch("([0-9]{1,15})(?:([kmgt])b?)?", text.lower())
    if not found:
        raise ValueError(f"{shown(text)} is not a size; write a whole number and K, M, G or T, as in 1500M")
    kibibytes = int(found[1]) << 10 * "kmgt".index(found[2] or "m")
    if kibibytes >> 10 > MAX_AMOUNT:
        raise ValueError(f"{shown(text)} is too large")
    return -(-kibibytes // 1024)


def seconds(text: str) -> int:
    """A time limit, rounded up to a minute. 0 means none."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return 0
    found = re.fullmatch("(?:([0-9]{1,6})-)?([0-9]{1,8}(?::[0-9]{1,8}){0,2})", text)
    if not found:
        raise ValueError(f"{shown(text)} is not a time; write MINUTES, H:MM:SS or D-H:MM:SS")
    fields = [int(field) for field in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(fields) == 3 else (60, 1)
    total = int(found[1] or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
    return -(-total // 60) * 60


def resources(text: str) -> list[tuple[str, str, int]]:
    """The name, type and count of each entry in a list such as `gpu:a100:2,scratch:10G`."""
    entries = []
    for entry in [] if text.lower() == "none" else text.split(","):
        fields = re.split("[:=]", re.sub("^gres[:/]", "", entry))
        amount = re.fullmatch("([0-9]{1,12})(?:([kmgt])b?)?", fields[-1].lower()) if len(fields) > 1 else None
        names = fields[:-1] if amount else fields
        if len(names) > 2 or not all(re.fullmatch(r"\w[\w./+-]*", name, re.ASCII) for name in names):
            raise ValueError(f"{shown(entry)} is not a resource; write it like gpu:2 or gpu:a100:2")
        number = int(amount[1]) << 10 * " kmgt".index(amount[2] or " ") if amount else 1
        if number > MAX_AMOUNT:
            raise ValueError(f"{shown(entry)} is too large")
        entries.append((names[0].lower(), "".join(names[1:]), number))
    return entries


def gpus(text: str) -> list[tuple[str, str, int]]:
    if not re.fullmatch(r"(?:[\w.+-]+:)?[0-9]+(?:,(?:[\w.+-]+:)?[0-9]+)*", text):
        raise ValueError(f"{shown(text)} is not a number of GPUs; write it like 2 or a100:2")
    return resources(",".join(f"gpu:{entry}" for entry in text.split(",")))


def mail_events(text: str) -> list[str]:
    events = text.upper().split(",")
    if not any(event in _MAIL_EVENTS or event.startswith("TIME_LIMIT") for event in events):
        raise ValueError(f"{shown(text)} names no event; write it like END,FAIL")
    return events


def signal_number(text: str) -> int:
    """0 if there is no such signal."""
    import signal

    name = text.upper().removeprefix("SIG")
    number = int(name) if re.fullmatch("[0-9]{1,3}", name) else int(signal.Signals.__members__.get(f"SIG{name}", 0))
    return number if number < signal.NSIG else 0


def notice(text: str) -> Notice:
    found = re.fullmatch("(?:([BR]{1,2}):)?([A-Z0-9]{1,13})(?:@([0-9]{1,5}))?", text.upper())
    if not found or not (number := signal_number(found[2])):
        raise ValueError(f"{shown(text)} is not a signal; write it like B:USR1@60")
    stated: Notice = {"signal": number, "before_s": int(found[3] or 60)}
    return stated if "B" in (found[1] or "") else {**stated, "for_steps": True}


def dependencies(text: str) -> list[tuple[int, Condition]]:
    """All but `singleton`."""
    if "?" in text:
        raise ValueError("anyq cannot wait for one of several jobs, only for all of them")
    waits = []
    for term in text.split(",") if text not in ("", "0") else []:
        kind, *jobs = f"afterany:{term}".split(":") if term[:1].isdigit() else term.lower().split(":")
        if kind == "singleton" and not jobs:
            continue
        if any("+" in job for job in jobs):
            raise ValueError("anyq cannot add a delay to a dependency")
        ids = [re.fullmatch(r"([0-9]{1,18})(?:_(?:[0-9]+|\*))?", job) for job in jobs]
        if kind not in _CONDITIONS or not ids or not all(ids):
            raise ValueError(f"{shown(term)} is not a dependency; write it like afterok:12:13 or singleton")
        waits += [(int(found[1]), _CONDITIONS[kind]) for found in ids if found]
    return waits


def moment(text: str, now: float, is_ahead: bool = True) -> float:
    """Seconds since the epoch, from the forms of --begin, in local time. If `is_ahead`, 16:00 may be tomorrow's."""
    rest = text.lower().strip()
    if found := re.fullmatch(r"now(?:\s*([-+][0-9]{1,9})\s*(?:(second|minute|hour|day|week)s?)?)?", rest):
        return now + int(found[1] or 0) * _SECONDS[found[2] or "second"]
    today = time.localtime(now)
    date: tuple[int, int, int] | None = None
    if found := re.search("([0-9]{4})-([0-9]{2})-([0-9]{2})t?", rest):
        date = int(found[1]), int(found[2]), int(found[3])
    elif found := re.search(r"(?<![0-9:])([0-9]{2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?(?![0-9:])-?", rest):
        month, day = int(found[1]), int(found[2])
        next_year = is_ahead and (month, day) < (today.tm_mon, today.tm_mday)
        date = 2000 + int(found[3]) if found[3] else today.tm_year + next_year, month, day
    if date and not (1970 <= date[0] < 3000 and 1 <= date[1] <= 12 and 1 <= date[2] <= 31):
        raise ValueError(f"{shown(text)} has no such date")
    if not date and (found := re.search("today|tomorrow", rest)):
        date = today.tm_year, today.tm_mon, today.tm_mday + (found[0] == "tomorrow")
    if found:
        rest = rest.replace(found[0], "", 1).strip(" -")
    clock = (0, 0, 0) if date and not rest else _clock(rest)
    if not clock:
        raise ValueError(f"{shown(text)} is not a time; write it like now+1hour, 16:00 or 2030-01-20T12:34")
    if not date:
        date = today.tm_year, today.tm_mon, today.tm_mday + (is_ahead and clock[:2] <= (today.tm_hour, today.tm_min))
    return time.mktime((*date, *clock, 0, 0, -1))


def _clock(text: str) -> tuple[int, int, int] | None:
    if text in _HOURS:
        return _HOURS[text], 0, 0
    found = re.fullmatch(r"([01]?[0-9]|2[0-3])(?::([0-5][0-9])(?::([0-5][0-9]))?)?\s*([ap]m)?", text)
    if not found or not (found[2] or found[4]):
        return None
    hour = int(found[1]) % 12 + 12 * (found[4] == "pm") if found[4] else int(found[1])
    return hour, int(found[2] or 0), int(found[3] or 0)


def feature_requirement(text: str) -> str | None:
    """A constraint as a ClassAd expression. None if it is about a set of nodes, as with counts and [a|b]."""
    if not re.fullmatch(r"[\w.:=+@/&|,()\[\]*!-]+", text, re.ASCII):
        raise ValueError(f"{shown(text)} is not a list of features; write it like big&(intel|amd)")
    if re.search(r"[\[\]*!]", text):
        return None
    outer: list[tuple[str, str]] = []
    expression = operator = ""
    wants_feature = True
    for token in re.findall("[^&|,()]+|.", text):
        if (token in "&|,)") == wants_feature or (token == ")" and not outer):
            break
        if token == "(":
            outer.append((expression, operator))
            expression = operator = ""
        elif token == ")":
            inner = expression
            expression, operator = outer.pop()
            expression += f"({inner})"
        elif token in "&|,":
            previous, operator = operator, " || " if token == "|" else " && "
            # Slurm reads from left to right, with no precedence.
            expression = (f"({expression})" if previous not in ("", operator) else expression) + operator
        else:
            expression += f"stringListMember({quote(token)}, TARGET.Features)"
        wants_feature = token in "&|,("
    else:
        if not outer and not wants_feature:
            return expression
    raise ValueError(f"{shown(text)} has a bracket or an operator out of place")
