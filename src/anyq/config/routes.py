"""The tables [routes] and [[habits]]."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from anyq.config.pools import POOL_NAME
from anyq.config.values import Count, Mib, Name, Positive, Seconds, convert
from anyq.errors import InputError
from anyq.nodes import Ad

Verb = Literal["set", "default", "evaluate", "copy", "delete"]

# Who the job is for, and what anyq derives.
FIXED_ATTRIBUTES = frozenset(
    ("owner", "anyqgroup", "anyqroute", "anyqorganisation", "anyqmemberships", "mytype", "jobuniverse")
)
_NAME = r"([A-Za-z_][A-Za-z0-9_]*)"
_FORMS = {
    **dict.fromkeys(("set", "default", "evaluate"), (rf"{_NAME}\s*=(?![=?]|!=)\s*(.+)", "NAME = EXPRESSION")),
    "copy": (rf"{_NAME}\s+to\s+{_NAME}", "NAME to NAME"),
    "delete": (rf"{_NAME}()", "NAME"),
}
_EQUALS = r"\s*(?:==|=\?=|\bis\b)\s*"
_QUEUE_TEST = re.compile(rf'\bAnyqQueue{_EQUALS}"([^"\\]+)"|"([^"\\]+)"{_EQUALS}(?:MY\.)?AnyqQueue\b', re.IGNORECASE)


class Edit(Struct, frozen=True):
    verb: Verb
    name: str  # Of the attribute that it changes.
    expression: str = ""  # For a copy, the attribute that is copied.


def read_edit(text: str) -> Edit:
    verb, rest = [*text.strip().split(None, 1), "", ""][:2]
    if (verb := verb.lower()) not in _FORMS:
        raise InputError(f"{text!r:.100} does not start with one of {', '.join(_FORMS)}")
    pattern, form = _FORMS[verb]
    if not (found := re.fullmatch(pattern, rest, re.DOTALL)):
        raise InputError(f"{text!r:.100} is not like `{verb} {form}`")
    name, expression = found.group(2, 1) if verb == "copy" else found.groups()
    if name.lower() in FIXED_ATTRIBUTES:
        raise InputError(f"a route cannot change {name}")
    if name.lower() == "requirements" and verb != "set":
        raise InputError("a route can only `set` Requirements, which adds to the job's own")
    return Edit(verb, name, expression)  # type: ignore[arg-type]


class RouteConfig(Struct, kw_only=True, forbid_unknown_fields=True):
    queues: list[str] = []
    requirements: str | None = None
    refuse: str | None = None
    pools: list[str] = []
    max_running: Count | None = None
    max_idle: Count | None = None
    edits: list[str] = []

    def named_queues(self) -> list[str]:
        return [*self.queues, *(first or second for first, second in _QUEUE_TEST.findall(self.requirements or ""))]

    def expressions(self) -> Ad:
        found = {f"edits[{n}]": edit.expression for n, edit in enumerate(map(read_edit, self.edits)) if edit.expression}
        return found | ({} if self.requirements is None else {"requirements": self.requirements})


class Habit(Struct, kw_only=True, forbid_unknown_fields=True):
    # What the user writes:
    attribute: Name | None = None
    value: bool | int | str | None = None
    partition: str | None = None
    resource: Name | None = None
    # What that means: its value is a request...
    becomes: Literal["cpus", "memory", "disk", "gpus", "time", "queue"] | None = None
    scale: Annotated[float, Meta(gt=0, le=1e12)] = 1
    per_cpu: bool = False
    # ...or it stands for these.
    cpus: Positive | None = None
    memory: Mib | None = None
    disk: Mib | None = None
    gpus: Count | None = None
    time: Seconds | None = None
    queue: str | None = None
    requirements: str | None = None

    def meaning(self) -> dict[str, float | str]:
        stated = {each: getattr(self, each) for each in ("cpus", "memory", "disk", "gpus", "time", "queue")}
        return {name: value for name, value in stated.items() if value is not None}

    def expressions(self) -> Ad:
        return {} if self.requirements is None else {"requirements": self.requirements}


def read_routes(tables: dict[str, Any]) -> dict[str, RouteConfig]:
    routes = {name: convert(table, RouteConfig, f"routes.{name}") for name, table in tables.items()}
    for name, route in routes.items():
        if not POOL_NAME.fullmatch(name):
            raise InputError(f"routes.{name}: a route's name has up to 64 letters, digits, '_', '.' and '-'")
        has_effect = route.pools or route.edits or (route.max_running, route.max_idle) != (None, None)
        if route.refuse is not None and has_effect:
            raise InputError(f"routes.{name}: a route that refuses its jobs has no pools, caps or edits")
        for number, text in enumerate(route.edits):
            try:
                read_edit(text)
            except InputError as error:
                raise InputError(f"routes.{name}.edits[{number}]: {error}") from error
    for name, following in zip(routes, list(routes)[1:], strict=False):
        if routes[name].requirements is None and not routes[name].queues:
            raise InputError(f"routes.{following}: no job can reach it, since route {name} before it takes them all")
    return routes


def check_habits(habits: list[Habit]) -> None:
    for number, habit in enumerate(habits):
        if cause := _fault(habit):
            raise InputError(f"habits[{number}]: {cause}")


def _fault(habit: Habit) -> str | None:
    if [habit.attribute, habit.partition, habit.resource].count(None) != 2:
        return "give one of attribute, partition and resource"
    if habit.value is not None and habit.attribute is None:
        return "only an attribute has a value"
    if habit.becomes is None and (habit.scale != 1 or habit.per_cpu):
        return "scale and per_cpu go with becomes"
    if habit.becomes and (habit.partition is not None or (habit.resource and habit.becomes == "queue")):
        return f"this has no value that could become the {habit.becomes}"
    if not (habit.becomes or habit.meaning() or habit.requirements):
        return "say what it means, with becomes, cpus, memory, disk, gpus, time, queue or requirements"
    return None
