"""What a JDL job asks of a node, in attributes of its own or inside its Requirements."""

from __future__ import annotations

import re

from anyq import written
from anyq.adtext import quote
from anyq.formats.expressions import fault, names
from anyq.formats.jdl.bounds import pass_down
from anyq.formats.overrides import all_of
from anyq.limits import MAX_AMOUNT, MAX_EXPRESSION_CHARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.jdl.syntax import Record, Value
    from anyq.spec import Part, Request

MAX_REFERRED = 100
KEYS = frozenset(
    (
        *("requirements", "cerequirements", "rank", "cpunumber", "nodenumber", "smpgranularity", "hostnumber"),
        *("wholenodes", "wholenode", "gpunumber", "gpumodel", "numberofprocessors", "minnumberofprocessors"),
        *("maxnumberofprocessors", "cputime", "maxcputime", "minram"),
        *("site", "bannedsites", "bannedsite", "gridce", "tags"),
    )
)


def read_needs(fields: Record) -> tuple[Part, set[str]]:
    """Also returns the names that its expressions mention."""
    request = _sizes(fields)
    part: Part = {"count": 1, "command": {}, "request": request}
    clauses, attributes = _places(fields, request), {}
    for key in ("requirements", "cerequirements"):
        if value := fields.get(key):
            clauses.append(_expression(value))
            pass_down(value, clauses[-1], fields, request)
            if "cpu_time_s" in request and "time_s" not in request:
                attributes[written.NEEDS_CPU_TIME] = "true"
                value.note(
                    "states CPU time, which Slurm does not count, so there it is also the time limit; "
                    "GlueCEPolicyMaxWallClockTime or --time gives another"
                )
    if value := fields.get("cputime", fields.get("maxcputime")):
        request.setdefault("cpu_time_s", value.count())
        value.note("is in HEPSPEC06-seconds, and anyq knows no core's score: it allows that many seconds of CPU time")
    if clauses:
        part["requirements"] = all_of(*clauses)
        if len(part["requirements"]) > MAX_EXPRESSION_CHARS:
            raise next(fields[key] for key in fields if key in KEYS).error("the conditions on the nodes are too long")
    if value := fields.get("rank"):
        part["rank"] = _expression(value)
    used = names(part.get("requirements", "")) | names(part.get("rank", ""))
    referred: set[str] = set()
    while more := (used & fields.keys()) - KEYS - referred:
        referred |= more
        if len(referred) > MAX_REFERRED:
            raise fields[min(more)].error(f"the expressions refer to more than {MAX_REFERRED} of the job's attributes")
        for key in sorted(more):
            attributes[fields[key].name] = _expression(fields[key], is_data=True)
            used |= names(attributes[fields[key].name])
    if attributes:
        part["attributes"] = attributes
    return part, used


def _sizes(fields: Record) -> Request:
    def count(*keys: str) -> int:
        return next((fields[key].count() for key in keys if key in fields), 0)

    request: Request = {}
    cpus = count("cpunumber", "nodenumber", "numberofprocessors", "minnumberofprocessors")
    per_node, nodes = count("smpgranularity"), count("hostnumber")
    if per_node or nodes:
        request["nodes"] = nodes = nodes or max(1, cpus // per_node)  # The granularity is the least on a node.
        cpus = max(cpus, nodes * (per_node or 1))
    if cpus > MAX_AMOUNT:
        raise fields["hostnumber"].error("the total over the whole job is too large")
    if cpus:
        request["cpus"] = cpus
    if value := fields.get("maxnumberofprocessors"):
        value.note(f"is the top of a range; anyq takes {cpus or 1}")
    if any(fields[key].flag() for key in ("wholenodes", "wholenode") if key in fields):
        request["whole_node"] = True
    if memory_mib := count("minram"):
        request["memory_mib"] = memory_mib
    if gpus := fields["gpunumber"].count(least=0) if "gpunumber" in fields else int("gpumodel" in fields):
        request["gpus"] = gpus
        if "gpumodel" in fields:
            request["gpu_type"] = fields["gpumodel"].string()
    return request


def _places(fields: Record, request: Request) -> list[str]:
    """DIRAC's way to state requirements. Some of its tags are sizes."""
    clauses = []
    for key, attribute, negation in (
        ("site", "GlueSiteName", ""),
        ("gridce", "GlueCEInfoHostName", ""),
        ("bannedsites", "GlueSiteName", "!"),
        ("bannedsite", "GlueSiteName", "!"),
    ):
        listed = fields[key].strings() if key in fields else []
        if listed and "any" not in map(str.lower, listed):
            clauses.append(f"{negation}stringListIMember(TARGET.{attribute}, {quote(','.join(listed))})")
    for tag in fields["tags"].strings() if "tags" in fields else ():
        if found := re.fullmatch("(?i)([1-9][0-9]{0,5})(processors|gb)", tag):
            if found[2].lower() == "gb":
                request["memory_mib"] = max(request.get("memory_mib", 0), int(found[1]) * 1024)
            else:
                request["cpus"] = max(request.get("cpus", 1), int(found[1]))
        elif tag.lower() == "multiprocessor":
            request.setdefault("cpus", 2)
        elif tag.lower() == "wholenode":
            request["whole_node"] = True
        elif tag.lower() == "gpu":
            request.setdefault("gpus", 1)
        else:
            clauses.append(f'stringListIMember({quote(tag)}, TARGET.Features ?: "")')
    return clauses


def _expression(value: Value, is_data: bool = False) -> str:
    """With TARGET for `other`. Requirements for CREAM are an expression inside a string."""
    if is_data and value.items is not None:
        text = "{" + ", ".join(_expression(item, is_data) for item in value.items) + "}"
    else:
        text = quote(value.text) if is_data and value.is_string else value.string()
    if cause := fault(text):
        raise value.error(cause)
    scopes = {"other.": "TARGET.", "self.": "MY."}
    return re.sub(
        r'(?i)"(?:[^"\\]|\\.)*+"|\b(?:other|self)\.', lambda found: scopes.get(found[0].lower(), found[0]), text
    )
