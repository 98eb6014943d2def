"""From a stored job to what the agent's code needs to start its tasks, and between task indices and positions."""

from bisect import bisect_right
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

from anyq import secret_variables
from anyq.agent.imitations import FIRST_ALIAS as FIRST_ALIAS
from anyq.agent.recipe import Json, Task
from anyq.core.graph import Graph, Layout, job_span
from anyq.core.model import Attempt, Job
from anyq.errors import NotFoundError
from anyq.formats.sizes import resize_variables
from anyq.server import node_fields
from anyq.spec import JobSpec, Request

ALIASES = 147_000_000  # They stay below 2**31, since a larger number could wrap round to a real id.
_SHARED = ("script", "executables", "umask", "notice", "own_steps")
_SIZES = {"cpus": 1, "memory_mib": 0, "gpus": 0}


def alias(serial: int) -> int:
    return FIRST_ALIAS + serial % ALIASES


def serial_of(number: int, issued: int) -> int | None:
    """The latest task to have had this imitated id, when `issued` tasks have been submitted."""
    last = issued - 1
    if not FIRST_ALIAS <= number <= FIRST_ALIAS + min(last, ALIASES - 1):
        return None
    return last - (last - (number - FIRST_ALIAS)) % ALIASES


class Cookbook:
    """One revision of one job."""

    def __init__(self, job: Job, spec: JobSpec, logs: str) -> None:
        self.spec = spec
        self.id, self.serial, self.revision, self.size = job.id, job.serial, job.revision, job.size
        self.is_array = "indices" in spec or job.size > 1
        self.logs, self.flow = logs, job.flow
        self.submitted_at = job.submitted_at
        self.last_recipe: tuple[object, str] = (None, "")  # What it was for, and its JSON. Many agents get the same.

    @cached_property
    def _runs(self) -> list[range]:
        return [range(first, last + 1, step) for first, last, step in self.spec.get("indices", [(0, self.size - 1, 1)])]

    @cached_property
    def _run_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self._runs))]

    @cached_property
    def _part_starts(self) -> list[int]:
        return [0, *accumulate(part["count"] for part in self.spec["parts"])]

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.spec["graph"], self.size)

    def graph(self, job: Job) -> Graph:
        """For a DAG that the core takes up. From now on, this `job` is the one whose tasks are handed out."""
        self.flow = job.flow
        return Graph(self.layout, job)

    def node_name(self, position: int) -> str | None:
        """In a DAG, what a task is to its node."""
        if "graph" not in self.spec:
            return None
        node = self.layout.nodes[self.layout.node_at[position]]
        if position not in range(*job_span(node)):
            return f"{node['name']} ({'PRE' if position == node.get('pre') else 'POST'})"
        return f"{node['name']} (job {position - node['first']})" if "count" in node else node["name"]

    def cluster_and_process(self, position: int) -> tuple[int, int]:
        """The task's id as HTCondor would have it. In a DAG, each node is a cluster."""
        if "graph" not in self.spec:
            return alias(self.serial), self.index_at(position)
        first = self.layout.nodes[self.layout.node_at[position]]["first"]
        return alias(self.serial + first), position - first

    def index_at(self, position: int) -> int:
        run = bisect_right(self._run_starts, position) - 1
        return self._runs[run][position - self._run_starts[run]]

    def span_of(self, index: int | None) -> tuple[int, int]:
        """The positions of one task, or of all."""
        if index is None:
            return (0, self.size)
        for start, run in zip(self._run_starts, self._runs, strict=False):
            if index in run:
                return (start + run.index(index), start + run.index(index) + 1)
        raise NotFoundError(f"job {self.id} has no task {index}")

    def positions_of(self, indices: Iterable[int]) -> list[int]:
        """Of those tasks that there are."""
        starts = list(zip(self._run_starts, self._runs, strict=False))
        return [start + run.index(index) for index in indices for start, run in starts if index in run]

    def part_at(self, position: int) -> int:
        return bisect_right(self._part_starts, position) - 1

    def by_part(self, attempts: Iterable[Attempt]) -> Iterable[tuple[int, Iterable[Attempt]]]:
        if len(self.spec["parts"]) == 1:
            return [(0, attempts)]
        return groupby(attempts, lambda attempt: self.part_at(attempt.position))

    def task(self, part: int, position: int, attempt: int) -> Task:
        stated = self.spec["parts"][part]
        variant, step = divmod(position - self._part_starts[part], stated.get("repeat", 1))
        command = dict(stated["variants"][variant]) if "variants" in stated else None
        if "graph" in self.spec:
            values = node_fields.values(self.flow, self.layout.node_at[position])
            values |= {"dag": alias(self.serial), "alias": self.cluster_and_process(position)[0]}
            command = (command or {}) | node_fields.filled({**stated["command"], **(command or {})}, values)
        return Task(attempt, self.index_at(position), alias(self.serial + position), step, command)

    def tasks(self, part: int, attempts: list[Attempt]) -> list[Any]:
        """The same for many. Those of a plain array are tuples, which are far quicker to make."""
        stated = self.spec["parts"][part]
        if "variants" in stated or "graph" in self.spec or len(self._runs) > 1:
            return [self.task(part, each.position, each.id) for each in attempts]
        (indices,), serial, start, repeat = self._runs, self.serial, self._part_starts[part], stated.get("repeat", 1)
        return [
            (each.id, indices[each.position], alias(serial + each.position), (each.position - start) % repeat, None)
            for each in attempts
        ]

    def for_attempt(
        self, attempt: Attempt, forwarded_to: str | None, request: Request | None = None
    ) -> tuple[Json, Task]:
        """`request` is the attempt's own, which a route or a retry may have changed."""
        part = self.part_at(attempt.position)
        recipe, task = self.recipe(part, forwarded_to), self.task(part, attempt.position, attempt.id)
        stated = self.spec["parts"][part].get("request", {})
        if request and any(request.get(name, usual) != stated.get(name, usual) for name, usual in _SIZES.items()):
            recipe["command"] = deepcopy(recipe["command"])
            resize_variables(recipe["command"], request)
        if recipe["is_native"] and not recipe.get("own_steps") and attempt.native_id and attempt.native_id.isdigit():
            task = task._replace(alias=int(attempt.native_id))
        return recipe, task

    def secret_names(self, position: int, is_remote: bool) -> set[str]:
        """The secret variables that a task gets."""
        names = set(self.spec.get("secret_variables", ()))
        if is_remote:
            names.difference_update(secret_variables.kept_back(self.spec))
        return names.intersection(self.spec["parts"][self.part_at(position)].get("inherits", names))

    def recipe(self, part: int, forwarded_to: str | None = None) -> Json:
        """`forwarded_to` is the kind of pool, if the task is a native job there."""
        spec, stated = self.spec, self.spec["parts"][part]
        shared = {name: value for name, value in spec.items() if name in _SHARED}
        environment = spec.get("environment", {})
        if "inherits" in stated:
            environment = {name: environment[name] for name in stated["inherits"] if name in environment}
        return {
            "job": self.id,
            "alias": alias(self.serial),
            "submitted_at": self.submitted_at,
            "logs": self.logs,
            "command": stated["command"],
            "environment": environment,
            "is_native": forwarded_to == ("htcondor" if spec["format"] == "dagman" else spec["format"]),
            **shared,
        }
