"""A job's demand while a site rewrites it, seen as a ClassAd whose attributes can be changed."""

import math
import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from anyq import images
from anyq.adtext import quote
from anyq.core.model import Demand
from anyq.errors import InputError
from anyq.limits import MAX_AMOUNT
from anyq.matching import ads, clauses
from anyq.matching.matcher import Matcher
from anyq.matching.messages import Value
from anyq.nodes import Ad
from anyq.units import parse_mib, parse_seconds

# By attribute: the key in a Request, the attribute's units in one of the key's, and how text is read.
AMOUNTS: dict[str, tuple[str, int, Callable[[str], int]]] = {
    "requestcpus": ("cpus", 1, int),
    "requestmemory": ("memory_mib", 1, parse_mib),
    "requestdisk": ("disk_mib", 1024, parse_mib),
    "requestgpus": ("gpus", 1, int),
    "requestnodes": ("nodes", 1, int),
    "maxruntime": ("time_s", 1, parse_seconds),
}
_FLAGS = {"niceuser": "nice", "anyqpreemptible": "preemptible", "requestwholenode": "whole_node"}
_WORDS = {"acctgroup": "account", "containerimage": "container", "anyqqueue": "queue", "anyqpartition": "queues"}
# Routes and the site's expressions must see what these stand for, whatever the job says they are.
_STANDARD = {*AMOUNTS, *_FLAGS, *_WORDS}
UNDEFINED = Value("undefined")


def is_standard(name: str) -> bool:
    """Whether it stands for a part of the demand, and so needs a value at once."""
    return name.lower() in _STANDARD


class Draft:
    def __init__(self, matcher: Matcher, demand: Demand) -> None:
        self.matcher, self.demand = matcher, demand
        self.own = {name.lower() for name in demand.attributes} - _STANDARD  # The user's, and not the site's.

    def change(self, **fields: Any) -> None:
        self.demand = replace(self.demand, **fields)

    @property
    def partitions(self) -> list[str]:
        return [each for each in self.demand.queues if each != self.demand.queue]

    def ad(self) -> Ad:
        demand = self.demand
        attributes = {name: text for name, text in demand.attributes.items() if not is_standard(name)}
        return ads.job_ad(replace(demand, attributes=attributes)) | {"AnyqPartition": quote(",".join(self.partitions))}

    async def values(self, expressions: list[str]) -> list[Value]:
        return await self.matcher.evaluate(self.ad(), expressions)

    def stated(self, name: str) -> str | None:
        """The attribute's expression, unless the job leaves it open. One core is what any job has."""
        name, demand = name.lower(), self.demand
        request: dict[str, Any] = dict(demand.request)
        if name in AMOUNTS:
            is_stated = request.get(AMOUNTS[name][0], 0) > (name == "requestcpus")
            is_stated |= name == "requestmemory" and request.get("whole_memory", False)
        elif name == "anyqpartition":
            is_stated = bool(self.partitions)
        else:
            field = (_FLAGS | _WORDS).get(name)
            is_stated = field is None or bool(request.get(field) or getattr(demand, field, None))
        text = next((text for each, text in self.ad().items() if each.lower() == name), "undefined")
        return text if is_stated and text.strip().lower() != "undefined" else None

    def require(self, expression: str) -> str:
        """Add to the job's requirements, and return what was added. No attribute of the user's can meet it."""
        ours = {name.lower() for name in self.ad()} - self.own | _STANDARD
        added, own = clauses.aimed_at_target(expression, ours), self.demand.requirements
        for name in clauses.reads(added).names & _STANDARD:
            self.write(name, None)
        self.change(requirements=ads.both(own and clauses.without_comments(own), added))
        return added

    def write(self, name: str, expression: str | None) -> None:
        """Set or delete an attribute that is not standard."""
        if name.lower() == "rank":
            self.change(rank=expression)
            return
        kept = {each: text for each, text in self.demand.attributes.items() if each.lower() != name.lower()}
        self.change(attributes=kept if expression is None else kept | {name: expression})
        self.own.discard(name.lower())

    def put(self, name: str, value: Value) -> None:
        """Give a standard attribute a value. UNDEFINED takes it away."""
        key, plain = name.lower(), value.plain
        self.write(name, None)
        if key in AMOUNTS:
            self._resize(AMOUNTS[key][0], None if value == UNDEFINED else amount_of(name, value))
        elif value != UNDEFINED and not isinstance(plain, bool if key in _FLAGS else str):
            raise InputError(f"{name} must be {'true or false' if key in _FLAGS else 'text'}, not {value.text:.100}")
        elif key == "requestwholenode":
            self._resize("whole_node", bool(plain) or None)
        elif key in _FLAGS:
            self.change(**{_FLAGS[key]: bool(plain)})
        elif key == "anyqpartition":
            self.change(queues=re.findall(r"[^,\s]+", str(plain or "")))
        elif key == "anyqqueue":
            self.change(queue=plain or None, queues=self.partitions)
        else:
            self.change(**{_WORDS[key]: plain or None})
            if key == "containerimage" and plain:
                images.check(str(plain))
            if key == "acctgroup":
                self.write("AccountingGroup", None)  # HTCondor would go by this instead.

    def _resize(self, key: str, amount: int | None) -> None:
        """What the job said of its layout goes if it no longer holds."""
        request: dict[str, Any] = {name: each for name, each in self.demand.request.items() if name != key}
        request |= {key: amount} if amount else {}
        stale = {"memory_mib": ["memory_per", "whole_memory"], "gpus": ["gpu_type"] * (not amount)}.get(key, [])
        if key in ("cpus", "nodes"):
            nodes = request.get("nodes", 1)
            cpus = request["cpus"] = max(request.get("cpus", 1), nodes)
            ranks = request.get("ranks", nodes)
            is_layout_kept = not cpus % ranks and nodes <= ranks <= request.get("ranks_per_node", ranks) * nodes
            stale = ["ranks", "ranks_per_node"] * (not is_layout_kept)
            stale += ["memory_per"] * (request.get("memory_per") == "cpu" and request.get("memory_mib", 0) % cpus > 0)
        self.change(request={name: each for name, each in request.items() if name not in stale})


def amount_of(name: str, value: Value, scale: float = 1) -> int:
    """In the units of a Request. `scale` is for a bare number: text may have a unit of its own."""
    _, units, parse = AMOUNTS[name.lower()]
    plain = value.plain
    if isinstance(plain, str) and re.fullmatch(r"\s*[0-9]{1,15}(\.[0-9]*)?\s*", plain):
        plain = float(plain)
    if isinstance(plain, str) and parse is not int:
        amount: float = parse(plain)
    elif isinstance(plain, int | float) and not isinstance(plain, bool):
        amount = plain * scale / units
    else:
        raise InputError(f"{name} must be a number, not {value.text:.100}")
    if not 0 <= amount <= MAX_AMOUNT:
        raise InputError(f"{name} cannot be {value.text:.100}")
    return math.ceil(amount)
