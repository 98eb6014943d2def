"""A submit file as a job: its queue statements become parts, and their items variants."""

from __future__ import annotations

import os
import re

from anyq.errors import InputError
from anyq.formats.arrays import array_option
from anyq.formats.htcondor.launch import Launch, analyse_scripts
from anyq.formats.htcondor.macros import STEP_MARK, TASK_MARK, Macros, NeedsTaskNumber
from anyq.formats.htcondor.needs import read_needs
from anyq.formats.htcondor.parts import Section, imitated_variables, only
from anyq.formats.htcondor.policy import Policy
from anyq.formats.htcondor.statements import DEFINITION, Statements
from anyq.formats.submission import place, shown
from anyq.limits import MAX_PARTS, MAX_SHAPES_PER_JOB, MAX_TASKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from anyq.formats.htcondor.items import Queue
    from anyq.formats.htcondor.needs import Needs
    from anyq.formats.htcondor.statements import Definition
    from anyq.formats.submission import Submission
    from anyq.spec import Command, JobSpec, Part

MAX_SEPARATE_TASKS = 200_000  # From counts that must be expanded task by task.


def read_submit_file(
    name: str, text: str, args: list[str], submission: Submission, appended: Sequence[str] = ()
) -> JobSpec:
    """`args` are defined before the file is read, and `appended` just before its first queue statement."""
    macros = Macros(name, submission)
    for definition in _definitions(name, args, "argument"):
        macros.define(*definition)
    builder = _Builder(macros)
    where = None
    defined = {}
    for queue in Statements(macros, _definitions(name, appended, "appended line")).queues(name, text):
        where, defined = queue.where, dict(macros.table)
        builder.add(queue)
    if not where:
        cause = "there is no queue statement, so there is no job"
        if macros.table.get("executable", ("",))[0].startswith('"'):
            cause += "; if this is JDL, each attribute needs a ; after it"
        raise InputError(f"{place(name, text, len(text.rstrip()))}: {cause}")
    if not builder.job["parts"]:
        raise InputError(f"{where}: nothing is queued: the count is 0, or there are no items")
    for key, entry in macros.table.items():
        if defined.get(key) is not entry:
            submission.note(entry[1], f"{entry[2]} has no effect, since no queue statement follows it")
        elif key not in builder.variables:
            macros.note_if_unused(key)
    return builder.finish()


def _definitions(name: str, lines: Sequence[str], what: str) -> list[Definition]:
    definitions = []
    for n, line in enumerate(lines, 1):
        found = re.fullmatch(DEFINITION, line.strip(), re.ASCII)
        if not found or found[2] != "=":
            raise InputError(f"{name}: {shown(line)} is not name=value, which is all that a submit file takes")
        definitions.append((found[1], found[3], f"{what} {n}"))
    return definitions


class _Builder:
    def __init__(self, macros: Macros) -> None:
        self.job: JobSpec = {"format": "htcondor", "name": "", "parts": [], "environment": {}}
        self.variables: set[str] = set()
        self._macros = macros
        self._array = array_option(macros.submission.overrides)
        self._launch = Launch(macros, self.job)
        self._policy = Policy(macros, self.job)
        self._tasks = 0
        self._separate_tasks = 0
        self._shapes: set[str] = set()

    def add(self, queue: Queue) -> None:
        if self._array:
            if queue.variables or self._tasks:
                raise InputError(f"{queue.where}: --array can replace only a single queue statement with no items")
            queue.count = self._array.count
        if not queue.count or not queue.items:
            self._macros.submission.note(queue.where, "this statement queues nothing")
            return
        if self._tasks + queue.count * len(queue.items) > MAX_TASKS:
            raise InputError(f"{queue.where}: this makes more than {MAX_TASKS:,} tasks")
        self.variables.update(queue.variables)
        needs = Section(lambda: read_needs(self._macros))
        commands = [Section(reader) for reader in self._launch.readers]
        while True:
            try:
                parts = self._parts(queue, needs, commands)
                break
            except NeedsTaskNumber:
                continue  # That section is exact from now on, so this ends.
        self.job["parts"] += parts
        self._tasks += queue.count * len(queue.items)
        self._macros.row = {}

    def finish(self) -> JobSpec:
        job = self.job
        if self._array:
            self._array.describe_in(job)
        elif self._tasks > 1:
            job["indices"] = [(0, self._tasks - 1, 1)]
        program = job["parts"][0]["command"]["argv"][0].format()
        job["name"] = job["name"] or os.path.basename(program or job.get("container", ""))
        analyse_scripts(job, self._macros.submission.cwd)
        return job

    def _parts(self, queue: Queue, needs: Section, commands: list[Section]) -> list[Part]:
        macros = self._macros
        is_separate = any(section.is_exact for section in (needs, *commands))
        repeat = 1 if is_separate else queue.count
        policy = Section(self._policy.read, is_exact=True)
        runs: list[tuple[Needs, set[str], list[Command]]] = []
        for macros.row in self._rows(queue, is_separate):
            policy.result(macros)
            wanted = needs.result(macros)
            command: Command = {}
            for section in commands:
                command.update(section.result(macros))
            # A variant can replace a key of its part's command, but not take one away.
            if not runs or runs[-1][0] != wanted or runs[-1][1] != command.keys():
                self._count_part(queue, wanted, len(runs))
                runs.append((wanted, set(command), []))
            runs[-1][2].append(command)
        if repeat > 1:  # So that a setting which $(Process) would change within the count is named.
            macros.row = macros.row | {"#process": str(int(macros.row["#process"]) + 1), "#step": "1"}
            policy.result(macros)
        self._separate_tasks += (queue.count - repeat) * len(queue.items)
        return [self._part(wanted, variants, repeat) for wanted, _, variants in runs]

    def _rows(self, queue: Queue, is_separate: bool) -> Iterator[dict[str, str]]:
        """What the queue variables and numbers are for each item or, if `is_separate`, for each task."""
        if is_separate and self._separate_tasks + (queue.count - 1) * len(queue.items) > MAX_SEPARATE_TASKS:
            raise InputError(
                f"{self._macros.where}: this has to be worked out task by task, which anyq does for at most "
                f"{MAX_SEPARATE_TASKS:,} tasks; pass a plain $(Process) and compute in the job"
            )
        is_first_count = not queue.variables and not self._tasks
        shared = {
            "#where": queue.where,
            "#process mark": TASK_MARK,
            "#step mark": TASK_MARK if is_first_count else STEP_MARK,
            # How many tasks after this one have the same row and the next numbers.
            "#following": str(0 if is_separate or self._array else queue.count - 1),
        }
        ranges = self._array.ranges if self._array else [range(queue.count)]
        steps = [step for indices in ranges for step in indices] if is_separate else [ranges[0][0]]
        for n, (index, item) in enumerate(queue.items):
            row = {**shared, **queue.values(item), "#row": str(index)}
            first = self._tasks + n * queue.count
            for step in steps:
                row["#process"], row["#step"] = str(first + step), str(step)
                if is_separate or queue.count == 1:
                    row["#step mark"] = row["#step"]
                yield row

    def _count_part(self, queue: Queue, wanted: Needs, parts: int) -> None:
        self._shapes.add(repr(wanted))
        if len(self._shapes) > MAX_SHAPES_PER_JOB:
            raise InputError(
                f"{queue.where}: the tasks have more than {MAX_SHAPES_PER_JOB:,} different requests, requirements "
                "or attributes"
            )
        if len(self.job["parts"]) + parts >= MAX_PARTS:
            raise InputError(f"{queue.where}: the request changes over {MAX_PARTS:,} times; sort the items by it")

    def _part(self, wanted: Needs, variants: list[Command], repeat: int) -> Part:
        request, requirements, rank, attributes = wanted
        command = variants[0].copy()
        part: Part = {"count": len(variants) * repeat, "command": command, "request": request.copy()}
        varying = [key for key, value in command.items() if any(other.get(key) != value for other in variants)]
        if varying or (repeat > 1 and "{step" in repr(command)):
            part["variants"] = [only(varying, other) for other in variants]
            if repeat > 1:
                part["repeat"] = repeat
        if requirements:
            part["requirements"] = requirements
        if rank:
            part["rank"] = rank
        if attributes:
            part["attributes"] = attributes
        command["imitated"] = imitated_variables(part, self.job["environment"], self._macros.submission.overrides)
        return part
