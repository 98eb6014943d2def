"""From a stored job to what the agent's code needs to start its tasks, and between task indices and positions."""

from bisect import bisect_right
from copy import deepcopy
from itertools import accumulate

from anyq.agent.recipe import Json, Task
from anyq.core.model import Attempt, Job
from anyq.errors import NotFoundError
from anyq.formats.sizes import resize_variables
from anyq.spec import JobSpec, Request

# Slurm gives ids this high only to the 29th and later clusters of a federation, and HTCondor after two billion
# submissions. They stay below 2**31, since a larger number could wrap round to a real id.
FIRST_ALIAS, ALIASES = 2_000_000_001, 147_000_000
_SIZES = {"cpus": 1, "memory_mib": 0, "gpus": 0}


def alias(serial: int) -> int:
    return FIRST_ALIAS + serial % ALIASES


class Cookbook:
    """One revision of one job."""

    def __init__(self, job: Job, spec: JobSpec, logs: str) -> None:
        self.spec = spec
        self.id, self.serial, self.revision, self.size = job.id, job.serial, job.revision, job.size
        self.is_array = "indices" in spec or job.size > 1
        self.logs = logs
        self._runs = [range(first, last + 1, step) for first, last, step in spec.get("indices", [(0, job.size - 1, 1)])]
        self._run_starts = [0, *accumulate(map(len, self._runs))]
        self._part_starts = [0, *accumulate(part["count"] for part in spec["parts"])]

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

    def part_at(self, position: int) -> int:
        return bisect_right(self._part_starts, position) - 1

    def task(self, part: int, position: int, attempt: int) -> Task:
        stated = self.spec["parts"][part]
        variant, step = divmod(position - self._part_starts[part], stated.get("repeat", 1))
        command = dict(stated["variants"][variant]) if "variants" in stated else None
        return Task(attempt, self.index_at(position), alias(self.serial + position), step, command)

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
        if recipe["is_native"] and attempt.native_id and attempt.native_id.isdigit():
            task = task._replace(alias=int(attempt.native_id))
        return recipe, task

    def recipe(self, part: int, forwarded_to: str | None = None) -> Json:
        """`forwarded_to` is the kind of pool, if the task is a native job there."""
        spec, stated = self.spec, self.spec["parts"][part]
        shared = {name: value for name, value in spec.items() if name in ("script", "executables", "umask", "notice")}
        return {
            "job": self.id,
            "alias": alias(self.serial),
            "logs": self.logs,
            "command": stated["command"],
            "environment": spec.get("environment", {}),
            "is_native": forwarded_to == spec["format"],
            **shared,
        }
