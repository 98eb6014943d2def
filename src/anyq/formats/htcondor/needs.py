"""What a submit file's tasks ask of a node: the request, the two expressions and the job's own attributes."""

from __future__ import annotations

import re

from anyq.formats.expressions import names
from anyq.formats.htcondor import values
from anyq.formats.htcondor.arithmetic import number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.htcondor.macros import Macros
    from anyq.spec import Request

    Needs = tuple[Request, str, str, dict[str, str]]  # With the requirements, the rank and the attributes.

# By the word after "request_": the key in a Request, the attribute, and the unit of a bare number in bytes.
_AMOUNTS = {
    "cpus": ("cpus", "RequestCpus", 0),
    "memory": ("memory_mib", "RequestMemory", values.MIB),
    "disk": ("disk_mib", "RequestDisk", values.KIB),
    "gpus": ("gpus", "RequestGpus", 0),
}
_TIME_ATTRIBUTES = ("my.maxruntime", "my.requestruntime")
_TIME_COMMANDS = ("allowed_execute_duration", "allowed_job_duration")
FLAVOURS = {  # CERN's names for run times.
    "espresso": 20 * 60,
    "microcentury": 3600,
    "longlunch": 2 * 3600,
    "workday": 8 * 3600,
    "tomorrow": 86400,
    "testmatch": 3 * 86400,
    "nextweek": 7 * 86400,
}
_NOT_ATTRIBUTES = ("my.requirements", "my.rank", "my.jobbatchname", *(f"my.request{name}" for name in _AMOUNTS))


def read_needs(macros: Macros) -> Needs:
    def expression(text: str) -> str:
        if "\0alias" in text:
            macros.note("$(Cluster) is 0 in an expression, since a job gets its id after its file is read")
        return values.expression(macros.concrete(_at_first(macros, re.sub("\0alias[^\0]*\0", "0", text))))

    request: Request = {}
    attributes = {
        name[3:]: macros.get(expression, key) or "undefined"
        for key, (_, _, name) in macros.table.items()
        if key.startswith("my.") and key not in _NOT_ATTRIBUTES
    }
    _read_amounts(macros, request, attributes)
    _read_resources(macros, request)
    if time_s := _time_limit(macros):
        request["time_s"] = time_s
    requirements = macros.get(expression, "my.requirements", "requirements") or ""
    rank = macros.get(expression, "my.rank", "rank", "preferences") or ""
    everything = " ".join((requirements, rank, *attributes.values())).lower()
    if "procid" in everything and "procid" in names(everything):
        attributes["ProcId"] = macros.concrete(macros.task_number("process"))
    if "clusterid" in everything and "clusterid" in names(everything):
        where = next((entry[1] for entry in macros.table.values() if "clusterid" in entry[0].lower()), macros.where)
        macros.submission.note(where, "the attribute ClusterId is undefined when anyq matches a job")
    return request, requirements, rank, attributes


def _at_first(macros: Macros, text: str) -> str:
    """With 0 for what changes as a DAG goes on."""
    settled, count = re.subn("\0(?:retry|dag|dag_status|failed_count)(?::[0-9]+)?\0", "0", text)
    if count:
        macros.note("$(RETRY) and DAGMan's other counts are 0 in a request or expression, at every try")
    return settled


def _read_amounts(macros: Macros, request: Request, attributes: dict[str, str]) -> None:
    for word, (field, attribute, unit) in _AMOUNTS.items():

        def parse(text: str, unit: int = unit) -> int | str:
            return values.amount(macros.concrete(_at_first(macros, text)), unit)

        value = macros.get(parse, f"my.request{word}", f"request_{word}", f"request{word}")
        if isinstance(value, str):
            if value.lower() != "undefined":
                attributes[attribute] = value
        elif value:
            request[field] = value  # type: ignore[literal-required]


def _read_resources(macros: Macros, request: Request) -> None:
    def count(text: str) -> int:
        value = values.amount(macros.concrete(text))
        if isinstance(value, str):
            raise ValueError("anyq needs a plain number for a named resource")
        return value

    for key in (*macros.table, *macros.row):
        name = key.removeprefix("request_")
        if name + "s" in _AMOUNTS and name != key:
            macros.get(str, key)
            macros.note(f"{key} is ignored, as it is by condor_submit; did you mean {key}s?")
        elif name not in (key, "", *_AMOUNTS) and (wanted := macros.get(count, key)):
            request.setdefault("resources", {})[name] = wanted


def _time_limit(macros: Macros) -> int | None:
    """The tightest of the limits that are stated."""

    def site_seconds(text: str) -> int | None:
        value = number(values.unquoted(text)) if "\0" not in text else None
        if value is None or not 0 <= value < 2**31:
            macros.note("this run time is not a plain number of seconds, so it sets no time limit in anyq")
            return None
        return int(value)

    def flavour(text: str) -> int | None:
        name = values.unquoted(text).lower()
        if name not in FLAVOURS:
            known = ", ".join(FLAVOURS)
            macros.note(f"this JobFlavour sets no time limit unless the site defines it; CERN's are {known}")
        return FLAVOURS.get(name)

    limits = [macros.get(site_seconds, *_TIME_ATTRIBUTES) or macros.get(flavour, "my.jobflavour", "my.jobflavor")]
    limits += [macros.get(lambda text: values.natural(macros.concrete(text)), key) for key in _TIME_COMMANDS]
    return min(filter(None, limits), default=None)
