"""Sorts a DAG's tasks into as few parts as can be, since a job's cost follows their number."""

from __future__ import annotations

from itertools import groupby

from anyq.errors import InputError
from anyq.formats.htcondor.parts import imitated_variables, only
from anyq.limits import MAX_PARTS, MAX_REQUEST_BYTES, MAX_SHAPES_PER_JOB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.dagman.forms import Form
    from anyq.formats.dagman.steps import Step
    from anyq.formats.htcondor.needs import Needs
    from anyq.spec import Command, JobSpec, Overrides, Part

    Task = tuple[Needs | None, Command]  # A script, and what never runs, have no needs.

_OWN = ("container", "account", "nice", "system", "system_reason", "software", "software_here", "native")


class Batch:
    """Tasks that must be next to one another: a node's job, or a script. `slot` is the node's key for the first."""

    __slots__ = ("form", "slot", "step", "tasks")

    def __init__(self, step: Step, slot: str, form: Form | None, tasks: list[Task]) -> None:
        self.step, self.slot, self.form, self.tasks = step, slot, form, tasks


class Sorter:
    def __init__(self, job: JobSpec, overrides: Overrides) -> None:
        self._job, self._overrides = job, overrides
        self._numbers: dict[object, int] = {}
        self._of_form: dict[Form | None, int] = {}
        self._of_needs: dict[int, int] = {}  # By identity, since most nodes share theirs.
        self._shapes: set[tuple[int, int]] = set()
        self._bytes = 0

    def sort(self, batches: list[Batch]) -> None:
        """Give the job its parts, and the nodes their tasks. Among like tasks, the earlier starts first."""
        kinds = [[self._kind(batch, task) for task in batch.tasks] for batch in batches]
        order = sorted(range(len(batches)), key=lambda n: (kinds[n][0], -batches[n].step.priority))
        rows: list[tuple[tuple[int, ...], Batch, Task]] = []
        for n in order:
            batch = batches[n]
            batch.step.node[batch.slot] = len(rows)  # type: ignore[literal-required]
            rows += [(kind, batch, task) for kind, task in zip(kinds[n], batch.tasks, strict=True)]
        for _, run in groupby(rows, lambda row: row[0]):
            alike = list(run)
            self._job["parts"].append(self._part(alike[0][1], alike[0][2][0], [row[2][1] for row in alike]))
        self._job["indices"] = [(0, len(rows) - 1, 1)]

    def _number(self, what: object) -> int:
        return self._numbers.setdefault(what, len(self._numbers))

    def _kind(self, batch: Batch, task: Task) -> tuple[int, ...]:
        form, (needs, command) = batch.form, task
        if form not in self._of_form:
            stated = form and ([form.job.get(key) for key in _OWN], list(form.job["environment"]))
            self._of_form[form] = self._number(repr(stated))
        if id(needs) not in self._of_needs:
            self._of_needs[id(needs)] = self._number(repr(needs))
        shape = self._of_form[form], self._of_needs[id(needs)]
        self._shapes.add(shape)
        if len(self._shapes) > MAX_SHAPES_PER_JOB:
            raise InputError(
                f"{batch.step.where}: the nodes have more than {MAX_SHAPES_PER_JOB:,} different requests, "
                "requirements or attributes"
            )
        return (form is None, *shape, self._number(tuple(command)))

    def _part(self, batch: Batch, needs: Needs | None, variants: list[Command]) -> Part:
        command = variants[0].copy()
        part: Part = {"count": len(variants), "command": command}
        if varying := [key for key, value in command.items() if any(other.get(key) != value for other in variants)]:
            part["variants"] = [self._counted(batch, only(varying, other)) for other in variants]
        self._counted(batch, command)
        if len(self._job["parts"]) == MAX_PARTS:
            raise InputError(f"{batch.step.where}: the request changes over {MAX_PARTS:,} times; sort the items by it")
        if batch.form is None or needs is None:
            part["is_script"] = True
            return part
        request, requirements, rank, attributes = needs
        stated, inherited = batch.form.job, batch.form.job["environment"]
        part["request"] = request.copy()
        own = {key: stated[key] for key in _OWN if key in stated}  # type: ignore[literal-required]
        more = {"requirements": requirements, "rank": rank, "attributes": attributes, "own": own}
        part.update({key: value for key, value in more.items() if value})  # type: ignore[typeddict-item]
        if inherited.keys() != self._job["environment"].keys():
            part["inherits"] = list(inherited)
        command["imitated"] = imitated_variables(part, inherited, self._overrides)
        return part

    def _counted(self, batch: Batch, command: Command) -> Command:
        """Nodes share their texts here, but each gets its copy on the way to the server."""
        self._bytes += len(repr(command))
        if self._bytes > MAX_REQUEST_BYTES:
            raise InputError(f"{batch.step.where}: the DAG expands to more than {MAX_REQUEST_BYTES >> 20} MiB")
        return command
