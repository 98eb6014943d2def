"""What a script's directives ask of a node, as they are gathered."""

from __future__ import annotations

import math
import re

from anyq import written
from anyq.adtext import quote
from anyq.formats.body import restrict
from anyq.formats.overrides import all_of
from anyq.formats.scripts.values import amount
from anyq.limits import MAX_EXPRESSION_CHARS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from anyq.formats.scripts.directives import Option
    from anyq.spec import JobSpec, Part, Request

    Key = Literal["cpus", "memory_mib", "disk_mib", "gpus", "time_s", "cpu_time_s"]

MAX_NAMES = 100
_ANYQS_OWN = ("cpus", "memory", "disk", "nodes", "gpus", "memory_mib", "disk_mib")


class Needs:
    """`wanted` has the command line's totals, which amounts per core follow."""

    def __init__(self, job: JobSpec, system: str, wanted: Request) -> None:
        self.request: Request = {}
        self.attributes: dict[str, str] = {}
        self.wanted = wanted
        self._job, self._system = job, system
        self._clauses: dict[str, None] = {}
        self._site_resources: list[str] = []

    @property
    def cpus(self) -> int:
        return self.wanted.get("cpus") or self.request.get("cpus", 1)

    def put(self, option: Option, key: Key, number: float) -> None:
        """Of several statements, the largest size counts, and the shortest time. 0 states nothing."""
        if total := option.parsed(lambda _: amount(number)):
            self.request[key] = (min if key.endswith("_s") else max)(total, self.request.get(key, total))

    def assume(self, option: Option, need: str, name: str, value: str) -> None:
        """Let a site's habit for the resource `name` replace what the reader has made of it."""
        self._count(option)
        self.attributes |= {written.RESOURCE + identifier(name): value, written.ASSUMED + need: "true"}

    def add_resource(self, option: Option, name: str, number: float) -> None:
        if identifier(name) in _ANYQS_OWN:
            raise option.error(f"{name} is no resource of {self._system}, and anyq's own of that name is another thing")
        self._count(option)
        if total := option.parsed(lambda _: amount(number)):
            self.request.setdefault("resources", {})[identifier(name)] = total

    def add_site_resource(self, option: Option, name: str, words: list[str], value: str) -> None:
        """One that only its own system understands, unless the site says what it means. `value` is an expression."""
        self._count(option)
        self.attributes[written.RESOURCE + identifier(name)] = value
        self._site_resources.append(identifier(name))
        self._add_native(words)
        remark = f"so the job goes only to {self._system} pools, unless a habit says what it means"
        option.note(f"{name} is the site's own, {remark}")

    def pass_on(self, option: Option, words: list[str] | None = None, is_needed: bool = False) -> None:
        subject = (words[1] if "[" in words[1] else words[1].partition("=")[0])[:60] + " " if words else ""
        self._add_native(words or [option.name, *option.values])
        if is_needed:
            restrict(self._job, self._job["format"], f"it uses {option.name} {subject}".rstrip())
            option.note(f"{subject}needs {self._system}, so the job goes only to {self._system} pools")
        else:
            option.note(f"{subject}applies only on {self._system} pools")

    def require(self, option: Option, clause: str) -> None:
        self._count(option)
        self._clauses[clause] = None
        if sum(len(each) + 6 for each in self._clauses) > MAX_EXPRESSION_CHARS // 2:
            raise option.error("the conditions on the nodes are too long")

    def require_feature(self, option: Option, name: str, is_wanted: bool = True) -> None:
        self.require(option, f'{"" if is_wanted else "!"}stringListIMember({quote(name)}, TARGET.Features ?: "")')

    def require_hosts(self, option: Option, patterns: list[str], is_wanted: bool = True) -> None:
        self.require(option, ("" if is_wanted else "!") + on_hosts(patterns))

    def part(self, part: Part) -> Part:
        request = part["request"] = self.request
        if self.wanted.keys() & {"cpus", "nodes"}:
            nodes = self.wanted.get("nodes") or request.get("nodes", 1)
            if "cpus" not in self.wanted:
                request["cpus"] = max(nodes, self.cpus // request.get("nodes", 1) * nodes)
            if "ranks" in request and (self.cpus % request["ranks"] or request["ranks"] % nodes or nodes > 1):
                request["ranks"] = self.cpus
            request.pop("ranks_per_node", None)
        if self._clauses:
            part["requirements"] = all_of(*self._clauses)
        if self.attributes:
            part["attributes"] = self.attributes
        if self._site_resources:  # Last, since a habit lifts this reason and must not lift another with it.
            restrict(self._job, self._job["format"], written.FOR_RESOURCES + ", ".join(self._site_resources))
        return part

    def _add_native(self, words: list[str]) -> None:
        import shlex

        self._job.setdefault("native", {}).setdefault(self._job["format"], []).append(shlex.join(words))

    def _count(self, option: Option) -> None:
        if len(self.attributes) + len(self._clauses) + len(self.request.get("resources", ())) > MAX_NAMES:
            raise option.error(f"the script names more than {MAX_NAMES} resources")


def identifier(name: str) -> str:
    return re.sub(r"[^a-z0-9_]", "_", name.lower())


def size_text(mib: float) -> str:
    """A size as a habit reads one, which no `scale` applies to."""
    return quote(f"{math.ceil(mib)}M")


def matching(attribute: str, patterns: list[str], suffix: str = "") -> str:
    """A clause for names with the wildcards * and ?, in any letter case."""
    choices = "|".join(re.escape(each).replace(r"\*", ".*").replace(r"\?", ".") for each in patterns)
    return f'regexp({quote(f"^({choices}){suffix}$")}, TARGET.{attribute}, "i")'


def on_hosts(patterns: list[str]) -> str:
    """A short name finds a host that is known by its full one."""
    return matching("Machine", patterns, "([.].*)?")
