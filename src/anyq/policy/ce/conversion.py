"""A CE's routes as a part of anyq.toml, with a note on everything that does not carry over."""

import json
import re
from collections.abc import Mapping
from functools import partial

import msgspec
from msgspec import Struct

from anyq.config.routes import RouteConfig
from anyq.errors import InputError
from anyq.formats.overrides import all_of
from anyq.limits import MAX_AMOUNT
from anyq.policy.ce import syntax
from anyq.policy.ce.edits import DEFAULTS, edits_for
from anyq.policy.ce.expressions import is_about_nodes, translated, unquoted
from anyq.policy.ce.settings import TRUTHS, Settings, Unconvertible
from anyq.policy.ce.syntax import Route, Statement

_KINDS = {"slurm": "slurm", "pbs": "pbs", "lsf": "lsf", "sge": "gridengine", "condor": "htcondor"}
_CAPS = {"maxjobs": "max_running", "maxidlejobs": "max_idle"}
_TARGETING = ("gridresource", "universe", "targetuniverse")
_FOR_ALL = {  # Settings that stand for an option of each route that does not state it. The first that is set counts.
    "JOB_ROUTER_DEFAULT_MAX_JOBS_PER_ROUTE": "MaxJobs",
    "CONDORCE_MAX_JOBS": "MaxJobs",
    "JOB_ROUTER_DEFAULT_MAX_IDLE_JOBS_PER_ROUTE": "MaxIdleJobs",
    "ROUTED_JOB_MAX_TIME": "default_maxWallTime",
}
_STOCK_TRANSFORMS = {"base", "cleanup", "origrequests", "cpus", "gpus", "memory", "queue", "batchruntime"}
_STOCK_TRANSFORMS |= {"cerequirements", "onexithold", "env"}
_HABITS: list[dict[str, object]] = [  # How those who submit to a CE state their needs.
    {"attribute": "xcount", "becomes": "cpus"},
    {"attribute": "maxMemory", "becomes": "memory"},
    {"attribute": "maxWallTime", "becomes": "time", "scale": 60},
    {"attribute": "BatchRuntime", "becomes": "time"},
    {"attribute": "batch_queue", "becomes": "queue"},
    {"attribute": "queue", "becomes": "queue"},
]
_NO_ROUTE = "no route takes this job"


class Conversion(Struct):
    pools: dict[str, dict[str, str]]  # Those that the routes lead to.
    routes: dict[str, RouteConfig]
    notes: dict[str | None, list[str]]  # By route.

    def all_notes(self) -> list[str]:
        return [f"route {name}: {each}" if name else each for name, notes in self.notes.items() for each in notes]

    def text(self) -> str:
        tables = [table(f"[pools.{name}]", pool) for name, pool in self.pools.items()]
        for name, route in self.routes.items():
            stated = {key: value for key, value in msgspec.to_builtins(route).items() if value not in (None, [])}
            tables.append(_comments(self.notes.get(name, [])) + table(f"[routes.{name}]", stated))
        return "\n".join([_comments(self.notes[None]), *tables, *(table("[[habits]]", each) for each in _HABITS)])


def table(heading: str, keys: Mapping[str, object]) -> str:
    return "".join([f"{heading}\n", *(f"{key} = {_toml(value, key == 'edits')}\n" for key, value in keys.items())])


def _toml(value: object, is_long: bool = False) -> str:
    if is_long and isinstance(value, list):
        return "[\n" + "".join(f"    {_toml(each)},\n" for each in value) + "]"
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comments(notes: list[str]) -> str:
    return "".join("# " + "".join(c if c.isprintable() else " " for c in note) + "\n" for note in notes)


def convert(paths: list[str], organisations: Mapping[str, str]) -> Conversion:
    """Later files win, as in a config.d. `organisations` is by the address of their issuers."""
    settings = Settings()
    for path in paths:
        settings.read(path)
    return _Converter(settings, organisations).convert()


class _Converter:
    def __init__(self, settings: Settings, organisations: Mapping[str, str]) -> None:
        self.settings, self.organisations = settings, organisations
        self.notes = settings.notes
        self.result = Conversion({}, {}, {None: self.notes})

    def convert(self) -> Conversion:
        routes, converted = self._routes(), self.result.routes
        before, after = self._transforms("PRE"), self._transforms("POST")
        for route in routes:
            name = self._free_name(route.name)
            if any(each.requirements is None for each in converted.values()):
                self.notes.append(f"route {route.name} is left out: a route before it takes all jobs")
                continue
            notes = self.result.notes[name] = [f"it was called {route.name}"] * (name != route.name)
            converted[name] = self._convert(route, before, after, notes)
        if len(converted) > 1 and any((each.max_running, each.max_idle) != (None, None) for each in converted.values()):
            self.notes.append("a job whose route is at a cap waits for it, and does not try the next route")
        if all(each.requirements is not None for each in converted.values()):
            converted[self._free_name("unmatched")] = RouteConfig(refuse=_NO_ROUTE)
        self.notes.append("what these files do not state is not set: HTCondor-CE's own default memory, time and caps")
        unused = [each.name for key, each in self.settings.by_name.items() if key not in self.settings.used]
        self.notes += [f"not converted: the setting{'s' * (len(unused) > 1)} {', '.join(unused)}"] * bool(unused)
        return self.result

    def _free_name(self, wanted: str) -> str:
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", wanted).strip("_-")[:56] or "route"
        numbered = (name if n == 1 else f"{name}_{n}" for n in range(1, len(self.result.routes) + 2))
        return next(each for each in numbered if each not in self.result.routes)

    def _value(self, name: str) -> str:
        setting = self.settings.get(name)
        try:
            return self.settings.expanded(setting.value).strip() if setting else ""
        except Unconvertible as error:
            raise InputError(f"{name}: {error}; name the file that has it too") from error

    def _names(self, setting: str) -> list[str]:
        return list({each.lower(): each for each in re.findall(r"[^,\s]+", self._value(setting))}.values())

    def _routes(self) -> list[Route]:
        settings, old = self.settings, list[Route]()
        uses_old = TRUTHS.get(self._value("JOB_ROUTER_USE_DEPRECATED_ROUTER_ENTRIES").lower(), True)
        if uses_old and (entries := syntax.old_ads(settings, settings.get("JOB_ROUTER_ENTRIES"))):
            defaults = syntax.old_ads(settings, settings.get("JOB_ROUTER_DEFAULTS"))
            shared = {name: each for ad in defaults for name, each in ad.items()}
            old = [syntax.old_route(shared | each) for each in entries]
        names, routes = self._names("JOB_ROUTER_ROUTE_NAMES") or ["*"], list[Route]()
        unlisted = [each for each in old if each.name.lower() not in map(str.lower, names)]
        for name in names:
            if name == "*":
                routes, unlisted = routes + unlisted, []
            elif setting := settings.get(f"JOB_ROUTER_ROUTE_{name}"):
                routes.append(syntax.new_route(settings, name, setting))
            elif same := [each for each in old if each.name.lower() == name.lower()]:
                routes += same
            else:
                self.notes.append(f"JOB_ROUTER_ROUTE_NAMES lists {name}, and these files have no such route")
        self.notes += [f"route {each.name} is left out: JOB_ROUTER_ROUTE_NAMES does not list it" for each in unlisted]
        if not routes:
            raise InputError(
                "these files have no route in JOB_ROUTER_ENTRIES, and none that JOB_ROUTER_ROUTE_NAMES lists"
            )
        return routes

    def _transforms(self, when: str) -> list[Statement]:
        """Those for all jobs become a part of each route."""
        statements = list[Statement]()
        for name in self._names(f"JOB_ROUTER_{when}_ROUTE_TRANSFORM_NAMES"):
            setting = self.settings.get(f"JOB_ROUTER_TRANSFORM_{name}")
            own = syntax.new_route(self.settings, name, setting).statements if setting else []
            if name.lower() in _STOCK_TRANSFORMS:
                self.notes.append(f"not converted: the transform {name}, which is taken for HTCondor-CE's own")
            elif setting is None:
                self.notes.append(f"not converted: the transform {name}, which is not in these files")
            elif any(each.name.lower() == "requirements" and each.verb == "option" for each in own):
                self.notes.append(f"not converted: the transform {name}, since it has a requirement of its own")
            else:
                statements += own
        return statements

    def _convert(self, route: Route, before: list[Statement], after: list[Statement], notes: list[str]) -> RouteConfig:
        statements = [*before, *route.statements, *after]
        for setting, option in _FOR_ALL.items():
            if (value := self._value(setting)) and all(each.name.lower() != option.lower() for each in statements):
                statements.append(Statement(f"{setting} = {value}", "option", option, value))
        options = {each.name.lower(): each for each in statements if each.verb in ("option", "variable")}
        options |= {each.name.lower(): each for each in statements if each.name.lower() == "gridresource"}
        scope = {name: each.value for name, each in options.items() if name != "requirements"} if route.is_old else None
        result = RouteConfig()
        try:
            result.pools = [self._pool(options, notes)]
            result.requirements = self._requirement(route, options, scope)
        except Unconvertible as error:
            result.requirements = "false"
            notes.append(f"switched off, so its jobs go on to the routes after it: {error}")
        defaults = {each.name.lower(): each for each in statements if each.name.lower() in DEFAULTS}
        for statement in [*(each for each in statements if each.name.lower() not in DEFAULTS), *defaults.values()]:
            try:
                self._follow(statement, result, scope if statement.verb == "evaluate" else None)
            except Unconvertible as error:
                notes.append(f"not converted: `{statement.written}`: {error}")
        if any(each.lower().startswith("set requirements") for each in result.edits):
            notes.append("Requirements adds to the job's own, and a bare name in it is the node's unless anyq sets it")
        return result

    def _follow(self, statement: Statement, result: RouteConfig, scope: dict[str, str] | None) -> None:
        key, is_option = statement.name.lower(), statement.verb in ("option", "variable")
        if key == "gridresource" or (is_option and key in ("requirements", "name", *_TARGETING)):
            return
        if statement.obstacle:
            raise Unconvertible(statement.obstacle)
        if is_option and key in _CAPS:
            if not re.fullmatch(r"-1|[0-9]{1,18}", statement.value):
                raise Unconvertible("a cap is a plain number")
            setattr(result, _CAPS[key], None if statement.value == "-1" else min(int(statement.value), MAX_AMOUNT))
        elif not is_option or key in DEFAULTS:
            result.edits += edits_for(statement, partial(translated, organisations=self.organisations, route=scope))
        elif statement.verb == "option":
            raise Unconvertible("anyq's routes have no such option")

    def _requirement(self, route: Route, options: dict[str, Statement], scope: dict[str, str] | None) -> str | None:
        clauses = []
        if source := self._value("JOB_ROUTER_SOURCE_JOB_CONSTRAINT"):
            clauses.append(self._clause(Statement(f"JOB_ROUTER_SOURCE_JOB_CONSTRAINT = {source}", "", "", source), {}))
        if stated := options.get("requirements"):
            clauses.append(self._clause(stated, scope))
        for each in route.statements:
            if each.verb == "unknown":  # It may be the rest of the requirement, or a misspelt one.
                raise Unconvertible(f"`{each.written}`: {each.obstacle}")
        return all_of(*(each for each in clauses if each.lower() != "true")) or None

    def _clause(self, statement: Statement, scope: dict[str, str] | None) -> str:
        try:
            if statement.obstacle:
                raise Unconvertible(statement.obstacle)
            if is_about_nodes(text := translated(statement.value, self.organisations, scope)):
                raise Unconvertible("TARGET is not the job in this syntax; write MY")
        except Unconvertible as error:
            raise Unconvertible(f"`{statement.written}`: {error}") from error
        return text

    def _pool(self, options: dict[str, Statement], notes: list[str]) -> str:
        for each in [options[name] for name in _TARGETING if name in options]:
            if each.obstacle:
                raise Unconvertible(f"`{each.written}`: {each.obstacle}")
        universe, resource = options.get("universe") or options.get("targetuniverse"), options.get("gridresource")
        word = unquoted(universe.value).lower() if universe else "grid"
        words = unquoted(resource.value).split() if resource and word in ("grid", "9") else ["condor"]
        if universe and word not in ("grid", "9", "vanilla", "5"):
            raise Unconvertible(f"`{universe.written}`: anyq has no such universe")
        if word in ("grid", "9") and not resource:
            notes.append("it names no batch system, so HTCondor is assumed")
        is_batch = words[:1] == ["batch"]
        system, *more = words[is_batch:] or [""]
        if resource and (
            system.lower() not in _KINDS or len(more) > is_batch or not re.fullmatch(r"[\w@.-]*", "".join(more))
        ):
            raise Unconvertible(f"`{resource.written}`: add a pool for it, and name that in `pools`")
        pool = {"kind": _KINDS[system.lower()]} | ({"ssh": more[0]} if more else {})
        name = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(pool.values()))[:64]
        self.result.pools[name] = pool
        return name
