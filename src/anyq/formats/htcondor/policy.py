"""The commands of a submit file that anyq keeps once for the whole job."""

from __future__ import annotations

import re
import time

from anyq.errors import InputError
from anyq.formats.body import restrict
from anyq.formats.environment import captured, name_variables
from anyq.formats.htcondor import values
from anyq.formats.htcondor.arithmetic import number
from anyq.formats.htcondor.commands import sort_commands
from anyq.formats.htcondor.image import UNIVERSES, read_image
from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from anyq.formats.htcondor.macros import Macros
    from anyq.spec import JobSpec

_REFUSED_UNIVERSES = ("java", "parallel", "mpi", "vm", "grid", "globus", "standard")
_CONTAINER_ATTRIBUTES = ("my.singularityimage", "my.apptainerimage", "my.wantdocker")


class Policy:
    def __init__(self, macros: Macros, job: JobSpec) -> None:
        self._macros = macros
        self._job = job
        self._first: dict[str, str | None] = {}
        self._now = int(time.time())

    def read(self) -> None:
        """Call this for each queue statement, and each item that may change something. The first values stand."""
        macros, job = self._macros, self._job
        macros.get(self._universe, "universe", "jobuniverse")
        sort_commands(macros, job)
        for key in _CONTAINER_ATTRIBUTES:
            if macros.get(str, key):
                restrict(job, "htcondor", "it asks for a container image")
        self._container()
        self._once("name", self._name, "batch_name", "jobbatchname", "my.jobbatchname")
        self._once("environment", self._environment, "getenv", "get_env")
        self._once("account", values.filled, "accounting_group", "acctgroup")
        self._once("priority", values.integer, "priority", "prio", "jobprio")
        self._once("nice", values.boolean, "nice_user", "niceuser")
        self._once("hold", values.boolean, "hold")
        self._once("retries", values.natural, "max_retries", "jobmaxretries")
        self._once("throttle", values.natural, "max_materialize", "jobmaterializelimit")
        self._once("begin_at", self._moment, "deferral_time", "deferraltime")

    def _once(self, field: str, parse: Callable[[str], object], *keys: str) -> None:
        macros = self._macros
        text = macros.get(str, *keys)
        if field not in self._first:
            self._first[field] = text
            if value := macros.get(lambda text: parse(text if field == "name" else macros.concrete(text)), *keys):
                self._job[field] = value  # type: ignore[literal-required]
        elif text != self._first[field]:
            where = macros.where if text else macros.row["#where"]
            macros.submission.note(where, f"{keys[0]} is one for the whole job, so its first value stands")

    def _container(self) -> None:
        macros = self._macros
        given = macros.submission.overrides.get("container")
        image = read_image(macros) if given is None else given or None
        if self._first.setdefault("container", image) != image:
            raise InputError(f"{macros.where}: a job has one image, or none; submit these tasks as a job of their own")
        if image:
            self._job["container"] = image
        macros.used.update(("docker_image", "container_image"))
        if (macros.get(str, "docker_network_type") or "host").lower() != "host":
            macros.note("docker_network_type is not honoured: a container uses its node's network")

    def _universe(self, text: str) -> None:
        name = text.lower()
        if name in ("local", "scheduler"):
            restrict(self._job, "local", f"its universe is {name}")
        elif name in _REFUSED_UNIVERSES:
            raise ValueError(f"anyq cannot run jobs of the {name} universe")
        elif name not in ("vanilla", "5", *UNIVERSES):
            raise ValueError(f"there is no universe {shown(text)}")

    def _name(self, text: str) -> str:
        if "\0" in text:
            self._macros.note("$(Cluster) is left out of the job's name, since a job gets its id after it is named")
        return re.sub("[-_. ]?\0[^\0]*\0", "", values.unquoted(text))

    def _moment(self, text: str) -> float:
        value = number(text, {"currenttime": self._now})
        if value is None or not 0 <= value < 2**35:
            raise ValueError(f"{shown(text)} is not a time in seconds since 1970, nor time() plus some seconds")
        return float(value)

    def _environment(self, text: str) -> dict[str, str]:
        everything = captured(self._macros.submission.environ)
        try:
            return everything if values.boolean(text) else {}
        except ValueError:
            words = text.lower().replace(",", " ").replace(";", " ").split()
        if not all(re.fullmatch(r"!?[\w*%().-]+", word) for word in words):
            raise ValueError(f"{shown(text)} is neither true, false nor a list of variables")
        from fnmatch import fnmatchcase

        refused = [word[1:] for word in words if word.startswith("!")]
        wanted = [word for word in words if not word.startswith("!")] or ["*"]

        def is_among(name: str, patterns: list[str]) -> bool:
            return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)

        kept = {
            name: value for name, value in everything.items() if is_among(name, wanted) and not is_among(name, refused)
        }
        specific = [pattern for pattern in wanted if pattern.strip("*")]
        name_variables(self._job, [name for name in kept if is_among(name, specific)])
        return kept
